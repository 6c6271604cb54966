"""Shards with all three tiers in one folder, which restart to uncover the lower ones."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from kvstore.local import LocalError, LocalShard, local_shard
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.redis_server import redis_program

_LEAST_MEMORY_BYTES, _LEAST_TIER_BYTES = 32 << 20, 256 << 20
_STOP_S = 60.0
_LOG_CHARACTERS = 2000


class Shards:
    """A cluster of two where there is a Redis, or else one."""

    def __init__(self, stack: ExitStack, folder: Path, round_bytes: int) -> None:
        self._stack = stack
        self._folder = folder
        self._log = folder / "shards.log"
        self._cluster = stack.enter_context(LocalCluster()) if redis_program() else None
        count = 2 if self._cluster else 1
        # A document lies whole on one shard, which may get most of a round.
        self._memory_bytes = max(3 * round_bytes // 2, _LEAST_MEMORY_BYTES)
        self._tier_bytes = max(4 * round_bytes, _LEAST_TIER_BYTES)
        (folder / "backing").mkdir()
        self._start(["127.0.0.1:0"] * count)

    def restart(self, wipe_disk: bool = False) -> None:
        for shard in self.running:
            shard.process.terminate()
        for shard in self.running:
            shard.process.wait(_STOP_S)
        for disk in self._folder.glob("disk-*") if wipe_disk else ():
            shutil.rmtree(disk)
        # Or the backing store would be read from the kernel's memory.
        for path in filter(Path.is_file, self._folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._start([shard.address for shard in self.running])

    def _start(self, addresses: list[str]) -> None:
        try:
            self.running = [self._start_one(*each) for each in enumerate(addresses, 1)]
            if self._cluster:
                self._cluster.settle(*self.running)
        except LocalError as error:
            log = self._log.read_text(errors="replace")[-_LOG_CHARACTERS:]
            raise LocalError(f"{error}. From the shards' log:\n{log}") from None

    def _start_one(self, number: int, address: str) -> LocalShard:
        flags = ["--listen", address, "--disk", f"{self._folder}/disk-{number}:{self._tier_bytes}"]
        flags += ["--backing", (self._folder / "backing").as_uri()]
        flags += ["--backing-size", str(self._tier_bytes)]
        # Each restart would fill the terminal with news of members coming and going.
        within = ["sh", "-c", 'exec "$@" 2>>"$0"', str(self._log)]
        if self._cluster:
            return self._cluster.add(self._memory_bytes, *flags, within=within)
        return self._stack.enter_context(local_shard(self._memory_bytes, *flags, within=within))

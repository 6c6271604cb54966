"""What a cluster keeps when a shard is lost, late or restarted, and what that costs."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from statistics import mean, median
from tempfile import TemporaryDirectory

import numpy as np

import kvstore
from kvstore.analysis.shard_model import runs_of_blocks, shard_ids
from kvstore.analysis.trace import BLOCK_TOKENS
from kvstore.base.rendezvous import RendezvousHash
from kvstore.local import LocalShard
from kvstore.wire import shard_pb2 as pb
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.cluster.prompts import (
    Figures,
    await_protected,
    loaded_share,
    prompt_keys,
    store,
)

_SHARDS = 8
_MEMORY_BYTES, _DISK_BYTES = 4 << 20, 64 << 20
_LATE_S = 1.5


class DiskCluster:
    """Shards with default flags, each with a disk that it keeps across restarts."""

    def __init__(
        self, cluster: LocalCluster, folder: str, shards: int, disk_bytes: int = _DISK_BYTES
    ) -> None:
        self.cluster = cluster
        self._disk = f"{folder}/{{}}:{disk_bytes}"
        self.shards = [self._start(index) for index in range(shards)]
        cluster.settle(*self.shards)

    def store(
        self, cache: kvstore.Client, prompts: Sequence[list[bytes]], piece_bytes: int
    ) -> None:
        for keys in prompts:
            store(cache, keys, piece_bytes)
            await_protected(self.cluster, self.shards)

    def disks(self) -> list[pb.TierStatus]:
        return [self.cluster.status(shard).tiers[0] for shard in self.shards]

    def fill(self, cache: kvstore.Client, fraction: float, piece_bytes: int) -> list[list[bytes]]:
        """Stores prompts until the disks are that full on average, and returns those that load."""
        prompts = []
        for seed in count():
            if mean(disk.used_bytes / disk.capacity_bytes for disk in self.disks()) >= fraction:
                break
            prompts.append(prompt_keys(2000, seed))
            self.store(cache, prompts[-1:], piece_bytes)
        return [keys for keys in prompts if cache.lookup(keys) == len(keys)]

    @contextmanager
    def away(self, index: int, by: signal.Signals) -> Iterator[None]:
        """Stops one shard with the signal, and brings it back when the context ends."""
        process = self.shards[index].process
        process.send_signal(by)
        if by != signal.SIGSTOP:
            process.wait(60)
        try:
            yield
        finally:
            if by == signal.SIGSTOP:
                process.send_signal(signal.SIGCONT)
            else:
                self.shards[index] = self._start(index)
            self.cluster.settle(*self.shards)

    def _start(self, index: int) -> LocalShard:
        flags = ["--id", f"shard-{index}", "--disk", self._disk.format(index)]
        return self.cluster.add(_MEMORY_BYTES, *flags)


def measure_loss() -> Figures:
    prompts = {
        "8,000": [prompt_keys(8000, seed) for seed in range(100)],
        "100,000": [prompt_keys(100_000, f"long {seed}") for seed in range(10)],
    }
    figures, costs = {}, {}
    for flag in ("--no-spare", "--spare"):
        with TemporaryDirectory() as folder, LocalCluster(flag) as cluster:
            fleet = DiskCluster(cluster, folder, _SHARDS)
            with kvstore.connect(fleet.shards[0].address) as cache:
                for some in prompts.values():
                    fleet.store(cache, some, 512)
                held = sum(cluster.status(shard).pool.blocks for shard in fleet.shards)
                disks = fleet.disks()
                used = sum(disk.payload_bytes for disk in disks)
                costs[flag] = np.array([held, used, sum(disk.written_bytes for disk in disks)])
                faults = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
                faults["restarting"] = signal.SIGTERM
                for index, (fault, by) in enumerate(faults.items() if flag == "--spare" else ()):
                    with fleet.away(1 + index, by):
                        for tokens, some in prompts.items():
                            name = f"Loaded of {tokens} tokens with one of eight shards {fault}"
                            figures[name] = loaded_share(cache, some, 512)
    names = ("Blocks in memory", "Payload on disk", "Writes to disk")
    ratios = (costs["--spare"] / costs["--no-spare"]).tolist()
    return figures | {f"{n}, over --no-spare": r for n, r in zip(names, ratios, strict=True)}


def measure_loss_without_disks() -> Figures:
    prompts = [prompt_keys(8000, seed) for seed in range(400)]
    with LocalCluster() as cluster:
        shards = [cluster.add(16 << 20, "--id", name) for name in shard_ids(_SHARDS)]
        cluster.settle(*shards)
        with kvstore.connect(shards[0].address) as cache:
            for keys in prompts:
                store(cache, keys)
            shards[-1].process.kill()
            share = loaded_share(cache, prompts)
    return {"Loaded of 8,000 tokens with one of eight killed, and no disks": share}


def measure_full_restart() -> Figures:
    with TemporaryDirectory() as folder, LocalCluster() as cluster:
        fleet = DiskCluster(cluster, folder, 4)
        with kvstore.connect(fleet.shards[0].address) as cache:
            prompts, during = fleet.fill(cache, 0.8, 4096), []
            for index in range(len(fleet.shards)):
                with fleet.away(index, signal.SIGTERM):
                    during.append(loaded_share(cache, prompts, 4096))
            return {
                "Loaded during a rolling restart with disks 80% full, at worst": min(during),
                "Loaded after it": loaded_share(cache, prompts, 4096),
            }


def measure_late_shard() -> Figures:
    """Lookups come at a steady rate, so that a slow one weighs no less than a quick one."""
    stored = [prompt_keys(8000, seed) for seed in range(50)]
    with TemporaryDirectory() as folder, LocalCluster() as cluster:
        fleet, medians = DiskCluster(cluster, folder, _SHARDS), []
        with kvstore.connect(fleet.shards[0].address) as cache:
            fleet.store(cache, stored, 256)
            prompts = [prompt_keys(9000, seed) for seed in range(50)]
            for late in (None, fleet.shards[1]):
                with _stopped_again_and_again(late):
                    medians.append(median(_lookup_s(cache, prompts[n % 50]) for n in range(600)))
    healthy_s, late_s = medians
    return {
        "The median lookup on eight shards, µs": healthy_s * 1e6,
        f"With one of them {_LATE_S:g} s late, over that": late_s / healthy_s,
    }


def measure_parity(requests: list[list[int]]) -> Figures:
    """Parity over a request's new blocks must be as large as the most that one shard gets of them.

    It cannot wait for the blocks of later requests, and could not be read with them.
    """
    runs = runs_of_blocks(requests, BLOCK_TOKENS)
    members = [pb.Member(id=name, weight=1) for name in shard_ids(_SHARDS)]
    ranks = RendezvousHash(members, 1).rank(b"", 1, np.fromiter(runs.values(), np.uint32))
    unwritten, parity_blocks = dict(zip(runs, ranks[:, 0].tolist(), strict=True)), 0
    for chain in requests:
        owners = Counter(unwritten.pop(block) for block in chain if block in unwritten)
        parity_blocks += max(owners.values(), default=0)
    return {
        "Disk space and writes that parity would take on the trace": 1 + parity_blocks / len(runs)
    }


def _lookup_s(cache: kvstore.Client, keys: list[bytes]) -> float:
    time.sleep(0.01)
    started = time.perf_counter()
    cache.lookup(keys)
    return time.perf_counter() - started


@contextmanager
def _stopped_again_and_again(shard: LocalShard | None) -> Iterator[None]:
    ended = threading.Event()

    def stop_and_go() -> None:
        while shard and not ended.is_set():
            shard.process.send_signal(signal.SIGSTOP)
            ended.wait(_LATE_S)
            shard.process.send_signal(signal.SIGCONT)
            ended.wait(0.05)

    (thread := threading.Thread(target=stop_and_go)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()

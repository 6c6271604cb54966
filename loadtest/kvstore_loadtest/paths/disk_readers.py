"""What readers of one disk tier cost the shard, and how long they keep each other waiting."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import kvstore
from kvstore.local import LocalShard, await_written, local_shard
from kvstore.store.disk.tier import QUEUE_BYTES
from kvstore_loadtest.bench.stores import random_keys
from kvstore_loadtest.bench.throughput import cpu_s
from kvstore_loadtest.paths.turns import CONNECT_S
from kvstore_loadtest.ratios import Row, require, row_of

_READERS, _SMALL_BLOCK_BYTES = 64, 16 << 10
_LONG_GETS, _BLOCK_BYTES, _SHORT_BLOCKS, _SHORT_GETS = 6, 64 << 10, 16, 15
_ROUNDS = 5
_LEAST_ARENA_BYTES, _LEAST_DISK_BYTES = 8 << 20, 256 << 20


class _Prompts:
    """Prompts on a shard's disk, and a client that reads them."""

    def __init__(self, shard: LocalShard, cache: kvstore.Client, block_bytes: int) -> None:
        self.shard = shard
        self._cache = cache
        self._block_bytes = block_bytes
        self._buffers = threading.local()

    def store(self, blocks: int) -> list[bytes]:
        keys, content = random_keys(blocks), np.ones((blocks, self._block_bytes), np.uint8)
        require(self._cache.put(keys, content) == blocks, "a prompt was not stored")
        await_written(self.shard)
        return keys

    def read(self, keys: list[bytes]) -> tuple[int, int]:
        """Returns how many blocks a lookup promised, and how many the get after it delivered."""
        if len(getattr(self._buffers, "into", ())) != len(keys):
            self._buffers.into = np.ones((len(keys), self._block_bytes), np.uint8)
        promised = self._cache.lookup(keys)
        return promised, self._cache.get(keys, self._buffers.into, deadline_s=CONNECT_S)


@contextmanager
def _on_disk(folder: Path, total_bytes: int, block_bytes: int) -> Iterator[_Prompts]:
    """Memory holds a quarter of the prompts. They are read in order, so each comes from disk."""
    with (
        TemporaryDirectory(prefix="kvstore-bench-", dir=folder) as own,
        local_shard(
            max(total_bytes // 4, _LEAST_ARENA_BYTES),
            *("--disk", f"{own}:{max(3 * total_bytes, _LEAST_DISK_BYTES)}"),
        ) as shard,
        kvstore.connect(shard.address, "shm", timeout_s=CONNECT_S) as cache,
    ):
        yield _Prompts(shard, cache, block_bytes)


def measure_crowd(folder: Path, total_bytes: int) -> list[Row]:
    blocks = max(total_bytes // _READERS // _SMALL_BLOCK_BYTES, 1)
    cpu_us: dict[int, list[float]] = {_READERS: [], 1: []}
    promised, delivered = [], []
    with _on_disk(folder, total_bytes, _SMALL_BLOCK_BYTES) as disk:
        prompts = [disk.store(blocks) for _ in range(_READERS)]
        pids = [disk.shard.process.pid]
        for readers in [*cpu_us] * _ROUNDS:
            before_s = cpu_s(pids)
            with ThreadPoolExecutor(readers) as threads:
                looked_up, got = np.sum(list(threads.map(disk.read, prompts)), axis=0).tolist()
            cpu_us[readers].append((cpu_s(pids) - before_s) / got * 1e6)
            if readers == _READERS:
                promised.append(looked_up)
                delivered.append(got)
        require(await_written(disk.shard).read_blocks > 0, "all was in memory: raise --size")
    crowd = f"{_READERS} readers on disk"
    return [
        row_of(f"Shard's CPU per block, {crowd}", "µs", cpu_us[_READERS], "one reader", cpu_us[1]),
        row_of(f"Delivered to {crowd}", "blocks", delivered, "promised by lookups", promised),
    ]


def measure_short_get(folder: Path, total_bytes: int) -> list[Row]:
    with _on_disk(folder, total_bytes, _BLOCK_BYTES) as disk:
        short = [disk.store(_SHORT_BLOCKS) for _ in range(2 * _SHORT_GETS)]
        long = [disk.store(total_bytes // _LONG_GETS // _BLOCK_BYTES) for _ in range(_LONG_GETS)]

        def time_ms(keys: list[bytes]) -> float:
            started = time.perf_counter()
            require(disk.read(keys)[1] == len(keys), "a short get missed")
            return (time.perf_counter() - started) * 1000

        def keep_reading(keys: list[bytes]) -> None:
            disk.read(keys)
            under_way.wait(CONNECT_S)
            while not done.is_set():
                disk.read(keys)

        alone_ms = list(map(time_ms, short[:_SHORT_GETS]))
        under_way, done = threading.Barrier(_LONG_GETS + 1), threading.Event()
        with ThreadPoolExecutor(_LONG_GETS) as threads:
            readings = threads.map(keep_reading, long)
            try:
                under_way.wait(CONNECT_S)
                before_bytes, started = await_written(disk.shard).read_bytes, time.perf_counter()
                beside_ms = list(map(time_ms, short[_SHORT_GETS:]))
                read_bytes = await_written(disk.shard).read_bytes - before_bytes
                mib_per_ms = read_bytes / 2**20 / (time.perf_counter() - started) / 1000
            finally:
                done.set()
            list(readings)
    what, queue_mib = "1 MiB from disk beside six long gets", QUEUE_BYTES / 2**20
    meanwhile_mib = [wait_ms * mib_per_ms for wait_ms in beside_ms]
    return [
        row_of(what, "ms", beside_ms, "alone", alone_ms),
        row_of("Read meanwhile", "MiB", meanwhile_mib, "a disk's queue", [queue_mib] * _SHORT_GETS),
    ]

"""The disk beside fio, S3 beside bare GETs, and the time that a restart takes."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import kvstore
from kvstore.local import LocalError, LocalShard, Worker, await_written, local_shard
from kvstore.store.allocator import aligned
from kvstore_loadtest.bench.stores import ours, random_keys, require_all
from kvstore_loadtest.bench.throughput import PASSES, Mover
from kvstore_loadtest.bench.tier_limits import BareGets, fio_gb_per_s
from kvstore_loadtest.seaweed import BUCKET, s3_server

_TRANSPORTS = ("shm", "tcp")
_LEAST_TIER_BYTES = 256 << 20
_RESTART_BLOCK_BYTES = 1024
_RESTART_KEYS_PER_PUT = 10_000

# The limits of writing and of reading, where there are any.
Limit = Callable[[], tuple[float | None, float | None]]


@dataclass(frozen=True)
class TierRow:
    """In GB/s."""

    tier: str
    transport: str
    block_bytes: int
    put: float
    put_without_tier: float
    write_behind: float
    write_limit: float | None
    get: float
    read_limit: float | None


@dataclass(frozen=True)
class RestartRow:
    blocks: int
    serving_after_s: float


def measure_disk(folder: Path, block_bytes: int, total_bytes: int) -> list[TierRow]:
    with TemporaryDirectory(prefix="kvstore-bench-", dir=folder) as own:

        def limit() -> tuple[float | None, float | None]:
            return fio_gb_per_s(Path(own), total_bytes) if shutil.which("fio") else (None, None)

        flags = ["--disk", f"{own}/log:{max(4 * total_bytes, _LEAST_TIER_BYTES)}"]
        return _measure("disk", flags, {}, limit, block_bytes, total_bytes)


def measure_s3(program: str, folder: Path, block_bytes: int, total_bytes: int) -> list[TierRow]:
    with (
        TemporaryDirectory(prefix="kvstore-bench-", dir=folder) as own,
        s3_server(program, Path(own)) as server,
    ):
        bare = BareGets(server, total_bytes)
        flags = ["--backing", f"s3://{BUCKET}/bench"]
        flags += ["--backing-size", str(max(4 * total_bytes, _LEAST_TIER_BYTES))]

        def limit() -> tuple[None, float]:
            return None, bare.gb_per_s("bench")

        return _measure("s3", flags, server.variables, limit, block_bytes, total_bytes)


def measure_restart(folder: Path, blocks: int) -> RestartRow:
    """From the start of the process after SIGKILL, until a get of the oldest block returns."""
    keys = random_keys(blocks)
    content = np.random.default_rng().integers(
        0, 256, (_RESTART_KEYS_PER_PUT, _RESTART_BLOCK_BYTES), np.uint8
    )
    with TemporaryDirectory(prefix="kvstore-bench-", dir=folder) as own:
        flags = ["--disk", f"{own}:{_LEAST_TIER_BYTES + 4 * blocks * _RESTART_BLOCK_BYTES}"]
        with local_shard(64 << 20, *flags) as shard, kvstore.connect(shard.address) as cache:
            for first in range(0, blocks, _RESTART_KEYS_PER_PUT):
                some = keys[first : first + _RESTART_KEYS_PER_PUT]
                require_all(cache.put(some, content[: len(some)]), some)
                await_written(shard)
        started = time.monotonic()
        with local_shard(64 << 20, *flags) as shard, kvstore.connect(shard.address) as cache:
            require_all(cache.get(keys[:1], np.empty_like(content[:1])), keys[:1])
            seconds = time.monotonic() - started
            require_all(await_written(shard).blocks, keys)
    return RestartRow(blocks, seconds)


def _measure(
    tier: str,
    flags: list[str],
    variables: dict[str, str],
    limit: Limit,
    block_bytes: int,
    total_bytes: int,
) -> list[TierRow]:
    """The arena holds one set of blocks. A pass puts a new set, and gets the one before."""
    blocks = total_bytes // block_bytes
    gigabytes, arena_bytes = blocks * block_bytes / 1e9, blocks * aligned(block_bytes)
    rates: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:

        def mover_of(shard: LocalShard) -> Worker[Mover]:
            mover = stack.enter_context(Worker(Mover))
            mover.call(Mover.open, ours(shard.address, shard.process.pid), block_bytes, blocks, 1)
            return mover

        shard = stack.enter_context(local_shard(arena_bytes, *flags, variables=variables))
        mover, plain = mover_of(shard), mover_of(stack.enter_context(local_shard(arena_bytes)))
        mover.call(Mover.prepare, "shm")
        mover.call(Mover.put)
        before = await_written(shard)
        for _ in range(1 + PASSES):
            for transport, of in ((each, rates[each]) for each in _TRANSPORTS):
                for each in (plain, mover):
                    each.call(Mover.prepare, transport)
                started, ended = plain.call(Mover.put)
                of["put_without_tier"].append(gigabytes / (ended - started))
                started, ended = mover.call(Mover.put)
                await_written(shard)
                of["write_behind"].append(gigabytes / (time.monotonic() - started))
                of["put"].append(gigabytes / (ended - started))
                started, ended = mover.call(Mover.get_earlier)
                mover.call(Mover.verify, transport)

                after = await_written(shard)
                read, written = (
                    getattr(after, name) - getattr(before, name)
                    for name in ("read_blocks", "written_blocks")
                )
                if written < blocks:
                    raise LocalError(f"of {blocks} blocks, {tier} wrote only {written}")
                # The policy may have kept some in memory. Only their time counts.
                of["get"].append(min(read / blocks, 1) * gigabytes / (ended - started))
                before = after
                for name, rate in zip(("write_limit", "read_limit"), limit(), strict=True):
                    of[name].append(rate)
    return [
        TierRow(tier, transport, block_bytes, **{name: _warm(of[name]) for name in of})
        for transport, of in rates.items()
    ]


def _warm(passes: list[float | None]) -> Any:
    measured = [rate for rate in passes[1:] if rate is not None]
    return median(measured) if measured else None

"""`kvstore bench`: a shard beside this machine's limits and its peers, all in one run."""

import os
import platform
import re
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import median_high

from kvstore.base.units import format_size
from kvstore.local import Worker
from kvstore_loadtest.bench.lookups import (
    LookupRow,
    StreamRow,
    measure_beside_streams,
    measure_lookups,
)
from kvstore_loadtest.bench.peers import peer_servers, peer_versions
from kvstore_loadtest.bench.scale import ScaleRow, measure_scale
from kvstore_loadtest.bench.throughput import Mover, ThroughputRow, measure_throughput
from kvstore_loadtest.bench.tiers import (
    RestartRow,
    TierRow,
    measure_disk,
    measure_restart,
    measure_s3,
)
from kvstore_loadtest.redis_server import redis_program
from kvstore_loadtest.seaweed import weed_program


@dataclass(frozen=True)
class Report:
    machine: str
    working_set_bytes: int
    has_redis: bool
    throughput: list[ThroughputRow]
    lookups: list[LookupRow]
    scale: list[ScaleRow]
    tiers: list[TierRow]
    restarts: list[RestartRow]
    streams: list[StreamRow]
    peer_versions: dict[str, str]


def run_bench(
    block_sizes: list[int],
    client_counts: list[int],
    working_set_bytes: int,
    index_blocks: int,
    step: Callable[[str], None],
    tier_names: Sequence[str] = (),
    folder: Path = Path(),
    peers_folder: Path | None = None,
) -> Report:
    """Memory is always measured. The tiers that are named keep their files in `folder`.

    With `peers_folder`, `enter_sandbox` comes first.
    """
    throughput, lookups = [], []
    with ExitStack() as stack:
        peers = {}
        if peers_folder:
            step("Starting Mooncake and LMCache")
            peers = stack.enter_context(peer_servers(peers_folder, working_set_bytes))
        movers = [stack.enter_context(Worker(Mover)) for _ in range(max(client_counts))]
        for clients, block_bytes in product(client_counts, block_sizes):
            step(f"Throughput: blocks of {format_size(block_bytes)}, {clients} client(s)")
            throughput += measure_throughput(
                movers[:clients], peers, block_bytes, working_set_bytes
            )
    for clients in client_counts:
        step(f"Lookups: {clients} client(s)")
        lookups += measure_lookups(clients)
    step("Lookups beside a stream")
    streams = measure_beside_streams(working_set_bytes)
    step(f"Index: {index_blocks:,} blocks against a tenth of that")
    scale = measure_scale(index_blocks)

    tiers, restarts = [], []
    if "disk" in tier_names:
        for block_bytes in block_sizes:
            step(f"Disk: blocks of {format_size(block_bytes)}")
            tiers += measure_disk(folder, block_bytes, working_set_bytes)
        for blocks in (index_blocks // 10, index_blocks):
            step(f"Restart: {blocks:,} blocks")
            restarts.append(measure_restart(folder, blocks))
    if "s3" in tier_names and (weed := weed_program()):
        block_bytes = median_high(block_sizes)  # its uploads are too slow for every size
        step(f"S3: blocks of {format_size(block_bytes)}")
        tiers += measure_s3(weed, folder, block_bytes, working_set_bytes)
    versions = peer_versions(peers_folder) if peers_folder else {}
    if program := redis_program():
        versions |= _redis_version(program)
    rows = throughput, lookups, scale, tiers, restarts, streams
    return Report(machine(), working_set_bytes, bool(program), *rows, versions)


def _redis_version(program: str) -> dict[str, str]:
    words = subprocess.check_output([program, "--version"], text=True).split()
    return {words[0]: words[2].removeprefix("v=")}  # "Redis server v=7.0.15 ..."


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Linux {platform.release()}, Python {platform.python_version()}, "
        f"kvstore {version('kvstore-tier')}"
    )

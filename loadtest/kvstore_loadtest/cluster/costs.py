"""The CPU time that a prompt's calls cost a replica and the shards, with next to no payload."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count, islice
from tempfile import TemporaryDirectory

import numpy as np

import kvstore
from kvstore.analysis.shard_model import shard_ids
from kvstore.base.rendezvous import RendezvousHash
from kvstore.client.replica import Replica
from kvstore.keys import part_keys
from kvstore.local import LocalShard
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import sign_in
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import runs_of
from kvstore_loadtest.bench.stores import require_all
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.cluster.prompts import HEADS, SPACE, Figures, block_keys, cpu_s, pieces

_SHARDS, _PROMPTS, _TOKENS = 8, 300, 8192
_PIECE_BYTES = 64
# The saver sends 256 MiB at a time, which is this many blocks of Qwen3-32B.
_BLOCKS_PER_PUT = 8
_LARGE_SHARDS, _LARGE_REPLICAS = 64, 1000
# A replica has two clients. Each sends 16 heartbeats a second, and one of them 16 reports.
_HEARTBEATS_PER_S, _REPORTS_PER_S = 32, 16


def measure_costs() -> Figures:
    figures: Figures = {}
    for has_disks in (False, True):
        with TemporaryDirectory() as folder, LocalCluster() as cluster:
            shards = [
                cluster.add(
                    64 << 20, "--id", name, *["--disk", f"{folder}/{name}:1GiB"] * has_disks
                )
                for name in shard_ids(_SHARDS)
            ]
            cluster.settle(*shards)
            meter = _Meter(shards)
            if not has_disks:
                figures |= _measure_upkeep(meter, shards)
            replica_s, shards_s = _measure_prompts(meter, shards)
            where = "with disks and spare copies" if has_disks else "in memory alone"
            busy = figures["Upkeep of each of 64 shards for 1,000 replicas, cores"]
            figures[f"A prompt {where}, ms of the replica"] = replica_s * 1e3
            figures[f"A prompt {where}, ms of all shards"] = shards_s * 1e3
            figures[f"Prompts a second on 64 shards {where}"] = (
                _LARGE_SHARDS * (1 - busy) / shards_s
            )
    return figures


class _Meter:
    """Measures this process's and all shards' CPU time for a task, less what they use when idle."""

    def __init__(self, shards: list[LocalShard]) -> None:
        self._shards = shards
        self.idle = np.zeros(2)
        self.idle = self.cost_s(partial(time.sleep, 1), 4)

    def cost_s(self, task: Callable[[], object], calls: int) -> np.ndarray:
        started, before = time.monotonic(), self._cpu_s()
        for _ in range(calls):
            task()
        time.sleep(1.5)  # The shards finish their background work.
        spent: np.ndarray = self._cpu_s() - before - self.idle * (time.monotonic() - started)
        spent /= calls if self.idle.any() else time.monotonic() - started
        return spent

    def _cpu_s(self) -> np.ndarray:
        return np.array([time.process_time(), sum(map(cpu_s, self._shards))])


def _measure_upkeep(meter: _Meter, shards: list[LocalShard]) -> Figures:
    first = Address.parse(shards[0].address)
    sign_in_s = meter.cost_s(lambda: sign_in(first, "", Deadline.allowing(5)), 200)[1]
    with ExitStack() as stack:
        clients = [
            stack.enter_context(kvstore.connect(shards[0].address, "tcp")) for _ in range(25)
        ]
        # Each client sends each shard a heartbeat a second, and each replica a report.
        beats = len(clients) * _SHARDS * (6 + 1.5)
        heartbeat_s = meter.cost_s(partial(time.sleep, 6), 1)[1] / beats
        for number, client in enumerate(clients):
            stack.enter_context(client.replica(f"replica-{number}", SPACE, HEADS))
        time.sleep(1)
        report_s = meter.cost_s(partial(time.sleep, 6), 1)[1] / beats - heartbeat_s
    replica_s = _HEARTBEATS_PER_S * heartbeat_s + _REPORTS_PER_S * report_s
    upkeep = meter.idle[1] / _SHARDS + replica_s * _LARGE_REPLICAS / _LARGE_SHARDS
    return {
        "A heartbeat, µs of the shard": heartbeat_s * 1e6,
        "An empty report, µs of the shard": report_s * 1e6,
        "A sign-in, µs of the shard": sign_in_s * 1e6,
        "Upkeep of each of 64 shards for 1,000 replicas, cores": upkeep,
    }


def _measure_prompts(meter: _Meter, shards: list[LocalShard]) -> np.ndarray:
    """Each prompt has every run on another shard, as it nearly always would among 64."""
    placement = RendezvousHash([pb.Member(id=name, weight=1) for name in shard_ids(_SHARDS)], 1)

    def is_spread(seed: int) -> bool:
        runs = np.unique(runs_of(block_keys(_TOKENS, seed)))
        return len(set(placement.rank(b"", 1, runs)[:, 0].tolist())) == len(runs)

    seeds = list(islice(filter(is_spread, count()), _PROMPTS))
    with (
        kvstore.connect(shards[0].address, "tcp") as cache,
        cache.replica("replica", SPACE, HEADS) as replica,
    ):
        for seed in seeds:
            keys = part_keys(block_keys(_TOKENS // 2, seed), HEADS)
            require_all(cache.put(keys, pieces(keys, _PIECE_BYTES)), keys)
        time.sleep(1.5)
        return meter.cost_s(lambda: _serve(cache, replica, seeds.pop()), _PROMPTS)


def _serve(cache: kvstore.Client, replica: Replica, seed: int) -> None:
    """Makes the calls of a vLLM replica with one GPU that loads half a prompt and saves half."""
    blocks, parts = block_keys(_TOKENS, seed), len(HEADS)
    keys = part_keys(blocks, HEADS)
    found = keys[: cache.lookup(keys)]
    require_all(2 * len(found), keys)
    wanted = replica.use(blocks, 0, len(found) // parts)
    into = np.empty((len(found), _PIECE_BYTES), np.uint8)
    require_all(cache.get(found, into, reported=True), found)
    wanted.result()
    for first in range(len(found), len(keys), _BLOCKS_PER_PUT * parts):
        some = keys[first : first + _BLOCKS_PER_PUT * parts]
        stored = cache.put(some, pieces(some, _PIECE_BYTES), keys[first - 1], reported=True)
        require_all(stored, some)
    replica.drop(blocks).result()

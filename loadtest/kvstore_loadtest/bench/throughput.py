"""Put and get, in GB/s and in CPU time, for one block size and one number of clients."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from statistics import median

import numpy as np

from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.local import LocalError, Worker
from kvstore.store.allocator import aligned
from kvstore_loadtest.bench.limits import Limits
from kvstore_loadtest.bench.stores import (
    Call,
    Contender,
    Load,
    MissedError,
    Server,
    random_keys,
    require_all,
    servers,
)

PASSES = 5
# A policy that is still learning may evict a new block. That pass does not count.
_TRIES = 3

Span = tuple[float, float]
# Each with the keys that it moves.
Calls = list[tuple[Call, list[bytes]]]


@dataclass(frozen=True)
class ThroughputRow:
    store: str
    block_bytes: int
    clients: int
    put_gb_per_s: float
    get_gb_per_s: float
    # A bare TCP stream for those that use TCP, a bare memory copy for the others.
    limit_gb_per_s: float
    # Of clients and servers together.
    put_cpu_s_per_gb: float
    get_cpu_s_per_gb: float


def uses_tcp(store: str) -> bool:
    return store == "redis" or store.endswith("tcp")


class Mover:
    """One client. It serves many measurements, as a peer's import takes seconds."""

    def __init__(self) -> None:
        self._stores: dict[str, Contender] = {}
        self._keys: list[bytes] = []
        self._puts: Calls = []
        self._gets: Calls = []
        self._earlier_gets: Calls = []

    def open(
        self, started: Mapping[str, Server], block_bytes: int, block_count: int, clients: int
    ) -> int:
        """Returns the process's id."""
        words = np.random.default_rng().bit_generator.random_raw(block_count * block_bytes // 8 + 1)
        source = words.view(np.uint8)[: block_count * block_bytes].reshape(block_count, -1)
        load = Load(source, np.empty_like(source), clients)
        self._stores = {name: each.connect(each.address, load) for name, each in started.items()}
        self._keys = []
        return os.getpid()

    def close(self) -> None:
        self._puts = self._gets = self._earlier_gets = []
        while self._stores:
            self._stores.popitem()[1].close()

    def prepare(self, name: str) -> None:
        store = self._stores[name]
        block_count, block_bytes = store.load.source.shape
        step = min(max(store.call_bytes // block_bytes, 1), MAX_KEYS_PER_CALL)

        def calls(make: Callable[[list[bytes], slice], Call], keys: list[bytes]) -> Calls:
            parts = (slice(first, first + step) for first in range(0, len(keys), step))
            return [(make(keys[rows], rows), keys[rows]) for rows in parts]

        self._earlier_gets = calls(store.getter, self._keys)
        self._keys = random_keys(block_count)
        self._puts, self._gets = calls(store.putter, self._keys), calls(store.getter, self._keys)
        store.load.target.fill(0)

    def put(self) -> Span:
        return _timed(self._puts)

    def get(self) -> Span:
        return _timed(self._gets)

    def get_earlier(self) -> Span:
        return _timed(self._earlier_gets)

    def attempt(self, task: Callable[["Mover"], Span]) -> Span | None:
        with suppress(MissedError):
            return task(self)
        return None

    def verify(self, name: str) -> None:
        store = self._stores[name]
        if store.fills and not all(map(np.array_equal, store.load.source, store.load.target)):
            raise LocalError(f"{name} gave back other bytes than were stored")
        store.end_pass(self._keys)


def measure_throughput(
    movers: Sequence[Worker[Mover]], peers: Mapping[str, Server], block_bytes: int, total_bytes: int
) -> list[ThroughputRow]:
    """Contenders and limits take turns within each pass, so that noise meets them all alike."""
    clients = len(movers)
    blocks_each = total_bytes // clients // block_bytes
    gigabytes = blocks_each * clients * block_bytes / 1e9
    figures: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    # No room to spare: every measured put evicts as much as it stores.
    with (
        servers(blocks_each * clients * aligned(block_bytes)) as started,
        closing(Limits(total_bytes)) as limits,
    ):
        started |= peers
        opened = [
            each.start(Mover.open, started, block_bytes, blocks_each, clients) for each in movers
        ]
        client_pids = [wait() for wait in opened]

        def each_does(task: Callable[[Mover, str], None], store: str) -> None:
            for wait in [mover.start(task, store) for mover in movers]:
                wait()

        def together(task: Callable[[Mover], Span], store: str) -> tuple[float, float] | None:
            pids = client_pids + started[store].pids
            before_s = cpu_s(pids)
            spans = [wait() for wait in [each.start(Mover.attempt, task) for each in movers]]
            spent_s = cpu_s(pids) - before_s
            if None in spans:
                return None
            starts, ends = zip(*filter(None, spans), strict=True)
            return gigabytes / float(max(ends) - min(starts)), spent_s / gigabytes

        def whole_pass(store: str) -> tuple[float, float, float, float]:
            for _ in range(_TRIES):
                each_does(Mover.prepare, store)
                if (put := together(Mover.put, store)) and (get := together(Mover.get, store)):
                    each_does(Mover.verify, store)
                    return *put, *get
            raise LocalError(f"{store} missed blocks in {_TRIES} passes in a row")

        for _ in range(1 + PASSES):
            copy, stream = limits.memory_copy_gb_per_s(), limits.tcp_stream_gb_per_s()
            for store in started:
                put, put_cpu, get, get_cpu = whole_pass(store)
                limit = stream if uses_tcp(store) else copy
                figures[store].append((put, get, limit, put_cpu, get_cpu))
        for wait in [mover.start(Mover.close) for mover in movers]:
            wait()

    return [
        ThroughputRow(store, block_bytes, clients, *map(median, zip(*passes[1:], strict=True)))
        for store, passes in figures.items()
    ]


def cpu_s(pids: Sequence[int]) -> float:
    """Of every thread, from the clock that clock_getcpuclockid names. /proc counts only ticks."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _timed(calls: Calls) -> Span:
    started = time.monotonic()  # one clock for all processes
    for call, keys in calls:
        require_all(call(), keys)
    return started, time.monotonic()

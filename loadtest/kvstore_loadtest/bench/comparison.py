"""The shard against its peers, as tables of text that a terminal and a page both show."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvstore.base.units import format_size
from kvstore_loadtest.bench import Report
from kvstore_loadtest.bench.throughput import ThroughputRow, uses_tcp

NAMES = {
    "shm": "kvstore, shared memory",
    "lmcache-shm": "LMCache, shared memory",
    "mooncake-shm": "Mooncake, shared memory",
    "mooncake-own": "Mooncake, own segment",
    "tcp": "kvstore, TCP",
    "lmcache-tcp": "LMCache, TCP",
    "mooncake-tcp": "Mooncake, TCP",
    "redis": "Redis, TCP",
}
Pair = Callable[[ThroughputRow], tuple[float, float]]


class Grid(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def cases(report: Report) -> dict[str, dict[str, ThroughputRow]]:
    """By block size and clients, and then by store."""
    found: dict[str, dict[str, ThroughputRow]] = {}
    for row in report.throughput:
        case = f"{row.clients} \N{MULTIPLICATION SIGN} {format_size(row.block_bytes)}"
        found.setdefault(case, {})[row.store] = row
    return found


def rates(report: Report) -> Grid:
    grid = _by_store(report, "GB/s of put and get, by clients and block size", _rates)
    for name, store in (("One memory copy", "shm"), ("One TCP stream", "tcp")):
        limits = (case[store].limit_gb_per_s for case in cases(report).values())
        grid.rows.append([name, *(f"{limit:.2f}" for limit in limits)])
    return grid


def cpu_times(report: Report) -> Grid:
    return _by_store(report, "CPU seconds for each GB of put and get, servers included", _cpu)


def leads(report: Report) -> Grid:
    """Each against whichever peer is best at that very figure."""
    by_case = cases(report)
    peers = {row.store for row in report.throughput} - {"shm", "tcp"}
    over_tcp, own = set(filter(uses_tcp, peers)), peers & {"mooncake-own"}

    def row(name: str, ours: str, theirs: set[str], pair: Pair) -> Iterator[list[str]]:
        def cell(case: dict[str, ThroughputRow]) -> str:
            best = map(max, zip(*(pair(case[peer]) for peer in theirs), strict=True))
            ratios = zip(pair(case[ours]), best, strict=True)
            return ", ".join(f"{one / other:.2f}" for one, other in ratios)

        if theirs:
            yield [name, *map(cell, by_case.values())]

    rows = [
        *row("Shared memory, against another process", "shm", peers - own, _rates),
        *row("Shared memory, against an own segment", "shm", own, _rates),
        *row("TCP", "tcp", over_tcp, _rates),
        *row("TCP, in GB for each CPU second", "tcp", over_tcp, _thrift),
    ]
    return Grid("kvstore's put and get over the best peer's", ["", *by_case], rows)


def streams(report: Report) -> Grid:
    header = ["Transport", "Stream", "Its GB/s", "Idle median", "Idle p99", "Median", "p99"]
    rows = []
    for row in report.streams:
        times = (row.idle_median_us, row.idle_p99_us, row.median_us, row.p99_us)
        cells = [row.transport, row.stream, f"{row.stream_gb_per_s:.1f}"]
        cells += [f"{time_us:,.0f}" for time_us in times]
        rows.append([*cells, f"{row.p99_us / row.idle_median_us:.1f}"])
    title = "Lookups in µs, while another client streams"
    return Grid(title, [*header, "p99 over idle median"], rows)


def _by_store(report: Report, title: str, pair: Pair) -> Grid:
    by_case = cases(report)
    rows = [
        [name, *("{:.2f}, {:.2f}".format(*pair(case[store])) for case in by_case.values())]
        for store, name in NAMES.items()
        if any(row.store == store for row in report.throughput)
    ]
    return Grid(title, ["", *by_case], rows)


def _rates(row: ThroughputRow) -> tuple[float, float]:
    return row.put_gb_per_s, row.get_gb_per_s


def _cpu(row: ThroughputRow) -> tuple[float, float]:
    return row.put_cpu_s_per_gb, row.get_cpu_s_per_gb


def _thrift(row: ThroughputRow) -> tuple[float, float]:
    return 1 / row.put_cpu_s_per_gb, 1 / row.get_cpu_s_per_gb

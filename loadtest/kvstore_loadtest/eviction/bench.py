"""`kvstore bench-eviction`: every policy over sizes, routers and workloads. Nothing is timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, product
from statistics import mean

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvstore.analysis import POLICIES, ROUTERS
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.simulate import Outcome, Simulation
from kvstore.analysis.trace import BLOCK_TOKENS, Request
from kvstore_loadtest.eviction.replay import RealTier
from kvstore_loadtest.eviction.workloads import WORKLOADS, generate

# Of a workload's distinct blocks: the tier's sizes, and what the replicas hold together.
TIER_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_FLEET_SHARE, _REPLICAS = 0.05, 8
_REQUESTS = 6000
_SHARDS = (1, 3)


@dataclass(frozen=True)
class Run:
    workload: str
    fleet: str
    tier_blocks: int
    outcomes: dict[str, dict[str, float]]


@dataclass(frozen=True)
class Report:
    sweep: list[Run]
    replays: list[Run]


def own_workload(name: str, requests: int = _REQUESTS, seed: int = 0) -> list[Request]:
    return [Request(BLOCK_TOKENS * len(chain), chain) for chain in generate(name, requests, seed)]


def fleets_for(trace: list[Request]) -> dict[str, Fleet]:
    distinct = len({block for request in trace for block in request.chain})
    each = max(int(distinct * _FLEET_SHARE / _REPLICAS), 1)
    routed = {router: Fleet(_REPLICAS, each, router) for router in ROUTERS}
    return {"no caches": Fleet(), **routed}


def run_bench(traces: dict[str, list[Request]], seed: int, step: Callable[[str], None]) -> Report:
    workloads = traces | {name: own_workload(name, seed=seed) for name in WORKLOADS}
    sweep: list[Run] = []
    for name, trace in workloads.items():
        for fleet in fleets_for(trace):
            step(f"Simulating {name}, {fleet}")
            sweep += _sweep(name, trace, fleet)
    return Report(sweep, list(_replays(*next(iter(workloads.items())), step)))


def print_report(report: Report) -> None:
    figures = (Column(name, justify="right") for name in (*POLICIES, "Least over LRU"))
    title = "Token hit rate (blocks written, over LRU's): the mean of six sizes"
    table = Table("Workload", "Replicas", *figures, box=box.SIMPLE, title=title)
    for names, group in groupby(report.sweep, lambda run: (run.workload, run.fleet)):
        runs = [run.outcomes for run in group]
        cells = (
            f"{mean(run[name]['token_hit_rate'] for run in runs):.1%} "
            f"({mean(r[name]['written_blocks'] / r['lru']['written_blocks'] for r in runs):.2f})"
            for name in POLICIES
        )
        least = min(r["placement"]["token_hit_rate"] - r["lru"]["token_hit_rate"] for r in runs)
        table.add_row(*names, *cells, f"{100 * least:+.2f}")
    replays = Table("Workload", "Replicas", *report.replays[0].outcomes, box=box.SIMPLE)
    for run in report.replays:
        rates = (f"{each['token_hit_rate']:.2%}" for each in run.outcomes.values())
        replays.add_row(run.workload, run.fleet, *rates)
    Console(markup=False, width=140).print(table, replays)


def _sweep(name: str, trace: list[Request], fleet: str) -> list[Run]:
    simulation = Simulation(trace, fleets_for(trace)[fleet])
    sizes = [max(int(share * simulation.distinct_blocks), 1) for share in TIER_SHARES]
    runs = simulation.run_each(list(product(POLICIES, sizes)))
    return [_run(name, fleet, size, {p: runs[p, size] for p in POLICIES}) for size in sizes]


def _replays(name: str, trace: list[Request], step: Callable[[str], None]) -> Iterator[Run]:
    for (title, fleet), shards in product(fleets_for(trace).items(), _SHARDS):
        step(f"Replaying {name}, {title}, on {shards} real shard(s)")
        simulation = Simulation(trace, fleet, shards=shards)
        size = max(int(_FLEET_SHARE * simulation.distinct_blocks), 1024)
        outcomes = {f"Simulated {p}": simulation.run(p, size) for p in ("lru", "placement")}
        with RealTier(size, fleet, shards, simulation.runs) as tier:
            outcomes["Real"] = simulation.run_on(tier)
        yield _run(name, f"{title}, {shards} shard(s)", size, outcomes)


def _run(workload: str, fleet: str, size: int, outcomes: dict[str, Outcome]) -> Run:
    return Run(workload, fleet, size, {name: each._asdict() for name, each in outcomes.items()})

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
from kvstore.analysis.trace import BLOCK_TOKENS, Request, find_block_tokens
from kvstore_loadtest.eviction.disk_budget import compare_on_budget
from kvstore_loadtest.eviction.replay import RealTier
from kvstore_loadtest.eviction.workloads import WORKLOADS, generate

# Of a workload's distinct blocks: the tier's sizes, and what the replicas hold together.
TIER_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_FLEET_SHARE, _REPLICAS = 0.05, 8
_REQUESTS = 6000
# The memory above a disk.
_MEMORY_SHARE, _LEAST_MEMORY_BLOCKS = 0.01, 512
_SHARDS = (1, 3)
# A replay is paced to this many requests a second, so that its gaps keep their proportions.
_REPLAYED_PER_S = 50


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
    budgets: list[Run]


def own_workload(name: str, requests: int = _REQUESTS, seed: int = 0) -> list[Request]:
    return [Request(BLOCK_TOKENS * len(chain), chain) for chain in generate(name, requests, seed)]


def fleets_for(trace: list[Request]) -> dict[str, Fleet]:
    distinct = len({block for request in trace for block in request.chain})
    each = max(int(distinct * _FLEET_SHARE / _REPLICAS), 1)
    routed = {router: Fleet(_REPLICAS, each, router) for router in ROUTERS}
    return {"no caches": Fleet(), **routed}


def run_bench(
    traces: dict[str, list[Request]], seed: int, step: Callable[[str], None], shards: int = 1
) -> Report:
    workloads = traces | {name: own_workload(name, seed=seed) for name in WORKLOADS}
    sweep: list[Run] = []
    for name, trace in workloads.items():
        for fleet in fleets_for(trace):
            step(f"Simulating {name}, {fleet}")
            sweep += _sweep(name, trace, fleet, shards)
    budgets = []
    for name, trace in (traces or {"agents": workloads["agents"]}).items():
        step(f"Replaying {name} on a disk that may write a third of it")
        simulation = Simulation(trace, Fleet(), find_block_tokens(trace))
        size = max(int(_MEMORY_SHARE * simulation.distinct_blocks), _LEAST_MEMORY_BLOCKS)
        budgets.append(_run(name, "no caches", size, compare_on_budget(simulation, size)))
    return Report(sweep, list(_replays(*next(iter(workloads.items())), step)), budgets)


def print_report(report: Report) -> None:
    figures = (Column(name, justify="right") for name in (*POLICIES, "Least lead"))
    title = "Token hit rate (blocks written, over LRU's): the mean of six sizes"
    table = Table("Workload", "Replicas", *figures, box=box.SIMPLE, title=title)
    for names, group in groupby(report.sweep, lambda run: (run.workload, run.fleet)):
        runs = [run.outcomes for run in group]
        cells = (
            f"{mean(run[name]['token_hit_rate'] for run in runs):.1%} "
            f"({mean(r[name]['written_blocks'] / r['lru']['written_blocks'] for r in runs):.2f})"
            for name in POLICIES
        )
        rates = [{name: run[name]["token_hit_rate"] for name in POLICIES} for run in runs]
        least = min(rate["placement"] - max(rate["lru"], rate["arc"]) for rate in rates)
        table.add_row(*names, *cells, f"{100 * least:+.2f}")
    Console(markup=False, width=140).print(table, *map(_table_of, (report.replays, report.budgets)))


def _table_of(runs: list[Run]) -> Table:
    table = Table("Workload", "Replicas", *runs[0].outcomes, box=box.SIMPLE)
    for run in runs:
        rates = (f"{each['token_hit_rate']:.2%}" for each in run.outcomes.values())
        table.add_row(run.workload, run.fleet, *rates)
    return table


def _sweep(name: str, trace: list[Request], fleet: str, shards: int) -> list[Run]:
    simulation = Simulation(trace, fleets_for(trace)[fleet], find_block_tokens(trace), shards)
    sizes = [max(int(share * simulation.distinct_blocks), 1) for share in TIER_SHARES]
    runs = simulation.run_each(list(product(POLICIES, sizes)))
    return [_run(name, fleet, size, {p: runs[p, size] for p in POLICIES}) for size in sizes]


def _replays(name: str, trace: list[Request], step: Callable[[str], None]) -> Iterator[Run]:
    for (title, fleet), shards in product(fleets_for(trace).items(), _SHARDS):
        step(f"Replaying {name}, {title}, on {shards} real shard(s)")
        simulation = Simulation(trace, fleet, find_block_tokens(trace), shards)
        size = max(int(_FLEET_SHARE * simulation.distinct_blocks), 1024)
        outcomes = {f"Simulated {p}": simulation.run(p, size) for p in ("lru", "placement")}
        speed = simulation.steps[-1].at_s / len(trace) * _REPLAYED_PER_S
        with RealTier(size, fleet, shards, simulation.runs, speed) as tier:
            outcomes["Real"] = simulation.run_on(tier)
        yield _run(name, f"{title}, {shards} shard(s)", size, outcomes)


def _run(workload: str, fleet: str, size: int, outcomes: dict[str, Outcome]) -> Run:
    return Run(workload, fleet, size, {name: each._asdict() for name, each in outcomes.items()})

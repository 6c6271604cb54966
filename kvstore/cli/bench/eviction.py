"""kvstore bench eviction"""

from pathlib import Path

import click

from kvstore.base.limits import MAX_SHARDS
from kvstore.cli.options import FILE, json_option, option, show


@click.command("eviction")
@click.argument("traces", type=FILE, nargs=-1)
@option("--seed", type=int, default=0, help="Of the built-in workloads.")
@option("--shards", type=click.IntRange(1, MAX_SHARDS), default=1, help="In the sweep of sizes.")
@json_option
def bench_eviction(traces: tuple[Path, ...], seed: int, shards: int, as_json: bool) -> None:
    """Compare the policies on TRACES and built-in workloads, and replay the first for real."""
    from kvstore.analysis.trace import read_trace
    from kvstore.cli.progress import steps
    from kvstore_loadtest.eviction.bench import print_report, run_bench

    try:
        requests = {path.name: read_trace(path) for path in traces}
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    with steps() as step:
        report = run_bench(requests, seed, step, shards)
    show(report, as_json, print_report)

"""kvstore bench forecast"""

from pathlib import Path

import click

from kvstore.base.limits import MAX_BLOCKS, MAX_SHARDS
from kvstore.cli.options import FILE, json_option, option, show


@click.command("forecast")
@click.argument("trace", type=FILE)
@option("--tier-blocks", type=click.IntRange(512, MAX_BLOCKS), required=True, help="Its real size.")
@option("--shards", type=click.IntRange(1, MAX_SHARDS), default=1, help="That share those blocks.")
@option("--rate", type=click.FloatRange(1), default=200.0, help="Prompts a second, on average.")
@json_option
def bench_forecast(trace: Path, tier_blocks: int, shards: int, rate: float, as_json: bool) -> None:
    """Replay TRACE on real shards, and check their forecast against runs at other sizes."""
    from kvstore.analysis.trace import read_trace
    from kvstore.cli.progress import steps
    from kvstore_loadtest.eviction.forecast import print_report, run_bench

    try:
        requests = read_trace(trace)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    with steps() as step:
        report = run_bench(requests, tier_blocks, shards, rate, step)
    show(report, as_json, print_report)

"""kvstore bench cluster"""

from pathlib import Path

import click

from kvstore.cli.options import FILE, json_option, option, show


@click.command("cluster")
@option("--trace", type=FILE, help="Also replay this trace, in Mooncake's format, over 16 shards.")
@json_option
def bench_cluster(trace: Path | None, as_json: bool) -> None:
    """Measure local clusters: scaling, lost shards, maintenance and the cost of a prompt."""
    from kvstore.analysis.trace import read_trace
    from kvstore.cli.progress import steps
    from kvstore_loadtest.cluster.bench import print_report, run_bench

    try:
        requests = [request.chain for request in read_trace(trace)] if trace else []
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    with steps() as step:
        report = run_bench(requests, step)
    show(report, as_json, print_report)

"""kvstore cluster, kvstore bench-cluster"""

import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from kvstore.base.units import parse_size
from kvstore.cli.options import ADDRESS, FILE, json_option, option, show
from kvstore.wire.address import DEFAULT_ADDRESS, Address


@click.command()
@option("--shards", type=click.IntRange(1, 64), default=3, help="How many to start.")
@option("--memory", type=parse_size, default="1GiB", metavar="SIZE", help="Of each.")
@option(
    "--listen",
    **ADDRESS,
    default=DEFAULT_ADDRESS,
    help="Of the first. The others take free ports.",
)
def cluster(shards: int, memory: int, listen: Address) -> None:
    """Run Redis and a few shards on this machine, until SIGTERM or Ctrl-C."""
    from kvstore.cli.progress import steps
    from kvstore_loadtest.cluster.local import LocalCluster

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        with steps() as step:
            step(f"Starting Redis and {shards} shard(s)")
            local = stack.enter_context(LocalCluster())
            started = [
                local.add(
                    memory,
                    "--id",
                    f"shard-{n}",
                    "--listen",
                    f"{listen.host}:{0 if n else listen.port}",
                )
                for n in range(shards)
            ]
            local.settle(*started)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        for shard in started:
            click.echo(shard.banner, nl=False)
        click.echo(
            f"Connect to {started[0].address}, or see `kvstore status {started[0].address}`. Add a "
            f"shard with `kvstore serve --listen 127.0.0.1:0 --redis {local.redis_url}`."
        )
        while True:
            signal.pause()


@click.command()
@option("--trace", type=FILE, help="Also replay this trace, in Mooncake's format, over 16 shards.")
@json_option
def bench_cluster(trace: Path | None, as_json: bool) -> None:
    """Measure local clusters: scaling, balance, parallel loads and the cost of calls."""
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

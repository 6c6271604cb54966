"""kvstore cluster"""

import signal
from contextlib import ExitStack, suppress

import click

from kvstore.base.units import parse_size
from kvstore.cli.options import ADDRESS, option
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

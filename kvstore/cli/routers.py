"""What the commands that serve routers have in common: their connection to the tier."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

import kvstore
from kvstore.cli.daemon import prepare_to_serve
from kvstore.cli.options import need, option
from kvstore.wire.address import DEFAULT_ADDRESS

tier_option = option(
    "--tier",
    default=DEFAULT_ADDRESS,
    metavar="HOST:PORT",
    help="Any shard, or several with commas. A token and TLS come from KVSTORE_* variables.",
)


@contextmanager
def serving(tier: str, *modules: str) -> Iterator[kvstore.Client]:
    need("router", *modules)
    prepare_to_serve()
    try:
        with kvstore.connect(tier) as cache:
            yield cache
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None

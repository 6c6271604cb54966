"""kvstore events"""

import click

from kvstore.cli.options import ADDRESS, option
from kvstore.cli.routers import serving, tier_option
from kvstore.wire.address import Address


@click.command()
@option("--listen", **ADDRESS, default="127.0.0.1:7500", help="Port 0 is any free one.")
@option(
    "--repeat",
    "repeat_s",
    type=click.IntRange(min=1),
    default=300,
    metavar="SECONDS",
    help="How often everything is announced again, for routers that started late.",
)
@tier_option
def events(listen: Address, repeat_s: int, tier: str) -> None:
    """Show llm-d's and Dynamo's routers what the tier holds, in vLLM's own KV events."""
    with serving(tier, "aiohttp", "msgspec") as cache:
        import asyncio

        from kvstore_router.kv_events.service import EventService

        def on_ready(address: Address) -> None:
            click.echo(f"kvstore events listening on {address}")

        asyncio.run(EventService(cache, repeat_s).run(listen, on_ready))

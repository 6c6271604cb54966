"""kvstore route"""

import gc
from collections.abc import Sequence
from urllib.parse import urlsplit

import click

from kvstore.cli.options import ADDRESS, option
from kvstore.cli.routers import serving, tier_option
from kvstore.wire.address import Address


def _url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.username is not None:
        raise ValueError("a URL with a user would be logged: clients send their own Authorization")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{text!r} is not a server's URL, such as http://127.0.0.1:8001")
    # OpenAI's clients are given the URL with /v1, so that is what people have at hand.
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _source(text: str) -> str:
    if not (source := text.strip().lower()).startswith(("dns://", "kubernetes://")):
        raise ValueError(f"{text!r} is not {_SOURCE_FORMS}")
    return source


_SOURCE_FORMS = "dns://HOST:PORT or kubernetes://NAMESPACE/SERVICE[:PORT]"
_URLS = {"type": _url, "multiple": True, "metavar": "URL"}
_SOURCES = {"type": _source, "multiple": True, "metavar": "SOURCE"}


@click.command()
@option("--replica", "replicas", **_URLS, help="A vLLM server. Repeat it for each.")
@option("--prefill", "prefillers", **_URLS, help="A server that prefills for those. Repeatable.")
@option("--discover", **_SOURCES, help=f"Find replicas at {_SOURCE_FORMS}. Repeatable.")
@option("--discover-prefill", **_SOURCES, help="Find prefill servers likewise. Repeatable.")
@option("--listen", **ADDRESS, default="127.0.0.1:8000", help="Port 0 is any free one.")
@tier_option
def route(
    replicas: Sequence[str],
    prefillers: Sequence[str],
    discover: Sequence[str],
    discover_prefill: Sequence[str],
    listen: Address,
    tier: str,
) -> None:
    """Proxy OpenAI's and Anthropic's APIs to the replica that will answer soonest."""
    replicas, prefillers = [*replicas, *discover], [*prefillers, *discover_prefill]
    if not replicas:
        raise click.UsageError("name the servers with --replica, or find them with --discover")
    if len({*replicas, *prefillers}) < len(replicas) + len(prefillers):
        raise click.UsageError("a URL is given twice: name each server once")
    with serving(tier, "aiohttp", "msgspec") as cache:
        import asyncio

        from kvstore_router.proxy.server import serve

        def on_ready(address: Address) -> None:
            click.echo(f"kvstore route listening on {address}")

        # A long prompt's keys alone would start a collection, on the way to its first token.
        gc.freeze()
        gc.set_threshold(20_000)
        asyncio.run(serve(cache, replicas, prefillers, listen, on_ready))

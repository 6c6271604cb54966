"""kvstore route and kvstore dynamo"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import click

import kvstore
from kvstore.cli.daemon import prepare_to_serve
from kvstore.cli.options import ADDRESS, need, option
from kvstore.wire.address import DEFAULT_ADDRESS, Address

_tier_option = option(
    "--tier",
    default=DEFAULT_ADDRESS,
    metavar="HOST:PORT",
    help="Any shard, or several with commas. A token and TLS come from KVSTORE_* variables.",
)


def _url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.username is not None:
        raise ValueError("a URL with a user would be logged: clients send their own Authorization")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{text!r} is not a server's URL, such as http://127.0.0.1:8001")
    # OpenAI's clients are given the URL with /v1, so that is what people have at hand.
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


_URLS = {"type": _url, "multiple": True, "metavar": "URL"}


@click.command()
@option("--replica", "replicas", **_URLS, required=True, help="A vLLM server. Repeat it for each.")
@option("--prefill", "prefillers", **_URLS, help="A server that prefills for those. Repeatable.")
@option("--listen", **ADDRESS, default="127.0.0.1:8000", help="Port 0 is any free one.")
@_tier_option
def route(replicas: Sequence[str], prefillers: Sequence[str], listen: Address, tier: str) -> None:
    """Proxy OpenAI's API to the replica that will answer soonest."""
    if len({*replicas, *prefillers}) < len(replicas) + len(prefillers):
        raise click.UsageError("a URL is given twice: name each server once")
    with _serving(tier, "aiohttp") as cache:
        import asyncio

        from kvstore_router.proxy.server import serve

        def on_ready(address: Address) -> None:
            click.echo(f"kvstore route listening on {address}")

        asyncio.run(serve(cache, replicas, prefillers, listen, on_ready))


@click.command()
@option(
    "--worker",
    "specs",
    multiple=True,
    required=True,
    metavar="KEY=VALUE,...",
    help="name=REPLICA,events=ENDPOINT[,replay=ENDPOINT] of a vLLM worker, then where its router "
    "reads: [,publish=ENDPOINT[,publish-replay=ENDPOINT]]. Repeat it for each.",
)
@option(
    "--state",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the prompts' tokens in this file across restarts.",
)
@option("--metrics", **ADDRESS, help="Serve Prometheus metrics here.")
@_tier_option
def dynamo(specs: Sequence[str], state: Path | None, metrics: Address | None, tier: str) -> None:
    """Add what the tier holds to the KV events that Dynamo's router reads."""
    with _serving(tier, "zmq", "msgspec") as cache:
        import asyncio

        from prometheus_client import start_http_server

        from kvstore_router.dynamo.bridge import Bridge
        from kvstore_router.dynamo.worker import Worker

        workers = list(map(Worker.parse, specs))
        if len({worker.events for worker in workers}) < len(workers):
            raise ValueError("an events endpoint is given twice: name each worker once")
        bridge = Bridge(cache, workers, state)
        banner = f"kvstore dynamo following {len(workers)} worker(s)"
        if metrics:
            server, _ = start_http_server(metrics.port, metrics.host, bridge.registry)
            banner += f", metrics on http://{Address(metrics.host, server.server_port)}/metrics"
        asyncio.run(bridge.run(lambda: click.echo(banner)))


@contextmanager
def _serving(tier: str, *modules: str) -> Iterator[kvstore.Client]:
    need("router", *modules)
    prepare_to_serve()
    try:
        with kvstore.connect(tier) as cache:
            yield cache
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None

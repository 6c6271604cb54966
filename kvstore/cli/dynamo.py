"""kvstore dynamo"""

from collections.abc import Sequence
from pathlib import Path

import click

from kvstore.cli.options import ADDRESS, option
from kvstore.cli.routers import serving, tier_option
from kvstore.wire.address import Address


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
@tier_option
def dynamo(specs: Sequence[str], state: Path | None, metrics: Address | None, tier: str) -> None:
    """Add what the tier holds to the KV events that Dynamo's router reads."""
    with serving(tier, "zmq", "msgspec") as cache:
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

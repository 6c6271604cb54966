"""kvstore diagnose"""

from collections.abc import Sequence

import click

from kvstore.base.units import parse_duration
from kvstore.cli.options import SECRET, json_option, option, show

_SCRAPED_S, _QUERIED_S = 30.0, 900.0


@click.command()
@click.argument("endpoints", nargs=-1, metavar="[ENDPOINT]...")
@option("--prometheus", metavar="URL", help="Ask this server instead of the endpoints.")
@option("--prometheus-token", **SECRET, help="A bearer token for it.")
@option(
    "--window",
    "window_s",
    type=parse_duration,
    metavar="DURATION",
    help="How long to watch endpoints (30s), or how far to look back in Prometheus (15m).",
)
@json_option
def diagnose(
    endpoints: Sequence[str],
    prometheus: str | None,
    prometheus_token: str | None,
    window_s: float | None,
    as_json: bool,
) -> None:
    """Say why GPUs are underused.

    Each ENDPOINT is HOST:PORT or a URL, of the metrics of vLLM, SGLang, dcgm-exporter or a shard.
    """
    if bool(endpoints) == bool(prometheus):
        raise click.UsageError("give either endpoints, such as 127.0.0.1:8000, or --prometheus")
    from rich.console import Console

    from kvstore.analysis.diagnose import report, sources

    try:
        if prometheus:
            window = sources.query_prometheus(prometheus, window_s or _QUERIED_S, prometheus_token)
        else:
            window_s = window_s or _SCRAPED_S
            with Console(stderr=True).status(f"Watching for {window_s:g} s"):
                window = sources.Scraper(endpoints).watch(window_s)
    except sources.SourceError as error:
        raise click.ClickException(str(error)) from None
    show(report.diagnose(window), as_json, report.print_report)

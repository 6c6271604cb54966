"""kvstore forecast"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from kvstore.base.printable import printable
from kvstore.base.units import format_duration, format_size, parse_duration
from kvstore.cli.columns import align
from kvstore.cli.daemon import prepare_to_serve
from kvstore.cli.options import option, show
from kvstore.cli.remote import calling, tenant_option, with_credentials
from kvstore.wire.address import DEFAULT_ADDRESS, Address
from kvstore.wire.control import Credentials

if TYPE_CHECKING:
    from kvstore.analysis.forecast.curves import Forecast, Point


@click.command()
@click.argument("address", type=Address.parse, default=DEFAULT_ADDRESS, envvar="KVSTORE_LISTEN")
@tenant_option
@option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw the forecast into this .svg, .png or .pdf file.",
)
@click.option(  # no variable: KVSTORE_METRICS is the shard's
    "--metrics",
    type=Address.parse,
    metavar="HOST:PORT",
    help="Keep running, and serve the forecast to Prometheus here.",
)
@click.option(
    "--interval",
    "interval_s",
    type=parse_duration,
    default="15m",
    metavar="DURATION",
    help="The time between forecasts, with --metrics.",
)
@with_credentials
def forecast(
    address: Address,
    tenant: str | None,
    plot: Path | None,
    metrics: Address | None,
    interval_s: float,
    credentials: Credentials,
    as_json: bool,
) -> None:
    """Give the hit rate that the tier at ADDRESS would have with more or less memory and disk."""
    from kvstore.analysis.forecast import curves
    from kvstore.analysis.live_traffic import LiveTraffic
    from kvstore.analysis.plot import check_target, draw_forecast

    if metrics:
        if plot or as_json:
            raise click.UsageError("--metrics goes with neither --plot nor --json.")
        _export(address, credentials, tenant, metrics, interval_s)
    with calling(address):
        if plot:
            check_target(plot)
        traffic = LiveTraffic(address, credentials, tenant)
        click.echo("Replaying the tier's traffic at each size", err=True)
        result = curves.forecast(traffic)
    if plot:
        try:
            draw_forecast(result, plot)
        except OSError as error:
            raise click.ClickException(str(error)) from None
    show(result, as_json, _print)


def _export(
    address: Address, credentials: Credentials, tenant: str | None, at: Address, interval_s: float
) -> None:
    from prometheus_client import CollectorRegistry, start_http_server

    from kvstore.analysis.forecast.exporter import ForecastExporter

    prepare_to_serve()
    registry = CollectorRegistry()
    registry.register(exporter := ForecastExporter(address, credentials, tenant))
    try:
        server, _ = start_http_server(at.port, at.host, registry)
    except OSError as error:
        raise click.ClickException(f"cannot listen on {at}: {error}") from None
    click.echo(f"kvstore forecast metrics on http://{Address(at.host, server.server_port)}/metrics")
    exporter.run(interval_s)


def _print(result: "Forecast") -> None:
    sampled = f", from {result.sampled_share:.1%} of the sessions" * (result.sampled_share < 1)
    click.echo(f"{result.prompts:,} prompts in {format_duration(result.window_s)}{sampled}.")
    click.echo(f"They really hit {result.measured_hit_rate:.1%} of their tokens.")
    _print_table("Memory", result.memory, result.memory_bytes, has_disk=bool(result.disk_bytes))
    _print_table("Disk" if result.disk_bytes else "A new disk", result.disk, result.disk_bytes)
    if not all(point.is_filled for point in (*result.memory, *result.disk)):
        click.echo("\n* These prompts would not have filled it, so a longer run may hit more.")
    if result.left_out_prompts:
        click.echo(f"Clients were too busy to report {result.left_out_prompts:,} more prompts.")
    if result.silent_shards:
        click.echo(f"Left out, for no answer: {printable(', '.join(result.silent_shards))}")


def _print_table(name: str, points: list["Point"], real_bytes: int, has_disk: bool = False) -> None:
    rows = [[name, "Hit rate", "From memory", ""]]
    for point in points:
        rate = f"{point.hit_rate:.1%}{'' if point.is_filled else ' *'}"
        from_memory = f"{point.memory_hit_rate:.1%}" * has_disk
        rows.append(
            [format_size(point.bytes), rate, from_memory, "now" * (point.bytes == real_bytes)]
        )
    heading, *lines = align(rows)
    click.echo("\n".join(["", click.style(heading, bold=True), *lines]))

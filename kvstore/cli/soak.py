"""kvstore soak"""

import secrets
import sys

import click

from kvstore.base.units import parse_duration
from kvstore.cli.options import json_option, option, show


@click.command()
@option(
    "--duration",
    "duration_s",
    type=parse_duration,
    default="20m",
    metavar="TIME",
    help="How long faults go on. Every kind strikes at least once.",
)
@option("--seed", type=click.IntRange(0), help="Of faults and prompts.  [default: a new one]")
@json_option
def soak(duration_s: float, seed: int | None, as_json: bool) -> None:
    """Run a local cluster under load and faults, and check every byte.

    It needs Redis, iproute2 and user namespaces, and has a network and drives of its own.
    """
    from kvstore.cli.progress import steps
    from kvstore.local import LocalError
    from kvstore_loadtest.network import isolate

    try:
        isolate()
    except LocalError as error:
        raise click.ClickException(str(error)) from None
    from kvstore_loadtest.soak.run import print_report, run_soak

    with steps() as step:
        report = run_soak(duration_s, secrets.randbits(32) if seed is None else seed, step)
    show(report, as_json, print_report)
    sys.exit(bool(report.failures))

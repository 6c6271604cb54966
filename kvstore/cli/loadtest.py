"""kvstore loadtest and kvstore loadtest users"""

import math
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

from kvstore.base.units import parse_duration
from kvstore.cli.options import ADDRESS, URLS, model_option, need, option, show
from kvstore.cli.remote import with_credentials
from kvstore.cli.vllm import need_vllm
from kvstore.wire.address import DEFAULT_ADDRESS, Address
from kvstore.wire.control import Credentials

_BLOCK_TOKENS = 128
_MAX_TOKENS, _MAX_CONCURRENCY, _MAX_STEPS = 1 << 20, 256, 12


def _steps(most: int, unit: int, text: str) -> list[int]:
    numbers = sorted({click.IntRange(unit, most)(each) for each in text.split(",")})
    if odd := [number for number in numbers if number % unit]:
        raise ValueError(f"{odd[0]} is not a multiple of the {unit} tokens that a block holds")
    if len(numbers) > _MAX_STEPS:
        raise ValueError(f"{len(numbers)} values are over the limit of {_MAX_STEPS}")
    return numbers


def _lengths(text: str) -> list[int]:
    return _steps(_MAX_TOKENS, _BLOCK_TOKENS, text)


def _levels(text: str) -> list[int]:
    return _steps(_MAX_CONCURRENCY, 1, text)


def _share(text: str) -> float:
    if not 0 <= (share := float(text)) <= 1:
        raise ValueError(f"{text} is not from 0 to 1")
    return share


def _price(text: str) -> float:
    if not 0 < (usd := float(text)) < math.inf:
        raise ValueError(f"{text} is not a price above 0")
    return usd


def _page(text: str) -> Path:
    """Checked before the run, which takes a while."""
    if (page := Path(text)).suffix.lower() != ".html" or page.is_dir():
        raise ValueError(f"{text!r} must be a file whose name ends in .html")
    if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
        raise ValueError(f"there is no folder {str(page.parent)!r} to write in")
    return page


@click.group(invoke_without_command=True, subcommand_metavar="[users ...]")
@option(
    "--output", type=_page, default="loadtest.html", metavar="FILE", help="JSON goes beside it."
)
@option("--lengths", type=_lengths, default="128,512,2048", metavar="N,...", help="Of documents.")
@option("--concurrency", type=_levels, default="1,4", metavar="N,...", help="Requests at once.")
@option("--rounds", type=click.IntRange(1, 1000), default=4, help="Bursts of each kind.")
@option("--answer-tokens", type=click.IntRange(2, 8192), default=16, help="Of each request.")
@option(
    "--target",
    "target_s",
    type=parse_duration,
    default="1s",
    metavar="TIME",
    help="Goodput counts the requests whose first token comes within this.",
)
@option("--seed", type=click.IntRange(0, (1 << 32) - 1), default=0, help="Of the documents.")
@model_option
@option("--endpoint", "endpoints", **URLS, help="A vLLM server of your own. Repeat it for each.")
@option("--tier", **ADDRESS, help=f"Any shard of those servers.  [default: {DEFAULT_ADDRESS}]")
# No variables for these: what is run is said on the command line.
@click.option("--empty-memory", metavar="COMMAND", help="Restarts your shards, to measure disk.")
@click.option("--empty-disk", metavar="COMMAND", help="Also wipes their disks, to measure backing.")
@option("--dcgm", "exporters", **URLS, help="A dcgm-exporter, to measure energy. May be repeated.")
@option(
    "--watts", type=click.IntRange(1), help="What a busy server draws beyond idle, to estimate."
)
@option(
    "--engine-hit-share",
    type=_share,
    metavar="SHARE",
    help="Of the prompts that come back, what vLLM's own cache serves today, from 0 to 1.  "
    "[default: 1 over the number of servers]",
)
@option("--server-usd-per-hour", type=_price, metavar="PRICE", help="What one server costs.")
@option("--tier-usd-per-hour", type=_price, metavar="PRICE", help="What all shards together cost.")
@option("--hardware", metavar="TEXT", help="For the conclusion: what the servers run on.")
@option("--note", metavar="TEXT", help="For the report: flags and whatever else it cannot see.")
@with_credentials
def loadtest(
    output: Path,
    model: str,
    endpoints: tuple[str, ...],
    tier: Address | None,
    empty_memory: str | None,
    empty_disk: str | None,
    exporters: tuple[str, ...],
    watts: int | None,
    engine_hit_share: float | None,
    server_usd_per_hour: float | None,
    tier_usd_per_hour: float | None,
    hardware: str | None,
    note: str | None,
    credentials: Credentials,
    as_json: bool,
    **sweep: Any,
) -> None:
    """Measure what reload from each tier gains over vLLM alone, in an HTML report.

    Without --endpoint it starts two vLLM servers and their shards on this machine.
    """
    context = click.get_current_context()
    if context.invoked_subcommand:
        return
    if not endpoints and (tier or empty_memory or empty_disk):
        raise click.UsageError("--tier, --empty-memory and --empty-disk go with --endpoint")
    need("loadtest", "requests", "jinja2", "matplotlib")
    from kvstore.cli.progress import steps
    from kvstore_loadtest.reload.conclusion import Assumptions
    from kvstore_loadtest.reload.page import print_report, write_report
    from kvstore_loadtest.reload.rig import Rig, Settings, run_command
    from kvstore_loadtest.reload.run import run_loadtest

    settings = Settings(**sweep)
    with steps() as step, ExitStack() as stack:
        if endpoints:
            named = context.get_parameter_source("model") != click.core.ParameterSource.DEFAULT
            given = {"disk": empty_memory, "backing": empty_disk}
            commands = {name: command for name, command in given.items() if command}
            rig = Rig(
                list(endpoints),
                tier or Address.parse(DEFAULT_ADDRESS),
                model if named else None,
                credentials,
                uncover={name: partial(run_command, each) for name, each in commands.items()},
                facts={f"Run before {name}": each for name, each in commands.items()},
            )
        else:
            need_vllm()
            step(f"Starting shards and two vLLM servers of {model} (this takes a minute or two)")
            from kvstore_loadtest.reload.embedded import embedded_rig

            rig = stack.enter_context(embedded_rig(model, settings, output.parent))
        if note:
            rig = replace(rig, facts={"Note": note} | rig.facts)
        rig = replace(rig, hardware=hardware or rig.hardware)
        assumed = Assumptions(engine_hit_share, server_usd_per_hour, tier_usd_per_hour)
        report = run_loadtest(rig, settings, step, watts, list(exporters), assumed)
    write_report(report, output)
    show(report, as_json, print_report)
    click.echo(f"Wrote {output} and {output.with_suffix('.json')}", err=True)
    if not report.break_even:
        raise click.ClickException("the counters prove no reload to set beside a recompute")


@loadtest.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def users(arguments: tuple[str, ...]) -> None:
    """Run Locust with our users. It takes all of Locust's arguments."""
    need("loadtest", "locust")
    # Locust would offer its page and its master, with no password, on every interface.
    on_loopback = {"LOCUST_WEB_HOST": "127.0.0.1", "LOCUST_MASTER_BIND_HOST": "127.0.0.1"}
    locustfile = files("kvstore_loadtest.users") / "locustfile.py"
    # A new process, as gevent must patch the standard library before anything else uses it.
    command = [sys.executable, "-P", "-m", "locust", "-f", str(locustfile), *arguments]
    os.execve(sys.executable, command, on_loopback | os.environ)

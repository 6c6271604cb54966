"""kvstore doctor"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import click

from kvstore.base.units import parse_size
from kvstore.cli.options import option
from kvstore.cli.remote import calling, with_credentials
from kvstore.wire.address import DEFAULT_ADDRESS, Address
from kvstore.wire.control import Credentials

_COLOURS = {"ok": "green", "absent": "dim", "slow": "yellow", "broken": "red"}


def _folder(text: str) -> Path:
    """With or without the size that `serve` wants."""
    from kvstore.store.disk.spec import DiskSpec

    try:
        return DiskSpec.parse(text).folder
    except ValueError:
        return Path(text)


_FOLDER = click.types.convert_type(_folder)
_FOLDER.envvar_list_splitter = ","  # type: ignore[misc]


@click.command()
@click.argument("address", type=Address.parse, required=False, envvar="KVSTORE_LISTEN")
@option(
    "--memory", type=parse_size, metavar="SIZE", help="The arena of a shard that is to run here."
)
@option("--disk", "folders", type=_FOLDER, multiple=True, metavar="DIR", help="And its folders.")
@with_credentials
def doctor(
    address: Address | None,
    memory: int | None,
    folders: list[Path],
    credentials: Credentials,
    as_json: bool,
) -> None:
    """Check this host, and the way to each shard of ADDRESS's cluster. Fails if one is broken."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from kvstore.analysis import doctor
    from kvstore.client.inspection import SHARDS_AT_ONCE

    here = [Path.cwd()] if os.access(".", os.W_OK) else []
    checks = [*doctor.check_host(memory), *map(doctor.check_folder, folders or here)]
    seed = address or Address.parse(DEFAULT_ADDRESS)
    with calling(seed), ThreadPoolExecutor(SHARDS_AT_ONCE) as threads:
        check_shard = partial(doctor.check_shard, credentials=credentials)
        checks += threads.map(check_shard, doctor.find_shards(seed, credentials))
    if not address and checks[-1].state == "broken":  # nobody said that one runs
        checks[-1] = replace(checks[-1], state="absent")

    if as_json:
        click.echo(json.dumps({"checks": list(map(asdict, checks))}, indent=2))
    else:
        names = (Column(name, overflow="fold") for name in ("Check", "", "Found", "Remedy"))
        table = Table(*names, box=box.SIMPLE)
        for check in checks:
            table.add_row(
                check.name, Text(check.state, _COLOURS[check.state]), check.found, check.remedy
            )
        Console(markup=False, emoji=False).print(table)
    if any(check.state == "broken" for check in checks):
        raise SystemExit(1)

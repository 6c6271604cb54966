"""What the commands' options have in common."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from kvstore.base.extras import require_extra
from kvstore.base.units import parse_size
from kvstore.wire.address import Address

Command = TypeVar("Command", bound=Callable[..., Any])
ADDRESS = {"type": Address.parse, "metavar": "HOST:PORT"}
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _unless_in_file(context: click.Context, secret: click.Parameter, value: str | None) -> Any:
    """A variable gives way to its _FILE twin, so both can be set while 0.1.0 is still in use."""
    is_variable = context.get_parameter_source(secret.name or "") is ParameterSource.ENVIRONMENT
    has_twin = f"{secret.name}_file" in [each.name for each in context.command.params]
    return None if is_variable and has_twin and os.environ.get(f"{secret.envvar}_FILE") else value


# A secret that was read from a file often ends in a newline.
SECRET = {
    "type": lambda text: text.strip() or None,
    "metavar": "SECRET",
    "callback": _unless_in_file,
}


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    """Each flag is also a KVSTORE_* variable."""
    variable = "KVSTORE_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


json_option = option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
model_option = option(
    "--model",
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
    help="A causal language model: its name on Hugging Face, or a folder.",
)


def _pass_bytes(text: str) -> int:
    if (size_bytes := parse_size(text)) < 2 << 20:
        raise ValueError(f"{text} is less than one block of 2MiB")
    return size_bytes


size_option = option(
    "--size",
    type=_pass_bytes,
    metavar="SIZE",
    default="512MiB",
    help="How many bytes each timed pass moves.",
)


def need(extra: str, *modules: str) -> None:
    """Ends the command with a message that names `extra`, unless `modules` are installed."""
    try:
        require_extra(extra, *modules)
    except ModuleNotFoundError as error:
        raise click.ClickException(str(error)) from None


def _url(text: str) -> str:
    need("loadtest", "requests")
    from kvstore_loadtest.endpoint import parse_url

    return parse_url(text)


URLS = {"type": _url, "multiple": True, "metavar": "URL"}


def show(report: Any, as_json: bool, print_tables: Callable[[Any], None]) -> None:
    if as_json:
        click.echo(json.dumps(asdict(report), indent=2))
    else:
        print_tables(report)

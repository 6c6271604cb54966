"""kvstore warm"""

from pathlib import Path

import click

from kvstore.base.limits import MAX_PIN_S
from kvstore.base.units import parse_duration
from kvstore.cli.options import FILE, URLS, json_option, option, show


def _pin_seconds(text: str) -> float:
    if (seconds := parse_duration(text)) > MAX_PIN_S:
        raise ValueError(f"{text} is over the limit of {MAX_PIN_S // 86_400} days")
    return seconds


@click.command()
@click.argument("files", metavar="FILE...", type=FILE, nargs=-1, required=True)
@option("--endpoint", "endpoints", **URLS, required=True, help="A vLLM server. Repeat it for more.")
@option("--pin", "pin_s", type=_pin_seconds, metavar="DURATION", help="Keep them for this long.")
@option("--model", default=None, help="The served name. By default, the server's first.")
@option("--salt", default=None, help="The cache_salt that later requests will have.")
@option("--chat", is_flag=True, help="Send each text as a system message, not as a plain prompt.")
@json_option
def warm(
    files: tuple[Path, ...],
    endpoints: tuple[str, ...],
    pin_s: float | None,
    model: str | None,
    salt: str | None,
    chat: bool,
    as_json: bool,
) -> None:
    """Compute documents ahead of traffic, so that the tier has their KV.

    A FILE is one document as text. If its name ends in .jsonl, each line is the body of a request
    with a `prompt` or `messages`. Put the servers' API key in OPENAI_API_KEY.
    """
    from kvstore.cli.progress import steps
    from kvstore_loadtest import warm
    from kvstore_loadtest.endpoint import EndpointError

    try:
        documents = [each for path in files for each in warm.read_documents(path, chat)]
        with steps() as step:
            report = warm.warm(documents, endpoints, warm.Terms(model, salt, pin_s), step)
    except (EndpointError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    show(report, as_json, warm.print_report)
    if report.failures:
        raise click.ClickException(f"{len(report.failures)} of {len(documents)} documents failed")
    if report.unpinned_tokens:
        raise click.ClickException(
            "not all of it is pinned: the tier is out of reach, or its pins are at their bound"
        )

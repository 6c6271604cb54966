"""kvstore trace"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kvstore.base.printable import printable
from kvstore.cli.options import FILE, need, option
from kvstore.cli.trace_record import record

if TYPE_CHECKING:
    from kvstore.analysis.trace.convert import Conversion


@click.group(commands=[record])
def trace() -> None:
    """Make a trace of your traffic for simulate, plan and loadtest. It holds no text."""


@trace.command()
@click.argument("logs", metavar="LOG...", type=FILE, nargs=-1, required=True)
@option("--model", required=True, help="Whose tokenizer: its name on Hugging Face, or a folder.")
@option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The trace to write. It is gzipped if the name ends in .gz.",
)
@option("--block-tokens", type=click.IntRange(1), default=128, help="What one id stands for.")
@option(
    "--chat-template", type=FILE, help="The template that your servers use, if not the model's."
)
@option(
    "--time-unit",
    type=click.Choice(["s", "ms", "us", "ns"], case_sensitive=False),
    help="Of times that are numbers but not Unix times.",
)
@option("--skip-invalid", is_flag=True, help="Leave out broken lines instead of stopping.")
def convert(
    logs: tuple[Path, ...],
    model: str,
    output: Path,
    block_tokens: int,
    chat_template: Path | None,
    time_unit: str | None,
    skip_invalid: bool,
) -> None:
    """Make a trace from logs of chat and completion requests in OpenAI's format.

    Each line of a LOG is a request's body, a line of a batch file, or a log record that wraps one.
    """
    if not output.parent.is_dir():
        raise click.UsageError(f"--output: there is no folder {output.parent}")
    if output.exists() and any(output.samefile(log) for log in logs):
        raise click.UsageError(f"--output would overwrite the log {output}")
    need("hf", "transformers", "jinja2")
    from kvstore.analysis.trace.convert import Conversion, write_trace
    from kvstore.analysis.trace.prompts import PromptTokenizer

    try:
        template = chat_template.read_text("utf-8-sig") if chat_template else None
        tokenizer = PromptTokenizer(model, template)
        conversion = Conversion(tokenizer.prompts, block_tokens, time_unit, skip_invalid)
        for log in logs:
            conversion.read(log)
        if not conversion.requests:
            cause = conversion.first_invalid or "no line has a request with messages or a prompt"
            raise ValueError(f"there is nothing to convert: {cause}")
        write_trace(conversion.requests, output)
    except (OSError, ValueError) as error:
        raise click.ClickException(printable(str(error))) from None
    for sentence in _summary(conversion, tokenizer.media_parts, output):
        click.echo(printable(sentence))


def _summary(conversion: "Conversion", media_parts: int, output: Path) -> Iterator[str]:
    requests = conversion.requests
    tokens = sum(request.tokens for request in requests)
    yield f"Wrote {len(requests):,} requests with {tokens:,} prompt tokens to {output}."
    if untimed := sum(request.at_s is None for request in requests):
        yield f"Requests without a time: {untimed:,}. `plan` will need --rate."
    if len(conversion.models) > 1:
        yield f"The requests name {len(conversion.models):,} models, which share no blocks."
    if media_parts:
        yield f"Images and other media, whose tokens are not counted: {media_parts:,}."
    if conversion.other_lines:
        yield f"Lines without a chat or completion request: {conversion.other_lines:,}."
    if conversion.invalid_lines:
        yield f"Invalid lines: {conversion.invalid_lines:,}. The first: {conversion.first_invalid}"

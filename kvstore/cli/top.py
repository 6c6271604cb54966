"""kvstore top"""

import logging
import os
import select
import shutil
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import click

from kvstore.base.printable import printable
from kvstore.base.units import format_duration, format_size, parse_duration
from kvstore.cli.model_rows import cause_texts, model_lines
from kvstore.cli.options import option, show
from kvstore.cli.remote import calling, with_credentials
from kvstore.cli.top_sample import Level, Sample, Sampler
from kvstore.wire.address import DEFAULT_ADDRESS, Address
from kvstore.wire.control import Credentials

if TYPE_CHECKING:
    from rich.console import RenderableType

_MOST_INTERVAL_S = 3600


@click.command()
@click.argument("address", type=Address.parse, default=DEFAULT_ADDRESS, envvar="KVSTORE_LISTEN")
@option(
    "--interval",
    "interval_s",
    type=parse_duration,
    default="1s",
    metavar="DURATION",
    help="The time between samples.",
)
@with_credentials
def top(address: Address, interval_s: float, credentials: Credentials, as_json: bool) -> None:
    """Watch the shard at ADDRESS and its cluster, until q. Off a terminal, print one sample."""
    if interval_s > _MOST_INTERVAL_S:
        raise click.BadParameter(
            f"it is over the limit of {_MOST_INTERVAL_S} s", None, None, "--interval"
        )
    from rich.console import Console
    from rich.live import Live

    # The view says which shards are down, and the client's log would be written across it.
    logging.getLogger("kvstore.client").setLevel(logging.CRITICAL)
    with calling(address):
        sampler = Sampler(address, credentials)
    console = Console(markup=False, emoji=False, highlight=False)
    with closing(sampler):
        if as_json or not sys.stdout.isatty() or console.is_dumb_terminal:
            time.sleep(interval_s)
            show(sampler.sample(), as_json, lambda sample: console.print(_view(sample)))
            return
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # to restore the terminal
        with (
            suppress(KeyboardInterrupt),
            _keyboard() as quits_within,
            Live(console=console, screen=True, auto_refresh=False) as live,
        ):
            while True:
                live.update(_view(sampler.sample()), refresh=True)
                if quits_within(interval_s):
                    return


@contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Yields a wait that any key ends, and that says whether it was q."""
    keys = [0] if os.isatty(0) else []

    def quits_within(wait_s: float) -> bool:
        pressed = select.select(keys, [], [], wait_s)[0]
        return bool(pressed) and os.read(0, 1) in (b"q", b"Q", b"")

    modes = [termios.tcgetattr(each) for each in keys]
    try:
        for each in keys:
            tty.setcbreak(each)
        yield quits_within
    finally:
        for mode in modes:
            termios.tcsetattr(0, termios.TCSAFLUSH, mode)


def _view(sample: Sample) -> "RenderableType":
    from rich import box
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    def table(names: list[str], *figures: str) -> Table:
        columns = [Column(name, overflow="fold") for name in names]
        columns += [Column(name, justify="right", no_wrap=True) for name in figures]
        return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))

    summary = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    for row in _summary(sample).items():
        summary.add_row(*row)
    tiers = table(["Tier"], "Used", "Blocks", "Read/s", "Written/s", "Evicted/s")
    for name, level in sample.tiers.items():
        bound = f" of {format_size(level.capacity_bytes)}" if level.capacity_bytes else ""
        tiers.add_row(
            f"{name}, failing on {level.failing}" if level.failing else name,
            format_size(level.used_bytes) + bound,
            f"{level.blocks:,}",
            *_rates(level),
            f"{level.evicted_blocks_per_s:,.0f}",
            style="red" if level.failing else None,
        )
    shards = table(["Shard", "State"], "Memory", "Disk", "Hits", "Read/s", "Written/s")
    for shard in sample.shards:
        figures = []
        if memory := shard.tiers.get("memory"):
            figures = [_fill(memory), _fill(shard.tiers.get("disk")), _percent(shard.hit_rate)]
            figures += _rates(memory)
        style = "red" if not memory else None if shard.state == "up" else "yellow"
        shards.add_row(printable(shard.id), shard.state, *figures, style=style)
    parts: list[RenderableType] = [summary, ""]
    if sample.models:
        lines = model_lines(sample.models, shutil.get_terminal_size().columns)
        parts += [*map(Text.from_ansi, lines), ""]
    if sample.tiers:
        parts += [tiers, ""]
    return Group(*parts, shards)


def _summary(sample: Sample) -> dict[str, str]:
    answering = sum(bool(shard.tiers) for shard in sample.shards)
    queued = "" if sample.queued_tokens is None else f", {sample.queued_tokens:,} tokens queued"
    time_saved = f"unknown: it needs {sample.time_saved_needs}"
    if saved := sample.time_saved:
        now = _between(saved.s_per_s, "{:,.2f} s".format)
        time_saved = (
            f"{now} a second, {_between(saved.since_start_s, format_duration)} since the start"
        )
    return {
        "Shards": f"{answering} of {len(sample.shards)} answer at {time.strftime('%X')}",
        "Replicas": f"{sample.replicas:,}{queued}",
        "Hit rate": f"{_percent(sample.hit_rate)} of {sample.lookup_blocks_per_s:,.0f} blocks a "
        f"second, {_percent(sample.hit_rate_since_start)} since the start",
        **cause_texts(sample.tokens_by_cause),
        "Time saved": time_saved,
    }


def _between(ends: tuple[float, float], as_text: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(as_text, ends)))


def _rates(level: Level) -> list[str]:
    return [
        format_size(round(rate)) for rate in (level.read_bytes_per_s, level.written_bytes_per_s)
    ]


def _fill(level: Level | None) -> str:
    return _percent(level.used_bytes / max(level.capacity_bytes, 1)) if level else ""


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"

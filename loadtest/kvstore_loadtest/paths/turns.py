"""Rates measured in turns with their limit, and the table of them."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

import kvstore
from kvstore.base.units import format_size
from kvstore.keys import KEY_BYTES
from kvstore.local import LocalError

BLOCK_SIZES = (2 << 20, 32 << 20)
PASSES = 7
CONNECT_S = 30.0


@dataclass(frozen=True)
class Row:
    what: str
    block_bytes: int
    gb_per_s: float
    limit: str
    limit_gb_per_s: float
    ratio: float  # the median over passes
    ratio_range: tuple[float, float]


@dataclass(frozen=True)
class Report:
    setting: str
    rows: list[Row]


def rate_of(total_bytes: int, work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return total_bytes / (time.perf_counter() - started) / 1e9


def in_turns(
    what: str, block_bytes: int, ours: Callable[[], float], limit: str, bare: Callable[[], float]
) -> Row:
    """After one pass to warm up. Who goes first alternates."""
    pairs = [
        (ours(), bare()) if turn % 2 else (bare(), ours())[::-1] for turn in range(PASSES + 1)
    ][1:]
    rate, limit_rate = map(median, zip(*pairs, strict=True))
    ratios = sorted(one / other for one, other in pairs)
    return Row(what, block_bytes, rate, limit, limit_rate, median(ratios), (ratios[0], ratios[-1]))


class Chain:
    """Puts and gets all of `blocks`, or fails. The client is given what `wrap` makes of them."""

    def __init__(
        self, cache: kvstore.Client, blocks: Any, wrap: Callable[[Any], Any] = lambda same: same
    ) -> None:
        self._wrap = wrap
        if not cache.transport:
            raise LocalError("the client did not reach the shard: see the warning above")
        self._cache = cache
        self._blocks = blocks
        self.put()

    def put(self) -> float:
        self._keys = [secrets.token_bytes(KEY_BYTES) for _ in self._blocks]
        return self._timed(self._cache.put, self._blocks)

    def get(self, into: Any) -> float:
        into[:] = 0
        if getattr(into, "is_cuda", False):
            into[0, 0].item()  # waits for that
        rate = self._timed(self._cache.get, into)
        if not (into == self._blocks).all():
            raise LocalError("a get gave other bytes than were put")
        return rate

    def _timed(self, call: Callable[[Any, Any], int], blocks: Any) -> float:
        def work() -> None:
            if (count := call(self._keys, self._wrap(blocks))) < len(blocks):
                raise LocalError(f"only {count} of {len(blocks)} blocks moved")

        return rate_of(blocks.nbytes, work)


def print_report(report: Report) -> None:
    names = ("What", "Block", "GB/s", "Beside", "GB/s", "Ratio", "Range")
    table = Table(*names, box=box.SIMPLE, caption=report.setting)
    for row in report.rows:
        table.add_row(
            row.what,
            format_size(row.block_bytes),
            f"{row.gb_per_s:.2f}",
            row.limit,
            f"{row.limit_gb_per_s:.2f}",
            f"{row.ratio:.2f}",
            "{:.2f} to {:.2f}".format(*row.ratio_range),
        )
    Console(markup=False).print(table)

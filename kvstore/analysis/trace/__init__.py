"""Reads a trace of requests, whose prompts are given as ids of blocks."""

import math
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvstore.analysis.trace.formats import Row, parse_row
from kvstore.analysis.trace.lines import numbered_lines, parse_object

BLOCK_TOKENS = 512
MAX_TRACE_BLOCKS = 1 << 26
# Unix times in seconds from 2017 on, when they are read as milliseconds. No trace starts so late.
_MISREAD_FROM_S, _MISREAD_TO_S = 1.5e6, 4e6


class Request(NamedTuple):
    """One prompt of a trace, as `read_trace` returns it to the simulator and the planner."""

    tokens: int
    # Numbered from 1 in order of appearance. A block stands for all before it too.
    chain: list[int]
    # The `timestamp` in seconds and the `output_length`, where the trace has usable ones.
    at_s: float | None = None
    answer_tokens: int = 0
    # The tokens that one id stands for, if the trace says so. All its requests have the same.
    block_tokens: int | None = None


class Entry(NamedTuple):
    """A request with what its line said, for a reader that demands more of a line than we do."""

    request: Request
    line_number: int
    has_answer_tokens: bool


class BlockNumbers:
    """Numbers blocks from 1. As with keys, the same id behind another prefix is another block."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Hashable, Hashable], int] = {}
        self._blocks = 0

    def chain(self, ids: Sequence[Hashable], namespace: Hashable = None) -> list[int]:
        self._blocks += len(ids) + 1
        _check_size(self._blocks)
        numbers, chain = self._numbers, []
        parent: Hashable = (namespace,)
        for each in ids:
            chain.append(parent := numbers.setdefault((parent, each), len(numbers) + 1))
        return chain


def read_trace(path: Path) -> list[Request]:
    """Returns the requests in order of arrival, or in the file's order if one has no time."""
    return [entry.request for entry in read_entries(path)]


def read_entries(path: Path) -> list[Entry]:
    numbers, entries = BlockNumbers(), []
    last_turn_at_s: dict[str, float | None] = {}
    time_scale = 0
    for line_number, line in numbered_lines(path):
        try:
            if not (row := parse_row(parse_object(line))):
                continue
            _check_stated_size(row)
            chain = numbers.chain(row.ids, (row.model, row.block_tokens))
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from None
        if row.at_s is not None:
            time_scale = time_scale or (1000 if _MISREAD_FROM_S <= row.at_s < _MISREAD_TO_S else 1)
            row = row._replace(at_s=row.at_s * time_scale)
        at_s = _arrival_s(row, last_turn_at_s)
        request = Request(row.tokens, chain, at_s, row.answer_tokens or 0, row.block_tokens)
        entries.append(Entry(request, line_number, row.answer_tokens is not None))
    if not any(entry.request.tokens for entry in entries):
        raise ValueError(f"{path} has no request with any tokens")
    # Dynamo, for one, writes a request when it ends.
    if all(entry.request.at_s is not None for entry in entries):
        entries.sort(key=lambda entry: entry.request.at_s or 0)
    if len({entry.request.block_tokens for entry in entries}) > 1:
        try:
            return list(_in_one_size(entries))
        except ValueError as error:
            raise ValueError(f"{path} has blocks of several sizes: {error}") from None
    return entries


def fits_block_tokens(trace: Sequence[Request], block_tokens: int) -> bool:
    """Says whether the trace states this size, or has about one id for every so many tokens."""
    if stated := trace[0].block_tokens:
        return stated == block_tokens
    tokens, ids = sum(each.tokens for each in trace), sum(len(each.chain) for each in trace)
    return ids > 0 and abs(tokens / block_tokens - ids) <= len(trace)


def find_block_tokens(trace: Sequence[Request], given: int | None = None) -> int:
    """Returns the tokens that one id stands for. Another size would make every figure wrong."""
    stated = trace[0].block_tokens
    if stated and given and stated != given:
        raise ValueError(
            f"the trace says that an id stands for {stated:,} tokens, not {given:,}: "
            "leave out --block-tokens"
        )
    if known := stated or given:
        return known
    # A last block may be partly filled, and may have an id or not.
    sizes = [
        size
        for size in (1 << power for power in range(16))
        if all(abs(each.tokens / size - len(each.chain)) < 1 for each in trace)
    ]
    tokens, ids = sum(each.tokens for each in trace), sum(len(each.chain) for each in trace)
    if ids and len(sizes) == 1:
        return sizes[0]
    if fits_block_tokens(trace, BLOCK_TOKENS):
        return BLOCK_TOKENS
    raise ValueError(
        f"the trace has {ids:,} hash_ids for {tokens:,} tokens, which shows no one size of "
        "block: give --block-tokens"
    )


def _check_size(blocks: int) -> None:
    if blocks > MAX_TRACE_BLOCKS:
        raise ValueError(f"the trace is over the limit of {MAX_TRACE_BLOCKS:,} blocks")


def _check_stated_size(row: Row) -> None:
    if row.block_tokens and len(row.ids) > math.ceil(row.tokens / row.block_tokens):
        raise ValueError(
            f"{len(row.ids):,} ids are too many for {row.tokens:,} tokens "
            f"in blocks of {row.block_tokens:,}"
        )


def _arrival_s(row: Row, last_turn_at_s: dict[str, float | None]) -> float | None:
    """A delay counts from the last turn's answer, whose time no trace has. Its start stands in."""
    at_s = row.at_s
    if row.session is not None:
        before_s = last_turn_at_s.get(row.session)
        if at_s is None and before_s is not None and row.delay_s is not None:
            at_s = before_s + row.delay_s
        last_turn_at_s[row.session] = at_s
    return at_s


def _in_one_size(entries: list[Entry]) -> Iterator[Entry]:
    """Splits the blocks of several models into the largest size that divides them all."""
    sizes = [entry.request.block_tokens or 0 for entry in entries]
    if not all(sizes):
        raise ValueError(f"line {entries[sizes.index(0)].line_number} has no block_tokens")
    common = math.gcd(*sizes)
    pairs = list(zip(entries, sizes, strict=True))
    _check_size(sum(len(entry.request.chain) * size // common for entry, size in pairs))
    numbers = BlockNumbers()
    for entry, size in pairs:
        parts = [block for block in entry.request.chain for _ in range(size // common)]
        chain = numbers.chain(parts[: math.ceil(entry.request.tokens / common)])
        yield entry._replace(request=entry.request._replace(chain=chain, block_tokens=common))

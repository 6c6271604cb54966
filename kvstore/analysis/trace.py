"""Reads Mooncake's and Qwen-Bailian's traces: a line of JSON with `hash_ids` for each request."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvstore.base.limits import MAX_KEYS_PER_CALL

BLOCK_TOKENS = 512
MAX_LINE_BYTES = 8 << 20
MAX_TRACE_BLOCKS = 1 << 26
_NOT_AN_ARRAY = "a trace is not an array, and `jq -c '.[]'` makes lines of one"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,39}")
_GZIP_MAGIC = b"\x1f\x8b"


class Request(NamedTuple):
    """One prompt of a trace, as `read_trace` returns it to the simulator and the planner."""

    tokens: int
    # Numbered from 1 in order of appearance. A block stands for all before it too.
    chain: list[int]
    # The `timestamp` in seconds and the `output_length`, where the trace has usable ones.
    at_s: float | None = None
    answer_tokens: int = 0


def read_trace(path: Path) -> list[Request]:
    numbers: dict[tuple[int, int | str], int] = {}
    trace, blocks = [], 0
    for line_number, line in numbered_lines(path):
        try:
            tokens, ids, at_s, answer_tokens = _parse(line)
            if (blocks := blocks + len(ids) + 1) > MAX_TRACE_BLOCKS:
                raise ValueError(f"the trace is over the limit of {MAX_TRACE_BLOCKS:,} blocks")
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from None
        # As with keys, the same id behind another prefix is another block.
        block = 0
        chain = [block := numbers.setdefault((block, each), len(numbers) + 1) for each in ids]
        trace.append(Request(tokens, chain, at_s, answer_tokens))
    if not any(request.tokens for request in trace):
        raise ValueError(f"{path} has no request with any tokens")
    return trace


def fits_block_tokens(trace: Sequence[Request], block_tokens: int) -> bool:
    """Says whether the trace has about one id for every so many tokens."""
    tokens, ids = sum(each.tokens for each in trace), sum(len(each.chain) for each in trace)
    return ids > 0 and abs(tokens / block_tokens - ids) <= len(trace)


def find_block_tokens(trace: Sequence[Request]) -> int:
    """Returns the tokens that one id stands for. Another size would make every figure wrong."""
    tokens, ids = sum(each.tokens for each in trace), sum(len(each.chain) for each in trace)
    if fits_block_tokens(trace, BLOCK_TOKENS):
        return BLOCK_TOKENS
    # A last block may be partly filled, and may have an id or not.
    sizes = [
        size
        for size in (1 << power for power in range(16))
        if all(abs(each.tokens / size - len(each.chain)) < 1 for each in trace)
    ]
    if not ids or len(sizes) != 1:
        raise ValueError(
            f"the trace has {ids:,} hash_ids for {tokens:,} tokens, which shows no one size of "
            "block: give --block-tokens"
        )
    return sizes[0]


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    with path.open("rb") as raw:
        unpacked = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        file = io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape")
        try:
            while line := file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if line.strip() or len(line) > MAX_LINE_BYTES:
                    yield number, line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}, line {number + 1}: the gzip is damaged: {error}") from None


def _parse(line: str) -> tuple[int, list[int | str], float | None, int]:
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_LINE_BYTES >> 20} MiB")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        cause = _NOT_AN_ARRAY if line.lstrip().startswith("[") else error.msg
        cause += f" (column {error.colno})"
        raise ValueError(f"not one JSON object in UTF-8: {cause}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(record, dict):
        cause = f": {_NOT_AN_ARRAY}" * isinstance(record, list)
        raise ValueError(f"expected an object with input_length and hash_ids{cause}")
    fields = {name.strip().lower(): value for name, value in record.items()}
    if missing := [name for name in ("input_length", "hash_ids") if name not in fields]:
        raise ValueError(f"{' and '.join(missing)} missing")
    tokens, ids = fields["input_length"], fields["hash_ids"]
    if isinstance(tokens, str) and tokens.strip().isdecimal():
        tokens = int(tokens)
    if type(tokens) not in (int, float) or not 0 <= tokens < 1 << 32 or tokens % 1:
        raise ValueError(f"input_length must be a whole number of tokens, not {tokens!r:.40}")
    if isinstance(ids, list) and set(map(type, ids)) != {int}:
        ids = [_plain_id(each) for each in ids]
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise ValueError(f"hash_ids must be a list of integers or strings, not {ids!r:.40}")
    if len(ids) > MAX_KEYS_PER_CALL:
        raise ValueError(f"{len(ids):,} hash_ids are over the limit of {MAX_KEYS_PER_CALL:,}")
    at_s, answer_tokens = _number(fields.get("timestamp")), _number(fields.get("output_length"))
    # Only Qwen-Bailian's records name a parent, and only their times are in seconds already.
    if at_s is not None and "parent_chat_id" not in fields:
        at_s /= 1000
    return int(tokens), ids, at_s, int(min(max(answer_tokens or 0, 0), (1 << 32) - 1))


def _plain_id(value: object) -> object:
    """7, 7.0 and "7" are one id. A larger float has lost digits, so it is none."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        return int(value)
    return int(value) if isinstance(value, str) and _INTEGER.fullmatch(value) else value


def _number(value: object) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None

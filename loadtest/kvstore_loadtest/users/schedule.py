"""A Mooncake trace as requests in order of time, with tokens that share what its prompts share."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvstore.analysis.trace import BLOCK_TOKENS, find_block_tokens, numbered_lines, read_trace
from kvstore_loadtest.endpoint import MAX_PROMPT_TOKENS, token_ids


class Arrival(NamedTuple):
    # After the first.
    at_s: float
    number: int
    tokens: int
    chain: list[int]
    answer_tokens: int | None
    block_tokens: int = BLOCK_TOKENS

    def prompt(self, seed: int, scale: float) -> list[int]:
        block_tokens = max(round(self.block_tokens * scale), 1)
        tokens = max(-(-self.tokens * block_tokens // self.block_tokens), 1)
        blocks = self.chain[: -(-tokens // block_tokens)]
        named = [token for block in blocks for token in token_ids(block_tokens, seed, block)]
        # What no id stands for is nobody else's. Blocks are numbered from 1.
        return named[:tokens] + token_ids(max(tokens - len(named), 0), seed, 0, self.number)


def read_schedule(path: Path) -> list[Arrival]:
    arrivals: list[Arrival] = []
    requests = read_trace(path)
    times_s, block_tokens = [request.at_s for request in requests], BLOCK_TOKENS
    with suppress(ValueError):  # Mooncake's size holds unless the lengths show another.
        block_tokens = find_block_tokens(requests)
    for request, at_s, (line_number, line) in zip(
        requests, times_s, numbered_lines(path), strict=True
    ):
        try:
            if at_s is None:
                raise ValueError("a replay needs a timestamp, in milliseconds")
            if request.tokens > MAX_PROMPT_TOKENS:
                raise ValueError(f"input_length is over the limit of {MAX_PROMPT_TOKENS:,}")
            arrivals.append(
                Arrival(at_s, len(arrivals) + 1, *request[:2], _answer_tokens(line), block_tokens)
            )
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from None
    first_s = min(arrivals).at_s
    return [each._replace(at_s=each.at_s - first_s) for each in sorted(arrivals)]


def _answer_tokens(line: str) -> int | None:
    fields = {name.strip().lower(): value for name, value in json.loads(line).items()}
    if (value := fields.get("output_length")) is None:
        return None
    digits = str(value).strip().removesuffix(".0")
    if not digits.isdecimal() or int(digits) > MAX_PROMPT_TOKENS:
        raise ValueError(
            f"output_length must be from 0 to {MAX_PROMPT_TOKENS:,}, not {value!r:.40}"
        )
    return int(digits)

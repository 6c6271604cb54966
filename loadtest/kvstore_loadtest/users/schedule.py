"""A trace as requests in order of time, with tokens that share what its prompts share."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvstore.analysis.trace import BLOCK_TOKENS, find_block_tokens, read_entries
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
    entries = read_entries(path)
    block_tokens = BLOCK_TOKENS
    with suppress(ValueError):  # Mooncake's size holds unless the trace shows another.
        block_tokens = find_block_tokens([entry.request for entry in entries])
    arrivals: list[Arrival] = []
    for request, line_number, has_answer_tokens in entries:
        where = f"{path}, line {line_number}"
        if request.at_s is None:
            raise ValueError(f"{where}: a replay needs a timestamp, in milliseconds")
        if max(request.tokens, request.answer_tokens) > MAX_PROMPT_TOKENS:
            raise ValueError(f"{where}: a length is over the limit of {MAX_PROMPT_TOKENS:,} tokens")
        arrivals.append(
            Arrival(
                request.at_s,
                len(arrivals) + 1,
                request.tokens,
                request.chain,
                request.answer_tokens if has_answer_tokens else None,
                block_tokens,
            )
        )
    return [each._replace(at_s=each.at_s - arrivals[0].at_s) for each in arrivals]

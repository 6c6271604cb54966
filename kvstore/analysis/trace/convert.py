"""`kvstore trace convert`: makes a trace that holds no text or token from logs of requests."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_intdigest

from kvstore.analysis.trace import BlockNumbers, Request
from kvstore.analysis.trace.lines import numbered_lines, open_for_writing
from kvstore.analysis.trace.logs import LoggedRequest, find_request
from kvstore.base.limits import MAX_KEYS_PER_CALL

Tokenize = Callable[[dict[str, Any]], list[list[int]]]


@dataclass
class Conversion:
    """Gathers the requests of logs, and counts the lines that gave none."""

    tokenize: Tokenize
    block_tokens: int
    time_unit: str | None = None
    skip_invalid: bool = False
    # An answer whose length the log does not give has 0 tokens.
    requests: list[Request] = field(default_factory=list)
    models: set[str] = field(default_factory=set)
    other_lines: int = 0
    invalid_lines: int = 0
    first_invalid: str | None = None
    # A block's id is its place in the order of appearance, which says nothing of its content.
    _numbers: BlockNumbers = field(default_factory=BlockNumbers)

    def read(self, log: Path) -> None:
        for line_number, line in numbered_lines(log):
            try:
                logged = find_request(line, self.time_unit)
                prompts = self.tokenize(logged.body) if logged else []
                if any(len(each) > MAX_KEYS_PER_CALL * self.block_tokens for each in prompts):
                    raise ValueError(f"a prompt is over the limit of {MAX_KEYS_PER_CALL:,} blocks")
            except ValueError as error:
                cause = f"{log}, line {line_number}: {error}"
                if not self.skip_invalid:
                    raise ValueError(f"{cause}. --skip-invalid leaves such lines out") from None
                self.invalid_lines += 1
                self.first_invalid = self.first_invalid or cause
                continue
            if logged:
                self._add(logged, prompts)
            else:
                self.other_lines += 1

    def _add(self, logged: LoggedRequest, prompts: list[list[int]]) -> None:
        # Another adapter or another salt shares no block.
        model, salt = (str(logged.body.get(name, "")) for name in ("model", "cache_salt"))
        self.models.add(model)
        answer_tokens = (logged.answer_tokens or 0) // len(prompts)
        for tokens in filter(None, prompts):
            digests = [
                xxh3_128_intdigest(repr(tokens[start : start + self.block_tokens]).encode())
                for start in range(0, len(tokens), self.block_tokens)
            ]
            chain = self._numbers.chain(digests, (model, salt))
            self.requests.append(
                Request(len(tokens), chain, logged.at_s, answer_tokens, self.block_tokens)
            )


def write_trace(requests: Sequence[Request], path: Path) -> None:
    """Writes Mooncake's format, gzipped if the name says so. Times count from the first request."""
    with open_for_writing(path) as file:
        file.writelines(json.dumps(record) + "\n" for record in _records(requests))


def _records(requests: Sequence[Request]) -> Iterator[dict[str, object]]:
    times_s = [request.at_s for request in requests if request.at_s is not None]
    if len(times_s) == len(requests):
        requests = sorted(requests, key=lambda request: request.at_s or 0)
    first_s = min(times_s, default=0)
    for request in requests:
        record = {
            "timestamp": None if request.at_s is None else round((request.at_s - first_s) * 1000),
            "input_length": request.tokens,
            "output_length": request.answer_tokens or None,
            "hash_ids": request.chain,
            "block_tokens": request.block_tokens,
        }
        yield {name: value for name, value in record.items() if value is not None}

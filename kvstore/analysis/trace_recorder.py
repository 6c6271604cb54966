"""Writes live traffic as a trace in Mooncake's format, for `kvstore trace record`."""

import json
import secrets
from hashlib import blake2b
from operator import attrgetter
from typing import TextIO

from kvstore.analysis.live_traffic import LivePrompt, LiveTraffic
from kvstore.base.labels import model_tag

# Clients tell of a prompt with their next heartbeat. After this long, none is still on its way.
SETTLE_S = 2.5
# JSON's numbers are exact up to 53 bits in every reader.
_ID_SHIFT = 64 - 53


class TraceRecorder:
    """Follows a tier's traffic from now on, and writes a line for each prompt in order of time.

    A block's id is a keyed hash whose key is never stored, so it cannot be matched to the block's
    key, nor to the same block in another recording.
    """

    def __init__(self, traffic: LiveTraffic, output: TextIO, model: str | None) -> None:
        self.written_prompts = 0
        # A trace has one size of block, which is that of its first prompt.
        self.other_size_prompts = self._block_tokens = 0
        self._traffic = traffic
        self._output = output
        self._model_tag = model_tag(model) if model else None
        self._hash = blake2b(key=secrets.token_bytes(32), digest_size=8)
        self._started_at_us = traffic.now_us
        self._waiting: list[LivePrompt] = []
        traffic.skip_history()

    def poll(self, until_s: float | None = None) -> None:
        """Writes what has settled, or with `until_s`, all up to that long after the start."""
        self._waiting += (
            prompt
            for prompt in self._traffic.read()
            if prompt.at_us >= self._started_at_us
            and self._model_tag in (None, prompt.served.model)
        )
        end_us = self._traffic.now_us - SETTLE_S * 1e6
        if until_s is not None:
            end_us = self._started_at_us + until_s * 1e6
        due = [prompt for prompt in self._waiting if prompt.at_us <= end_us]
        self._waiting = [prompt for prompt in self._waiting if prompt.at_us > end_us]
        for prompt in sorted(due, key=attrgetter("at_us")):
            self._write(prompt)
        self._output.flush()

    def _write(self, prompt: LivePrompt) -> None:
        self._block_tokens = self._block_tokens or prompt.block_tokens
        if prompt.block_tokens != self._block_tokens:
            self.other_size_prompts += 1
            return
        # The format has no place for the blocks of the answer.
        ids = prompt.block_ids()[: prompt.tokens // prompt.block_tokens]
        line = {
            "timestamp": (prompt.at_us - self._started_at_us) // 1000,
            "input_length": prompt.tokens,
            "output_length": prompt.served.answer_tokens,
            "hash_ids": [self._disguise(each) for each in ids.tolist()],
            "block_tokens": prompt.block_tokens,
        }
        self._output.write(json.dumps(line) + "\n")
        self.written_prompts += 1

    def _disguise(self, block_id: int) -> int:
        keyed = self._hash.copy()
        keyed.update(block_id.to_bytes(8))
        return int.from_bytes(keyed.digest()) >> _ID_SHIFT

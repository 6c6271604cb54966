"""Collects a client's prompts, which go to a shard with a heartbeat and so delay no call."""

import secrets
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kvstore.base.arrays import KEY, hashes_of
from kvstore.base.labels import is_valid_model_name, model_tag
from kvstore.base.limits import MAX_MODELS, MAX_TRAFFIC_BYTES
from kvstore.base.token_causes import TokenCause
from kvstore.keys import KEY_BYTES
from kvstore.wire import shard_pb2 as pb

# These bound the time that one batch holds the GIL, and the memory that the queue takes.
_MAX_PROMPTS, _MAX_KEY_BYTES = 4096, 2 * MAX_TRAFFIC_BYTES


class ServedPrompt(NamedTuple):
    """A request that an engine has accounted for, and that waits to be sent."""

    at: float
    keys: bytes
    model: str
    message: pb.Served
    tokens_by_cause: Mapping[TokenCause, int]


class LookedUp(NamedTuple):
    """A plain client's prompt. It is described only when it is sent, to keep lookups quick."""

    at: float
    keys: bytes
    hit_keys: int
    # These keys know their model and their tokens, if they came from a `Namespace`.
    first: bytes
    last: bytes

    def describe(self) -> ServedPrompt:
        key_count, first, last = len(self.keys) // KEY_BYTES, self.first, self.last
        block_tokens, parts = getattr(first, "block_tokens", 0), 1
        if block_tokens and (end_token := getattr(last, "end_token", 0)):
            blocks = (end_token - getattr(first, "end_token", 0)) // block_tokens + 1
            parts = max(key_count // max(blocks, 1), 1)
        message = pb.Served(
            tokens=key_count // parts * block_tokens,
            block_tokens=block_tokens,
            parts=parts,
            hit_blocks=self.hit_keys // parts,
        )
        keys = self.keys if parts == 1 else np.frombuffer(self.keys, KEY)[::parts].tobytes()
        return ServedPrompt(self.at, keys, getattr(first, "model", ""), message, {})


class TrafficQueue:
    """The prompts since the last heartbeat. Any thread adds, and any monitor thread takes them.

    It has no lock, because a race can at worst misjudge how full the queue is until the next take.
    """

    def __init__(self) -> None:
        self._prompts: deque[ServedPrompt | LookedUp] = deque()
        self._key_bytes = self._left_out = 0
        self._client = secrets.randbits(64)

    def __bool__(self) -> bool:
        return bool(self._prompts)

    def add(self, prompt: ServedPrompt | LookedUp) -> None:
        if len(self._prompts) < _MAX_PROMPTS and self._key_bytes < _MAX_KEY_BYTES:
            self._key_bytes += len(prompt.keys)
            self._prompts.append(prompt)
        else:
            self._left_out += 1

    def take(self) -> pb.Traffic:
        prompts, self._prompts, self._key_bytes = self._prompts, deque(), 0
        log, self._left_out = pb.ServedLog(left_out_prompts=self._left_out), 0
        now, models = time.monotonic(), dict[str, pb.ModelStatus]()
        log.client, log.made_at_us = self._client, round(now * 1e6)
        while prompts:
            prompt = prompts.popleft()
            if isinstance(prompt, LookedUp):
                prompt = prompt.describe()
            prompt.message.age_us = max(round((now - prompt.at) * 1e6), 0)
            prompt.message.hashes = hashes_of(prompt.keys).astype("<u4").tobytes()
            if prompt.model not in models:
                models[prompt.model] = _new_model(prompt.model)
            prompt.message.model = models[prompt.model].tag
            log.prompts.append(prompt.message)
            _count(models[prompt.model], prompt)
        return pb.Traffic(log=log.SerializeToString(), models=list(models.values())[:MAX_MODELS])


def _new_model(name: str) -> pb.ModelStatus:
    return pb.ModelStatus(tag=model_tag(name), name=name if is_valid_model_name(name) else "")


def _count(model: pb.ModelStatus, prompt: ServedPrompt) -> None:
    served = prompt.message
    model.block_tokens, model.parts = served.block_tokens, served.parts
    model.block_bytes = served.block_bytes
    model.prompt_tokens += served.tokens
    if not prompt.tokens_by_cause:
        model.hit_tokens += served.hit_blocks * served.block_tokens
    for cause, tokens in prompt.tokens_by_cause.items():
        model.tokens_by_cause[cause.label] += tokens
        model.hit_tokens += tokens * cause.is_hit

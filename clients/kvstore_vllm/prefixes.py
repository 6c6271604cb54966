"""Each request's keys, and how many of them the tier has, found off the scheduler's thread."""

import logging
import time
from collections.abc import Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile

from vllm.config import VllmConfig
from vllm.v1.request import Request

import kvstore
from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.engine.weights import WeightsChangedError
from kvstore.keys import part_keys
from kvstore_vllm import identity
from kvstore_vllm.adapters import Adapters

_LOOKUP_THREADS = 4
_log = logging.getLogger("kvstore.vllm")


@dataclass
class Chain:
    """A request's keys, which grow as it generates."""

    space: kvstore.Namespace
    request: Request
    adapter: str | None
    media: list[kvstore.Media]
    most_tokens: int | None
    _keys: list[bytes] = field(default_factory=list)

    def keys(self) -> list[bytes]:
        request = self.request
        tokens = request.all_token_ids[
            len(known := self._keys) * self.space.block_tokens : self.most_tokens
        ]
        salt = request.cache_salt or None
        self._keys = keys = self.space.keys(tokens, salt, self.adapter, self.media, after=known)
        return keys


@dataclass(frozen=True)
class Found:
    blocks: int
    round_trip_s: float


@dataclass(eq=False)
class Prefix:
    """One request's lookups. `chain` stays None if its tokens do not determine its KV."""

    request: Request
    chain: Chain | None = None
    found: Found | None = None
    # Whether `found` must be all in the tier, as for a hand-over, and not partly in the engine.
    needs_tier: bool = False
    looked_up_at: float = 0.0
    lookup: Future[None] | None = None

    @property
    def looking(self) -> bool:
        return self.lookup is not None and not self.lookup.done()


class Prefixes:
    """A request has one lookup at a time, so the queue is bounded by the engine's own."""

    def __init__(self, config: VllmConfig, client: kvstore.Client, block_tokens: int) -> None:
        self.parts: Sequence[str] = ()
        self.held: Container[bytes] = ()
        self._client = client
        self._adapters = Adapters(identity.adapter_settings(config))
        self._media_is_named = identity.media_is_named_by_content(config)
        self._threads = ThreadPoolExecutor(_LOOKUP_THREADS, "kvstore-lookup")
        self.space: kvstore.Namespace | None = None
        try:
            self.space = identity.find_namespace(config, block_tokens)
        except WeightsChangedError as error:
            self.stop_sharing(str(error))

    @property
    def most_blocks(self) -> int:
        return MAX_KEYS_PER_CALL // len(self.parts)

    def stop_sharing(self, reason: str) -> None:
        self.space = None
        _log.warning("kvstore: not sharing until vLLM is restarted: %s", reason)

    def look_up(self, prefix: Prefix) -> None:
        if not prefix.looking:
            prefix.looked_up_at = time.monotonic()
            prefix.lookup = self._threads.submit(self._look_up, prefix)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _look_up(self, prefix: Prefix) -> None:
        found = Found(0, 0.0)
        try:
            prefix.chain = prefix.chain or self._chain(prefix.request)
            if prefix.chain and (keys := prefix.chain.keys()):
                # The tier may have a chain's tail and leave its head to us.
                held = () if prefix.needs_tier else self.held
                first = len(list(takewhile(held.__contains__, keys)))
                pieces = part_keys(keys[first : self.most_blocks], self.parts)
                started = time.monotonic()
                blocks = first + self._client.lookup(pieces) // len(self.parts)
                found = Found(blocks, time.monotonic() - started)
        except Exception:
            _log.exception("kvstore: a lookup failed, so its request goes without the tier")
            prefix.chain = None
        prefix.found = found

    def _chain(self, request: Request) -> Chain | None:
        # A streaming session's tokens may be taken back.
        if self.space is None or request.prompt_embeds is not None or request.resumable:
            return None
        adapter = None
        if request.lora_request and not (adapter := self._adapters.name(request.lora_request)):
            return None
        media = [
            kvstore.Media(item.mm_position.offset, item.identifier) for item in request.mm_features
        ]
        unnamed_from = min(media).start_token if media and not self._media_is_named else None
        return Chain(self.space, request, adapter, media, unnamed_from)

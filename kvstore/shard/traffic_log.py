"""What one tenant's clients have told this shard of their prompts."""

import threading
from collections import deque
from itertools import islice

from kvstore.base.labels import Clock, is_valid_model_name
from kvstore.base.limits import MAX_MODELS, MAX_TRAFFIC_BYTES
from kvstore.base.token_causes import TokenCause
from kvstore.store.tiered_store import TieredStore
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.packed import ProtocolError

# All tenants of a shard share this many bytes of history.
LOG_BYTES = 32 << 20
_BATCH_OVERHEAD_BYTES = 160
# A false count must not overflow the sums.
_MAX_NEW_TOKENS = 1 << 32
_LABELS = {cause.label for cause in TokenCause}


class TrafficLog:
    """Keeps the latest prompts for forecasts and traces, and counts each model's tokens.

    Sessions call `add` with each heartbeat's batch. The prompts are kept as they came and never
    parsed, so they cost the shard almost no time. The lock guards the batches and the counts.
    """

    def __init__(self, max_bytes: int, clock: Clock, policy: str) -> None:
        self._policy, self._started_at_us = policy, clock.now_us()
        self._max_bytes = max_bytes
        self._clock = clock
        self._lock = threading.Lock()
        self._batches: deque[tuple[int, bytes]] = deque()
        self._size_bytes = self._forgotten_batches = 0
        self._models: dict[int, pb.ModelStatus] = {}

    def add(self, traffic: pb.Traffic) -> None:
        if len(log := traffic.log) > MAX_TRAFFIC_BYTES:
            raise ProtocolError(f"a batch of prompts is over {MAX_TRAFFIC_BYTES} bytes")
        with self._lock:
            self._batches.append((self._clock.now_us(), log))
            self._size_bytes += len(log) + _BATCH_OVERHEAD_BYTES
            while self._size_bytes > self._max_bytes:
                self._size_bytes -= len(self._batches.popleft()[1]) + _BATCH_OVERHEAD_BYTES
                self._forgotten_batches += 1
            for news in traffic.models[:MAX_MODELS]:
                if news.tag in self._models or len(self._models) < MAX_MODELS:
                    _count(self._models.setdefault(news.tag, pb.ModelStatus(tag=news.tag)), news)

    def read(self, first_batch: int) -> pb.TrafficReply:
        """Returns the batches from this number on, for as many as fit one reply."""
        with self._lock:
            skipped = max(first_batch - self._forgotten_batches, 0)
            reply = pb.TrafficReply(
                first_batch=self._forgotten_batches + skipped,
                end_batch=self._forgotten_batches + len(self._batches),
                size_bytes=self._size_bytes,
                now_us=self._clock.now_us(),
                policy=self._policy,
                started_at_us=self._started_at_us,
            )
            room_bytes = MAX_TRAFFIC_BYTES + _BATCH_OVERHEAD_BYTES
            for at_us, log in islice(self._batches, min(skipped, len(self._batches)), None):
                if (room_bytes := room_bytes - len(log) - _BATCH_OVERHEAD_BYTES) < 0:
                    break
                reply.batches.add(at_us=at_us, log=log)
            return reply

    def models(self, store: TieredStore, names: dict[int, str]) -> list[pb.ModelStatus]:
        """Returns each model that has blocks in the store, or has had prompts."""
        models: dict[int, pb.ModelStatus] = {}
        with self._lock:
            for tag, counted in self._models.items():
                models.setdefault(tag, pb.ModelStatus()).CopyFrom(counted)
        for tier_name, by_model in store.space_by_model().items():
            for tag, (pieces, size_bytes) in by_model.items():
                model = models.setdefault(tag, pb.ModelStatus(tag=tag))
                model.space.add(tier=tier_name, pieces=pieces, payload_bytes=size_bytes)
        for tag, model in models.items():
            model.name = model.name or names.get(tag, "")
        return list(models.values())


def _count(model: pb.ModelStatus, news: pb.ModelStatus) -> None:
    if is_valid_model_name(news.name):
        model.name = news.name
    if news.block_tokens:
        model.block_tokens, model.parts = news.block_tokens, news.parts
        model.block_bytes = news.block_bytes
    model.prompt_tokens += news.prompt_tokens % _MAX_NEW_TOKENS
    model.hit_tokens += news.hit_tokens % _MAX_NEW_TOKENS
    for label in _LABELS.intersection(news.tokens_by_cause):
        model.tokens_by_cause[label] += news.tokens_by_cause[label] % _MAX_NEW_TOKENS

"""Where a burst's prompt tokens came from, by the counters of vLLM and of the shards."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_client.samples import Sample

from kvstore.wire import shard_pb2 as pb

RECOMPUTE, ENGINE_CACHE = "recompute", "engine cache"
TIERS = ("memory", "disk", "backing")
# No comparison rests on these.
MIXED, UNPROVEN = "mixed", "unproven"
SOURCES = (RECOMPUTE, ENGINE_CACHE, *TIERS, MIXED, UNPROVEN)

BY_SOURCE = "vllm:prompt_tokens_by_source_total"
HIT_TOKENS = "vllm:kvstore_hit_tokens_total"
# By a series' name and its label `source`.
_ENGINE_COUNTERS = {
    (BY_SOURCE, "local_compute"): "computed_tokens",
    (BY_SOURCE, "local_cache_hit"): "engine_cache_tokens",
    (BY_SOURCE, "external_kv_transfer"): "external_tokens",
    (HIT_TOKENS, None): "tier_tokens",
    ("vllm:kvstore_loaded_bytes_total", None): "loaded_bytes",
    ("vllm:kvstore_saved_tokens_total", None): "saved_tokens",
    ("vllm:kvstore_fallbacks_total", None): "fallbacks",
}


@dataclass(frozen=True)
class Evidence:
    """By how much the counters rose."""

    # vLLM's own
    computed_tokens: int = 0
    engine_cache_tokens: int = 0
    external_tokens: int = 0
    # The connector's
    tier_tokens: int = 0
    loaded_bytes: int = 0
    saved_tokens: int = 0
    fallbacks: int = 0
    # The shards': all that they delivered, and what they fetched from below to do so.
    delivered_bytes: int = 0
    disk_bytes: int = 0
    backing_bytes: int = 0

    @property
    def prompt_tokens(self) -> int:
        return self.computed_tokens + self.engine_cache_tokens + self.external_tokens

    def source(self, prompt_tokens: int, document_tokens: int) -> str:
        """It is told what was sent, and never what was hoped for."""
        if (
            min(vars(self).values()) < 0  # something restarted
            or self.prompt_tokens != prompt_tokens  # the server had other traffic
            or self.tier_tokens != self.external_tokens  # another connector's hits
            or self.delivered_bytes < self.loaded_bytes  # other shards' hits
        ):
            return UNPROVEN
        if self.computed_tokens == prompt_tokens:
            return RECOMPUTE
        if self.engine_cache_tokens >= document_tokens:
            return ENGINE_CACHE
        if self.tier_tokens < document_tokens:
            return MIXED
        below = {"disk": self.disk_bytes, "backing": self.backing_bytes}
        match [tier for tier, size_bytes in below.items() if size_bytes]:
            case []:
                return "memory"
            case [tier] if below[tier] >= self.delivered_bytes:
                return tier
        return MIXED


def count(engine: Sequence[Sample], shards: Sequence[pb.StatusReply]) -> Counter[str]:
    """By field of `Evidence`."""
    counts: Counter[str] = Counter()
    for sample in engine:
        if name := _ENGINE_COUNTERS.get((sample.name, sample.labels.get("source"))):
            counts[name] += int(sample.value)
    for shard in shards:
        counts["delivered_bytes"] += shard.pool.read_bytes
        for tier in shard.tiers:
            counts[f"{tier.name}_bytes"] += tier.read_bytes
    return counts

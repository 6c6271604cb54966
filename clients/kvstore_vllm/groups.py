"""Sorts vLLM's KV cache groups by what a later prompt needs of each to continue at token n.

A *full* group needs every page up to n, and is stored as a chain of blocks. A *window* group needs
the pages of the window that ends at n, and a *recurrent* group needs one page: its state after
exactly n tokens. The pages of these two kinds, taken together at one n, are a *checkpoint*.
"""

import math
from dataclasses import dataclass
from typing import Literal

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from kvstore_vllm import releases
from kvstore_vllm.refusals import BIDIRECTIONAL, UnsupportedModelError

Kind = Literal["full", "window", "recurrent"]

# Larger blocks would move no faster, and leave more of each prompt's tail to recompute.
_MIN_BLOCK_TOKENS = 128
# vLLM's classes by exact name, because a subclass may keep or drop state in its own way.
_KINDS: dict[str, Kind] = {
    "FullAttention": "full",
    "MLAAttention": "full",
    "SlidingWindow": "window",
    "SlidingWindowMLA": "window",
    "ChunkedLocalAttention": "window",
    "Mamba": "recurrent",
}
# vLLM never reuses these pages either. It starts them empty after a hit, or replays their tokens.
_SCRATCH = {"CircularBuffer", "SlidingWindow", "SlidingWindowMLA"}
_SPECS = {*_KINDS, *_SCRATCH, "Attention", "NVFP4Attention", "SelfAddressedMLA"}


@dataclass(frozen=True)
class Group:
    """One of vLLM's KV cache groups that kvstore stores. `index` is its place among them all."""

    index: int
    kind: Kind
    specs: dict[str, KVCacheSpec]
    # With decode context parallelism, a page's tokens are spread over `dcp_ranks` workers.
    page_tokens: int
    dcp_ranks: int
    # How many pages are stored under one key.
    block_pages: int


class CacheGroups:
    """The groups of one engine. The scheduler and every worker derive the same sizes from them."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig) -> None:
        dcp_size = config.parallel_config.decode_context_parallel_size
        all_facts = [releases.group_facts(group) for group in cache.kv_cache_groups]
        kinds = [_kind(facts) for facts in all_facts]
        if not any(kinds):
            raise UnsupportedModelError("a model with no KV cache that a later prompt can reuse")
        if any(g.host_resident or not g.enable_kv_transfer for g in cache.kv_cache_groups):
            raise UnsupportedModelError("a KV cache that is partly kept in host memory (HiSparse)")
        if "recurrent" in kinds and not config.cache_config.enable_prefix_caching:
            raise UnsupportedModelError(
                "recurrent layers (Mamba, linear attention or convolution) without vLLM's prefix "
                "cache, because vLLM then keeps no snapshot of their state",
                "add --enable-prefix-caching",
            )

        dcp_ranks = [dcp_size if facts.dcp_sharded else 1 for facts in all_facts]
        page_tokens = [f.page_tokens * ranks for f, ranks in zip(all_facts, dcp_ranks, strict=True)]
        unit_tokens = math.lcm(*page_tokens)
        self.block_tokens = math.ceil(_MIN_BLOCK_TOKENS / unit_tokens) * unit_tokens
        self.stored: list[Group] = []
        for index, (facts, kind) in enumerate(zip(all_facts, kinds, strict=True)):
            if kind:
                tokens = min(self.block_tokens, _reach_tokens(facts, kind) or self.block_tokens)
                pages = math.ceil(tokens / page_tokens[index])
                group = Group(index, kind, facts.specs, page_tokens[index], dcp_ranks[index], pages)
                self.stored.append(group)
        self.chained = [group for group in self.stored if group.kind == "full"]
        self.checkpointed = [group for group in self.stored if group.kind != "full"]
        # Only in a dense model can vLLM keep part of a load, or continue inside a block.
        self.is_dense = kinds == ["full"]
        self.lookahead_tokens = releases.lookahead_tokens(config)

    def reusable_blocks(self, tokens: int) -> int:
        """The last block of so many tokens at whose end a model that is not dense can continue.

        At least the last token is always computed, for its logits.
        """
        return max(tokens - max(self.lookahead_tokens, 1), 0) // self.block_tokens

    def settled_blocks(self, computed_tokens: int) -> int:
        """How many blocks no later step rewrites. A draft of several layers revises its tail."""
        return max(computed_tokens - max(self.lookahead_tokens - 1, 0), 0) // self.block_tokens


def _kind(facts: releases.GroupFacts) -> Kind | None:
    """None for a group that is not stored."""
    if facts.non_causal:
        raise UnsupportedModelError(BIDIRECTIONAL)
    for spec in facts.specs.values():
        if (name := type(spec).__name__.removesuffix("Spec")) not in _SPECS:
            raise UnsupportedModelError(f"layers with a {name} cache")
    if facts.retention not in (_KINDS if facts.prefix_cacheable else _SCRATCH):
        raise UnsupportedModelError(f"layers with a {facts.retention} cache")
    return _KINDS[facts.retention] if facts.prefix_cacheable else None


def _reach_tokens(facts: releases.GroupFacts, kind: Kind) -> int | None:
    """How far back from n the pages that are needed can lie. None stands for the whole prefix."""
    if kind != "window":
        return 1 if kind == "recurrent" else None
    if facts.retention == "ChunkedLocalAttention":
        return int(facts.parameters.attention_chunk_size)
    return int(facts.parameters.sliding_window)

"""Everything that the connector reads differently from one vLLM release to another.

Up to 0.32 a layer's spec says which of its pages are kept. From 0.35 the group's manager says so.
Nothing here has a default: a release that has moved an attribute again fails at start.
"""

from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1 import kv_cache_interface
from vllm.v1.kv_cache_interface import KVCacheSpec

_GROUPS_HAVE_MANAGERS = hasattr(kv_cache_interface, "ManagerConfig")


@dataclass(frozen=True)
class GroupFacts:
    """What vLLM says of one KV cache group, in the same terms for every release."""

    # The name of the class that decides which pages are kept, less "Spec" or "Manager".
    retention: str
    # A pipeline stage may have no layer of a group.
    specs: dict[str, KVCacheSpec]
    page_tokens: int
    dcp_sharded: bool
    prefix_cacheable: bool
    non_causal: bool
    # Has `sliding_window` or `attention_chunk_size`, for a group with such a window.
    parameters: Any


def group_facts(group: Any) -> GroupFacts:
    if _GROUPS_HAVE_MANAGERS:
        return GroupFacts(
            retention=group.manager_cls.__name__.removesuffix("Manager"),
            specs=dict(group.kv_cache_specs),
            page_tokens=group.block_size,
            dcp_sharded=group.dcp_sharded,
            prefix_cacheable=group.prefix_cacheable,
            non_causal=False,  # Only the layer's class tells. `refuse_by_layer` checks that.
            parameters=group.manager_config.params,
        )
    whole = group.kv_cache_spec
    specs = list(kv_cache_interface.iter_layer_specs(whole))
    by_layer = isinstance(whole, kv_cache_interface.UniformTypeKVCacheSpecs)
    full = [spec for spec in specs if isinstance(spec, kv_cache_interface.FullAttentionSpec)]
    return GroupFacts(
        retention=type(specs[0]).__name__.removesuffix("Spec"),
        specs={
            name: whole.kv_cache_specs.get(name, specs[0]) if by_layer else whole
            for name in group.layer_names
        },
        page_tokens=whole.block_size,
        dcp_sharded=specs[0].dcp_sharded,
        prefix_cacheable=whole.prefix_cacheable,
        non_causal=any(spec.non_causal for spec in full),
        parameters=specs[0],
    )


def lookahead_tokens(config: VllmConfig) -> int:
    """How many tokens after its own a position's KV depends on. It is 1 for an EAGLE draft."""
    if _GROUPS_HAVE_MANAGERS:
        return int(max(config.num_hash_lookahead_tokens, config.num_prefill_lookahead_tokens))
    return int(config.num_prefill_lookahead_tokens)

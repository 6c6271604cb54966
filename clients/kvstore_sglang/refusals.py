"""What the backend cannot store whole, or cannot tell apart, and so refuses at start."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName
from sglang.srt.mem_cache.memory_pool_host import (
    DeepSeekV4PagedHostPool,
    DeepSeekV4StateHostPool,
    LogicalHostPool,
)
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import (
    AsymmetricMHATokenToKVPoolHost,
    MHATokenToKOnlyPoolHost,
    MHATokenToKVPoolHost,
)
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.qsa import QSAIndexerPoolHost
from sglang.srt.runtime_context import get_context

from kvstore.base.limits import MAX_BLOCK_BYTES
from kvstore_sglang.host_pools import HostPoolView

# Classes are matched exactly, because subclasses keep scales or other state in further buffers.
_ATTENTION_POOLS = (MHATokenToKVPoolHost, AsymmetricMHATokenToKVPoolHost, MLATokenToKVPoolHost)
_CLASSES_BY_SIDE_POOL = {
    PoolName.MAMBA: (MambaPoolHost,),
    PoolName.SWA: (*_ATTENTION_POOLS, DeepSeekV4PagedHostPool),
    PoolName.INDEXER: (DSAIndexerPoolHost, QSAIndexerPoolHost, MHATokenToKOnlyPoolHost),
    PoolName.DEEPSEEK_V4_C1: (DeepSeekV4PagedHostPool,),
    PoolName.DEEPSEEK_V4_C1_INDEXER: (DeepSeekV4PagedHostPool,),
    PoolName.DEEPSEEK_V4_C2: (DeepSeekV4PagedHostPool,),
    PoolName.DEEPSEEK_V4_C2_INDEXER: (DeepSeekV4PagedHostPool,),
    PoolName.DEEPSEEK_V4_C4: (DeepSeekV4PagedHostPool,),
    PoolName.DEEPSEEK_V4_C4_INDEXER: (DeepSeekV4PagedHostPool,),
    PoolName.DEEPSEEK_V4_C128: (DeepSeekV4PagedHostPool,),
    PoolName.DEEPSEEK_V4_C4_STATE: (DeepSeekV4StateHostPool,),
    PoolName.DEEPSEEK_V4_C4_INDEXER_STATE: (DeepSeekV4StateHostPool,),
}
_PAGE_FIRST_LAYOUTS = ("page_first", "page_first_direct")
_LAYOUTS = (*_PAGE_FIRST_LAYOUTS, "page_head", "layer_first")
_FOREIGN_LOADERS = ("remote", "remote_instance", "flash_rl", "private")
_FOREIGN_WEIGHTS = "the weights in use may not be those at --model-path"
_REASON_BY_OPTION = {
    "enable_lora": "SGLang's page hash names an adapter by its name and path, not by its weights",
    "dllm_algorithm": "a diffusion model's K and V depend on the tokens after them",
    "enable_return_routed_experts": "a loaded page does not say which experts its tokens took",
    "enable_return_indexer_topk": "a loaded page does not say which tokens the indexer chose",
    "checkpoint_engine_wait_weights_before_ready": _FOREIGN_WEIGHTS,
    "delete_ckpt_after_loading": _FOREIGN_WEIGHTS,
    "kt_weight_path": _FOREIGN_WEIGHTS,
    "modelopt_checkpoint_restore_path": _FOREIGN_WEIGHTS,
}
_DENSE_ONLY_OPTIONS = (
    "enable_dsa_cache_layer_split",
    "enable_encoder_swa_bounded_replay",
    "enable_hisparse",
    "enable_int8_mamba_checkpoint",
    "enable_unified_memory",
)


def refusal(feature: str, reason: str) -> ValueError:
    return ValueError(f"kvstore does not support {feature}: {reason}")


def check_options() -> None:
    if not get_context().is_config_namespace_published("model"):
        raise refusal("use outside an SGLang server", "only its options say which model this is")
    option = get_context().config_leaf
    for name, reason in _REASON_BY_OPTION.items():
        if option(name):
            raise refusal(_flag(name), reason)
    if (loader := option("load_format")) in _FOREIGN_LOADERS:
        raise refusal(f"--load-format {loader}", _FOREIGN_WEIGHTS)
    if option("weight_cache_mode") == "client":
        raise refusal("--weight-cache-mode client", _FOREIGN_WEIGHTS)
    if (algorithm := option("speculative_algorithm")) not in (None, "NGRAM"):
        raise refusal(f"--speculative-algorithm {algorithm}", "a draft model has state of its own")


def check_kv_pool(pool: Any, zero_copy: bool) -> None:
    if type(pool) is LogicalHostPool:
        return
    if type(pool) not in _ATTENTION_POOLS:
        raise refusal(f"the host pool {type(pool).__name__}", "it stores plain K and V, or MLA")
    if pool.kv_buffer is None:
        raise refusal("MLA host memory shared between ranks", "this rank holds no pages")
    if type(pool) is AsymmetricMHATokenToKVPoolHost and not zero_copy:
        raise refusal("K and V of different widths in flat pages", 'set "interface_v1": 1')
    _check_layout(pool, _LAYOUTS)


def check_side_pool(name: str, pool: Any, kv_pool: Any) -> None:
    feature = f"this model's {name} pool"
    if type(pool) not in _CLASSES_BY_SIDE_POOL.get(name, ()):
        raise refusal(feature, f"it does not know what a {type(pool).__name__} holds there")
    # One page hash must name one page of every pool, or one recurrent state.
    page_tokens = 1 if name == PoolName.MAMBA else kv_pool.page_size
    if pool.page_size != page_tokens:
        raise refusal(feature, f"its pages have {pool.page_size} slots and not {page_tokens}")
    _check_layout(pool, _PAGE_FIRST_LAYOUTS)


def check_pool_set(config: HiCacheStorageConfig, host_pools: Mapping[str, HostPoolView]) -> None:
    """Checks what shows only once every pool is known."""
    kv_pool = host_pools[PoolName.KV].pool
    if type(kv_pool) is LogicalHostPool and PoolName.SWA not in host_pools:
        raise refusal(
            "DeepSeek V4 with a sliding window for each request",
            "SGLang does not hand that window over, so a hit could not restore it",
        )
    for name, pool in host_pools.items():
        if (size_bytes := max(pool.part_bytes, default=0)) > MAX_BLOCK_BYTES:
            raise refusal(
                f"pages of {size_bytes} bytes in the {name} pool",
                f"a block has at most {MAX_BLOCK_BYTES}",
            )
    if len(host_pools) == 1:
        return
    reason = "it does not know how that lays out a model with several kinds of cache"
    if config.attn_cp_size != 1:
        raise refusal("context parallelism", reason)
    for name in _DENSE_ONLY_OPTIONS:
        if get_context().config_leaf(name):
            raise refusal(_flag(name), reason)


def _check_layout(pool: Any, layouts: tuple[str, ...]) -> None:
    if pool.layout not in layouts:
        raise refusal(f"--hicache-mem-layout {pool.layout}", f"use one of {', '.join(layouts)}")


def _flag(option_name: str) -> str:
    return f"--{option_name.replace('_', '-')}"

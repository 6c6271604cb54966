"""A rank's namespaces: everything that changes a page's bytes and is not in SGLang's hash."""

import json
import os
import re
import time
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import sglang.version
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName
from sglang.srt.runtime_context import get_context, process_model_config

import kvstore
from kvstore.engine import weights
from kvstore_sglang.host_pools import HostPoolView
from kvstore_sglang.refusals import refusal

_OPTIONS = (
    "attention_backend",
    "decode_attention_backend",
    "prefill_attention_backend",
    "context_length",  # some models scale positions by it
    "device",
    "image_processor_backend",
    "json_model_override_args",
    "kv_cache_dtype",
    "mm_process_config",
    "model_impl",
    "model_loader_extra_config",
    "modelopt_quant",
    "speculative_algorithm",
    "training_free_loop",
    "weight_version",
)
# These count only for a model with several pools, so that a dense model keeps its released keys.
_SIDE_POOL_OPTIONS = (
    "dsa_decode_backend",
    "dsa_prefill_backend",
    "dsv4_attn_backend",
    "dsv4_prefill_backend",
    "enable_decoder_swa_bounded_replay",
    "enable_deepseek_v4_fp4_indexer",
    "enable_dsa_fp4_indexer",
    "enable_dsa_fused_indexer",
    "enable_flashindexer",
    "enable_fp4_indexer",
    "enable_mamba_cache_stochastic_rounding",
    "indexer_kv_cache_dtype",
    "linear_attn_backend",
    "linear_attn_decode_backend",
    "linear_attn_prefill_backend",
    "mamba_backend",
    "qsa_indexer_dtype",
)
# Some variables change how those pools are encoded and not their size. One that matches here
# and changes nothing costs only misses between replicas that disagree on it.
_SIDE_POOL_VARIABLES = re.compile(
    r"SGLANG_(?!HICACHE_).*(AITER|COMPRESS|DSA|DSV4|GDN|INDEX|KDA|MAMBA|PP_LAYER|SWA)"
)


def model_name() -> str:
    return str(get_context().config_leaf("model_path"))


def find_namespaces(
    config: HiCacheStorageConfig, host_pools: Mapping[str, HostPoolView], zero_copy: bool
) -> dict[str, kvstore.Namespace]:
    """One for each pool. Each covers all of the pools, as one layer's cache feeds the next."""
    option, model = get_context().config_leaf, process_model_config()
    # These differ for a checkpoint that SGLang merges into a base model.
    sources = [(option("model_path"), option("revision")), (model.model_path, model.revision)]
    if scales := option("quantization_param_path"):
        sources.append((scales, None))
    revision = "+".join(_revision(*source) for source in dict.fromkeys(sources))

    settings = _kv_settings(config, host_pools[PoolName.KV].pool, zero_copy)
    if len(host_pools) > 1:
        settings |= _side_pool_settings(host_pools)
    namespaces = {}
    for name in host_pools:
        # With MLA the ranks hold the same pages and only the first writes them, but each rank
        # still has its own heads of the recurrent state.
        is_replicated = config.is_rank_replicated and name != PoolName.MAMBA
        settings["tp"] = [None if is_replicated else config.tp_rank, config.tp_size]
        digest = sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()
        # A release may change what a page's bytes mean and not its shape.
        layout = f"sglang {sglang.version.__version__}/{digest}"
        namespaces[name] = kvstore.Namespace(
            model=model.hf_config.model_type,
            revision=revision,
            layout=layout if name == PoolName.KV else f"{layout}/{name}",
            block_tokens=1,
        )
    return namespaces


def _kv_settings(config: HiCacheStorageConfig, pool: Any, zero_copy: bool) -> dict[str, Any]:
    """Any change here changes the keys of every dense model that is already stored."""
    option, model = get_context().config_leaf, process_model_config()
    return {
        "config": weights.without_names(model.hf_config.to_dict()),
        "options": [option(name) for name in _OPTIONS],
        "weights": [model.dtype, model.quantization, option("load_format") == "dummy"],
        # The pool sees every FP8 as uint8. Only the end of this name says which it is.
        "kv_dtype": [pool.dtype, config.model_name.rpartition("dtype_")[2]],
        "page": [pool.page_size, pool.size_per_token, pool.layout, pool.storage_format_tag],
        "zero_copy": zero_copy,
        "pp": [config.pp_rank, config.pp_size, pool.start_layer, pool.end_layer],
        "cp": [config.attn_cp_rank, config.attn_cp_size],
    }


def _side_pool_settings(host_pools: Mapping[str, HostPoolView]) -> dict[str, Any]:
    option = get_context().config_leaf
    return {
        "pools": {str(name): pool.describe() for name, pool in host_pools.items()},
        "side_pool_options": [option(name) for name in _SIDE_POOL_OPTIONS],
        "variables": {
            name: value for name, value in os.environ.items() if _SIDE_POOL_VARIABLES.match(name)
        },
        # SGLang picks kernels by the GPU's generation, and some have an encoding of their own.
        "gpu": [
            torch.version.hip is not None,
            torch.cuda.get_device_capability() if torch.cuda.is_available() else None,
        ],
    }


def weights_were_updated() -> bool:
    """Reads SGLang's log of changed options, since an update from disk may keep the path."""
    changes = get_context().overrides_log()
    return any("model_path" in fields or "weight_version" in fields for _, fields in changes)


def process_started_ns() -> int:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    booted_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return booted_ns + ticks * 10**9 // os.sysconf("SC_CLK_TCK")


def _revision(source: str, revision: str | None) -> str:
    if (path := Path(source)).exists():
        return weights.loaded_fingerprint(path, process_started_ns())
    if "://" not in source and (commit := weights.cached_commit(source, revision, "config.json")):
        return f"{source}@{commit}"
    raise refusal(
        f"the model {source}",
        "it can identify only the weights of a local folder or a Hugging Face repository",
    )

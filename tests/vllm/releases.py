"""Where vLLM 0.32 and 0.36 differ in how a model's layers become a KV cache and a scheduler."""

from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from vllm.renderers.base import BaseRenderer
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

BY_MANAGER = hasattr(specs, "ManagerConfig")
make_arg_parser = import_module(
    f"vllm.entrypoints.{'common' if BY_MANAGER else 'launchers'}.cli_args"
).make_arg_parser
WITH_STATS = {"collect_stats" if BY_MANAGER else "log_stats": True}


@dataclass
class Layer:
    """`declared` is what the layer tells vLLM. The rest is what the checking model goes by."""

    declared: Any
    # Of the whole model, over all ranks. None marks a recurrent layer.
    kv_heads: int | None
    window: int | None = None
    chunk: int | None = None
    # A draft's KV depends on the next token too.
    is_draft: bool = False

    @property
    def spec(self):
        return self.declared.spec if BY_MANAGER else self.declared


def attention(page_tokens, kv_heads, tp, window=None, chunk=None, **more):
    sizes = {"block_size": page_tokens, "num_kv_heads": max(kv_heads // tp, 1)}
    sizes |= {"head_size": 8, "dtype": torch.bfloat16} | more
    if BY_MANAGER:
        declared = _managed(specs.AttentionSpec(**sizes), window, chunk)
    elif chunk:
        declared = specs.ChunkedLocalAttentionSpec(attention_chunk_size=chunk, **sizes)
    else:
        kind = specs.SlidingWindowSpec if window else specs.FullAttentionSpec
        declared = kind(sliding_window=window, **sizes)
    return Layer(declared, kv_heads, window, chunk)


def latent(page_tokens, head_size, dtype, window=None, **more):
    sizes = {"block_size": page_tokens, "num_kv_heads": 1, "max_tp_shards": 1}
    sizes |= {"head_size": head_size, "dtype": dtype} | more
    if BY_MANAGER:
        declared = _managed(specs.MLAAttentionSpec(**sizes), window)
    elif window:
        declared = specs.SlidingWindowMLASpec(sliding_window=window, **sizes)
    else:
        declared = specs.MLAAttentionSpec(**sizes)
    return Layer(declared, 1, window)


def recurrent(page_tokens, shapes, dtypes, page_bytes):
    sizes = {"block_size": page_tokens, "shapes": shapes, "dtypes": dtypes}
    sizes["page_size_padded"] = page_bytes
    if BY_MANAGER:
        spec = specs.MambaSpec(**sizes)
        return Layer(managers.MambaManager.layer_config(spec, enable_prefix_caching=True), None)
    return Layer(specs.MambaSpec(mamba_cache_mode="align", **sizes), None)


def _managed(spec, window, chunk=None):
    if window:
        return managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
    if chunk:
        return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=chunk)
    return managers.FullAttentionManager.layer_config(spec)


def plan_caches(config, layers_by_worker):
    """The scheduler's cache, and each worker's, as vLLM's engine core works them out."""
    declared = [{name: each.declared for name, each in own.items()} for own in layers_by_worker]
    arguments = config, declared, [1 << 30] * len(declared)
    if BY_MANAGER:
        from vllm.v1.core import kv_cache_planning

        groups = kv_cache_planning.get_global_kv_cache_groups(config, declared)
        whole, caches = kv_cache_planning.plan_kv_cache(*arguments, groups)
    else:
        caches = kv_cache_utils.get_kv_cache_configs(*arguments)
        whole = kv_cache_utils.generate_scheduler_kv_cache_config(caches)
    config.cache_config.num_gpu_blocks = whole.num_blocks
    groups = [group if BY_MANAGER else group.kv_cache_spec for group in whole.kv_cache_groups]
    config.cache_config.block_size = min(group.block_size for group in groups)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(whole, config)
    alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(whole, config, *sizes)
    for cache in (whole, *caches):
        cache.kv_cache_layout = config.cache_config.kv_cache_layout
        cache.hash_block_size, cache.cache_hit_alignment_tokens = sizes[1], alignment
    return whole, caches, {"block_size": sizes[0], "hash_block_size": sizes[1]}


def planned_spec(group, name):
    """vLLM may enlarge a layer's pages, so that all groups' pages are of one size."""
    whole = group if BY_MANAGER else group.kv_cache_spec
    return getattr(whole, "kv_cache_specs", {}).get(name, whole)


def block_hasher(config, hash_tokens, hash_function):
    lookahead = [config.num_hash_lookahead_tokens] if BY_MANAGER else []
    return kv_cache_utils.get_request_block_hasher(hash_tokens, hash_function, *lookahead)


def worker_hooks(config, cache, tensors):
    if BY_MANAGER:
        return ActiveKVConnector(config, cache, tensors, None)
    return ActiveKVConnector(config, tensors)


def end_step(hooks, step, output):
    """From 0.35, what a worker has polled joins a step's output as that leaves the worker."""
    take_polled = hooks.transfer_results_taker() if BY_MANAGER else None
    output.kv_connector_output = hooks.post_forward(step.finished_req_ids)
    if take_polled:
        take_polled(output)


def runner_output(names, sampled):
    places = {} if BY_MANAGER else {"req_id_to_index": {name: i for i, name in enumerate(names)}}
    return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, **places)


def template_settings(request):
    """What vLLM gives a chat's template, on a server that has no defaults of its own."""
    if not BY_MANAGER:
        return request.build_chat_params(None, "string").chat_template_kwargs
    renderer = SimpleNamespace(chat_template_config=None)
    resolved = BaseRenderer.resolve_chat_params(renderer, request.build_chat_params())
    return resolved.chat_template_kwargs

"""Which parts each layer has. Every family of models says that in a way of its own."""

import re
from collections.abc import Iterator
from typing import Any

from kvstore.analysis.plan.attention import Part, ValueBytes, attention, compressed_attention
from kvstore.analysis.plan.config import Config
from kvstore.analysis.plan.mlp import EXPERT_COUNTS, dense_mlp, experts
from kvstore.analysis.plan.recurrent import recurrent

MAX_LAYERS = 4096
_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "*"), "full"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "m"), "recurrent"),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), "full"),
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
    "indexed_attention": "indexed",
    # Falcon-H1 has attention and Mamba side by side, and in Nemotron an MLP is a layer by itself.
    "hybrid": "both",
    **dict.fromkeys(("mlp", "-"), "mlp"),
    **dict.fromkeys(("moe", "e"), "moe"),
}
# The settings that only layers with a window have, or only the others, and what each stands for.
_WINDOW_SETTINGS = {
    "swa_head_dim": "head_dim",
    "swa_v_head_dim": "v_head_dim",
    "swa_num_key_value_heads": "num_key_value_heads",
    "swa_num_attention_heads": "num_attention_heads",
    "num_sliding_attention_heads": "num_attention_heads",
}
_GLOBAL_SETTINGS = {
    "global_head_dim": "head_dim",
    "num_global_key_value_heads": "num_key_value_heads",
}


def layer_parts(config: Config, sizes: ValueBytes) -> Iterator[list[Part]]:
    kinds = _kinds(config)
    has_experts = _has_experts(config, len(kinds))
    first_sharing = len(kinds) - config.number("num_kv_shared_layers", default=0)
    for at, kind in enumerate(kinds):
        layer = _layer_config(config, at, kind)
        shares_kv = at >= first_sharing
        if shares_kv and config.flag("use_double_wide_mlp"):
            layer = layer.changed({"mlp_factor": 2})
        parts = [recurrent(layer, sizes.plain)] if kind in ("recurrent", "both") else []
        if config.get("compress_ratios", "compress_rates"):
            parts.append(compressed_attention(layer, sizes))
        elif kind not in ("recurrent", "mlp", "moe") and not layer.flag("no_attention"):
            parts.append(attention(layer, kind, sizes, shares_kv))
        if kind in ("mlp", "moe") or not layer.flag("no_mlp"):
            is_sparse = kind == "moe" or (kind != "mlp" and has_experts[at])
            parts += experts(layer) if is_sparse else [dense_mlp(layer)]
        yield parts


def _kinds(config: Config) -> list[str]:
    listing = "layer_types" if config.get("layer_types") else "layers_block_type"
    names = config.items(listing) or list(str(config.get("hybrid_override_pattern") or ""))
    count_names = ("num_hidden_layers", "n_layer", "num_layers")
    layers = config.number(*count_names, default=len(names) or None, most=MAX_LAYERS)
    if len(names) > MAX_LAYERS:
        raise ValueError(f"it has over {MAX_LAYERS:,} layers")
    if names:
        names = [str(name).strip().lower() for name in _by_layer(config, listing, names, layers)]
        if unknown := set(names) - _KINDS.keys():
            raise ValueError(f"it has layers of type {min(unknown)!r:.40}, which plan cannot count")
        kinds = [_KINDS[name] for name in names]
    else:
        kinds = _implied_recurrent_kinds(config, layers) or _implied_windows(config, layers)

    if not (config.get("sliding_window") and config.flag("use_sliding_window", True)):
        kinds = ["full" if kind == "sliding" else kind for kind in kinds]
    indexed = [config.get("index_topk")] * layers
    if config.get("sparse_attention_config") and config.flag("use_sparse_attention", True):
        indexed = _switches(config, "sparse_attention_freq", layers) or [True] * layers
    pairs = zip(kinds, indexed, strict=True)
    return ["indexed" if has_index and kind == "full" else kind for kind, has_index in pairs]


def _implied_recurrent_kinds(config: Config, layers: int) -> list[str] | None:
    full: Any
    if every_kind := config.get("every_layer"):
        return [_KINDS.get(str(every_kind), "full")] * layers
    if (full := config.numbers("full_attn_layers")) is not None:  # These are counted from 1.
        return ["full" if at + 1 in full else "recurrent" for at in range(layers)]
    if period := config.number("full_attention_interval", default=0):
        full = range(period - 1, layers, period)
    elif period := config.number("attn_layer_period", default=0):
        full = range(config.number("attn_layer_offset", default=0), layers, period)
    elif (full := config.numbers("full_attn_idxs")) is None:
        return None
    return ["full" if at in full else "recurrent" for at in range(layers)]


def _implied_windows(config: Config, layers: int) -> list[str]:
    if pattern := _switches(config, "hybrid_layer_pattern", layers):
        return ["sliding" if each else "full" for each in pattern]
    is_chunked = config.number("attention_chunk_size", default=0)
    # Every so many layers one is full, and in Qwen the first few are.
    period = config.number("sliding_window_pattern", default=4 if is_chunked else layers + 1)
    first = config.number("max_window_layers", default=0)
    window = "chunked" if is_chunked else "sliding"
    return [window if at >= first and (at + 1) % period else "full" for at in range(layers)]


def _has_experts(config: Config, layers: int) -> list[bool]:
    if config.number(*EXPERT_COUNTS, default=0) < 2:
        return [False] * layers
    if listed := config.items("mlp_layer_types"):
        kinds = _by_layer(config, "mlp_layer_types", listed, layers)
        return [str(kind).strip().lower() != "dense" for kind in kinds]
    if isinstance(config.get("moe_layer_freq"), list):
        return _switches(config, "moe_layer_freq", layers) or [True] * layers
    if named := config.get("moe_layers_enum", "moe_layers"):
        numbers = set(re.findall(r"(?<![.\d])\d+", str(named)))
        return [str(at) in numbers for at in range(layers)]
    first = config.number("first_k_dense_replace", "num_dense_layers", default=0)
    step = config.number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    period = config.number("expert_layer_period", "moe_layer_freq", default=1)
    offset = config.number("expert_layer_offset", default=0)
    dense = config.numbers("mlp_only_layers") or []
    return [
        at >= first and (at + 1) % step == 0 and at % period == offset and at not in dense
        for at in range(layers)
    ]


def _layer_config(config: Config, at: int, kind: str) -> Config:
    """Returns the settings as they hold in one layer."""
    renamed = _WINDOW_SETTINGS if kind == "sliding" else _GLOBAL_SETTINGS
    changes = {name: config.get(own) for own, name in renamed.items() if config.get(own)}
    if kind == "sliding":
        changes["attention_k_eq_v"] = False
        if config.kind == "mimo_v2_flash":
            changes.setdefault("num_key_value_heads", 2 * config.number("num_key_value_heads"))
        if heads := config.table("attention_other_setting").get("num_attention_heads"):
            changes["num_attention_heads"] = heads
    if kind == "indexed":
        changes["reuses_index"] = _reuses_index(config, at)
    if config.get("compress_ratios"):
        changes["compress_ratio"] = _entry(config, "compress_ratios", at)
    elif rates := config.table("compress_rates"):
        changes["compress_ratio"] = rates.get(_name(config, "layer_types", at))
    if config.get("block_configs"):
        changes |= _searched_block(config, _entry(config, "block_configs", at))
    own = config.table("per_layer_config")
    for name in {str(at), f"{at:02}", f"{at:03}"} & own.keys():
        changes |= Config(own, config.source).table(name)
    return config.changed(changes)


def _reuses_index(config: Config, at: int) -> bool:
    if config.get("indexer_types"):
        return _name(config, "indexer_types", at) == "shared"
    if pattern := config.get("index_topk_pattern"):
        return (
            "".join(map(str, pattern if isinstance(pattern, list) else [pattern]))[at:][:1] == "S"
        )
    offset = config.get("index_skip_topk_offset")
    offset = 2 if offset is None else config.number("index_skip_topk_offset", default=0)
    return max(at - offset + 1, 0) % config.number("index_topk_freq", default=1) > 0


def _searched_block(config: Config, entry: object) -> dict[str, Any]:
    """In Llama-Nemotron each layer has its own widths, and may lack attention or an MLP."""
    block = Config({"block": entry}, config.source).nested("block")
    attends, mlp = block.nested("attention"), block.nested("ffn")
    for name in ("replace_with_linear", "window_length", "sparsify"):
        if attends.get(name) or mlp.get(name):
            raise ValueError(f"its block_configs set {name}, which plan cannot count")
    changes = {"no_attention": attends.flag("no_op"), "no_mlp": mlp.flag("no_op")}
    group = attends.number("n_heads_in_group", default=1, most=config.heads)
    widths = {name: mlp.get(name) for name in ("ffn_mult", "intermediate_size") if mlp.get(name)}
    return changes | widths | {"num_key_value_heads": config.heads // group}


def _name(config: Config, name: str, at: int) -> str:
    return str(_entry(config, name, at)).strip().lower()


def _entry(config: Config, name: str, at: int) -> object:
    if at >= len(listed := config.items(name) or []):
        raise ValueError(f"{name} has no entry for layer {at}")
    return listed[at]


def _switches(config: Config, name: str, layers: int) -> list[bool] | None:
    listed = config.numbers(name)
    return [bool(each) for each in _by_layer(config, name, listed, layers)] if listed else None


def _by_layer(config: Config, name: str, listed: list[Any], layers: int) -> list[Any]:
    """A list may go on with the layers of a draft model, which runs only if it is asked for."""
    if len(listed) not in (layers, layers + config.number("num_nextn_predict_layers", default=0)):
        raise ValueError(f"{name} has {len(listed)} entries for {layers} layers")
    return listed[:layers]

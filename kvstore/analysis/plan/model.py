"""A model's bytes and arithmetic, from its config. Norms and biases are too small to count."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvstore.analysis.plan.config import Config

MAX_LAYERS = 4096
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp32": 4, "bf16": 2, "fp16": 2}
# By the settings that give them away. A plan that passed over these would be far out.
_REFUSED = {
    "state-space, recurrent or linear-attention layers, which plan cannot count": (
        r"(mamba|ssm|linear_(attn|conv|key|num)|lru|rwkv)_.*|state_size|conv_l_cache"
        r"|hybrid_override_pattern|attention_hidden_size"
    ),
    "an encoder, which kvstore cannot share": r"is_encoder_decoder|cross_attention_layers",
    "sparse attention with an index, which plan cannot count": r"index_topk|compress_ratios",
    "layers that share KV or differ in shape, which plan cannot count": (
        r"num_kv_shared_layers|per_layer_config|global_head_dim|block_configs"
    ),
}


@dataclass(frozen=True)
class Layers:
    """A `Model`'s layers that attend alike: `full`, or within a `sliding` or `chunked` window."""

    attention: str
    window_tokens: int
    layers: int
    # What one token takes in one of these layers.
    kv_bytes: int

    def seen_tokens(self, tokens: int) -> int:
        """The most that one token attends to."""
        return min(tokens, self.window_tokens or tokens)

    def pairs(self, tokens: int) -> int:
        """Of a query and a key, for one head of one layer, over a whole prompt."""
        window = self.window_tokens
        if not window or tokens <= window:
            return tokens * (tokens + 1) // 2
        if self.attention == "sliding":
            return self.pairs(window) + (tokens - window) * window
        return tokens // window * self.pairs(window) + self.pairs(tokens % window)


class _Attention(NamedTuple):
    """The size and arithmetic of one layer's attention, from which `read_model` adds up a model."""

    name: str
    kv_heads: int
    kv_values: int
    parameters: int
    prefill_pair_flops: int
    decode_pair_flops: int


@dataclass(frozen=True)
class Model:
    """The sizes and arithmetic of a model. `read_model` builds it, and the roofline reads it."""

    attention: str
    heads: int
    kv_heads: int
    layers: list[Layers]
    context_tokens: int | None
    layer_kv_bytes: int
    parameters: int
    active_parameters: int
    weight_bytes: int
    fp8_weights: bool
    # Every token goes through the layers, and only a prompt's last through the output head.
    token_flops: int
    head_flops: int
    prefill_pair_flops: int
    decode_pair_flops: int
    # A step reads the first whole, and of the second the experts that its tokens choose.
    common_bytes: int
    expert_bytes: int
    expert_share: float

    @property
    def kv_bytes_per_token(self) -> int:
        """As the tier stores it, which is whole for layers with a window too."""
        return sum(each.layers * each.kv_bytes for each in self.layers)

    def step_weight_bytes(self, tokens: int) -> float:
        return self.common_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)


def read_model(
    config: Config, kv_value_bytes: int | None = None, weight_value_bytes: int | None = None
) -> Model:
    """Values are of the config's dtype unless their bytes are given."""
    _refuse(config)
    layers = config.number("num_hidden_layers", "n_layer", "num_layers", most=MAX_LAYERS)
    hidden = config.number("hidden_size", "n_embd")
    heads = config.number("num_attention_heads", "n_head")
    attention = (_latent if config.get("kv_lora_rank") else _grouped)(config, hidden, heads)
    mlp, experts, expert_share = _mlp_parameters(config, layers, hidden)
    common = layers * attention.parameters + mlp
    head = hidden * config.number("vocab_size", default=0)
    lookups = 0 if config.flag("tie_word_embeddings") else head
    positions = hidden * config.number("n_positions", default=0)
    active = common + round(experts * expert_share)

    plain_bytes = weight_value_bytes or _dtype_bytes(config)
    common_bits, expert_bits, fp8 = _quantisation(config, 8 * plain_bytes)
    common_bytes = round(common * common_bits / 8) + head * plain_bytes
    expert_bytes = round(experts * expert_bits / 8)
    value_bytes = kv_value_bytes or _declared_kv_bytes(config) or plain_bytes
    kinds = Counter(_layer_kinds(config, layers, attention, value_bytes, plain_bytes))
    return Model(
        attention=attention.name,
        heads=heads,
        kv_heads=attention.kv_heads,
        layers=[Layers(name, window, count, size) for (name, window, size), count in kinds.items()],
        context_tokens=config.number("max_position_embeddings", "n_positions", default=0) or None,
        layer_kv_bytes=attention.kv_values * value_bytes,
        parameters=common + experts + head + lookups + positions,
        active_parameters=active + head + lookups + positions,
        weight_bytes=common_bytes + expert_bytes + (lookups + positions) * plain_bytes,
        fp8_weights=fp8,
        token_flops=2 * active,
        head_flops=2 * head,
        prefill_pair_flops=attention.prefill_pair_flops,
        decode_pair_flops=attention.decode_pair_flops,
        common_bytes=common_bytes,
        expert_bytes=expert_bytes,
        expert_share=expert_share,
    )


def _refuse(config: Config) -> None:
    if any(kind != 1 for kind in config.items("attn_type_list") or ()):
        raise ValueError("it has linear-attention layers, which plan cannot count (attn_type_list)")
    for feature, pattern in _REFUSED.items():
        for name, value in config.settings.items():
            if value and str(value).lower() != "false" and re.fullmatch(pattern, name):
                raise ValueError(f"it has {feature} (its config sets {name!r:.40})")


def _grouped(config: Config, hidden: int, heads: int) -> _Attention:
    kv_heads = config.number("num_key_value_heads", "num_kv_heads", default=heads)
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        kv_heads = 1
    if heads % kv_heads or heads > hidden:
        raise ValueError(f"{heads} heads do not fit {kv_heads} KV heads and a width of {hidden}")
    size = config.number("head_dim", "kv_channels", default=hidden // heads)
    name = "MHA" if kv_heads == heads else "GQA"
    both = size + config.number("v_head_dim", default=size)
    parameters, pair_flops = hidden * both * (heads + kv_heads), 2 * heads * both
    return _Attention(name, kv_heads, kv_heads * both, parameters, pair_flops, pair_flops)


def _latent(config: Config, hidden: int, heads: int) -> _Attention:
    """Engines keep only the latent. They expand it for a prefill, and decode on it as it is."""
    latent, rope = config.number("kv_lora_rank"), config.number("qk_rope_head_dim")
    plain, value = config.number("qk_nope_head_dim"), config.number("v_head_dim")
    queries, query_rank = heads * (plain + rope), config.number("q_lora_rank", default=0)
    parameters = query_rank * (hidden + queries) or hidden * queries
    parameters += hidden * (latent + rope + heads * value) + latent * heads * (plain + value)
    pair_flops = 2 * heads * (plain + rope + value), 2 * heads * (2 * latent + rope)
    return _Attention("MLA", 1, latent + rope, parameters, *pair_flops)


def _mlp_parameters(config: Config, layers: int, hidden: int) -> tuple[int, int, float]:
    """Those that every token uses, those of routed experts, and a token's share of the latter."""
    column = hidden * (3 if config.flag("gated_mlp", True) else 2)
    width = config.number("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    dense = column * config.number(
        "intermediate_size_mlp", "dense_intermediate_size", default=width
    )
    names = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
    if not (experts := config.number(*names, default=0)):
        return layers * dense, 0, 0.0
    chosen = config.number("num_experts_per_tok", "moe_k", "top_k_experts", most=experts)
    width = config.number("moe_intermediate_size", default=width)
    shared = width * config.number("n_shared_experts", "num_shared_experts", default=0)
    shared = config.number("shared_expert_intermediate_size", default=shared)

    first = config.number("first_k_dense_replace", default=0)
    step = config.number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    kinds, left_out = config.items("mlp_layer_types"), config.items("mlp_only_layers") or []
    sparse = sum((at + 1) % step == 0 and at not in left_out for at in range(first, layers))
    if isinstance(config.get("moe_layer_freq"), list):
        sparse = sum(map(bool, _by_layer(config, "moe_layer_freq", layers)))
    if kinds:
        sparse = [str(kind).lower() for kind in kinds[:layers]].count("sparse")
    gates = experts + bool(config.get("shared_expert_intermediate_size"))
    common = (layers - sparse) * dense + sparse * (column * shared + hidden * gates)
    return common, sparse * experts * column * width, chosen / experts


def _layer_kinds(
    config: Config, layers: int, attention: _Attention, value_bytes: int, plain_bytes: int
) -> Iterator[tuple[str, int, int]]:
    """For each layer: how it attends, within how many tokens, and the bytes of one token."""
    window_values = attention.kv_values
    if key_size := config.number("swa_head_dim", default=0):
        window_values = config.number("swa_num_key_value_heads", default=attention.kv_heads)
        window_values *= key_size + config.number("swa_v_head_dim", default=key_size)
    index_values = [0] * layers
    if isinstance(settings := config.get("sparse_attention_config"), dict):
        sparse = Config(settings, config.source)
        if sparse.flag("use_sparse_attention", True):
            # The index has one key for each token, which is not quantised with the other KV.
            size = sparse.number("sparse_index_dim")
            index_values = [
                size * bool(on) for on in _by_layer(sparse, "sparse_attention_freq", layers)
            ]
    for (name, window), indexed in zip(_windows(config, layers), index_values, strict=True):
        values = window_values if window else attention.kv_values
        yield name, window, values * value_bytes + indexed * plain_bytes


def _by_layer(config: Config, name: str, layers: int) -> list[object]:
    if len(listed := config.items(name) or [1] * layers) != layers:
        raise ValueError(f"{name} has {len(listed)} entries for {layers} layers")
    return listed


def _windows(config: Config, layers: int) -> list[tuple[str, int]]:
    """For each layer, how it attends and within how many tokens."""
    sliding = config.number("sliding_window", default=0) * config.flag("use_sliding_window", True)
    chunk = config.number("attention_chunk_size", default=0)
    window = ("chunked", chunk) if chunk else ("sliding", sliding)
    full = ("full", 0)
    if config.items("hybrid_layer_pattern"):
        pattern = _by_layer(config, "hybrid_layer_pattern", layers)
        return [("sliding", sliding) if each and sliding else full for each in pattern]
    if names := config.items("layer_types"):
        kinds = {"full_attention": full, "attention": full, f"{window[0]}_attention": window}
        names = [str(name).strip().lower() for name in names]
        if unknown := set(names) - kinds.keys():
            raise ValueError(f"it has layers of type {min(unknown)!r:.40}, which plan cannot count")
        if len(names) != layers:
            raise ValueError(f"layer_types has {len(names)} entries for {layers} layers")
        return [kinds[name] if window[1] else full for name in names]
    if not window[1]:
        return [full] * layers
    # Every so many layers one is full, and in Qwen the first few are.
    period = config.number("sliding_window_pattern", default=4 if chunk else layers + 1)
    first = config.number("max_window_layers", default=0)
    return [window if at >= first and (at + 1) % period else full for at in range(layers)]


def _dtype_bytes(config: Config) -> int:
    name = str(config.get("dtype", "torch_dtype") or "bfloat16").lower().removeprefix("torch.")
    if name not in _DTYPE_BYTES:
        raise ValueError(f"the dtype must be float32, bfloat16 or float16, not {name!r:.40}")
    return _DTYPE_BYTES[name]


def _declared_kv_bytes(config: Config) -> int:
    """Returns 1 if the checkpoint asks for FP8 KV, which vLLM then uses, and 0 if for nothing."""
    if not isinstance(settings := config.get("quantization_config"), dict):
        return 0
    match declared := settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"):
        case None:
            return 0
        case {"num_bits": 8, "type": "float"}:
            return 1
        case str() if declared.lower().startswith("fp8"):
            return 1
    raise ValueError(f"its KV is quantised as {declared!r:.60}, which plan cannot count")


def _quantisation(config: Config, plain_bits: int) -> tuple[float, float, bool]:
    """Bits for a weight outside and inside the experts, and whether the arithmetic is in FP8."""
    if not isinstance(settings := config.get("quantization_config"), dict):
        return plain_bits, plain_bits, False
    scheme = Config(settings, config.source)
    method = str(scheme.get("quant_algo", "quant_method")).lower()
    if method == "mxfp4":  # 32 weights share a scale of 8 bits
        return plain_bits, 4.25, False
    # compressed-tensors describes groups of layers, and the first is nearly all of them.
    match scheme.get("config_groups"):
        case {"group_0": {"weights": dict(weights)}}:
            scheme = Config(weights, config.source)
    named_bits = 4 if "fp4" in method or scheme.flag("load_in_4bit") else 0
    named_bits = named_bits or 8 * ("fp8" in method or scheme.flag("load_in_8bit"))
    if not (bits := scheme.number("bits", "num_bits", "w_bit", default=named_bits, most=32)):
        raise ValueError(f"its quantization_config, {method!r:.40}, does not say how many bits")
    return bits, bits, bits == 8 and ("fp8" in method or scheme.get("type") == "float")

"""A model's bytes and arithmetic, from its config. Norms and biases are too small to count."""

from collections import Counter
from dataclasses import dataclass, replace

from kvstore.analysis.plan.attention import ValueBytes
from kvstore.analysis.plan.caches import Layers, find_block_tokens
from kvstore.analysis.plan.config import Config
from kvstore.analysis.plan.layer_plan import layer_parts
from kvstore.analysis.plan.quantisation import Quantisation
from kvstore.analysis.plan.unread import refuse_unknown_layers, unread_settings


@dataclass(frozen=True)
class Model:
    """The sizes and arithmetic of a model. `read_model` builds it, and the roofline reads it."""

    # The first five describe the layers that keep the most. `layers` has every kind.
    attention: str
    kv_heads: int
    layer_kv_bytes: int
    prefill_pair_flops: int
    decode_pair_flops: int
    heads: int
    layers: list[Layers]
    context_tokens: int | None
    parameters: int
    active_parameters: int
    weight_bytes: int
    fp8_weights: bool
    # The shares of a token's arithmetic whose weights are in FP8, and in fewer than 8 bits.
    fp8_share: float
    narrow_share: float
    # Every token goes through the layers, and only a prompt's last through the output head.
    token_flops: int
    head_flops: int
    # A step reads the first whole, and of the second the experts that its tokens choose.
    common_bytes: int
    expert_bytes: int
    expert_share: float
    # The config's settings that may matter, and that none of these figures takes into account.
    unread_settings: list[str]

    @property
    def kv_bytes_per_token(self) -> int:
        """What the tier stores for every token. Windows and states are in checkpoints instead."""
        full = [each for each in self.layers if each.attention == "full"]
        return round(sum(each.layers * each.kv_bytes / each.entry_tokens for each in full))

    @property
    def is_hybrid(self) -> bool:
        return any(each.attention != "full" for each in self.layers)

    def block_tokens(self, devices: int) -> int:
        return find_block_tokens(self.layers, devices)

    def step_weight_bytes(self, tokens: int) -> float:
        return self.common_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)


@dataclass
class _Weights:
    """The running totals of the matrices in a model's layers."""

    parameters: int = 0
    active: float = 0
    active_fp8: float = 0
    active_narrow: float = 0
    common_bits: float = 0
    expert_bits: float = 0
    expert_share: float = 0


def read_model(
    config: Config, kv_value_bytes: int | None = None, weight_value_bytes: int | None = None
) -> Model:
    """Values are of the config's dtype unless their bytes are given."""
    refuse_unknown_layers(config)
    plain_bytes = weight_value_bytes or config.dtype_bytes("dtype", "torch_dtype", default=2)
    quantisation = Quantisation(config, plain_bytes)
    sizes = ValueBytes(plain_bytes, kv_value_bytes or quantisation.kv_value_bytes())
    layers = list(layer_parts(config, sizes))

    weights = _Weights()
    for at, parts in enumerate(layers):
        for part in parts:
            for name, parameters in part.matrices.items():
                bits, is_fp8 = quantisation.of_matrix(at, part.modules, name)
                weights.parameters += parameters
                weights.active += (active := parameters * part.share)
                weights.active_fp8 += active * is_fp8
                weights.active_narrow += active * (bits < 8)
                if part.share < 1:
                    weights.expert_bits += parameters * bits
                    weights.expert_share = part.share
                else:
                    weights.common_bits += parameters * bits

    counts = Counter(cache for parts in layers for part in parts for cache in part.caches)
    caches = [replace(cache, layers=count) for cache, count in counts.items()]
    if not any(each.kv_bytes for each in caches):
        raise ValueError("none of its layers has a cache")
    main = max(
        caches, key=lambda each: (each.attention == "full", each.bytes_of(each.entry_tokens))
    )
    head = config.hidden * config.number("vocab_size", default=0)
    lookups, mixing = _beside_the_layers(config, len(layers))
    lookups += 0 if config.flag("tie_word_embeddings") else head
    common_bytes = round(weights.common_bits / 8) + (head + mixing) * plain_bytes
    expert_bytes = round(weights.expert_bits / 8)
    active = round(weights.active) + mixing
    context_names = ("max_position_embeddings", "n_positions", "model_max_length")
    has_state = any(each.attention == "recurrent" for each in caches)
    return Model(
        attention=main.name,
        kv_heads=main.kv_heads,
        layer_kv_bytes=main.kv_bytes,
        prefill_pair_flops=main.prefill_pair_flops,
        decode_pair_flops=main.decode_pair_flops,
        heads=config.number("num_attention_heads", "n_head", default=main.kv_heads),
        layers=caches,
        context_tokens=config.number(*context_names, default=0) or None,
        parameters=weights.parameters + mixing + head + lookups,
        active_parameters=active + head + lookups,
        weight_bytes=common_bytes + expert_bytes + lookups * plain_bytes,
        fp8_weights=2 * weights.active_fp8 > active,
        fp8_share=weights.active_fp8 / active,
        narrow_share=weights.active_narrow / active,
        token_flops=2 * active,
        head_flops=2 * head,
        common_bytes=common_bytes,
        expert_bytes=expert_bytes,
        expert_share=weights.expert_share,
        unread_settings=unread_settings(config, has_state) + quantisation.unread_settings,
    )


def _beside_the_layers(config: Config, layers: int) -> tuple[int, int]:
    """Returns further parameters: those that are looked up, and those that are multiplied."""
    hidden = config.hidden
    # Gemma 4 has an embedding for each layer, and DeepSeek V4 mixes several residual streams.
    inputs = layers * config.number("hidden_size_per_layer_input", default=0)
    streams = config.number("hc_mult", default=0)
    lookups = hidden * config.number("n_positions", default=0)
    lookups += inputs * config.number("vocab_size_per_layer_input", default=0)
    return lookups, hidden * (3 * inputs + streams**2 * (2 * layers * (2 + streams) + 1))

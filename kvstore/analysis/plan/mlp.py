"""The weights of one layer's MLP, or of its experts."""

from kvstore.analysis.plan.attention import Part
from kvstore.analysis.plan.caches import round_up
from kvstore.analysis.plan.config import Config

EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_CHOSEN_COUNTS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_top_k")
_MODULES = ("mlp", "block_sparse_moe", "feed_forward", "mixer", "moe", "ffn")
_SHARED_MODULES = (
    *(f"{module}.{name}" for module in _MODULES for name in ("shared_experts", "shared_expert")),
    "shared_mlp",
    "share_expert",
)


def dense_mlp(config: Config) -> Part:
    width = config.number("intermediate_size_mlp", "dense_intermediate_size", default=0)
    if config.kind == "granitemoehybrid":
        width = config.number("shared_intermediate_size")
    width = width or _width(config)
    if config.flag("block_auto_adjust_ff_dim"):
        width = int(config.factor("block_ffn_dim_multiplier", default=1) * (2 * width // 3))
        width = round_up(width, config.number("block_multiple_of", default=256))
    return Part(_MODULES, _matrices(config, width * config.number("mlp_factor", default=1)))


def experts(config: Config) -> list[Part]:
    hidden, count = config.hidden, config.number(*EXPERT_COUNTS)
    chosen = config.number(*_CHOSEN_COUNTS, "top_k_experts", most=count)
    width = config.number("moe_intermediate_size", default=_width(config))
    shared = width * config.number("n_shared_experts", "num_shared_experts", default=0)
    names = ("moe_shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim")
    shared = config.number("shared_expert_intermediate_size", *names, default=shared)
    # Some models narrow a token before it reaches the experts.
    latent = config.number("moe_latent_size", "routed_expert_hidden_size", default=0)
    routed = sum(_matrices(config, width).values()) // hidden * (latent or hidden) * count
    around = {
        "gate": hidden * count,
        "shared_expert_gate": hidden * bool(config.get("shared_expert_intermediate_size")),
        "latent_proj": 2 * hidden * latent,
    }
    parts = [
        Part(_MODULES, around),
        Part(_SHARED_MODULES, _matrices(config, shared)),
        Part(_MODULES, {"experts.0.down_proj": routed}, share=chosen / count),
    ]
    # Gemma 4 runs its experts beside the dense MLP.
    return [*parts, dense_mlp(config)] if config.flag("enable_moe_block") else parts


def _width(config: Config) -> int:
    if multiplier := config.factor("ffn_mult", default=0):
        return round_up(int(2 * multiplier * config.hidden / 3), 256)
    names = ("block_ff_dim", "intermediate_size", "n_inner", "ffn_dim")
    return config.number(*names, default=4 * config.hidden)


def _matrices(config: Config, width: int) -> dict[str, int]:
    names = ["up_proj", "down_proj", *["gate_proj"] * config.flag("gated_mlp", True)]
    return dict.fromkeys(names, config.hidden * width)

"""Settings that may change a model's size, and that plan has not taken into account."""

import re

from kvstore.analysis.plan.config import Config

# By the settings that give them away. A plan that passed over these would be far out.
_REFUSED = {
    "an encoder, which kvstore cannot share": r"is_encoder_decoder|cross_attention_layers",
    "a kind of recurrent layer that plan does not know": r"(lru|rwkv)_.*|attention_hidden_size",
    "a kind of sparse attention that plan does not know": r"dsa_config",
}
_RECURRENT = re.compile(r"(mamba|ssm|linear_(attn|conv|key|num))_.*|state_size|conv_l_cache")
_STRUCTURAL = re.compile(
    "att(n|ention)|window|kv|cache|head|index|sparse|linear|conv|state|ssm|mamba|layer|expert|moe"
    "|mlp|ffn|intermediate|compress|latent|rank|dim"
)
# These change what is computed and not how much, or concern a draft model or images.
_HARMLESS = re.compile(
    "bias|drop|norm|eps|rope|rotary|scal(e|ing)|multiplier|softcap|_act|^activation|rout(er|ing)|loss|token_"
    "|mtp|nextn|vision|image|audio|use_cache|cache_impl|kernels|chunk_size|_group$|_overlap$"
    "|hash_layers|^output_|init|pre_attn|temperature|attn_res|nope$"
)
# These repeat other settings, or have no effect in the model that states them.
_REDUNDANT = re.compile(
    "(qk_|mamba_d_)?head(_dim)?|num_key_value_heads|experts_per_token|(kda|full_attn)_layers|conv_dim_out"
    "|sliding_window_(size|pattern)|_sliding_window_pattern|max_window_layers|block_dim"
    "|full_att(ention_interval|n_idxs)|first_k_dense_replace|(interleave_)?moe_layer_(freq|step)"
    "|index_(topk_freq|skip_topk_offset|local_blocks)|(moe_)?intermediate_size(_mlp)?|num_heads"
    "|sparse_(disable_index_value|local_block|score_type)|vocab_size_per_layer_input"
    "|decoder_sparse_step|num_experts_per_tok|attn_type_list|linear_attn_config|time_step_rank"
)


def refuse_unknown_layers(config: Config) -> None:
    if any(kind != 1 for kind in config.numbers("attn_type_list") or ()):
        raise ValueError("it has lightning attention, which plan cannot count (attn_type_list)")
    if str(config.get("use_bidirectional_attention")).lower() in ("true", "all"):
        raise ValueError("it has bidirectional attention, which kvstore cannot share")
    for feature, pattern in _REFUSED.items():
        for name in config.unread():
            if re.fullmatch(pattern, name):
                raise ValueError(f"it has {feature} (its config sets {name!r:.40})")


def unread_settings(config: Config, has_recurrent_layers: bool) -> list[str]:
    """Call this after all of the model has been read."""
    names = config.unread()
    stray = list(filter(_RECURRENT.fullmatch, names))
    # A config that lists its layers may state the sizes of a kind that it does not use.
    if stray and not (has_recurrent_layers or config.get("layer_types", "layers_block_type")):
        raise ValueError(
            f"it has state-space or recurrent layers (its config sets {stray[0]!r:.40}), "
            "and plan cannot tell which layers they are"
        )
    return [
        name
        for name in names
        if _STRUCTURAL.search(name) and not (_HARMLESS.search(name) or _REDUNDANT.fullmatch(name))
    ]

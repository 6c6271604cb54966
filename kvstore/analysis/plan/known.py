"""What a config.json leaves unsaid, and the shapes of a few models for use without the hub."""

from typing import Any

_TIED = {"tie_word_embeddings": True}
_PLAIN_MLP = {"gated_mlp": False}
_GEMMA = _TIED | {"head_dim": 256}
_GATED_DELTA = {"attn_output_gate": True, "full_attention_interval": 4, "head_dim": 256}
_ONLY_MAMBA = {"every_layer": "mamba", "no_mlp": True}
_LFM2 = _TIED | {"conv_l_cache": 3}

# The defaults of transformers, by model type. The tests compare each with the real model.
FAMILIES: dict[str, dict[str, Any]] = {
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "deepseek_v2": {},
    "deepseek_v3": {},
    "deepseek_v32": {},
    "deepseek_v4": {"expert_dtype": "fp4", "hc_mult": 4},
    "falcon_h1": {"every_layer": "hybrid"},
    "falcon_mamba": _TIED | _ONLY_MAMBA,
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA
    | {"sliding_window_pattern": 6, "num_attention_heads": 8, "num_key_value_heads": 4}
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072},
    "gemma4_text": _GEMMA,
    "glm4_moe": {},
    "glm_moe_dsa": {},
    "gpt2": _TIED | _PLAIN_MLP,
    "gpt_neox": _PLAIN_MLP,
    "gpt_oss": {"sliding_window_pattern": 2, "head_dim": 64},
    "granite": {},
    "granitemoehybrid": {},
    "jamba": {},
    "kimi_linear": {},
    "lfm2": _LFM2 | {"block_auto_adjust_ff_dim": True},
    "lfm2_moe": _LFM2,
    "llama": {},
    "llama4_text": {"n_shared_experts": 1, "attention_chunk_size": 8192},
    "mamba": _TIED | _ONLY_MAMBA,
    "mamba2": _ONLY_MAMBA,
    "mimo_v2_flash": {},
    "minimax_m2": {},
    "minimax_m3_vl_text": {},
    "mistral": {},
    "mixtral": {},
    "nemotron_h": _PLAIN_MLP | {"no_mlp": True, "mamba_ssm_cache_dtype": "float32"},
    "olmo2": {},
    "phi3": {},
    "qwen2": {"use_sliding_window": False},
    "qwen2_moe": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False, "head_dim": 128},
    "qwen3_moe": {"use_sliding_window": False},
    "qwen3_5_moe_text": _GATED_DELTA,
    "qwen3_5_text": _GATED_DELTA,
    "qwen3_next": _GATED_DELTA,
    "starcoder2": _TIED | _PLAIN_MLP,
}


def _shape(kind: str, *sizes: int, **more: Any) -> dict[str, Any]:
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads"
    names += " num_key_value_heads vocab_size max_position_embeddings"
    return {"model_type": kind, **dict(zip(names.split(), sizes, strict=True)), **more}


# By hub name in lower case. Llama's are gated, so most people cannot fetch even the config.
CONFIGS = {
    "qwen/qwen3-8b": _shape("qwen3", 36, 4096, 12_288, 32, 8, 151_936, 40_960),
    "qwen/qwen3-32b": _shape("qwen3", 64, 5120, 25_600, 64, 8, 151_936, 40_960),
    "meta-llama/llama-3.1-8b-instruct": _shape("llama", 32, 4096, 14_336, 32, 8, 128_256, 131_072),
    "meta-llama/llama-3.3-70b-instruct": _shape("llama", 80, 8192, 28_672, 64, 8, 128_256, 131_072),
    "openai/gpt-oss-120b": _shape("gpt_oss", 36, 2880, 2880, 64, 8, 201_088, 131_072)
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128}
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "deepseek-ai/deepseek-v3": _shape("deepseek_v3", 61, 7168, 18_432, 128, 128, 129_280, 163_840)
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "v_head_dim": 128}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 2048, "first_k_dense_replace": 3}
    | {"quantization_config": {"quant_method": "fp8"}},
}

"""The models that `kvstore plan` reads, against the ones that transformers builds."""

import json
from collections import Counter
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvstore.analysis.plan.config import Config, find_config
from kvstore.analysis.plan.known import FAMILIES
from kvstore.analysis.plan.model import read_model

SHAPE = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
ROUTED = {"num_experts_per_tok": 2, "n_routed_experts": 4, "moe_intermediate_size": 24}
ROUTED |= {"n_shared_experts": 2, "first_k_dense_replace": 1}
LATENT = ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 24, "v_head_dim": 12}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
QWEN_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 24}
INDEXER = {"index_n_heads": 2, "index_head_dim": 128, "index_topk": 16, "q_lora_rank": 20}
GATED_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
GATED_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
SHARED = {"shared_expert_intermediate_size": 40}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 12, "mamba_n_groups": 2}
WINDOW = {"sliding_window": 8}
KDA = {"full_attn_layers": [3, 6], "kda_layers": [1, 2, 4, 5], "num_heads": 4, "head_dim": 8}
KDA |= {"short_conv_kernel_size": 4}
BLOCK_INDEXER = {"sparse_attention_freq": [0, 1] * 3, "sparse_index_dim": 32}
BLOCK_INDEXER |= {"sparse_num_index_heads": 2}
# What each family's config.json states beside SHAPE. The rest is left to the defaults.
STATED = {
    "cohere2": WINDOW,
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 20},
    "deepseek_v32": LATENT | INDEXER,
    "deepseek_v4": ROUTED
    | INDEXER
    | WINDOW
    | {"n_shared_experts": 1, "first_k_dense_replace": 0, "num_key_value_heads": 1}
    | {"head_dim": 32, "qk_rope_head_dim": 8, "o_groups": 2, "o_lora_rank": 12}
    | {"compress_ratios": [0, 4, 128, 4, 128, 4], "intermediate_size": 24},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 128},
    "falcon_mamba": {"state_size": 12},
    "gemma4_text": WINDOW
    | {"layer_types": ["sliding_attention", "full_attention"] * 3, "global_head_dim": 512}
    | {"num_global_key_value_heads": 1, "attention_k_eq_v": True, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True, "enable_moe_block": True, "moe_intermediate_size": 24}
    | {"num_experts": 4, "top_k_experts": 2}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 96},
    "glm_moe_dsa": LATENT | INDEXER | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "granitemoehybrid": MAMBA2
    | EXPERTS
    | {"layer_types": ["mamba", "attention"] * 3, "shared_intermediate_size": 40},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1, "mamba_d_state": 12}
    | {"num_experts": 4, "num_experts_per_tok": 2}
    | {"expert_layer_period": 2, "expert_layer_offset": 1},
    "kimi_linear": LATENT
    | {"num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 2}
    | {"linear_attn_config": KDA},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": QWEN_EXPERTS
    | {"layer_types": ["conv", "full_attention"] * 3, "num_dense_layers": 2},
    "mamba": {"state_size": 12},
    "mamba2": {"state_size": 12, "num_heads": 8, "head_dim": 16, "n_groups": 2},
    "mimo_v2_flash": WINDOW
    | {"layer_types": ["sliding_attention", "full_attention"] * 3, "head_dim": 24, "v_head_dim": 16}
    | {"num_experts_per_tok": 2, "n_routed_experts": 4, "moe_intermediate_size": 24}
    | {"mlp_layer_types": ["dense"] + ["sparse"] * 5},
    "minimax_m3_vl_text": EXPERTS
    | {"head_dim": 32, "dense_intermediate_size": 112, "shared_intermediate_size": 40}
    | {"moe_layer_freq": [0, 1] * 3, "sparse_attention_config": BLOCK_INDEXER},
    "nemotron_h": {"hybrid_override_pattern": "M-M*EE", "head_dim": 16, "moe_latent_size": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 12, "n_groups": 2}
    | {"num_experts_per_tok": 2, "n_routed_experts": 4, "moe_intermediate_size": 24}
    | {"moe_shared_expert_intermediate_size": 40},
    "qwen3_5_moe_text": GATED_DELTA | QWEN_EXPERTS | SHARED,
    "qwen3_5_text": GATED_DELTA,
    "qwen3_next": GATED_DELTA | QWEN_EXPERTS | SHARED,
    "gemma2": WINDOW,
    "gemma3_text": WINDOW,
    "glm4_moe": ROUTED,
    "gpt2": {"n_inner": 80, "n_positions": 32, "num_key_value_heads": 4},
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt_oss": EXPERTS | WINDOW,
    "llama4_text": EXPERTS
    | {"head_dim": 16, "intermediate_size_mlp": 112, "interleave_moe_layer_step": 2},
    "minimax_m2": EXPERTS | {"head_dim": 32},
    "mistral": WINDOW,
    "mixtral": EXPERTS,
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 2},
    "qwen2_moe": QWEN_EXPERTS | SHARED | {"mlp_only_layers": [0]},
    "qwen3": WINDOW,
    "qwen3_moe": QWEN_EXPERTS | {"decoder_sparse_step": 2},
}


ATTENTION = {"sliding_attention": "sliding", "chunked_attention": "chunked"}
ATTENTION |= dict.fromkeys(("linear_attention", "conv", "mamba"), "recurrent")


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_has_the_weights_and_layers_that_transformers_builds(kind, tmp_path):
    stated = SHAPE | STATED.get(kind, {})
    config = AutoConfig.for_model(kind, **deepcopy(stated))
    with torch.device("meta"):
        real = AutoModelForCausalLM.from_config(config)
    matrices = [
        each.numel()
        for name, each in real.named_parameters()
        if each.ndim > 1 and not name.endswith(("bias", "A_log"))
    ]
    plain = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = Counter(map(ATTENTION.get, getattr(config, "layer_types", None) or [plain] * 6))
    del kinds[None]
    # Each of their layers has two kinds of cache.
    kinds = {"deepseek_v4": {"sliding": 6}, "falcon_h1": {"recurrent": 6}}.get(kind, kinds)
    for text in (json.dumps(stated | {"model_type": kind}), config.to_json_string(use_diff=False)):
        (tmp_path / "config.json").write_text(text)
        model = read_model(find_config(str(tmp_path)))
        assert model.parameters == sum(matrices)
        found = Counter()
        for each in model.layers:
            if each.attention != "full" and each.name != "compressor":
                found[each.attention] += each.layers
        assert found == kinds
        assert set(model.unread_settings) <= stated.keys() - {"layer_types"}


@pytest.mark.parametrize("kind", ["kimi_linear", "lfm2", "minimax_m3_vl_text", "qwen2_moe"])
def test_lists_of_layers_read_the_same_with_their_numbers_in_quotes(kind):
    stated = SHAPE | STATED[kind] | {"model_type": kind}
    quoted = json.loads(json.dumps(stated), parse_int=str)
    assert read_model(Config(quoted, "file")) == read_model(Config(stated, "file"))


def test_llama_nemotron_has_layers_of_different_widths_and_some_without_attention():
    def block(group, ffn_mult):
        attention = {"n_heads_in_group": group} if group else {"no_op": True}
        return {"attention": attention, "ffn": {"ffn_mult": ffn_mult}}

    blocks = [block(2, 6), block(None, 6), block(4, 12)]
    model = read_model(Config(SHAPE | {"num_hidden_layers": 3, "block_configs": blocks}, "file"))
    assert model.kv_bytes_per_token == (2 + 1) * 2 * 16 * 2
    attention = 2 * 64 * 16 * ((4 + 2) + (4 + 1))
    assert model.parameters == attention + 3 * 64 * (256 + 256 + 512) + 2 * 64 * 96


def test_sparse_attention_reads_only_its_chosen_tokens_and_has_flashmlas_fp8_entries():
    settings = SHAPE | LATENT | INDEXER | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    latent, index = read_model(Config(settings, "file"), kv_value_bytes=1).layers
    assert (latent.kv_bytes, latent.seen_tokens(100)) == (656, 16)
    assert (index.kv_bytes, index.seen_tokens(100)) == (132, 100)

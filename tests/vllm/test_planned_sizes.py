"""`kvstore plan` reads a config, and must arrive at what vLLM allocates and a shard stores."""

import model_families as families
import pytest
from engine import CONFIG, prompt
from releases import planned_spec

from kvstore.analysis.plan.caches import round_up
from kvstore.analysis.plan.config import Config
from kvstore.analysis.plan.figures import find_figures
from kvstore.analysis.plan.model import read_model
from kvstore.analysis.plan.roofline import Replica, lay_out, rated_speeds
from support import MIB, status

SHAPE = {"num_hidden_layers": 4, "hidden_size": 4096, "num_attention_heads": 32}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"] * 2}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_key_value_heads": 8}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
INDEXER = {"q_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
# What the config.json of each family in model_families.py would say.
CONFIGS = {
    "qwen3_5": RECURRENT
    | {"num_key_value_heads": 2, "head_dim": 256, "mamba_ssm_dtype": "float32"}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 64, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "kimi_k3": RECURRENT
    | LATENT
    | {"linear_attn_config": {"num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4}},
    "nemotron_3": {"model_type": "nemotron_h", "hybrid_override_pattern": "M*M*"}
    | {"num_key_value_heads": 2, "mamba_num_heads": 128, "mamba_head_dim": 64}
    | {"ssm_state_size": 128, "n_groups": 8},
    "gpt_oss": WINDOWS | {"head_dim": 64, "sliding_window": 128},
    "gemma_4": WINDOWS
    | {"head_dim": 256, "sliding_window": 1024}
    | {"global_head_dim": 512, "num_global_key_value_heads": 2},
    "llama_4": {"layer_types": ["chunked_attention", "full_attention"] * 2}
    | {"num_key_value_heads": 8, "attention_chunk_size": 384},
    "deepseek_v3_2": LATENT | INDEXER | {"indexer_types": ["full", "full", "shared", "full"]},
    "deepseek_v4": INDEXER
    | {"head_dim": 512, "qk_rope_head_dim": 64, "o_groups": 8, "o_lora_rank": 1024}
    | {"sliding_window": 128, "compress_ratios": [4, 128] * 2},
    "small_window": WINDOWS | {"num_key_value_heads": 4, "head_dim": 8, "sliding_window": 200},
    "only_window": {"num_key_value_heads": 4, "head_dim": 8, "sliding_window": 200},
    "dense": CONFIG | {"head_dim": 8},
}


def allocated_bytes(engine):
    """Of one entry of each cache of the first rank, without the padding of its pages."""
    specs = (
        planned_spec(group, name)
        for group in engine.workers[0].cache.kv_cache_groups
        for name in group.layer_names
    )
    return sorted(spec.num_heads * spec.state_content_size_bytes for spec in specs)


@pytest.mark.parametrize("family", CONFIGS)
def test_plan_agrees_with_vllm_and_the_shard(start_engine, start_shard, family):
    tp, shard = 2, start_shard(256 * MIB)
    shape = {"tp": tp} if family == "dense" else getattr(families, family)(tp)
    shape["max_model_len"] = min(shape.get("max_model_len", 2048), 16_384)
    a, b = (start_engine(shard.address, **shape) for _ in "ab")
    model = read_model(Config(SHAPE | CONFIGS[family], "file"), kv_value_bytes=2)
    figures = find_figures("h100")
    replica = Replica(model, lay_out(model, figures, 1, tp), rated_speeds(model, figures, tp, 1))

    planned = [e.kv_bytes * e.copies(tp) // tp for e in model.layers for _ in range(e.layers)]
    assert sorted(planned) == allocated_bytes(a)
    assert replica.block_tokens == a.connector._groups.block_tokens

    reused = round_up(1100, replica.block_tokens)
    assert [engine.reused(prompt(reused + 37)) for engine in (a, b)] == [0, reused]
    pool = status(shard).pool
    assert pool.written_bytes == replica.stored_bytes(reused)
    assert pool.read_bytes == replica.loaded_bytes(reused)

"""Real servers of small models with seeded weights: parallelism, other kinds of cache, LoRA."""

import json
import subprocess
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from kvstore_loadtest.vllm.server import connector_flags, vllm_server
from small_models import small_model
from support import KVSTORE, MIB, wait_until

PROMPT = torch.randint(3, 200, (256,), generator=torch.Generator().manual_seed(0)).tolist()
# vLLM's CPU kernels take only some head sizes.
SIZES = {"hidden_size": 64, "head_dim": 64, "max_position_embeddings": 1024}
FLAGS = ["--dtype", "float32", "--skip-tokenizer-init", "--kv-cache-memory-bytes", str(32 * MIB)]
# As --enforce-eager, which on a CPU skips a warm-up that pipeline stages need.
FLAGS += ["--compilation-config", json.dumps({"mode": 1, "backend": "eager"})]
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def serve(shard, tmp_path):
    with ExitStack() as stack:

        def start(*flags, shard=shard):
            # These models compute faster than any tier loads.
            flags = [*FLAGS, *connector_flags(shard.address, always_load=True), *flags]
            model = str(tmp_path / "model")
            return stack.enter_context(vllm_server(model, flags, TORCHDYNAMO_DISABLE="1"))

        yield start


def assert_b_goes_on_as_a_did(a, b, **more):
    """A decodes from its own KV, and B from what it loads."""
    before = a.metric("vllm:kvstore_saved_tokens_total")
    own = a.complete(PROMPT, 17, ignore_eos=True, **more)
    wait_until(lambda: a.metric("vllm:kvstore_saved_tokens_total") - before == len(PROMPT))
    reloaded = b.complete([*PROMPT, own.tokens[0]], 16, ignore_eos=True, **more)
    assert (own.cached_tokens, reloaded.cached_tokens) == (0, len(PROMPT))
    assert reloaded.tokens == own.tokens[1:]
    return own.tokens


def test_what_two_tensor_parallel_ranks_stored_one_loads(serve, site, tmp_path):
    (model := site.model).save_pretrained(tmp_path / "model")
    ranks = serve("--tensor-parallel-size", "2", shard=site.shard)
    tokens = assert_b_goes_on_as_a_did(ranks, site.server)
    greedy = {"do_sample": False, "max_new_tokens": len(tokens), "eos_token_id": None}
    expected = model.generate(torch.tensor([PROMPT]), **greedy)
    assert tokens == expected[0, len(PROMPT) :].tolist()


def write_adapter(folder):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    weights = {name.format("A"): torch.randn(8, 64), name.format("B"): torch.randn(128, 8)}
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


def test_an_adapter_shares_only_with_itself(serve, tmp_path):
    small_model(**SIZES).save_pretrained(tmp_path / "model")
    adapters = [f"{name}={write_adapter(tmp_path / name)}" for name in ("one", "two")]
    server = serve("--dtype", "bfloat16", "--enable-lora", "--lora-modules", *adapters)
    answers = [assert_b_goes_on_as_a_did(server, server, model=name) for name in ("one", "two")]
    answers.append(assert_b_goes_on_as_a_did(server, server))
    assert len(set(map(tuple, answers))) == 3


def test_pipeline_stages_with_sliding_window_layers_among_full_ones(serve, tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    small_model(**SIZES | layers, sliding_window=48).save_pretrained(tmp_path / "model")
    server = serve("--pipeline-parallel-size", "2")
    assert_b_goes_on_as_a_did(server, server)


def test_mla(serve, tmp_path):
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    latent |= {"v_head_dim": 128, "q_lora_rank": None, "num_key_value_heads": 4}
    model = small_model("deepseek_v2", **SIZES | latent, first_k_dense_replace=2)
    model.save_pretrained(tmp_path / "model")
    server = serve()
    assert_b_goes_on_as_a_did(server, server)


def test_the_demo(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(tmp_path)
    small_model(**SIZES, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    table = subprocess.check_output([*KVSTORE, "demo-vllm", "--model", tmp_path], text=True)
    assert [line.split()[-2] for line in table.splitlines() if "Tokens reused" in line] == ["896"]
    assert " yes " in table


def test_the_hybrid_demo():
    command = [*KVSTORE, "demo-vllm", "--hybrid", "--json"]
    report = json.loads(subprocess.check_output(command, text=True))
    assert 0 < report["prompt_tokens"] - report["reused_tokens"] <= 512
    assert report["reload_bytes"]

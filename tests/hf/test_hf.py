"""The transformers connector with real shards, on the real model and on small ones."""

import copy
import threading
from functools import partial
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kvstore
import kvstore_hf
from kvstore.client.buffers import StreamedBuffers
from kvstore.engine.cost_model import LoadCostModel
from kvstore.engine.loader import Loader
from kvstore_hf import UnsupportedModelError
from kvstore_hf.demo.prompts import build_prompts
from kvstore_hf.layout import CACHE_ARGUMENT
from kvstore_loadtest.slow_link import SlowLink
from small_models import small_model
from support import DEVICES, MIB, freeze, status, wait_until

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6}
PROMPT = torch.randint(3, 200, (1, 70), generator=torch.Generator().manual_seed(0))
# These models are so small that recompute would win.
PrefixCache = partial(kvstore_hf.PrefixCache, always_load=True)


@pytest.fixture
def cache(shard):
    with kvstore.connect(shard.address, timeout_s=10) as client:
        yield client


def loaded_tokens(shared, prompt=PROMPT, **arguments):
    shared.generate(prompt, **GREEDY | arguments)
    return shared.last.loaded_tokens


def assert_reload_is_exact(model_a, model_b, client, prompt_a, prompt_b, shared_tokens):
    detailed = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    a, b = PrefixCache(model_a, client), PrefixCache(model_b, client)
    own = a.generate(prompt_a, **detailed)[CACHE_ARGUMENT]
    assert a.last.loaded_tokens == 0
    own.crop(shared_tokens - own.get_seq_length())

    for kept, reloaded in zip(own.layers, b.load(prompt_b).layers, strict=True):
        for one, other in ((kept.keys, reloaded.keys), (kept.values, reloaded.values)):
            assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))
    expected = model_a.generate(prompt_b, **detailed, **{CACHE_ARGUMENT: own})
    output = b.generate(prompt_b, **detailed)
    assert b.last.loaded_tokens == shared_tokens
    assert torch.equal(output.sequences, expected.sequences)
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_real_model_reloads_bit_for_bit(shard, transport):
    models = [AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32) for _ in "ab"]
    prompts = build_prompts(AutoTokenizer.from_pretrained(REAL_MODEL), context_tokens=512)
    with kvstore.connect(shard.address, transport, timeout_s=10) as client:
        assert_reload_is_exact(*models, client, *(torch.tensor([p]) for p in prompts), 416)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_other_models_reload_bit_for_bit(cache, monkeypatch, kind, dtype, device):
    monkeypatch.setattr(
        "kvstore.engine.copy_stream._BUFFER_BYTES", {device: 10_000}
    )  # Several batches.
    models = [small_model(kind).to(device, dtype) for _ in "ab"]
    other = torch.cat([PROMPT[:, :55], PROMPT[:, :9]], dim=1)
    assert_reload_is_exact(*models, cache, PROMPT.to(device), other.to(device), 48)


def test_when_the_whole_prompt_is_stored_its_last_block_is_computed(cache):
    model = small_model()
    shared, prompt = PrefixCache(model, cache), PROMPT[:, :64]
    expected = model.generate(prompt, **GREEDY)
    assert torch.equal(shared.generate(prompt, **GREEDY), expected)
    assert shared.last.saved_tokens == 64
    assert torch.equal(shared.generate(input_ids=prompt, **GREEDY), expected)
    assert (shared.last.loaded_tokens, shared.last.saved_tokens) == (48, 0)
    assert loaded_tokens(shared, PROMPT[:, :1]) == 0


def test_the_next_turn_reuses_the_answer_too(cache):
    shared = PrefixCache(small_model(), cache)
    answer = shared.generate(PROMPT, max_new_tokens=30, min_new_tokens=30)
    assert loaded_tokens(shared, torch.cat([answer, PROMPT[:, :4]], dim=1)) == 96


def test_other_weights_dtype_settings_or_salt_miss(cache):
    assert loaded_tokens(PrefixCache(small_model(), cache)) == 0
    nudged = small_model()
    nudged.model.layers[0].self_attn.k_proj.weight.data[5, 7] += 1e-3
    for model in (nudged, small_model().bfloat16(), small_model(rms_norm_eps=1e-3)):
        assert loaded_tokens(PrefixCache(model, cache)) == 0
    renamed = small_model()
    renamed.config.name_or_path = "/another/folder"
    shared = PrefixCache(renamed, cache)
    assert [loaded_tokens(shared, salt=salt) for salt in (None, "a", "b", "a")] == [64, 0, 0, 64]


def test_weights_that_change_under_the_shim_miss(cache):
    model = small_model()
    shared, weight = PrefixCache(model, cache), model.model.layers[0].self_attn.v_proj.weight
    original = copy.deepcopy(model.state_dict())
    loaded_tokens(shared)
    with torch.no_grad():
        weight[3, 3] += 1
    assert loaded_tokens(shared) == 0
    weight.data.mul_(2)
    assert loaded_tokens(shared) == 0
    model.load_state_dict(original)
    assert loaded_tokens(shared) == 64


def test_another_adapter_or_new_weights_under_its_name_miss(cache):
    lora = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(small_model(), lora, adapter_name="one")
    model.add_adapter("two", lora)
    shared = PrefixCache(model.eval(), cache)
    assert [loaded_tokens(shared), loaded_tokens(shared)] == [0, 64]
    with model.disable_adapter():
        assert loaded_tokens(shared) == 0
    model.set_adapter("two")
    assert [loaded_tokens(shared), loaded_tokens(shared)] == [0, 64]
    for name, weight in model.named_parameters():
        if "lora_B.two" in name:
            weight.data.normal_()
    assert loaded_tokens(shared) == 0


MLA = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8}


@pytest.mark.parametrize(
    ("kind", "settings", "feature"),
    [
        ("mistral", {"sliding_window": 32}, "SlidingWindow"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("mamba", {}, "recurrent|other state"),
        ("deepseek_v3", MLA | {"head_dim": 8}, "MLA"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rope"),
    ],
)
def test_a_model_with_other_state_is_refused_by_name(cache, kind, settings, feature):
    with pytest.raises(UnsupportedModelError, match=feature):
        PrefixCache(small_model(kind, **settings), cache)


def test_an_encoder_decoder_is_refused(cache):
    config = AutoConfig.for_model("t5", d_model=8, d_ff=8, num_layers=1, vocab_size=20)
    with pytest.raises(UnsupportedModelError, match="encoder-decoder"):
        PrefixCache(transformers.AutoModelForSeq2SeqLM.from_config(config), cache)


@pytest.mark.parametrize(
    "arguments",
    [
        {"input_ids": PROMPT.repeat(2, 1)},
        {"attention_mask": (torch.arange(70) > 3).long()[None]},
        {"pad_token_id": int(PROMPT[0, 5])},
        {"position_ids": torch.arange(0, 140, 2)[None]},
        {"input_ids": None, "inputs_embeds": torch.ones(1, 70, 32)},
        {"num_beams": 2},
        {"generation_config": transformers.GenerationConfig(num_beams=2)},
        {"use_cache": False},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_a_call_whose_kv_the_tokens_do_not_fix_goes_around_the_tier(shard, cache, arguments):
    model, arguments = small_model(), {"input_ids": PROMPT} | GREEDY | arguments
    shared = PrefixCache(model, cache)
    loaded_tokens(shared)
    before = status(shard).pool
    assert torch.equal(shared.generate(**arguments), model.generate(**arguments))
    assert status(shard).pool == before


def test_a_full_frozen_or_dead_tier_costs_a_recompute(start_shard, monkeypatch):
    model, shard = small_model(), start_shard(2 * 8192)  # two blocks
    expected = model.generate(PROMPT, **GREEDY)
    with kvstore.connect(shard.address, timeout_s=1) as client:
        shared = PrefixCache(model, client)

        def reused():
            assert torch.equal(shared.generate(PROMPT, **GREEDY), expected)
            return shared.last.loaded_tokens

        assert [reused(), reused()] == [0, 32]
        to_fill = StreamedBuffers.to_fill

        def fill_then_freeze(*arguments):
            yield from to_fill(*arguments)
            freeze(shard.process)

        monkeypatch.setattr(StreamedBuffers, "to_fill", fill_then_freeze)
        assert reused() == 0
        shard.process.kill()
        shard.process.wait()
        assert reused() == 0


def test_a_load_that_fails_half_way_keeps_what_came_before(start_shard, monkeypatch):
    model, shard = small_model(), start_shard(MIB)
    with kvstore.connect(shard.address) as client:
        shared = PrefixCache(model, client)
        expected = shared.generate(PROMPT, **GREEDY)
        get = client.get

        def get_then_kill(keys, into, **named):
            count = get(keys, into, **named)
            shard.process.kill()
            shard.process.wait()
            return count

        monkeypatch.setattr(client, "get", get_then_kill)
        monkeypatch.setattr(Loader, "_is_safely_fast", lambda *_: False)  # so it loads in steps
        assert torch.equal(shared.generate(PROMPT, **GREEDY), expected)
        assert shared.last.loaded_tokens == 16


def test_a_loads_memory_is_used_again_only_when_nothing_refers_to_it(cache):
    shared, other = PrefixCache(small_model(), cache), PROMPT.flip(1)
    assert loaded_tokens(shared) == loaded_tokens(shared, other) == 0
    kept = shared.load(PROMPT).layers[-1].values[0, 1]
    right = kept.clone()
    address = shared.load(other).layers[0].keys.data_ptr()
    assert torch.equal(kept, right)
    [spare] = wait_until(lambda: shared._identity.layout._spare_memory)
    assert torch.frombuffer(spare, dtype=torch.uint8).data_ptr() == address
    assert shared.load(other).layers[0].keys.data_ptr() == address


def test_a_tier_slower_than_prefill_is_left_alone(shard, monkeypatch):
    model, prompt = small_model(), PROMPT.repeat(1, 8)
    expected = model.generate(prompt, **GREEDY)
    with kvstore.connect(shard.address) as direct:
        PrefixCache(model, direct).generate(prompt, **GREEDY)
    with SlowLink(shard.address, 4000) as link, kvstore.connect(link.address, "tcp") as client:
        monkeypatch.setattr(client, "get", get := Mock(wraps=client.get))
        shared = kvstore_hf.PrefixCache(model, client)
        for _ in range(3):
            assert torch.equal(shared.generate(prompt, **GREEDY), expected)
            assert shared.last.loaded_tokens == 0
    assert get.call_count == 1


def test_fp8_is_half_the_size_close_to_exact_and_kept_apart(cache):
    model = small_model().to(torch.bfloat16)
    exact, lossy = PrefixCache(model, cache), PrefixCache(model, cache, fp8=True)
    assert [loaded_tokens(each) for each in (lossy, exact, lossy, exact)] == [0, 0, 64, 64]
    assert lossy.last.loaded_bytes * 128 == exact.last.loaded_bytes * 65
    for right, near in zip(exact.load(PROMPT).layers, lossy.load(PROMPT).layers, strict=True):
        assert 0 < (near.keys - right.keys).norm() < right.keys.norm() / 16
    with pytest.raises(ValueError, match="fp8 stores 16-bit KV"):
        PrefixCache(small_model(), cache, fp8=True)


@pytest.mark.parametrize(("tail_arrives", "loaded"), [(True, 32), (False, 0)])
def test_the_head_is_computed_while_the_tail_loads(cache, monkeypatch, tail_arrives, loaded):
    model, computing = small_model(), threading.Event()
    detailed = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    expected = (shared := PrefixCache(model, cache)).generate(PROMPT, **detailed)
    model.register_forward_pre_hook(lambda *_: computing.set())

    def get_once_computing(*arguments, get=cache.get, **named):
        return get(*arguments, **named) if computing.wait(20) and tail_arrives else 0

    monkeypatch.setattr(cache, "get", get_once_computing)
    monkeypatch.setattr(LoadCostModel, "head_fraction", lambda costs: 0.5)
    monkeypatch.setattr(LoadCostModel, "allowance_s", lambda costs, tokens: 20)
    output = shared.generate(PROMPT, **detailed)
    assert (shared.last.head_tokens, shared.last.loaded_tokens) == (32, loaded)
    torch.testing.assert_close(torch.stack(output.logits), torch.stack(expected.logits))

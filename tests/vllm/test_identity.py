"""The same tokens with other state behind them miss. State that cannot be stored is refused."""

import shutil
import time
from unittest.mock import patch

import pytest
import torch
from checking_worker import allocate_kv_cache
from engine import BLOCK, engine_config, mla, prompt, write_model
from huggingface_hub import ResolvedRevision
from model_families import small_recurrent
from releases import BY_MANAGER
from vllm.config import MultiModalConfig, PoolerConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_kv_connector_cache_layout
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import Attention, PrefillPrefixLMAttention
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.kv_cache_interface import HiddenStateCacheSpec

from kvstore_vllm import UnsupportedModelError
from kvstore_vllm.refusals import refuse_by_layer
from support import status, wait_until

PROMPT = prompt(3 * BLOCK + 9)
HIT = 3 * BLOCK


def quantised(config):
    config.model_config.quantization = "fp8"


def test_other_weights_or_settings_miss_and_a_copy_of_the_folder_hits(
    start_engine, model, tmp_path
):
    start_engine().reused(PROMPT)
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    for arguments in (
        {"model": write_model(tmp_path / "tuned", weight=1.0)},
        {"dtype": "float16"},
        {"kv_cache_dtype": "fp8"},
        {"hf_overrides": rope},
        {"adjust": quantised},
        {"load_format": "dummy"},
    ):
        assert start_engine(**arguments).reused(PROMPT) == 0, arguments
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    assert start_engine(model=copy, max_model_len=1000, seed=5).reused(PROMPT) == HIT


def test_rope_that_follows_the_context_length_is_keyed_by_it(start_engine, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = write_model(tmp_path, rope_parameters=rope)
    reused = [start_engine(model=model, max_model_len=n).reused(PROMPT) for n in (900, 800, 900)]
    assert reused == [0, 0, HIT]


def test_a_repository_is_keyed_by_its_commit(start_engine):
    def at(revision, source="owner/model"):
        def adjust(config):
            config.model_config.model, config.model_config.revision = source, revision

        return start_engine(adjust=adjust)

    commits = [ResolvedRevision(digit * 40, "main", "owner/model") for digit in "121"]
    assert [at(commit).reused(PROMPT) for commit in commits] == [0, 0, HIT]
    assert [at(name, "s3://bucket/model").reused(PROMPT) for name in "aba"] == [0, 0, HIT]
    with pytest.raises(
        ValueError, match=r"cannot tell which weights s3://bucket/model.*--revision"
    ):
        at(None, "s3://bucket/model")


def test_weights_that_may_have_changed_under_the_engine_are_not_shared(
    start_engine, shard, tmp_path
):
    model = write_model(tmp_path)

    def replace_while_starting(config):
        file = model / "model.safetensors"
        wait_until(lambda: write_model(model) and file.stat().st_ctime_ns > int(config.instance_id))

    engine = start_engine(model=model, adjust=replace_while_starting)
    assert engine.reused(PROMPT) == 0
    assert engine.counts == {"fallbacks:unshared": 1}
    assert status(shard).pool.blocks == 0


def test_another_salt_misses(start_engine):
    engine = start_engine()
    assert [engine.reused(PROMPT, cache_salt=s) for s in (None, "a", "b", "a")] == [0, 0, 0, HIT]


def adapter(folder, weight, number=1, **more):
    if weight is not None:
        write_model(folder, weight)
        time.sleep(0.02)  # a file's clock ticks coarsely
    return {"lora_request": LoRARequest("name", number, str(folder), **more)}


def test_an_adapter_is_keyed_by_its_weights(start_engine, tmp_path):
    one, two, one_again = (adapter(tmp_path / str(n), w, n) for n, w in ((1, 1), (2, 2), (3, 1)))
    a, b = start_engine(), start_engine()
    assert [a.reused(PROMPT, **lora) for lora in ({}, one, two)] == [0, 0, 0]
    assert b.reused(PROMPT, **one_again) == HIT

    # `a` has used the old weights, and `b` loaded them at its start.
    replaced = adapter(tmp_path / "2", 5, 2)
    assert [engine.reused(PROMPT, **replaced) for engine in (a, b, a, b)] == [0, 0, 0, 0]
    restarted = start_engine()
    assert [restarted.reused(PROMPT, **replaced) for _ in "ab"] == [0, HIT]


def test_adapters_that_come_while_serving(start_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    engine = start_engine()
    for version, number in (("v1", 1), ("v2", 2)):
        lora = adapter(tmp_path / version, number, number)
        assert [engine.reused(PROMPT, **lora) for _ in "ab"] == [0, HIT]
    assert engine.reused(PROMPT, **adapter(tmp_path / "v1", None, load_inplace=True)) == 0
    assert engine.reused(PROMPT, **adapter(tmp_path / "v2", 1, 3)) == 0
    assert engine.reused(PROMPT, **adapter(tmp_path / "gone", None, 4)) == 0


def image(engine, digest):
    """The model here has no encoder, so the scheduler is told that none is due."""
    place = PlaceholderRange(offset=BLOCK + 5, length=20)
    item = MultiModalFeatureSpec(data=None, modality="image", identifier=digest, mm_position=place)
    with patch("vllm.v1.request.Request.has_encoder_inputs", False):
        return engine.reused(PROMPT, mm_features=[item])


def test_another_image_misses_from_its_block_on(start_engine):
    engine = start_engine()
    assert [image(engine, digest) for digest in ("cat", "dog", "cat")] == [0, BLOCK, HIT]


def test_media_that_vllm_only_numbers_ends_the_prefix(start_engine):
    def no_media_cache(config):
        config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=0)

    engine = start_engine(adjust=no_media_cache)
    assert [image(engine, "renderer0-mm-1-image-0") for _ in "ab"] == [0, BLOCK]


def test_a_prompt_of_embeddings_goes_around_the_tier(start_engine):
    engine = start_engine()
    engine.reused(PROMPT)
    assert engine.reused(PROMPT, prompt_embeds=torch.zeros(len(PROMPT), 64)) == 0


def bidirectional(config):
    config.attention_config.use_non_causal = True


def prefix_lm(config):
    config.scheduler_config.scheduler_cls = (
        "vllm.v1.core.sched.prefix_lm_scheduler.PrefixLMScheduler"
    )


def context_parallel(config):
    config.parallel_config.prefill_context_parallel_size = 2


def with_hidden_states(page_tokens, tp, layer):
    with patch("releases.specs.MLAAttentionSpec", HiddenStateCacheSpec):
        return mla(page_tokens, tp, layer)


@pytest.mark.parametrize(
    ("arguments", "feature"),
    [
        ({"adjust": bidirectional}, "bidirectional"),
        ({"adjust": prefix_lm}, "bidirectional"),
        ({"adjust": context_parallel}, "prefill context parallelism"),
        ({"spec": with_hidden_states}, "HiddenStateCache"),
        (small_recurrent(enable_prefix_caching=False), "add --enable-prefix-caching"),
    ],
)
def test_other_state_is_refused_by_name(start_engine, arguments, feature):
    with pytest.raises(UnsupportedModelError, match=feature):
        start_engine(**arguments)


def test_a_model_is_refused_before_vllm_sizes_its_cache(model):
    bidirectional(config := engine_config("unused", model))
    with pytest.raises(UnsupportedModelError, match="bidirectional"):
        get_kv_connector_cache_layout(config)


def test_a_layer_that_attends_to_later_tokens_is_refused():
    refuse_by_layer(Attention.__new__(Attention))
    with pytest.raises(UnsupportedModelError, match="bidirectional"):
        refuse_by_layer(PrefillPrefixLMAttention.__new__(PrefillPrefixLMAttention))


def mean_pooling(config):
    config.model_config.runner_type = "pooling"
    config.model_config.pooler_config = PoolerConfig(seq_pooling_type="MEAN")


def routed_experts(config):
    config.aux_output_config.enable_return_routed_experts = True


@pytest.mark.parametrize("adjust", [mean_pooling, routed_experts])
def test_an_engine_that_needs_more_than_kv_of_each_token_never_loads(start_engine, adjust):
    start_engine().reused(PROMPT)
    # vLLM's own store of routed experts needs real workers.
    store = "create_aux_output_scheduler_connector" if BY_MANAGER else "AuxOutputSchedulerConnector"
    with patch(f"vllm.v1.core.sched.scheduler.{store}", return_value=None):
        engine = start_engine(adjust=adjust)
    request = engine.add(PROMPT)
    assert engine.connector.get_num_new_matched_tokens(request, 0) == (0, False)
    engine.abort(request)


@pytest.mark.parametrize(
    "change", [lambda t: t.transpose(1, 2), lambda t: t.unflatten(-1, (2, -1)), lambda t: t[1:]]
)
def test_an_unknown_tensor_layout_is_refused(start_engine, monkeypatch, change):
    def allocate(*arguments):
        return {name: change(tensor) for name, tensor in allocate_kv_cache(*arguments).items()}

    monkeypatch.setattr("checking_worker.allocate_kv_cache", allocate)
    with pytest.raises(UnsupportedModelError, match="this KV layout"):
        start_engine()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adress": "x"}, "has 'adress', but kvstore knows only address"),
        ({"always_load": "no"}, "must be a bool"),
        ({"address": "no port"}, "no port"),
        ({"transport": "pigeon"}, "transport must be one of"),
    ],
)
def test_a_bad_setting_is_named(start_engine, settings, message):
    with pytest.raises(ValueError, match=message):
        start_engine(settings=settings)

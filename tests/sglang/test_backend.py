"""The backend as SGLang's loader makes it and its cache controller calls it, on real shards."""

import argparse
import json
import shutil
import signal
from pathlib import Path

import pytest
from sglang_rank import PAGE_TOKENS, prompt  # first: it makes the rest importable

# isort: split
import huggingface_hub.constants
import psutil
import torch
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.multimodal.cache.prefix_identity import MediaCacheSpan, MediaPrefixIdentity
from sglang.srt.runtime_context import get_context, reset_context
from sglang.srt.server_args import ServerArgs

import kvstore
import manual
from kvstore_sglang import identity, stored_pool
from kvstore_sglang.identity import process_started_ns
from support import KIB, MIB, freeze, status, troubles, wait_until

PROMPT = prompt(5)


def saved(rank, key=PROMPT):
    pages = rank.save(key)
    assert len(pages) == len(rank.hashes(key))
    return pages


@pytest.mark.parametrize(
    ("attention", "layout", "zero_copy", "transport"),
    [
        ("mha", "page_first", 1, "shm"),
        ("mha", "page_first", 1, "tcp"),
        ("mha", "page_first_direct", 1, "shm"),
        ("mha", "page_head", 1, "shm"),
        ("mha", "layer_first", 1, "tcp"),
        ("mha", "layer_first", 0, "shm"),
        ("mla", "page_first", 1, "shm"),
        ("mla", "page_first_direct", 1, "tcp"),
        ("mla", "layer_first", 1, "shm"),
        ("mla", "page_first", 0, "tcp"),
    ],
)
def test_another_replica_loads_the_same_bytes(start, attention, layout, zero_copy, transport):
    extra = {"interface_v1": zero_copy, "transport": transport}
    pages = saved(start(extra, attention=attention, hicache_mem_layout=layout), prompt(130))
    reader = start(extra, attention=attention, hicache_mem_layout=layout)
    assert reader.host.layout == layout
    assert reader.load(prompt(140)) == pages
    assert reader.load(prompt(3)) == pages[:3]
    assert reader.load(prompt(3, first_token=1)) == []


def test_a_batch_is_one_call_on_the_pools_memory_and_names_its_parent(start, monkeypatch):
    calls, put = [], kvstore.Client.put

    def recorded(client, keys, blocks, parent, model, checkpoint, required):
        calls.append((keys, blocks, parent))
        assert Path(model, "config.json").exists()  # the name that a purge goes by
        return put(client, keys, blocks, parent)

    monkeypatch.setattr(kvstore.Client, "put", recorded)
    rank = start()
    pages = saved(rank, prompt(2)) + rank.save(PROMPT, first_page=2)
    assert rank.load(PROMPT) == pages
    [(first_keys, _, no_parent), (_, blocks, parent)] = calls
    assert (no_parent, parent) == (None, first_keys[-1])
    rank.host.kv_buffer.view(torch.uint8).fill_(7)
    assert set(b"".join(blocks)) == {7}


def test_a_lookup_past_the_clients_limit_is_split(start, monkeypatch):
    rank = start()
    pages = saved(rank)
    monkeypatch.setattr(stored_pool, "MAX_KEYS_PER_CALL", 5)
    monkeypatch.setattr("kvstore.wire.packed.MAX_KEYS_PER_CALL", 5)
    for asked in (4, 5, 9):
        assert rank.backend.batch_exists(rank.hashes(prompt(asked))) == min(asked, len(pages))


def test_single_pages(start):
    rank = start({"interface_v1": 0})
    page = rank.host.get_dummy_flat_data_page().normal_()
    assert not rank.backend.exists("a")
    assert rank.backend.get("a", torch.empty_like(page)) is None
    assert rank.backend.set("a", page)
    assert rank.backend.exists("a")
    assert torch.equal(rank.backend.get("a", torch.empty_like(page)), page)


def test_replicas_that_differ_share_nothing(start, tmp_path):
    (tmp_path / "scales.json").write_text("{}")
    variants = [
        {},
        {"dtype": "float16"},
        {"kv_dtype": torch.float16},
        {"kv_dtype": torch.float8_e4m3fn},
        {"kv_dtype": torch.float8_e5m2},
        {"quantization_param_path": str(tmp_path / "scales.json")},
        {"quantization": "w8a8_int8"},
        {"json_model_override_args": '{"rope_theta": 500000}'},
        {"load_format": "dummy"},
        {"weight_version": "2"},
        {"page_size": 2 * PAGE_TOKENS},
        {"hicache_mem_layout": "page_head"},
        {"extra": {"interface_v1": 0}},
        {"tp_size": 2},
        {"tp_size": 2, "world_rank": 1},
        {"pp_size": 2},
        {"pp_size": 2, "world_rank": 1},
    ]
    for options in variants:
        rank = start(**options)
        # The same hashes for all, so that only the backend's own key tells them apart.
        rank.hashes = lambda key: ["one", "two"]
        assert rank.backend.batch_exists(["one"]) == 0, options
        saved(rank)
        assert rank.backend.batch_exists(["one"]) == 1, options


def test_another_release_misses(start, monkeypatch):
    saved(start())
    monkeypatch.setattr("sglang.version.__version__", "99")
    assert start().load(PROMPT) == []


def test_weights_count_by_content(start, model, tmp_path):
    pages = saved(start())
    copy = shutil.copytree(model, tmp_path / "copy")
    assert start(model_path=str(copy), served_model_name="other").load(PROMPT) == pages
    (model / "model.safetensors").write_bytes(b"other weights")
    assert start().load(PROMPT) == []


def test_a_repository_counts_by_commit(start, model, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--kvstore--test"
    (repository / "refs").mkdir(parents=True)

    def start_at(commit):
        shutil.copytree(model, repository / "snapshots" / commit, dirs_exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return start(model_path="kvstore/test")

    pages = saved(start_at("a" * 40))
    assert start_at("b" * 40).load(PROMPT) == []
    assert start_at("a" * 40).load(PROMPT) == pages


def test_mla_ranks_read_what_the_first_wrote(start):
    pages = saved(start(attention="mla", tp_size=2))
    assert start(attention="mla", tp_size=2, world_rank=1).load(PROMPT) == pages


def test_salt_and_media_keep_prompts_apart(start):
    def with_image(digest):
        span = MediaCacheSpan(2 * PAGE_TOKENS, 3 * PAGE_TOKENS, digest * 32)
        return prompt(5, media_identity=MediaPrefixIdentity.from_spans([span]))

    rank = start()
    pages = saved(rank, prompt(5, cache_salt="ours"))
    assert rank.load(prompt(5, cache_salt="ours")) == pages
    assert rank.load(prompt(5, cache_salt="theirs")) == rank.load(PROMPT) == []
    pages = saved(rank, with_image(b"a"))
    assert rank.load(with_image(b"a")) == pages
    assert rank.load(with_image(b"b")) == pages[:2]


@pytest.mark.parametrize("field", ["model_path", "weight_version"])
def test_a_weight_update_switches_the_backend_off(start, model, caplog, field):
    rank = start()
    saved(rank)
    found = rank.find(PROMPT)
    get_context().override("update", **{field: str(model)})
    assert rank.fetch(found) == rank.load(PROMPT) == rank.save(prompt(2, first_token=9)) == []
    assert caplog.text.count("the weights were updated") == 1


def test_files_newer_than_the_process_switch_the_backend_off(new_rank, monkeypatch, caplog):
    rank = new_rank()
    monkeypatch.setattr(identity, "process_started_ns", process_started_ns)
    assert rank.attach().save(PROMPT) == []
    assert "changed after the engine started" in caplog.text
    assert abs(process_started_ns() / 1e9 - psutil.Process().create_time()) < 2


def test_clear_says_that_it_keeps_the_pages(start, caplog):
    rank = start()
    pages = saved(rank)
    rank.controller.clear_storage_backend()
    assert "nothing was cleared" in caplog.text
    assert rank.load(PROMPT) == pages


def test_a_dead_shard_is_a_miss_and_a_late_one_hits(start, shard, start_shard):
    early = start()
    saved(early)
    found = early.find(PROMPT)
    shard.process.kill()
    shard.process.wait()
    assert early.fetch(found) == early.load(PROMPT) == early.save(PROMPT) == []
    late = start()
    assert late.load(PROMPT) == late.save(PROMPT) == []

    start_shard(MIB, "--listen", shard.address)
    pages = wait_until(lambda: late.save(PROMPT))
    assert wait_until(lambda: early.load(PROMPT)) == pages


def test_a_frozen_shard_is_a_miss(start, shard):
    rank = start()
    pages = saved(rank)
    found = rank.find(PROMPT)
    freeze(shard.process)
    try:
        assert rank.fetch(found) == rank.load(PROMPT) == rank.save(prompt(2, first_token=9)) == []
    finally:
        shard.process.send_signal(signal.SIGCONT)
    assert troubles(shard.address, "timeout")
    assert wait_until(lambda: rank.load(PROMPT)) == pages


def test_a_full_shard_keeps_whole_leading_pages(start, start_shard):
    small = start_shard(MIB)
    rank = start({"address": small.address}, page_size=1024)
    key = prompt(4 * 1024 // PAGE_TOKENS)
    assert rank.save(key) == []
    assert troubles(small.address, "full")
    # A page's K and its V take 192 KiB each, so the third page has only its K.
    assert status(small).pool.used_bytes == 5 * 192 * KIB
    assert len(rank.load(key)) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"extra": {"adress": "x"}}, "'adress'.*address, transport"),
        ({"extra": {"address": 7400}}, "address.*must be a str, not 7400"),
        ({"extra": {"transport": "pigeon"}}, "transport must be one of.*pigeon"),
        ({"attention": "narrow_v", "extra": {"interface_v1": 0}}, "different widths"),
    ],
)
def test_bad_settings_and_pools_are_refused(start, options, cause):
    with pytest.raises(ValueError, match=cause):
        start(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"speculative_algorithm": "EAGLE"}, "--speculative-algorithm EAGLE"),
        ({"load_format": "remote_instance"}, "--load-format remote_instance"),
        ({"weight_cache_mode": "client"}, "--weight-cache-mode client"),
        ({"model_path": "s3://bucket/model"}, "the model s3://bucket/model"),
    ],
)
def test_features_that_keys_cannot_cover_are_refused(new_rank, options, cause):
    rank = new_rank()
    # Set late, since SGLang itself would want a GPU or a network for them.
    get_context().override("test", **options)
    with pytest.raises(ValueError, match=cause):
        rank.attach()


def test_a_process_without_server_options_is_refused(start):
    rank = start()
    reset_context()
    with pytest.raises(ValueError, match="outside an SGLang server"):
        StorageBackendFactory.create_backend("dynamic", rank.controller.storage_config, rank.host)


def test_the_manuals_example_parses_and_connects(start, shard):
    [arguments] = manual.arguments_of("python -m sglang.launch_server")
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    extra = json.loads(parser.parse_args(arguments).hicache_storage_backend_extra_config)
    pages = saved(start(extra | {"address": shard.address}))
    assert start().load(PROMPT) == pages

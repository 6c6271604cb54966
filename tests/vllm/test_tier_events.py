"""What llm-d's router learns from vLLM's real scheduler and publisher, with `kvstore events`."""

import os
import signal
import time
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import model_families as families
import pytest
from engine import BLOCK, prompt, write_model
from event_site import Site
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

import kvstore
from kvstore.engine.cost_model import LoadCostModel
from support import freeze, status, wait_until

PAGE = 16
PROMPT = prompt(4 * BLOCK + 9)
PAGES = 4 * BLOCK // PAGE
OWN, IN_TIER = float(PAGES), round(0.8 * PAGES, 3)


@pytest.fixture
def site(shard, start_engine):
    with ExitStack() as stack:
        yield Site(stack, shard, start_engine)


def test_every_replica_that_could_load_a_prompt_is_credited_with_it(site, tmp_path):
    site.start_service()
    site.start_router()
    a = site.start_engine("a")
    b = site.start_engine("b", tp=2)
    site.start_engine("other", model=write_model(tmp_path / "other", weight=1.0))
    site.start_engine("saver", role="kv_producer")
    assert a.reused(PROMPT) == 0
    # B has never seen the prompt, and has not run a step since.
    site.sees(PROMPT, {"a": OWN, "b": IN_TIER})
    site.start_engine("late")
    site.sees(PROMPT, {"a": OWN, "b": IN_TIER, "late": IN_TIER})

    turn = PROMPT + prompt(BLOCK, seed=1)
    assert b.reused(turn) == 4 * BLOCK
    site.sees(turn, {"a": OWN + 6.4, "b": OWN + 8, "late": 32.0})
    site.purge("--all")
    site.sees(turn, {"a": OWN, "b": OWN + 8})


def test_salts_adapters_and_media_are_announced_as_vllm_itself_does(site, tmp_path):
    write_model(tmp_path / "adapter", weight=1.0)
    time.sleep(0.02)  # a file's clock ticks coarsely
    site.start_service()
    site.start_router()
    a, _ = site.start_engine("a"), site.start_engine("b")
    a.reused(PROMPT[: 2 * BLOCK + 1], cache_salt="s")
    site.sees(PROMPT, {"a": 16, "b": 12.8}, salt="s")
    a.reused(PROMPT, cache_salt="s")
    site.sees(PROMPT, {"a": OWN, "b": IN_TIER}, salt="s")
    site.sees(PROMPT, {})

    a.reused(PROMPT, lora_request=LoRARequest("tuned", 1, str(tmp_path / "adapter")))
    place = PlaceholderRange(offset=BLOCK + 5, length=40)
    image = MultiModalFeatureSpec(data=None, modality="image", identifier="cat", mm_position=place)
    with patch("vllm.v1.request.Request.has_encoder_inputs", False):
        a.reused(PROMPT, mm_features=[image])

    def pages(pod, medium):
        site.router.read()
        found = {}
        for topic, event in site.router.events:
            if (topic, event["medium"]) == (f"kv@{pod}@model", medium) and "token_ids" in event:
                hashes = [event["parent_block_hash"], *event["block_hashes"]]
                for n, page_hash in enumerate(hashes[1:]):
                    extra = event["extra_keys"][n] if event.get("extra_keys") else None
                    tokens = event["token_ids"][n * PAGE : (n + 1) * PAGE]
                    found[page_hash] = hashes[n], tokens, extra, event["lora_name"]
        return found

    wait_until(lambda: len(pages("b", "CPU")) == len(pages("a", "GPU")) == 3 * PAGES)
    assert pages("b", "CPU") == pages("a", "GPU")
    site.purge("--salt", "s")
    site.sees(PROMPT, {"a": OWN}, salt="s")


@pytest.mark.parametrize(
    ("family", "page_tokens"), [(families.small_window, 16), (families.small_recurrent, 128)]
)
def test_a_hybrid_model_is_credited_up_to_its_last_checkpoint(site, family, page_tokens):
    site.start_service()
    site.start_router(page_tokens)
    a, b = (site.start_engine(name, **family(2)) for name in "ab")
    a.reused(PROMPT)
    pages = 4 * BLOCK // page_tokens
    site.sees(PROMPT, {"a": pages, "b": round(0.8 * pages, 3)})
    assert b.reused([*PROMPT, 1]) == 4 * BLOCK


def test_an_evicted_block_is_announced_again_when_a_replica_gives_it_back(site, shard):
    site.start_service()
    site.start_router()
    a, _ = site.start_engine("a", pages=100), site.start_engine("b")
    a.reused(PROMPT)
    site.sees(PROMPT, {"a": OWN, "b": IN_TIER})
    with kvstore.connect(shard.address, timeout_s=20) as cache:
        for filler in (bytes(status(shard).pool.capacity_bytes), b"small"):
            wait_until(partial(cache.put, [os.urandom(16)], [filler]))
    site.sees(PROMPT, {"a": OWN})
    # Under load vLLM would stop waiting for the save, and overwrite the pages.
    with patch.object(LoadCostModel, "max_room_wait_s", return_value=60):
        for seed in range(1, 6):
            a.reused(prompt(600, seed))
    site.sees(PROMPT, {"a": IN_TIER, "b": IN_TIER})


def test_a_replica_shows_its_token_to_the_service(site, monkeypatch, caplog):
    monkeypatch.setenv("KVSTORE_TOKEN", "ours")
    site.start_service()
    site.start_router()
    a = site.start_engine("a")
    site.start_engine("b")
    monkeypatch.setenv("KVSTORE_TOKEN", "theirs")
    site.start_engine("stranger")
    a.reused(PROMPT)
    wait_until(lambda: "give the replica the service's KVSTORE_TOKEN" in caplog.text)
    site.sees(PROMPT, {"a": OWN, "b": IN_TIER})


def test_a_frozen_service_holds_up_no_request(site):
    site.start_service()
    site.start_router()
    a, b = site.start_engine("a"), site.start_engine("b")
    freeze(site.service)
    try:
        assert [engine.reused(PROMPT) for engine in (a, b)] == [0, 4 * BLOCK]
    finally:
        site.service.send_signal(signal.SIGCONT)
    other = prompt(4 * BLOCK + 9, seed=2)
    assert a.reused(other) == 0
    wait_until(lambda: a.reused(other) and site.router.scores(other).get("b") == IN_TIER)


def test_credit_follows_the_service_a_reset_and_the_tier(site, shard):
    site.start_service()
    site.start_router()
    a, b = site.start_engine("a"), site.start_engine("b")
    a.reused(PROMPT)
    site.sees(PROMPT, {"a": OWN, "b": IN_TIER})
    site.service.terminate()
    assert site.service.wait(20) == 0
    site.sees(PROMPT, {"a": OWN})
    assert b.reused(other := prompt(4 * BLOCK + 9, seed=2)) == 0
    assert a.reused(other) == 4 * BLOCK

    site.start_service("--repeat", "1")
    wait_until(lambda: a.reused(PROMPT) and "b" in site.router.scores(PROMPT))
    # This router has missed everything, and vLLM does not repeat its own events.
    site.start_router()
    site.sees(PROMPT, {"a": IN_TIER, "b": IN_TIER})

    # B's weights may be about to change, and it finds out only when it gets a request.
    assert b.scheduler.reset_prefix_cache()
    site.sees(PROMPT, {"a": IN_TIER})
    b.reused([1, 2, 3])
    site.sees(PROMPT, {"a": IN_TIER, "b": IN_TIER})
    shard.process.kill()
    shard.process.wait()
    site.sees(PROMPT, {})


@pytest.mark.parametrize(
    ("address", "cause"), [("127.0.0.1:1", "--kv-events-config"), ("nowhere", "is not HOST:PORT")]
)
def test_a_setting_that_cannot_work_stops_the_start(start_engine, address, cause):
    with pytest.raises(ValueError, match=cause):
        start_engine(settings={"events": address})

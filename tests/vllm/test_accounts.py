"""Each prompt token is counted under the cause that it really had."""

import signal

import model_families as families
import pytest
from engine import BLOCK, BLOCK_BYTES, prompt

from kvstore.client import Client
from support import held, stop, wait_until

PROMPT = prompt(5 * BLOCK + 37)


def account(engine, tokens=PROMPT, **more):
    engine.reused(tokens, **more)
    return engine.last_account


def test_the_engines_own_cache_comes_first_and_the_tier_after_it(start_engine):
    other, engine = start_engine(), start_engine(enable_prefix_caching=True)
    assert account(other) == {"new": len(PROMPT)}
    assert account(engine, PROMPT[:50]) == {"new": 50}
    assert account(engine) == {"engine": 48, "memory": 5 * BLOCK - 48, "new": 37}
    assert account(engine) == {"engine": 5 * BLOCK + 32, "new": 5}


def test_only_a_request_that_asks_gets_its_account(start_engine):
    engine = start_engine()
    engine.reused(PROMPT)
    engine.reused(PROMPT, kv_transfer_params={"kvstore_explain": True})
    assert engine.handed_on == {"1": {"kvstore_account": {"memory": 5 * BLOCK, "new": 37}}}


def test_blocks_evicted_before_the_lookup_or_after_it(start_engine, start_shard):
    shard = start_shard(6 * BLOCK_BYTES, "--policy", "lru")
    a, b = start_engine(shard.address), start_engine(shard.address)
    expected = {"memory": 2 * BLOCK, "evicted": 3 * BLOCK, "new": 37}
    a.reused(PROMPT), a.reused(prompt(4 * BLOCK, seed=1))
    assert account(a) == expected
    b.add(PROMPT)
    with held(Client, "get") as reached:
        b.run(until=reached)
        a.reused(prompt(4 * BLOCK, seed=2))
    b.run()
    assert b.account == expected


@pytest.mark.parametrize("family", [families.small_recurrent, families.small_window])
def test_a_prompt_that_leaves_a_stored_one_finds_no_checkpoint(start_engine, family):
    engine = start_engine(**family(1))
    block = engine.connector._groups.block_tokens
    engine.reused(first := prompt(6 * block + 5))
    branch = first[: 3 * block] + prompt(block + 5, seed=1)
    assert account(engine, branch) == {"no_checkpoint": 3 * block, "new": block + 5}


def test_a_hit_that_is_quicker_to_compute(start_engine, monkeypatch):
    start_engine().reused(PROMPT)
    engine = start_engine(settings={"always_load": False})
    monkeypatch.setattr(engine.connector._scheduler._costs, "worth_loading", lambda *_: False)
    monkeypatch.setattr("kvstore_vllm.loads._IDLE_LOOKUP_S", 60)
    assert account(engine) == {"cheaper": 5 * BLOCK, "new": 37}


def test_a_late_lookup_a_producer_and_a_dead_shard(start_engine, shard, monkeypatch):
    engine, producer = start_engine(), start_engine(role="kv_producer")
    engine.reused(PROMPT)
    assert account(producer) == {"unshared": 5 * BLOCK, "new": 37}
    with monkeypatch.context() as patched, held(Client, "explain"):
        patched.setattr("kvstore.engine.cost_model.UNWEIGHED_SLACK_S", 0.01)
        engine.run(until=engine.add(PROMPT).is_finished)
    engine.run()
    assert engine.account["late"] == 5 * BLOCK
    stop(shard, signal.SIGKILL)
    assert account(engine) == {"lost_shard": 5 * BLOCK, "new": 37}


def test_new_tokens_are_new_even_if_the_lookup_says_so_late(start_engine, monkeypatch):
    monkeypatch.setattr("kvstore.engine.cost_model.UNWEIGHED_SLACK_S", 0.01)
    engine = start_engine()
    with held(Client, "explain"):
        request = engine.add(PROMPT, max_tokens=5, kv_transfer_params={"max_offload_tokens": 0})
        engine.run(until=lambda: request.num_computed_tokens)
    wait_until(lambda: engine.found_for(request))
    engine.run()
    assert (engine.counts["fallbacks:lookup_late"], engine.account) == (1, {"new": len(PROMPT)})


def test_a_preempted_request_counts_once_and_one_that_never_ran_not_at_all(start_engine):
    engine = start_engine()
    engine.abort(engine.add(PROMPT))
    request = engine.add(PROMPT, max_tokens=200)
    engine.run(until=lambda: engine.counts["saved_tokens"] >= 5 * BLOCK)
    engine.scheduler.running.remove(request)
    engine.scheduler._preempt_request(request, 0.0)
    engine.run()
    assert engine.counts["hit_tokens"]
    assert engine.account == {"new": len(PROMPT)}

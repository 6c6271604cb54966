"""A tier in trouble, and requests that go away: every request ends right and nothing leaks."""

import random
import signal
from unittest.mock import patch

import numpy as np
import pytest
from engine import BLOCK, BLOCK_BYTES, prompt

from kvstore import TokenCause
from kvstore.client import Client
from kvstore.engine.loader import Loader
from kvstore.engine.paged import PagedKV
from kvstore_loadtest.slow_link import SlowLink
from support import MIB, freeze, held, status, wait_until

PROMPT = prompt(5 * BLOCK + 37)
HIT = 5 * BLOCK
WEIGHING = {"always_load": False}


def kill(shard):
    shard.process.kill()
    shard.process.wait()


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("arrived", [0, 2])
@pytest.mark.parametrize(
    "fault", [kill, lambda shard: freeze(shard.process)], ids=["dies", "freezes"]
)
def test_when_the_shard_fails_in_a_load_the_rest_is_computed(
    start_engine, shard, fault, arrived, tp, monkeypatch
):
    start_engine().reused(PROMPT)
    # Over a link that is not much faster than recompute, a load is made of several gets.
    monkeypatch.setattr(Loader, "_is_safely_fast", lambda *arguments: False)
    engine = start_engine(tp=tp, settings={"transport": "tcp"})
    request = engine.add(PROMPT, max_tokens=3)
    with held(Client, "get", after_calls=arrived * 2) as reached:
        engine.run(until=reached)
        if tp > 1:  # the other rank may be between two calls, or in one
            wait_until(lambda: status(shard).pool.leases == 0)
        fault(shard)
    engine.run()
    reused = engine.reused_by(request)
    assert reused == engine.counts["hit_tokens"]
    assert reused == arrived * BLOCK if tp == 1 else reused <= arrived * BLOCK
    assert engine.counts["fallbacks:unavailable"] + engine.counts["fallbacks:slow"] == 1
    shard.process.send_signal(signal.SIGCONT)


def test_blocks_evicted_between_lookup_and_load_are_computed_and_stored(start_engine, start_shard):
    shard = start_shard(6 * BLOCK_BYTES)
    a, b = start_engine(shard.address), start_engine(shard.address)
    a.reused(PROMPT)
    request = b.add(PROMPT)
    with held(Client, "get") as reached:
        b.run(until=reached)
        a.reused(prompt(4 * BLOCK, seed=1))
    b.run()
    assert (b.reused_by(request), b.counts["fallbacks:evicted"]) == (2 * BLOCK, 1)
    assert a.reused(PROMPT) == HIT


@pytest.mark.parametrize(
    ("kind", "method"), [(Client, "explain"), (Client, "get"), (PagedKV, "scatter_extents")]
)
def test_an_exception_in_a_load_is_a_miss(start_engine, kind, method):
    engine = start_engine()
    engine.reused(PROMPT)
    with patch.object(kind, method, side_effect=RuntimeError):
        assert engine.reused(PROMPT) == 0
    assert engine.reused(PROMPT) == HIT


@pytest.mark.parametrize(("kind", "method"), [(Client, "put"), (PagedKV, "gather")])
def test_an_exception_in_a_save_drops_it(start_engine, kind, method):
    engine = start_engine()
    with patch.object(kind, method, side_effect=RuntimeError):
        engine.reused(PROMPT)
    assert engine.counts["dropped_saves:error"] == 1
    assert [engine.reused(PROMPT) for _ in "ab"] == [0, HIT]


def test_an_engine_starts_without_its_shard_and_hits_once_that_is_up(
    start_engine, start_shard, shard
):
    kill(shard)
    engine = start_engine()
    assert engine.reused(PROMPT) == 0
    assert engine.counts == {"fallbacks:unavailable": 1, "dropped_saves:unavailable": 1}
    start_shard(64 * MIB, "--listen", shard.address)
    wait_until(lambda: engine.reused(PROMPT) == HIT)


def test_a_lookup_that_finds_the_shard_gone_counts_as_a_fallback(start_engine, monkeypatch):
    """The engine saw a shard when it began to wait for this lookup."""
    engine = start_engine()
    seen = iter(["shm"])
    monkeypatch.setattr(Client, "transport", property(lambda _: next(seen, None)))
    monkeypatch.setattr(Client, "explain", lambda _, keys: np.full(len(keys), TokenCause.NEW))
    monkeypatch.setattr("kvstore_vllm.loads._IDLE_LOOKUP_S", 60)
    assert engine.reused(PROMPT) == 0
    assert engine.counts["fallbacks:unavailable"] == 1


def test_a_full_tier_keeps_the_head_of_the_prompt(start_engine, start_shard):
    engine = start_engine(start_shard(2 * BLOCK_BYTES).address, max_num_batched_tokens=BLOCK)
    assert [engine.reused(PROMPT, max_tokens=3) for _ in "abc"] == [0, 2 * BLOCK, 2 * BLOCK]
    assert engine.counts["dropped_saves:full"]


def test_with_staging_full_a_save_is_dropped_and_its_pages_return(start_engine, monkeypatch):
    monkeypatch.setattr("kvstore.engine.copy_stream._BUFFER_BYTES", {"cpu": BLOCK_BYTES})
    monkeypatch.setattr("kvstore.engine.saver.STAGING_BYTES", 2 * BLOCK_BYTES)
    monkeypatch.setattr("kvstore_vllm.worker.HOLD_PAGES_S", 0)
    engine = start_engine()
    pool = engine.scheduler.kv_cache_manager.block_pool
    request = engine.add(PROMPT)
    with held(Client, "put"):
        engine.run(until=lambda: request.is_finished() and pool.get_usage() == 0)
    engine.run()
    assert engine.counts["dropped_saves:staging_full"] == 1
    assert engine.reused(PROMPT) == 2 * BLOCK


def test_a_save_that_ended_short_is_made_good_when_the_request_ends(start_engine):
    engine = start_engine()
    request = engine.add(PROMPT, max_tokens=3000)
    with patch.object(Client, "put", return_value=0):
        engine.run(until=lambda: engine.counts["dropped_saves:full"])
    engine.abort(request)
    engine.run()
    assert engine.reused(PROMPT) == HIT


@pytest.mark.parametrize("end", ["finishes", "is aborted", "is preempted"])
def test_a_page_is_not_reused_while_it_is_being_saved(start_engine, end):
    engine = start_engine(pages=60)
    request = engine.add(PROMPT, max_tokens=1 if end == "finishes" else 200)
    with held(PagedKV, "gather") as reached:
        engine.run(until=lambda: reached() and request.num_output_tokens)
        if end == "is preempted":
            engine.scheduler.running.remove(request)
            engine.scheduler._preempt_request(request, 0.0)
        engine.abort(request)
        other = engine.add(prompt(len(PROMPT), seed=1))
        for _ in range(50):
            engine.step()
        assert not other.is_finished()
    engine.run()
    assert (engine.reused_by(other), engine.reused(PROMPT)) == (0, HIT)


def test_pages_are_not_reused_or_saved_while_an_aborted_load_may_write_them(start_engine, shard):
    engine = start_engine(pages=60)
    engine.reused(PROMPT)
    request = engine.add(PROMPT)
    with held(PagedKV, "scatter_extents") as reached:
        engine.run(until=reached)
        engine.abort(request)
        other = engine.add(prompt(len(PROMPT), seed=1), max_tokens=20)
        for _ in range(50):
            engine.step()
        assert not other.num_output_tokens
    engine.run()
    assert engine.reused_by(other) == 0
    assert status(shard).pool.written_bytes == 10 * BLOCK_BYTES


def test_pages_shared_with_a_request_of_the_same_step_are_saved_only_after_it(start_engine):
    engine = start_engine(enable_prefix_caching=True)
    requests = [engine.add(PROMPT), engine.add(PROMPT)]
    wait_until(lambda: all(map(engine.found_for, requests)))
    engine.abort(engine.add(PROMPT))
    with patch.object(
        engine.workers[0].hooks, "pre_forward", wraps=engine.workers[0].hooks.pre_forward
    ) as begin:
        engine.step()
    [step] = begin.call_args.args
    assert (len(step.num_scheduled_tokens), step.kv_connector_metadata.saves) == (2, [])
    engine.run()
    assert start_engine().reused(PROMPT) == HIT


def test_a_preempted_request_reloads_what_it_had(start_engine):
    engine = start_engine()
    request = engine.add(PROMPT, max_tokens=1000)
    engine.run(until=lambda: engine.counts["saved_tokens"] >= 6 * BLOCK)
    engine.scheduler.running.remove(request)
    engine.scheduler._preempt_request(request, 0.0)
    engine.run(until=lambda: engine.counts["hit_tokens"])
    assert engine.counts["hit_tokens"] >= 6 * BLOCK
    engine.step()
    engine.abort(request)


def test_a_slow_lookup_holds_up_no_step_and_its_own_request_only_briefly(start_engine, monkeypatch):
    monkeypatch.setattr("kvstore.engine.cost_model.UNWEIGHED_SLACK_S", 3600)
    monkeypatch.setattr("kvstore_vllm.loads._IDLE_LOOKUP_S", 3600)
    engine = start_engine()
    running = engine.add(prompt(5), max_tokens=30)
    with held(Client, "explain") as reached:
        request = engine.add(PROMPT)
        wait_until(reached)
        engine.run(until=running.is_finished)
        assert not request.num_computed_tokens
        monkeypatch.setattr("kvstore.engine.cost_model.UNWEIGHED_SLACK_S", 0.01)
        monkeypatch.setattr("kvstore_vllm.loads._IDLE_LOOKUP_S", 0.01)
        engine.run(until=request.is_finished)
    engine.run()
    assert (engine.reused_by(request), engine.counts["fallbacks:lookup_late"]) == (0, 1)


def test_an_idle_engine_spends_no_step_on_a_lookup(start_engine, monkeypatch):
    monkeypatch.setattr("kvstore_vllm.loads._IDLE_LOOKUP_S", 60)
    engine = start_engine()
    request = engine.add(PROMPT)
    engine.step()
    assert request.is_finished()


def test_a_link_slower_than_prefill_is_tried_once_and_then_left_alone(start_engine, shard):
    start_engine().reused(PROMPT)
    with SlowLink(shard.address) as link:
        engine = start_engine(link.address, settings=WEIGHING | {"transport": "tcp"})
        costs = engine.connector._scheduler._costs
        for _ in range(9):
            costs.note_prefill(1000, 0.5)
        link.bytes_per_s = 100_000  # 5 ms a token
        for _ in range(3):
            wait_until(lambda: engine.connector._scheduler._client.transport)
            assert engine.reused(PROMPT) == 0
        assert engine.counts["fallbacks:slow"] == 1
        assert engine.counts["fallbacks:recompute_faster"] == 2

        link.bytes_per_s = 1e9
        costs.note_prefill(100_000, 50)
        assert wait_until(lambda: engine.reused(PROMPT)) > 0
        assert engine.counts["time_saved_seconds"] > 0


@pytest.mark.parametrize("run_ahead", [False, True])
def test_prefill_speed_is_that_of_the_steps_that_prefill(start_engine, monkeypatch, run_ahead):
    engine, now_s = start_engine(settings=WEIGHING, role="kv_producer", run_ahead=run_ahead), [0.0]
    update = engine.scheduler.update_from_output

    def take_a_millisecond_a_token(step, output):
        now_s[0] += step.total_num_scheduled_tokens / 1000
        return update(step, output)

    monkeypatch.setattr(engine.scheduler, "update_from_output", take_a_millisecond_a_token)
    with patch("kvstore_vllm.scheduler.time", monotonic=lambda: now_s[0]):
        engine.reused(PROMPT, max_tokens=20)
    assert engine.connector._scheduler._costs.allowance_s(1000) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(4))
def test_seeded_traffic_with_too_little_room_everywhere(start_engine, start_shard, seed):
    chance, shard = random.Random(seed), start_shard(12 * BLOCK_BYTES)
    shape = {"pages": 90, "max_num_batched_tokens": 300, "run_ahead": seed % 2 == 1}
    engines = [
        start_engine(shard.address, tp=tp, enable_prefix_caching=seed >= 2, **shape)
        for tp in (1, 2)
    ]
    requests, aborted = [], set()
    for _ in range(500):
        engine = chance.choice(engines)
        if len(engine.scheduler.requests) < 5:
            tokens = prompt(chance.randrange(1, 5 * BLOCK), seed=chance.randrange(4))
            requests.append((engine, engine.add(tokens, max_tokens=chance.randrange(1, 150))))
        if chance.random() < 0.1:
            owner, request = chance.choice(requests[-6:])
            aborted.add(request)
            owner.abort(request)
        engine.step()
    for engine in engines:
        engine.run()
        assert engine.counts["hit_tokens"]
    for engine, request in requests:
        if request not in aborted:
            engine.reused_by(request)
    assert status(shard).pool.evicted_blocks

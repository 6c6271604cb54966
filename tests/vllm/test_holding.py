"""Engines with a prefix cache of their own: what they report, and what they give back."""

import random
import signal
from unittest.mock import patch

import pytest
from engine import BLOCK, BLOCK_BYTES, prompt

import kvstore
from kvstore.engine.paged import PagedKV
from kvstore_vllm.lookups import Lookups
from support import freeze, held, status, wait_until

PAGES_PER_BLOCK = BLOCK // 16


@pytest.fixture
def start_caching(start_engine):
    def start(shard, name="a", blocks=24, **more):
        pages = blocks * PAGES_PER_BLOCK + 1
        more = {"max_num_batched_tokens": 256} | more
        return start_engine(
            shard.address, enable_prefix_caching=True, pages=pages, settings={"name": name}, **more
        )

    return start


def tokens_of(shard, tokens, name="a"):
    with kvstore.connect(shard.address) as cache:
        [score] = cache.score(tokens, [name])
    return score.local_tokens, score.tier_tokens


def empty(shard, tokens):
    """Pushes a prompt out of the tier with other blocks, as a busy fleet would."""
    with kvstore.connect(shard.address) as cache:
        size = status(shard).pool.capacity_bytes
        assert cache.put([bytes(16)], [bytes(size)]) == 1
        assert cache.put([bytes(15) + b"\1"], [b"small"]) == 1
        assert not any(each.tier_tokens for each in cache.score(tokens))


@pytest.mark.parametrize("tp", [1, 2])
def test_a_score_follows_a_prompt_from_the_engine_to_the_tier(start_caching, shard, tp):
    engine, first = start_caching(shard, tp=tp), prompt(4 * BLOCK + 5)
    request = engine.add(first, max_tokens=BLOCK)
    engine.run()
    answered = list(request.all_token_ids)
    wait_until(lambda: tokens_of(shard, answered) == (5 * BLOCK, 0))
    assert tokens_of(shard, first, "another") == (0, 0)
    for seed in range(1, 8):
        engine.reused(prompt(4 * BLOCK + 5, seed))
    wait_until(lambda: tokens_of(shard, answered) == (0, 5 * BLOCK))
    with kvstore.connect(shard.address) as cache:
        [profile] = wait_until(lambda: [p for p in cache.replicas() if p.prefill_s_per_token])
    assert profile.name == "a"


@pytest.mark.parametrize(("step_tokens", "run_ahead"), [(256, False), (256, True), (4096, False)])
def test_a_block_goes_back_to_the_tier_before_it_is_overwritten(
    start_caching, start_engine, start_shard, step_tokens, run_ahead
):
    shard, first = start_shard(64 * BLOCK_BYTES), prompt(6 * BLOCK + 5)
    engine = start_caching(shard, max_num_batched_tokens=step_tokens, run_ahead=run_ahead)
    engine.reused(first)
    empty(shard, first)
    assert engine.reused(first) == 6 * BLOCK
    empty(shard, first)
    for seed in range(1, 4):
        engine.reused(prompt(10 * BLOCK + 5, seed))
    assert engine.counts["returned_tokens"] >= 6 * BLOCK
    assert not engine.counts["overwritten_tokens"]
    assert status(shard).pool.recalled_blocks
    assert start_engine(shard.address).reused(first) == 6 * BLOCK


def test_a_load_continues_a_head_that_only_the_engine_has(start_caching, start_shard):
    shard, first = start_shard(64 * BLOCK_BYTES), prompt(16 * BLOCK + 5)
    engine = start_caching(shard, max_num_batched_tokens=4096)
    engine.reused(first)
    empty(shard, first)
    engine.reused(prompt(9 * BLOCK + 5, seed=1))
    local, tier = wait_until(lambda: (both := tokens_of(shard, first))[1] and both)
    assert 0 < local < local + tier == 16 * BLOCK
    assert engine.reused(first) == 16 * BLOCK
    assert engine.counts["hit_tokens"]


def test_a_load_continues_a_head_that_is_on_its_way_back(start_caching, start_shard):
    """Neither the tracker nor the tier has that head when the lookup runs, but vLLM does."""
    shard, first = start_shard(64 * BLOCK_BYTES), prompt(16 * BLOCK + 5)
    engine = start_caching(shard, max_num_batched_tokens=4096, outruns_tier=True)
    engine.reused(first)
    empty(shard, first)
    engine.reused(prompt(9 * BLOCK + 5, seed=1))
    with held(PagedKV, "gather") as is_copying:
        with held(Lookups, "_find"):
            request = engine.add(first)
            engine.run(until=is_copying)
        engine.run(until=request.is_finished)
    assert engine.reused_by(request) == 16 * BLOCK


def test_pages_on_their_way_back_are_not_reused(start_caching, start_engine, start_shard):
    shard, first = start_shard(64 * BLOCK_BYTES), prompt(6 * BLOCK + 5)
    engine = start_caching(shard, max_num_batched_tokens=4096, outruns_tier=True)
    engine.reused(first)
    empty(shard, first)
    with held(PagedKV, "gather"), patch("kvstore.engine.cost_model.UNWEIGHED_SLACK_S", 0.2):
        other = engine.add(prompt(17 * BLOCK + 5, seed=1))
        engine.run(until=other.is_finished)
    engine.run()
    assert engine.counts["returned_tokens"] == 6 * BLOCK
    assert start_engine(shard.address).reused(first) == 6 * BLOCK


def test_a_frozen_tier_holds_no_page_and_hears_all_again_when_it_wakes(start_caching, start_shard):
    shard = start_shard(64 * BLOCK_BYTES)
    engine, last = start_caching(shard, outruns_tier=True), prompt(6 * BLOCK + 5, seed=5)
    engine.reused(prompt(6 * BLOCK + 5))
    freeze(shard.process)
    with patch("kvstore.engine.cost_model.UNWEIGHED_SLACK_S", 0.05):
        for seed in range(1, 6):
            assert engine.reused(prompt(6 * BLOCK + 5, seed)) == 0
    shard.process.send_signal(signal.SIGCONT)
    wait_until(lambda: tokens_of(shard, last)[0] == 6 * BLOCK)
    assert tokens_of(shard, prompt(6 * BLOCK + 5))[0] == 0


def test_what_an_aborted_request_never_computed_is_not_held(start_caching, shard):
    engine, tokens = start_caching(shard), prompt(10 * BLOCK)
    request = engine.add(tokens)
    engine.run(until=lambda: request.num_computed_tokens >= 4 * BLOCK)
    engine.abort(request)
    engine.run()
    engine.connector._scheduler._planners.replica.flush()
    assert tokens_of(shard, tokens)[0] == 4 * BLOCK


def test_a_consumer_reports_nothing_as_held_and_a_reset_takes_a_replica_back(start_caching, shard):
    consumer, both = start_caching(shard, "c", role="kv_consumer"), start_caching(shard)
    for engine in (consumer, both):
        engine.reused(prompt(2 * BLOCK + 5))
        engine.connector._scheduler._planners.replica.flush()
    assert [tokens_of(shard, prompt(2 * BLOCK + 5), name)[0] for name in "ca"] == [0, 2 * BLOCK]
    both.connector.reset_cache()
    wait_until(lambda: status(shard).pool.replicas == 1)
    assert status(shard).pool.held_blocks == 0


@pytest.mark.parametrize("seed", range(2))
def test_the_books_match_vllms_cache_after_seeded_traffic(start_caching, start_shard, seed):
    chance, shard = random.Random(seed), start_shard(10 * BLOCK_BYTES)
    engine = start_caching(shard, blocks=12, run_ahead=bool(seed), outruns_tier=True)
    requests = []
    for _ in range(600):
        if len(engine.scheduler.requests) < 4:
            tokens = prompt(chance.randrange(1, 5 * BLOCK), seed=chance.randrange(12))
            requests.append(engine.add(tokens, max_tokens=chance.randrange(1, 40)))
        if chance.random() < 0.05:
            engine.abort(chance.choice(requests[-4:]))
        engine.step()
    engine.run()
    side = engine.connector._scheduler
    side._planners.replica.flush()
    books = side._planners.saves.tracker._by_key
    assert engine.counts["returned_tokens"]
    assert side._planners.replica._held <= books.keys()
    assert status(shard).pool.held_blocks == len(side._planners.replica._held) * len(
        side._planners.space.parts(side._groups.chained)
    )

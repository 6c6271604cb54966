"""What one engine computed, another loads: whatever its layout, parallelism or kind of cache."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
from engine import BLOCK, BLOCK_BYTES, full, mla, prompt
from releases import BY_MANAGER
from vllm.v1.kv_cache_interface import KVQuantMode

from kvstore.client import Client
from kvstore_vllm.lookups import Lookups
from support import held, status, wait_until

PROMPT = prompt(5 * BLOCK + 37)
fp8 = partial(full, dtype=torch.uint8, kv_quant_mode=KVQuantMode.FP8_PER_TENSOR)
AS_FP8 = {"settings": {"fp8": True}}


def with_indexer(page_tokens, tp, layer):
    return mla(page_tokens, tp, layer, *((13, torch.uint8) if layer % 2 else ()))


def half_sliding(page_tokens, tp, layer):
    return full(page_tokens, tp, layer, window=None if layer % 2 else 64)


def both(**arguments):
    return arguments, arguments


PAIRS = {
    "plain": both(),
    "tcp": both(settings={"transport": "tcp"}),
    "running ahead": both(run_ahead=True),
    "large pages": both(page_tokens=128),
    "pages cut for the kernel": both(page_tokens=64, kernel_page_tokens=16),
    "token-major to head-major": ({"layout": "LBNHC"}, {}),
    "layer-major to page-major": ({}, {"layout": "BLNHC"}),
    "heads outermost": ({"layout": "LHBNC"}, {"layout": "BHLNC"}),
    "tp 2 to 1": ({"tp": 2}, {}),
    "tp 1 to 4": ({}, {"tp": 4, "layout": "LBNHC"}),
    "more ranks than heads": both(tp=8),
    "pp 2, tp 2 to 1": ({"pp": 2, "tp": 2}, {"pp": 2}),
    "fp8, tp 2 to 1": ({"spec": fp8, "tp": 2}, {"spec": fp8}),
    "stored as fp8, tp 2 to 1": ({"tp": 2} | AS_FP8, AS_FP8),
    "mla, tp 2 to 1": ({"spec": mla, "tp": 2}, {"spec": mla}),
    "mla, tp 1 to 4": ({"spec": mla}, {"spec": mla, "tp": 4}),
    "mla with an indexer": both(spec=with_indexer, layout="BLHNC"),
    "windows kept as full layers": both(spec=half_sliding, disable_hybrid_kv_cache_manager=True),
    "an unknown backend": both(backend="NewBackend", tp=2),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_b_reuses_what_a_computed(start_engine, shard, pair):
    a, b = (start_engine(**arguments) for arguments in PAIRS[pair])
    assert a.reused(PROMPT) == 0
    assert b.reused(PROMPT, max_tokens=3) == b.counts["hit_tokens"] == 5 * BLOCK
    assert b.reused(PROMPT[: 3 * BLOCK - 1] + prompt(200, seed=1)) == 2 * BLOCK
    pool = status(shard).pool
    assert a.counts["saved_bytes"] + b.counts["saved_bytes"] == pool.written_bytes
    assert pool.duplicate_blocks == 0


@pytest.mark.parametrize(
    "pair",
    [
        ({}, {"backend": "TritonAttentionBackend"}),
        ({}, {"page_tokens": 32}),
        ({"backend": "NewBackend"}, {"backend": "NewBackend", "tp": 2}),
        ({"backend": "NewBackend"}, {"backend": "NewBackend", "layout": "LBNHC"}),
        ({}, {"pp": 2}),
    ],
    ids=str,
)
def test_pages_whose_bytes_may_mean_something_else_miss(start_engine, pair):
    assert [start_engine(**arguments).reused(PROMPT) for arguments in pair] == [0, 0]


def test_when_the_whole_prompt_is_a_hit_its_last_token_is_computed(start_engine):
    engine, whole = start_engine(), PROMPT[: 4 * BLOCK]
    assert [engine.reused(whole, max_tokens=4) for _ in "ab"] == [0, 4 * BLOCK - 1]


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_prompt_in_chunks_and_its_answer_are_stored_without_holes(start_engine, shard, run_ahead):
    engine = start_engine(max_num_batched_tokens=100, run_ahead=run_ahead)
    turn = engine.add(PROMPT, max_tokens=2 * BLOCK)
    engine.run()
    assert status(shard).pool.written_bytes == engine.counts["saved_bytes"] == 7 * BLOCK_BYTES
    assert start_engine().reused([*turn.all_token_ids, 1, 2, 3]) == 7 * BLOCK


def test_the_last_sampled_token_has_no_kv_to_store(start_engine):
    engine = start_engine()
    turn = engine.add(PROMPT[: 2 * BLOCK - 5], max_tokens=5)
    engine.run()
    assert engine.reused([*turn.all_token_ids, 1]) == BLOCK


def test_a_load_continues_the_engines_own_prefix_cache_and_leaves_its_pages(start_engine):
    a, b = start_engine(), start_engine(enable_prefix_caching=True)
    own = b.add(PROMPT[: BLOCK + 48], max_tokens=40)
    b.run(until=lambda: own.num_output_tokens)
    a.reused(PROMPT)
    [worker], [pages] = b.workers, b.scheduler.kv_cache_manager.get_block_ids(own.request_id)
    shared = next(iter(worker.tensors.values()))[pages[10]]
    right = shared.clone()
    shared.fill_(7)

    request = b.add(PROMPT)
    b.abort(own)
    b.run(until=lambda: b.counts["hit_tokens"])
    assert (shared == 7).all()
    shared.copy_(right)
    b.run()
    assert (b.reused_by(request), b.counts["hit_tokens"]) == (5 * BLOCK, 4 * BLOCK - 48)


def test_a_request_looks_again_while_it_is_queued(start_engine, monkeypatch):
    monkeypatch.setattr("kvstore_vllm.scheduler._REFRESH_S", 0)
    engine = start_engine(max_num_seqs=1)
    ahead, request = engine.add(prompt(5, seed=1), max_tokens=3000), engine.add(PROMPT)
    engine.run(until=lambda: engine.found_for(request))
    start_engine().reused(PROMPT)
    engine.run(until=lambda: engine.found_for(request).blocks)
    engine.abort(ahead)
    engine.run()
    assert engine.reused_by(request) == 5 * BLOCK


def test_a_load_that_ends_during_a_step_is_reported_with_that_step(start_engine):
    engine = start_engine()
    engine.reused(PROMPT)
    request, [worker] = engine.add(PROMPT), engine.workers
    post_forward, side = worker.hooks.post_forward, worker.connector._worker

    def then_wait_for_the_gpu(*arguments):
        output = post_forward(*arguments)
        hold.close()
        wait_until(lambda: all(future.done() for _, future in side._loads))
        if BY_MANAGER:  # This is what vLLM calls meanwhile.
            assert worker.hooks.next_poll_time() is not None
            worker.hooks.poll()
            assert not side._loads
        return output

    with ExitStack() as hold:
        engine.run(until=hold.enter_context(held(Client, "get")))
        with patch.object(worker.hooks, "post_forward", then_wait_for_the_gpu):
            engine.step()
    engine.run()
    assert engine.reused_by(request) == engine.counts["hit_tokens"] == 5 * BLOCK


def test_a_request_for_prompt_logprobs_computes_them_all(start_engine):
    engine = start_engine()
    assert [engine.reused(PROMPT, sampling={"prompt_logprobs": 1}) for _ in "ab"] == [0, 0]
    assert engine.reused(PROMPT) == 5 * BLOCK


def test_a_producer_only_saves_and_a_consumer_only_loads(start_engine):
    producer, consumer = start_engine(role="kv_producer"), start_engine(role="kv_consumer")
    turns = (consumer, producer, producer, consumer)
    assert [engine.reused(PROMPT) for engine in turns] == [0, 0, 0, 5 * BLOCK]


@pytest.mark.parametrize("own_cache", [False, True])
def test_a_request_that_ends_before_its_lookup_begins_is_saved(start_engine, own_cache):
    producer = start_engine(role="kv_producer", enable_prefix_caching=own_cache)
    with held(Lookups, "_look_up"):
        assert producer.reused(PROMPT) == 0
        # No key can be derived from half a surrogate.
        assert producer.reused(PROMPT, cache_salt="\ud800") == 0
    assert start_engine().reused(PROMPT) == 5 * BLOCK


def test_kv_stored_as_fp8_is_half_the_size_and_kept_apart(start_engine):
    exact, lossy = start_engine(), start_engine(**AS_FP8)
    assert lossy.reused(PROMPT) == exact.reused(PROMPT) == 0
    assert exact.reused(other := prompt(3 * BLOCK, seed=1)) == lossy.reused(other) == 0
    assert lossy.counts["saved_bytes"] * 128 == exact.counts["saved_bytes"] * 65
    with pytest.raises(ValueError, match="fp8 stores 16-bit KV"):
        start_engine(spec=fp8, **AS_FP8)

"""Resets, sleep and new weights. The checking model's KV depends on its weight."""

import pytest
import torch
from engine import BLOCK, prompt, write_model

from support import status

PROMPT = prompt(3 * BLOCK + 9)
HIT = 3 * BLOCK
CACHING = {"enable_prefix_caching": True}


def reset(engine, connector_too=True):
    """Sleep and pause do the same."""
    assert engine.scheduler.reset_prefix_cache(True, reset_connector=connector_too)


def push(engine, weight):
    for worker in engine.workers:
        worker.reload_weights([("weight", torch.tensor([weight]))])


def write_unseen(engine, weight):
    """As a trainer does that shares the engine's memory."""
    for worker in engine.workers:
        worker.model.weight.fill_(weight)


def update(engine, weight):
    for worker in engine.workers:
        worker.update_weights(weight)


@pytest.mark.parametrize("connector_too", [False, True])
def test_sharing_goes_on_after_a_reset(start_engine, connector_too):
    a, b = start_engine(tp=2, **CACHING), start_engine()
    a.reused(PROMPT)
    reset(a, connector_too)
    assert (a.reused(PROMPT), a.counts["hit_tokens"]) == (HIT, HIT)
    a.reused(other := prompt(HIT + 1, seed=1))
    assert b.reused(other) == HIT


@pytest.mark.parametrize("replace", [push, update, write_unseen])
def test_new_weights_are_shared_only_with_the_same_new_weights(start_engine, replace):
    old, a, b, other = (start_engine(**CACHING) for _ in range(4))
    old.reused(PROMPT)
    for engine, weight in ((a, 1.0), (b, 1.0), (other, 2.0)):
        replace(engine, weight)
        reset(engine)
    assert [engine.reused(PROMPT) for engine in (a, other, b)] == [0, 0, HIT]
    a.reused(newer := prompt(HIT + 1, seed=1))
    assert old.reused(newer) == 0


def test_weights_reloaded_from_a_folder_share_with_an_engine_started_from_it(
    start_engine, tmp_path
):
    tuned = write_model(tmp_path, weight=1.0)
    start_engine().reused(PROMPT)
    start_engine(model=tuned).reused(PROMPT)
    engine = start_engine()
    engine.workers[0].reload_weights(weights_path=str(tuned))
    reset(engine)
    assert engine.reused(PROMPT) == HIT


def test_the_same_weights_pushed_again_keep_their_hits(start_engine):
    engine = start_engine()
    engine.reused(PROMPT)
    push(engine, 0.0)
    reset(engine)
    assert engine.reused(PROMPT) == HIT


def test_new_weights_without_a_reset_share_nothing_until_one(start_engine, shard):
    start_engine().reused(PROMPT)
    engine = start_engine(**CACHING)
    engine.reused(prompt(BLOCK + 1, seed=1))
    blocks = status(shard).pool.blocks
    push(engine, 1.0)
    assert [engine.reused(PROMPT), engine.reused(prompt(HIT, seed=2))] == [0, 0]
    assert status(shard).pool.blocks == blocks
    reset(engine)
    engine.reused(PROMPT)
    assert status(shard).pool.blocks > blocks

"""A load waits for the engine's queued work exactly when that work may touch its pages."""

import random
from collections import deque
from types import SimpleNamespace

import model_families as families
import pytest
from engine import BLOCK, prompt

from kvstore_vllm.messages import Load, Span
from kvstore_vllm.queued_writes import QueuedWrites


@pytest.mark.parametrize("family", [lambda tp: {}, families.small_recurrent, families.small_window])
def test_a_load_that_does_not_wait_has_no_page_of_a_step_in_flight(start_engine, family):
    settings, chance = family(1), random.Random(0)
    prompts = [prompt(3 * BLOCK + 9, seed) for seed in range(6)]
    first = start_engine(**settings)
    for each in prompts:
        first.reused(each)
    engine = start_engine(**settings | {"run_ahead": True, "pages": 120, "max_model_len": 512})
    scheduler, schedule = engine.scheduler, engine.scheduler.schedule
    pages_in_flight, unordered = deque(), []

    def checked_schedule(*arguments):
        while len(pages_in_flight) > len(engine._in_flight):
            pages_in_flight.popleft()
        step = schedule(*arguments)
        tables = map(scheduler.kv_cache_manager.get_block_ids, step.num_scheduled_tokens)
        pages_in_flight.append({page for table in tables for group in table for page in group})
        pages_in_flight[-1].update(step.new_block_ids_to_zero or ())
        for load in step.kv_connector_metadata.loads:
            if not load.after_engine:
                unordered.append(load)
                written = {page for span in load.spans for page in span.pages[span.skipped_pages :]}
                assert written.isdisjoint(set().union(*pages_in_flight))
        return step

    scheduler.schedule, requests = checked_schedule, []
    for _ in range(40):
        requests.append(engine.add(chance.choice(prompts), max_tokens=chance.randint(1, 30)))
        for _ in range(chance.randint(1, 8)):
            engine.step()
        if chance.random() < 0.4:
            engine.abort(chance.choice(requests[-3:]))
    engine.run()
    assert unordered


def step(tokens=1, zeroed=None, copied=()):
    copies = [SimpleNamespace(src_block_id=one, dst_block_id=other) for one, other in copied]
    return SimpleNamespace(
        total_num_scheduled_tokens=tokens,
        new_block_ids_to_zero=zeroed,
        kv_cache_block_copies=copies,
    )


@pytest.mark.parametrize(
    ("steps", "draft", "is_kv_consumer", "waits"),
    [
        ([step(zeroed=[1, 9])], None, True, False),
        ([step(zeroed=[3]), step(), step()], None, True, True),
        ([step(zeroed=[3]), step(), step(), step()], None, True, False),
        ([step(zeroed=[3]), *[step(tokens=0)] * 9], None, True, True),
        ([step(copied=[(2, 9)])], None, True, True),
        ([step()], "eagle", True, True),
        ([step()], None, False, True),
    ],
)
def test_when_a_load_waits(steps, draft, is_kv_consumer, waits):
    config = SimpleNamespace(speculative_config=draft, max_concurrent_batches=2)
    writes = QueuedWrites(config, is_kv_consumer)
    for each in steps:
        writes.note_step(each)
    load = Load(0, "request", [Span(0, [], [1, 2, 3], skipped_pages=1)], 1, None)
    assert writes.may_touch(load) == waits

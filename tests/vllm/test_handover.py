"""A prefill replica and a decode replica, with a proxy's two calls between them."""

from unittest.mock import patch

from engine import BLOCK, prompt

from kvstore.client import Client
from support import held

PROMPT = prompt(5 * BLOCK + 37)
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


def prefill(engine):
    request = engine.add(PROMPT, kv_transfer_params=TO_PREFILL)
    engine.run(until=request.is_finished)
    return engine.handed_on[request.request_id]


def test_the_decoder_waits_for_blocks_that_are_on_their_way(start_engine, monkeypatch):
    monkeypatch.setattr("kvstore_vllm.loads.HANDOVER_SILENCE_S", 60)
    prefiller = start_engine(tp=2, max_num_batched_tokens=2 * BLOCK)
    decoder = start_engine(settings={"always_load": False})
    decoder.reused(prompt(600, seed=1))  # shows it that recompute is faster
    with held(Client, "put", after_calls=2):
        request = decoder.add(PROMPT, max_tokens=3, kv_transfer_params=prefill(prefiller))
        for _ in range(50):
            decoder.step()
        assert not request.num_computed_tokens
    prefiller.run()
    decoder.run()
    assert decoder.reused_by(request) == 5 * BLOCK


def test_blocks_that_never_come_are_computed(start_engine, monkeypatch):
    monkeypatch.setattr("kvstore_vllm.loads.HANDOVER_SILENCE_S", 0.2)
    decoder = start_engine()
    decoder.reused(PROMPT[: 2 * BLOCK])
    assert decoder.reused(PROMPT, kv_transfer_params={"do_remote_prefill": True}) == 2 * BLOCK
    assert decoder.counts["fallbacks:handover_late"] == 1


def test_only_the_request_whose_save_failed_promises_nothing(start_engine):
    prefiller = start_engine()
    failing = prefiller.add(prompt(2 * BLOCK, seed=1), 1000, kv_transfer_params=TO_PREFILL)
    with patch.object(Client, "put", return_value=0):
        prefiller.run(until=lambda: prefiller.counts["dropped_saves:full"])
    assert prefill(prefiller) == {"do_remote_prefill": True}
    failing.max_tokens = failing.num_output_tokens + 1
    prefiller.run()
    assert prefiller.handed_on[failing.request_id] == {"do_remote_prefill": False}


def test_parameters_of_any_shape_are_harmless(start_engine):
    engine = start_engine()
    odd = ({"do_remote_prefill": "yes", "do_remote_decode": []}, {"other": {}}, {})
    assert [engine.reused(PROMPT, kv_transfer_params=each) for each in odd] == [0, 640, 640]

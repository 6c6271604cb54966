"""Models with windows or recurrent state: a hit ends where every cache group can be restored."""

import random
from unittest.mock import patch

import model_families as families
import pytest
from engine import BLOCK, LAYERS, engine_config, full, layers_of, mla, prompt, write_model
from releases import BY_MANAGER, plan_caches
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

from kvstore.client import Client
from kvstore.engine.paged import PagedKV
from support import MIB, held, status, stop, wait_until, without_key

SMALL = [families.small_recurrent, families.small_window]
ALL_SMALL = [*SMALL, families.only_recurrent, families.only_window]


def block_of(engine):
    return engine.connector._groups.block_tokens


@pytest.mark.parametrize(
    ("family", "tp"),
    [
        *((families.qwen3_5, tp) for tp in (2, 8)),
        *((families.kimi_k3, tp) for tp in (4, 8)),
        *((families.nemotron_3, tp) for tp in (4, 8)),
        *((families.gpt_oss, tp) for tp in (1, 4)),
        *((families.gemma_4, tp) for tp in (1, 4)),
        *((families.llama_4, tp) for tp in (1, 2)),
        *((families.deepseek_v3_2, tp) for tp in (1, 4)),
        *((families.deepseek_v4, tp) for tp in (1, 4)),
        *((family, 2) for family in ALL_SMALL),
    ],
)
def test_b_continues_where_as_prompt_ended(start_engine, start_shard, family, tp):
    shard = start_shard(256 * MIB)
    a, b = (start_engine(shard.address, **family(tp)) for _ in "ab")
    block = block_of(a)
    blocks = 2 if block > 512 else 5
    first_turn = prompt(blocks * block + 37)
    assert a.reused(first_turn) == 0
    assert b.reused(first_turn + prompt(50, seed=1), max_tokens=3) == blocks * block
    assert b.counts["hit_tokens"] == blocks * block
    pool = status(shard).pool
    assert (a.counts["saved_bytes"], pool.duplicate_blocks) == (pool.written_bytes, 0)


@pytest.mark.parametrize(
    ("family", "tp", "other_tp", "shares"),
    [
        (families.gpt_oss, 4, 1, True),
        (families.deepseek_v4, 1, 2, True),
        (families.small_recurrent, 1, 2, False),
    ],
)
def test_another_tensor_parallel_size_hits_unless_the_state_is_split(
    start_engine, family, tp, other_tp, shares
):
    start_engine(**family(tp)).reused(prompt(4 * BLOCK + 9))
    assert start_engine(**family(other_tp)).reused(prompt(4 * BLOCK + 9)) == shares * 4 * BLOCK


@pytest.mark.parametrize("family", SMALL)
@pytest.mark.parametrize("pp", [2, LAYERS])
def test_pipeline_stages_share_also_if_each_has_one_kind_of_layer(start_engine, family, pp):
    a, b = (start_engine(**family(pp=pp)) for _ in "ab")
    assert [engine.reused(prompt(4 * BLOCK + 9), 3) for engine in (a, b)] == [0, 4 * BLOCK]


@pytest.mark.parametrize(("spec", "tp", "dcp"), [(mla, 2, 2), (mla, 4, 2), (full, 8, 2)])
def test_context_parallel_ranks_share_with_their_like_only(start_engine, spec, tp, dcp):
    tokens, shape = prompt(4 * BLOCK + 9), {"spec": spec, "tp": tp, "enable_prefix_caching": True}
    engines = [start_engine(dcp=size, **shape) for size in (dcp, 1, dcp)]
    assert [engine.reused(tokens, 3) for engine in engines] == [0, 0, 4 * BLOCK]


@pytest.mark.parametrize("family", SMALL)
def test_the_second_prompt_to_leave_a_prefix_stores_a_checkpoint_for_the_third(
    start_engine, family
):
    system = prompt(3 * BLOCK + 20)
    prompts = [system + prompt(3 * BLOCK, seed) for seed in (1, 2, 3)]
    engines = [start_engine(**family()) for _ in prompts]
    assert [e.reused(p) for e, p in zip(engines, prompts, strict=True)] == [0, 0, 3 * BLOCK]
    assert [engine.counts["saved_checkpoints"] for engine in engines] == [1, 2, 1]


@pytest.mark.parametrize("family", ALL_SMALL)
@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_reload_reuses_as_much_as_vllms_own_cache(start_engine, start_shard, family, run_ahead):
    shape = family(run_ahead=run_ahead, max_num_batched_tokens=300)
    own = start_engine(start_shard().address, role="kv_consumer", **shape)
    replica = start_engine(**shape)
    tokens, total = [], 0
    for seed, added in enumerate([2 * BLOCK, 1, BLOCK - 1, 3, 2 * BLOCK + 5, 0, 40]):
        tokens += prompt(added, seed)
        assert replica.scheduler.reset_prefix_cache()
        turn = own.add(tokens, max_tokens=20)
        own.run()
        reloaded = replica.reused(tokens, max_tokens=20)
        assert reloaded >= own.reused_by(turn) // BLOCK * BLOCK
        tokens, total = list(turn.all_token_ids), total + reloaded
    assert total >= 16 * BLOCK


def test_the_state_at_the_end_of_an_answer_is_stored_where_vllm_keeps_it(start_engine):
    a, b = (start_engine(**families.small_recurrent(role=r)) for r in ("kv_both", "kv_consumer"))
    turn = a.add(prompt(2 * BLOCK + 100), max_tokens=40)
    a.run()
    next_turn = [*turn.all_token_ids, 1, 2, 3]
    assert b.reused(next_turn) == a.reused(next_turn) == (3 if BY_MANAGER else 2) * BLOCK


@pytest.mark.parametrize("family", SMALL)
@pytest.mark.parametrize("methods", [("explain", "present", "get"), ("get",)], ids=len)
def test_losing_any_one_piece_shortens_the_hit(start_engine, family, methods):
    a, b = start_engine(**family(2)), start_engine(**family(2, role="kv_consumer"))
    tokens = prompt(4 * BLOCK + 9)
    with patch.object(Client, "put", autospec=True, side_effect=Client.put) as put:
        a.reused(tokens[: 2 * BLOCK + 5])
        a.reused(tokens)
    hits = []
    for key in [None, *(key for call in put.call_args_list for key in call.args[1])]:
        assert b.scheduler.reset_prefix_cache()
        with without_key(key, *methods):
            hits.append(b.reused(tokens, max_tokens=2))
    assert hits[0] == 4 * BLOCK
    assert set(hits) == ({0, 2 * BLOCK, 4 * BLOCK} if len(methods) > 1 else {0, 4 * BLOCK})


@pytest.mark.parametrize("family", SMALL)
def test_a_checkpoint_is_reloaded_from_disk_after_a_restart(
    start_engine, start_shard, tmp_path, family
):
    flags, tokens = ("--disk", f"{tmp_path}:256MiB"), prompt(4 * BLOCK + 9)
    shard = start_shard(64 * MIB, *flags)
    start_engine(shard.address, **family()).reused(tokens)
    stop(shard)
    assert start_engine(start_shard(64 * MIB, *flags).address, **family()).reused(tokens) == 512


@pytest.mark.parametrize("family", SMALL)
def test_a_load_continues_the_engines_own_hit(start_engine, family):
    a, b = (start_engine(**family()) for _ in "ab")
    tokens = prompt(5 * BLOCK + 9)
    b.reused(tokens[: 4 * BLOCK + 5])
    a.reused(tokens)
    assert (b.reused(tokens, max_tokens=3), b.counts["hit_tokens"]) == (5 * BLOCK, BLOCK)


@pytest.mark.parametrize("family", SMALL)
def test_a_prompt_that_both_have_is_not_copied_again_if_its_lookup_is_slow(start_engine, family):
    engine, tokens = start_engine(**family()), prompt(3 * BLOCK + 9)
    engine.reused(tokens)
    saved_bytes = engine.counts["saved_bytes"]
    with held(Client, "explain") as reached:
        request = engine.add(tokens, max_tokens=20)
        wait_until(reached)
        engine.step()
    engine.run()
    assert (engine.reused_by(request), engine.counts["saved_bytes"]) == (3 * BLOCK, saved_bytes)


@pytest.mark.parametrize("family", SMALL)
def test_a_checkpoint_is_not_overwritten_while_it_waits_to_be_saved(start_engine, family):
    a = start_engine(**family(max_num_batched_tokens=BLOCK))
    tokens = prompt(3 * BLOCK + 9)
    with held(PagedKV, "gather"):
        request = a.add(tokens, max_tokens=3 * BLOCK)
        a.run(until=request.is_finished)
        for seed in range(1, 3):
            a.run(until=a.add(prompt(BLOCK - 1, seed)).is_finished)
    a.run()
    assert start_engine(**family()).reused(tokens, max_tokens=3) == 3 * BLOCK


@pytest.mark.parametrize("family", SMALL)
def test_a_prefill_replica_hands_its_checkpoint_to_the_decoder(start_engine, family):
    prefiller, decoder = (start_engine(**family()) for _ in "ab")
    request = prefiller.add(prompt(3 * BLOCK + 9), kv_transfer_params={"do_remote_decode": True})
    prefiller.run()
    promise = prefiller.handed_on[request.request_id]
    assert promise == {"do_remote_prefill": True}
    assert decoder.reused(prompt(3 * BLOCK + 9), kv_transfer_params=promise) == 3 * BLOCK


@pytest.mark.parametrize("family", [families.gpt_oss, families.gemma_4])
def test_vllms_cache_holds_as_many_tokens_as_without_the_connector(model, family):
    def capacity_tokens(**more):
        config = engine_config("unused", model, max_model_len=32768, pages=None, **more)
        layers = layers_of(family(1)["spec"], 16, 1, range(LAYERS))
        return get_kv_cache_capacity(config, plan_caches(config, [layers])[0])[0]

    assert capacity_tokens() == capacity_tokens(wrap=lambda transfer: None)
    assert capacity_tokens() > capacity_tokens(disable_hybrid_kv_cache_manager=True)


@pytest.fixture
def eagle(tmp_path):
    draft = write_model(tmp_path / "draft", num_hidden_layers=1)
    speculation = {"method": "eagle", "model": str(draft), "num_speculative_tokens": 1}
    return lambda shape: families.with_draft(shape) | {"speculative_config": dict(speculation)}


def test_with_a_draft_the_page_before_a_branch_is_computed_again(start_engine, eagle):
    shape = {"spec": full, "enable_prefix_caching": True}
    a, b = (start_engine(**eagle(shape)) for _ in "ab")
    a.reused(prompt(3 * BLOCK))
    assert b.reused(prompt(2 * BLOCK) + prompt(50, seed=1), max_tokens=3) == 2 * BLOCK - 16


def test_with_a_draft_a_checkpoint_holds_only_for_the_same_next_token(start_engine, eagle):
    a, b, c = (start_engine(**eagle(families.small_window())) for _ in "abc")
    a.reused(prompt(3 * BLOCK + 9))
    assert b.reused(prompt(3 * BLOCK + 1) + prompt(50, seed=1), max_tokens=3) == 3 * BLOCK
    assert c.reused(prompt(3 * BLOCK) + prompt(50, seed=1), max_tokens=3) < 3 * BLOCK


@pytest.mark.parametrize("family", SMALL)
@pytest.mark.parametrize("seed", range(2))
def test_seeded_traffic_with_too_little_room_everywhere(start_engine, start_shard, family, seed):
    chance, shard = random.Random(seed), start_shard(MIB // 2)
    pages = 20 if family is families.small_recurrent else 150
    shape = {"pages": pages, "max_model_len": 1024, "max_num_batched_tokens": 300}
    engines = [
        start_engine(shard.address, **family(2, run_ahead=bool(seed), **shape)) for _ in "ab"
    ]
    requests, aborted = [], set()
    for _ in range(700):
        engine = chance.choice(engines)
        if len(engine.scheduler.requests) < 5:
            tokens = prompt(chance.randrange(1, 5 * BLOCK), seed=chance.randrange(4))
            requests.append((engine, engine.add(tokens, max_tokens=chance.randrange(1, 60))))
        if chance.random() < 0.08:
            owner, request = chance.choice(requests[-6:])
            aborted.add(request)
            owner.abort(request)
        engine.step()
    for engine in engines:
        engine.run()
    assert sum(engine.counts["hit_tokens"] for engine in engines)
    for engine, request in requests:
        if request not in aborted:
            engine.reused_by(request)
    assert status(shard).pool.evicted_blocks

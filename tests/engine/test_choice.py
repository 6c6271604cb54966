"""Load or recompute, over made-up speeds."""

import pytest

from kvstore.engine.choice import RISK_SHARE, SLACK_S, UNWEIGHED_SLACK_S, Choice


def engine_of(tokens_per_s, **settings):
    choice = Choice(**settings)
    choice.note_prefill(1000, 1000 / tokens_per_s)
    return choice


def test_an_engine_that_has_not_yet_computed_loads():
    choice = Choice()
    assert choice.worth_loading(128, round_trip_s=0.5)
    assert choice.allowance_s(128) is None
    assert choice.lookup_patience_s(128) == UNWEIGHED_SLACK_S


def test_round_trips_count_against_a_short_prefix():
    choice = engine_of(10_000)
    assert [choice.worth_loading(tokens, 0.01) for tokens in (128, 1024)] == [False, True]


def test_one_slow_step_does_not_set_the_prefill_speed():
    choice = engine_of(1000)
    choice.note_prefill(1000, 60)
    assert choice.allowance_s(500) == pytest.approx(0.5)


def test_small_steps_do_not_make_an_accelerator_look_slow():
    choice = Choice()
    choice.note_prefill(8, 0.02)
    assert choice.allowance_s(512) == pytest.approx(0.02)


def test_a_load_is_credited_with_the_prefill_that_it_spared():
    choice = engine_of(1000)
    assert choice.note_load(4000, 0.5, fell_behind=False) == pytest.approx(3.5)
    assert choice.note_load(0, 0.3, fell_behind=True) == pytest.approx(-0.3)


@pytest.mark.parametrize("fell_behind", [False, True])
def test_a_slow_tier_costs_a_bounded_share_and_is_used_again_once_it_is_fast(fell_behind):
    choice, lost_s, requests = engine_of(1000), 0.0, 2000
    for _ in range(requests):
        if choice.worth_loading(1000, 0.001):
            lost_s -= choice.note_load(200 if fell_behind else 1000, 2.0, fell_behind)
        else:
            choice.note_prefill(1000, 1.0)
    assert 0 < lost_s <= RISK_SHARE * requests + 2

    loads = 0
    for _ in range(100):
        if choice.worth_loading(1000, 0.001):
            loads += choice.note_load(1000, 0.01, fell_behind=False) > 0
        else:
            choice.note_prefill(1000, 1.0)
    assert loads >= 60


def test_after_a_late_lookup_prompts_stop_waiting_for_a_while():
    choice = engine_of(1000)
    assert choice.lookup_patience_s(100) == SLACK_S
    assert choice.lookup_patience_s(10_000) == pytest.approx(10 * RISK_SHARE)
    choice.note_late_lookup(0.5)
    assert choice.lookup_patience_s(10_000) == 0
    choice.note_prefill(10_000, 0.5 / RISK_SHARE)
    assert choice.lookup_patience_s(10_000) > 0


def test_always_load_never_declines():
    choice = engine_of(1e6, always_load=True)
    choice.note_load(0, 5.0, fell_behind=True)
    choice.note_late_lookup(5.0)
    assert choice.worth_loading(128, 1.0)
    assert choice.lookup_patience_s(128) == UNWEIGHED_SLACK_S


@pytest.mark.parametrize(("load_s", "share"), [(0.2, 0), (1, 1 / 2), (3, 3 / 4), (5, 0)])
def test_a_head_is_computed_where_link_and_engine_are_alike(load_s, share):
    choice = Choice()
    choice.note_prefill(1000, 1)
    choice.note_load(1000, load_s, False)
    assert choice.head_share() == pytest.approx(share)


def test_a_link_that_fell_behind_is_measured_by_a_short_tail():
    choice = Choice()
    choice.note_prefill(1000, 1)
    assert choice.head_share() == 0
    choice.note_load(0, 0.2, True)
    assert choice.head_share() == 0.75

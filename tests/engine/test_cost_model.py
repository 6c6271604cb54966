"""Load or recompute, over made-up speeds."""

import pytest

from kvstore.engine.cost_model import RISK_FRACTION, SLACK_S, UNWEIGHED_SLACK_S, LoadCostModel


def engine_of(tokens_per_s, **settings):
    costs = LoadCostModel(**settings)
    costs.note_prefill(1000, 1000 / tokens_per_s)
    return costs


def test_an_engine_that_has_not_yet_computed_loads():
    costs = LoadCostModel()
    assert costs.worth_loading(128, round_trip_s=0.5)
    assert costs.allowance_s(128) is None
    assert costs.max_lookup_wait_s(128) == UNWEIGHED_SLACK_S


def test_round_trips_count_against_a_short_prefix():
    costs = engine_of(10_000)
    assert [costs.worth_loading(tokens, 0.01) for tokens in (128, 1024)] == [False, True]


def test_one_slow_step_does_not_set_the_prefill_speed():
    costs = engine_of(1000)
    costs.note_prefill(1000, 60)
    assert costs.allowance_s(500) == pytest.approx(0.5)


def test_small_steps_do_not_make_an_accelerator_look_slow():
    costs = LoadCostModel()
    costs.note_prefill(8, 0.02)
    assert costs.allowance_s(512) == pytest.approx(0.02)


def test_a_load_is_credited_with_the_prefill_that_it_spared():
    costs = engine_of(1000)
    assert costs.note_load(4000, 0.5, fell_behind=False) == pytest.approx(3.5)
    assert costs.note_load(0, 0.3, fell_behind=True) == pytest.approx(-0.3)


@pytest.mark.parametrize("fell_behind", [False, True])
def test_a_slow_tier_costs_a_bounded_share_and_is_used_again_once_it_is_fast(fell_behind):
    costs, lost_s, requests = engine_of(1000), 0.0, 2000
    for _ in range(requests):
        if costs.worth_loading(1000, 0.001):
            lost_s -= costs.note_load(200 if fell_behind else 1000, 2.0, fell_behind)
        else:
            costs.note_prefill(1000, 1.0)
    assert 0 < lost_s <= RISK_FRACTION * requests + 2

    loads = 0
    for _ in range(100):
        if costs.worth_loading(1000, 0.001):
            loads += costs.note_load(1000, 0.01, fell_behind=False) > 0
        else:
            costs.note_prefill(1000, 1.0)
    assert loads >= 60


def test_after_a_late_lookup_prompts_stop_waiting_for_a_while():
    costs = engine_of(1000)
    assert costs.max_lookup_wait_s(100) == SLACK_S
    assert costs.max_lookup_wait_s(10_000) == pytest.approx(10 * RISK_FRACTION)
    costs.note_late_lookup(0.5)
    assert costs.max_lookup_wait_s(10_000) == 0
    costs.note_prefill(10_000, 0.5 / RISK_FRACTION)
    assert costs.max_lookup_wait_s(10_000) > 0


def test_always_load_never_declines():
    costs = engine_of(1e6, always_load=True)
    costs.note_load(0, 5.0, fell_behind=True)
    costs.note_late_lookup(5.0)
    assert costs.worth_loading(128, 1.0)
    assert costs.max_lookup_wait_s(128) == UNWEIGHED_SLACK_S


@pytest.mark.parametrize(("load_s", "share"), [(0.2, 0), (1, 1 / 2), (3, 3 / 4), (5, 0)])
def test_a_head_is_computed_where_link_and_engine_are_alike(load_s, share):
    costs = LoadCostModel()
    costs.note_prefill(1000, 1)
    costs.note_load(1000, load_s, False)
    assert costs.head_fraction() == pytest.approx(share)


def test_a_link_that_fell_behind_is_measured_by_a_short_tail():
    costs = LoadCostModel()
    costs.note_prefill(1000, 1)
    assert costs.head_fraction() == 0
    costs.note_load(0, 0.2, True)
    assert costs.head_fraction() == 0.75

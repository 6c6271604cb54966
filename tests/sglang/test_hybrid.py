"""Models with several pools, through SGLang's own prefix tree and HiCache's v2 calls."""

from functools import partial
from unittest.mock import patch

import pytest
from hybrid_rank import FAMILIES, HybridRank

from kvstore.client import Client
from support import without_key


@pytest.fixture
def start_hybrid(start):
    return partial(start, kind=HybridRank)


@pytest.mark.parametrize("family", FAMILIES)
def test_another_replica_restores_every_pool(start_hybrid, family):
    expected = start_hybrid(family=family).compute(4).cached(4)
    reader = start_hybrid(family=family)
    assert reader.prefetch(6) == 4
    assert len(expected) > 1
    assert reader.cached(4) == expected


def test_a_hit_ends_at_the_last_checkpoint_inside_the_prompt(start_hybrid):
    writer = start_hybrid(family="recurrent")
    expected = writer.compute(2).cached(2)
    writer.compute(5)
    reader = start_hybrid(family="recurrent")
    assert reader.prefetch(4) == 2
    assert reader.cached(2) == expected
    assert reader.forget().prefetch(1) == 0


@pytest.mark.parametrize("family", ["recurrent", "window", "window_recurrent", "dsa"])
@pytest.mark.parametrize("methods", [("lookup", "present", "get"), ("get",)], ids=len)
def test_losing_any_one_piece_shortens_the_hit(start_hybrid, family, methods):
    writer = start_hybrid(family=family)
    with patch.object(Client, "put", autospec=True, side_effect=Client.put) as put:
        expected = {pages: writer.compute(pages).cached(pages) for pages in (2, 4)}
    reader, hits = start_hybrid(family=family), set()
    for key in [None, *(key for call in put.call_args_list for key in call.args[1])]:
        with without_key(key, *methods):
            hits.add(pages := reader.forget().prefetch(4))
        if pages in expected:
            assert reader.cached(pages) == expected[pages]
    assert {0, 4} <= hits


def test_with_mla_the_ranks_share_the_kv_but_not_the_recurrent_state(start_hybrid):
    shape = {"family": "recurrent_mla", "tp_size": 2}
    first = start_hybrid(**shape).compute(3).cached(3)
    second = start_hybrid(world_rank=1, **shape)
    assert second.prefetch(3) == 0
    own = second.compute(3).cached(3)
    assert second.forget().prefetch(3) == 3
    assert second.cached(3) == {"kv": first["kv"], "mamba": own["mamba"]}


def test_a_checkpoint_is_put_as_one_and_names_the_block_before_it(start_hybrid):
    with patch.object(Client, "put", autospec=True, side_effect=Client.put) as put:
        start_hybrid(family="recurrent").compute(3)
    calls = {call.kwargs["checkpoint"]: call.args for call in put.call_args_list}
    assert calls[True][3] == calls[False][1][-1]


def test_a_layout_that_splits_a_pools_pages_is_refused(start_hybrid, caplog):
    with pytest.raises(ValueError, match="--hicache-mem-layout layer_first"):
        start_hybrid(family="window", hicache_mem_layout="layer_first")
    caplog.clear()  # SGLang logs this error as well as raising it.

import os
import random

import numpy as np
import pytest

from kvstore.base.rendezvous import RendezvousHash
from kvstore.store.hot_blocks import COOL_AFTER_S, HotBlockTracker, HotRun
from kvstore.wire import shard_pb2 as pb
from support import chain

KEYS = random.Random(0).randbytes(16 * 100_000)


def members(count, weights=(1,), zones=("",)):
    return [
        pb.Member(id=f"shard-{n}", weight=weights[n % len(weights)], zone=zones[n % len(zones)])
        for n in range(count)
    ]


@pytest.mark.parametrize("weights", [(1,), (1, 2, 4), (10**12, 3 * 10**12)])
@pytest.mark.parametrize(
    "keys", [KEYS, np.arange(200_000, dtype=">u8").tobytes()], ids=["random", "counted"]
)
def test_each_shard_gets_the_share_of_its_weight(keys, weights):
    shards = members(12, weights)
    counts = np.bincount(RendezvousHash(shards, 1).rank(keys, 1)[:, 0])
    ideal = np.array([each.weight for each in shards]) / sum(each.weight for each in shards)
    assert np.allclose(counts / counts.sum(), ideal, rtol=0.06, atol=0)


@pytest.mark.parametrize("count", [1, 3, 63])
def test_a_join_moves_only_what_the_new_shard_gets_and_a_loss_goes_to_the_next_in_rank(count):
    before = RendezvousHash(members(count, (1, 2)), 1).rank(KEYS, 1)[:, 0]
    after = RendezvousHash(shards := members(count + 1, (1, 2)), 1).rank(KEYS, 2)
    moved = after[:, 0] != before
    assert set(after[moved, 0]) == {count}
    assert (after[moved, 1] == before[moved]).all()
    assert moved.mean() < 1.1 * shards[-1].weight / sum(each.weight for each in shards)


def test_the_order_of_the_members_does_not_matter():
    forward, backward = (
        RendezvousHash(members(9)[::step], 2).rank(KEYS[:16_000], 3) for step in (1, -1)
    )
    assert (forward == 8 - backward).all()


@pytest.mark.parametrize(("zones", "copies"), [("ab", 2), ("abc", 3), ("ab", 3), ("a", 2)])
def test_copies_go_to_different_shards_and_as_many_zones_as_there_are(zones, copies):
    ranks = RendezvousHash(members(6, zones=zones), copies).rank(KEYS[: 16 * 30_000], copies + 1)
    assert all(len(set(row)) == copies + 1 for row in ranks.tolist())
    in_zones = {len(set(row)) for row in (ranks[:, :copies] % len(zones)).tolist()}
    assert in_zones == {min(len(zones), copies)}
    counts = np.bincount(ranks[:, :copies].ravel())
    assert counts.max() < 1.05 * counts.mean()


def test_placement_is_the_same_in_every_release():
    ranks = RendezvousHash(members(5, (1, 2), "ab"), 2).rank(b"".join(chain("golden", 6)), 3)
    assert ranks.tolist() == [[3, 2, 1], [3, 2, 1], [3, 0, 1], [2, 3, 1], [2, 1, 4], [0, 1, 2]]


def test_only_a_block_that_is_a_large_share_of_the_reads_gets_copies_and_it_cools():
    heat, hot, warm = HotBlockTracker(), b"h" * 16, b"w" * 16
    for turn in range(2000):
        keys = hot + warm * (turn % 8 == 0) + os.urandom(48)
        heat.note_read(keys, np.zeros(len(keys) // 16, np.uint32))
    wanted = heat.take_wanted()
    assert wanted == {hot: HotRun(hot, 4)}
    heat.note_copied(wanted, now=0)
    heat.note_copied({}, now=COOL_AFTER_S - 1)
    assert heat.copied == wanted
    heat.note_copied({}, now=COOL_AFTER_S)
    assert heat.copied == {}


def test_the_shared_start_of_a_run_is_hot_as_a_whole():
    heat, shared = HotBlockTracker(), b"".join(chain("system", 40))
    for turn in range(32):
        heat.note_read(shared + os.urandom(16 * 120), np.repeat(np.uint32([7, 8 + turn]), [64, 96]))
    assert heat.take_wanted() == {shared[:16]: HotRun(shared, 4)}

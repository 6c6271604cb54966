"""Real shards say where each block is, or why it is missed."""

import signal

import numpy as np
import pytest

import kvstore
from kvstore import TokenCause
from kvstore.base.departures import Departures
from kvstore.client.explanation import explain_chain, unpack_causes
from kvstore.local import await_written
from support import KIB, MIB, chain, command, put, stop, wait_until

SPACE = kvstore.Namespace("m", "r", "l", 128)
LETTERS = dict(zip("mdbnexpl", list(TokenCause)[1:], strict=False))


def causes(cache, keys):
    return [TokenCause(each).label for each in cache.explain(keys)]


def test_memory_new_evicted_expired_and_purged(start_shard):
    shard = start_shard(MIB, "--policy", "lru")
    keys, brief, named = chain("a", 6), chain("b", 2), chain("c", 2)
    with kvstore.connect(shard.address, timeout_s=20) as cache:
        assert put(cache, keys[:4], 128 * KIB, model="other") == 4
        assert causes(cache, keys) == ["memory"] * 4 + ["new"] * 2
        assert put(cache, chain("scan", 6), 128 * KIB, model="other") == 6
        assert causes(cache, keys) == ["memory"] * 2 + ["evicted"] * 2 + ["new"] * 2
        put(cache, brief, KIB, ttl_s=0.05)
        wait_until(lambda: causes(cache, brief) == ["expired"] * 2)
        put(cache, named, KIB, model="named")
        assert command("purge", shard.address, "--model", "named").returncode == 0
        assert causes(cache, named) == ["purged"] * 2
        too_long = chain("d", 10)
        assert put(cache, too_long, 128 * KIB) == 8
        assert causes(cache, too_long) == ["memory"] * 8 + ["evicted"] * 2
        stop(shard, signal.SIGKILL)
        assert causes(cache, keys) == ["lost_shard"] * 6


@pytest.mark.parametrize("tier", ["disk", "backing"])
def test_a_hit_below_memory_counts_there_and_so_does_its_purge(start_shard, tmp_path, tier):
    place = f"{tmp_path}:64MiB" if tier == "disk" else tmp_path.as_uri()
    shard, kept, purged = start_shard(MIB, f"--{tier}", place), chain("a", 2), chain("b", 2)
    with kvstore.connect(shard.address, timeout_s=20) as cache:
        put(cache, kept, 128 * KIB, model="kept"), put(cache, purged, 128 * KIB, model="purged")
        await_written(shard)
        assert put(cache, chain("scan", 8), 128 * KIB, model="kept", required=True) == 8
        assert causes(cache, kept) == [tier] * 2
        assert command("purge", shard.address, "--model", "purged").returncode == 0
        assert causes(cache, purged) == ["purged"] * 2


def test_what_follows_a_dead_shards_run_is_lost_and_the_new_tail_is_not(start_cluster):
    cluster = start_cluster()
    shards = [cluster.add(8 * MIB, "--id", name) for name in "abc"]
    cluster.settle(*shards)
    keys = SPACE.keys(range(200 * 128))
    with kvstore.connect(shards[0].address, timeout_s=20) as cache:
        assert put(cache, keys[:150], KIB) == 150
        assert causes(cache, keys) == ["memory"] * 150 + ["new"] * 50
        stop(shards[1], signal.SIGKILL)
        cache.lookup(keys)
        told, hit = causes(cache, keys), cache.lookup(keys)
    lost = told.count("lost_shard")
    assert hit < 120 < hit + lost < 200
    assert told == ["memory"] * hit + ["lost_shard"] * lost + ["new"] * (200 - hit - lost)


@pytest.mark.parametrize(
    ("known", "hit_keys", "down", "expected"),
    [
        ("mdbnn", 3, "", "mdbnn"),
        ("mnemn", 1, "", "meeen"),
        ("mxpmn", 1, "", "mxxxn"),
        ("mnnmn", 1, "", "mllln"),
        ("mnnnn", 1, "124", "mllnn"),
        ("mennn", 1, "2", "meenn"),
        ("nnn", 2, "", "mmn"),
    ],
)
def test_the_first_gap_names_the_cause(known, hit_keys, down, expected):
    codes = np.array([LETTERS[each] for each in known], np.uint8)
    is_lost = np.array([str(at) in down for at in range(len(known))])
    told = explain_chain(codes, hit_keys, is_lost, alone=False)
    assert told.tolist() == [LETTERS[each] for each in expected]


def test_an_old_or_garbled_answer_explains_nothing_wrongly():
    assert unpack_causes(b"", 2).tolist() == [TokenCause.NEW] * 2
    assert all(TokenCause(each) for each in unpack_causes(b"\xff\x00", 2))


def test_keys_that_differ_in_any_one_place_are_told_apart():
    for shift in (0, 40, 56, 100):
        departures = Departures()
        gone, others = (
            b"".join((number << shift).to_bytes(16, "little") for number in numbers)
            for numbers in (range(5000), range(5000, 10_000))
        )
        departures.note(gone, TokenCause.PURGED)
        assert (departures.causes(gone) == TokenCause.PURGED).mean() > 0.97
        assert (departures.causes(others) == TokenCause.NEW).all()

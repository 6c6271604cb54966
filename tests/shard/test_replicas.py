"""Replicas' reports and routers' scores, on real shards."""

import signal
from contextlib import ExitStack
from unittest.mock import patch

import grpc
import pytest

import kvstore
from kvstore.client import replica as reporting
from kvstore.client.scatter_gather import ScatterGather
from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.keys import part_keys
from kvstore.local import Worker, await_written
from kvstore.store.replica_tracker import ReplicaTracker
from kvstore.store.tiered_store import TieredStore
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.shard_pb2_grpc import ShardStub
from support import KIB, MIB, chain, freeze, held, put, status, stop, wait_until

SPACE = kvstore.Namespace("model", "revision", "layout", block_tokens=4)
TOKENS = list(range(163))
KEYS = SPACE.keys(TOKENS)


def local_tokens(cache, name="a"):
    return cache.score(TOKENS, [name])[0].local_tokens


def over_grpc(shard, **request):
    with grpc.insecure_channel(shard.address) as channel:
        return ShardStub(channel).Score(pb.ScoreRequest(**request), timeout=20).scores


class Holder:
    def __init__(self, address):
        self.cache = kvstore.connect(address, timeout_s=10)
        self.replica = self.cache.replica("a", SPACE)

    def use(self):
        return self.replica.use(KEYS).result()


@pytest.mark.parametrize("shards", [1, 3])
def test_a_score_has_what_is_local_what_is_in_the_tier_and_the_time(start_cluster, shard, shards):
    if shards > 1:
        cluster = start_cluster()
        cluster.settle(*(members := [cluster.add(8 * MIB) for _ in range(shards)]))
        shard = members[0]
    parts = ["k", "v"]
    with (
        kvstore.connect(shard.address, timeout_s=10) as cache,
        cache.replica("a", SPACE, parts) as a,
        cache.replica("b", SPACE, parts) as b,
    ):
        a.pace(prefill_s_per_token=0.01, load_s_per_token=0.001)
        b.pace(prefill_s_per_token=0.01, load_s_per_token=0.5, queued_tokens=100_000)
        a.use(KEYS[:10])
        # The head is a's alone, and half of block 30 is missing.
        put(cache, part_keys(KEYS[10:31], parts)[:-1], 64)
        a.flush()
        b.flush()
        scores = cache.score(TOKENS, ["b", "a", "gone"])
        assert scores == [
            ("b", True, 0, 0, 163, pytest.approx(1001.63, abs=30)),
            ("a", True, 40, 80, 43, pytest.approx(0.08 + 0.43)),
            ("gone", False, 0, 0, 163, 0),
        ]
        assert cache.present(part_keys(KEYS[9:11], parts)) == [False, False, True, True]
        assert [each.replica for each in cache.score(TOKENS)] == ["a", "b"]
        assert cache.score(TOKENS, ["a"], salt="other")[0][2:5] == (0, 0, 163)
        assert over_grpc(shard, token_ids=TOKENS, replicas=["a"]) == [
            pb.ReplicaScore(**scores[1]._asdict())
        ]
        assert {(each.name, each.space, each.parts) for each in cache.replicas()} == {
            (name, SPACE, ("k", "v")) for name in "ab"
        }
        a.drop(KEYS[6:10]).result()
        assert cache.score(TOKENS, ["a"])[0][2:5] == (24, 0, 139)


def test_a_score_takes_one_round_trip_until_a_replica_derives_other_keys(shard):
    other = kvstore.Namespace("model", "other weights", "layout", block_tokens=8)
    locate = ScatterGather.locate

    def scored():
        with patch.object(ScatterGather, "locate", autospec=True, side_effect=locate) as calls:
            return [each.local_tokens for each in cache.score(TOKENS, ["a", "b"])], calls.call_count

    def holding(name, space, blocks):
        replica = stack.enter_context(cache.replica(name, space))
        replica.use(space.keys(TOKENS)[:blocks]).result()

    with kvstore.connect(shard.address, timeout_s=10) as cache, ExitStack() as stack:
        holding("a", SPACE, 10)
        holding("b", SPACE, 5)
        assert [scored(), scored()] == [([40, 20], 2), ([40, 20], 1)]
        holding("a", other, 3)
        assert scored() == ([24, 20], 2)
        holding("b", other, 2)
        assert scored() == ([24, 16], 1)


def test_a_replica_that_is_killed_stops_counting(shard):
    with kvstore.connect(shard.address, timeout_s=10) as cache:
        with Worker(Holder, shard.address) as worker:
            assert worker.call(Holder.use) == [True] * len(KEYS)
            assert (local_tokens(cache), status(shard).pool.held_blocks) == (160, 40)
        wait_until(lambda: not status(shard).pool.replicas)
        assert (local_tokens(cache), status(shard).pool.held_blocks) == (0, 0)


def test_the_blocks_of_a_silent_replica_are_the_tiers_alone_again():
    store, now = TieredStore(memoryview(bytes(MIB)), policy := HitDensityPolicy()), [0]
    replicas = ReplicaTracker(store.memory, store, lambda: now[0])
    changes = [{"kind": pb.Change.HELD, "keys": KEYS[0] * 2}]
    for run, lasts_ms in ((1, 1000), (2, 3000)):
        replicas.apply_report(pb.Report(run=run, lasts_ms=lasts_ms, afresh=True, changes=changes))
    for now[0], holders in ((0.5, 2), (1, 1), (3, 0)):
        replicas.expire()
        assert policy._table.holders.sum() == len(replicas) == holders
    assert replicas.apply_report(pb.Report(run=2, lasts_ms=1000, changes=changes)).unknown


def test_a_restarted_shard_and_a_new_one_hear_what_is_held(start_cluster):
    cluster = start_cluster()
    first = cluster.add(8 * MIB)
    with kvstore.connect(first.address, timeout_s=10) as cache, cache.replica("a", SPACE) as a:
        a.use(KEYS).result()
        stop(first, signal.SIGKILL)
        assert a.drop(KEYS[-1:]).result(20) == [False]
        assert a.use(KEYS[:2]).result(20) == [True, True]
        assert cache.present(KEYS) is None
        assert cache.score(TOKENS, ["a"]) == [("a", False, 0, 0, 163, 0)]
        again = cluster.add(8 * MIB, "--listen", first.address)
        wait_until(lambda: local_tokens(cache) == 156)
        cluster.settle(again, second := cluster.add(8 * MIB))

        def holdings():
            return [cluster.status(each).pool.held_blocks for each in (again, second)]

        a.use(SPACE.keys(range(1, 40_001)))
        wait_until(lambda: all(counts := holdings()) and sum(counts) == 10_039)
        wait_until(lambda: local_tokens(cache) == 156)


def test_a_replica_is_asked_only_for_what_the_tier_lacks(cache, shard):
    with cache.replica("a") as a:
        put(cache, KEYS[:2], 64)
        assert a.use(KEYS[:4]).result() == [False, False, True, True]
        assert a.drop(KEYS[1:6]).result() == [False, True, True, False, False]
        assert (status(shard).pool.recalled_blocks, status(shard).pool.held_blocks) == (2, 1)
    assert status(shard).pool.replicas == 0
    assert a.use(KEYS[:1]).result() == [True]


def test_a_held_block_waits_on_disk_and_is_not_asked_for_again(start_shard, tmp_path):
    shard = start_shard(MIB, "--disk", f"{tmp_path}:64MiB")
    with kvstore.connect(shard.address, timeout_s=10) as cache, cache.replica("a") as a:
        for keys in (KEYS[:8], *(chain(name, 8) for name in range(6))):
            assert all(a.use(keys).result())
            assert put(cache, keys, 64 * KIB, reported=True) == 8
            await_written(shard)
        assert not any(a.drop(KEYS[:8]).result())
        assert cache.lookup(KEYS) == 8


def test_changes_past_the_queues_bound_are_answered_at_once_and_not_lost(shard):
    with kvstore.connect(shard.address, timeout_s=10) as cache, cache.replica("a", SPACE) as a:
        a.flush()
        with (
            patch.object(reporting, "MAX_WAITING_CHANGES", 2),
            held(reporting.Replica, "_report_changes") as reached,
        ):
            answers = [a.use(KEYS[:1])]
            wait_until(reached)
            answers += [a.use([key]) for key in KEYS[1:]]
            assert [answer.done() for answer in answers] == [True] * 38 + [False] * 2
        wait_until(lambda: local_tokens(cache) == 160)


def test_a_frozen_shard_costs_a_score_only_its_deadline(shard):
    with kvstore.connect(shard.address, timeout_s=60) as cache, cache.replica("a", SPACE) as a:
        a.use(KEYS).result()
        freeze(shard.process)
        assert not cache.score(TOKENS, ["a"], deadline_s=0.05)[0].known
        shard.process.send_signal(signal.SIGCONT)


def test_a_tenant_sees_no_other_tenants_replicas(start_shard, tmp_path):
    one, two, tenants = "1" * 32, "2" * 32, tmp_path / "tenants.toml"
    tenants.write_text(f'[one]\ntoken = "{one}"\n[two]\ntoken = "{two}"\n')
    shard = start_shard(8 * MIB, "--tenants", str(tenants))
    with (
        kvstore.connect(shard.address, token=one, timeout_s=10) as own,
        kvstore.connect(shard.address, token=two, timeout_s=10) as other,
        own.replica("a", SPACE) as a,
    ):
        a.use(KEYS).result()
        assert (local_tokens(own), local_tokens(other), other.replicas()) == (160, 0, [])
        assert not over_grpc(shard, token=two, token_ids=TOKENS)
        with pytest.raises(grpc.RpcError, match="a token is needed"):
            over_grpc(shard, token_ids=TOKENS)
    stop(shard)


def test_a_callers_mistake_raises(shard):
    with kvstore.connect(shard.address, timeout_s=10) as cache, cache.replica("a") as a:
        for mistake, cause in (
            (lambda: cache.replica(""), "1 to 256 bytes"),
            (lambda: cache.score(TOKENS, "a"), "a list of names"),
            (lambda: a.use([b"short"]), "16"),
            (lambda: a.pace(-1), "cannot take -1"),
        ):
            with pytest.raises((TypeError, ValueError), match=cause):
                mistake()
        with pytest.raises(grpc.RpcError, match="1 to 256 bytes"):
            over_grpc(shard, replicas=[""])

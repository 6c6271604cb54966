"""The default policy follows sessions: in memory, on disk, over a cluster and past a restart."""

import heapq
import itertools
import random

import numpy as np
import pytest
import redis

import kvstore
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.shard_model import keys_of
from kvstore.analysis.simulate import Simulation
from kvstore.analysis.trace import Request
from kvstore.base.prompts import Origin
from kvstore.eviction.evidence import Evidence
from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.eviction.policy import Use
from kvstore.eviction.reuse_model import ReuseModel
from kvstore.eviction.traits import history_traits
from kvstore.store.leases import PutUse
from kvstore.store.memory_tier import MemoryTier
from kvstore_loadtest.eviction.disk_budget import compare_on_budget
from lower_tiers import Rig, open_disk
from support import KIB, MIB, chain, checked_get, put, stop, wait_until
from trace_time import tier_in_trace_time


def agents(requests, gaps_s=(5, 80), sessions=24):
    """Growing sessions, of which each keeps to one of the usual gaps."""
    rng, ids, trace = random.Random(0), itertools.count(1), []
    due = [(rng.random() * 80, n, [next(ids) for _ in range(30)]) for n in range(sessions)]
    heapq.heapify(due)
    while len(trace) < requests:
        at_s, number, blocks = heapq.heappop(due)
        trace.append(Request(512 * len(blocks), blocks, at_s))
        blocks = [*blocks, next(ids)] if len(blocks) < 60 else [next(ids) for _ in range(30)]
        gap_s = gaps_s[number % len(gaps_s)] * rng.lognormvariate(0, 0.2)
        heapq.heappush(due, (at_s + gap_s, number, blocks))
    return trace


def serve(memory, blocks, may_decline=False):
    keys, sizes = keys_of(blocks), np.full(len(blocks), 64)
    memory.release(memory.lease(keys, sizes, 1))
    return memory.commit(memory.reserve(keys, sizes, b"", 1, use=PutUse(may_decline)))


@pytest.mark.parametrize("shards", [1, 4])
def test_it_beats_lru_and_arc_on_sessions_that_do_not_all_fit(shards):
    simulation = Simulation(agents(1200), Fleet(), shards=shards)
    ours, *others = (simulation.run(p, 400).token_hit_rate for p in ("placement", "lru", "arc"))
    assert ours > max(others) + 0.05


def test_a_real_shard_declines_as_the_simulator_does():
    simulation = Simulation(agents(600), Fleet())
    with tier_in_trace_time(400, Fleet()) as tier:
        real = simulation.run_on(tier).token_hit_rate
    assert real == pytest.approx(simulation.run("placement", 400).token_hit_rate, abs=0.01)
    assert real > simulation.run("lru", 400).token_hit_rate + 0.1


@pytest.mark.parametrize(
    ("second", "session", "origin"),
    [
        ([*range(1, 11), 20], 0, Origin.EXTENDS),
        ([*range(1, 10), 20], 0, Origin.EXTENDS),
        ([*range(1, 9), 20], 0, Origin.REWRITES),
        ([*range(1, 8), 20], 0, Origin.STARTS),
        ([1, 20], 7, Origin.NAMED),
        ([1, 20], 8, Origin.STARTS),
    ],
)
def test_a_session_is_known_by_its_chain_or_its_id(second, session, origin):
    now = [0.0]
    policy, nowhere = HitDensityPolicy(lambda: now[0]), np.zeros(10, np.int64)
    first = Use(keys_of(range(1, 11)), np.arange(10), 10, 0, 0, nowhere != 0, session=7)
    policy.use(first, nowhere)
    now[0] = 8.0
    known_keys, prompt = policy.recognize(keys_of(second), session)
    assert (known_keys, prompt.matched_blocks, prompt.origin) == (*[len(second) - 1] * 2, origin)
    if origin != Origin.STARTS:
        assert (prompt.turns, prompt.log_gap, prompt.session) == (1, pytest.approx(3, abs=0.01), 7)


def test_an_abandoned_branch_goes_before_older_blocks():
    now = [0.0]
    memory = MemoryTier(64 * 32, HitDensityPolicy(lambda: now[0]))
    older, first = list(range(100, 110)), list(range(1, 21))
    for blocks in (older, first, [*first[:17], 50, 51], [60, 61, 62]):
        now[0] += 10
        assert serve(memory, blocks) == len(blocks)
    assert memory.lookup(keys_of(older)) == 10
    assert memory.lookup(keys_of(first)) == 17


def test_only_a_growing_session_is_ever_declined():
    now = [0.0]
    memory = MemoryTier(64 * 400, HitDensityPolicy(lambda: now[0]))
    for request in agents(1000):
        now[0] = request.at_s
        serve(memory, request.chain, may_decline=True)
    assert memory.status().declined_blocks > 0
    for first in list(range(10_000, 11_000, 100)) * 20:
        now[0] += 10
        assert serve(memory, range(first, first + 100), may_decline=True) == 100
    memory.check()


def test_a_session_is_fetched_from_disk_before_it_returns(tmp_path):
    now, trace = [0.0], agents(260, gaps_s=(80,), sessions=10)
    with Rig(300 * KIB, open_disk(tmp_path), policy=HitDensityPolicy(lambda: now[0])) as rig:
        for request in trace[:-1]:
            now[0], keys = request.at_s, [keys_of([block]) for block in request.chain]
            rig.get(keys, KIB)
            rig.store(keys, KIB)
        assert rig.tiered.status().prefetched_blocks == 0
        latest = {request.chain[0]: request for request in trace[:-1]}
        next_due = min(latest.values(), key=lambda request: request.at_s)
        now[0], expected = trace[-1].at_s, keys_of(next_due.chain)
        assert not rig.tiered.memory.holds(expected).all()
        rig.tiered.prefetch_returning()
        wait_until(lambda: rig.tiered.memory.holds(expected).all())


def test_a_short_write_budget_goes_to_blocks_that_are_read():
    """One prompt in four is a conversation, which shows by its length."""
    rng, ids, trace = random.Random(0), itertools.count(1), []
    for second in range(500):
        blocks = [next(ids) for _ in range(6 if second % 4 == 0 else 20)]
        trace.append(Request(512 * len(blocks), blocks, second))
        for turn in range(1, 4) if len(blocks) == 6 else ():
            blocks = [*blocks, next(ids), next(ids)]
            trace.append(Request(512 * len(blocks), blocks, second + 20 * turn + rng.random()))
    trace.sort(key=lambda request: request.at_s)
    in_order, by_demand = compare_on_budget(Simulation(trace, Fleet()), 64).values()
    assert by_demand.token_hit_rate > 1.2 * in_order.token_hit_rate


def converse(cache, sessions=12, turns=12):
    for turn, number in itertools.product(range(turns), range(sessions)):
        keys = chain(number, 30 + turn)
        checked_get(cache, keys[: cache.lookup(keys)], KIB)
        put(cache, keys, KIB)


def test_shards_add_up_what_they_learn(start_cluster):
    cluster = start_cluster()
    shards = [cluster.add(MIB) for _ in range(3)]
    cluster.settle(*shards)
    with kvstore.connect(shards[0].address, timeout_s=10) as cache:
        converse(cache, turns=30)
    with redis.Redis.from_url(cluster.redis_url) as shared:

        def reuses():
            return Evidence.unpack(shared.get("kvstore:reuse-1:") or b"").cell_hits.sum()

        # Each shard alone has seen a third of the 348 returns.
        wait_until(lambda: reuses() > 150)
        assert reuses() < 360
        shared.delete("kvstore:reuse-1:")
        wait_until(lambda: reuses() > 120)


def test_a_restart_keeps_what_was_learnt(start_shard, tmp_path):
    def reuses_after_a_run():
        shard = start_shard(MIB, "--disk", f"{tmp_path}:16MiB")
        with kvstore.connect(shard.address, timeout_s=10) as cache:
            converse(cache)
        stop(shard)
        packed = (tmp_path / "kvstore-reuse-1").read_bytes().partition(b"\n")[2]
        return Evidence.unpack(packed).cell_hits.sum()

    assert 1.5 * reuses_after_a_run() < reuses_after_a_run()


def test_one_block_and_many_get_the_same_density():
    now, model = [0.0], ReuseModel()
    memory = MemoryTier(64 * 400, HitDensityPolicy(lambda: now[0], model))
    for request in agents(300):
        now[0] = request.at_s
        serve(memory, request.chain)
    rng = np.random.default_rng(0)
    traits = history_traits(rng.integers(20, size=200), rng.uniform(-12, 20, 200))
    ages_s, held = 2 ** rng.uniform(-12, 20, 200), rng.random(200) < 0.5
    singly = list(map(model.density, traits.tolist(), ages_s.tolist(), held.tolist()))
    assert model.densities(traits, ages_s, held) == pytest.approx(singly)
    assert min(singly) >= 0


@pytest.mark.parametrize("damage", [lambda packed: packed[:-3], lambda packed: packed[1:]])
def test_damaged_evidence_is_none(damage):
    evidence = Evidence()
    evidence.prompts = 5
    assert Evidence.unpack(evidence.pack()).prompts == 5
    assert Evidence.unpack(damage(evidence.pack())).prompts == 0


def test_a_put_that_its_clients_bound_cuts_into_rounds_can_be_declined_too():
    now, declined = [0.0], 0
    memory = MemoryTier(64 * 100, HitDensityPolicy(lambda: now[0]))
    for request in agents(600, sessions=6):
        now[0], keys, sizes = request.at_s, keys_of(request.chain), np.full(len(request.chain), 64)
        is_over_bound = len(sizes) - memory.lookup(keys) > 50
        memory.release(memory.lease(keys, sizes, 1))
        memory.commit(room := memory.reserve(keys, sizes, b"", 1, client=1, use=PutUse(True)))
        declined += is_over_bound and room.declined_blocks > 0
    assert declined > 0

"""What the placement policy learns, and the simulator that shows it."""

import gzip
import itertools
import json
import random

import numpy as np
import pytest

from kvstore.analysis import POLICIES
from kvstore.analysis.baselines import Arc, Optimum
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.shard_model import keys_of
from kvstore.analysis.simulate import Simulation
from kvstore.analysis.trace import Request, read_trace
from kvstore.analysis.trace.lines import MAX_LINE_BYTES
from kvstore.base.prefix_lru import Lru, leading
from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.eviction.policy import Arrival, Cause, Use
from kvstore.store.memory_tier import MemoryTier
from kvstore_loadtest.eviction.bench import fleets_for, own_workload
from kvstore_loadtest.eviction.workloads import WORKLOADS
from kvstore_loadtest.redis_server import redis_program
from support import KIB, MIB, chain, command, need, ranking
from trace_time import tier_in_trace_time

LINES = ['{"input_length": 1000, "hash_ids": [7, 8]}', '{"input_length": 600, "hash_ids": [7, 9]}']
TRACE = [Request(1000, [1, 2]), Request(600, [1, 3])]


def simulation_of(chains, fleet=None):
    return Simulation([Request(512 * len(each), each) for each in chains], fleet or Fleet())


def store(policy, slot, **more):
    policy.admit([slot], [0], Arrival(keys_of([slot]), Cause.PUT, **more))
    policy.touch([slot])


@pytest.mark.parametrize("fleet", ["no caches", "kv", "round-robin"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_it_is_never_far_below_lru_and_well_above_it_behind_a_kv_router(workload, fleet):
    trace = own_workload(workload, 2000, seed=1)
    simulation = Simulation(trace, fleets_for(trace)[fleet])
    size = simulation.distinct_blocks // 20
    ours, lru = (simulation.run(name, size).token_hit_rate for name in ("placement", "lru"))
    assert ours > lru + (0.02 if fleet == "kv" else -0.005)


def test_lru_is_a_plain_lru_that_every_request_refreshes():
    trace = own_workload("retrieval", 1000)
    for fleet in fleets_for(trace).values():
        simulation, plain, hits = Simulation(trace, fleet), Lru(700), 0
        for step in simulation.steps:
            hits += 512 * leading(step.chain, plain, step.local_blocks)
            plain.store(step.chain)
        expected = hits / sum(request.tokens for request in trace)
        assert simulation.run("lru", 700) == (expected, plain.written_blocks)


def test_part_of_a_loop_stays_that_is_larger_than_the_tier():
    documents = [list(range(first, first + 10)) for first in range(1, 1500, 10)]
    simulation = simulation_of(documents * 10)
    assert simulation.run("lru", 1000).token_hit_rate == 0
    assert simulation.run("placement", 1000).token_hit_rate > 0.4


@pytest.mark.parametrize(("local_blocks", "wants_held"), [(4, False), (0, True)])
def test_it_finds_out_whether_prompts_follow_their_prefix(local_blocks, wants_held):
    """Prompts come again and again, at the replica that holds them or at another."""
    policy, rng, positions = HitDensityPolicy(), random.Random(0), np.arange(4)

    def use(number, local_blocks, new):
        keys = keys_of(range(4 * number, 4 * number + 4))
        return policy.use(Use(keys, positions, 4, local_blocks, 4, np.full(4, new)), positions * 0)

    for number in range(100):
        use(number, 0, True)
    # The tier is full of blocks that nobody holds, and that are read now and then.
    policy.admit(range(1, 101), [0] * 100, Arrival(keys_of(range(1000, 1100)), Cause.PUT))
    policy.touch(list(range(1, 101)))
    for turn in range(3000):
        use(rng.randrange(100), local_blocks, False)
        if turn % 10 == 0:
            policy.read([rng.randint(1, 100)])
    assert use(0, local_blocks, False).tolist() == [wants_held] * 4
    assert policy.drop(keys_of(range(4))).all()


def test_of_two_blocks_the_cheaper_to_recompute_for_each_byte_goes_first():
    policy = HitDensityPolicy()
    for slot, cost in ((1, 1e-9), (2, 1e-10), (3, 1e-8)):
        store(policy, slot, cost_per_byte=cost)
    assert ranking(policy, [1, 2, 3]) == [3, 1, 2]
    assert list(policy.victims()) == [2, 1, 3]


def test_a_block_on_its_way_to_disk_goes_last_but_waits_only_so_long():
    policy = HitDensityPolicy()
    store(policy, 1, unwritten=True)
    store(policy, 2, unwritten=True)
    store(policy, 3)
    policy.detach([2])
    assert sorted(itertools.islice(policy.victims(), 2)) == [2, 3]
    for slot in (4, 5):
        store(policy, slot, unwritten=True)
    assert next(policy.victims()) == 1


def test_small_blocks_that_were_popular_give_way_to_large_ones():
    pool, small = MemoryTier(16 * MIB, HitDensityPolicy()), b"".join(chain("small", 4096))
    sizes = np.full(4096, 4 * KIB)
    pool.commit(pool.reserve(small, sizes, b"", 1))
    for _ in range(5):
        pool.release(pool.lease(small, sizes, 1))
    large, size = chain("large", 12), np.array([MIB])
    for key in large * 20:
        pool.release(pool.lease(key, size, 1))
        pool.commit(pool.reserve(key, size, b"", 1))
    assert pool.holds(b"".join(large)).all()


def test_the_history_is_bounded_and_forgets_no_stored_or_held_block():
    pool, held = MemoryTier(64 * 50, policy := HitDensityPolicy()), b"".join(chain("held", 100))
    pool.note_held(held)
    for turn in range(1500):
        keys = keys_of(range(20 * turn, 20 * turn + 20))
        assert pool.commit(pool.reserve(keys, np.full(20, 64), b"", 1)) == 20
    assert len(policy._table) < 2 * 128 * 50
    assert policy._table.holders[policy._table.find(held)].all()
    assert len(list(policy.victims())) == 50


def test_parents_in_a_ring_cannot_keep_blocks_for_ever():
    policy, nowhere = HitDensityPolicy(), np.zeros(2, np.int64)
    for names in ([1, 2], [2, 1]):
        policy.use(Use(keys_of(names), np.arange(2), 2, 0, 0, nowhere != 0), nowhere)
    for slot in (1, 2):
        policy.admit([slot], [0], Arrival(keys_of([slot]), Cause.REPORTED))
        policy.touch([slot])
    assert sorted(policy.victims()) == [1, 2]


def test_arc_keeps_what_is_reused_through_a_scan_and_stays_within_its_size():
    hot, arc = [[block] for block in range(5)], Arc(10)
    steps = simulation_of(hot * 2 + [[block] for block in range(100, 200)] + hot).steps
    assert [arc.serve(step) for step in steps][-5:] == [1] * 5
    for step in simulation_of([[random.Random(n).randrange(30)] for n in range(2000)]).steps:
        arc.serve(step)
        assert sum(block in arc for block in range(200)) == 10


@pytest.mark.parametrize("seed", range(5))
def test_the_optimum_is_the_best_of_all_choices(seed):
    blocks = random.Random(seed).choices(range(5), k=14)
    best = {frozenset(): 0}
    for block in blocks:
        options = [
            (frozenset(kept), hits + (block in stored))
            for stored, hits in best.items()
            for kept in itertools.combinations(stored | {block}, min(2, len(stored | {block})))
        ]
        best = dict(sorted(options, key=lambda option: option[1]))
    steps = simulation_of([[block] for block in blocks]).steps
    assert sum(map(Optimum(2, steps).serve, steps)) == max(best.values())


@pytest.mark.parametrize(("fleet", "shards"), [("no caches", 1), ("kv", 1), ("kv", 2)])
def test_real_shards_give_the_simulators_hit_rate(fleet, shards):
    need(redis_program(), "redis-server")
    trace = own_workload("retrieval", 600)
    simulation = Simulation(trace, fleet := fleets_for(trace)[fleet], shards=shards)
    with tier_in_trace_time(500, fleet, shards, simulation.runs) as tier:
        real = simulation.run_on(tier)
    simulated, lru = (simulation.run(name, 500) for name in ("placement", "lru"))
    # Real shards share their evidence once a second, which is a large part of so short a replay.
    assert real.token_hit_rate == pytest.approx(simulated.token_hit_rate, abs=0.01 * shards)
    assert real.written_blocks == pytest.approx(simulated.written_blocks, rel=0.1 * shards)
    assert real.token_hit_rate > lru.token_hit_rate + 0.02


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\ufeff\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n").encode(),
        ("\ufeff" + "\n".join(LINES).upper().replace("1000", "1e3")).encode(),
        "\r".join(LINES).replace("600", '"600"').encode(),
        gzip.compress("\n".join(LINES).encode()),
    ],
    ids=["clean", "windows", "upper case", "quoted numbers", "gzip"],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "trace").write_bytes(content)
    assert read_trace(path) == TRACE


def test_an_id_behind_another_prefix_is_another_block(tmp_path):
    (path := tmp_path / "trace").write_text(LINES[0] + "\n" + LINES[0].replace("7, 8", "8, 8"))
    assert [request.chain for request in read_trace(path)] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"input_length": 5,', "not one JSON object"),
        (b"[1]", "expected an object"),
        (b'{"input_length": 5}', "hash_ids missing"),
        (b'{"input_length": -5, "hash_ids": []}', "whole number of tokens, not -5"),
        (b'{"input_length": NaN, "hash_ids": []}', "whole number of tokens, not nan"),
        (b'{"input_length": 5, "hash_ids": [[1]]}', "list of integers or strings"),
        (b"\xff\xfe{", "in UTF-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b" " * (MAX_LINE_BYTES + 9), "over the limit of 8 MiB", id="long"),
    ],
)
def test_a_bad_record_is_named_by_line_and_cause(tmp_path, line, cause):
    (path := tmp_path / "trace").write_bytes(LINES[0].encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=f"line 3: .*{cause}"):
        read_trace(path)


def test_the_command_sets_the_policies_side_by_side_and_plots_them(tmp_path):
    (path := tmp_path / "trace.gz").write_bytes(whole := gzip.compress("\n".join(LINES).encode()))
    flags = ["simulate", path, "--tier-blocks", 4]
    report = json.loads(command(*flags, "--json", "--plot", tmp_path / "rates.svg").stdout)
    assert (report["policy"], report["token_hit_rate"]) == ("placement", 512 / 1600)
    assert report["written_bytes"] == 3 * 512 * 256 * KIB
    assert tuple(report["policies"]) == tuple(report["curves"]) == POLICIES
    assert "lazy-lru" in (tmp_path / "rates.svg").read_text()
    assert "32.00%" in command(*flags, "--policy", "LRU", "--replicas", 2).stdout
    assert "ends in .svg" in command(*flags, "--plot", tmp_path / "rates.doc").stderr
    path.write_bytes(whole[:-12])
    assert "the gzip is damaged" in command(*flags).stderr


def test_the_lengths_show_the_size_of_a_block(tmp_path):
    """The second request shares 4 of its 100 blocks with the first."""
    chains = [list(range(100)), [*range(4), *range(200, 296)]]
    lines = [json.dumps({"input_length": 1600, "hash_ids": each}) for each in chains]
    (path := tmp_path / "trace").write_text("\n".join(lines))
    flags = ["simulate", path, "--tier-blocks", 500, "--policy", "lru", "--json"]
    report = json.loads(command(*flags).stdout)
    assert (report["block_tokens"], report["token_hit_rate"]) == (16, 0.02)
    path.write_text("\n".join(lines).replace("1600", "7000", 1))
    assert "shows no one size of block: give --block-tokens" in command(*flags).stderr


def test_the_times_of_qwen_bailian_are_in_seconds(tmp_path):
    record = {"timestamp": 61.5, "input_length": 30, "output_length": 9, "hash_ids": [4, 5]}
    lines = [json.dumps(record), json.dumps(record | {"chat_id": 1, "parent_chat_id": -1})]
    (path := tmp_path / "trace").write_text("\n".join(lines))
    assert [request[2:4] for request in read_trace(path)] == [(0.0615, 9), (61.5, 9)]

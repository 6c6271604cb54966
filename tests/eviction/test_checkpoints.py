"""A checkpoint and its prefix need each other: in the policies, the simulator and a real shard."""

import json
import random

import pytest

import kvstore
from kvstore.analysis.hybrid import Checkpoints
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.simulate import Simulation
from kvstore.analysis.trace import Request
from kvstore_loadtest.eviction.bench import own_workload
from support import KIB, chain, command, put
from trace_time import tier_in_trace_time

SIX = Checkpoints(6)


def conversations(requests):
    return own_workload("agents", requests, seed=1)


@pytest.mark.parametrize("policy", ["placement", "lru"])
def test_a_hit_needs_a_checkpoint_at_its_end(policy):
    """The second prompt leaves the first where there is none, and stores one for the third."""
    chains = [[1, 2, 3], [1, 2, 4], [1, 2, 5], [1, 2, 3, 6]]
    trace = [Request(512 * len(each), each) for each in chains]
    outcome = Simulation(trace, Fleet(), checkpoints=SIX).run(policy, 100)
    assert outcome == ((2 + 3) / 13, 6 + 5 * 6)


@pytest.mark.parametrize("policy", ["placement", "lru"])
@pytest.mark.parametrize("seed", range(2))
def test_a_shard_never_keeps_a_checkpoint_without_its_prefix(start_shard, policy, seed):
    chance, stored = random.Random(seed), []
    with kvstore.connect(start_shard(1024 * KIB, "--policy", policy).address) as cache:
        for number in range(60):
            prefix, pieces = chain(number, chance.randrange(1, 9)), chain(f"after {number}", 4)
            put(cache, prefix, 16 * KIB)
            put(cache, pieces, 16 * KIB, parent=prefix[-1], checkpoint=True)
            stored.append((prefix, pieces))
            found = [(cache.present(blocks), cache.present(own)) for blocks, own in stored]
            assert all(all(blocks) for blocks, own in found if any(own))
            # Only the checkpoint that is being evicted may be in part.
            assert sum(any(own) and not all(own) for _, own in found) <= 1
    assert sum(all(own) for _, own in found) in range(4, 13)


@pytest.mark.parametrize(("shards", "gain"), [(1, 0.005), (4, -0.005)])
def test_the_default_policy_beats_lru_on_one_shard_and_matches_it_in_a_cluster(shards, gain):
    simulation = Simulation(conversations(2000), Fleet(), shards=shards, checkpoints=SIX)
    size = simulation.distinct_blocks // 5
    ours, lru = (simulation.run(name, size).token_hit_rate for name in ("placement", "lru"))
    assert ours > lru + gain


def test_a_real_shard_hits_as_the_simulator_says():
    simulation = Simulation(conversations(400), Fleet(), checkpoints=SIX)
    with tier_in_trace_time(1024, Fleet()) as tier:
        real = simulation.run_hybrid_on(tier).token_hit_rate
    assert real == pytest.approx(simulation.run("placement", 1024).token_hit_rate, abs=0.01)
    assert 0 < real < simulation.run("placement", 100_000).token_hit_rate


def test_the_command(tmp_path):
    lines = [{"input_length": r.tokens, "hash_ids": r.chain} for r in conversations(400)]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def simulate(*flags):
        return command("simulate", trace, "--tier-blocks", 1000, "--json", *flags)

    weighed = ("--checkpoint-blocks", 6)
    rates = [
        json.loads(simulate("--policy", "lru", *flags).stdout)["token_hit_rate"]
        for flags in ((), weighed, (*weighed, "--checkpoint-every-block"))
    ]
    assert rates[0] > rates[1] > rates[2]
    assert "knows no checkpoints" in simulate(*weighed, "--policy", "arc").stderr
    assert "is not simulated" in simulate(*weighed, "--replica-blocks", 5).stderr
    assert "needs --checkpoint-blocks" in simulate("--checkpoint-every-block").stderr

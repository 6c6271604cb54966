"""Forecasts, recorded traces and each model's usage, from the traffic of real shards."""

import json
import re
import signal
import subprocess
from collections import defaultdict

import numpy as np
import pytest
import urllib3

import kvstore
from kvstore import TokenCause
from kvstore.analysis.forecast import curves
from kvstore.analysis.forecast.curves import forecast
from kvstore.analysis.forecast.sampling import SessionSampler
from kvstore.analysis.live_traffic import LivePrompt, LiveTraffic
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.simulate import Simulation
from kvstore.analysis.trace import Request, read_trace
from kvstore.base.arrays import hashes_of
from kvstore.base.labels import Clock
from kvstore.client.traffic import LookedUp, TrafficQueue
from kvstore.keys import part_keys
from kvstore.local import child_process, local_shard
from kvstore.shard.traffic_log import TrafficLog
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore_loadtest.eviction.workloads import generate
from support import KIB, KVSTORE, MIB, RawClient, chain, command, put, wait_until

SPACE = kvstore.Namespace("org/model", "r", "l", 4)
BLOCK_BYTES, TIER_BLOCKS = 4 * KIB, 1024
CHAINS = generate("retrieval", 400)


def serve(address, chains, **settings):
    """Plays chains as a plain client with two heads does, and returns its hit rate."""
    hit_keys = all_keys = 0
    with kvstore.connect(address, timeout_s=20, **settings) as cache:
        for blocks in chains:
            keys = part_keys(SPACE.keys(np.repeat(blocks, 4)), ["0", "1"])
            found = cache.lookup(keys)
            cache.get(keys[:found], [bytearray(BLOCK_BYTES // 2) for _ in range(found)])
            cache.put(keys, [bytes(BLOCK_BYTES // 2)] * len(keys))
            hit_keys, all_keys = hit_keys + found - found % 2, all_keys + len(keys)
    return hit_keys / all_keys


def real_hit_rate(scale):
    with local_shard(int(scale * TIER_BLOCKS) * BLOCK_BYTES, "--policy", "lru") as shard:
        return serve(shard.address, CHAINS)


def traffic_of(shard):
    return LiveTraffic(Address.parse(shard.address), Credentials(), None)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A shard that has served the chains while they were recorded. LRU does not depend on time."""
    trace = tmp_path_factory.mktemp("recording") / "trace.jsonl.gz"
    with local_shard(TIER_BLOCKS * BLOCK_BYTES, "--policy", "lru") as shard:
        record = [*KVSTORE, "trace", "record", shard.address, "--output", str(trace)]
        with child_process(record, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as recording:
            assert "Recording" in recording.stderr.readline()
            hit_rate = serve(shard.address, CHAINS)
            wait_until(lambda: len(list(traffic_of(shard).read())) == len(CHAINS))
            recording.send_signal(signal.SIGINT)
            assert recording.communicate(timeout=60)[0] == "Wrote 400 prompts.\n"
        yield shard, hit_rate, trace


def test_the_forecast_is_what_real_shards_of_other_sizes_give(served, tmp_path):
    shard, hit_rate, _ = served
    done = command("forecast", shard.address, "--json", "--plot", tmp_path / "plot.png")
    result = json.loads(done.stdout)
    rates = {
        each["bytes"] / (TIER_BLOCKS * BLOCK_BYTES): each["hit_rate"] for each in result["memory"]
    }
    assert list(rates) == [0.25, 0.5, 1, 2, 4, 8]
    assert result["measured_hit_rate"] == pytest.approx(hit_rate)
    real = [real_hit_rate(0.5), hit_rate, real_hit_rate(2)]
    assert [rates[0.5], rates[1], rates[2]] == pytest.approx(real, abs=0.005)
    assert real[2] - real[0] > 0.05
    assert result["disk"][0]["hit_rate"] == rates[2]
    assert (tmp_path / "plot.png").stat().st_size > 10 * KIB


def test_much_traffic_is_sampled_and_the_sizes_are_scaled_to_match(served, monkeypatch):
    traffic = traffic_of(served[0])
    whole = forecast(traffic_of(served[0]), in_parallel=False)
    monkeypatch.setattr(curves, "_MAX_REPLAYED_BYTES", traffic.size_bytes / 2)
    half = forecast(traffic, in_parallel=False)
    assert (half.sampled_share, half.prompts) == (0.5, pytest.approx(200, abs=40))
    assert [each.is_filled for each in half.memory] == [each.is_filled for each in whole.memory]


def test_a_log_that_has_wrapped_is_scored_only_after_a_warm_up(shard):
    served = pb.Served(hashes=np.arange(50, dtype="<u4").tobytes(), block_bytes=KIB)
    logs = [bytes(4 * MIB)] * 9
    logs += [pb.ServedLog(client=n, prompts=[served]).SerializeToString() for n in range(4)]
    with RawClient(shard, "tcp") as client:
        for log in logs:
            client.ask("news", heartbeat={"traffic": {"log": log}})
    traffic = traffic_of(shard)
    assert traffic.size_bytes < 32 * MIB
    traffic.size_bytes = 0  # The filler must not cause sampling.
    result = forecast(traffic, in_parallel=False)
    assert (result.prompts, result.memory[0].hit_rate) == (4, 1)


def test_the_table_and_the_metrics_have_it_too(served):
    shard, hit_rate, _ = served
    assert re.search(rf"4 MiB +{hit_rate:.1%} +now", command("forecast", shard.address).stdout)
    exporter = [*KVSTORE, "forecast", shard.address, "--metrics", "127.0.0.1:0"]
    with child_process(exporter, stdout=subprocess.PIPE) as process:
        url = process.stdout.readline().split()[-1]
        series = r'kvstore_forecast_hit_ratio{scale="1",tenant="",tier="memory"} (\S+)'
        found = wait_until(lambda: re.search(series, urllib3.request("GET", url).data.decode()), 60)
    assert float(found[1]) == pytest.approx(hit_rate, abs=0.005)


def test_a_recording_simulates_to_the_real_hit_rate_and_matches_no_key(served):
    _, hit_rate, path = served
    done = command("simulate", path, "--tier-blocks", TIER_BLOCKS, "--policy", "lru", "--json")
    assert json.loads(done.stdout)["token_hit_rate"] == pytest.approx(hit_rate, abs=0.005)
    assert [each.tokens for each in read_trace(path)] == [4 * len(each) for each in CHAINS]


def test_two_recordings_of_a_prompt_share_no_id_with_each_other_or_its_keys(shard, tmp_path):
    keys, paths = chain("secret", 5), [tmp_path / name for name in "ab"]
    record = [*KVSTORE, "trace", "record", shard.address, "--for", "1h", "--output"]
    with (
        child_process([*record, str(paths[0])], stderr=subprocess.PIPE) as first,
        child_process([*record, str(paths[1])], stderr=subprocess.PIPE) as second,
    ):
        assert all("Recording" in each.stderr.readline() for each in (first, second))
        with kvstore.connect(shard.address, timeout_s=20) as cache:
            cache.lookup(keys)
            cache.lookup(keys[2:], is_prompt=False)
            wait_until(lambda: all(path.stat().st_size for path in paths))
    ids = [each for path in paths for each in json.loads(path.read_text())["hash_ids"]]
    hashes = hashes_of(b"".join(keys)).astype(np.uint32).tolist()
    assert len({each % 2**32 for each in ids} | set(hashes)) == 15


def test_status_and_top_count_each_models_tokens_under_a_name_that_purge_takes(start_cluster):
    cluster = start_cluster()
    shards = [cluster.add(8 * MIB, "--metrics", "127.0.0.1:0") for _ in "ab"]
    cluster.settle(*shards)
    address, other = shards[0].address, kvstore.Namespace('b"{x}', "r", "l", 16)
    serve(address, [[1, 2, 3], [1, 2, 3, 4, 5]])
    with (
        kvstore.connect(address, timeout_s=20) as cache,
        cache.replica("engine", other, block_bytes=KIB) as replica,
    ):
        put(cache, keys := other.keys(range(64)), KIB)
        replica.account(keys, {TokenCause.DISK: 48, TokenCause.PURGED: 16})
        wait_until(lambda: len(list(traffic_of(shards[0]).read())) == 3)
    models = json.loads(command("status", address, "--json").stdout)["usage_by_model"]
    assert [list(each.values()) for each in models] == [
        ["org/model", {"memory": 20 * KIB}, 20, 32, 12, {}],
        ['b"{x}', {"memory": 4 * KIB}, 64, 64, 48, {"disk": 48, "purged": 16}],
    ]
    for said in (command("status", address), command("top", address, "--interval", "0.01")):
        assert re.search(r"org/model +20 KiB +20 +32 +38%", said.stdout)
        assert re.search(r"Tokens hit +disk 75.0%\s+Computed +purged 25.0%", said.stdout)
    urls = [re.search(r"http://\S+/metrics", shard.banner)[0] for shard in shards]
    pages = "".join(urllib3.request("GET", url).data.decode() for url in urls)
    assert r'kvstore_prompt_tokens_total{cause="purged",model="b\"{x}"} 16.0' in pages
    assert forecast(traffic_of(shards[1]), in_parallel=False).prompts == 3
    assert command("purge", address, "--model", models[1]["name"]).returncode == 0


def test_an_engines_own_cache_is_part_of_the_forecast(shard):
    prompts = [SPACE.keys(range(first, first + 40)) for first in (0, 100)] * 10
    with kvstore.connect(shard.address, timeout_s=20) as cache:
        with cache.replica("engine", SPACE, block_bytes=64 * MIB) as replica:
            for keys in prompts:
                replica.account(keys, {TokenCause.NEW: 40}, engine_blocks=20)
        wait_until(lambda: len(list(traffic_of(shard).read())) == 20)
    # The tier has room for one block, and the engine for both prompts.
    assert forecast(traffic_of(shard), in_parallel=False).memory[0].hit_rate == 0.9


def test_a_tenant_sees_only_its_own_traffic(tmp_path):
    (tenants := tmp_path / "t.toml").write_text('[a]\ntoken = "of-a"\n[b]\ntoken = "of-b"\n')
    with local_shard(8 * MIB, "--tenants", tenants, "--admin-token", "of-admin") as shard:
        serve(shard.address, [[1, 2], [1, 2]], token="of-a")

        def ask(*flags):
            done = command("forecast", shard.address, *flags)
            return done.stdout + done.stderr

        wait_until(lambda: "hit 50.0%" in ask("--admin-token", "of-admin", "--tenant", "a"))
        assert "no prompt yet" in ask("--token", "of-b")
        assert "no tenant 'a'" in ask("--token", "of-b", "--tenant", "a")
        assert "give --tenant one of a, b" in ask("--admin-token", "of-admin")
        assert "org/model" not in command("status", shard.address, "--token", "of-b").stdout


def test_a_batch_that_arrives_late_keeps_its_prompts_before_the_next_ones(shard):
    with RawClient(shard, "tcp") as client:
        for made_at_us, age_us in ((1_000_000, 1), (1_900_000, 899_999)):
            served = {"tokens": 1, "age_us": age_us}
            log = pb.ServedLog(client=7, made_at_us=made_at_us, prompts=[served])
            client.ask("news", heartbeat={"traffic": {"log": log.SerializeToString()}})
    first, second = traffic_of(shard).read()
    assert second.at_us - first.at_us == 2


def test_batches_that_make_no_sense_are_passed_over(shard):
    odd = pb.ServedLog(prompts=[{"hashes": b"abc", "tokens": 5}, {"tokens": 1 << 60}, {}])
    with RawClient(shard, "tcp") as client:
        for log in (b"\xff\xff", odd.SerializeToString()):
            models = [{"name": "a\nb", "prompt_tokens": 2**64 - 1, "tokens_by_cause": {"x": 1}}]
            client.ask("news", heartbeat={"traffic": {"log": log, "models": models}})
    assert "no prompt yet" in command("forecast", shard.address).stderr
    assert command("status", shard.address).returncode == 0


def test_the_queue_and_the_log_are_bounded_and_say_what_they_lost():
    queue, log = TrafficQueue(), TrafficLog(MIB, Clock(), "lru")
    for _ in range(5000):
        queue.add(LookedUp(0.0, bytes(16 * 16), 0, b"", b""))
    batch = queue.take()
    assert pb.ServedLog.FromString(batch.log).left_out_prompts == 5000 - 4096
    for _ in range(10):
        log.add(batch)
    reply = log.read(0)
    assert reply.size_bytes <= MIB
    assert (reply.first_batch > 0, reply.first_batch + len(reply.batches)) == (True, 10)


def live(blocks):
    hashes = np.array(blocks, "<u4").tobytes()
    return LivePrompt(0, len(blocks), 1, pb.Served(hashes=hashes))


def test_sessions_are_sampled_whole_behind_one_system_prompt():
    sampler, picks = SessionSampler(0.25), defaultdict(set)
    for turn in range(1, 9):
        for session in range(1, 401):
            own = [session * 1000 + block for block in range(2 * turn - 1)]
            # The last block is rewritten by the next turn.
            picks[session].add(sampler.picks(live([*range(20), *own, session * 1000 + 900 + turn])))
    assert all(len(each) == 1 for each in picks.values())
    assert sum(True in each for each in picks.values()) == pytest.approx(100, abs=5)


def test_a_sample_of_sessions_forecasts_what_all_of_them_give():
    chains = generate("agents", 6000)

    def hit_rate(share):
        sampler = SessionSampler(share)
        trace = [Request(len(c), [b + 1 for b in c]) for c in chains if sampler.picks(live(c))]
        return Simulation(trace, Fleet(), 1).run("lru", round(3000 * share)).token_hit_rate

    assert 0.4 < hit_rate(1) < 0.9
    assert hit_rate(0.5) == pytest.approx(hit_rate(1), abs=0.04)

"""Real shards and a real Redis. Those that change the cluster do so under steady traffic."""

import json
import random
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import redis

import kvstore
from kvstore.local import await_written, child_process
from kvstore_loadtest.cluster import bench
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.cluster.traffic import Traffic
from kvstore_loadtest.redis_server import free_address, redis_program, redis_server
from support import (
    KIB,
    KVSTORE,
    MIB,
    RawClient,
    assert_on_both_sides_of_a_fork,
    chain,
    checked_get,
    command,
    freeze,
    is_gone,
    need,
    put,
    refusal,
    script,
    status,
    stop,
    troubles,
    wait_until,
)

MEMORY = 32 * MIB
# For a busy machine. What these tests must catch is a wait with no end.
SLACK_S = 1.5
pytestmark = pytest.mark.late_shards


@pytest.fixture(scope="module")
def three():
    need(redis_program(), "redis-server")
    with LocalCluster() as cluster:
        cluster.settle(*(shards := [cluster.add(size) for size in (MEMORY, MEMORY, 2 * MEMORY)]))
        yield shards
        wait_until(lambda: not any(p.leases or p.reservations for p in pools(shards)))


def pools(shards):
    return [status(shard).pool for shard in shards]


def blocks(shards):
    return [pool.blocks for pool in pools(shards)]


def settled(cluster, count, *flags):
    cluster.settle(*(shards := [cluster.add(MEMORY, *flags) for _ in range(count)]))
    return shards


def connect(shard, *arguments):
    return kvstore.connect(shard.address, *arguments, timeout_s=10)


def test_a_chain_spreads_by_weight_and_reads_whole_from_any_shard(three, transport):
    keys, before = chain(transport, 2000), blocks(three)
    with connect(three[0], transport) as writer, connect(three[2], transport) as reader:
        assert put(writer, keys, 100) == 2000
        longer = keys + chain("more", 5)
        assert reader.lookup(longer) == checked_get(reader, longer, 100) == 2000
        assert reader.transport == transport
        assert reader.lookup([]) == reader.get([], []) == reader.put([], []) == 0
    gained = [now - then for now, then in zip(blocks(three), before, strict=True)]
    assert sum(gained) == 2000
    assert gained == pytest.approx([500, 500, 1000], rel=0.2)


def test_counts_stop_at_the_first_hole_and_mistakes_raise(three):
    keys = chain("holed", 40)
    with connect(three[0]) as cache:
        put(cache, keys[:17] + keys[18:], 100)
        assert cache.lookup(keys) == checked_get(cache, keys, 100) == 17
        with pytest.raises(ValueError, match=r"buffer 9 has 5 bytes.* 100"):
            cache.get(keys[:17], [bytearray(5 if at == 9 else 100) for at in range(17)])
        written = sum(pool.stored_blocks for pool in pools(three))
        assert put(cache, keys, 100) == checked_get(cache, keys, 100) == 40
        assert sum(pool.stored_blocks for pool in pools(three)) == written + 1


def test_any_of_several_addresses_or_of_a_names_will_do(three, monkeypatch):
    keys = chain("found", 30)
    with connect(three[0]) as cache:
        put(cache, keys, 100)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        seeds = [f"127.0.0.1:{silent.getsockname()[1]}", str(free_address()), three[1].address]
        for address in (seeds, " , ".join(seeds)):
            with kvstore.connect(address, timeout_s=3) as cache:
                assert checked_get(cache, keys, 100) == 30

    resolve = socket.getaddrinfo

    def with_a_name_for_all(host, *more, **named):
        hosts = ["127.0.0.3", "127.0.0.1", "127.0.0.4"] if host == "shards.test" else [host]
        return [found for each in hosts for found in resolve(each, *more, **named)]

    monkeypatch.setattr(socket, "getaddrinfo", with_a_name_for_all)
    with kvstore.connect(three[0].address.replace("127.0.0.1", "shards.test")) as cache:
        wait_until(lambda: checked_get(cache, keys, 100) == 30)


def test_a_cluster_client_works_on_both_sides_of_a_fork(three):
    def work(name):
        return put(cache, chain(name, 50), 99) == checked_get(cache, chain(name, 50), 99) == 50

    with connect(three[0]) as cache:
        assert_on_both_sides_of_a_fork(work)


def test_a_hot_block_is_served_by_every_shard(three):
    with connect(three[0]) as cache:
        put(cache, hot := chain("hot", 1), KIB)
        before = [pool.get_hit_blocks for pool in pools(three)]

        def all_serve_it():
            assert all(checked_get(cache, hot, KIB) for _ in range(50))
            return all(p.get_hit_blocks > n for p, n in zip(pools(three), before, strict=True))

        wait_until(all_serve_it)


def test_status_shows_the_whole_cluster(three):
    table = command("status", three[0].address, COLUMNS="120").stdout
    assert all(re.search(rf"{shard.address} +up +shm +\d+% of", table) for shard in three)
    shards = json.loads(command("status", three[1].address, "--json").stdout)["shards"]
    assert sorted(each["pool"]["blocks"] for each in shards) == sorted(blocks(three))


def test_a_chain_stored_in_many_calls_is_evicted_from_its_tail(start_cluster):
    cluster = start_cluster()
    cluster.settle(*(shards := [cluster.add(100 * KIB, "--id", name) for name in "abc"]))
    keys = chain("long", 200)
    with connect(shards[0]) as cache:
        for first in range(0, 200, 4):
            put(cache, keys[first : first + 4], KIB, parent=keys[first - 1] if first else None)
        put(cache, chain("other", 150), KIB)
        assert 70 < cache.lookup(keys) < 200


def test_scaling_from_3_to_4_to_2_keeps_the_hits(start_cluster):
    shards = settled(cluster := start_cluster(), 3)
    with connect(shards[0]) as cache, Traffic(cache, 150, timeout_s=10) as traffic:
        shards.append(cluster.add(MEMORY))
        cluster.settle(*shards)
        sent = sum(status(shard).cluster.handoff_sent_blocks for shard in shards)
        assert 0 < sent < 1.2 * len(traffic.chains) * 16 / 4
        # Those that handed a block off let go of it.
        wait_until(lambda: sum(blocks(shards)) == 16 * len(traffic.chains))
        for shard in shards[:2]:
            report = json.loads(command("drain", shard.address, "--json").stdout)
            assert (report["sent_blocks"] > 0, status(shard).pool.blocks) == (True, 0)
            stop(shard)
        cluster.settle(*shards[2:])
        tally = traffic.take_tally()
        assert tally.hit_rate >= 0.99
        assert tally.stored_blocks == tally.offered_blocks
        assert traffic.kept_share() == 1


def test_a_rolling_restart_keeps_the_hits(start_cluster):
    cluster = start_cluster()
    cluster.settle(*(shards := [cluster.add(MEMORY, "--id", name) for name in "abc"]))
    with connect(shards[0]) as cache, Traffic(cache, 150, timeout_s=10) as traffic:
        bench.restart_in_turn(cluster, shards, MEMORY)
        assert traffic.take_tally().hit_rate >= 0.95
        assert traffic.kept_share() >= 0.95


def test_a_slow_hand_off_sends_the_most_valuable_first_and_hides_nothing(start_cluster, tmp_path):
    cluster = start_cluster("--handoff-rate", "150KiB")
    old = cluster.add(MIB, "--disk", f"{tmp_path}:16MiB", "--id", "old")
    chains = [chain(name, 10) for name in range(12)]
    with connect(old) as cache:
        for keys in chains:
            put(cache, keys, 20 * KIB)
            await_written(old)
        started, new = time.monotonic(), cluster.add(17 * MIB, "--id", "new")
        wait_until(lambda: status(new).pool.blocks >= 15)
        with RawClient(new, "tcp") as raw:
            oldest, newest = (
                sum(raw.ask("probed", probe={"other_keys": b"".join(some[0] + some[1])}).present)
                for some in (chains[:2], chains[-2:])
            )
        assert (oldest, newest > 0) == (0, True)
        wait_until(lambda: len(cache._view.topology.members) == 2)
        assert [cache.lookup(keys) for keys in chains] == [10] * 12
        cluster.settle(old, new)
        assert time.monotonic() - started > status(old).cluster.handoff_sent_bytes / (160 * KIB)
        assert status(new).pool.blocks > 40
        assert [checked_get(cache, keys, 20 * KIB) for keys in chains] == [10] * 12


@pytest.mark.parametrize("copies", [1, 2])
def test_a_killed_shard(start_cluster, copies):
    cluster = start_cluster("--copies", str(copies))
    cluster.settle(*(shards := [cluster.add(MEMORY, "--zone", zone) for zone in "aab"]))
    with kvstore.connect(shards[0].address) as cache:
        with Traffic(cache, 100) as traffic:
            if copies == 2:  # the other zone has one shard
                assert blocks(shards)[2] >= 1600
            shards[0].process.kill()
            cluster.settle(*shards[1:])
            tally = traffic.take_tally()
        assert tally.most_late_s < SLACK_S
        assert tally.stored_blocks >= 0.95 * tally.offered_blocks
        assert tally.hit_rate >= 0.99 if copies == 2 else tally.hit_rate < 0.8
        if copies == 2:  # and the lost copies have been made anew
            shards[2].process.kill()
            assert traffic.kept_share() == 1
        assert re.search(
            rf"{shards[0].address} +a +down",
            command("status", shards[1].address, COLUMNS="120").stdout,
        )


def test_the_second_copy_of_a_block_that_is_read_does_not_age(start_cluster):
    cluster = start_cluster("--copies", "2")
    cluster.settle(*(shards := [cluster.add(400 * KIB) for _ in range(2)]))
    keys = chain("read", 80)
    with connect(shards[0]) as cache:
        put(cache, keys, KIB)
        for turn in range(12):
            for key in chain(turn, 60):
                put(cache, [key], KIB)
            assert checked_get(cache, keys, KIB) == 80
    for shard in shards:
        with RawClient(shard, "tcp") as raw:
            wait_until(lambda: raw.ask("lookup", lookup={"keys": b"".join(keys)}).count == 80)


def test_a_frozen_shard_is_passed_over_and_gets_its_keys_back(start_cluster):
    shards = settled(cluster := start_cluster("--copies", "2"), 3)
    with kvstore.connect(shards[0].address) as cache:
        with Traffic(cache, 100) as traffic:
            freeze(shards[0].process)
            cluster.settle(*shards[1:])
            tally = traffic.take_tally()
            shards[0].process.send_signal(signal.SIGCONT)
            cluster.settle(*shards)
        assert troubles(shards[0].address, "timeout") >= 1
        assert (tally.most_late_s < SLACK_S, tally.hit_rate > 0.95) == (True, True)
        assert tally.stored_blocks > 0
        assert traffic.kept_share() == 1


def test_redis_down_and_back_empty_moves_nothing(start_cluster):
    shards = settled(cluster := start_cluster(), 3)
    with connect(shards[0]) as cache, Traffic(cache, 100, timeout_s=10) as traffic:
        cluster.stop_redis()
        wait_until(lambda: status(shards[0]).cluster.redis_failures > 12)  # past DOWN_AFTER_S
        assert "Redis is out of reach" in command("drain", shards[0].address).stderr
        with connect(shards[1]) as newcomer:
            assert newcomer.lookup(traffic.chains[0]) == 16
        late = cluster.add(MEMORY)
        cluster.start_redis()
        cluster.settle(*shards, late)
        tally = traffic.take_tally()
        assert (tally.hit_rate, tally.stored_blocks) == (1, tally.offered_blocks)
    sent = sum(status(shard).cluster.handoff_sent_blocks for shard in shards)
    assert 0 < sent <= status(late).pool.stored_blocks


def test_a_partition_between_network_namespaces():
    isolate = ["unshare", "--net", "--map-root-user"]
    trial = subprocess.run([*isolate, "ip", "link"], capture_output=True)
    need(trial.returncode == 0 and redis_program(), "network namespaces, iproute2 and Redis")
    scenario = [*isolate, *script(Path(__file__).with_name("partition.py"))]
    with child_process(scenario, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        printed = process.communicate(timeout=200)[0]
    assert process.returncode == 0, printed


def test_a_shard_keeps_its_id_and_its_keys_at_a_new_address(start_cluster, tmp_path):
    cluster = start_cluster("--no-spare")
    flags = [("--disk", f"{tmp_path}/{name}:16MiB") for name in "ab"]
    cluster.settle(*(shards := [cluster.add(MEMORY, *each) for each in flags]))
    ids = [status(shard).cluster.id for shard in shards]
    with connect(shards[0]) as cache:
        put(cache, keys := chain("a", 100), KIB)
        for index, shard in enumerate(shards):
            await_written(shard)
            stop(shard, signal.SIGKILL)
            shards[index] = cluster.add(MEMORY, *flags[index])
            wait_until(lambda: checked_get(cache, keys, KIB) == 100)
    assert [status(shard).cluster.id for shard in shards] == ids


def test_a_client_finds_a_cluster_again_by_the_address_that_it_was_given(start_cluster):
    cluster = start_cluster()
    seed, other = settled(cluster, 2)
    with connect(seed) as cache:
        bench.drain(seed)
        wait_until(lambda: len(cache._view.topology.members) == 1)
        assert "no other shard may take" in command("drain", other.address).stderr
        successor = cluster.add(MEMORY)
        stop(other, signal.SIGKILL)
        wait_until(lambda: put(cache, chain("a", 20), KIB) == status(successor).pool.blocks == 20)


def test_of_two_shards_with_one_id_the_older_stays_out(start_cluster, capfd):
    cluster = start_cluster("--id", "twin")
    older, newer = cluster.add(MEMORY), cluster.add(MEMORY)
    wait_until(lambda: [each.address for each in status(older).cluster.live] == [newer.address])
    assert "give each its own --id" in capfd.readouterr().err


def test_what_else_is_in_redis_does_no_harm(start_cluster):
    cluster = start_cluster()
    with redis.Redis.from_url(cluster.redis_url) as client:
        client.hset("kvstore:shards", mapping={"a": b"\xff" * 9, "b": b""})
        client.zadd("kvstore:purges", {"no purge": 5})
    cluster.settle(cluster.add(MEMORY))


def test_a_wrong_password_or_url_stops_the_start_and_is_not_shown(start_shard):
    need(redis_program(), "redis-server")
    with redis_server(free_address(), "--requirepass", "hunter2") as address:
        shard = start_shard(MIB, "--redis", f"redis://:hunter2@{address}")
        messages = [refusal("--redis", url) for url in (f"redis://:hunter3@{address}", "hunter2")]
    assert ("refuses us" in messages[0], "must be like" in messages[1]) == (True, True)
    assert "hunter" not in shard.banner + "".join(messages)
    assert "in no cluster" in command("drain", start_shard().address).stderr


def test_a_shared_system_prompt_does_not_overload_its_shard():
    need(redis_program(), "redis-server")
    rng, talks = random.Random(0), [[0, *range(4 * n + 1, 4 * n + 5)] for n in range(400)]
    held, served = bench.measure_balance([rng.choice(talks) for _ in range(4000)], 4).values()
    assert held < 1.15
    assert served < 1.35  # without hot copies, (1 + 4 / 4) / (5 / 4) = 1.6


def test_the_local_cluster_serves_and_leaves_nothing():
    need(redis_program(), "redis-server")
    arguments = [*KVSTORE, "cluster", "--memory", "8MiB", "--listen", "127.0.0.1:0"]
    with child_process(arguments, stdout=subprocess.PIPE) as process:
        line = next(line for line in process.stdout if line.startswith("Connect"))
        with kvstore.connect(re.search(r"to (\S+),", line)[1], timeout_s=10) as cache:
            assert put(cache, chain("a", 200), 64 * KIB) == 200
        children = psutil.Process(process.pid).children()
        process.terminate()
        assert (len(children), process.wait(20)) == (4, 0)
    wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize(("text", "cause"), [("\n", "no request"), ("\n[]", "line 2")])
def test_a_bad_trace_is_named(tmp_path, text, cause):
    (trace := tmp_path / "trace").write_text(text)
    assert cause in command("bench-cluster", "--trace", trace).stderr

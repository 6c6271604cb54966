"""Real shards with the connector's keys: where runs go, and what a lost or late shard costs."""

import pickle
import signal
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

import kvstore
from kvstore.client.shard_client import ShardClient
from kvstore.local import local_shard
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.cluster.prompts import (
    await_protected,
    block_keys,
    loaded_share,
    prompt_keys,
    store,
)
from kvstore_loadtest.cluster.survival import DiskCluster
from kvstore_loadtest.redis_server import redis_program
from support import KIB, MIB, freeze, need, status, troubles, wait_until

PROMPTS = [*(prompt_keys(8000, seed) for seed in range(12)), prompt_keys(100_000, "long")]
PIECES = sum(map(len, PROMPTS))
pytestmark = pytest.mark.late_shards


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    need(redis_program(), "redis-server")
    with LocalCluster() as cluster:
        fleet = DiskCluster(cluster, tmp_path_factory.mktemp("disks"), 8)
        with kvstore.connect(fleet.shards[0].address, timeout_s=10) as cache:
            fleet.store(cache, PROMPTS, 256)
            fleet.in_memory = sum(status(shard).pool.blocks for shard in fleet.shards)
            fleet.on_disk = sum(disk.blocks for disk in fleet.disks())
        yield fleet


@pytest.fixture
def cache(eight):
    with kvstore.connect(eight.shards[0].address, timeout_s=10) as client:
        yield client


def test_spare_copies_take_disk_and_no_memory(eight):
    assert (eight.in_memory, eight.on_disk) == (PIECES, 2 * PIECES)


def test_a_prompt_touches_as_many_shards_as_it_has_runs(eight, cache):
    def shards_asked(call):
        with patch.object(ShardClient, "ask", autospec=True, side_effect=ShardClient.ask) as ask:
            call()
        return len({each.args[0] for each in ask.call_args_list})

    cache._view.usual_wait_s = lambda: 10  # A busy machine must not make it ask others.
    assert shards_asked(lambda: cache.lookup(PROMPTS[0][:32])) == 1
    assert 2 <= shards_asked(lambda: cache.lookup(PROMPTS[0])) <= 6
    assert shards_asked(lambda: cache.lookup(PROMPTS[-1])) == 8
    # A miss also asks the spare's shard, and the two that the key itself would have gone to.
    assert shards_asked(lambda: cache.lookup(prompt_keys(512, "new"))) <= 4


def test_a_lookup_waits_for_every_late_shard_that_its_prefix_needs(cache):
    with patch.object(ShardClient, "is_late", True):
        assert cache.lookup(PROMPTS[-1]) == len(PROMPTS[-1])


@pytest.mark.parametrize(("put_as", "get_as"), [(bytes, None), (None, bytes)])
def test_plain_bytes_and_keys_with_runs_find_each_others_blocks(cache, put_as, get_as):
    keys = prompt_keys(8000, put_as)
    store(cache, list(map(put_as, keys)) if put_as else keys)
    asked = list(map(get_as, keys)) if get_as else pickle.loads(pickle.dumps(keys))
    assert loaded_share(cache, [asked]) == 1
    assert cache.present([*block_keys(128, "new"), *asked]) == [False] + [True] * len(keys)


@pytest.mark.parametrize("by", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_one_shard_of_eight_is_lost_and_every_token_loads(eight, by):
    with kvstore.connect(eight.shards[0].address, timeout_s=6) as cache:
        with eight.away(3, by):
            assert loaded_share(cache, PROMPTS) == 1
            store(cache, meanwhile := prompt_keys(20_000, by))
        assert loaded_share(cache, [*PROMPTS, meanwhile]) == 1


def test_a_late_shard_is_not_waited_for_and_is_used_again_once_it_answers(eight):
    late = eight.shards[5]
    with kvstore.connect(eight.shards[0].address, timeout_s=600) as cache:
        freeze(late.process)
        try:
            assert loaded_share(cache, PROMPTS) == 1  # A wait for it would outlast the test.
        finally:
            late.process.send_signal(signal.SIGCONT)
        assert troubles(late.address, "late") >= 1
        before = status(late).pool.get_hit_blocks
        wait_until(
            lambda: loaded_share(cache, PROMPTS) and status(late).pool.get_hit_blocks > before
        )


def test_a_thread_that_outlives_the_main_one_still_gets_counts(eight):
    program = f"""if True:
        import threading, kvstore
        from kvstore_loadtest.cluster.prompts import loaded_share, prompt_keys
        cache = kvstore.connect({eight.shards[0].address!r}, timeout_s=10)
        def late():
            threading.main_thread().join()
            print(loaded_share(cache, [prompt_keys(8000, 0)]))
        threading.Thread(target=late).start()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (float(done.stdout), done.stderr) == (1, b"")


def test_a_rolling_restart_with_full_disks_evicts_nothing(start_cluster, tmp_path):
    fleet = DiskCluster(start_cluster(), tmp_path, 3, 32 * MIB)
    with kvstore.connect(fleet.shards[0].address, timeout_s=10) as cache:
        prompts = fleet.fill(cache, 0.8, 4 * KIB)
        for index in range(3):
            with fleet.away(index, signal.SIGTERM):
                assert loaded_share(cache, prompts, 4 * KIB) >= 0.99
        assert loaded_share(cache, prompts, 4 * KIB) >= 0.99


def test_late_spare_copies_take_only_free_room_and_give_it_up_first(start_cluster, tmp_path):
    cluster, prompts = start_cluster(), [prompt_keys(2000, seed) for seed in range(70)]
    flags = [("--id", name, "--disk", f"{tmp_path}/{name}:32MiB") for name in "ab"]
    cluster.settle(*(shards := [cluster.add(4 * MIB, "--no-spare", *each) for each in flags]))
    with kvstore.connect(shards[0].address, timeout_s=10) as cache:
        for keys in prompts[:60]:
            store(cache, keys, 4 * KIB)
            await_protected(cluster, shards)
    for shard in shards:
        shard.process.kill()
        shard.process.wait()
    cluster.settle(*(shards := [cluster.add(4 * MIB, *each) for each in flags]))
    disks = [status(shard).tiers[0] for shard in shards]
    assert all(0.8 < disk.used_bytes / disk.capacity_bytes < 0.92 for disk in disks)
    with kvstore.connect(shards[0].address, timeout_s=10) as cache:
        for keys in prompts[60:]:
            store(cache, keys, 4 * KIB)
            await_protected(cluster, shards)
        assert sum(status(shard).tiers[0].evicted_blocks for shard in shards) > 0
        assert loaded_share(cache, prompts, 4 * KIB) == 1


def test_a_lone_shards_runs_are_handed_off_whole_from_its_disk(start_cluster, tmp_path):
    flags = ["--id", "first", "--disk", f"{tmp_path}:64MiB"]
    with local_shard(4 * MIB, *flags) as alone, kvstore.connect(alone.address) as cache:
        store(cache, PROMPTS[-1])
        alone.process.terminate()
        alone.process.wait()
    cluster = start_cluster()
    cluster.settle(cluster.add(4 * MIB, *flags), second := cluster.add(64 * MIB))
    with kvstore.connect(second.address, timeout_s=10) as cache:
        shards, keys = cache._view.live_shards(None), PROMPTS[-1]
        owned = shards.split_by_owner(np.frombuffer(b"".join(keys), "V16"), shards.runs_of(keys))
        [moved] = [at for shard, at in owned.items() if str(shard.address) == second.address]
        assert status(second).pool.blocks == len(moved)
        assert loaded_share(cache, [keys]) == 1

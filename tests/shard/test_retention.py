"""Pins, expiry, purges by salt and prefetches, on real shards."""

import json
import signal
import time

import pytest

import kvstore
from kvstore.local import await_written
from support import KIB, MIB, chain, checked_get, command, payload, put, status, stop, wait_until

SIZE = 16 * KIB
SPACE = kvstore.Namespace("org/model", "1", "bf16", 512)


def keys_of(salt, blocks=24):
    return SPACE.keys(range(512 * blocks), salt)


def scan(cache, size_bytes, *shards):
    for number in range(size_bytes // (16 * SIZE)):
        put(cache, chain(f"scan {number} {time.monotonic()}", 16), SIZE)
        for shard in shards:
            await_written(shard)


def in_files(folder, keys):
    try:
        content = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    except FileNotFoundError:  # A segment went just now.
        return in_files(folder, keys)
    return sum(payload(key, 64) in content for key in keys)


def connect(shard):
    return kvstore.connect(shard.address, timeout_s=10)


@pytest.mark.parametrize("policy", ["placement", "lru"])
def test_a_pin_outlasts_a_scan_and_a_shared_prefix_outlasts_one_of_its_pins(start_shard, policy):
    shard, system = start_shard(2 * MIB, "--policy", policy), chain("system", 8)
    a, b = system + chain("a", 8), system + chain("b", 8)
    with connect(shard) as cache:
        put(cache, a, SIZE), put(cache, b, SIZE)
        assert [cache.pin(keys + chain(keys, 2), 600) for keys in (a, b)] == [16, 16]
        assert status(shard).pool.pinned_bytes == 24 * SIZE
        scan(cache, 20 * MIB)
        assert [checked_get(cache, keys, SIZE) for keys in (a, b)] == [16, 16]
        cache.unpin(a + chain(a, 2))
        assert status(shard).pool.pinned_blocks == 16
        assert put(cache, chain("all the rest", 128), SIZE) == 128 - 16
        assert [cache.lookup(keys) for keys in (a, b)] == [8, 16]


def test_pins_are_bounded_and_expire(start_shard):
    shard, keys = start_shard(MIB), chain("long", 48)
    with connect(shard) as cache:
        put(cache, keys, SIZE)
        assert cache.pin(keys, 0.3) == 32
        assert status(shard).pool.refused_pin_blocks == 16
        wait_until(lambda: not status(shard).pool.pinned_blocks)
        assert put(cache, chain("other", 64), SIZE) == 64
        assert cache.pin(keys, 60) == 0
        for seconds in (0, -1, float("nan"), 1e9):
            with pytest.raises(ValueError, match="seconds must be over 0 and at most"):
                cache.pin(keys, seconds)


@pytest.mark.parametrize("by", [signal.SIGTERM, signal.SIGKILL])
def test_a_pin_on_disk_frees_memory_and_survives_a_restart_and_a_scan(start_shard, tmp_path, by):
    flags, keys, unpinned = ["--disk", f"{tmp_path}:6MiB"], chain("kept", 24), chain("not", 24)
    with connect(shard := start_shard(MIB, *flags)) as cache:
        put(cache, keys, SIZE), put(cache, unpinned, SIZE)
        assert cache.pin(keys, 600) == 24
        await_written(shard)
        wait_until((tmp_path / "kvstore-pins").exists)
    stop(shard, by)
    with connect(shard := start_shard(MIB, *flags)) as cache:
        assert status(shard).pool.pinned_blocks == 24
        scan(cache, 24 * MIB, shard)
        assert checked_get(cache, keys, SIZE) == 24 > checked_get(cache, unpinned, SIZE)
        assert put(cache, chain("one block", 1), MIB) == 1
        cache.unpin(keys)
        assert status(shard).pool.pinned_blocks == 0


def test_pins_move_with_their_blocks_and_end_by_name(start_cluster):
    cluster, keys = start_cluster(), keys_of(None)
    shards = [cluster.add(2 * MIB) for _ in range(3)]
    cluster.settle(*shards)
    with connect(shards[0]) as cache:
        put(cache, keys, SIZE)
        assert cache.pin(keys, 600, name="lease") == 24
        leaving = max(shards, key=lambda shard: status(shard).pool.pinned_blocks)
        assert command("drain", leaving.address).returncode == 0
        shards.remove(leaving)
        assert sum(status(shard).pool.pinned_blocks for shard in shards) == 24
        scan(cache, 20 * MIB)
        assert checked_get(cache, keys, SIZE) == 24
        cache.unpin(name="lease")
        assert not any(status(shard).pool.pinned_blocks for shard in shards)


@pytest.mark.parametrize("restarts", [False, True])
def test_an_expired_block_misses_and_its_bytes_leave_every_tier(start_shard, tmp_path, restarts):
    flags = ["--disk", f"{tmp_path}/d:64MiB", "--backing", (tmp_path / "shared").as_uri()]
    shard, brief, lasting = start_shard(4 * MIB, *flags), chain("brief", 20), chain("lasting", 20)
    with connect(shard) as cache:
        for first in range(0, 20, 4):
            put(cache, brief[first : first + 4], SIZE, ttl_s=3)
            put(cache, lasting[first : first + 4], SIZE)
        expired_at = time.monotonic() + 3.01
        assert put(cache, lasting, SIZE, ttl_s=0.001) == 20
        await_written(shard)
        assert [in_files(tmp_path / tier, brief) for tier in ("d", "shared")] == [20, 20]
    if restarts:
        stop(shard)
    time.sleep(max(expired_at - time.monotonic(), 0))
    with connect(shard := start_shard(4 * MIB, *flags) if restarts else shard) as cache:
        assert not any(cache.present(brief))
        wait_until(lambda: not in_files(tmp_path, brief))
        assert checked_get(cache, lasting, SIZE) == 20
        assert [in_files(tmp_path / tier, lasting) for tier in ("d", "shared")] == [20, 20]
        assert put(cache, brief, SIZE) == checked_get(cache, brief, SIZE) == 20
        assert not any(tier.damaged_blocks for tier in status(shard).tiers)


@pytest.mark.parametrize("backing", [False, True])
def test_a_salt_goes_from_every_shard_also_one_that_was_down(start_cluster, tmp_path, backing):
    cluster = start_cluster(*["--backing", (tmp_path / "shared").as_uri()] * backing)
    flags = [("--disk", f"{tmp_path}/{number}:64MiB") for number in range(3)]
    shards = [cluster.add(4 * MIB, *each) for each in flags]
    cluster.settle(*shards)
    gone, kept = keys_of("acme"), [keys_of("Acme"), keys_of(None)]
    with connect(shards[0]) as cache:
        for keys in (gone, *kept):
            put(cache, keys, SIZE)
        for shard in shards:
            await_written(shard)
        stop(shards.pop(), signal.SIGKILL)
        cluster.settle(*shards)
        done = command("purge", shards[0].address, "--salt", "acme", "--json")
        report = json.loads(done.stdout)
        assert (done.returncode, len(report["done"]), len(report["absent"])) == (0, 2, 1)
        assert report["removed_blocks"] >= 24
        cluster.settle(*shards, cluster.add(4 * MIB, *flags[2]))
        assert not any(cache.present(gone))
        wait_until(lambda: not in_files(tmp_path, gone))
        assert [checked_get(cache, keys, SIZE) for keys in kept] == [24, 24]
        # An engine gives back what it computed before the purge, and then serves a new request.
        assert put(cache, gone, SIZE, age_s=600) == 0
        assert put(cache, gone, SIZE) == 24


def test_a_purge_counts_the_cluster_and_knows_a_model_by_its_served_name(start_cluster):
    cluster, keys = start_cluster(), keys_of(None)
    shards = [cluster.add(4 * MIB) for _ in range(3)]
    cluster.settle(*shards)
    with connect(shards[0]) as cache, cache.replica("a", SPACE, served_names=["chat"]) as replica:
        replica.flush()
        put(cache, keys, SIZE)
        assert max(status(shard).pool.blocks for shard in shards) < 24
        misspelt = command("purge", shards[1].address, "--model", "chta")
        assert misspelt.returncode
        assert "It knows chat, org/model" in misspelt.stderr
        assert "Removed 24 blocks" in command("purge", shards[1].address, "--model", "chat").stdout
        assert not any(cache.present(keys))
    for flags in (["--salt", ""], ["--salt", "a", "--model", "chat"], ["--salt", "a", "--all"]):
        assert command("purge", shards[0].address, *flags).returncode == 2


def test_a_prefetch_brings_a_whole_prefix_into_memory(start_shard, tmp_path):
    shard, keys = start_shard(2 * MIB, "--disk", f"{tmp_path}:64MiB"), chain("wanted", 48)
    with connect(shard) as cache:
        put(cache, keys, SIZE)
        scan(cache, 4 * MIB, shard)
        cache.prefetch(keys)
        wait_until(lambda: status(shard).pool.prefetched_blocks == 48)
        assert checked_get(cache, keys, SIZE) == 48
        after = status(shard)
        assert (after.tiers[0].read_blocks, after.pool.lookup_hit_blocks) == (48, 0)

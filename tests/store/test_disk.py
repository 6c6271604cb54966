"""The disk tier of real shard processes, as clients and operators see it."""

import json
import random
import re
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvstore
from kvstore.local import await_written, child_process
from lower_tiers import folder_bytes, segments
from support import (
    KIB,
    KVSTORE,
    MIB,
    chain,
    checked_get,
    need,
    put,
    refusal,
    status,
    stop,
    wait_until,
)

BLOCK = 64 * KIB


@pytest.fixture
def start(start_shard, tmp_path):
    """A shard on the test's folder, and a client."""
    clients = []

    def start(memory=4 * MIB, *flags, disk="64MiB", transport="shm", folder=tmp_path / "d"):
        shard = start_shard(memory, "--disk", f"{folder}:{disk}", *flags)
        clients.append(kvstore.connect(shard.address, transport, timeout_s=20))
        return shard, clients[-1]

    yield start
    for client in clients:
        client.close()


@pytest.fixture
def mount(tmp_path):
    """In a namespace of its own, which others reach through /proc."""
    with ExitStack() as stack:

        def mount(kind, options):
            script = 'mount -t "$1" -o "$2" "$1" "$0" && echo mounted && exec sleep 600'
            isolated = ["unshare", "--mount", "--map-root-user", "sh", "-c", script]
            holder = child_process([*isolated, tmp_path, kind, options], stdout=subprocess.PIPE)
            process = stack.enter_context(holder)
            need(process.stdout.readline(), "mount namespaces")
            return Path(f"/proc/{process.pid}/root{tmp_path}")

        yield mount


def store(shard, cache, chains, size=BLOCK):
    for keys in chains:
        assert put(cache, keys, size) == len(keys)
        written = await_written(shard)
    return written


@pytest.mark.parametrize("size", [1, 5000, BLOCK, 3 * MIB + 17])
def test_what_leaves_memory_comes_back_from_disk(start, transport, size):
    shard, cache = start(max(16 * size, 4096), disk="512MiB", transport=transport)
    chains = [chain(name, 4) for name in range(8 if size > 1 else 40)]
    store(shard, cache, chains, size)
    for keys in chains:
        assert cache.lookup([*keys, *chain("new", 2)]) == 4
        assert checked_get(cache, [*keys, *chain("new", 2)], size) == 4
    seen = status(shard)
    assert seen.tiers[0].read_blocks >= 16
    assert (seen.pool.get_hit_blocks, seen.pool.get_miss_blocks) == (
        4 * len(chains),
        2 * len(chains),
    )
    assert put(cache, chains[0], size) == 4
    assert status(shard).pool.written_bytes == seen.pool.written_bytes


@pytest.mark.parametrize("blocks_per_put", [512, 7])
def test_a_prefix_larger_than_the_arena_streams_in_and_out(start, transport, blocks_per_put):
    shard, cache = start(2 * MIB, transport=transport)
    keys = chain("long", 512)
    for first in range(0, 512, blocks_per_put):
        some = keys[first : first + blocks_per_put]
        assert put(cache, some, BLOCK, parent=keys[first - 1] if first else None) == len(some)
    # A get that needs the room may evict the last blocks before they are written.
    await_written(shard)
    assert cache.lookup(keys) == 512
    assert checked_get(cache, keys, BLOCK) == 512
    assert await_written(shard).dropped_blocks == status(shard).pool.dropped_blocks == 0


def test_an_arena_of_one_block_serves_a_chain_and_a_smaller_one_misses(start):
    shard, cache = start()
    store(shard, cache, [keys := chain("a", 9)])
    stop(shard)
    shard, cache = start(BLOCK)
    assert checked_get(cache, keys, BLOCK) == 9
    stop(shard)
    assert checked_get(start(BLOCK // 2)[1], keys, BLOCK) == 0


def test_a_buffer_of_the_wrong_size_raises_for_a_block_on_disk_too(start):
    shard, cache = start()
    store(shard, cache, [keys := chain("a", 2)])
    stop(shard)
    with pytest.raises(ValueError, match=f"buffer 1 has 5 bytes.* {BLOCK}"):
        start()[1].get(keys, [bytearray(BLOCK), bytearray(5)])


def test_a_lookup_starts_the_fetch(start):
    shard, cache = start()
    store(shard, cache, [keys := chain("a", 40)])
    stop(shard)
    shard, cache = start()
    assert cache.lookup(keys) == 40
    wait_until(lambda: status(shard).pool.blocks == 40)
    assert checked_get(cache, keys, BLOCK) == status(shard).tiers[0].read_blocks == 40


@pytest.mark.parametrize("policy", ["placement", "lru"])
def test_a_scan_spares_the_hot_blocks_and_a_second_read_makes_a_block_hot(start, policy):
    shard, cache = start(128 * BLOCK, "--policy", policy)
    cold, hot = [chain(name, 32) for name in range(16)], chain("hot", 80)
    store(shard, cache, [*cold, hot])

    def fetched_by(keys):
        before = status(shard).tiers[0].read_blocks
        assert cache.lookup(keys) == checked_get(cache, keys, BLOCK) == len(keys)
        return status(shard).tiers[0].read_blocks - before

    assert sum(map(fetched_by, cold[:12] * 2)) >= 2 * 11 * 32
    assert fetched_by(hot) == 0
    assert [fetched_by(cold[0]) for _ in range(3)][-1] == 0
    # The default policy has seen here that a burst of reads ends, and that the others come back.
    if policy == "lru":
        sum(map(fetched_by, cold[1:12]))
        assert fetched_by(cold[0]) == 0


@pytest.mark.parametrize("by", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_is_warm(start, transport, by):
    chains = []
    for run in range(3):
        shard, cache = start(32 * MIB, disk="256MiB", transport=transport)
        assert f"disk with {300 * run} blocks" in shard.banner
        assert [checked_get(cache, keys, BLOCK) for keys in chains] == [300] * run
        chains.append(chain(run, 300))
        assert put(cache, chains[-1], BLOCK) == 300
        if by == signal.SIGKILL:
            await_written(shard)
        assert status(shard).tiers[0].damaged_blocks == 0
        stop(shard, by)


def test_a_full_disk_tier_stays_within_its_size_and_keeps_what_is_read(start, tmp_path):
    shard, cache = start(MIB, disk="8MiB")
    rng, hot = random.Random(0), chain("hot", 12)
    for key in hot:  # each shares its segment with blocks that are never read
        store(shard, cache, [[key], chain(key, 8)], 9000)
    for turn in range(120):
        store(shard, cache, [chain(turn, 6)], rng.choice([100, 9000, BLOCK, 150 * KIB]))
        assert folder_bytes(tmp_path / "d") <= 8 * MIB
        if turn % 5 == 0:
            assert checked_get(cache, hot, 9000) == 12
    disk = await_written(shard)
    assert disk.written_bytes > 3 * disk.capacity_bytes
    assert 0 < disk.moved_bytes < disk.written_bytes / 3
    assert disk.payload_bytes > 0.7 * disk.capacity_bytes
    assert disk.written_blocks == 12 * 9 + 120 * 6
    wait_until(
        lambda: (now := await_written(shard)).blocks + now.evicted_blocks == now.written_blocks
    )
    assert cache.lookup(chain(0, 6)) == disk.damaged_blocks == disk.dropped_blocks == 0


def test_a_restart_with_a_smaller_size_keeps_the_newest_blocks(start, tmp_path):
    shard, cache = start()
    store(shard, cache, chains := [chain(name, 16) for name in range(20)])
    stop(shard)
    _, cache = start(disk="8MiB")
    assert folder_bytes(tmp_path / "d") <= 8 * MIB
    assert [checked_get(cache, keys, BLOCK) for keys in (chains[0], chains[-1])] == [0, 16]


def test_drives_fill_in_proportion_and_one_can_go(start, tmp_path):
    shard, cache = start(4 * MIB, "--disk", f"{tmp_path}/small:16MiB", disk="48MiB")
    keys = chain("a", 200)
    large, small = store(shard, cache, [[key] for key in keys]).drives
    assert 2 < large.used_bytes / small.used_bytes < 4
    assert checked_get(cache, keys, BLOCK) == 200
    stop(shard)
    _, cache = start()
    assert 140 < sum(checked_get(cache, [key], BLOCK) for key in keys) < 160


def test_the_write_budget_holds_across_a_restart(start):
    flags = (4 * MIB, "--disk-writes-per-day", "2MiB")
    shard, cache = start(*flags)
    disk = store(shard, cache, [chain(name, 16) for name in range(3)])
    assert MIB < disk.written_bytes <= 2 * MIB
    assert disk.written_blocks + disk.over_budget_blocks == 48
    assert checked_get(cache, chain(2, 16), BLOCK) == 16
    stop(shard, signal.SIGKILL)
    shard, cache = start(*flags)
    assert store(shard, cache, [chain("more", 16)]).written_bytes < 4 * BLOCK


def test_a_filesystem_without_direct_io_serves_too(start, mount):
    folder = mount("ramfs", "mode=700")
    shard, cache = start(folder=folder)
    assert not store(shard, cache, [keys := chain("a", 20)], 5000).drives[0].direct_io
    stop(shard, signal.SIGKILL)
    assert checked_get(start(folder=folder)[1], keys, 5000) == 20


def test_when_others_fill_the_filesystem_the_log_cycles_in_what_is_left(start, mount):
    folder = mount("tmpfs", "size=32m")
    (folder / "other").write_bytes(bytes(20 * MIB))
    shard, cache = start(MIB, folder=folder / "ours", disk="30MiB")
    disk = store(shard, cache, chains := [chain(name, 8) for name in range(50)])
    assert min(disk.io_errors, disk.evicted_blocks) > 0
    assert [checked_get(cache, keys, BLOCK) for keys in chains[-10:]] == [8] * 10


def test_on_a_filesystem_with_no_room_a_shard_starts_serves_and_recovers(start, mount):
    folder = mount("tmpfs", "size=16m")
    shard, cache = start(folder=folder / "ours", disk="16MiB")
    store(shard, cache, [old := chain("old", 8)])
    stop(shard)
    with pytest.raises(OSError, match="No space"):
        (folder / "other").write_bytes(bytes(16 * MIB))
    shard, cache = start(folder=folder / "ours", disk="16MiB")
    disk = store(shard, cache, [new := chain("new", 8)])
    assert (disk.dropped_blocks, disk.io_errors > 0) == (8, True)
    assert checked_get(cache, old, BLOCK) == 8
    (folder / "other").unlink()
    wait_until(lambda: checked_get(cache, new, BLOCK) == await_written(shard).written_blocks)


def test_a_second_shard_on_the_folder_is_refused(start, tmp_path):
    start()
    assert "in use by another shard" in refusal("--disk", f"{tmp_path}/d:8MiB")
    assert "named twice" in refusal(*["--disk", f"{tmp_path}/e:8MiB"] * 2)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("thesis.tex", "not a kvstore folder"), ("kvstore-format-3", "upgrade kvstore")],
)
def test_a_folder_that_is_not_ours_is_left_as_it_is(tmp_path, name, cause):
    (tmp_path / name).write_text("kept")
    assert cause in refusal("--disk", f"{tmp_path}:8MiB")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "kept")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--disk", "{}"], "not DIR:SIZE"),
        (["--disk", "{}:big"], "not a size"),
        (["--disk", "{}:100"], "minimum of 4 MiB"),
        (["--disk", "/dev/null/x:1G"], "cannot use /dev/null/x for --disk"),
        (["--disk-writes-per-day", "1T"], "needs --disk"),
        (["--grace", "soon"], "not a duration"),
        (["--backing", "{}"], "like file:///mnt/kv"),
        (["--backing", "file://relative/path"], "like file:///mnt/kv"),
        (["--backing", "file:///dev/null/x"], "cannot use file:///dev/null/x"),
        (["--backing", "s3://me:hunter2@bucket"], "takes no credentials"),
        (["--backing-age", "1d"], "needs --backing"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flags, cause):
    message = refusal(*(flag.format(tmp_path) for flag in flags))
    assert cause in message
    assert "hunter2" not in message


def test_status_and_metrics_tell_of_each_tier_and_drive(start_shard, tmp_path):
    odd = tmp_path / 'a "b": [c] \\n'
    variables = {"KVSTORE_DISK": f"{odd}:8mib, {tmp_path}/second:8MiB"}
    flags = ["--metrics", "127.0.0.1:0", "--backing", (tmp_path / "shared").as_uri()]
    shard = start_shard(4 * MIB, *flags, variables=variables)
    with kvstore.connect(shard.address) as cache:
        store(shard, cache, [chain("a", 5)])
    assert segments(odd)

    with urllib.request.urlopen(re.search(r"http://[^)]+", shard.banner)[0]) as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    for tier in ("disk", "backing"):
        assert values["kvstore_tier_written_bytes_total", tier] == 5 * BLOCK
    assert values["kvstore_drive_capacity_bytes", str(odd)] == 8 * MIB

    def report(*flags):
        return subprocess.check_output([*KVSTORE, "status", shard.address, *flags], text=True)

    assert re.search(r"Disk +.* of 16 MiB used by 5 blocks", report())
    assert [tier["blocks"] for tier in json.loads(report("--json"))["tiers"]] == [5, 5]


def test_many_clients_in_little_room_never_read_a_wrong_byte(start, transport, tmp_path):
    backing = ["--backing", (tmp_path / "shared").as_uri(), "--backing-size", "12MiB"]
    shard, cache = start(MIB, *backing, disk="6MiB", transport=transport)

    def work(seed):
        rng, hits = random.Random(seed), 0
        for _ in range(70):
            name = rng.randrange(40)
            keys, size = chain(name, rng.randint(1, 24)), [700, 4096, 40_000, BLOCK][name % 4]
            if rng.random() < 0.3:
                cache.lookup(keys)
            hits += (count := checked_get(cache, keys, size))
            put(cache, keys[count:], size, parent=keys[count - 1] if count else None)
        return hits

    with ThreadPoolExecutor(6) as threads:
        assert min(threads.map(work, range(6))) > 20
    for tier in status(shard).tiers:
        assert min(tier.read_blocks, tier.evicted_blocks) > 0
        assert tier.damaged_blocks == tier.io_errors == 0
    stop(shard)


def test_a_trailing_comma_in_the_variable_is_accepted(start_shard, tmp_path):
    shard = start_shard(MIB, variables={"KVSTORE_DISK": f"{tmp_path}/a b:4MiB, {tmp_path}/c:4MiB,"})
    assert len(status(shard).tiers[0].drives) == 2

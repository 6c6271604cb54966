"""A purged block is not served again, and its bytes leave every file."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

import kvstore
from kvstore.base.labels import ANY_MODEL, MARKS, Retention, model_tag
from kvstore.local import await_written, local_shard
from kvstore.store.direct_io import DirectFile
from lower_tiers import Rig, flip, open_disk, served
from support import (
    KIB,
    MIB,
    chain,
    checked_get,
    command,
    held,
    payload,
    put,
    status,
    stop,
    wait_until,
)

SIZE = 5 * KIB


def keys_of(model, count=40):
    return kvstore.Namespace(model, "1", "bf16", 4).keys(list(range(4 * count)))


def purge(shard, *flags):
    done = command("purge", shard.address, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def in_files(folder, keys):
    """How many of the blocks have their first bytes in some file."""
    content = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return sum(payload(key, 64) in content for key in keys)


def test_a_model_goes_from_every_tier_and_can_be_stored_again(start_shard, tmp_path):
    flags = ["--disk", f"{tmp_path}/d:16MiB", "--backing", (tmp_path / "shared").as_uri()]
    shard = start_shard(4 * MIB, *flags)
    gone, kept, named, unnamed = keys_of("org/a"), keys_of("org/b"), chain(1, 5), chain(2, 5)
    with kvstore.connect(shard.address, timeout_s=10) as cache:
        for first in range(0, 40, 4):
            for keys in (gone, kept):
                put(cache, keys[first : first + 4], SIZE)
        put(cache, named, SIZE, model="org/b")
        put(cache, unnamed, SIZE)
        await_written(shard)
        assert in_files(tmp_path, gone) == 40
        report = purge(shard, "--model", "org/a")
        assert (report["done"], report["removed_blocks"]) == (["this shard"], 45)
        assert "Removed 0 blocks" in command("purge", shard.address, "--model", "org/a").stdout
        misspelt = command("purge", shard.address, "--model", "org/c")
        assert misspelt.returncode
        assert (
            "never seen a model 'org/c', so nothing was purged. It knows org/a" in misspelt.stderr
        )
        assert [checked_get(cache, k, SIZE) for k in (gone, kept, named, unnamed)] == [0, 40, 5, 0]
        assert in_files(tmp_path, gone + unnamed) == 0
        assert [tier.blocks for tier in status(shard).tiers] == [45, 45]
        assert put(cache, gone[:3], SIZE) == 3
    stop(shard)
    with kvstore.connect(start_shard(4 * MIB, *flags).address, timeout_s=10) as cache:
        assert [checked_get(cache, keys, SIZE) for keys in (gone, kept)] == [3, 40]


def test_a_purge_says_what_it_removes(shard):
    assert "or else --all" in command("purge", shard.address).stderr
    assert "or else --all" in command("purge", shard.address, "--model", " ").stderr
    assert "no tenant 'red'" in command("purge", shard.address, "--tenant", "red").stderr


def test_a_tenant_goes_and_the_others_stay(tmp_path):
    (file := tmp_path / "t").write_text('[red]\ntoken = "r"\n[blue]\ntoken = "b"')
    flags = ["--tenants", str(file), "--admin-token", "admin", "--disk", f"{tmp_path}/d:16MiB"]
    with (
        local_shard(4 * MIB, *flags) as shard,
        kvstore.connect(shard.address, token="r", timeout_s=10) as red,
        kvstore.connect(shard.address, token="b", timeout_s=10) as blue,
    ):
        for cache in (red, blue):
            for model in "ab":
                put(cache, keys_of(model), SIZE)

        def left(*flags):
            purge(shard, "--admin-token", "admin", *flags)
            return [cache.lookup(keys_of(model)) for cache in (red, blue) for model in "ab"]

        assert left("--tenant", "blue", "--model", "b") == [40, 40, 40, 0]
        assert left("--tenant", "Red") == [0, 0, 40, 0]
        assert left("--all") == [0, 0, 0, 0]
        assert in_files(tmp_path, keys_of("a") + keys_of("b")) == 0


def test_a_shard_that_was_down_serves_nothing_purged_even_if_redis_forgot(start_cluster, tmp_path):
    cluster, flags = start_cluster("--copies", "2"), ["--id", "away", "--disk", f"{tmp_path}:16MiB"]
    here, there = cluster.add(MIB, "--id", "here"), cluster.add(MIB, "--id", "there")
    cluster.settle(here, there, away := cluster.add(MIB, *flags))
    gone, kept = keys_of("a"), keys_of("b")
    with kvstore.connect(here.address, timeout_s=10) as cache:
        assert put(cache, gone, SIZE) == put(cache, kept, SIZE) == 40
        await_written(away)
        stop(away, signal.SIGKILL)
        cluster.settle(here, there)
        report = purge(there, "--model", "a")
        assert (sorted(report["done"]), report["absent"]) == (["here", "there"], ["away"])
        assert status(here).pool.blocks == status(there).pool.blocks == 40

        cluster.stop_redis()
        assert "Redis is out of reach" in command("purge", here.address, "--model", "c").stderr
        away = cluster.add(MIB, *flags)
        assert in_files(tmp_path, gone) > 20
        with kvstore.connect(away.address, timeout_s=10) as direct:
            assert not any(direct.lookup([key]) for key in gone)
        cluster.start_redis()
        cluster.settle(here, there, away)
        wait_until(lambda: status(away).tiers[0].removed_blocks > 20)
        assert not any(cache.lookup([key]) for key in gone)
        assert checked_get(cache, kept, SIZE) == 40
    stop(away)
    assert in_files(tmp_path, gone) == 0


def test_a_damaged_memo_is_passed_over_for_that_of_another_drive(start_cluster, tmp_path):
    cluster = start_cluster("--disk", f"{tmp_path}/a:8MiB", "--disk", f"{tmp_path}/b:8MiB")
    own_id = status(shard := cluster.add(MIB)).cluster.id
    stop(shard)
    flip(tmp_path / "a/kvstore-memo", 26)
    assert status(cluster.add(MIB)).cluster.id == own_id


@pytest.mark.parametrize("moment", ["read", "write"])
def test_a_block_on_its_way_between_tiers_is_purged_too(tmp_path, moment):
    keys, retention = chain("a", 4), Retention()
    if moment == "read":
        with Rig(MIB, open_disk(tmp_path)) as rig:
            rig.store(keys, SIZE)
    with Rig(MIB, disk := open_disk(tmp_path, retention=retention), retention=retention) as rig:
        with held(DirectFile, moment) as reached:
            assert (rig.lookup(keys) if moment == "read" else rig.put(keys, SIZE)) == 4
            wait_until(reached)
            retention.purge(ANY_MODEL, 1)
            rig.tiered.sweep()
        wait_until(lambda: not (rig.tiered.erasing or rig.tiered.memory.status().reservations))
        assert (rig.lookup(keys), rig.written().blocks, served(disk, keys)) == (0, 0, set())
    assert in_files(tmp_path, keys) == 0


def test_a_block_stored_after_a_purge_outlives_it_though_the_clock_is_behind():
    retention, a, b = Retention(), model_tag("a"), model_tag("b")
    old = [retention.label(model) for model in (a, b, ANY_MODEL)]
    retention.purge(a, until_ms=1 << 41)
    labels = np.array([(label, 0, 0, 0) for label in (*old, retention.label(a))], MARKS)
    assert retention.is_dead(labels).tolist() == [True, False, True, False]


class Steps:
    """Stands for `with_pauses`, with a pause after every step that a test can hold."""

    def __iter__(self):
        while True:
            yield
            self.pause()

    def pause(self):
        pass


def test_a_purge_hides_its_blocks_at_once_and_lookups_go_on_while_it_sweeps(tmp_path):
    keys, retention = chain("a", 3000), Retention()
    with Rig(MIB, open_disk(tmp_path, retention=retention), retention=retention) as rig:
        rig.store(keys, 64)
        retention.purge(ANY_MODEL, 1)
        with ThreadPoolExecutor(1) as sweeper, held(Steps, "pause") as is_pausing:
            with patch("kvstore.base.background.with_pauses", Steps):
                sweeper.submit(rig.tiered.sweep)
                wait_until(is_pausing)
            assert rig.tiered.memory.status().blocks > 1000
            assert (rig.lookup(keys[-9:]), rig.tiered.erasing) == (0, True)
        assert rig.tiered.memory.status().blocks == rig.status().blocks == 0

"""Purges and ages when a host's clock steps, and a purge that a restart could undo."""

import json
import time
from unittest.mock import patch

import pytest

import kvstore
from kvstore.base.labels import Clock
from kvstore.local import await_written
from kvstore_loadtest.host_clock import HostClock
from lower_tiers import segments
from support import KIB, MIB, chain, command, put, status, stop, wait_until

KEYS = chain("a", 40)


@pytest.fixture
def clock(tmp_path):
    return HostClock(tmp_path / "clock")


def stored_on(shard):
    with kvstore.connect(shard.address, timeout_s=10) as cache:
        return sum(cache.present(KEYS))


def store_on(shard):
    with kvstore.connect(shard.address, timeout_s=10) as cache:
        assert put(cache, KEYS, KIB) == 40


@pytest.mark.parametrize("restart", [False, True])
def test_a_purge_after_the_clock_stepped_back_takes_all(start_shard, clock, tmp_path, restart):
    flags = ["--disk", f"{tmp_path}/disk:8MiB"]
    store_on(shard := start_shard(MIB, *flags, within=clock.within))
    clock.shift(-300)
    if restart:
        stop(shard)
        shard = start_shard(MIB, *flags, within=clock.within)
    assert (stored_on(shard), command("purge", shard.address, "--all").returncode) == (40, 0)
    assert stored_on(shard) == 0
    store_on(shard)
    assert stored_on(shard) == 40


def test_a_purge_reaches_the_future_labels_of_another_shard(
    start_cluster, start_shard, clock, tmp_path
):
    flags = ["--disk", f"{tmp_path}/disk:8MiB"]
    clock.shift(7200)
    store_on(ahead := start_shard(MIB, *flags, within=clock.within))
    stop(ahead)
    cluster = start_cluster()
    cluster.settle(cluster.add(MIB, *flags), other := cluster.add(4 * KIB))
    assert (stored_on(other), command("purge", other.address, "--all").returncode) == (40, 0)
    assert stored_on(other) == 0


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_clock_that_is_ahead_deletes_nothing_shared(start_shard, clock, tmp_path, from_the_start):
    flags = ["--backing", (tmp_path / "shared").as_uri(), "--backing-age", "1h"]
    clock.shift(7200 * from_the_start)
    ahead, writer = start_shard(MIB, *flags, within=clock.within), start_shard(MIB, *flags)
    clock.shift(7200)
    store_on(writer)
    await_written(writer)
    # It trims before it reads indexes, so by now it has had its chance.
    wait_until(lambda: stored_on(ahead) == 40)
    assert (len(segments(tmp_path)), status(ahead).tiers[0].evicted_blocks) == (1, 0)


def test_a_clock_takes_its_first_reference_at_once_and_only_drifts_to_later_ones():
    with patch.object(time, "monotonic", return_value=100.0) as elapsed:
        clock = Clock()
        clock.follow(5_000_000)
        elapsed.return_value += 3
        clock.follow(5_003_000 + 7_200_000)
        assert clock.now_ms() == 5_003_030


def test_a_purge_that_a_restart_would_undo_fails(start_shard, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    store_on(shard := start_shard(MIB, "--backing", shared.as_uri()))
    await_written(shard)
    shared.rename(tmp_path / "away")
    wait_until(lambda: not status(shard).tiers[0].readable)
    done = command("purge", shard.address, "--all", "--json")
    assert (done.returncode, json.loads(done.stdout)["unrecorded"]) == (1, True)
    (tmp_path / "away").rename(shared)
    assert command("purge", shard.address, "--all").returncode == 0
    assert segments(tmp_path) == []

"""A short soak, and proof that each of its checks can fail."""

import json
import os
import time
from contextlib import ExitStack

import pytest

import kvstore
from kvstore.wire import shard_pb2 as pb
from kvstore_loadtest.redis_server import redis_program
from kvstore_loadtest.soak import checks, load
from support import MIB, command, need, wait_until


@pytest.mark.parametrize("seed", [1, 2], ids=["two copies and a backing store", "spare copies"])
def test_a_short_soak_meets_every_fault_and_passes(seed):
    need(redis_program(), "redis-server")
    done = command("soak", "--duration", "8s", "--seed", seed, "--json")
    report = json.loads(done.stdout)
    assert (report["failures"], done.returncode) == ([], 0)
    assert len(report["faults"]) == 20
    assert all(report["faults"].values())
    assert report["figures"]["Blocks checked"] > 0


def spoil(count, into):
    if count:
        into[count - 1][-1] ^= 1


def dawdle(count, into):
    time.sleep(load.TIMEOUT_S + load.SLACK_S + 1)


@pytest.mark.parametrize(
    ("fault", "failure"), [(spoil, "wrong bytes for"), (dawdle, "past its deadline")]
)
def test_the_load_notices(shard, monkeypatch, fault, failure):
    def get(cache, keys, into, get=kvstore.Client.get, **named):
        fault(count := get(cache, keys, into, **named), into)
        return count

    monkeypatch.setattr(kvstore.Client, "get", get)
    running = load.Load([shard.address], "", 0, time.monotonic(), 0)
    try:
        assert failure in wait_until(lambda: running.take_tally().failures)[0]
    finally:
        wait_until(running.stop)
        for cache in running.clients.values():
            cache.close()


def test_growth_is_noticed():
    usage, kept = checks.Usage("test", os.getpid()), []
    with ExitStack() as stack:
        for _ in range(4):
            usage.sample()
            kept.append(b"x" * 40 * MIB)
            for _ in range(10):
                stack.callback(os.close, os.dup(2))
    assert [failure.split()[0] for failure in usage.growth()] == ["memory_mib", "descriptors"]


def test_leaks_and_dead_threads_are_noticed(tmp_path):
    status = pb.StatusReply(pool={"leases": 1, "capacity_bytes": 1}, tiers=[{"name": "disk"}])
    assert len(list(checks.leaks("shard", status))) == 3
    (log := tmp_path / "shard.log").write_text("fine\nTraceback (most recent call last):\n")
    assert "has an exception" in next(checks.tracebacks(log))

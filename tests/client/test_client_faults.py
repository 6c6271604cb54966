"""Clients that die or stall in the middle of a call. Run as a script, this file is that client."""

import signal
import subprocess
import sys

import pytest

import kvstore
from kvstore.client.buffers import HostBuffers
from kvstore.local import child_process
from support import (
    KIB,
    STEPS,
    RawClient,
    assert_no_leak,
    await_frozen,
    chain,
    checked_get,
    holding_at,
    put,
    script,
    status,
    troubles,
    wait_until,
)

BLOCK_BYTES, ARENA_BLOCKS = 256 * KIB, 16
KEYS = chain("victim", 8)


def victim(address, transport, operation, step, deadline_s):
    HostBuffers.to_send = holding_at(step, lambda: signal.raise_signal(signal.SIGSTOP))
    with kvstore.connect(address, transport, timeout_s=30) as cache:
        call = put if operation == "put" else checked_get
        print(call(cache, KEYS, BLOCK_BYTES, deadline_s=float(deadline_s)))


def start_victim(*arguments):
    return child_process(script(__file__, *arguments), stdout=subprocess.PIPE)


@pytest.fixture
def shard(start_shard):
    return start_shard(ARENA_BLOCKS * BLOCK_BYTES)


def fill(cache, name):
    return put(cache, chain(name, ARENA_BLOCKS), BLOCK_BYTES)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("operation", ["put", "get"])
def test_a_killed_client_leaks_nothing(shard, cache, transport, operation, step):
    if operation == "get":
        put(cache, KEYS, BLOCK_BYTES)
    with start_victim(shard.address, transport, operation, step, "300") as process:
        await_frozen(process)
        assert fill(cache, "while held") == ARENA_BLOCKS - len(KEYS)
    assert_no_leak(shard)
    assert checked_get(cache, KEYS, BLOCK_BYTES) == (len(KEYS) if operation == "get" else 0)
    assert fill(cache, "afterwards") == ARENA_BLOCKS


@pytest.mark.parametrize("step", STEPS)
def test_a_frozen_writer_blocks_nobody_and_corrupts_nothing(shard, cache, transport, step):
    with start_victim(shard.address, transport, "put", step, "300") as process:
        await_frozen(process)
        assert cache.lookup(KEYS) == 0
        assert put(cache, KEYS, BLOCK_BYTES) == len(KEYS)
        others = fill(cache, "others")
        process.send_signal(signal.SIGCONT)
        assert int(process.stdout.read()) == len(KEYS)
    assert checked_get(cache, KEYS, BLOCK_BYTES) == len(KEYS)
    assert checked_get(cache, chain("others", others), BLOCK_BYTES) == others == 8


@pytest.mark.parametrize("step", STEPS)
def test_a_frozen_reader_loses_its_read_and_holds_nothing(shard, cache, transport, step):
    put(cache, KEYS, BLOCK_BYTES)
    with start_victim(shard.address, transport, "get", step, "1") as process:
        await_frozen(process)
        wait_until(lambda: status(shard).pool.expired_leases)
        assert fill(cache, "others") == ARENA_BLOCKS
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read() == "0\n"


def test_a_read_that_outlives_its_lease_is_a_miss_by_the_shards_clock(shard, cache, monkeypatch):
    def reuse_the_extents():
        monkeypatch.undo()
        wait_until(lambda: fill(cache, "others") == ARENA_BLOCKS)

    put(cache, KEYS, BLOCK_BYTES)
    before = troubles(shard.address, "lease_lost")
    monkeypatch.setattr("kvstore.client.calls.MAX_LEASE_S", 0.001)
    monkeypatch.setattr(HostBuffers, "to_send", holding_at("half_copied", reuse_the_extents))
    assert checked_get(cache, KEYS, BLOCK_BYTES) == 0
    assert troubles(shard.address, "lease_lost") == before + 1


def test_a_refused_shm_writer_keeps_its_extents_until_it_hangs_up(shard):
    with kvstore.connect(shard.address) as cache:
        with RawClient(shard, "shm") as raw:
            raw.reserve(KEYS, BLOCK_BYTES)
            raw.channel.socket.sendall(b"garbage!")
            assert "over the limit" in raw.refusal()
            raw.channel.await_hang_up()
            assert fill(cache, "others") == ARENA_BLOCKS - len(KEYS)
        assert_no_leak(shard)
        assert fill(cache, "others") == ARENA_BLOCKS


def test_an_interrupted_call_leaves_the_client_usable(shard, cache, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(HostBuffers, "to_send", holding_at("half_copied", interrupt))
        with pytest.raises(KeyboardInterrupt):
            put(cache, KEYS, BLOCK_BYTES)
    assert cache.lookup(KEYS) == 0
    assert put(cache, KEYS, BLOCK_BYTES) == checked_get(cache, KEYS, BLOCK_BYTES) == len(KEYS)


if __name__ == "__main__":
    victim(*sys.argv[1:])

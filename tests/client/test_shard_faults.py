"""A dead, frozen or unreachable shard costs its clients a miss."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

import kvstore
from kvstore.client.buffers import HostBuffers
from kvstore.local import child_process
from support import (
    MIB,
    STEPS,
    RawClient,
    chain,
    checked_get,
    freeze,
    holding_at,
    need,
    put,
    sign_in,
    status,
    troubles,
    wait_until,
)

KEYS = chain("a", 8)
TIMEOUT_S = 0.5
# For a busy machine. What these tests must catch is a wait with no end.
SLACK_S = 1.5
CALLS = {
    "lookup": lambda cache, **limit: cache.lookup(KEYS, **limit),
    "get": lambda cache, **limit: checked_get(cache, KEYS, 2 * MIB, **limit),
    "put": lambda cache, **limit: put(cache, chain("new", 8), 2 * MIB, **limit),
}


def assert_misses_in_time(call, cache, **limit):
    started = time.monotonic()
    assert CALLS[call](cache, **limit) == 0
    assert time.monotonic() - started < TIMEOUT_S + SLACK_S


def arena_mappings():
    return Path("/proc/self/maps").read_text().count("kvstore-arena")


@pytest.fixture
def hasty(shard, transport):
    with kvstore.connect(shard.address, transport, timeout_s=TIMEOUT_S) as client:
        wait_until(lambda: put(client, KEYS, 2 * MIB) == len(KEYS))
        yield client


def test_a_shard_that_comes_up_later_begins_to_hit(start_shard, transport, caplog):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with kvstore.connect(address, transport) as cache:
        for call in CALLS:
            assert_misses_in_time(call, cache)
        assert cache.transport is None
        assert (troubles(address, "unreachable"), troubles(address, "breaker_open")) == (1, 3)
        start_shard(64 * MIB, "--listen", address)
        wait_until(lambda: put(cache, KEYS, 100) == checked_get(cache, KEYS, 100) == len(KEYS))
    [line] = [line for line in caplog.messages if address in line]
    assert "Connection refused" in line


def test_hits_resume_after_a_kill_and_come_from_the_new_arena(start_shard, shard, hasty):
    shard.process.kill()
    shard.process.wait()
    for call in CALLS:
        assert_misses_in_time(call, hasty)
    start_shard(64 * MIB, "--listen", shard.address)
    with kvstore.connect(shard.address) as other:
        keys = chain("after", 8)
        put(other, keys, 2 * MIB)
    wait_until(lambda: checked_get(hasty, keys, 2 * MIB) == len(keys))
    assert hasty.lookup(KEYS) == 0


@pytest.mark.parametrize("call", CALLS)
def test_a_frozen_shard_misses_by_the_deadline_then_at_once_then_hits(shard, hasty, call):
    freeze(shard.process)
    assert_misses_in_time(call, hasty)
    before = troubles(shard.address, "breaker_open")
    assert_misses_in_time(call, hasty)
    assert troubles(shard.address, "breaker_open") == before + 1
    shard.process.send_signal(signal.SIGCONT)
    wait_until(lambda: CALLS[call](hasty) == len(KEYS))


@pytest.mark.parametrize("fault", [freeze, subprocess.Popen.kill])
@pytest.mark.parametrize("call", ["get", "put"])
def test_a_fault_at_each_step_of_a_call(start_shard, transport, monkeypatch, call, fault):
    for step in STEPS:
        shard = start_shard()

        def strike(process=shard.process):
            fault(process)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

        with kvstore.connect(shard.address, transport, timeout_s=TIMEOUT_S) as cache:
            wait_until(lambda: put(cache, KEYS, 2 * MIB) == len(KEYS))
            with monkeypatch.context() as patch:
                patch.setattr(HostBuffers, "to_send", holding_at(step, strike))
                assert_misses_in_time(call, cache)
            shard.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("repeats", [1, 4], ids=["one stream", "two streams"])
def test_nothing_lands_in_the_buffers_after_a_miss(shard, hasty, monkeypatch, repeats):
    into = np.zeros((repeats * len(KEYS), 2 * MIB), np.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(HostBuffers, "to_send", holding_at("granted", lambda: freeze(shard.process)))
        assert hasty.get(repeats * KEYS, into) == 0
    into.fill(7)
    shard.process.send_signal(signal.SIGCONT)
    wait_until(lambda: CALLS["get"](hasty) == len(KEYS))
    assert (into == 7).all()


@pytest.mark.parametrize("call", CALLS)
def test_a_calls_own_deadline_comes_before_the_timeout(shard, cache, call):
    put(cache, KEYS, 2 * MIB)
    assert CALLS[call](cache, deadline_s=0) == 0
    assert cache.lookup(KEYS) == len(KEYS), "a caller's hurry must not open the breaker"
    freeze(shard.process)
    assert_misses_in_time(call, cache, deadline_s=TIMEOUT_S)
    shard.process.send_signal(signal.SIGCONT)


def test_connect_to_a_frozen_shard_returns(shard):
    freeze(shard.process)
    started = time.monotonic()
    with kvstore.connect(shard.address, timeout_s=TIMEOUT_S) as cache:
        assert time.monotonic() - started < TIMEOUT_S + SLACK_S
        assert cache.lookup(KEYS) == 0
        shard.process.send_signal(signal.SIGCONT)
        assert wait_until(lambda: cache.transport) == "shm"


def test_a_killed_shard_leaves_no_memory_behind_even_in_an_idle_client(shard):
    gc.collect()
    files, mappings = set(os.listdir("/dev/shm")), arena_mappings()
    with kvstore.connect(shard.address, "shm") as cache:
        put(cache, KEYS, MIB)
        assert arena_mappings() == mappings + 1
        shard.process.kill()
        wait_until(lambda: arena_mappings() == mappings)
    assert set(os.listdir("/dev/shm")) == files


def test_a_closed_or_forgotten_client_leaves_nothing(shard, transport):
    def held():
        return threading.active_count(), psutil.Process().num_fds(), arena_mappings()

    before = held()
    closed, forgotten = (kvstore.connect(shard.address, transport) for _ in range(2))
    assert put(closed, KEYS, 10) == put(forgotten, KEYS, 10) == len(KEYS)
    closed.close()
    del forgotten
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    wait_until(lambda: status(shard).connections == 0)
    with pytest.raises(ValueError, match="closed"):
        closed.lookup(KEYS)


# UCX lists devices from /sys, so each side mounts its own, as a container does.
TWO_CONTAINERS = """
set -e
mkfifo "$2/made" "$2/ready"
own="mount -t sysfs sysfs /sys; ip link set lo up"
eval "$own"
unshare --net --mount sh -ec "$own; echo made; exec sleep 120" > "$2/made" & holder=$!
trap 'kill $holder $shard' EXIT
read _ < "$2/made"
ip link add near type veth peer name far netns $holder
ip address add 192.0.2.1/30 dev near; ip link set near up
inside="nsenter --net --mount --target $holder"
$inside ip address add 192.0.2.2/30 dev far; $inside ip link set far up
# UCX passes over a link until the kernel has noticed its carrier.
until ip link show near | grep -q 'state UP' && $inside ip link show far | grep -q 'state UP'
do sleep 0.05; done
$inside "$1" -m kvstore serve --memory 1MiB --listen 192.0.2.2:7400 --allow-anonymous --ucx \\
    > "$2/ready" & shard=$!
read _ < "$2/ready"
"$1" -c "
import kvstore
for transport in ('auto', 'shm', 'ucx'):
    with kvstore.connect('192.0.2.2:7400', transport, timeout_s=10) as cache:
        keys, into = [transport.encode().ljust(16)], [bytearray(1)]
        print(cache.transport, cache.put(keys, [b'x']), cache.get(keys, into), into[0][0])
"
"""


def test_between_two_containers_of_one_host_auto_moves_on_to_tcp_and_ucx_works(tmp_path, nixl):
    isolate = ["unshare", "--net", "--mount", "--map-root-user"]
    trial = subprocess.run(["sh", "-c", " ".join([*isolate, "ip link"])], capture_output=True)
    need(trial.returncode == 0, "network namespaces and iproute2")
    command = [*isolate, "sh", "-c", TWO_CONTAINERS, "sh", sys.executable, str(tmp_path)]
    with child_process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        printed, logged = process.communicate(timeout=60)
    assert printed == "tcp 1 1 120\nNone 0 0 0\nucx 1 1 120\n", logged
    assert "shared memory is out of reach" in logged


def test_a_frozen_client_holds_at_most_half_of_the_arena(start_shard):
    shard = start_shard(MIB)
    with ExitStack() as stack:
        for number in range(4):
            raw = stack.enter_context(RawClient(shard, "shm", greet=False))
            raw.ask("welcome", hello={"ticket": sign_in(shard).ticket, "client": 7})
            raw.end.greet(raw.channel)
            assert raw.reserve(chain(number, 256), 4096).more
        assert status(shard).pool.reserved_bytes == MIB // 2 + 3 * 4096
        with kvstore.connect(shard.address, timeout_s=10) as cache:
            assert put(cache, chain("other", 100), 4096) == 100
    wait_until(lambda: not status(shard).pool.reserved_bytes)
    with kvstore.connect(f"{shard.address}, ", timeout_s=10) as cache:
        assert put(cache, chain("whole", 256), 4096) == cache.lookup(chain("whole", 256)) == 256


def test_a_put_of_a_stored_key_with_another_size_raises(cache):
    keys = chain("sized", 3)
    put(cache, keys[1:], 100)
    with pytest.raises(ValueError, match="buffer 1 has 99 bytes, but the stored block has 100"):
        put(cache, keys, 99)
    assert put(cache, keys, 100) == 3

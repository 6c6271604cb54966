"""What is particular to one-sided transfers. The contract is in test_transports.py."""

import json
import os
import resource
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import ANY, Mock, patch

import numpy as np
import psutil
import pytest
import torch

import kvstore
from kvstore.client.buffers import HostBuffers
from kvstore.client.connection_pool import ConnectionPool
from kvstore.engine.loader import Loader
from kvstore.engine.runs import BlockFormat, Run
from kvstore.engine.saver import Saver
from kvstore.transport.owned import OwnedMemory
from kvstore.transport.tcp import TcpClientEnd
from kvstore.transport.ucx import agent, hardware, shard_end
from kvstore.transport.ucx.agent import Agent, UcxError
from kvstore.transport.ucx.client_end import UcxClientEnd
from kvstore.transport.ucx.staging import StagingPool, shared_staging
from kvstore.wire import packed
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.deadline import Deadline
from support import (
    DEVICES,
    MIB,
    RawClient,
    assert_no_leak,
    chain,
    checked_get,
    command,
    holding_at,
    is_gone,
    noise,
    put,
    sign_in,
    status,
    troubles,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("nixl")
KEYS = chain("a", 8)
ROUND_TRIP = """
import os, sys, kvstore, torch
blocks = torch.randint(256, (9, 3 << 20), dtype=torch.uint8, device=sys.argv[2])
keys, into = [os.urandom(16) for _ in blocks], torch.zeros_like(blocks)
with kvstore.connect(sys.argv[1], "ucx", timeout_s=20) as cache:
    assert cache.put(keys, blocks) == cache.get(keys, into) == 9
assert torch.equal(into, blocks)
"""


@pytest.fixture
def shard(start_shard):
    """Over TCP its gate takes part in each transfer. On one host UCX may not need it to."""
    return start_shard(64 * MIB, variables={"UCX_TLS": "tcp"})


@pytest.fixture
def cache(shard):
    with kvstore.connect(shard.address, "ucx", timeout_s=0.5) as client:
        wait_until(lambda: put(client, KEYS, 2 * MIB) == len(KEYS))
        yield client


def gate_of(shard):
    [gate] = wait_until(
        lambda: len(found := psutil.Process(shard.process.pid).children()) == 1 and found
    )
    return gate


def halt(process):
    process.suspend()
    wait_until(lambda: all(psutil.Process(t.id).status() == "stopped" for t in process.threads()))


def assert_recovers(cache):
    wait_until(lambda: checked_get(cache, KEYS, 2 * MIB) == len(KEYS))
    wait_until(lambda: cache.lookup(KEYS) and not shared_staging(True).busy_buffers)


def test_a_read_that_timed_out_lands_in_no_buffer_of_the_callers(shard, cache, monkeypatch):
    gate, into = gate_of(shard), np.zeros((len(KEYS), 2 * MIB), np.uint8)
    with monkeypatch.context() as patching:
        patching.setattr(HostBuffers, "to_send", holding_at("half_copied", lambda: halt(gate)))
        assert cache.get(KEYS, into) == 0
    assert shared_staging(True).busy_buffers, "the transfer must still be under way"
    into.fill(7)
    gate.resume()
    assert_recovers(cache)
    assert (into == 7).all()


@pytest.mark.parametrize("fault", [halt, psutil.Process.kill])
def test_a_write_that_is_cut_short_stores_nothing_and_harms_nothing(
    shard, cache, monkeypatch, fault
):
    gate, keys = gate_of(shard), chain("new", 8)
    with monkeypatch.context() as patching:
        patching.setattr(HostBuffers, "to_send", holding_at("half_copied", lambda: fault(gate)))
        assert put(cache, keys, 2 * MIB) == 0
    wait_until(lambda: is_gone(gate))
    assert_recovers(cache)
    assert cache.lookup(keys) == 0
    wait_until(lambda: put(cache, keys, 2 * MIB) == checked_get(cache, keys, 2 * MIB) == len(keys))


def test_a_read_whose_gate_dies_is_a_miss(shard, cache, monkeypatch):
    with monkeypatch.context() as patching:
        gate = gate_of(shard)
        strike = holding_at("half_copied", lambda: gate.kill() or wait_until(lambda: is_gone(gate)))
        patching.setattr(HostBuffers, "to_send", strike)
        assert checked_get(cache, KEYS, 2 * MIB) == 0
    assert_recovers(cache)


def test_a_writer_that_was_cut_off_can_write_no_more(start_shard):
    shard, writer, junk = start_shard(MIB), Agent(True, serves=False), np.ones(MIB, np.uint8)
    writer.register(junk.ctypes.data, MIB)

    def scribble():
        ours, theirs = (
            np.array([[junk.ctypes.data, MIB]]),
            extents + np.array([key.arena_address, 0]),
        )
        handle = writer.start(name, ours, theirs, None, write=True)
        wait_until(lambda: writer.is_done(handle))

    with RawClient(shard, "tcp", greet=False) as raw:
        raw.ask("welcome", hello=pb.Hello(ticket=sign_in(shard).ticket, ucx=True))
        raw.channel.expect("remote_key")
        extents = packed.unpack_extents(raw.reserve(chain("lost", 1), MIB).extents, MIB)
        key = raw.channel.expect("remote_key").remote_key
        name = writer.add_peer(key.agent)
        scribble()
    assert_no_leak(shard)
    with kvstore.connect(shard.address, "ucx", timeout_s=10) as cache:
        assert put(cache, KEYS[:1], MIB) == 1
        with pytest.raises(UcxError):
            scribble()
        assert checked_get(cache, KEYS[:1], MIB) == 1


def test_a_cut_off_writer_costs_no_new_registration_until_many_have_been(start_shard):
    shard = start_shard(64 * MIB)

    def hang_up_in_a_write(name):
        aborted = status(shard).pool.aborted_reservations
        with RawClient(shard, "tcp", greet=False) as raw:
            raw.ask("welcome", hello=pb.Hello(ticket=sign_in(shard).ticket, ucx=True))
            raw.channel.expect("remote_key")
            extents = packed.unpack_extents(raw.reserve(chain(name, 1), MIB).extents, MIB)
            key = raw.channel.expect("remote_key").remote_key.agent
        wait_until(lambda: status(shard).pool.aborted_reservations > aborted)
        return key, int(extents[0, 0])

    keys, offsets = zip(*map(hang_up_in_a_write, "ab"), strict=True)
    pool = status(shard).pool
    assert (pool.reservations, pool.reserved_bytes) == (0, 2 * MIB)
    assert offsets[0] != offsets[1], "memory that a writer can still reach was given out again"
    assert {*keys, hang_up_in_a_write("c")[0]} == {keys[0]}
    assert_no_leak(shard)
    with RawClient(shard, "tcp", greet=False) as raw:
        raw.ask("welcome", hello=pb.Hello(ticket=sign_in(shard).ticket, ucx=True))
        assert raw.channel.expect("remote_key").remote_key.agent != keys[0]


def load_run(keys, into):
    def scatter(positions, rows):
        into[positions] = rows

    return [Run(BlockFormat(into.shape[1]), keys, scatter)]


def test_a_connectors_bytes_pass_through_no_staging_buffer(cache, monkeypatch):
    blocks, keys, cpu = noise("cpu", 9, 3 * MIB), chain("direct", 9), torch.device("cpu")
    monkeypatch.setattr(UcxClientEnd, "_copy_staged", staged := Mock())
    with (
        closing(Saver(cache, cpu, 3 * MIB)) as saver,
        closing(Loader(cache, cpu, 3 * MIB)) as loader,
    ):
        run = Run(BlockFormat(3 * MIB), keys, lambda at, rows: rows.copy_(blocks[at]))
        wait_until(lambda: saver.save(run, 30).ended.result().blocks == 9)
        into = torch.zeros_like(blocks)
        wait_until(lambda: loader.load(load_run(keys, into), 3600).result().blocks == 9)
    assert torch.equal(into, blocks)
    staged.assert_not_called()


def test_a_window_that_a_late_read_can_land_in_is_held_back(shard, cache, monkeypatch):
    gate, windows, start = gate_of(shard), [], StagingPool.start

    def start_after_freezing(pool, peer, buffer, *arguments):
        windows.append(buffer)
        halt(gate)
        return start(pool, peer, buffer, *arguments)

    into = torch.zeros((len(KEYS), 2 * MIB), dtype=torch.uint8)
    with closing(Loader(cache, torch.device("cpu"), 2 * MIB)) as loader:
        with monkeypatch.context() as patching:
            patching.setattr(StagingPool, "start", start_after_freezing)
            assert loader.load(load_run(KEYS, into), 3600).result().blocks == 0
        [late] = windows
        assert late.transfers == 1
        pools = [own._on_host for _, own in loader._classes.values()]
        [pool] = [pool for pool in pools if late in pool._idle]
        with pool.borrow() as (window, owner):
            assert window is not late.array
            assert owner is None, "only so many windows may be held back"
        gate.resume()
        assert_recovers(cache)
        wait_until(lambda: cache.lookup(KEYS) and not late.transfers)
        assert not into.any()
        with pool.borrow() as (_, owner):
            assert owner


def test_owned_memory_is_deregistered_once_its_owner_is_gone(cache):
    array, staging = np.zeros(MIB, np.uint8), shared_staging(True)
    owner = OwnedMemory(array, array.ctypes.data)
    assert staging.register(owner, Deadline.allowing(30))
    with patch.object(Agent, "deregister", autospec=True, side_effect=Agent.deregister) as undo:
        del owner
        staging.collect_garbage()
    undo.assert_any_call(ANY, array.ctypes.data, MIB, None)


def test_memory_is_registered_once(cache, monkeypatch):
    assert checked_get(cache, KEYS, 2 * MIB) == len(KEYS)
    monkeypatch.setattr(Agent, "register", register := Mock())
    assert put(cache, keys := chain("b", 8), 2 * MIB) == checked_get(cache, keys, 2 * MIB) == 8
    register.assert_not_called()


def test_nothing_spins_while_idle_and_the_gate_goes_with_its_shard(shard, cache):
    processes = psutil.Process(), psutil.Process(shard.process.pid), (gate := gate_of(shard))

    def spent_s():
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    def is_quiet():
        before_s = spent_s()
        time.sleep(1)
        return spent_s() - before_s < 0.03

    wait_until(is_quiet)
    shard.process.kill()
    wait_until(lambda: is_gone(gate))


def round_trip(shard, device, variables):
    """In a process of its own, as UCX reads its variables once. It must also exit cleanly."""
    program = [sys.executable, "-c", ROUND_TRIP, shard.address, device]
    subprocess.run(program, env=os.environ | variables, check=True, timeout=120)


def test_a_client_exits_cleanly(shard):
    round_trip(shard, "cpu", {})
    assert status(shard).pool.read_bytes == 27 * MIB


@pytest.mark.rdma
@pytest.mark.parametrize("device", DEVICES)
def test_through_an_rdma_device(start_shard, device):
    variables = hardware.rdma_variables()
    round_trip(shard := start_shard(64 * MIB, "--ucx", variables=variables), device, variables)
    assert status(shard).pool.read_bytes == 27 * MIB


def test_a_shard_with_a_token_takes_ucx_clients_only_if_told_to(start_shard, caplog):
    shard = start_shard(MIB, "--token", "secret")
    with kvstore.connect(shard.address, "ucx", "secret", timeout_s=10) as cache:
        assert put(cache, KEYS, 10) == 0
    assert troubles(shard.address, "protocol") >= 1
    assert "start it with --ucx" in caplog.text
    assert not psutil.Process(shard.process.pid).children()
    shard.process.kill()
    shard.process.wait()


@pytest.mark.parametrize(
    ("ours", "theirs", "works", "chosen"),
    [
        (True, True, True, "ucx"),
        (True, True, False, "tcp"),
        (True, False, True, "tcp"),
        (False, True, True, "tcp"),
    ],
)
def test_beyond_shared_memory_auto_takes_ucx_where_both_have_rdma_and_it_works(
    shard, monkeypatch, ours, theirs, works, chosen
):
    monkeypatch.setattr("kvstore.client.connection_pool.has_rdma", lambda: ours)
    if not works:
        monkeypatch.setattr(UcxClientEnd, "greet", Mock(side_effect=UcxError("no fabric")))
    offer = sign_in(shard)
    offer.shm_socket, offer.rdma = "elsewhere", theirs
    tcp = TcpClientEnd(Address("127.0.0.1", offer.frames_port))
    route = ConnectionPool.open(offer, "auto", tcp, Deadline.allowing(20))
    route.close()
    assert route.end.name == chosen


def test_status_shows_the_path_and_each_clients_transport(shard, cache):
    report = json.loads(command("status", shard.address, "--json").stdout)
    assert report["transport"] == "shm"
    assert report["connections_by_transport"]["ucx"] >= 1
    assert "shm from here" in command("status", shard.address).stdout


def test_a_missing_library_names_its_fix(monkeypatch):
    monkeypatch.setattr(agent, "_PACKAGES", ("nixl_not_installed",))
    with pytest.raises(UcxError, match="pip install --no-deps nixl-cu12"):
        Agent(True, serves=False)


def test_a_low_memlock_names_its_fix(monkeypatch):
    monkeypatch.setattr(shard_end, "has_rdma", lambda: True)
    monkeypatch.setattr(hardware, "_CAP_IPC_LOCK", 0)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (MIB, MIB))
    gates = shard_end.ArenaRegistration(Mock(view=bytes(2 * MIB)), loopback=False)
    with pytest.raises(UcxError, match=r"pin 2 MiB and memlock is 1 MiB.*ulimit -l unlimited"):
        gates.current()


@pytest.mark.parametrize(
    ("loaded", "cuda", "chosen"),
    [(None, "12.8", "nixl_cu12"), (None, "13.0", "nixl_cu13"), ("nixl_cu12", "13.0", "nixl_cu12")],
)
def test_of_two_nixl_builds_the_engines_is_used(monkeypatch, loaded, cuda, chosen):
    modules = {"torch": SimpleNamespace(version=SimpleNamespace(cuda=cuda)), loaded: None}
    monkeypatch.setattr(agent, "sys", SimpleNamespace(modules=modules))
    monkeypatch.setattr(agent.importlib.util, "find_spec", lambda name: True)
    assert agent.find_library() == chosen

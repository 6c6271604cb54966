"""Bad bytes get a clear refusal, and whoever was being served still is."""

import contextlib
import mmap
import os
import random
import resource
import signal
import socket
import struct

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvstore
from kvstore.base.limits import MAX_CONNECTIONS, MAX_KEYS_PER_CALL
from kvstore.local import Worker
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import ProtocolError
from kvstore.wire.shard_pb2_grpc import ShardStub
from support import (
    MIB,
    RawClient,
    chain,
    checked_get,
    freeze,
    put,
    sign_in,
    status,
    troubles,
    wait_until,
)

KEYS = chain("kept", 4)
KEY, SIZE = KEYS[0], struct.pack("<I", 100)


def frame(body=b"", **request):
    body = body or pb.Request(**request).SerializeToString()
    return struct.pack("<I", len(body)) + body


def report(**fields):
    return frame(report={"run": 1, "lasts_ms": 1000, "afresh": True} | fields)


@pytest.fixture
def bystander(shard):
    with kvstore.connect(shard.address, timeout_s=10) as cache:
        put(cache, KEYS, 100)
        yield cache
        wait_until(lambda: cache.transport)
        assert checked_get(cache, KEYS, 100) == len(KEYS)


pytestmark = pytest.mark.usefixtures("bystander")


def test_each_bad_frame_is_refused_with_its_cause(shard, port):
    cases = [
        (False, b"GET / HTTP/1.1\r\n\r\n", "over the limit of 1024"),
        (False, frame(lookup={}), "must be a Hello"),
        (False, frame(hello={"ticket": bytes(16)}), "this shard's ticket"),
        (True, b"\xff\xff\xff\xff", "4294967295 bytes is over the limit of 8388608"),
        (True, frame(b"\xff" * 9), "not a kvstore message"),
        (True, frame(b"\x80\x04\x95 a pickle"), "not a kvstore message"),
        (True, frame(), "unknown frame"),
        (True, frame(locate={"keys": bytes(17)}), "17 bytes are not a whole number"),
        (True, frame(locate={"replicas": ["r"] * 4097}), "limit of 4096 replicas"),
        (True, report(profile={"name": "r" * 70_000}), "a profile is over the limit"),
        (True, report(profile={"load_s_per_token": float("nan")}), "a token cannot take nan"),
        (True, report(changes=[{}] * 4097), "over the limit of 4096 changes"),
        (True, report(changes=[{"keys": KEY}]), "not the places of 1 keys"),
        (True, frame(commit={}), "commit cannot start"),
        (True, frame(lookup={"keys": bytes(17)}), "17 bytes are not a whole number"),
        (True, frame(lookup={"keys": KEY * (MAX_KEYS_PER_CALL + 1)}), "262145 keys"),
        (True, frame(lease={"keys": KEY}), "0 sizes came with 1 keys"),
        (True, frame(lease={"keys": KEY, "sizes": b"abc"}), "whole number of sizes"),
        (True, frame(reserve={"keys": KEY, "sizes": bytes(4)}), "outside the limits"),
        (True, frame(reserve={"keys": KEY, "sizes": b"\xff" * 4}), "outside the limits"),
        (True, frame(reserve={"keys": KEY, "sizes": SIZE, "parent": b"x"}), "parent has 1"),
    ]
    for greet, data, cause in cases:
        with RawClient(shard, port, greet) as raw:
            raw.channel.send_payload([memoryview(data)])
            assert cause in raw.refusal()
    assert status(shard).refused_connections == len(cases)


def test_a_write_cut_at_any_byte_stores_nothing(shard):
    keys, offer = chain("cut", 1), sign_in(shard)
    whole = frame(reserve={"keys": keys[0], "sizes": SIZE}) + bytes(100) + frame(commit={})
    for length in range(len(whole) + 1):
        assert status(shard).pool.blocks == len(KEYS)
        with RawClient(shard, "tcp", offer=offer) as raw:
            raw.channel.socket.sendall(whole[:length])
            raw.channel.socket.shutdown(socket.SHUT_WR)
            raw.channel.await_hang_up()
    assert status(shard).pool.blocks == len(KEYS) + 1


def test_seeded_mutations_of_good_frames(shard, port, capfd):
    rng, offer = random.Random(0), sign_in(shard)
    good = [
        frame(lookup={"keys": KEY * 2}),
        frame(lease={"keys": KEY, "sizes": SIZE, "lease_ms": 99}) + frame(release={}),
        frame(reserve={"keys": bytes(16), "sizes": SIZE, "parent": KEY}) + frame(commit={}),
    ]
    for _ in range(400):
        data = bytearray(rng.choice(good))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        with RawClient(shard, port, offer=offer) as raw, contextlib.suppress(ConnectionError):
            raw.channel.socket.sendall(data)
            raw.channel.socket.shutdown(socket.SHUT_WR)
            raw.channel.await_hang_up()
    assert status(shard).refused_connections > 50
    assert "Traceback" not in capfd.readouterr().err


def test_stalled_connections_are_ended(shard):
    with (
        RawClient(shard, "tcp", greet=False) as silent,
        RawClient(shard, "shm") as in_a_frame,
        RawClient(shard, "tcp") as in_a_payload,
    ):
        in_a_frame.channel.socket.sendall(frame(lookup={"keys": KEY})[:-1])
        in_a_payload.reserve(chain("stalled", 1), 100)
        for raw in (silent, in_a_frame, in_a_payload):
            assert not raw.channel.has_more()
        assert status(shard).refused_connections == 3


def test_connections_past_the_limit_are_refused(shard):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    offer = sign_in(shard)
    with contextlib.ExitStack() as stack:
        crowd = [
            stack.enter_context(RawClient(shard, "tcp", offer=offer))
            for _ in range(MAX_CONNECTIONS - status(shard).connections)
        ]
        with RawClient(shard, "tcp", greet=False, offer=offer) as raw:
            raw.channel.send(pb.Request(hello={"ticket": offer.ticket}))
            assert "limit of 4096 connections" in raw.refusal()
        # Those within it are all served, even when they ask at one moment.
        freeze(shard.process)
        for raw in crowd:
            raw.channel.deadline = Deadline.allowing(15)
            raw.channel.send(pb.Request(lookup={"keys": KEY}))
        shard.process.send_signal(signal.SIGCONT)
        assert {raw.channel.receive(pb.Reply, MIB).lookup.count for raw in crowd} == {1}
    wait_until(lambda: status(shard).connections < 5)


class GrpcUser:
    """grpcio, in a process of its own because this one forks."""

    def __init__(self, address):
        self.channel = grpc.insecure_channel(address)

    def lookup(self, keys):
        try:
            return ShardStub(self.channel).Lookup(pb.LookupRequest(keys=keys), timeout=10).count
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"

    def health(self):
        stub = health_pb2_grpc.HealthStub(self.channel)
        return stub.Check(health_pb2.HealthCheckRequest(), timeout=10).status


def test_the_grpc_port(shard):
    address = Address.parse(shard.address)
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    for data in (b"\xff" * 64, preface[:9], preface + random.Random(0).randbytes(5000)):
        with socket.create_connection(address) as connection:
            connection.sendall(data)
    with Worker(GrpcUser, shard.address) as user:
        assert "INVALID_ARGUMENT: 3 bytes" in user.call(GrpcUser.lookup, b"abc")
        assert "larger than max" in user.call(GrpcUser.lookup, bytes(9 * MIB))
        assert user.call(GrpcUser.lookup, b"".join(KEYS) + bytes(16)) == len(KEYS)
        assert user.call(GrpcUser.health) == health_pb2.HealthCheckResponse.SERVING


def test_a_failed_grpc_call_gives_its_reason(shard, monkeypatch):
    monkeypatch.setattr("kvstore.wire.control._SERVICE", "another.Service")
    with pytest.raises(ProtocolError, match="gRPC status 12: Method not found"):
        sign_in(shard)


def test_a_client_given_the_frame_port_misses_and_says_why(shard):
    address = f"127.0.0.1:{sign_in(shard).frames_port}"
    with kvstore.connect(address) as cache:
        assert cache.lookup(KEYS) == 0
    assert troubles(address, "protocol") == 1


def test_a_client_cannot_resize_the_arena(shard):
    offer = sign_in(shard)
    with RawClient(shard, "shm", greet=False) as raw:
        raw.ask("welcome", hello={"ticket": offer.ticket})
        raw.channel.send(pb.Request(map_arena={}))
        raw.channel.await_readable()
        [descriptor] = socket.recv_fds(raw.channel.socket, 1, 1)[1]
    with pytest.raises(PermissionError):
        os.ftruncate(descriptor, mmap.PAGESIZE)
    os.close(descriptor)


@pytest.mark.parametrize(
    "leased",
    [
        {"count": 2, "extents": [0, 200]},
        {"count": 1, "extents": [0, 99]},
        {"count": 1, "extents": [0]},
        {"count": 1, "extents": [-64, 100]},
        {"count": 1, "extents": [64 * MIB - 99, 100]},
        {"count": 1, "extents": [2**63 - 1, 100]},
        {"count": 1, "extents": [0, -100, 0, 200]},
        {"mismatch": {"position": 1}, "extents": []},
    ],
)
def test_a_bad_reply_is_a_miss(shard, bystander, monkeypatch, leased):
    ask = Channel.ask

    def tampered(self, request, expected):
        reply = ask(self, request, expected)
        extents = np.array(leased["extents"], "<i8").tobytes()
        return pb.Reply(leased=leased | {"extents": extents}) if expected == "leased" else reply

    before = troubles(shard.address, "protocol")
    with monkeypatch.context() as patch:
        patch.setattr(Channel, "ask", tampered)
        assert checked_get(bystander, [KEY], 100) == 0
    assert troubles(shard.address, "protocol") == before + 1

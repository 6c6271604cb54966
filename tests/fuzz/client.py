"""What a client reads from shards: frames, topologies, and gRPC. Nothing here is dialled."""

import socket
import struct
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from hpack import Encoder
from hyperframe import frame as h2

import kvstore
from fuzz.wire import ARENA_BYTES, numbers
from kvstore.client import calls
from kvstore.client.shard_client import ShardClient
from kvstore.transport.shm import ShmClientEnd
from kvstore.transport.tcp import TcpClientEnd
from kvstore.wire import control
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.channel import Channel, frame
from kvstore.wire.deadline import Deadline

NOWHERE = Address("shard.invalid", 7400)
BLOCK_BYTES = 8
PROFILE = {"name": "r", "model": "m", "block_tokens": 2, "prefill_s_per_token": 1e-4}


def topology(draw):
    members = [
        {"id": f"s{n}", "address": f"s{n}.invalid:7400", "weight": 1, "zone": draw.pick("a", "b")}
        for n in range(draw.below(4))
    ]
    facts = {"digest": draw.below(256), "as_of_ms": draw.below(256), "copies": 2}
    return pb.Topology(clustered=True, members=members, **facts)


def answer(draw, request):
    """What a sound shard might say."""
    body = getattr(request, kind := request.WhichOneof("kind"))
    keys = getattr(body, "keys", b"") + getattr(body, "other_keys", b"")
    count = len(keys) // 16 - draw.one_in(4) * bool(keys)
    extents = np.array([0, count * BLOCK_BYTES]).tobytes()
    present = bytes(not draw.one_in(8) for _ in keys[::16])
    wanted = [change.keys[::16] for change in request.report.changes]
    hot = {"hot_keys": draw.key(), "hot_copies": [draw.below(5)]}
    return {
        "lookup": lambda: {"lookup": {"count": count}},
        "probe": lambda: {"probed": {"present": present}},
        "lease": lambda: {"leased": {"count": count, "extents": extents, "more": draw.one_in(8)}},
        "release": lambda: {"released": {"stood": True}},
        "reserve": lambda: {"reserved": {"positions": numbers(*range(count)), "extents": extents}},
        "commit": lambda: {"committed": {"count": draw.below(3)}},
        "heartbeat": lambda: {"news": {"topology": topology(draw), **hot}},
        "report": lambda: {"reported": {"wanted": wanted}},
        "locate": lambda: {"located": {"present": present, "profiles": [PROFILE], "held": [count]}},
    }[kind]()


class AnsweredChannel(Channel):
    def __init__(self, draw, ours, theirs, with_payload):
        super().__init__(ours, Deadline.allowing(60))
        self._draw, self._theirs, self._with_payload = draw, theirs, with_payload

    def send(self, request):
        reply = pb.Reply(**answer(self._draw, request))
        payload = bytes(reply.leased.count * BLOCK_BYTES * self._with_payload)
        self._theirs.sendall(self._draw.mangle(frame(self._draw.vary_message(reply)), 16) + payload)

    def _wait(self, poll):
        if not poll.poll(0):
            raise TimeoutError


class InTurn:
    """For a pool of threads, so that an input always takes the same course."""

    def __init__(self, *_):
        pass

    def submit(self, task):
        (done := Future()).set_result(task())
        return done

    def shutdown(self, wait):
        pass


def fuzz_client_frames(draw):
    end, troubles = TcpClientEnd(NOWHERE), []
    if draw.one_in(2):
        end = ShmClientEnd("")
        end._mapping = SimpleNamespace(
            view=memoryview(bytearray(ARENA_BYTES)), start_faulting=lambda: None
        )

    class DrawnShardClient(ShardClient):
        transport = end.name

        def start(self):
            self._first_attempt_over.set()

        def call(self, exchange, deadline):
            ours, theirs = socket.socketpair()
            with ours, theirs:
                try:
                    return exchange(AnsweredChannel(draw, ours, theirs, end.name == "tcp"), end)
                except OSError as error:
                    troubles.append(error)
                    return 0

        def ask(self, request, deadline, wait_s):
            return request, deadline

        def hear(self, question, answer):
            return calls.ask(self, question[0], answer, question[1])

        def hear_news(self):
            def ping(channel, _):
                news = channel.ask(pb.Request(heartbeat={}), "news").news
                self._ping(SimpleNamespace(ping=lambda *_: news), channel.deadline)

            self.call(ping, None)

    with ExitStack() as stack:
        stack.enter_context(patch("kvstore.client.cluster_view.ShardClient", DrawnShardClient))
        stack.enter_context(patch("kvstore.client.cluster_view.ThreadPoolExecutor", InTurn))
        cache = stack.enter_context(kvstore.connect(str(NOWHERE), timeout_s=60))
        for _ in range(2):
            draw.pick(*cache._view._clients()).hear_news()
        _use(draw, cache)
    return not troubles


def _use(draw, cache):
    keys = draw.some(draw.key, 6)
    blocks = [bytearray(BLOCK_BYTES) for _ in keys]
    match draw.below(6):
        case 0:
            assert 0 <= cache.lookup(keys) <= len(keys)
        case 1 | 2:
            try:
                assert 0 <= draw.pick(cache.put, cache.get)(keys, blocks) <= len(keys)
            except ValueError as error:
                if "but the stored block has" not in str(error):
                    raise
        case 3:
            assert len(cache.present(keys)) == len(keys)
        case 4:
            for score in cache.score(list(range(9)), draw.pick(None, ["r", "other"])):
                pb.ReplicaScore(**score._asdict())  # as a shard passes it on
                assert score.local_tokens + score.tier_tokens + score.recompute_tokens == 9
                assert score.first_token_s >= 0
        case 5:
            with patch("threading.Thread"):  # its steps are taken here
                replica = cache.replica("r")
            wanted = [replica.use(keys), replica.drop(keys)]
            shards = cache._view.live_shards(Deadline.allowing(60))
            replica._resync(shards)
            replica._report_changes(shards, to_all=True)
            assert [len(each.result(0)) for each in wanted] == [len(keys)] * 2


def fuzz_grpc_reply(draw):
    offer = pb.SignInReply(ticket=b"t", frames_port=1, topology=topology(draw))
    body = offer.SerializeToString()
    body = draw.mangle(len(body).to_bytes(5) + body, 8)

    def headers(flags, *pairs):
        odd = draw.some(lambda: (draw.pick("content-length", "te", ":status"), draw.text()), 1)
        pairs = [*pairs, *odd * draw.one_in(4)]
        return h2.HeadersFrame(1, draw.mangle(Encoder().encode(pairs), 16), flags=flags)

    status = draw.pick("0", "0", "0", "16", draw.text())
    frames = [
        headers(["END_HEADERS"], (":status", "200")),
        h2.DataFrame(1, body[:3]),
        h2.DataFrame(1, body[3:]),
        headers(["END_HEADERS", "END_STREAM"], ("grpc-status", status), ("grpc-message", "%ff")),
    ]
    setting = b"".join(draw.some(lambda: struct.pack(">HI", draw.below(10), draw.number(32)), 1))
    parts = [len(setting).to_bytes(3) + b"\4" + bytes(5) + setting]
    parts += [each.serialize() for each in frames]
    while draw.one_in(3):  # a frame of any type
        head = bytes([draw.below(12), draw.below(64)]) + draw.below(4).to_bytes(4)
        content = draw.take(draw.below(12))
        parts.insert(draw.below(len(parts)), len(content).to_bytes(3) + head + content)
    parts = iter([*(draw.mangle(part, 24) for part in parts), b""])
    peer = SimpleNamespace(getpeername=lambda: NOWHERE, recv=lambda _: next(parts))
    peer.settimeout = peer.sendall = lambda _: None
    with patch.object(control, "_dial", lambda *_: nullcontext(peer)):
        try:
            reply = control.sign_in(NOWHERE, "", Deadline.allowing(60))[1]
        except OSError:
            return False
    # Half an answer must not pass for a whole one.
    assert reply.ticket or int.from_bytes(body[:5]) == len(body) - 5
    return True

"""What a shard reads from its clients, and the native loops under both ends."""

import socket
import struct
from contextlib import closing, suppress
from functools import cache
from types import SimpleNamespace

import numpy as np

from kvstore.base.arrays import KEY
from kvstore.base.key_index import KeyIndex
from kvstore.base.limits import MAX_BLOCK_BYTES, MAX_PIN_S
from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.eviction.lru import TailFirstLru
from kvstore.shard.access import Access
from kvstore.shard.grpc_service import ShardService
from kvstore.shard.known_models import KnownModels
from kvstore.shard.metadata import ShardMetadata
from kvstore.shard.metrics import Metrics
from kvstore.shard.quotas import Quota
from kvstore.shard.scorer import Scorer
from kvstore.shard.session import Session
from kvstore.store import views as v
from kvstore.store.tiered_store import TieredStore
from kvstore.transport import _copy
from kvstore.transport.contract import Arena
from kvstore.transport.tcp import TcpShardEnd
from kvstore.transport.ucx.shard_end import UcxAccess
from kvstore.wire import packed
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.channel import Channel, frame
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import ProtocolError

ARENA_BYTES = 4096


def numbers(*values):
    return struct.pack(f"<{len(values)}I", *values)


def exchange(draw):
    """What a client sends in one, if the shard lacks the blocks of a put and has those of a get."""
    listed = draw.some(draw.key, 5)
    keys, sizes = b"".join(listed), [1 + key[0] * 100 for key in listed]
    described = {"keys": keys, "sizes": numbers(*sizes), "lease_ms": 1000}
    reserve = described | {
        "parent": draw.pick(b"", draw.key()),
        "labels": draw.take(len(keys) // 2),
    }
    change = {"keys": keys, "positions": numbers(*range(len(listed))), "chain_blocks": len(listed)}
    profile = {"name": "r", "block_tokens": 16, "block_bytes": 64, "prefill_s_per_token": 1e-4}
    report = {"run": draw.below(2), "lasts_ms": 60_000, "afresh": not draw.one_in(2)}
    prompt = {"prompt": {"blocks": 5, "matched_blocks": 2, "origin": 2, "turns": 3, "session": 1}}
    prompted = prompt | {"chain_positions": change["positions"], "may_decline": True}
    terms = {"salt": 7, "ttl_ms": draw.pick(0, 1, 60_000), "age_ms": 5, "model_name": "m"}
    changes = draw.some(lambda: change | draw.pick({}, prompt) | {"kind": draw.below(3)}, 3)
    request, *rest = draw.pick(
        [{"reserve": reserve}, {"commit": {}}],
        [{"reserve": reserve | {"kind": draw.below(4)}}, {"commit": {}}],
        [{"reserve": reserve | terms | prompted}, {"commit": {}}],
        [{"lease": described | prompt}, {"release": {}}],
        [{"pin": {"keys": keys, "name": draw.key(), "lasts_ms": draw.pick(0, 60_000)}}],
        [{"probe": {"keys": keys, "recognize": True, "prefetch": draw.one_in(2)}}],
        [{"report": report | {"profile": profile, "changes": changes}}],
        [{"lookup": {"keys": keys}}],
        [{"probe": {"keys": keys[:16], "other_keys": keys[16:], "were_read": True}}],
        [{"locate": {"keys": keys}}],
        [{"heartbeat": {}}],
    )
    first = frame(draw.vary_message(pb.Request(**request)))
    return draw.mangle(first + b"".join(frame(pb.Request(**each)) for each in rest), 12)


class PayloadlessEnd(TcpShardEnd):
    """What a put must send depends on the answer, which this client does not wait for."""

    def __init__(self):
        pass

    def serve_write(self, channel, arena, extents):
        assert ((extents >= 0) & (extents.sum(axis=1) <= ARENA_BYTES)[:, None]).all()


@cache
def _metrics():
    return Metrics(pb.StatusReply)


def fuzz_shard_frames(draw):
    arena = v.page_buffer(ARENA_BYTES)
    policy = draw.pick(HitDensityPolicy, TailFirstLru)()
    store = TieredStore(arena, policy, clustered=True)
    tenant = SimpleNamespace(store=store, arena=Arena(-1, arena), quota=Quota(""), inbox=None)
    tenants = SimpleNamespace(by_ticket={b"ticket": tenant}.get)
    tenants.models = KnownModels(ShardMetadata([]), [])
    hello, refusals = frame(pb.Request(hello={"ticket": b"ticket"})), 0
    no_ucx = UcxAccess([], loopback=True, allowed=False)
    for _ in range(connections := draw.below(12)):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.sendall(draw.mangle(hello, 64) + exchange(draw))
            theirs.shutdown(socket.SHUT_WR)
            channel = Channel(ours, Deadline.allowing(60))
            session = Session(channel, PayloadlessEnd(), tenants, None, no_ucx, _metrics())
            try:
                with closing(session):
                    session.serve(admit=len)
            except ConnectionError:
                refusals += 1
    store.memory.check()
    status = store.status()
    assert status.leases == status.reservations == 0
    # Nothing is pinned for good: one block can still take the whole arena.
    store.retention.clock.follow(store.retention.clock.now_ms() + 1000 * MAX_PIN_S + 1000)
    store.pins.tend()
    put = store.reserve(b"n" * 16, np.array([ARENA_BYTES]), b"", 1, 0)
    assert put.reservation.payload_bytes == ARENA_BYTES
    return refusals < connections / 2


class AbortedError(Exception):
    pass


def fuzz_shard_rpcs(draw):
    def abort(code, reason):
        raise AbortedError(reason.encode())

    store = TieredStore(v.page_buffer(ARENA_BYTES), TailFirstLru())
    profile = draw.vary_message(pb.Profile(name="r", block_tokens=2, parts=["k", "v"]), 8)
    with suppress(ProtocolError):
        store.replicas.apply_report(pb.Report(afresh=True, lasts_ms=60_000, profile=profile))
    tenants = {"": SimpleNamespace(store=store)}
    files = dict.fromkeys(["tenants", "token_file", "admin_token_file", "tls"])
    service = ShardService(
        tenants=tenants,
        cluster=None,
        purger=None,
        scorer=Scorer(tenants, {}, None),
        access=Access(SimpleNamespace(token="t", admin_token="a", **files)),
        ports=pb.SignInReply(),
        status=lambda _: pb.StatusReply(),
    )
    method, request = draw.pick(
        (service.SignIn, pb.SignInRequest(token="t")),
        (service.Status, pb.StatusRequest(token="a")),
        (service.Lookup, pb.LookupRequest(token="t", keys=draw.key())),
        (service.Score, pb.ScoreRequest(token="t", token_ids=range(5), replicas=["r"])),
    )
    try:
        method(draw.vary_message(request, 4), SimpleNamespace(abort=abort)).SerializeToString()
    except AbortedError:
        return False
    return True


def fuzz_packed_fields(draw):
    count = draw.below(4)
    data = draw.mangle(numbers(*(draw.pick(n + 1, n + 1, draw.number(32)) for n in range(count))))
    pairs = draw.some(lambda: [draw.pick(7, 7, draw.number()) for _ in range(2)], 4)
    extents = draw.mangle(np.array(pairs, np.uint64).tobytes())
    payload_bytes = sum(length for _, length in pairs) % 2**64 % 2**40
    try:
        match draw.below(4):
            case 0:
                sizes = packed.unpack_sizes(data, count).tolist()
                assert [size for size in sizes if 1 <= size <= MAX_BLOCK_BYTES][:count] == sizes
            case 1:
                positions = packed.unpack_positions(data, 5).tolist()
                assert positions == sorted({*positions} & {*range(5)})
            case 2:
                places = packed.unpack_chain_positions(data, count).tolist()
                assert places == sorted(places)[:count]
            case 3:
                pairs = packed.unpack_extents(extents, payload_bytes).tolist()
                assert all(0 <= offset <= offset + length < 2**63 for offset, length in pairs)
                assert sum(length for _, length in pairs) == payload_bytes
    except ProtocolError:
        return False
    return True


def fuzz_native_copy(draw):
    """Against slices, and within a margin that must stay as it is."""
    memory, margin = bytearray(range(256)) * 3, slice(256, 512)
    before, to_arena = bytes(memory), draw.one_in(2)
    pairs = draw.some(lambda: [draw.pick(*[draw.below(128)] * 5, draw.number()) for _ in "ab"], 5)
    extents = np.array(pairs, np.uint64).astype(np.int64).reshape(-1, 2)
    buffers = draw.some(lambda: bytearray(b"b" * draw.below(60)), 3)
    skip = draw.pick(0, 0, draw.below(100), draw.number() - 2**63)
    try:
        copied = _copy.copy(memoryview(memory)[margin], extents, skip, buffers, to_arena, 2, 60)
    except IndexError:
        assert memory == before
        return False
    assert (memory[:256], memory[512:]) == (before[:256], before[512:])
    places = [
        at for offset, length in extents.tolist() for at in range(offset, offset + length)[:999]
    ]
    assert [memory[margin][at] for at in places[skip:][:copied]] == list(b"".join(buffers))
    return True


def fuzz_native_keys(draw):
    """Joined and then indexed, against a dict."""
    index, slot_by_key = KeyIndex(), {}
    for _ in range(draw.below(12)):
        keys = draw.some(lambda: draw.mangle(draw.key()[:15] + draw.take(1), 64), 24)
        try:
            joined = packed.pack_keys([*keys, *draw.some(draw.value, draw.one_in(32))])
        except (TypeError, ValueError):
            return False
        assert joined == b"".join(keys)
        assert index.find(joined).tolist() == [slot_by_key.get(key, 0) for key in keys]
        slots = index.claim(np.frombuffer(joined, KEY))
        won = [slot_by_key.setdefault(*each) == each[1] for each in zip(keys, slots, strict=True)]
        assert index.publish(slots).tolist() == won
        gone = [slot_by_key.pop(key) for key in list(slot_by_key)[:: 2 + draw.below(8)]]
        index.remove(gone := np.array(gone, np.int64))
        index.recycle(gone)
    return True


def fuzz_address(draw):
    """Peers' addresses come from Redis and from shards. None is dialled here."""
    host = draw.pick("kv-0.kv.svc.", "[::1]", "[fe80::1%eth0]", "127.0.0.1")
    if draw.one_in(3):
        host = "".join(draw.some(lambda: draw.pick(*".:%_a0", "a" * 63), 6)).join(
            draw.pick("[]", "  ")
        )
    try:
        address = Address.parse(draw.mangle(f"{host}:7400".encode()).decode(errors="replace"))
    except ValueError:
        return False
    address.host.encode("idna")  # as getaddrinfo does, whose callers expect only OSError
    assert Address.parse(str(address)) == address
    return True

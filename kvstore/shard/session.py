"""One client connection on the shard, from Hello to hang-up."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from kvstore.base.arrays import KEY
from kvstore.base.labels import MARK_FIELDS, MARKS, Marks, models_of
from kvstore.base.limits import MAX_GREETING_BYTES, MAX_MODELS, MAX_REQUEST_BYTES, MAX_TTL_S
from kvstore.keys import KEY_BYTES
from kvstore.shard.cluster.agent import ClusterAgent
from kvstore.shard.metrics import Metrics
from kvstore.shard.tenants import TenantRegistry
from kvstore.store.disk_inbox import DiskInbox
from kvstore.store.leases import LeasedRead, PutUse, Reservation, SizeMismatchError
from kvstore.store.segment import HEADER, Headers
from kvstore.transport.contract import Arena, ShardEnd
from kvstore.transport.ucx.shard_end import UcxAccess
from kvstore.wire import packed
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import ProtocolError

# How long a client may stall inside a frame or a payload. Between frames it may idle for ever.
STALL_S = 10.0


class Session:
    """The shard's side of one frame connection. `FrameServer` runs it on a thread of its own.

    The first frame names the tenant. After that the session takes one exchange at a time: it checks
    the request, calls the tenant's `TieredStore`, and lets the transport move the payload. Only its
    own thread uses a session, so it has no lock. shard.proto gives the order of the frames.
    """

    def __init__(
        self,
        channel: Channel,
        end: ShardEnd,
        tenants: TenantRegistry,
        cluster: ClusterAgent | None,
        ucx: UcxAccess,
        metrics: Metrics,
    ) -> None:
        self._channel = channel
        self._end = end
        self._tenants = tenants
        self._cluster = cluster
        self._ucx = ucx
        self._metrics = metrics
        self._reservation: Reservation | None = None

    @property
    def transport(self) -> str:
        return self._end.name

    def serve(self, admit: Callable[[str], None]) -> None:
        """Returns when the client hangs up between two exchanges, and raises otherwise.

        `admit` is given the tenant's name, and raises if that may not have another connection.
        """
        self._greet(admit)
        while self._channel.has_more():
            started = time.perf_counter()
            request = self._receive()
            if not self._tenants.by_ticket(self._ticket):
                raise ProtocolError("the token that this connection signed in with was withdrawn")
            match request.WhichOneof("kind"):
                case "lookup":
                    operation = self._lookup(request.lookup)
                case "lease":
                    operation = self._get(request.lease)
                case "reserve":
                    operation = self._put(request.reserve)
                case "probe":
                    operation = self._probe(request.probe)
                case "report":
                    operation = self._report(request.report)
                case "pin":
                    operation = self._pin(request.pin)
                case "locate":
                    located = self._store.replicas.locate(request.locate)
                    self._channel.send(pb.Reply(located=located))
                    operation = None
                case "heartbeat":
                    self._channel.send(pb.Reply(news=self._news(request.heartbeat)))
                    operation = None
                case kind:
                    raise ProtocolError(f"{kind or 'an unknown frame'} cannot start an exchange")
            if operation:
                self._timers[operation].observe(time.perf_counter() - started)

    def close(self) -> None:
        """Aborts a put that was not committed. Its memory is freed once the client cannot write."""
        if reservation := self._reservation:
            self._memory.abort(reservation)
            free = partial(self._memory.free_aborted, reservation)
            self._end.cut_off(self._channel, reservation.payload_bytes, free)

    def _greet(self, admit: Callable[[str], None]) -> None:
        request = self._channel.receive(pb.Request, MAX_GREETING_BYTES)
        if not (tenant := self._tenants.by_ticket(request.hello.ticket)):
            raise ProtocolError("the first frame must be a Hello with this shard's ticket: sign in")
        admit(tenant.quota.name)
        self._ticket = request.hello.ticket
        self._client = request.hello.client or id(self)
        self._tenant, self._store, self._memory = tenant, tenant.store, tenant.store.memory
        if request.hello.ucx:
            self._end = self._ucx.end_for(tenant.arena)
        self._timers = self._metrics.timers(self._end.name)
        self._channel.send(pb.Reply(welcome=pb.Welcome()))
        self._end.greet(self._channel, tenant.arena)

    def _news(self, request: pb.Heartbeat) -> pb.News:
        if request.HasField("traffic"):
            self._tenant.traffic.add(request.traffic)
            for model in request.traffic.models[:MAX_MODELS]:
                self._tenants.models.note(model.tag, [model.name])
        if not self._cluster:
            return pb.News()
        return self._cluster.news(self._tenant, request.topology_digest)

    def _report(self, report: pb.Report) -> str | None:
        reported = self._store.replicas.apply_report(report)
        if report.afresh:
            self._tenants.models.note(report.profile.model_tag, report.profile.model_names)
        self._channel.send(pb.Reply(reported=reported))
        return None

    def _pin(self, request: pb.Pin) -> str | None:
        packed.count_keys(request.keys)
        if len(request.name) != KEY_BYTES:
            raise ProtocolError(f"a pin's name has {len(request.name)} bytes, not {KEY_BYTES}")
        count = 0
        if request.lasts_ms:
            count = self._store.pins.pin(request.keys, request.name, request.lasts_ms / 1000)
        else:
            self._store.pins.unpin(request.keys, request.name)
        self._channel.send(pb.Reply(pinned=pb.Pinned(count=count)))
        return None

    def _probe(self, request: pb.Probe) -> str | None:
        keys, other_keys = request.keys, request.other_keys
        packed.count_keys(keys)
        packed.count_keys(keys + other_keys)
        if request.were_read:
            self._store.note_read_elsewhere(other_keys)
        if request.prefetch:
            self._store.prefetch(keys)
            keys, other_keys = b"", keys + other_keys
        in_memory = self._memory.holds(keys + other_keys) if request.explain else None
        probed = pb.Probed(present=self._store.probe(keys, other_keys).tobytes())
        if in_memory is not None:
            probed.causes = self._store.explain(keys + other_keys, in_memory).tobytes()
        if request.recognize:
            with self._memory.policy() as policy:
                probed.known_keys, prompt = policy.recognize(keys or other_keys, request.session)
            if message := packed.pack_prompt(prompt):
                probed.prompt.CopyFrom(message)
        self._channel.send(pb.Reply(probed=probed))
        return "lookup"

    def _lookup(self, request: pb.LookupRequest) -> str | None:
        keys = request.keys
        key_count = packed.count_keys(keys)
        reply = pb.Reply()
        in_memory = self._memory.holds(keys) if request.explain else None
        reply.lookup.count = self._store.lookup(keys)
        if in_memory is not None:
            reply.lookup.causes = self._store.explain(keys, in_memory).tobytes()
        self._channel.send(reply)
        return "lookup" if key_count else None

    def _get(self, request: pb.Lease) -> str:
        keys = request.keys
        sizes = packed.unpack_sizes(request.sizes, packed.count_keys(keys))
        windows = self._store.read(
            keys,
            sizes,
            request.lease_ms / 1000,
            request.patience_ms / 1000,
            request.reported,
            packed.unpack_prompt(request),
        )
        try:
            with contextlib.closing(windows):
                for read in windows:
                    if not self._deliver(read):
                        break
        except SizeMismatchError as error:
            self._channel.send(pb.Reply(leased=pb.Leased(mismatch=_mismatch(error))))
        return "get"

    def _deliver(self, read: LeasedRead) -> bool:
        """Lets the client copy one leased window, and returns whether the read may go on."""
        delivered = False
        try:
            leased = pb.Leased(
                count=len(read.lease.slots),
                extents=packed.pack_extents(read.extents),
                more=read.remaining_blocks > 0,
            )
            self._channel.deadline = Deadline.allowing(STALL_S, read.payload_bytes)
            self._channel.send(pb.Reply(leased=leased))
            if read.payload_bytes:
                self._end.serve_read(self._channel, self._tenant.arena, read.extents)
                self._await("release")
                delivered = True
        finally:
            lease_valid = self._memory.release(read, delivered)
        if delivered:
            self._channel.send(pb.Reply(released=pb.Released(stood=lease_valid)))
        return lease_valid or not delivered

    def _put(self, request: pb.Reserve) -> str | None:
        keys, parent = request.keys, request.parent
        sizes = packed.unpack_sizes(request.sizes, packed.count_keys(keys))
        if len(parent) not in (0, KEY_BYTES):
            raise ProtocolError(f"the parent has {len(parent)} bytes, and a key has {KEY_BYTES}")
        marks, max_wait_s = self._marks(request, len(sizes)), request.patience_ms / 1000
        if request.destination != pb.MEMORY and self._tenant.inbox and self._end.name == "tcp":
            offered = np.zeros(len(sizes), HEADER)
            offered["key"], offered["size"] = np.frombuffer(keys, KEY), sizes
            offered[MARK_FIELDS] = marks
            return self._put_on_disk(request, self._tenant.inbox, offered)
        try:
            put = self._store.reserve(
                keys,
                sizes,
                parent,
                request.lease_ms / 1000,
                max_wait_s,
                self._client,
                _use_of(request, len(sizes)),
            )
        except SizeMismatchError as error:
            self._channel.send(pb.Reply(reserved=pb.Reserved(mismatch=_mismatch(error))))
            return None
        commit = partial(self._store.commit, put, marks, request.kind)
        put.reservation.checkpoint = request.checkpoint
        declined = put.reservation.declined_blocks > 0
        if not (reservation := put.reservation).payload_bytes:
            reserved = pb.Reserved(count=commit(), more=put.resumable, declined=declined)
            self._channel.deadline = Deadline.allowing(STALL_S)
            self._channel.send(pb.Reply(reserved=reserved))
            return "put"

        self._reservation = reservation
        reserved = pb.Reserved(
            positions=packed.pack_numbers(reservation.positions),
            extents=packed.pack_extents(reservation.extents),
            more=put.resumable,
            declined=declined,
        )
        self._channel.deadline = Deadline.allowing(STALL_S, reservation.payload_bytes)
        self._channel.send(pb.Reply(reserved=reserved))
        self._end.serve_write(self._channel, self._tenant.arena, reservation.extents)
        self._await("commit")
        self._reservation = None
        self._channel.send(pb.Reply(committed=pb.Committed(count=commit())))
        return None if reservation.capped else "put"  # Only a put's last round is counted.

    def _put_on_disk(self, request: pb.Reserve, inbox: DiskInbox, offered: Headers) -> str:
        def count_stored() -> int:
            return packed.leading(self._store.holds(request.keys))

        with inbox.accept(offered, request.destination, request.patience_ms / 1000) as delivery:
            size_bytes = len(delivery.payload) if delivery else 0
            self._channel.deadline = Deadline.allowing(STALL_S, size_bytes)
            if not delivery:
                self._channel.send(pb.Reply(reserved=pb.Reserved(count=count_stored())))
                return "put"
            extents = np.array([[0, size_bytes]])
            reserved = pb.Reserved(
                positions=packed.pack_numbers(delivery.positions),
                extents=packed.pack_extents(extents),
                more=delivery.more,
            )
            self._channel.send(pb.Reply(reserved=reserved))
            self._end.serve_write(self._channel, Arena(-1, delivery.payload), extents)
            self._await("commit")
            inbox.write(delivery)
        self._channel.send(pb.Reply(committed=pb.Committed(count=count_stored())))
        return "put"

    def _marks(self, request: pb.Reserve, key_count: int) -> Marks:
        """Returns new marks for a client's blocks. Blocks from another shard keep their own."""
        retention, marks = self._store.retention, np.zeros(key_count, MARKS)
        marks["run"] = packed.unpack_runs(request.runs, key_count)
        marks["label"] = retention.label(request.model, request.age_ms)
        if request.kind in (pb.NEW, pb.REPORTED):
            self._tenants.models.note(request.model, [request.model_name])
            marks["salt"] = request.salt
            if request.ttl_ms:
                ttl_ms = min(request.ttl_ms, MAX_TTL_S * 1000)
                marks["expires_at_ms"] = retention.clock.now_ms() + ttl_ms
            return marks
        new = marks["label"].copy()
        columns = {
            "label": request.labels,
            "salt": request.salts,
            "expires_at_ms": request.expiries,
        }
        for field, given in columns.items():
            if len(given) == new.nbytes:
                marks[field] = np.frombuffer(given, "<u8")
            elif given or field == "label":
                raise ProtocolError(f"{len(given)} bytes of {field}s came with {key_count} keys")
        # A time in the future is cut back to now, or the block would outlive a purge.
        marks["label"] = np.minimum(
            marks["label"], new - models_of(new) + models_of(marks["label"])
        )
        return marks

    def _receive(self) -> pb.Request:
        self._channel.deadline = Deadline.allowing(STALL_S)
        return self._channel.receive(pb.Request, MAX_REQUEST_BYTES)

    def _await(self, expected: str) -> None:
        if not self._channel.has_more():
            raise ConnectionResetError(f"the connection closed before its {expected}")
        if (kind := self._receive().WhichOneof("kind")) != expected:
            raise ProtocolError(f"expected a {expected} frame, got {kind or 'an unknown one'}")


def _use_of(request: pb.Reserve, key_count: int) -> PutUse | None:
    if request.kind != pb.NEW or request.checkpoint:
        return None
    if prompt := packed.unpack_prompt(request):
        positions = packed.unpack_chain_positions(request.chain_positions, key_count)
        return PutUse(request.may_decline, prompt, positions)
    return PutUse(request.may_decline)


def _mismatch(error: SizeMismatchError) -> pb.SizeMismatch:
    return pb.SizeMismatch(position=error.position, stored_bytes=error.stored_bytes)

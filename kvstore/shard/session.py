"""One client connection on the shard, from Hello to hang-up."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from kvstore.base.arrays import KEY
from kvstore.base.labels import Labels, models_of
from kvstore.base.limits import MAX_GREETING_BYTES, MAX_REQUEST_BYTES
from kvstore.keys import KEY_BYTES
from kvstore.shard.cluster.agent import ClusterAgent
from kvstore.shard.metrics import Metrics
from kvstore.shard.tenants import TenantRegistry
from kvstore.store.disk_inbox import DiskInbox
from kvstore.store.leases import LeasedRead, Reservation, SizeMismatchError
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
                    self._channel.send(
                        pb.Reply(reported=self._store.replicas.apply_report(request.report))
                    )
                    operation = None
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
        self._client = request.hello.client or id(self)
        self._tenant, self._store, self._memory = tenant, tenant.store, tenant.store.memory
        if request.hello.ucx:
            self._end = self._ucx.end_for(tenant.arena)
        self._timers = self._metrics.timers(self._end.name)
        self._channel.send(pb.Reply(welcome=pb.Welcome()))
        self._end.greet(self._channel, tenant.arena)

    def _news(self, request: pb.Heartbeat) -> pb.News:
        if not self._cluster:
            return pb.News()
        return self._cluster.news(self._tenant, request.topology_digest)

    def _probe(self, request: pb.Probe) -> str:
        keys, other_keys = request.keys, request.other_keys
        packed.count_keys(keys)
        packed.count_keys(keys + other_keys)
        if request.were_read:
            self._store.note_read_elsewhere(other_keys)
        reply = pb.Reply()
        reply.probed.present = self._store.probe(keys, other_keys).tobytes()
        self._channel.send(reply)
        return "lookup"

    def _lookup(self, request: pb.LookupRequest) -> str | None:
        keys = request.keys
        key_count = packed.count_keys(keys)
        reply = pb.Reply()
        reply.lookup.count = self._store.lookup(keys)
        self._channel.send(reply)
        return "lookup" if key_count else None

    def _get(self, request: pb.Lease) -> str:
        keys = request.keys
        sizes = packed.unpack_sizes(request.sizes, packed.count_keys(keys))
        windows = self._store.read(
            keys, sizes, request.lease_ms / 1000, request.patience_ms / 1000, request.reported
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
        labels = self._labels(request, len(sizes))
        runs, max_wait_s = packed.unpack_runs(request.runs, len(sizes)), request.patience_ms / 1000
        if request.destination != pb.MEMORY and self._tenant.inbox and self._end.name == "tcp":
            offered = np.zeros(len(sizes), HEADER)
            offered["key"], offered["size"] = np.frombuffer(keys, KEY), sizes
            offered["label"], offered["run"] = labels, runs
            return self._put_on_disk(request, self._tenant.inbox, offered)
        try:
            put = self._store.reserve(
                keys, sizes, parent, request.lease_ms / 1000, max_wait_s, self._client
            )
        except SizeMismatchError as error:
            self._channel.send(pb.Reply(reserved=pb.Reserved(mismatch=_mismatch(error))))
            return None
        commit = partial(self._store.commit, put, labels, runs, request.kind)
        put.reservation.checkpoint = request.checkpoint
        if not (reservation := put.reservation).payload_bytes:
            reserved = pb.Reserved(count=commit(), more=put.resumable)
            self._channel.deadline = Deadline.allowing(STALL_S)
            self._channel.send(pb.Reply(reserved=reserved))
            return "put"

        self._reservation = reservation
        reserved = pb.Reserved(
            positions=packed.pack_numbers(reservation.positions),
            extents=packed.pack_extents(reservation.extents),
            more=put.resumable,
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

    def _labels(self, request: pb.Reserve, key_count: int) -> Labels:
        """Returns new labels for a client's blocks. Blocks from another shard keep their own."""
        new = np.full(key_count, self._store.retention.label(request.model), np.uint64)
        if request.kind in (pb.NEW, pb.REPORTED):
            return new
        if len(request.labels) != new.nbytes:
            raise ProtocolError(f"{len(request.labels)} bytes of labels came with {key_count} keys")
        # A time in the future is cut back to now, or the block would outlive a purge.
        given = np.frombuffer(request.labels, "<u8")
        labels: Labels = np.minimum(given, new - models_of(new) + models_of(given))
        return labels

    def _receive(self) -> pb.Request:
        self._channel.deadline = Deadline.allowing(STALL_S)
        return self._channel.receive(pb.Request, MAX_REQUEST_BYTES)

    def _await(self, expected: str) -> None:
        if not self._channel.has_more():
            raise ConnectionResetError(f"the connection closed before its {expected}")
        if (kind := self._receive().WhichOneof("kind")) != expected:
            raise ProtocolError(f"expected a {expected} frame, got {kind or 'an unknown one'}")


def _mismatch(error: SizeMismatchError) -> pb.SizeMismatch:
    return pb.SizeMismatch(position=error.position, stored_bytes=error.stored_bytes)

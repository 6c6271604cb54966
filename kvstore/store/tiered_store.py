"""Memory and the tiers below it, as the one store that clients see."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.base.labels import Labels, Retention, models_of
from kvstore.eviction.policy import Cause, Policy
from kvstore.keys import KEY_BYTES
from kvstore.store.activity import ActivityLog
from kvstore.store.leases import LeasedRead, Reservation
from kvstore.store.lower_tier import LowerTier
from kvstore.store.memory_tier import MemoryTier
from kvstore.store.prefetch import Prefetcher
from kvstore.store.replica_tracker import ReplicaTracker
from kvstore.store.write_behind import WriteBehind
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.deadline import SLOWEST_BYTES_PER_S
from kvstore.wire.packed import some_keys

_WINDOW_KEYS = 4096
# The rest of a client's time is for the answer to reach it.
_WAIT_FRACTION = 0.9
_CAUSES = {pb.NEW: Cause.PUT, pb.REPORTED: Cause.REPORTED}


@dataclass(frozen=True, slots=True)
class PendingPut:
    reservation: Reservation
    sizes: Numbers
    resumable: bool


class TieredStore:
    """One tenant's."""

    def __init__(
        self,
        arena: memoryview,
        policy: Policy,
        tiers: Sequence[LowerTier] = (),
        retention: Retention | None = None,
        clustered: bool = False,
    ) -> None:
        self.retention = retention or Retention()
        self.activity = ActivityLog() if clustered else None
        # A shard that has been away does not know yet what was purged meanwhile.
        self.serves_lower_tiers = not clustered
        self.arena = arena
        self.tiers = tiers
        sizes_below = self._sizes_below if tiers else None
        self.memory = MemoryTier(
            len(arena), policy, sizes_below=sizes_below, retention=self.retention
        )
        self.replicas = ReplicaTracker(self.memory, self._wanted, self._touch_lower_tiers)
        self._prefetcher = Prefetcher(self.memory, arena, tiers)
        self._writers = [
            WriteBehind(self.memory, arena, tier, tiers[:index]) for index, tier in enumerate(tiers)
        ]

    def probe(self, keys: bytes, other_keys: bytes) -> Flags:
        counted = len(keys) // KEY_BYTES
        in_memory, stored = self.memory.probe(keys + other_keys, counted)
        if self.tiers and (below := (stored & ~in_memory)[:counted]).any():
            self._prefetcher.prefetch(np.frombuffer(keys, KEY)[below].tobytes())
        return stored

    def lookup(self, keys: bytes) -> int:
        in_memory, count = self.memory.lookup_tiers(keys)
        if count > in_memory:
            self._prefetcher.prefetch(some_keys(keys, in_memory, count - in_memory))
        return count

    def read(
        self, keys: bytes, sizes: Numbers, lease_s: float, max_wait_s: float, reported: bool = False
    ) -> Generator[LeasedRead, None, None]:
        """Windows of leading blocks, each to be released before the next is asked for."""
        started = time.monotonic()
        read = self.memory.lease(keys, sizes, lease_s, reported=reported)
        done = len(read.lease.slots)
        total = done + read.remaining_blocks
        try:
            if self.activity:
                self.activity.note_read(some_keys(keys, 0, total))
            if self.tiers:
                self._prefetcher.note_read(some_keys(keys, 0, done))
                self._note_use(keys, sizes, 0, done)
            if done == total or not max_wait_s:
                read.remaining_blocks = 0
                yield read
                return
            with self._prefetcher.fetch_for_get(some_keys(keys, 0, total), done) as wait_for:
                yield read
                while read.remaining_blocks:
                    wait_s = max_wait_s + int(sizes[done]) / SLOWEST_BYTES_PER_S
                    until = min(time.monotonic() + wait_s, started + lease_s * _WAIT_FRACTION)
                    while True:
                        window_blocks = (
                            min(total - done, _WINDOW_KEYS) if wait_for(done, until) else 0
                        )
                        window = (
                            some_keys(keys, done, window_blocks),
                            sizes[done : done + window_blocks],
                        )
                        left_s = started + lease_s - time.monotonic()
                        read = self.memory.lease(*window, left_s, resumed=True, reported=reported)
                        if (count := len(read.lease.slots)) or not window_blocks:
                            break
                        self.memory.release(read)  # evicted again in that instant
                    self._prefetcher.note_read(some_keys(keys, done, count))
                    self._note_use(keys, sizes, done, count)
                    done += count
                    read.remaining_blocks = total - done if count else 0
                    yield read
        finally:
            if done < total:
                self.memory.count_missed(total - done)

    def reserve(
        self, keys: bytes, sizes: Numbers, parent: bytes, lease_s: float, max_wait_s: float
    ) -> PendingPut:
        """Waits only where the alternative is to store nothing: a chain has filled the memory."""
        until = time.monotonic() + min(max_wait_s, lease_s * _WAIT_FRACTION)
        self.replicas.expire()
        while True:
            if not self._writers:
                return PendingPut(self.memory.reserve(keys, sizes, parent, lease_s), sizes, False)
            writer = self._writers[0]
            finished = writer.finished_writes
            reservation = self.memory.reserve(keys, sizes, parent, lease_s)
            left_out = reservation.left_out
            resumable = (
                len(left_out) > 0
                and writer.tier.writable
                and 2 * int(sizes[left_out[0]]) <= self.memory.capacity_bytes
            )
            if not resumable or left_out[0] > 0:
                return PendingPut(reservation, sizes, resumable)
            if not (parent and writer.await_write(finished, until)):
                return PendingPut(reservation, sizes, False)
            self.memory.commit(reservation, resumable=True)

    def commit(self, put: PendingPut, labels: Labels, kind: "pb.PutKind.ValueType" = pb.NEW) -> int:
        """`labels` has one for each key that was offered."""
        reservation, new = put.reservation, put.reservation.positions
        reservation.labels, reservation.ranked = labels[new], kind == pb.HANDED_OFF
        reservation.cause = _CAUSES.get(kind, Cause.MOVED)
        reservation.unwritten = kind in _CAUSES and self._lower_tier_writable()
        if len(new) and self.replicas:
            reservation.cost_per_byte = self.replicas.cost_per_byte(int(models_of(labels[:1])[0]))
        count = self.memory.commit(reservation, put.resumable)
        if (self._writers or self.activity) and len(new):
            chain = np.frombuffer((reservation.parent or bytes(KEY_BYTES)) + reservation.keys, KEY)
            keys = chain[new + 1]
            parents = chain[np.zeros_like(new) if reservation.checkpoint else new]
            for writer in self._writers:
                writer.add(
                    keys, parents if kind in _CAUSES else np.zeros_like(keys), put.sizes[new]
                )
            if self.activity and kind != pb.HOT_COPY:
                self.activity.stored.add(keys.tobytes())
        return count

    def sweep(self, purged: bool) -> int:
        """How many blocks went from the tier that lost most."""
        return max([self.memory.sweep(), *(tier.sweep(purged) for tier in self.tiers)])

    @property
    def erasing(self) -> bool:
        return any(tier.erasing for tier in self.tiers)

    def touch(self, keys: bytes) -> None:
        """As a read would."""
        self.memory.touch(keys)
        self._touch_lower_tiers(keys)

    def status(self) -> pb.PoolStatus:
        self.replicas.expire()
        status = self.memory.status()
        status.MergeFrom(self.replicas.status())
        return status

    def tier_statuses(self) -> list[pb.TierStatus]:
        return [writer.status() for writer in self._writers]

    def close(self) -> None:
        """Writes down all that memory holds, and closes the tiers."""
        if self._writers:
            sizes = self.memory.sizes(keys := self.memory.ranked())
            for writer in self._writers:
                writer.add_last(keys, sizes)
        for writer in self._writers:
            writer.await_end()
        self._prefetcher.close()
        for tier in self.tiers:
            tier.close()

    def _lower_tier_writable(self) -> bool:
        return bool(self.tiers) and self.tiers[0].writable

    def _wanted(self, keys: bytes, worth_memory: Flags) -> Flags:
        """With a lower tier every block is, and waits there while a replica holds it."""
        wanted: Flags = (worth_memory | self._lower_tier_writable()) & ~self.memory.probe(keys, 0)[
            1
        ]
        return wanted

    def _touch_lower_tiers(self, keys: bytes) -> None:
        for tier in self.tiers:
            tier.catalogue.use(keys, self._prefetcher.fetched_bytes)

    def _sizes_below(self, keys: bytes) -> Numbers:
        sizes = np.zeros(len(keys) // KEY_BYTES, np.int64)
        for tier in self.tiers:
            if tier.readable and self.serves_lower_tiers:
                sizes = np.where(sizes, sizes, tier.catalogue.sizes(keys))
        return sizes

    def _note_use(self, keys: bytes, sizes: Numbers, first: int, count: int) -> None:
        """What is read stays in every tier, and goes to those that lack it."""
        if not count:
            return
        used = some_keys(keys, first, count)
        for writer in self._writers:
            writer.tier.catalogue.use(used, self._prefetcher.fetched_bytes)
            if (wanted := writer.tier.wants(used)).any() and writer.tier.writable:
                parent = some_keys(keys, first - 1, 1) if first else bytes(KEY_BYTES)
                chain = np.frombuffer(parent + used, KEY)
                writer.add(chain[1:][wanted], chain[:-1][wanted], sizes[first:][:count][wanted])

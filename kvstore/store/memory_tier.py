"""The operations on one arena: leases for readers, and reservations for writers."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers, Runs
from kvstore.base.background import in_steps
from kvstore.base.labels import MARK_FIELDS, Retention
from kvstore.base.limits import MAX_BLOCKS
from kvstore.base.prompts import Prompt
from kvstore.eviction.policy import Arrival, Cause, Offer, Policy, Use, has_room
from kvstore.store.allocator import aligned
from kvstore.store.by_value import keys_by_value
from kvstore.store.leases import (
    Lease,
    LeasedRead,
    LeasePurpose,
    LeaseTable,
    PutUse,
    Reservation,
    check_sizes,
)
from kvstore.store.memory_blocks import MemoryBlocks
from kvstore.store.model_space import SpaceByModel, sample_slots, space_by_model
from kvstore.store.segment import Headers
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.packed import leading


class MemoryTier:
    """The bookkeeping of one arena: which blocks it has, where they lie, and who is using them.

    It hands out extents, which are offsets and lengths, and never touches the bytes in them. It
    knows nothing of the lower tiers. Its operations come in pairs, and the caller moves the bytes
    in between:

    - A reader calls `lease`, and then `release`.
    - A writer calls `reserve`, and then either `commit`, or `abort` and `free_aborted`.
    - The prefetcher calls `begin_promotion`, and then `finish_promotion`.
    - A copy to a lower tier or another shard calls `lease_for_copy`, and then `end_lease`.

    One lock guards the blocks, the eviction policy, the leases and the counters. No I/O is done
    and no other lock is taken while it is held.
    """

    def __init__(
        self,
        capacity_bytes: int,
        policy: Policy,
        clock: Callable[[], float] = time.monotonic,
        max_blocks: int = MAX_BLOCKS,
        retention: Retention | None = None,
    ) -> None:
        self._retention = retention or Retention()
        self._policy = policy
        self._lock = threading.Lock()
        self._blocks = MemoryBlocks(capacity_bytes, max_blocks, policy, self._retention)
        self._index, self._allocator = self._blocks.index, self._blocks.allocator
        self._leases = LeaseTable(policy, clock)
        self._has_promoted = False
        self._reservations: set[Reservation] = set()
        self._aborted: set[Reservation] = set()  # those of the above that await `free_aborted`
        self._reserved_bytes = 0
        self._counts: Counter[str] = Counter()  # by field of PoolStatus

    @property
    def capacity_bytes(self) -> int:
        return self._allocator.capacity_bytes

    @property
    def free_bytes(self) -> int:
        return self._allocator.space.free_bytes

    @property
    def kept_bytes(self) -> int:
        return self._blocks.kept_bytes

    def lookup(self, keys: bytes) -> int:
        """Returns how many leading blocks are in memory. That is not a use of them."""
        with self._lock:
            return leading(self._find(keys))

    def lease(
        self,
        keys: bytes,
        sizes: Numbers,
        lease_s: float,
        reported: bool = False,
        prompt: Prompt | None = None,
    ) -> LeasedRead:
        """Pins the leading blocks that are in memory, and returns where their payload is.

        The caller must call `release`. `sizes` are those of the reader's buffers. `reported` says
        that a replica's report tells the policy of this use, so that it is not counted twice.
        """
        with self._lock:
            found = self._find(keys)
            slots = found[: leading(found)]
            stored_sizes = self._allocator.size_by_slot[slots]
            check_sizes(stored_sizes, sizes)
            lease = self._start_lease(slots, lease_s)
            cold = None
            if self._has_promoted:
                cold, self._blocks.cold_by_slot[slots] = self._blocks.cold_by_slot[slots], False
            if reported:
                self._policy.touch(lease.slots if cold is None else slots[~cold].tolist())
            else:
                self._policy.read(lease.slots, prompt, cold)
            return LeasedRead(lease, self._allocator.extents(slots), int(stored_sizes.sum()))

    def release(self, read: LeasedRead, delivered: bool = True) -> bool:
        """Ends a read, and returns whether its lease was still valid.

        If it was not, the memory may have been reused during the copy, and the read is a miss.
        """
        with self._lock:
            lease_valid = self._leases.end(read.lease)
            if lease_valid and delivered:
                self._counts["get_hit_blocks"] += len(read.lease.slots)
                self._counts["read_bytes"] += read.payload_bytes
            else:
                self._counts["get_miss_blocks"] += len(read.lease.slots)
            return lease_valid

    def reserve(
        self,
        keys: bytes,
        sizes: Numbers,
        parent: bytes,
        lease_s: float,
        stored_below: Flags | None = None,
        client: int = 0,
        use: PutUse | None = None,
    ) -> Reservation:
        """Makes room for as many of a chain's missing blocks as fit, evicting others if needed.

        `parent` is the key before the first, or empty. Blocks that are `stored_below` do not count
        as missing. The reserved blocks stay invisible until `commit`.

        A reservation lasts for as long as its writer is frozen. So the reservations of one `client`
        take at most half of the arena together, and the put is `capped` if that left blocks out.
        """
        with self._lock:
            self._leases.expire()
            found = self._find(keys)
            absent = found == 0 if stored_below is None else (found == 0) & ~stored_below
            missing = absent.nonzero()[0]
            # Pin the chain's stored blocks, so that its tail cannot evict its own head.
            kept = np.concatenate((self._index.find(parent), found))
            lease = self._start_lease(kept[kept != 0], lease_s)
            # A put that continues a chain must not take the memory of blocks that are being
            # written to a lower tier, because they may be that chain's head.
            revocable = LeasePurpose.PREFETCH
            if not parent:
                revocable |= LeasePurpose.WRITE_BEHIND

            # Evict nothing for blocks that would not fit even then.
            room_bytes = self._allocator.capacity_bytes - self._reserved_bytes
            in_memory = np.where(found, self._allocator.size_by_slot[found], sizes * absent)
            needed_bytes = in_memory.cumsum()[missing]
            if self._blocks.kept_bytes:
                own = found[self._blocks.kept_by_slot[found]]
                room_bytes -= self._blocks.kept_bytes - self._allocator.size_by_slot[own].sum()
            if len(missing) and len(self._leases) > 1:
                room_bytes -= self._leased_bytes(lease, revocable, room_bytes - needed_bytes[-1])
            fitting = missing[needed_bytes <= room_bytes]
            positions = fitting[: self._count_within_cap(sizes[fitting], client)]
            offer = use and Offer(keys, parent, absent, use.prompt, use.positions)
            offered_blocks = len(positions)
            if offer and use and use.may_decline:
                positions = positions[: self._count_worth_room(sizes[positions], offer)]
            slots = self._allocate(np.frombuffer(keys, KEY)[positions], sizes[positions], revocable)
            self._counts["duplicate_blocks"] += len(found) - len(missing)
            reservation = self._start_reservation(keys, parent, lease, missing, slots)
            reservation.client, reservation.offer = client, offer
            reservation.declined_blocks = offered_blocks - len(positions)
            reservation.capped = len(slots) == offered_blocks < len(fitting)
            return reservation

    def commit(self, reservation: Reservation, resumable: bool = False) -> int:
        """Publishes the written blocks, and returns how many leading ones are now in memory.

        If another writer committed a key first, its copy stays. `resumable` says that the blocks
        that were left out will be offered again, so that they are not counted as dropped.
        """
        with self._lock:
            self._end_reservation(reservation)
            # The parent is looked up again because the lease may have expired. That is done before
            # publishing, so that no block can become its own parent.
            parent = self._index.find(reservation.parent) if reservation.parent else [0]
            bytes_before = self._blocks.payload_bytes
            won = self._blocks.publish(reservation, np.ones(len(reservation.slots), np.bool_))
            new = reservation.slots[won]

            chain = self._index.find(reservation.keys)
            parents = np.concatenate((parent, chain))[reservation.positions[won]]
            if reservation.checkpoint:
                parents[:] = parent[0]
            if offer := reservation.offer:
                is_cut = len(reservation.left_out) and not reservation.declined_blocks
                self._policy.put(offer.head(int(reservation.left_out[0])) if is_cut else offer)
            arrival = Arrival(
                self._index.keys_of(new),
                reservation.cause,
                reservation.unwritten,
                reservation.cost_per_byte,
                reservation.checkpoint,
            )
            self._policy.admit(new.tolist(), (parents * (not reservation.ranked)).tolist(), arrival)
            # Blocks from another shard come most valuable first. While there is room, pinning and
            # unpinning them without a touch ranks them below the ones that came earlier.
            if reservation.ranked and self.free_bytes > 2 * reservation.payload_bytes:
                self._leases.end(self._start_lease(new, 0))
            else:
                self._policy.touch(chain[chain != 0].tolist())

            self._counts["written_bytes"] += self._blocks.payload_bytes - bytes_before
            self._counts["stored_blocks"] += len(new)
            self._counts["duplicate_blocks"] += len(won) - len(new)
            self._counts["declined_blocks"] += reservation.declined_blocks
            if not resumable:
                self._counts["dropped_blocks"] += (
                    len(reservation.left_out) - reservation.declined_blocks
                )
            return leading(chain)

    def abort(self, reservation: Reservation) -> None:
        """Gives a reservation up. Its memory stays out of use until `free_aborted`."""
        with self._lock:
            self._leases.end(reservation.lease)
            self._aborted.add(reservation)
            self._counts["aborted_reservations"] += 1

    def free_aborted(self, reservation: Reservation) -> None:
        """The caller must make sure that nothing can still write to the reservation's memory."""
        with self._lock:
            self._aborted.remove(reservation)
            self._end_reservation(reservation)
            self._blocks.free(reservation.slots)

    def count(self, **amounts: int) -> None:
        """Adds to the counters of `PoolStatus` that only the caller can know, by field name."""
        with self._lock:
            for field, amount in amounts.items():
                self._counts[field] += amount

    def holds(self, keys: bytes) -> Flags:
        return self.sizes(keys).astype(np.bool_)

    def sizes(self, keys: bytes) -> Numbers:
        """Returns each block's size, or 0 if it is not in memory."""
        with self._lock:
            return self._allocator.size_by_slot[self._find(keys)]

    def runs(self, keys: bytes) -> Runs:
        """Returns each block's run, or 0 if it has none or is not in memory."""
        with self._lock:
            return self._blocks.marks_by_slot["run"][self._index.find(keys)]

    def ranked(self) -> Iterator[bytes]:
        """Yields every key in memory in batches, with the most valuable first."""
        return keys_by_value(self._lock, self._index, self._policy.sort_keys)

    def touch(self, keys: bytes, is_use: bool = True) -> None:
        with self._lock:
            slots = self._index.find(keys)
            (self._policy.read if is_use else self._policy.touch)(slots[slots != 0].tolist())

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        """Lends the policy out under the lock, for calls that name no slots."""
        with self._lock:
            yield self._policy

    def keep(self, keys: bytes, kept: bool = True) -> Flags:
        """Keeps blocks from eviction until it is called again without `kept`.

        Returns which of them are in memory.
        """
        with self._lock:
            self._blocks.keep(np.unique((slots := self._find(keys))[slots != 0]), kept)
            return slots.astype(np.bool_)

    def note_use(self, use: Use) -> Flags:
        """Tells the policy of a replica's prompt, and returns which blocks are worth memory."""
        with self._lock:
            return self._policy.use(use, self._index.find(use.keys)) | self._has_room()

    def note_held(self, keys: bytes) -> None:
        """Tells the policy that a replica holds these blocks."""
        with self._lock:
            self._policy.hold(keys)

    def note_dropped(self, keys: bytes) -> Flags:
        """Tells the policy that a replica drops blocks, and returns which are worth memory."""
        with self._lock:
            return self._policy.drop(keys) | self._has_room()

    def forget(self, keys: bytes) -> None:
        with self._lock:
            slots = self._index.find(keys)
            self._remove(np.unique(slots[slots != 0]))

    def sweep(self) -> None:
        """Removes the blocks that are purged or have expired."""
        for step in in_steps(self._index.end_slot):
            with self._lock:
                slots = self._index.published_slots(step)
                self._remove(slots[self._retention.is_dead(self._blocks.marks_by_slot.take(slots))])

    def begin_promotion(
        self, keys: bytes, sizes: Numbers, revocable: LeasePurpose
    ) -> Reservation | None:
        """Reserves room for leading blocks that a lower tier will fill. Returns None if none fits.

        Leases whose purpose is in `revocable` may be ended to make that room.
        """
        with self._lock:
            self._leases.expire()
            room_bytes = self._allocator.capacity_bytes - self._reserved_bytes
            positions = (sizes.cumsum() <= room_bytes).nonzero()[0]
            slots = self._allocate(np.frombuffer(keys, KEY)[positions], sizes[positions], revocable)
            if not len(slots):
                return None
            lease = Lease([], 0)
            return self._start_reservation(keys, b"", lease, positions[: len(slots)], slots)

    def finish_promotion(
        self, reservation: Reservation, intact: Flags, cold: Flags, lease_s: float
    ) -> Lease:
        """Publishes the `intact` blocks, and returns a lease that keeps them for their reader."""
        with self._lock:
            self._end_reservation(reservation)
            won = self._blocks.publish(reservation, intact)
            new = reservation.slots[won]
            self._blocks.cold_by_slot[new] = cold[won]
            self._has_promoted = True
            arrival = Arrival(self._index.keys_of(new), Cause.MOVED)
            self._policy.admit(new.tolist(), [0] * len(new), arrival)
            return self._start_lease(new, lease_s, LeasePurpose.PREFETCH)

    def lease_for_copy(self, headers: Headers, lease_s: float) -> LeasedRead:
        """Leases those of the blocks that are in memory, without counting that as a use.

        It fills in each header's marks and size, with a size of 0 for a missing block. The
        lease can be revoked, so the caller must check `is_valid` after it has copied.
        """
        with self._lock:
            found = self._index.find(headers["key"].tobytes())
            slots = found[found != 0]
            headers["size"] = self._allocator.size_by_slot[found]
            headers[MARK_FIELDS] = self._blocks.marks_by_slot[found]
            lease = self._start_lease(slots, lease_s, LeasePurpose.WRITE_BEHIND)
            return LeasedRead(lease, self._allocator.extents(slots), int(headers["size"].sum()))

    def is_valid(self, lease: Lease) -> bool:
        with self._lock:
            return lease in self._leases

    def end_lease(self, lease: Lease) -> None:
        """Ends a lease from `finish_promotion` or `lease_for_copy`."""
        with self._lock:
            self._leases.end(lease)

    def detach(self, keys: bytes) -> None:
        """Notes that a lower tier has these blocks, so they may go before their children."""
        with self._lock:
            slots = self._index.find(keys)
            self._policy.detach(slots[slots != 0].tolist())

    def status(self) -> pb.PoolStatus:
        with self._lock:
            self._leases.expire()
            return pb.PoolStatus(
                capacity_bytes=self._allocator.capacity_bytes,
                free_bytes=self._allocator.space.free_bytes,
                used_bytes=self._allocator.used_bytes,
                payload_bytes=self._blocks.payload_bytes,
                reserved_bytes=self._reserved_bytes,
                blocks=self._index.published,
                leases=sum(not lease.purpose for lease in self._leases),
                reservations=len(self._reservations) - len(self._aborted),
                evicted_blocks=self._blocks.evicted_blocks,
                expired_leases=self._leases.expired_client_leases,
                **self._counts,
            )

    def space_by_model(self) -> SpaceByModel:
        with self._lock:
            slots = sample_slots(min(self._index.end_slot, len(self._blocks.marks_by_slot)))
            slots = slots[self._index.is_published(slots)]
            labels = self._blocks.marks_by_slot["label"][slots]
            sizes = self._allocator.size_by_slot[slots]
        return space_by_model(labels, sizes, self._blocks.payload_bytes)

    def check(self) -> None:
        """Asserts the invariants, in time that grows with the number of blocks."""
        with self._lock:
            allocator, stored = self._allocator, self._index.published_slots()
            live = np.concatenate([stored, *(each.slots for each in self._reservations)])
            assert len(set(live.tolist())) == len(live) == self._index.claimed
            assert len(live) <= self._blocks.max_blocks
            assert len(stored) == self._index.published
            assert allocator.size_by_slot[stored].sum() == self._blocks.payload_bytes
            live_bytes = self._blocks.payload_bytes + self._reserved_bytes
            assert allocator.size_by_slot[live].sum() == live_bytes
            assert allocator.space.free_bytes + allocator.used_bytes == allocator.capacity_bytes
            assert {slot for each in self._leases for slot in each.slots} <= set(stored.tolist())
            used = [
                (offset, aligned(length)) for offset, length in allocator.extents(live).tolist()
            ]
            end = 0
            for offset, length in sorted(used + allocator.space.holes()):
                assert offset == end, "blocks and holes must tile the arena"
                end += length
            assert end == allocator.capacity_bytes

    def _find(self, keys: bytes) -> Numbers:
        """Returns the keys' slots. Dead blocks that the sweep has not reached are removed now."""
        slots = self._index.find(keys)
        if self._retention.must_hide:
            dead = self._retention.is_dead(self._blocks.marks_by_slot.take(slots)) & (slots != 0)
            self._remove(np.unique(slots[dead]))
            slots[dead] = 0
        return slots

    def _count_worth_room(self, sizes: Numbers, offer: Offer) -> int:
        """Evicts only what is worth less than a put's blocks, and returns how many then fit."""
        if not (len(sizes) and (victims := self._policy.lesser_than(offer))):
            return len(sizes)
        needed_bytes = aligned(sizes).cumsum()
        self._blocks.evict(int(needed_bytes[-1]) - self.free_bytes, victims=victims)
        return int(needed_bytes.searchsorted(self.free_bytes, "right"))

    def _count_within_cap(self, sizes: Numbers, client: int) -> int:
        """Returns how many leading blocks the client may reserve, which is always at least one."""
        if not client:
            return len(sizes)
        taken_bytes = sum(
            each.payload_bytes for each in self._reservations if each.client == client
        )
        left_bytes = self.capacity_bytes // 2 - taken_bytes
        return max(int(sizes.cumsum().searchsorted(left_bytes, "right")), 1)

    def _leased_bytes(self, own: Lease, revocable: LeasePurpose, harmless_bytes: int) -> int:
        """Returns how many bytes others' leases keep, or 0 if that is surely harmless."""
        sizes = self._allocator.size_by_slot
        firm = [each for each in self._leases if each is not own and not each.purpose & revocable]
        if sum(each.size_bytes for each in firm) <= harmless_bytes:
            return 0
        slots = set().union(*(each.slots for each in firm)).difference(own.slots)
        return int(sizes[list(slots)].sum())

    def _has_room(self) -> bool:
        return has_room(self.free_bytes, self.capacity_bytes)

    def _remove(self, slots: Numbers) -> None:
        """Removes blocks even if they are leased.

        A read of them that is under way becomes a miss.
        """
        if not len(slots):
            return
        gone = set(listed := slots.tolist())
        for lease in [lease for lease in self._leases if not gone.isdisjoint(lease.slots)]:
            self._leases.end(lease)
        self._blocks.keep(slots, False)
        self._policy.discard(listed)
        self._counts["removed_blocks"] += len(slots)
        self._blocks.unpublish(slots)

    def _start_reservation(
        self, keys: bytes, parent: bytes, lease: Lease, wanted: Numbers, slots: Numbers
    ) -> Reservation:
        positions, left_out = wanted[: len(slots)], wanted[len(slots) :]
        extents, size_bytes = (
            self._allocator.extents(slots),
            int(self._allocator.size_by_slot[slots].sum()),
        )
        reservation = Reservation(
            keys, parent, lease, positions, slots, extents, size_bytes, left_out
        )
        self._reservations.add(reservation)
        self._reserved_bytes += size_bytes
        return reservation

    def _start_lease(
        self, slots: Numbers, lease_s: float, purpose: LeasePurpose = LeasePurpose.CLIENT
    ) -> Lease:
        size_bytes = self._allocator.size_by_slot[slots].sum() if len(slots) else 0
        return self._leases.start(slots.tolist(), lease_s, purpose, size_bytes)

    def _end_reservation(self, reservation: Reservation) -> None:
        self._reservations.remove(reservation)
        self._reserved_bytes -= reservation.payload_bytes
        self._leases.end(reservation.lease)

    def _allocate(self, keys: np.ndarray, sizes: Numbers, revocable: LeasePurpose) -> Numbers:
        """Returns slots with room for as many leading keys as eviction can make room for.

        If evicting unleased blocks is not enough, it revokes the `revocable` leases and tries
        again.
        """
        slots = self._blocks.allocate(keys, sizes)
        if len(slots) == len(keys):
            return slots
        revoked = {
            lease: self._index.keys_of(np.array(lease.slots, np.int64))
            for lease in self._leases
            if lease.purpose & revocable
        }
        if not revoked:
            return slots
        for lease in revoked:
            self._leases.end(lease)
        more = self._blocks.allocate(keys[len(slots) :], sizes[len(slots) :])
        for lease, leased_keys in revoked.items():
            # A lease that lost none of its blocks becomes valid again.
            if self._index.find(leased_keys).all():
                self._leases.resume(lease)
        return np.concatenate((slots, more))

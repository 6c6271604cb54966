"""Memory and the tiers below it, as the one store that clients see."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.base.labels import Marks, Retention, models_of
from kvstore.base.prompts import Prompt
from kvstore.base.token_causes import TokenCause, TokenCauses
from kvstore.eviction.policy import Cause, Policy
from kvstore.keys import KEY_BYTES
from kvstore.store.activity import ActivityLog
from kvstore.store.disk.tier import DiskTier
from kvstore.store.disk_admission import DiskAdmission
from kvstore.store.leases import LeasedRead, PutUse, Reservation, check_sizes
from kvstore.store.lower_tier import LowerTier
from kvstore.store.memory_tier import MemoryTier
from kvstore.store.model_space import SpaceByModel
from kvstore.store.pins import Pins
from kvstore.store.prefetch import Prefetcher
from kvstore.store.replica_tracker import ReplicaTracker
from kvstore.store.write_behind import WriteBehind
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.deadline import SLOWEST_BYTES_PER_S
from kvstore.wire.packed import leading, some_keys

_WINDOW_KEYS = 4096
# The shard waits for at most this fraction of a lease, so that its answer arrives in time.
_WAIT_FRACTION = 0.9
# The kinds of put that come from clients. All others come from another shard.
_CAUSES = {pb.NEW: Cause.PUT, pb.REPORTED: Cause.REPORTED}


@dataclass(frozen=True, slots=True)
class PendingPut:
    """A put between `TieredStore.reserve` and `commit`, while the client writes its payload.

    `sizes` has an entry for every offered key. `resumable` says that some blocks found no room, but
    should if the client offers them again.
    """

    reservation: Reservation
    sizes: Numbers
    resumable: bool


class TieredStore:
    """One tenant's blocks in memory, on disk and in the backing store.

    Sessions read and write through it. Clients only ever touch the arena: a `WriteBehind` for each
    lower tier copies committed blocks down, and the `Prefetcher` brings them back for a read.

    The store has no lock of its own. The memory tier and each lower tier's catalogue have theirs,
    and are asked one after the other. So a block that `lookup` finds may be gone when it is read,
    which is a miss.
    """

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
        # In a cluster, old blocks stay hidden until Redis has told us of the purges that we missed.
        self.serves_lower_tiers = not clustered
        self.arena = arena
        self.tiers = tiers
        self.memory = MemoryTier(len(arena), policy, retention=self.retention)
        self.replicas = ReplicaTracker(self.memory, self)
        self._prefetcher = Prefetcher(self.memory, arena, tiers)
        self._writers = [
            WriteBehind(self.memory, arena, tier, tiers[:index]) for index, tier in enumerate(tiers)
        ]
        self.disk = tiers[0] if tiers and isinstance(tiers[0], DiskTier) else None
        self._admission = DiskAdmission(self.memory, self.disk) if self.disk else None
        self.pins = Pins(self.memory, self.disk, self.retention.clock, self._write_to_disk)
        # The blocks that purges have removed from memory and disk, and from the backing store.
        self.purged_blocks = self.purged_backing_blocks = 0
        self._removed_blocks = self._count_removed()

    def lookup(self, keys: bytes) -> int:
        """Returns how many leading blocks are stored, and starts to fetch those below memory."""
        key_count = len(keys) // KEY_BYTES
        in_memory = self.memory.lookup(keys)
        if self.tiers and in_memory < key_count:
            self.tiers[-1].find(keys[in_memory * KEY_BYTES :])
        stored = self._leading_stored(keys, in_memory)
        self.memory.count(lookup_hit_blocks=stored, lookup_miss_blocks=key_count - stored)
        if stored > in_memory:
            self._prefetcher.prefetch(some_keys(keys, in_memory, stored - in_memory))
        return stored

    def probe(self, keys: bytes, other_keys: bytes) -> Flags:
        """Returns whether each of `keys`, and then each of `other_keys`, is stored.

        This is the lookup of a shard in a cluster, which has scattered parts of a chain. Only
        `keys` are added to the lookup metrics and fetched from below.
        """
        key_count, all_keys = len(keys) // KEY_BYTES, keys + other_keys
        memory_sizes = self.memory.sizes(all_keys)
        if self.tiers and not memory_sizes.all():
            self.tiers[-1].find(all_keys)
        stored: Flags = self._add_sizes_below(all_keys, memory_sizes) != 0
        hits = int(np.count_nonzero(stored[:key_count]))
        self.memory.count(lookup_hit_blocks=hits, lookup_miss_blocks=key_count - hits)
        if self.tiers and (below := (stored & (memory_sizes == 0))[:key_count]).any():
            self._prefetcher.prefetch(np.frombuffer(keys, KEY)[below].tobytes())
        return stored

    def explain(self, keys: bytes, was_in_memory: Flags) -> TokenCauses:
        """Returns the tier that has each block, or why none has.

        Call it after the lookup, which searches the backing store. That also fetches blocks, so
        `was_in_memory` must be from before.
        """
        causes = self.retention.departures.causes(keys)
        for tier in reversed(self.tiers if self.serves_lower_tiers else ()):
            if tier.readable:
                causes[tier.catalogue.sizes(keys) != 0] = self._cause_of_hits(tier)
        causes[was_in_memory] = TokenCause.MEMORY
        return causes

    def space_by_model(self) -> dict[str, SpaceByModel]:
        below = {self._cause_of_hits(t).label: t.catalogue.space_by_model() for t in self.tiers}
        return {"memory": self.memory.space_by_model()} | below

    def prefetch(self, keys: bytes) -> None:
        """Starts to bring blocks into memory for a prompt that is expected soon."""
        if self.tiers and not (in_memory := self.memory.holds(keys)).all():
            self.tiers[-1].find(keys)
            if (below := self.holds(keys) & ~in_memory).any():
                wanted = np.frombuffer(keys, KEY)[below].tobytes()
                self._prefetcher.prefetch(wanted, is_expected=True)

    def prefetch_returning(self) -> None:
        if self.tiers:
            with self.memory.policy() as policy:
                chains = policy.returning()
            for keys in chains:
                self.prefetch(keys)

    def holds(self, keys: bytes) -> Flags:
        """Returns whether each block is in any tier, without counting or fetching anything."""
        return self._sizes(keys).astype(np.bool_)

    def read(
        self,
        keys: bytes,
        sizes: Numbers,
        lease_s: float,
        max_wait_s: float,
        reported: bool = False,
        prompt: Prompt | None = None,
    ) -> Generator[LeasedRead, None, None]:
        """Yields the leading stored blocks in windows, each of them leased in memory.

        The first window has the blocks that are in memory already, and may be empty. Later ones
        come as the prefetcher brings blocks in, and an empty one ends the read early. The caller
        must pass each window to `memory.release` before it asks for the next.
        """
        started = time.monotonic()
        total = 0
        if self.tiers:
            if not (stored_sizes := self._sizes(keys)).all():
                self.tiers[-1].find(keys)
                stored_sizes = self._sizes(keys)
            total = leading(stored_sizes)
            check_sizes(stored_sizes[:total], sizes)
        read = self.memory.lease(keys, sizes, lease_s, reported, prompt)
        done = len(read.lease.slots)
        total = max(total, done)
        try:
            if total < len(sizes):
                self.memory.count(get_miss_blocks=len(sizes) - total)
            if self.activity:
                used = some_keys(keys, 0, total)
                self.activity.note_read(used, self.memory.runs(used))
            if self.tiers:
                self._note_read(keys, sizes, 0, done)
            if done == total or not max_wait_s:
                yield read
                return
            read.remaining_blocks = total - done
            stored_keys, rest_bytes = some_keys(keys, 0, total), int(sizes[done:total].sum())
            with self._prefetcher.fetch_for_get(stored_keys, done, rest_bytes) as wait_for:
                yield read
                while read.remaining_blocks:
                    wait_s = max_wait_s + int(sizes[done]) / SLOWEST_BYTES_PER_S
                    until = min(time.monotonic() + wait_s, started + lease_s * _WAIT_FRACTION)
                    while True:
                        wanted = min(total - done, _WINDOW_KEYS) if wait_for(done, until) else 0
                        read = self.memory.lease(
                            some_keys(keys, done, wanted),
                            sizes[done : done + wanted],
                            started + lease_s - time.monotonic(),
                            reported,
                            prompt,
                        )
                        count = len(read.lease.slots)
                        if count or not wanted:
                            break
                        # The block was evicted between its arrival and our lease.
                        self.memory.release(read)
                    self._note_read(keys, sizes, done, count)
                    done += count
                    read.remaining_blocks = total - done if count else 0
                    yield read
        finally:
            if done < total:
                self.memory.count(get_miss_blocks=total - done)

    def reserve(
        self,
        keys: bytes,
        sizes: Numbers,
        parent: bytes,
        lease_s: float,
        max_wait_s: float,
        client: int = 0,
        use: PutUse | None = None,
    ) -> PendingPut:
        """Makes room in memory for the blocks that no tier has.

        The caller writes their payload, and then calls `commit` or `memory.abort`. This waits in
        one case only: the chain's earlier blocks fill the memory and are still being written to
        the first lower tier, so that nothing could be stored without waiting.

        Raises SizeMismatchError if a block is stored with another size.
        """
        until = time.monotonic() + min(max_wait_s, lease_s * _WAIT_FRACTION)
        self.replicas.expire()
        check_sizes(self._sizes(keys), sizes)
        if not self._writers:
            reservation = self.memory.reserve(keys, sizes, parent, lease_s, None, client, use)
            return PendingPut(reservation, sizes, reservation.capped)
        writer = self._writers[0]
        if use and writer.tier.writable:  # Blocks reach a lower tier only through memory.
            use = use._replace(may_decline=False)
        while True:
            finished_writes = writer.finished_writes
            stored_below = self._sizes_below(keys) != 0
            reservation = self.memory.reserve(
                keys, sizes, parent, lease_s, stored_below, client, use
            )
            left_out = reservation.left_out
            resumable = reservation.capped or (
                len(left_out) > 0
                and writer.tier.writable
                and 2 * int(sizes[left_out[0]]) <= self.memory.capacity_bytes
            )
            if not resumable or left_out[0] > 0:
                return PendingPut(reservation, sizes, resumable)
            if not (parent and writer.await_write(finished_writes, until)):
                return PendingPut(reservation, sizes, False)
            # The reservation is empty. Ending it frees its lease for the next try.
            self.memory.commit(reservation, resumable=True)

    def commit(self, put: PendingPut, marks: Marks, kind: "pb.PutKind.ValueType" = pb.NEW) -> int:
        """Publishes a put's blocks, and returns how many leading ones are now stored in any tier.

        The new blocks are queued for the lower tiers. Every offered key has its marks.
        """
        reservation, new = put.reservation, put.reservation.positions
        reservation.marks, reservation.ranked = marks.take(new), kind == pb.HANDED_OFF
        reservation.cause = _CAUSES.get(kind, Cause.MOVED)
        all_written = self._lower_tier_writable() and not (
            self._admission and self._admission.is_selective
        )
        reservation.unwritten = kind in _CAUSES and all_written
        if len(new) and self.replicas:
            model = int(models_of(marks["label"][:1])[0])
            reservation.cost_per_byte = self.replicas.cost_per_byte(model)
        in_memory = self.memory.commit(reservation, put.resumable)
        if len(reservation.left_out):
            self._note_not_kept(reservation.keys, reservation.left_out)
        count = self._leading_stored(reservation.keys, in_memory)
        if (self._writers or self.activity) and len(new):
            chain = np.frombuffer((reservation.parent or bytes(KEY_BYTES)) + reservation.keys, KEY)
            keys = chain[new + 1]
            parents = chain[np.zeros_like(new) if reservation.checkpoint else new]
            for writer in self._writers:
                self._queue(
                    writer,
                    keys,
                    parents if kind in _CAUSES else np.zeros_like(keys),
                    put.sizes[new],
                )
            if self.activity and kind != pb.HOT_COPY:
                self.activity.stored.add(keys.tobytes())
        return count

    def sweep(self) -> None:
        """Removes purged and expired blocks from every tier. One thread at a time may call it."""
        purges, purged = self.retention.purges, self.retention.has_unswept
        self.memory.sweep()
        for tier in self.tiers:
            tier.sweep(purged)
        # Reads remove purged blocks too, so the count begins where the last sweep ended.
        before, self._removed_blocks = self._removed_blocks, self._count_removed()
        if purged:
            in_memory, on_disk, in_backing = (self._removed_blocks - before).tolist()
            self.purged_blocks += max(in_memory, on_disk)
            self.purged_backing_blocks += in_backing
        self.pins.sweep()
        self.retention.swept_purges = purges

    @property
    def erasing(self) -> bool:
        return self.retention.has_unswept or any(tier.erasing for tier in self.tiers)

    def note_read_elsewhere(self, keys: bytes) -> None:
        """Marks blocks as used in every tier, because they were read on another shard."""
        self.memory.touch(keys)
        for tier in self.tiers:
            tier.catalogue.use(keys, self._prefetcher.fetched_bytes, here=False)

    def touch_lower_tiers(self, keys: bytes) -> None:
        for tier in self.tiers:
            tier.catalogue.use(keys, self._prefetcher.fetched_bytes)
        if self.activity and self.tiers:
            self.activity.read.add(keys)

    def wants(self, keys: bytes, worth_memory: Flags) -> Flags:
        """Returns which blocks a replica should put: the missing ones that would be kept.

        While a lower tier takes writes, every block would be kept.
        """
        missing = ~self.holds(keys)
        wanted: Flags = (worth_memory | self._lower_tier_writable()) & missing
        unwanted = missing & ~wanted
        # A purged block that a replica drops must still count as purged.
        if unwanted.any():
            is_new = self.retention.departures.causes(keys) == TokenCause.NEW
            self._note_not_kept(keys, unwanted & is_new)
        return wanted

    def status(self) -> pb.PoolStatus:
        self.replicas.expire()
        status = self.memory.status()
        status.MergeFrom(self.replicas.status())
        status.MergeFrom(self.pins.status())
        return status

    def tier_statuses(self) -> list[pb.TierStatus]:
        # This is read first, so that a backlog of 0 comes with counts that are final.
        unspared_blocks = self.activity.unspared_blocks if self.activity else 0
        statuses = [writer.status() for writer in self._writers]
        for status in statuses[:1]:
            status.backlog_blocks += unspared_blocks
        return statuses

    def close(self) -> None:
        """Writes all blocks in memory to the lower tiers, and closes those."""
        if self._writers:
            sizes = self.memory.sizes(keys := b"".join(self.memory.ranked()))
            for writer in self._writers:
                writer.add_last(keys, sizes)
        for writer in self._writers:
            writer.await_end()
        self.pins.tend()
        self._prefetcher.close()
        for tier in self.tiers:
            tier.close()

    def _cause_of_hits(self, tier: LowerTier) -> TokenCause:
        return TokenCause.DISK if tier is self.disk else TokenCause.BACKING

    def _note_not_kept(self, keys: bytes, positions: Numbers | Flags) -> None:
        """A block that was computed and not taken counts as evicted when it is next missed."""
        if not_kept := np.frombuffer(keys, KEY)[positions].tobytes():
            self.retention.departures.note(not_kept, TokenCause.EVICTED)

    def _count_removed(self) -> Numbers:
        removed = {
            each.name: each.removed_blocks for each in (tier.status() for tier in self.tiers)
        }
        in_memory = self.memory.status().removed_blocks
        return np.array([in_memory, removed.get("disk", 0), removed.get("backing", 0)])

    def _queue(
        self, writer: WriteBehind, keys: np.ndarray, parents: np.ndarray, sizes: Numbers
    ) -> None:
        if self._admission and writer.tier is self.disk:
            admitted, expendable = self._admission.admit(keys.tobytes(), sizes)
            writer.add(keys[admitted], parents[admitted], sizes[admitted], expendable[admitted])
        else:
            writer.add(keys, parents, sizes)

    def _write_to_disk(self, keys: np.ndarray, sizes: Numbers) -> None:
        self._writers[0].add(keys, np.zeros_like(keys), sizes)

    def _lower_tier_writable(self) -> bool:
        return bool(self.tiers) and self.tiers[0].writable

    def _leading_stored(self, keys: bytes, in_memory: int) -> int:
        """Continues a count of the leading blocks in memory through the lower tiers."""
        if not self.tiers or in_memory * KEY_BYTES == len(keys):
            return in_memory
        return in_memory + leading(self._sizes(keys[in_memory * KEY_BYTES :]))

    def _sizes(self, keys: bytes) -> Numbers:
        """Returns the size of each block in whichever tier has it, or 0."""
        return self._add_sizes_below(keys, self.memory.sizes(keys))

    def _add_sizes_below(self, keys: bytes, memory_sizes: Numbers) -> Numbers:
        """Memory is asked first, so a block that is moving down is seen in at least one tier."""
        if not self.tiers or memory_sizes.all():
            return memory_sizes
        return np.where(memory_sizes, memory_sizes, self._sizes_below(keys))

    def _sizes_below(self, keys: bytes) -> Numbers:
        sizes = np.zeros(len(keys) // KEY_BYTES, np.int64)
        for tier in self.tiers:
            if tier.readable and self.serves_lower_tiers:
                sizes = np.where(sizes, sizes, tier.catalogue.sizes(keys))
        return sizes

    def _note_read(self, keys: bytes, sizes: Numbers, first: int, count: int) -> None:
        """Marks a window as used in each lower tier, and queues it for any tier that lacks it."""
        used = some_keys(keys, first, count)
        self._prefetcher.note_read(used)
        if not count:
            return
        for writer in self._writers:
            writer.tier.catalogue.use(used, self._prefetcher.fetched_bytes)
            if (wanted := writer.tier.wants(used)).any() and writer.tier.writable:
                parent = some_keys(keys, first - 1, 1) if first else bytes(KEY_BYTES)
                chain = np.frombuffer(parent + used, KEY)
                self._queue(
                    writer, chain[1:][wanted], chain[:-1][wanted], sizes[first:][:count][wanted]
                )

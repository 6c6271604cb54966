"""Where the blocks of one arena lie, and how room is made for more."""

import math
from collections.abc import Iterator
from itertools import groupby, islice

import numpy as np

from kvstore.base.arrays import Flags, Numbers, widened
from kvstore.base.key_index import KeyIndex
from kvstore.base.labels import ANY_MODEL, MARKS, Marks, Retention
from kvstore.base.limits import MAX_BLOCKS
from kvstore.eviction.policy import Policy
from kvstore.store.allocator import ArenaAllocator, aligned
from kvstore.store.leases import Reservation


class MemoryBlocks:
    """Keeps the index, the allocator and each block's marks in step.

    A block has a slot from `allocate` on, is visible from `publish` on, and ends with `unpublish`
    or `evict`. Only `MemoryTier` calls this class, under its lock.
    """

    def __init__(
        self, capacity_bytes: int, max_blocks: int, policy: Policy, retention: Retention
    ) -> None:
        self.index = KeyIndex()
        self.allocator = ArenaAllocator(capacity_bytes)
        self.max_blocks = max_blocks
        self.marks_by_slot: Marks = np.zeros(1, MARKS)
        self.kept_by_slot: Flags = np.zeros(1, np.bool_)
        # A cold block was promoted as part of a scan and has not been read yet. Its first read does
        # not raise its rank, so a scan cannot push out the blocks that are used often.
        self.cold_by_slot: Flags = np.zeros(1, np.bool_)
        self.payload_bytes = self.kept_bytes = self.evicted_blocks = 0
        self._policy = policy
        self._retention = retention

    def publish(self, reservation: Reservation, intact: Flags) -> Flags:
        """Returns which reserved blocks became visible, and frees the others."""
        slots, marks, won = reservation.slots, reservation.marks, intact.copy()
        if marks is None:
            marks = np.zeros(len(slots), MARKS)
            marks["label"] = self._retention.label(ANY_MODEL)
        self._retention.note(marks)
        if self._retention.may_be_dead:
            won &= ~self._retention.is_dead(marks)
        won[won] = self.index.publish(slots[won])
        lost_bytes = 0
        if np.count_nonzero(won) < len(won):
            lost_bytes = int(self.allocator.size_by_slot[slots[~won]].sum())
            self.free(slots[~won])
        self.payload_bytes += reservation.payload_bytes - lost_bytes
        if (highest := int(slots.max(initial=0))) >= len(self.marks_by_slot):
            self.marks_by_slot = widened(self.marks_by_slot, highest)
            self.cold_by_slot = widened(self.cold_by_slot, highest)
            self.kept_by_slot = widened(self.kept_by_slot, highest)
        self.marks_by_slot.put(slots, marks)
        self.cold_by_slot[slots] = False
        return won

    def unpublish(self, slots: Numbers) -> None:
        self._retention.note_gone(self.index.keys_of(slots), self.marks_by_slot.take(slots))
        self.payload_bytes -= int(self.allocator.size_by_slot[slots].sum())
        self.index.remove(slots)
        self.free(slots)

    def keep(self, slots: Numbers, kept: bool) -> None:
        slots = slots[self.kept_by_slot[slots] != kept]
        self.kept_by_slot[slots] = kept
        self.kept_bytes += int(self.allocator.size_by_slot[slots].sum()) * (1 if kept else -1)
        (self._policy.pin if kept else self._policy.unpin)(slots.tolist())

    def allocate(self, keys: np.ndarray, sizes: Numbers) -> Numbers:
        """Returns slots with room for as many leading keys as eviction can make room for."""
        if (excess := self.index.claimed + len(keys) - self.max_blocks) > 0:
            self.evict(max_blocks=excess)
        self.evict(int(aligned(sizes).sum()) - self.allocator.space.free_bytes)
        slots = self.index.claim(keys[: self.max_blocks - self.index.claimed])

        allocated = 0
        for size_bytes, run in groupby(sizes[: len(slots)].tolist()):
            end = allocated + len(list(run))
            allocated += self._allocate_run(slots[allocated:end], size_bytes)
            if allocated < end:
                break
        self.index.recycle(slots[allocated:])
        return slots[:allocated]

    def evict(
        self,
        wanted_bytes: float = math.inf,
        max_blocks: int = MAX_BLOCKS,
        victims: Iterator[int] | None = None,
    ) -> int:
        """Returns how many bytes it freed. The policy offers no block that is leased or kept."""
        if wanted_bytes <= 0:
            return 0
        room_by_slot = self.allocator.room_by_slot.data
        evicted = []
        freed_bytes = 0
        for slot in islice(victims or self._policy.victims(), max_blocks):
            evicted.append(slot)
            freed_bytes += room_by_slot[slot]
            if freed_bytes >= wanted_bytes:
                break
        self.evicted_blocks += len(evicted)
        self.unpublish(np.array(evicted, np.int64))
        return freed_bytes

    def free(self, slots: Numbers) -> None:
        self.allocator.free(slots)
        self.index.recycle(slots)

    def _allocate_run(self, slots: Numbers, size_bytes: int) -> int:
        allocated = evicted_bytes = 0
        while (
            allocated := allocated + self.allocator.allocate(slots[allocated:], size_bytes)
        ) < len(slots):
            # The free space is too fragmented. Evicting in growing steps keeps the tries few.
            if not (freed_bytes := self.evict(max(evicted_bytes // 8, 1))):
                break
            evicted_bytes += freed_bytes
        return allocated

"""The disk's catalogue, with an eviction policy that says which blocks a reclaim must keep."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvstore.base.arrays import Flags, Numbers, widened
from kvstore.base.background import with_pauses
from kvstore.base.labels import Retention
from kvstore.eviction.policy import Arrival, Cause, Policy
from kvstore.store.allocator import aligned
from kvstore.store.by_value import keys_by_value
from kvstore.store.catalogue import Catalogue
from kvstore.store.segment import EXPENDABLE, HEADER, Headers, Segment

# The policy keeps this fraction of a drive. So a reclaim frees at least a quarter of a segment, and
# blocks that are never read again have been given up by the time that their segment is the oldest.
_LIVE_FRACTION = 0.75
# Of the segments with less than this fraction to keep, the oldest is reclaimed first. Otherwise a
# few hot blocks could keep a nearly empty segment for ever.
_CHEAP_FRACTION = 0.25
_VICTIMS_PER_STEP = 1024


class RankedCatalogue(Catalogue):
    """The disk tier's `Catalogue`, which also ranks its blocks to tell a reclaim what to keep.

    A block that the policy gives up is still served until its segment is reclaimed, and a use ranks
    it again. A slot exists while its block is on the disk or is ranked. The catalogue's lock also
    guards the policy.
    """

    def __init__(self, policy: Policy, retention: Retention) -> None:
        super().__init__(retention)
        self._policy = policy
        self._last_rank = 0
        self._rank_by_slot: Numbers = np.zeros(1, np.int64)  # order of admission, or 0
        self._kept_by_slot: Flags = np.zeros(1, np.bool_)
        # Bytes of records, without the padding that a move would only write again.
        self._live_bytes_by_segment: Numbers = np.zeros(1, np.int64)
        self._written_by_segment: Numbers = np.zeros(1, np.int64)

    def rank(self, headers: Headers) -> None:
        """Ranks blocks, given with parents first. They need not be on the disk yet."""
        headers = headers[headers["flags"] & EXPENDABLE == 0]
        with self._lock:
            slots = self._slots_for(headers["key"].tobytes())
            self._header_by_slot["parent"][slots] = headers["parent"]
            self._touch(slots)

    def add(self, segment: Segment, headers: Headers, replace: bool = True) -> None:
        with self._lock:
            super().add(segment, headers, replace)
            self._written_by_segment[segment.number] += _record_bytes(headers["size"]).sum()
            segment.has_expendable |= bool((headers["flags"] & EXPENDABLE).any())

    def use(self, keys: bytes, now: int, here: bool = True) -> None:
        """An expendable copy stays unranked until it is used on this shard."""
        with self._lock:
            slots, flags = self._index.find(keys), self._header_by_slot["flags"]
            self._used_at_by_slot[slots] = now
            if here:
                flags[slots] &= ~np.uint32(EXPENDABLE)
            self._touch(slots[(slots != 0) & (flags[slots] & EXPENDABLE == 0)])

    def keep(self, keys: bytes, kept: bool = True) -> Flags:
        """As `MemoryTier.keep`. A reclaim moves a kept block, whatever the write budget says."""
        with self._lock:
            slots = self._find(keys)
            present: Flags = self._segment_by_slot[slots] != 0
            if kept:
                self._header_by_slot["flags"][slots] &= ~np.uint32(EXPENDABLE)
                self._touch(slots[present])
            self._keep(np.unique(slots[present]), kept)
            return present

    def is_kept(self, keys: bytes) -> Flags:
        with self._lock:
            return self._kept_by_slot[self._index.find(keys)]

    def cheapest(self, segments: Sequence[Segment]) -> Segment:
        """Returns the segment with the least to keep, of a drive's sealed ones, oldest first."""
        numbers = np.array([segment.number for segment in segments])
        has_expendable = np.array([segment.has_expendable for segment in segments])
        for _ in with_pauses():
            with self._lock:
                live, written = (
                    self._live_bytes_by_segment[numbers],
                    self._written_by_segment[numbers],
                )
                # Expendable copies go before the policy gives up any other block.
                if (expendable := has_expendable & (2 * live < written)).any():
                    return segments[int(expendable.argmax())]
                excess_bytes = int(live.sum() - _LIVE_FRACTION * written.sum())
                if excess_bytes <= 0 or not self._evict(excess_bytes):
                    break
        return segments[int(np.maximum(live / (written + 1), _CHEAP_FRACTION).argmin())]

    def ranked(self) -> Iterator[bytes]:
        """Yields every key in batches, with the most valuable first."""

        def sort_keys(slots: Numbers) -> tuple[np.ndarray, ...]:
            is_ranked = self._rank_by_slot[slots] != 0
            return *self._policy.sort_keys(slots * is_ranked), ~is_ranked

        return keys_by_value(self._lock, self._index, sort_keys)

    def live_records(self, segment: Segment) -> Headers:
        """Returns the records that a reclaim must move, in the order of the file.

        A condemned segment is not reclaimed to free room, so even its unranked blocks are moved.
        """
        with self._lock:
            slots = self._slots_of(segment)
            kept = (self._rank_by_slot[slots] != 0) | segment.condemned
            headers: Headers = self._header_by_slot[slots[kept]]
        return headers[headers["offset"].argsort()]

    def _keep(self, slots: Numbers, kept: bool) -> None:
        slots = slots[self._kept_by_slot[slots] != kept]
        self._kept_by_slot[slots] = kept
        (self._policy.pin if kept else self._policy.unpin)(slots.tolist())

    def _remove(self, slots: Numbers) -> int:
        self._keep(slots, False)
        return super()._remove(slots)

    def _touch(self, slots: Numbers) -> None:
        # A block is worthless without its ancestors, so they come back with it.
        generations = []
        generation = slots
        while len(generation := generation[self._rank_by_slot[generation] == 0]):
            generation = generation[np.sort(np.unique(generation, return_index=True)[1])]
            generations.append(generation)
            self._rank_by_slot[generation] = -1
            generation = self._parents(generation)
            generation = generation[generation != 0]
        if generations:
            self._admit(new := np.concatenate(generations[::-1]))
            slots = np.concatenate((new[: -len(generations[0])], slots))
        self._policy.touch(slots.tolist())

    def _admit(self, slots: Numbers) -> None:
        ranks = self._last_rank + 1 + np.arange(len(slots))
        self._last_rank += len(slots)
        self._rank_by_slot[slots] = ranks
        self._count_live(slots, +1)
        # Clients name the parents, and a ring of them would never be given up.
        parents = self._parents(slots)
        parents[self._rank_by_slot[parents] >= ranks] = 0
        arrival = Arrival(self._index.keys_of(slots), Cause.MOVED)
        self._policy.admit(slots.tolist(), parents.tolist(), arrival)

    def _parents(self, slots: Numbers) -> Numbers:
        return self._index.find(self._header_by_slot["parent"][slots].tobytes())

    def _evict(self, wanted_bytes: int) -> bool:
        sizes = self._header_by_slot["size"]
        victims = []
        for slot in self._policy.victims():
            victims.append(slot)
            wanted_bytes -= int(sizes[slot]) + 2 * HEADER.itemsize
            if wanted_bytes <= 0 or len(victims) == _VICTIMS_PER_STEP:
                break
        slots = np.array(victims, np.int64)
        self._count_live(slots, -1)
        self._rank_by_slot[slots] = 0
        self._release_slots(slots[self._segment_by_slot[slots] == 0])
        return bool(victims)

    def _clear(self, slots: Numbers) -> tuple[int, list[Segment]]:
        self._keep(slots, False)
        ranked = slots[self._rank_by_slot[slots] != 0]
        if len(ranked):
            self._policy.discard(ranked.tolist())
            self._count_live(ranked, -1)
            self._rank_by_slot[ranked] = 0
        return super()._clear(slots)

    def _enter(self, segment: Segment) -> None:
        super()._enter(segment)
        self._live_bytes_by_segment = widened(self._live_bytes_by_segment, segment.number)
        self._written_by_segment = widened(self._written_by_segment, segment.number)
        self._written_by_segment[segment.number] = 0

    def _widen(self, slot: int) -> None:
        super()._widen(slot)
        self._rank_by_slot = widened(self._rank_by_slot, slot)
        self._kept_by_slot = widened(self._kept_by_slot, slot)

    def _release_slots(self, slots: Numbers) -> None:
        super()._release_slots(slots[self._rank_by_slot[slots] == 0])

    def _count(self, slots: Numbers, sign: int) -> None:
        super()._count(slots, sign)
        self._count_live(slots[self._rank_by_slot[slots] != 0], sign)

    def _count_live(self, slots: Numbers, sign: int) -> None:
        slots = slots[self._segment_by_slot[slots] != 0]
        record_bytes = _record_bytes(self._header_by_slot["size"][slots])
        np.add.at(self._live_bytes_by_segment, self._segment_by_slot[slots], sign * record_bytes)


def _record_bytes(sizes: np.ndarray) -> Numbers:
    return aligned(sizes.astype(np.int64)) + 2 * HEADER.itemsize

"""Which segment holds each block of a lower tier. Bookkeeping only."""

import threading
from dataclasses import dataclass

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers, Runs, widened
from kvstore.base.background import in_steps
from kvstore.base.key_index import KeyIndex
from kvstore.base.labels import MARKS, Retention, models_of
from kvstore.store.model_space import SpaceByModel, sample_slots, space_by_model
from kvstore.store.segment import HEADER, Headers, Segment, run_length

_NEVER = -(1 << 62)


@dataclass(frozen=True)
class RecordRun:
    """Neighbouring records of one segment, which a tier fetches with a single read."""

    segment: Segment
    headers: Headers
    used_at: Numbers


class Catalogue:
    """The index of one lower tier: the segment and the header of each of its blocks.

    The tier adds and drops segments. `TieredStore` and the prefetcher look blocks up here, and so
    never wait for I/O to learn what is stored. The lock guards the whole index. Slot 0 and segment
    number 0 stand for a block that is not in the tier.
    """

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        self.blocks = self.payload_bytes = 0
        self._lock = threading.RLock()
        self._index = KeyIndex()
        self._header_by_slot = np.zeros(1, HEADER)
        self._segment_by_slot = np.zeros(1, np.int32)
        self._used_at_by_slot: Numbers = np.zeros(1, np.int64)
        self._segments: dict[int, Segment] = {}
        self._spare_numbers: list[int] = []
        self._begun_at_by_segment: Numbers = np.zeros(1, np.int64)
        self._blocks_by_segment: Numbers = np.zeros(1, np.int64)

    def sizes(self, keys: bytes) -> Numbers:
        """Returns each block's size, or 0 if the tier lacks it."""
        with self._lock:
            return self._header_by_slot["size"][self._find(keys)].astype(np.int64)

    def runs(self, keys: bytes) -> Runs:
        with self._lock:
            return self._header_by_slot["run"][self._index.find(keys)]

    def space_by_model(self) -> SpaceByModel:
        with self._lock:
            slots = sample_slots(self._index.end_slot)
            slots = slots[slots < len(self._header_by_slot)]
            labels, sizes = (self._header_by_slot[field][slots] for field in ("label", "size"))
        return space_by_model(labels, sizes.astype(np.int64), self.payload_bytes)

    def written_before(self, keys: bytes, time_us: int) -> Flags:
        """Returns which blocks are missing, or are in a segment that was begun by `time_us`."""
        with self._lock:
            numbers = self._segment_by_slot[self._find(keys)]
            return self._begun_at_by_segment[numbers] <= time_us

    def locate(self, keys: bytes, max_bytes: int, gap_bytes: int = 0) -> RecordRun | None:
        """Returns the first block and those of the others that follow it in its segment, or None.

        The others need not be next in `keys`, as a chain may have been written by several shards.
        """
        with self._lock:
            slots = self._find(keys)
            if not (number := int(self._segment_by_slot[slots[0]])):
                return None
            slots = slots[self._segment_by_slot[slots] == number]
            fitting = self._header_by_slot["size"][slots].cumsum().searchsorted(max_bytes, "right")
            headers = self._header_by_slot[slots[: max(int(fitting), 1)]]
            count = run_length(headers, gap_bytes)
            used_at = self._used_at_by_slot[slots[:count]]
            return RecordRun(self._segments[number], headers[:count], used_at)

    def use(self, keys: bytes, now: int, here: bool = True) -> None:
        """Notes that a client used blocks, on this shard or another. `now` is the fetch clock."""
        with self._lock:
            self._used_at_by_slot[self._index.find(keys)] = now

    def announce(self, segment: Segment, headers: Headers) -> None:
        """Notes that records are about to be written, so a purge erases them even if that fails."""
        self._retention.note(headers)
        newest_first = headers["label"].argsort()[::-1]
        labels, salts = headers["label"][newest_first], headers["salt"][newest_first]
        owners = zip(models_of(labels).tolist(), salts.tolist(), strict=True)
        oldest = dict(zip(owners, labels.tolist(), strict=True))
        with self._lock:
            if not (segment.number or segment.dropped):
                self._enter(segment)
            for owner, label in oldest.items():
                segment.oldest_labels[owner] = min(segment.oldest_labels.get(owner, label), label)
            segment.condemned |= bool(self._retention.is_purged(headers).any())

    def add(self, segment: Segment, headers: Headers, replace: bool = True) -> None:
        """Makes written records visible. Unless `replace`, a block keeps the record it has."""
        with self._lock:
            if segment.dropped:
                return
            self.announce(segment, headers)
            if (dead := self._retention.is_dead(headers)).any():
                headers = headers[~dead]
                segment.condemned |= not (len(headers) or segment.slots)
            slots, rows = np.unique(self._slots_for(headers["key"].tobytes()), return_index=True)
            if not replace:
                new = self._segment_by_slot[slots] == 0
                new |= self._retention.is_dead(self._header_by_slot[slots])
                slots, rows = slots[new], rows[new]
            self._count(slots, -1)
            self._header_by_slot[slots] = headers[rows]
            self._segment_by_slot[slots] = segment.number
            self._count(slots, +1)
            segment.slots.append(slots.astype(np.int32))

    def drop_damaged(self, segment: Segment, headers: Headers) -> int:
        """Forgets damaged records, and says how many of them were still in use."""
        with self._lock:
            slots = self._index.find(headers["key"].tobytes())
            same = self._header_by_slot["offset"][slots] == headers["offset"]
            return self._remove(self._within(segment, slots[same]))

    def drop(self, segment: Segment) -> int:
        """Forgets a whole segment, and says how many blocks went with it."""
        with self._lock:
            segment.dropped = True
            slots = np.concatenate([np.zeros(0, np.int64), *segment.slots])
        count = 0
        for step in in_steps(len(slots)):
            with self._lock:
                count += self._remove(self._within(segment, slots[step]))
        with self._lock:
            if segment.number:
                del self._segments[segment.number]
                self._spare_numbers.append(segment.number)
            segment.number, segment.slots = 0, []
            return count

    def forget(self, keys: bytes) -> tuple[int, list[Segment]]:
        """Forgets blocks. Returns how many, and the segments that are now condemned as empty."""
        with self._lock:
            slots = self._index.find(keys)
            return self._clear(np.unique(slots[self._segment_by_slot[slots] != 0]))

    def sweep(self, purged: bool) -> tuple[int, list[Segment]]:
        """Forgets purged and expired blocks. Returns how many, and the newly condemned segments.

        After a purge, that includes every segment that still has the bytes of a purged block.
        """
        count, condemned = 0, []
        for step in in_steps(self._index.end_slot):
            with self._lock:
                slots = self._segment_by_slot[step].nonzero()[0] + step.start
                if (dead := self._retention.is_dead(self._header_by_slot[slots])).any():
                    cleared, emptied = self._clear(slots[dead])
                    count += cleared
                    condemned += emptied
        segments = list(self._segments.values()) if purged else []
        for step in in_steps(len(segments)):
            with self._lock:
                for segment in segments[step]:
                    if not segment.condemned and self._holds_purged(segment):
                        segment.condemned = True
                        condemned.append(segment)
        return count, condemned

    def _find(self, keys: bytes) -> Numbers:
        """Returns the keys' slots, but hides dead blocks that the sweep has not reached."""
        slots = self._index.find(keys)
        if self._retention.must_hide:
            dead = self._retention.is_dead(self._header_by_slot[slots]) & (slots != 0)
            self._note_gone(slots[dead])
            slots[dead] = 0
        return slots

    def _clear(self, slots: Numbers) -> tuple[int, list[Segment]]:
        touched = np.unique(self._segment_by_slot[slots])
        count = self._remove(slots)
        numbers = touched[self._blocks_by_segment[touched] == 0].tolist()
        emptied = [self._segments[number] for number in numbers]
        for segment in emptied:
            segment.condemned = True
        return count, emptied

    def _holds_purged(self, segment: Segment) -> bool:
        oldest = [(label, salt, 0, 0) for (_, salt), label in segment.oldest_labels.items()]
        return bool(self._retention.is_purged(np.array(oldest, MARKS)).any())

    def _enter(self, segment: Segment) -> None:
        spare = self._spare_numbers
        segment.number = spare.pop() if spare else len(self._segments) + 1
        self._segments[segment.number] = segment
        self._begun_at_by_segment = widened(self._begun_at_by_segment, segment.number)
        self._blocks_by_segment = widened(self._blocks_by_segment, segment.number)
        self._begun_at_by_segment[segment.number] = segment.begun_at_us

    def _slots_for(self, keys: bytes) -> Numbers:
        """Gives a slot to each key that has none."""
        found = self._index.find(keys)
        if found.all():
            return found
        slots = self._index.claim(np.frombuffer(keys, KEY)[found == 0])
        self._index.recycle(slots[~self._index.publish(slots)])
        self._widen(int(slots.max()))
        self._used_at_by_slot[slots] = _NEVER
        return self._index.find(keys)

    def _widen(self, slot: int) -> None:
        self._header_by_slot = widened(self._header_by_slot, slot)
        self._segment_by_slot = widened(self._segment_by_slot, slot)
        self._used_at_by_slot = widened(self._used_at_by_slot, slot)

    def _slots_of(self, segment: Segment) -> Numbers:
        return self._within(segment, np.concatenate([np.zeros(0, np.int64), *segment.slots]))

    def _within(self, segment: Segment, slots: Numbers) -> Numbers:
        numbers = self._segment_by_slot[slots]
        return np.unique(slots[(numbers == segment.number) & (numbers != 0)])

    def _note_gone(self, slots: Numbers) -> None:
        if len(slots):
            self._retention.note_gone(self._index.keys_of(slots), self._header_by_slot[slots])

    def _remove(self, slots: Numbers) -> int:
        self._note_gone(slots)
        self._count(slots, -1)
        self._segment_by_slot[slots] = self._header_by_slot["size"][slots] = 0
        self._release_slots(slots)
        return len(slots)

    def _release_slots(self, slots: Numbers) -> None:
        self._index.remove(slots)
        self._index.recycle(slots)

    def _count(self, slots: Numbers, sign: int) -> None:
        sizes = self._header_by_slot["size"][slots]
        self.blocks += sign * int(np.count_nonzero(sizes))
        self.payload_bytes += sign * int(sizes.sum())
        np.add.at(self._blocks_by_segment, self._segment_by_slot[slots], np.int64(sign))

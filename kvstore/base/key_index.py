"""A hash table from keys to slots.

A slot is a small integer that stands for one block, so that facts about blocks can be kept in NumPy
columns. Slot 0 means that there is no such block.
"""

import secrets
from array import array

import numpy as np
from numpy.typing import NDArray

from kvstore.base import _table
from kvstore.base.arrays import KEY, Flags, Numbers, widened
from kvstore.keys import KEY_BYTES

_FIRST_BUCKETS = 16
# A table that is half full is replaced by a larger one. Each key that is published meanwhile does
# this much of that work, so the old table is about three quarters full at the end.
_CLEARED_BUCKETS_PER_KEY = 128
_COPIED_SLOTS_PER_KEY = 4
_LARGEST_TABLE_GROWN_AT_ONCE = 1 << 16


class KeyIndex:
    """Maps keys to slots, many at a time, for the memory tier, catalogues and eviction policies.

    A key goes through four steps: `claim` gives it a slot, `publish` makes `find` see it, `remove`
    hides it again, and `recycle` frees the slot. The index has no lock, so its owner must hold one.
    """

    def __init__(self) -> None:
        self._seed = secrets.randbits(64)
        self._buckets = np.zeros(_FIRST_BUCKETS, np.uint64)
        self.key_by_slot = np.zeros(1, KEY)
        self._published_by_slot: Flags = np.zeros(1, np.bool_)
        self._spare_slots = array("q")
        # No slot from this one on has ever been claimed.
        self.end_slot = 1
        # The larger table that is being built, and how far that has come.
        self._next_buckets: NDArray[np.uint64] | None = None
        self._cleared_buckets = self._copied_slots = 0
        self.published = 0

    @property
    def claimed(self) -> int:
        """The number of slots in use, whether they are published or not."""
        return self.end_slot - 1 - len(self._spare_slots)

    def find(self, keys: bytes) -> Numbers:
        """Returns the slot of each key, or 0 if the key is not published."""
        slots = np.empty(len(keys) // KEY_BYTES, np.int64)
        _table.probe(_table.FIND, self._buckets, self.key_by_slot, self._seed, keys, slots)
        return slots

    def claim(self, keys: NDArray[np.void]) -> Numbers:
        """Returns a new slot for each key. `find` does not see it until it is published."""
        kept = max(len(self._spare_slots) - len(keys), 0)
        reused = np.array(self._spare_slots[kept:], np.int64)
        del self._spare_slots[kept:]
        fresh = np.arange(len(keys) - len(reused)) + self.end_slot
        self.end_slot += len(fresh)
        self.key_by_slot = widened(self.key_by_slot, self.end_slot)
        self._published_by_slot = widened(self._published_by_slot, self.end_slot)
        slots = np.concatenate((reused, fresh))
        self.key_by_slot[slots] = keys
        return slots

    def publish(self, slots: Numbers) -> NDArray[np.bool_]:
        """Returns which slots were published.

        A key that is published already keeps its old slot.
        """
        self._grow(len(slots))
        won: NDArray[np.bool_] = self._change(_table.INSERT, self._buckets, slots) == slots
        new = slots[won]
        if self._copied_slots:
            self._change(_table.INSERT, self._next_buckets, new)
        self._published_by_slot[new] = True
        self.published += len(new)
        return won

    def remove(self, slots: Numbers) -> None:
        self._change(_table.REMOVE, self._buckets, slots)
        if self._copied_slots:
            self._change(_table.REMOVE, self._next_buckets, slots)
        self._published_by_slot[slots] = False
        self.published -= len(slots)

    def recycle(self, slots: Numbers) -> None:
        self._spare_slots.frombytes(slots.tobytes())

    def keys_of(self, slots: Numbers) -> bytes:
        return self.key_by_slot[slots].tobytes()

    def is_published(self, slots: Numbers) -> Flags:
        return self._published_by_slot[slots]

    def published_slots(self, among: slice = slice(0, None)) -> Numbers:
        first: int = among.start
        return self._published_by_slot[among].nonzero()[0] + first

    def _grow(self, added_keys: int) -> None:
        """Makes room for more keys. `find` uses the old table until the new one is complete."""
        key_count = self.published + added_keys
        while 2 * key_count > len(self._buckets):
            if self._next_buckets is None:
                self._next_buckets = np.empty(1 << (2 * key_count).bit_length(), np.uint64)
            is_small = len(self._buckets) <= _LARGEST_TABLE_GROWN_AT_ONCE
            at_once = is_small or 8 * key_count > 7 * len(self._buckets)
            self._build(self._next_buckets, self.end_slot + key_count if at_once else added_keys)
            if not at_once:
                return

    def _build(self, buckets: NDArray[np.uint64], key_count: int) -> None:
        """Clears the new table first, or the first inserts would fault in all of its pages."""
        if (first := self._cleared_buckets) < len(buckets):
            self._cleared_buckets += _CLEARED_BUCKETS_PER_KEY * key_count
            buckets[first : self._cleared_buckets] = 0
            return
        step = slice(self._copied_slots, self._copied_slots + _COPIED_SLOTS_PER_KEY * key_count)
        self._change(_table.INSERT, buckets, self.published_slots(step))
        self._copied_slots = step.stop
        if self._copied_slots >= self.end_slot:
            self._buckets, self._next_buckets = buckets, None
            self._cleared_buckets = self._copied_slots = 0

    def _change(self, action: int, buckets: NDArray[np.uint64] | None, slots: Numbers) -> Numbers:
        assert buckets is not None
        found = slots.copy()
        _table.probe(action, buckets, self.key_by_slot, self._seed, self.key_by_slot[slots], found)
        return found

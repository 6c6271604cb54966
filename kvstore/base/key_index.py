"""A hash table from keys to slots.

A slot is a small integer that stands for one block, so that facts about blocks can be kept in NumPy
columns. Slot 0 means that there is no such block.
"""

import secrets
from array import array

import numpy as np
from numpy.typing import NDArray

from kvstore.base import _table
from kvstore.base.arrays import KEY, Numbers
from kvstore.keys import KEY_BYTES

_FIRST_BUCKETS = 16


class KeyIndex:
    """Maps keys to slots, many at a time, for the memory tier, catalogues and eviction policies.

    A key goes through four steps: `claim` gives it a slot, `publish` makes `find` see it, `remove`
    hides it again, and `recycle` frees the slot. The index has no lock, so its owner must hold one.
    """

    def __init__(self) -> None:
        self._seed = secrets.randbits(64)
        self._buckets = np.zeros(_FIRST_BUCKETS, np.uint64)
        self.key_by_slot = np.zeros(1, KEY)
        self._spare_slots = array("q")
        self._next_slot = 1
        self.published = 0

    @property
    def claimed(self) -> int:
        """The number of slots in use, whether they are published or not."""
        return self._next_slot - 1 - len(self._spare_slots)

    def find(self, keys: bytes) -> Numbers:
        """Returns the slot of each key, or 0 if the key is not published."""
        return self._probe(_table.FIND, keys, np.empty(len(keys) // KEY_BYTES, np.int64))

    def claim(self, keys: NDArray[np.void]) -> Numbers:
        """Returns a new slot for each key. `find` does not see it until it is published."""
        kept = max(len(self._spare_slots) - len(keys), 0)
        reused = np.array(self._spare_slots[kept:], np.int64)
        del self._spare_slots[kept:]
        fresh = np.arange(len(keys) - len(reused)) + self._next_slot
        self._next_slot += len(fresh)
        if self._next_slot > len(self.key_by_slot):
            self.key_by_slot = np.resize(self.key_by_slot, 2 * self._next_slot)
        slots = np.concatenate((reused, fresh))
        self.key_by_slot[slots] = keys
        return slots

    def publish(self, slots: Numbers) -> NDArray[np.bool_]:
        """Returns which slots were published.

        A key that is published already keeps its old slot.
        """
        self._grow(self.published + len(slots))
        won: NDArray[np.bool_] = self._insert(slots) == slots
        self.published += int(np.count_nonzero(won))
        return won

    def remove(self, slots: Numbers) -> None:
        self._probe(_table.REMOVE, self.key_by_slot[slots], slots.copy())
        self.published -= len(slots)

    def recycle(self, slots: Numbers) -> None:
        self._spare_slots.frombytes(slots.tobytes())

    def keys_of(self, slots: Numbers) -> bytes:
        return self.key_by_slot[slots].tobytes()

    def published_slots(self) -> Numbers:
        return self._buckets[self._buckets.nonzero()].astype(np.uint32).astype(np.int64)

    def _grow(self, key_count: int) -> None:
        if 2 * key_count > len(self._buckets):
            slots = self.published_slots()
            self._buckets = np.zeros(1 << (2 * key_count).bit_length(), np.uint64)
            self._insert(slots)

    def _insert(self, slots: Numbers) -> Numbers:
        return self._probe(_table.INSERT, self.key_by_slot[slots], slots.copy())

    def _probe(self, action: int, keys: bytes | NDArray[np.void], slots: Numbers) -> Numbers:
        _table.probe(action, self._buckets, self.key_by_slot, self._seed, keys, slots)
        return slots

"""Least recently used first, and every chain from its tail."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain as one_after_another

import numpy as np

from kvstore.base.arrays import Flags, Numbers
from kvstore.eviction.policy import Arrival, Use
from kvstore.keys import KEY_BYTES

_PARKED = -1


class TailFirstLru:
    """A ring through slot 0, kept in arrays so that a block costs 16 bytes and no object.

    A block is held by each child and each pin. When its turn comes while it is held, it is parked
    off the ring, and comes back as the oldest once nothing holds it. So a step is O(1) amortised.
    """

    def __init__(self) -> None:
        self._older = array("i", [0])
        self._newer = array("i", [0])
        self._parent = array("i", [0])
        self._holds = array("i", [0])

    def admit(self, blocks: Sequence[int], parents: Sequence[int], arrival: Arrival) -> None:
        newer, parent_of, holds = self._newer, self._parent, self._holds
        if (lacking := max(blocks, default=0) + 1 - len(holds)) > 0:
            for column in (self._older, newer, parent_of, holds):
                column.extend(array("i", [0]) * lacking)
        for block, parent in zip(blocks, parents, strict=True):
            newer[block] = _PARKED
            parent_of[block] = parent
            if parent:
                holds[parent] += 1

    def detach(self, blocks: Sequence[int]) -> None:
        parent_of = self._parent
        self.unpin([parent for block in set(blocks) if (parent := parent_of[block])])
        for block in blocks:
            parent_of[block] = 0

    def touch(self, chain: Sequence[int]) -> None:
        older, newer = self._older, self._newer
        for block in reversed(chain):
            if (after := newer[block]) != _PARKED:
                before = older[block]
                newer[before] = after
                older[after] = before
            newest = older[block] = older[0]
            newer[newest] = older[0] = block
            newer[block] = 0

    read = touch

    def touch_checkpoint(self, pieces: Sequence[int], anchor: int) -> None:
        self.touch(pieces)

    def use(self, use: Use, blocks: Numbers) -> Flags:
        self.touch(blocks[blocks != 0].tolist())
        lacking: Flags = blocks == 0
        return lacking

    def hold(self, keys: bytes) -> None:
        pass

    def drop(self, keys: bytes) -> Flags:
        return np.zeros(len(keys) // KEY_BYTES, np.bool_)

    def pin(self, blocks: Sequence[int]) -> None:
        holds = self._holds
        for block in blocks:
            holds[block] += 1

    def unpin(self, blocks: Sequence[int]) -> None:
        newer, holds = self._newer, self._holds
        for block in blocks:
            holds[block] -= 1
            if newer[block] == _PARKED:
                self._unpark(block)

    def discard(self, blocks: Sequence[int]) -> None:
        gone = np.zeros(len(self._parent), np.bool_)
        gone[list(blocks)] = True
        self.detach([*blocks, *gone[np.array(self._parent)].nonzero()[0].tolist()])
        older, newer = self._older, self._newer
        for block in blocks:
            if (after := newer[block]) != _PARKED:
                newer[older[block]], older[after] = after, older[block]
                newer[block] = _PARKED

    def ranking(self) -> Iterator[int]:
        parked = (np.array(self._newer) == _PARKED) & (np.array(self._holds) > 0)
        return one_after_another(parked.nonzero()[0].tolist(), _around(self._older[:]))

    def victims(self) -> Iterator[int]:
        older, newer, parent_of, holds = self._older, self._newer, self._parent, self._holds
        while block := newer[0]:
            newer[0] = after = newer[block]
            older[after] = 0
            newer[block] = _PARKED
            if holds[block]:
                continue
            if parent := parent_of[block]:
                parent_of[block] = 0
                holds[parent] -= 1
                if newer[parent] == _PARKED:
                    self._unpark(parent)
            yield block

    def _unpark(self, block: int) -> None:
        if not self._holds[block]:
            oldest = self._newer[block] = self._newer[0]
            self._older[oldest] = self._newer[0] = block
            self._older[block] = 0


def _around(ring: Sequence[int]) -> Iterator[int]:
    block = 0
    while block := ring[block]:
        yield block

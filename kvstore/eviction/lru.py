"""The LRU policy, which evicts every chain from its tail."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvstore.base.arrays import Flags, Numbers, Reals, widened
from kvstore.base.prompts import Prompt
from kvstore.eviction.policy import Arrival, Offer, Use
from kvstore.keys import KEY_BYTES

_PARKED = -1


class TailFirstLru:
    """Evicts the least recently used block that has no pin and no child.

    The memory tier and the simulator call it under `--policy lru`. It has no lock of its own. The
    queue is a circular list through slot 0. It is kept in arrays, so that a block costs 32 bytes
    and no Python object.

    A block's reference count is the number of its pins and children. If its turn comes while that
    count is above 0, it is parked outside the queue, and it returns as the oldest block when the
    count reaches 0. An eviction thus takes amortised constant time.
    """

    def __init__(self) -> None:
        self._columns = [np.zeros(1, np.int32) for _ in range(6)]
        self._touched_at: Numbers = np.zeros(1, np.int64)
        self._touches = 0
        self._widen(0)

    def recognize(self, keys: bytes, session: int = 0) -> tuple[int, Prompt | None]:
        return 0, None

    def put(self, offer: Offer) -> None:
        pass

    def admit(self, blocks: Sequence[int], parents: Sequence[int], arrival: Arrival) -> None:
        if (highest := max(blocks, default=0)) >= len(self._touched_at):
            self._widen(highest)
        newer, parent_of, ref_count = self._newer, self._parent, self._ref_count
        touched_at = self._touched_at.data
        for block, parent in zip(blocks, parents, strict=True):
            newer[block] = _PARKED
            parent_of[block] = parent
            touched_at[block] = 0
            if parent:
                self._parent_generation[block] = self._generation[parent]
                ref_count[parent] += 1

    def detach(self, blocks: Sequence[int]) -> None:
        self.unpin([parent for block in blocks if (parent := self._take_parent(block))])

    def touch(self, chain: Sequence[int]) -> None:
        older, newer, touched_at = self._older, self._newer, self._touched_at.data
        for touches, block in enumerate(reversed(chain), self._touches + 1):
            touched_at[block] = touches
            if (after := newer[block]) != _PARKED:
                before = older[block]
                newer[before] = after
                older[after] = before
            newest = older[block] = older[0]
            newer[newest] = older[0] = block
            newer[block] = 0
        self._touches += len(chain)

    def read(
        self, chain: Sequence[int], prompt: Prompt | None = None, cold: Flags | None = None
    ) -> None:
        self.touch(chain if cold is None else np.array(chain, np.int64)[~cold].tolist())

    def use(self, use: Use, blocks: Numbers) -> Flags:
        self.touch(blocks[blocks != 0].tolist())
        missing: Flags = blocks == 0
        return missing

    def hold(self, keys: bytes) -> None:
        pass

    def drop(self, keys: bytes) -> Flags:
        return np.zeros(len(keys) // KEY_BYTES, np.bool_)

    def pin(self, blocks: Sequence[int]) -> None:
        ref_count = self._ref_count
        for block in blocks:
            ref_count[block] += 1

    def unpin(self, blocks: Sequence[int]) -> None:
        newer, ref_count = self._newer, self._ref_count
        for block in blocks:
            ref_count[block] -= 1
            if newer[block] == _PARKED:
                self._unpark(block)

    def discard(self, blocks: Sequence[int]) -> None:
        self.detach(blocks)
        older, newer = self._older, self._newer
        for block in blocks:
            self._generation[block] = (self._generation[block] + 1) % 2**31
            self._ref_count[block] = 0
            if (after := newer[block]) != _PARKED:
                newer[older[block]], older[after] = after, older[block]
                newer[block] = _PARKED

    def demand(self, keys: bytes) -> Reals:
        return np.full(len(keys) // KEY_BYTES, np.nan)

    def returning(self) -> list[bytes]:
        return []

    def sort_keys(self, blocks: Numbers) -> tuple[np.ndarray, ...]:
        return (-self._touched_at[blocks],)

    def lesser_than(self, offer: Offer) -> None:
        return None

    def victims(self) -> Iterator[int]:
        older, newer, ref_count = self._older, self._newer, self._ref_count
        while block := newer[0]:
            newer[0] = after = newer[block]
            older[after] = 0
            newer[block] = _PARKED
            if ref_count[block]:
                continue
            if parent := self._take_parent(block):
                ref_count[parent] -= 1
                if newer[parent] == _PARKED:
                    self._unpark(parent)
            yield block

    def _widen(self, block: int) -> None:
        self._touched_at = widened(self._touched_at, block)
        self._columns = [widened(column, block) for column in self._columns]
        # Python reads single numbers far more quickly through these views.
        views = [column.data for column in self._columns]
        self._older, self._newer, self._parent, self._ref_count = views[:4]
        # A discard changes a slot's generation, which cuts its children off without a search.
        self._generation, self._parent_generation = views[4:]

    def _take_parent(self, block: int) -> int:
        """Unlinks a block, and returns its parent unless that has been discarded."""
        parent, self._parent[block] = self._parent[block], 0
        return parent if self._parent_generation[block] == self._generation[parent] else 0

    def _unpark(self, block: int) -> None:
        if not self._ref_count[block]:
            oldest = self._newer[block] = self._newer[0]
            self._older[oldest] = self._newer[0] = block
            self._older[block] = 0

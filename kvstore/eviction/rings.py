"""Stored blocks in order of eviction: a ring for each group, by age, and the cheapest end first."""

import heapq
from collections.abc import Callable, Iterator

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.eviction.history import History
from kvstore.eviction.reuse import band_of

_PARKED = 0
# A ring's cheaper end: its worth, when it was used, the ring's group, and whether it is the newer.
_End = tuple[float, int, int, bool]


class Rings:
    """A block whose turn comes while something holds it is parked off its ring, until nothing does.

    So a step is O(1) amortised, but for a heap of the rings, whose number is bounded.
    """

    def __init__(
        self,
        nodes: History,
        group_of: Callable[[int], int],
        worth_of: Callable[[int], list[float]],
    ) -> None:
        """`group_of` takes a node. `worth_of` takes a group, and answers for each band of age."""
        self._nodes = nodes
        self._group_of = group_of
        self._worth_of = worth_of
        self._ring_by_group: dict[int, int] = {}
        self._ends: list[_End] = []
        self._end_by_group: dict[int, _End] = {}
        self._worth_by_group: dict[int, list[float]] = {}
        self._changed: set[int] = set()
        # A parked block whose last child has gone. It had its turn already, so it is next.
        self._due: list[int] = []

    def file(self, nodes: Numbers, groups: Numbers) -> None:
        """As the newest of their groups, and a chain's head as the very newest."""
        listed, rings = groups.tolist(), self._ring_by_group
        for group in set(listed):
            self._ring(group)
        older, newer = self._nodes.older.data, self._nodes.newer.data
        for node, group in zip(nodes[::-1].tolist(), reversed(listed), strict=True):
            if after := newer[node]:
                newer[before := older[node]] = after
                older[after] = before
            ring = newer[node] = rings[group]
            newest = older[node] = older[ring]
            newer[newest] = older[ring] = node

    def remove(self, nodes: Numbers) -> None:
        older, newer = self._nodes.older.data, self._nodes.newer.data
        for node in nodes.tolist():
            if after := newer[node]:
                newer[older[node]], older[after] = after, older[node]
                newer[node] = _PARKED

    def release(self, nodes: Numbers) -> None:
        """Takes one hold off each."""
        n = self._nodes
        np.subtract.at(n.holds, nodes, np.int32(1))
        for node in nodes[(n.newer[nodes] | n.holds[nodes]) == 0].tolist():
            if n.slot[node] and not n.newer[node]:
                self._unpark(node)

    def reconsider(self) -> None:
        """For when worth has changed."""
        self._worth_by_group = {}
        self._changed.update(self._end_by_group)

    def evict(self) -> Iterator[int]:
        """Slots, the cheapest first, each taken from its node."""
        n, due = self._nodes, self._due
        older, newer, used_at = n.older.data, n.newer.data, n.used_at.data
        holds, link, slot = n.holds.data, n.link.data, n.slot.data
        ring, at, inward = 0, -1, newer
        while True:
            if due:
                if newer[node := due.pop()] or not slot[node]:
                    continue
            # The blocks of one prompt are worth the same.
            elif (node := inward[ring]) != ring and used_at[node] == at:
                before, after = older[node], newer[node]
                newer[before], older[after] = after, before
                newer[node] = _PARKED
            elif end := self._cheapest_end():
                _, at, group, from_newer = end
                ring, inward = self._ring(group), older if from_newer else newer
                continue
            else:
                return
            if holds[node]:
                continue
            if parent := link[node]:
                link[node] = 0
                holds[parent] -= 1
                if not (newer[parent] or holds[parent]):
                    due.append(parent)
            freed, slot[node] = slot[node], 0
            n.stored -= 1
            yield freed

    def _cheapest_end(self) -> _End | None:
        ends, current = self._ends, self._end_by_group
        if self._changed:
            self._weigh_changed()
        while ends:
            if current.get((end := heapq.heappop(ends))[2]) is end:
                return end
        return None

    def _weigh_changed(self) -> None:
        n, ends, current, now = self._nodes, self._ends, self._end_by_group, self._nodes.now
        older, newer, used_at = n.older.data, n.newer.data, n.used_at.data
        for group in self._changed:
            if newer[ring := self._ring_by_group[group]] == ring:
                current.pop(group, None)
                continue
            if not (worth := self._worth_by_group.get(group)):
                worth = self._worth_by_group[group] = self._worth_of(group)
            old_at, new_at = used_at[newer[ring]], used_at[older[ring]]
            old, new = worth[band_of(now - old_at)], worth[band_of(now - new_at)]
            # In a loop that is larger than the tier, the newest block is furthest from its reuse.
            end = (new, new_at, group, True) if new < old else (old, old_at, group, False)
            current[group] = end
            heapq.heappush(ends, end)
        self._changed.clear()
        if len(ends) > 4 * len(current):
            ends[:] = sorted(current.values())

    def _unpark(self, node: int) -> None:
        ring, n = self._ring(self._group_of(node)), self._nodes
        older, newer, used_at = n.older.data, n.newer.data, n.used_at.data
        is_young = 2 * used_at[node] > used_at[newer[ring]] + used_at[older[ring]]
        before = older[node] = older[ring] if is_young else ring
        after = newer[node] = newer[before]
        newer[before] = older[after] = node

    def _ring(self, group: int) -> int:
        """For a caller that is about to change it."""
        self._changed.add(group)
        if not (ring := self._ring_by_group.get(group)):
            ring = self._ring_by_group[group] = self._nodes.add_keyless()
            self._nodes.older[ring] = self._nodes.newer[ring] = ring
        return ring

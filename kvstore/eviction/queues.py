"""Keeps the hit density policy's stored blocks in the order of their eviction."""

import heapq
from collections.abc import Callable, Iterator

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.eviction.ghost_table import GhostTable
from kvstore.eviction.reuse_model import age_bucket

_PARKED = 0
# A candidate is the less valuable end of a queue. It has that block's value and time of last use,
# the queue's number, and whether this is the newer end.
_Candidate = tuple[float, int, int, bool]


class EvictionQueues:
    """Queues of blocks by age, and a heap that finds the least valuable end among them.

    Blocks share a queue if their values differ only by age. Each queue is a circular list through
    the table's `older` and `newer` columns. A block whose turn comes while it has a pin or a child
    is parked outside its queue until it has neither. An eviction thus takes amortised constant
    time, apart from the heap, whose size is bounded by the number of queues.
    """

    def __init__(
        self,
        table: GhostTable,
        queue_of: Callable[[int], int],
        values_of: Callable[[int], list[float]],
    ) -> None:
        """`queue_of` gives a node's queue, and `values_of` a queue's value at each age bucket."""
        self._table = table
        self._queue_of = queue_of
        self._values_of = values_of
        self._head_by_queue: dict[int, int] = {}
        # An entry of the heap is stale unless it is also in `_candidate_by_queue`.
        self._heap: list[_Candidate] = []
        self._candidate_by_queue: dict[int, _Candidate] = {}
        self._values_by_queue: dict[int, list[float]] = {}
        self._changed_queues: set[int] = set()
        # These parked blocks have lost their last child. They have had their turn, so they go next.
        self._overdue: list[int] = []

    def push(self, nodes: Numbers, queues: Numbers) -> None:
        """Moves each node to the newer end of its queue, so that the first node is the newest."""
        listed, heads = queues.tolist(), self._head_by_queue
        for queue in set(listed):
            self._head_to_change(queue)
        older, newer = self._table.older.data, self._table.newer.data
        for node, queue in zip(nodes[::-1].tolist(), reversed(listed), strict=True):
            if after := newer[node]:
                newer[before := older[node]] = after
                older[after] = before
            head = newer[node] = heads[queue]
            newest = older[node] = older[head]
            newer[newest] = older[head] = node

    def remove(self, nodes: Numbers) -> None:
        older, newer = self._table.older.data, self._table.newer.data
        for node in nodes.tolist():
            if after := newer[node]:
                newer[older[node]], older[after] = after, older[node]
                newer[node] = _PARKED

    def evict_next(self, nodes: Numbers) -> None:
        """Ends these blocks' turn.

        Each goes first as soon as it has no child, unless it is used.
        """
        self.remove(nodes)
        self._overdue += nodes[self._table.ref_count[nodes] == 0].tolist()

    def release(self, nodes: Numbers) -> None:
        """Takes one reference from each node. A parked block with none left rejoins its queue."""
        table = self._table
        np.subtract.at(table.ref_count, nodes, np.int32(1))
        for node in nodes[(table.newer[nodes] | table.ref_count[nodes]) == 0].tolist():
            if table.slot[node] and not table.newer[node]:
                self._unpark(node)

    def invalidate_values(self) -> None:
        """Must be called whenever `values_of` would give new answers."""
        self._values_by_queue = {}
        self._changed_queues.update(self._candidate_by_queue)

    def evict(self) -> Iterator[int]:
        """Yields slots, the least valuable first. Each is taken from its node as it is yielded."""
        table, overdue = self._table, self._overdue
        older, newer, used_at = table.older.data, table.newer.data, table.used_at.data
        ref_count, slot = table.ref_count.data, table.slot.data
        protected_parent = table.protected_parent.data
        head, candidate_used_at, inward = 0, -1, newer
        while True:
            if overdue:
                if newer[node := overdue.pop()] or not slot[node]:
                    continue
            # The blocks of one prompt have the same value, so they go without a look at the heap.
            elif (node := inward[head]) != head and used_at[node] == candidate_used_at:
                before, after = older[node], newer[node]
                newer[before], older[after] = after, before
                newer[node] = _PARKED
            elif candidate := self._pop_candidate():
                _, candidate_used_at, queue, from_newer = candidate
                head, inward = self._head_to_change(queue), older if from_newer else newer
                continue
            else:
                return
            if ref_count[node]:
                continue
            if parent := protected_parent[node]:
                protected_parent[node] = 0
                ref_count[parent] -= 1
                if not (newer[parent] or ref_count[parent]):
                    overdue.append(parent)
            freed, slot[node] = slot[node], 0
            table.stored_blocks -= 1
            yield freed

    def _pop_candidate(self) -> _Candidate | None:
        if self._changed_queues:
            self._refresh_candidates()
        while self._heap:
            candidate = heapq.heappop(self._heap)
            if self._candidate_by_queue.get(candidate[2]) is candidate:
                return candidate
        return None

    def _refresh_candidates(self) -> None:
        table, heap, current = self._table, self._heap, self._candidate_by_queue
        older, newer, used_at = table.older.data, table.newer.data, table.used_at.data
        for queue in self._changed_queues:
            if newer[head := self._head_by_queue[queue]] == head:
                current.pop(queue, None)
                continue
            if not (values := self._values_by_queue.get(queue)):
                values = self._values_by_queue[queue] = self._values_of(queue)
            oldest_at, newest_at = used_at[newer[head]], used_at[older[head]]
            oldest_value = values[age_bucket(table.now - oldest_at)]
            newest_value = values[age_bucket(table.now - newest_at)]
            # In a loop that is larger than the tier, the newest block is furthest from its reuse.
            if newest_value < oldest_value:
                current[queue] = (newest_value, newest_at, queue, True)
            else:
                current[queue] = (oldest_value, oldest_at, queue, False)
            heapq.heappush(heap, current[queue])
        self._changed_queues.clear()
        if len(heap) > 4 * len(current):
            heap[:] = sorted(current.values())

    def _unpark(self, node: int) -> None:
        """Puts the node at whichever end of its queue is closer to it in age."""
        head, table = self._head_to_change(self._queue_of(node)), self._table
        older, newer, used_at = table.older.data, table.newer.data, table.used_at.data
        is_young = 2 * used_at[node] > used_at[newer[head]] + used_at[older[head]]
        before = older[node] = older[head] if is_young else head
        after = newer[node] = newer[before]
        newer[before] = older[after] = node

    def _head_to_change(self, queue: int) -> int:
        """Returns the queue's sentinel, and notes that its candidate must be found again."""
        self._changed_queues.add(queue)
        if not (head := self._head_by_queue.get(queue)):
            head = self._head_by_queue[queue] = self._table.add_sentinel()
            self._table.older[head] = self._table.newer[head] = head
        return head

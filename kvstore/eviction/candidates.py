"""Finds the stored block of the lowest value among those that have no child and no pin."""

import heapq
import math
from collections.abc import Iterator

import numpy as np

from kvstore.base.arrays import Numbers, Reals
from kvstore.eviction.ghost_table import GhostTable
from kvstore.eviction.reuse_model import ReuseModel

# A stored block is in one of these states. The second goes first, and the third goes last.
VALUED, WORTHLESS, UNWRITTEN = range(3)
# Costs are rounded to levels, two for each doubling. Level 0 means that the cost is unknown.
COST_LEVELS = 128
# With more leaves than this, only a sample of them is ranked.
_MAX_RANKED = 4096
_MAX_CANDIDATES = 256
# Of a sample, only the lowest of this many become candidates.
_RANKED_PER_CANDIDATE = 16
_STAY_WEIGHT = 1 / 64
# A candidate is a block's value, its time of last use, minus its sequence number and its node, and
# then its traits, holders and state.
_Candidate = tuple[float, float, int, int, int, int, int]


class EvictionCandidates:
    """A heap of the least valuable leaves, which are the blocks that can be evicted.

    Values change with time, so the heap is dropped now and then and built again from a ranking of
    the leaves. Entries may be stale, and are checked as they are popped. Once a leaf is chosen,
    the blocks before it that have the same value follow without a look at the heap.
    """

    def __init__(self, table: GhostTable, model: ReuseModel) -> None:
        self.cost_by_level: Reals = 2 ** (np.arange(COST_LEVELS) / 2)
        # A running mean of the time since their last use at which blocks are evicted.
        self.usual_stay_s = 0.0
        self._table = table
        self._model = model
        self._heap: list[_Candidate] = []
        # A leaf of a higher value is left to the next ranking.
        self._ceiling = -math.inf
        self._changed: list[Numbers] = []
        # The block that was to go next when the caller last stopped asking.
        self._next = 0
        self._rankings = 0

    def values(self, nodes: Numbers) -> Reals:
        """Returns each block's hit density times its cost to recompute, whatever its state."""
        table = self._table
        ages_s = table.now - table.used_at[nodes]
        densities = self._model.densities(table.traits[nodes], ages_s, table.holders[nodes] != 0)
        return densities * self.cost_by_level.take(table.cost_level[nodes])

    def stored_values(self, nodes: Numbers) -> Reals:
        values, states = self.values(nodes), self._table.state[nodes]
        if np.count_nonzero(states):
            values[states == UNWRITTEN] = math.inf
            # Negative values put these before all other blocks, and the newest of them first.
            worthless = states == WORTHLESS
            values[worthless] = -self._table.sequence[nodes[worthless]]
        return values

    def offer(self, nodes: Numbers) -> None:
        """Must be called for blocks whose value has changed, or that have lost a reference."""
        table = self._table
        is_leaf = table.is_leaf[nodes] = (table.ref_count[nodes] == 0) & (table.slot[nodes] != 0)
        if self._heap and len(leaves := nodes[is_leaf]):
            self._changed.append(leaves)
            if len(self._changed) > _MAX_CANDIDATES or len(leaves) > _MAX_CANDIDATES:
                self.invalidate()

    def invalidate(self) -> None:
        self._heap.clear()
        self._changed.clear()

    def evict(self, below: float = math.inf) -> Iterator[int]:
        """Yields slots, the least valuable first. Each is taken from its node as it is yielded."""
        table = self._table
        slot, ref_count, is_leaf = table.slot.data, table.ref_count.data, table.is_leaf.data
        protected_parent, parent_of = table.protected_parent.data, table.parent.data
        used_at, traits = table.used_at.data, table.traits.data
        holders, state = table.holders.data, table.state.data
        while node := self._pop(below):
            if state[node] == VALUED:
                self.usual_stay_s += (table.now - used_at[node] - self.usual_stay_s) * _STAY_WEIGHT
            last_used_at, its_traits = used_at[node], traits[node]
            its_holders, its_state = holders[node], state[node]
            while node:
                if parent := protected_parent[node]:
                    protected_parent[node] = 0
                    ref_count[parent] -= 1
                else:
                    parent = parent_of[node]
                freed, slot[node], is_leaf[node] = slot[node], 0, False
                table.stored_blocks -= 1
                node = self._next = parent if slot[parent] and not ref_count[parent] else 0
                yield freed
                if not (
                    used_at[node] == last_used_at
                    and traits[node] == its_traits
                    and holders[node] == its_holders
                    and state[node] == its_state
                ):
                    break

    def _pop(self, below: float) -> int:
        """Returns the least valuable leaf, or 0 if there is none or it is worth `below` or more."""
        table, heap = self._table, self._heap
        changed = [node for leaves in self._changed for node in leaves.tolist()]
        self._changed.clear()
        table.is_leaf[self._next] = self._next != 0
        for node in {self._next, *changed} if heap else ():
            if table.is_leaf.item(node) and (entry := self._entry(node))[0] <= self._ceiling:
                heapq.heappush(heap, entry)
        self._next, columns = 0, (table.used_at, table.traits, table.holders, table.state)
        while heap or self._rank():
            _, used_at, _, node, *stamp = heap[0]
            is_leaf = table.slot.item(node) and not table.ref_count.item(node)
            # A block that has changed has been offered again, and has a newer entry.
            if not is_leaf or [used_at, *stamp] != [each.item(node) for each in columns]:
                heapq.heappop(heap)
            elif below < math.inf and self._entry(node)[0] >= below:
                break
            else:
                return heapq.heappop(heap)[3]
        return 0

    def _entry(self, node: int) -> _Candidate:
        table = self._table
        used_at, sequence = table.used_at.item(node), table.sequence.item(node)
        traits, holders = table.traits.item(node), table.holders.item(node)
        if state := table.state.item(node):
            value = math.inf if state == UNWRITTEN else -sequence
        else:
            density = self._model.density(traits, table.now - used_at, holders != 0)
            value = density * self.cost_by_level.item(table.cost_level.item(node))
        return value, used_at, -sequence, node, traits, holders, state

    def _rank(self) -> bool:
        """Fills the empty heap, and returns False if no block can be evicted."""
        table = self._table
        while leaf_count := np.count_nonzero(table.is_leaf):
            step, self._rankings = leaf_count // _MAX_RANKED + 1, self._rankings + 1
            first = self._rankings % step
            nodes = table.is_leaf[first::step].nonzero()[0] * step + first
            is_leaf = table.is_leaf[nodes] = (table.ref_count[nodes] == 0) & (
                table.slot[nodes] != 0
            )
            if not len(nodes := nodes[is_leaf]):
                continue
            columns = (
                self.stored_values(nodes),
                table.used_at[nodes],
                -table.sequence[nodes],
                nodes,
            )
            count = _MAX_CANDIDATES if step == 1 else len(nodes) // _RANKED_PER_CANDIDATE + 1
            lowest = np.lexsort(columns[2::-1])[:count]
            stamps = (column[nodes] for column in (table.traits, table.holders, table.state))
            self._heap += zip(*(each[lowest].tolist() for each in (*columns, *stamps)), strict=True)
            self._ceiling = math.inf if len(lowest) == leaf_count else self._heap[-1][0]
            return True
        return False

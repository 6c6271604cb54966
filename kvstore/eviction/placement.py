"""Evicts the block whose loss costs least, given what is learnt of reuse and what replicas hold."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from kvstore.base.arrays import Flags, Numbers
from kvstore.eviction.history import History
from kvstore.eviction.kinds import KINDS, LAST, MAX_REUSES, kinds_by_reuses, kinds_of
from kvstore.eviction.policy import Arrival, Cause, Use
from kvstore.eviction.reuse import BANDS, Reals, Reuse, bands_of
from kvstore.eviction.rings import Rings

# Places. Dropped blocks come back old, so they have rings of their own.
_ALONE, _DROPPED, _HELD, _UNTOUCHED, _UNWRITTEN = range(5)
_PLACES = 5
# How a use was heard of. A read's prompt is sized up once its put arrives.
_BY_PUT, _BY_READ, _BY_REPORT = range(3)
# Costs go in levels, two for each doubling. Level 0 is a cost that nobody told.
_COST_LEVELS = 128
_LEVEL_OF_1_S_PER_BYTE = 112

# Times are in used blocks, and most of them in turnovers: as many as are stored.
_LESSONS_PER_TURNOVER = 16
_SHORTEST_LESSON, _LONGEST_LESSON = 512, 8192
_HALF_LIFE_TURNOVERS = 8
# A small tier must look as far back as a large one to see what it misses.
_SHORTEST_MEMORY = 1 << 18
_MOST_TURNOVERS_REMEMBERED = 128
_KEYS_BETWEEN_SWEEPS = 2048
# A block is worth a put if it would not be among this share that goes first.
_MARGINAL_SHARE = 1 / 32
_SAMPLE_SLOTS = 1024
_ONE = np.int32(1)  # numpy adds a Python integer the slow way


class PlacementPolicy:
    """A block's worth is the hits that it gives for each unit of time kept, times its cost.

    Chains are `scattered` over the shards of a cluster, and are of use only as far as all keep
    them. Each shard learns alone, so there it goes by less, to agree with the others.
    """

    def __init__(self, scattered: bool = False) -> None:
        self._scattered = scattered
        self._nodes = History()
        self._reuse = Reuse(KINDS, scattered)
        self._rings = Rings(self._nodes, self._group_of, self._worth_of)
        self._node_by_slot: Numbers = np.zeros(1, np.int64)
        self._cost_by_level: Reals = 2 ** (np.arange(_COST_LEVELS) / 2)
        self._admitted = self._learnt_at = self._remembered = 0
        # What a block must be worth for a put: one that no replica holds, and one that some does.
        self._thresholds: Reals = np.zeros(2)
        self._unwritten: deque[tuple[int, Numbers]] = deque()

    def admit(self, blocks: Sequence[int], parents: Sequence[int], arrival: Arrival) -> None:
        if not blocks:
            return
        n, slots = self._nodes, np.array(blocks)
        # Large blocks must age the small ones that they compete with by their size.
        n.now += max(int(arrival.share * n.stored) - len(blocks), 0)
        found = n.find(arrival.keys)
        nodes = n.add_missing(arrival.keys, found)
        if (highest := max(blocks)) >= len(self._node_by_slot):
            self._node_by_slot = np.pad(self._node_by_slot, (0, highest))
        self._node_by_slot[slots], n.slot[nodes] = nodes, slots
        n.stored += len(nodes)
        self._admitted += len(nodes)
        self._link(nodes, self._node_by_slot[parents], arrival.cause is Cause.REPORTED)
        if arrival.cause is Cause.PUT:
            self._note_put(nodes, found != 0)
        self._note_cost(nodes, arrival.cost_per_byte)
        n.place[nodes] = _UNTOUCHED
        if arrival.unwritten:
            self._defer(nodes)
        self._learn_if_due()

    def detach(self, blocks: Sequence[int]) -> None:
        nodes = np.unique(self._node_by_slot[blocks])
        self._unlink(nodes)
        self._stop_deferring(nodes)

    def touch(self, chain: Sequence[int]) -> None:
        n, nodes = self._nodes, self._node_by_slot[chain]
        unreported = n.heard[nodes] != _BY_REPORT
        n.used_at[nodes[unreported]] = n.now
        self._file(nodes[unreported | (n.newer[nodes] == 0) | (n.place[nodes] == _UNTOUCHED)])

    def touch_checkpoint(self, pieces: Sequence[int], anchor: int) -> None:
        self.touch(pieces)

    def read(self, chain: Sequence[int]) -> None:
        if not chain:
            return
        n, nodes = self._nodes, self._node_by_slot[chain]
        n.now += len(nodes)
        self._note_reuse(nodes, np.zeros(len(nodes), np.bool_))
        self._sort(nodes, 0, 0, len(nodes), _BY_READ)
        self._file(nodes)
        self._learn_if_due()

    def use(self, use: Use, blocks: Numbers) -> Flags:
        n = self._nodes
        found = n.find(use.keys)
        chain = n.add_missing(use.keys, found)
        n.holders[chain[use.newly_held]] += 1
        n.parent[chain[1:]] = chain[:-1]
        first = int(use.positions.searchsorted(use.told_blocks)) if use.told_blocks else 0
        nodes, positions, known = chain[first:], use.positions[first:], found[first:] != 0
        n.now += len(nodes)
        reused_blocks, parent_reuses = use.reused_blocks, 0
        if len(old := nodes[known]):
            was_held = n.holders[old] > use.newly_held[first:][known]
            self._note_reuse(old, positions[known] < use.local_blocks, was_held)
            reused_blocks = max(reused_blocks, int(positions[known][-1]) + 1)
            parent_reuses = n.reuses.item(old[-1])
        elif first:
            parent_reuses = self._reuses_above(chain[:first])
        added = use.chain_blocks - reused_blocks
        self._sort(nodes, parent_reuses, added, use.chain_blocks, _BY_REPORT)
        n.kind[nodes[(positions == use.chain_blocks - 1) & ~known]] = LAST
        self._note_cost(nodes, use.cost_per_byte)
        self._file(chain[blocks != 0])
        self._learn_if_due()
        return self._wanted(chain)

    def hold(self, keys: bytes) -> None:
        n = self._nodes
        nodes = n.add_missing(keys, n.find(keys))
        n.holders[nodes] += 1
        self._file(nodes[n.slot[nodes] != 0])
        self._learn_if_due()

    def drop(self, keys: bytes) -> Flags:
        n = self._nodes
        nodes = n.find(keys)
        n.holders[nodes] -= 1
        alone = n.holders[nodes] == 0
        self._file(kept := nodes[alone & (n.slot[nodes] != 0)])
        wanted: Flags = alone & (len(kept) < np.count_nonzero(alone) and self._wanted(nodes))
        return wanted

    def pin(self, blocks: Sequence[int]) -> None:
        if blocks:
            np.add.at(self._nodes.holds, self._node_by_slot[blocks], _ONE)

    def unpin(self, blocks: Sequence[int]) -> None:
        if blocks:
            self._rings.release(self._node_by_slot[blocks])

    def discard(self, blocks: Sequence[int]) -> None:
        n, nodes = self._nodes, self._node_by_slot[blocks]
        self._rings.remove(nodes)
        n.slot[nodes] = 0
        n.stored -= len(nodes)
        self._unlink(nodes)
        if len(parents := nodes[n.holds[nodes] != 0]):
            self._unlink(np.isin(n.link, parents).nonzero()[0])

    def ranking(self) -> Iterator[int]:
        n = self._nodes
        nodes = n.slot.nonzero()[0]
        worth = self._worth(nodes) * (n.place[nodes] != _UNTOUCHED)
        return _in_order(n.slot[nodes], (n.born[nodes], -n.used_at[nodes], -worth))

    def victims(self) -> Iterator[int]:
        return self._rings.evict()

    def _link(self, nodes: Numbers, named: Numbers, remembered: bool) -> None:
        """To the parents that a put names. A replica's puts are scattered, so its reports count."""
        n = self._nodes
        parents = np.where(named, named, n.parent[nodes]) if remembered else named
        if np.count_nonzero(late := n.born[named] >= n.born[nodes]):
            after = nodes[late.argmax() :]
            n.give_birth(after[n.holds[after] == 0])
        born = n.born[parents]
        n.link[nodes] = n.parent[nodes] = parents = parents * ((born < n.born[nodes]) & (born > 0))
        np.add.at(n.holds, parents[parents != 0], _ONE)

    def _unlink(self, nodes: Numbers) -> None:
        parents = self._nodes.link[nodes]
        self._nodes.link[nodes] = 0
        self._rings.release(parents[parents != 0])

    def _note_put(self, nodes: Numbers, known: Flags) -> None:
        n = self._nodes
        n.now += len(nodes)
        node = parent = n.link.item(nodes[0])
        was_read = []
        while node and n.heard.item(node) == _BY_READ and n.slot.item(node):
            was_read.append(node)
            node = n.link.item(node)
        if len(old := nodes[known]):
            self._note_reuse(old, np.zeros(len(old), np.bool_))
        chain = np.concatenate((np.array(was_read[::-1], np.int64), nodes))
        parent_reuses = n.reuses.item(old[-1] if len(old) else parent)
        self._sort(chain, parent_reuses, len(nodes) - len(old), len(chain), _BY_PUT)
        if n.kind.item(parent) == LAST:  # its prompt comes in several puts
            n.kind[parent] = n.kind[nodes[0]]
            self._file(np.array([parent]))
        if not (known[-1] or self._scattered):
            n.kind[nodes[-1]] = LAST
        self._file(chain[: len(was_read)])

    def _note_reuse(self, nodes: Numbers, local: Flags, held: Flags | None = None) -> None:
        n = self._nodes
        held = n.holders[nodes] != 0 if held is None else held
        self._reuse.note(n.kind[nodes], n.now - n.used_at[nodes], held, local)
        n.reuses[nodes] = np.minimum(n.reuses[nodes], MAX_REUSES - 1) + 1

    def _note_cost(self, nodes: Numbers, cost_per_byte: float) -> None:
        if cost_per_byte:
            level = round(2 * math.log2(cost_per_byte)) + _LEVEL_OF_1_S_PER_BYTE
            self._nodes.cost_level[nodes] = min(max(level, 1), _COST_LEVELS - 1)

    def _reuses_above(self, chain: Numbers) -> int:
        reuses = self._nodes.reuses[chain]
        return int(reuses[reuses != 0][-1]) if reuses.any() else 0

    def _sort(self, nodes: Numbers, parent_reuses: int, added: int, length: int, how: int) -> None:
        n = self._nodes
        if self._scattered:
            n.kind[nodes] = kinds_by_reuses(n.reuses[nodes])
        else:
            n.kind[nodes] = kinds_of(n.reuses[nodes], parent_reuses, added, length)
        n.used_at[nodes], n.heard[nodes] = n.now, how

    def _file(self, nodes: Numbers) -> None:
        if not len(nodes):
            return
        n = self._nodes
        places = np.where(n.holders[nodes], _HELD, n.used_at[nodes] < n.now)
        if self._unwritten:
            places[n.place[nodes] == _UNWRITTEN] = _UNWRITTEN
        n.place[nodes] = places
        kinds = n.cost_level[nodes].astype(np.int64) * KINDS + n.kind[nodes]
        self._rings.file(nodes, kinds * _PLACES + places)

    def _defer(self, nodes: Numbers) -> None:
        """A write that is given up is never told of, so a block waits for one turnover at most."""
        self._nodes.place[nodes] = _UNWRITTEN
        self._unwritten.append((self._admitted, nodes))
        while self._unwritten[0][0] < self._admitted - self._nodes.stored:
            self._stop_deferring(self._unwritten.popleft()[1])

    def _stop_deferring(self, nodes: Numbers) -> None:
        n = self._nodes
        n.place[nodes := nodes[(n.place[nodes] == _UNWRITTEN) & (n.slot[nodes] != 0)]] = _ALONE
        self._file(nodes)

    def _group_of(self, node: int) -> int:
        n = self._nodes
        group: int = n.cost_level.item(node) * KINDS + n.kind.item(node)
        return group * _PLACES + int(n.place.item(node))

    def _worth_of(self, group: int) -> list[float]:
        rest, place = divmod(group, _PLACES)
        if place == _UNTOUCHED:
            return [float(band - BANDS) for band in range(BANDS)]
        if place == _UNWRITTEN:
            return [math.inf] * BANDS
        level, kind = divmod(rest, KINDS)
        hits = self._reuse.worth[int(place == _HELD), kind]
        worth: list[float] = (hits * self._cost_by_level[level]).tolist()
        return worth

    def _worth(self, nodes: Numbers) -> Reals:
        n = self._nodes
        rows = (n.holders[nodes] != 0) * KINDS + n.kind[nodes]
        worth: Reals = self._reuse.worth.take(rows * BANDS + bands_of(n.now - n.used_at[nodes]))
        return worth * self._cost_by_level.take(n.cost_level[nodes])

    def _wanted(self, chain: Numbers) -> Flags:
        n = self._nodes
        held = n.holders[chain] != 0
        wanted = self._worth(chain) >= self._thresholds.take(held)
        # A block is of no use without those before it.
        wanted |= (n.holds[chain] != 0) > held
        lacking: Flags = np.logical_or.accumulate(wanted[::-1])[::-1] & (n.slot[chain] == 0)
        return lacking

    def _learn_if_due(self) -> None:
        n, stored = self._nodes, self._nodes.stored
        if len(n) > self._remembered + _KEYS_BETWEEN_SWEEPS:
            n.forget_beyond(max(stored, min(_MOST_TURNOVERS_REMEMBERED * stored, _SHORTEST_MEMORY)))
            self._remembered = len(n)
        passed = n.now - self._learnt_at
        if passed < min(max(stored // _LESSONS_PER_TURNOVER, _SHORTEST_LESSON), _LONGEST_LESSON):
            return
        self._learnt_at = n.now
        nodes, step = n.sample()
        kept = 0.5 ** (passed / max(_HALF_LIFE_TURNOVERS * stored, _SHORTEST_MEMORY))
        self._reuse.learn(n.kind[nodes], n.now - n.used_at[nodes], step * passed, kept)
        self._set_thresholds()
        self._rings.reconsider()

    def _set_thresholds(self) -> None:
        n, slot_count = self._nodes, len(self._node_by_slot)
        slots = np.arange(1, slot_count, slot_count // _SAMPLE_SLOTS + 1)
        nodes = self._node_by_slot[slots]
        nodes = nodes[n.slot[nodes] == slots]
        if len(told := n.cost_level[nodes][n.cost_level[nodes] != 0]):
            self._cost_by_level[0] = 2 ** (told.mean() / 2)
        # A held block must not push out one that only the tier has.
        worth = self._worth(nodes)
        self._thresholds = np.array([_marginal(worth), _marginal(worth[n.holders[nodes] == 0])])


def _marginal(worth: Reals) -> float:
    return float(np.sort(worth)[int(len(worth) * _MARGINAL_SHARE)]) if len(worth) else 0.0


def _in_order(slots: np.ndarray, sort_keys: tuple[np.ndarray, ...]) -> Iterator[int]:
    yield from slots[np.lexsort(sort_keys)].tolist()

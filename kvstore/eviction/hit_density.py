"""The default policy, which users know as `placement`. It evicts the block that is missed least."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from kvstore.base.arrays import Flags, Numbers, widened
from kvstore.eviction.checkpoints import CheckpointIndex
from kvstore.eviction.ghost_table import GhostTable
from kvstore.eviction.policy import Arrival, Cause, Use
from kvstore.eviction.queues import EvictionQueues
from kvstore.eviction.reuse_classes import (
    BY_AGE_ALONE,
    CLASSES,
    FIRST_CHECKPOINT_CLASS,
    MAX_REUSES,
    PROMPT_END,
    classify,
    classify_by_frequency,
    classify_checkpoint,
)
from kvstore.eviction.reuse_model import AGE_BUCKETS, Reals, ReuseModel, age_buckets

# A stored block is in one of these states. A block that a replica has dropped is already old when
# it is queued again, so it needs a queue apart from blocks that were just used.
_TIER_ONLY, _DROPPED, _HELD, _UNTOUCHED, _UNWRITTEN = range(5)
_STATES = 5
# These events tell of a use. A read shows only part of a prompt, so its blocks are classified again
# when the put of the rest arrives.
_PUT, _READ, _REPORT = range(3)
# Costs are rounded to levels, two for each doubling. Level 0 means that the cost is unknown.
_COST_LEVELS = 128
_LEVEL_OF_1_S_PER_BYTE = 112

# Time is counted in used blocks. A turnover is the time in which as many are used as are stored.
_UPDATES_PER_TURNOVER = 16
_MIN_UPDATE_BLOCKS, _MAX_UPDATE_BLOCKS = 512, 8192
_HALF_LIFE_TURNOVERS = 8
# A small tier must look as far back as a large one to see the reuses that it misses.
_MIN_HISTORY_BLOCKS = 1 << 18
_MAX_HISTORY_TURNOVERS = 128
_KEYS_BETWEEN_TRIMS = 2048
# A block is worth a put unless it would be among this share of the tier that is evicted first.
_MARGINAL_SHARE = 1 / 32
_SAMPLE_SLOTS = 1024
# `np.add.at` takes a slow path when it is given a Python integer.
_ONE = np.int32(1)


class HitDensityPolicy:
    """Evicts the block of the lowest value, which is its hit density times its cost to recompute.

    The memory tier and the simulator call it as `Policy` describes. It has no lock of its own.

    If the shard is `clustered`, it stores only part of each chain, and that part is useful only
    while the other shards keep theirs. Each shard learns alone, so the policy then uses fewer
    features, on which all shards agree. While checkpoints are being stored, it goes by age alone
    for prompts that no replica reports, because no shard sees which blocks a checkpoint needs.
    """

    def __init__(self, clustered: bool = False) -> None:
        self._clustered = clustered
        self._table = GhostTable()
        self._model = ReuseModel(CLASSES, clustered)
        self._queues = EvictionQueues(self._table, self._queue_of, self._queue_values)
        self._checkpoints = CheckpointIndex()
        self._node_by_slot: Numbers = np.zeros(1, np.int64)
        self._cost_by_level: Reals = 2 ** (np.arange(_COST_LEVELS) / 2)
        self._admitted_blocks = 0
        # In a cluster, the value of `_admitted_blocks` up to which prompts go by age alone.
        self._by_age_until = 0
        self._updated_at = 0
        self._keys_after_trim = 0
        # A block is worth a put from the first value on, or from the second if a replica holds it.
        self._admission_thresholds: Reals = np.zeros(2)
        # Each entry has `_admitted_blocks` at the time of a put, and the nodes of that put.
        self._unwritten: deque[tuple[int, Numbers]] = deque()

    def admit(self, blocks: Sequence[int], parents: Sequence[int], arrival: Arrival) -> None:
        if not blocks:
            return
        table, slots = self._table, np.array(blocks)
        # A large block advances the clock by as many average blocks as it displaces. Otherwise
        # small blocks that were once popular would hardly age.
        table.now += max(int(arrival.capacity_share * table.stored_blocks) - len(blocks), 0)
        found = table.find(arrival.keys)
        nodes = table.add_missing(arrival.keys, found)
        self._node_by_slot = widened(self._node_by_slot, max(blocks))
        self._node_by_slot[slots], table.slot[nodes] = nodes, slots
        table.stored_blocks += len(nodes)
        self._admitted_blocks += len(nodes)
        self._link(nodes, self._node_by_slot[parents], arrival.cause is Cause.REPORTED)
        if arrival.checkpoint and self._clustered:
            self._by_age_until = self._admitted_blocks + table.stored_blocks
        if arrival.checkpoint and not self._clustered:
            self._record_checkpoint(nodes, found != 0)
        else:
            self._record_continuation(nodes)
            if arrival.cause is Cause.PUT:
                self._record_put(nodes, found != 0)
        self._record_cost(nodes, arrival.cost_per_byte)
        table.state[nodes] = _UNTOUCHED
        if arrival.unwritten:
            self._begin_unwritten(nodes)
        self._update_if_due()

    def detach(self, blocks: Sequence[int]) -> None:
        nodes = np.unique(self._node_by_slot[blocks])
        self._unlink(nodes)
        self._end_unwritten(nodes)
        if self._checkpoints:
            self._checkpoints.remove_pieces(nodes.tolist())

    def touch(self, chain: Sequence[int]) -> None:
        table, nodes = self._table, self._node_by_slot[chain]
        # A report has already given the time of use, which may be long before this put.
        unreported = table.last_event[nodes] != _REPORT
        table.used_at[nodes[unreported]] = table.now
        unqueued = (table.newer[nodes] == 0) | (table.state[nodes] == _UNTOUCHED)
        self._enqueue(nodes[unreported | unqueued])

    def read(self, chain: Sequence[int]) -> None:
        if not chain:
            return
        nodes = self._node_by_slot[chain]
        self._table.now += len(nodes)
        is_piece = self._table.is_piece[nodes]
        if len(blocks := nodes[~is_piece]):
            self._record_reuse(blocks, np.zeros(len(blocks), np.bool_))
            self._classify(
                blocks, _READ, parent_reuses=0, added_blocks=0, prompt_blocks=len(blocks)
            )
        if len(pieces := nodes[is_piece]):
            self._record_checkpoint_read(pieces)
        self._enqueue(nodes)
        self._update_if_due()

    def use(self, use: Use, blocks: Numbers) -> Flags:
        table = self._table
        found = table.find(use.keys)
        chain = table.add_missing(use.keys, found)
        table.holders[chain[use.newly_held]] += 1
        table.parent[chain[1:]] = chain[:-1]
        # Blocks that an earlier report of the same request covered are not used a second time.
        first = int(use.positions.searchsorted(use.told_blocks)) if use.told_blocks else 0
        nodes, positions, known = chain[first:], use.positions[first:], found[first:] != 0
        table.now += len(nodes)
        reused_blocks, parent_reuses = use.reused_blocks, 0
        if len(reused := nodes[known]):
            was_held = table.holders[reused] > use.newly_held[first:][known]
            self._record_reuse(reused, positions[known] < use.local_blocks, was_held)
            reused_blocks = max(reused_blocks, int(positions[known][-1]) + 1)
            parent_reuses = table.reuses.item(reused[-1])
        elif first:
            parent_reuses = self._reuses_of_last_reused(chain[:first])
        added_blocks = use.chain_blocks - reused_blocks
        self._classify(nodes, _REPORT, parent_reuses, added_blocks, use.chain_blocks)
        table.reuse_class[nodes[(positions == use.chain_blocks - 1) & ~known]] = PROMPT_END
        self._record_cost(nodes, use.cost_per_byte)
        self._enqueue(chain[blocks != 0])
        self._update_if_due()
        return self._worth_a_put(chain)

    def hold(self, keys: bytes) -> None:
        table = self._table
        nodes = table.add_missing(keys, table.find(keys))
        table.holders[nodes] += 1
        self._enqueue(nodes[table.slot[nodes] != 0])
        self._update_if_due()

    def drop(self, keys: bytes) -> Flags:
        table = self._table
        nodes = table.find(keys)
        table.holders[nodes] -= 1
        unheld = table.holders[nodes] == 0
        stored = nodes[unheld & (table.slot[nodes] != 0)]
        self._enqueue(stored)
        any_missing = len(stored) < np.count_nonzero(unheld)
        wanted: Flags = unheld & (any_missing and self._worth_a_put(nodes))
        return wanted

    def pin(self, blocks: Sequence[int]) -> None:
        if blocks:
            np.add.at(self._table.ref_count, self._node_by_slot[blocks], _ONE)

    def unpin(self, blocks: Sequence[int]) -> None:
        if blocks:
            self._queues.release(self._node_by_slot[blocks])

    def discard(self, blocks: Sequence[int]) -> None:
        table, nodes = self._table, self._node_by_slot[blocks]
        self._queues.remove(nodes)
        table.slot[nodes] = 0
        table.stored_blocks -= len(nodes)
        self._unlink(nodes)
        if self._checkpoints:
            self._checkpoints.remove_pieces(nodes.tolist())
            self._checkpoints.remove_anchors(nodes.tolist())
        table.abandon(nodes[table.ref_count[nodes] != 0])

    def sort_keys(self, blocks: Numbers) -> tuple[np.ndarray, ...]:
        table, nodes = self._table, self._node_by_slot[blocks]
        values = self._values(nodes) * (table.state[nodes] != _UNTOUCHED)
        return table.sequence[nodes], -table.used_at[nodes], -values

    def victims(self) -> Iterator[int]:
        return self._evict_checkpoints_whole() if self._checkpoints else self._queues.evict()

    def _evict_checkpoints_whole(self) -> Iterator[int]:
        for slot in self._queues.evict():
            if (node := self._node_by_slot.item(slot)) in self._checkpoints:
                self._give_up_checkpoint(node)
            yield slot

    def _give_up_checkpoint(self, evicted_piece: int) -> None:
        """Evicts next the other pieces, and the end of the chain that led only to them."""
        table = self._table
        pieces, block = self._checkpoints.pop(evicted_piece)
        useless = [piece for piece in pieces if piece != evicted_piece]
        useless_children = len(useless)
        while block and table.ref_count.item(block) == useless_children:
            useless.append(block)
            block, useless_children = table.protected_parent.item(block), 1
        self._queues.evict_next(np.array(useless, np.int64))

    def _record_checkpoint(self, pieces: Numbers, known: Flags) -> None:
        """Classifies new pieces. At a chain's end they are worth what that chain's end is."""
        table = self._table
        table.now += len(pieces)
        table.is_piece[pieces] = True
        table.used_at[pieces], table.last_event[pieces] = table.now, _PUT
        self._count_reuse(pieces[known])
        anchor = table.protected_parent.item(pieces[0])
        self._checkpoints.add(pieces.tolist(), anchor)
        if not anchor or table.is_continued.item(anchor):
            table.reuse_class[pieces] = classify_checkpoint(table.reuses[pieces])
            return
        # A prompt's last block is usually the first to go, but here the chain is useless without
        # it.
        before_anchor = table.protected_parent.item(anchor)
        if before_anchor and table.reuse_class.item(anchor) == PROMPT_END:
            table.reuse_class[anchor] = table.reuse_class[before_anchor]
            self._enqueue(np.array([anchor]))
        table.reuse_class[pieces] = table.reuse_class[anchor]

    def _record_checkpoint_read(self, pieces: Numbers) -> None:
        """Pieces that borrow their anchor's class teach nothing, as the anchor has done so."""
        table = self._table
        has_own_class = table.reuse_class[pieces] >= FIRST_CHECKPOINT_CLASS
        if len(own := pieces[has_own_class]):
            self._record_reuse(own, np.zeros(len(own), np.bool_))
        self._count_reuse(pieces[~has_own_class])
        table.reuse_class[pieces] = classify_checkpoint(table.reuses[pieces])
        table.used_at[pieces], table.last_event[pieces] = table.now, _READ

    def _record_continuation(self, nodes: Numbers) -> None:
        """Marks a checkpoint as superseded when a next turn first grows its chain past it."""
        table = self._table
        parents = table.protected_parent[nodes]
        was_continued = table.is_continued.item(parents[0])
        table.is_continued[parents] = True
        if not was_continued and (listed := self._checkpoints.pieces_after(parents.item(0))):
            pieces = np.array(listed)
            table.reuse_class[pieces] = classify_checkpoint(table.reuses[pieces], superseded=True)
            table.used_at[pieces] = table.now
            self._enqueue(pieces)

    def _link(self, nodes: Numbers, named_parents: Numbers, reported: bool) -> None:
        """Makes each new block protect its parent.

        A replica puts only the blocks that the tier wants, so such a put may not name the parents.
        They are then taken from the replica's reports.
        """
        table, parents = self._table, named_parents
        if reported:
            parents = np.where(named_parents, named_parents, table.parent[nodes])
        # A ghost may be older than its parent's row. It can be renumbered if it has no children.
        out_of_order = table.sequence[named_parents] >= table.sequence[nodes]
        if np.count_nonzero(out_of_order):
            rest = nodes[out_of_order.argmax() :]
            table.assign_sequence(rest[table.ref_count[rest] == 0])
        parent_sequence = table.sequence[parents]
        parents = parents * ((parent_sequence < table.sequence[nodes]) & (parent_sequence > 0))
        table.protected_parent[nodes] = table.parent[nodes] = parents
        np.add.at(table.ref_count, parents[parents != 0], _ONE)

    def _unlink(self, nodes: Numbers) -> None:
        parents = self._table.protected_parent[nodes]
        self._table.protected_parent[nodes] = 0
        self._queues.release(parents[parents != 0])

    def _record_put(self, nodes: Numbers, known: Flags) -> None:
        """Classifies a prompt that no replica reports: the blocks that it read and now puts."""
        table = self._table
        table.now += len(nodes)
        node = parent = table.protected_parent.item(nodes[0])
        were_read = []
        while node and table.last_event.item(node) == _READ and table.slot.item(node):
            were_read.append(node)
            node = table.protected_parent.item(node)
        if len(reused := nodes[known]):
            self._record_reuse(reused, np.zeros(len(reused), np.bool_))
        chain = np.concatenate((np.array(were_read[::-1], np.int64), nodes))
        parent_reuses = table.reuses.item(reused[-1] if len(reused) else parent)
        self._classify(chain, _PUT, parent_reuses, len(nodes) - len(reused), len(chain))
        # The prompt comes in several puts, so the previous put's last block was not its end.
        if table.reuse_class.item(parent) == PROMPT_END:
            table.reuse_class[parent] = table.reuse_class[nodes[0]]
            self._enqueue(np.array([parent]))
        if not (known[-1] or self._clustered):
            table.reuse_class[nodes[-1]] = PROMPT_END
        self._enqueue(chain[: len(were_read)])

    def _record_reuse(self, nodes: Numbers, local: Flags, held: Flags | None = None) -> None:
        table = self._table
        held = table.holders[nodes] != 0 if held is None else held
        self._model.record(table.reuse_class[nodes], table.now - table.used_at[nodes], held, local)
        self._count_reuse(nodes)

    def _count_reuse(self, nodes: Numbers) -> None:
        reuses = self._table.reuses
        reuses[nodes] = np.minimum(reuses[nodes], MAX_REUSES - 1) + 1

    def _record_cost(self, nodes: Numbers, cost_per_byte: float) -> None:
        if cost_per_byte:
            level = round(2 * math.log2(cost_per_byte)) + _LEVEL_OF_1_S_PER_BYTE
            self._table.cost_level[nodes] = min(max(level, 1), _COST_LEVELS - 1)

    def _reuses_of_last_reused(self, chain: Numbers) -> int:
        reuses = self._table.reuses[chain]
        return int(reuses[reuses != 0][-1]) if reuses.any() else 0

    def _classify(
        self, nodes: Numbers, event: int, parent_reuses: int, added_blocks: int, prompt_blocks: int
    ) -> None:
        """Gives the blocks of one prompt their classes, and marks them as used now."""
        table = self._table
        reuses = table.reuses[nodes]
        if event != _REPORT and self._admitted_blocks < self._by_age_until:
            table.reuse_class[nodes] = BY_AGE_ALONE
        elif self._clustered:
            table.reuse_class[nodes] = classify_by_frequency(reuses)
        else:
            table.reuse_class[nodes] = classify(reuses, parent_reuses, added_blocks, prompt_blocks)
        table.used_at[nodes], table.last_event[nodes] = table.now, event

    def _enqueue(self, nodes: Numbers) -> None:
        """Moves stored blocks to the queues for their present cost, class and state."""
        if not len(nodes):
            return
        table = self._table
        # False and True stand for _TIER_ONLY and _DROPPED.
        states = np.where(table.holders[nodes], _HELD, table.used_at[nodes] < table.now)
        if self._unwritten:
            states[table.state[nodes] == _UNWRITTEN] = _UNWRITTEN
        table.state[nodes] = states
        groups = table.cost_level[nodes].astype(np.int64) * CLASSES + table.reuse_class[nodes]
        self._queues.push(nodes, groups * _STATES + states)

    def _begin_unwritten(self, nodes: Numbers) -> None:
        """Keeps blocks until a lower tier has them.

        Nothing tells the policy of a write that was given up, so the wait ends after one turnover.
        """
        self._table.state[nodes] = _UNWRITTEN
        self._unwritten.append((self._admitted_blocks, nodes))
        while self._unwritten[0][0] < self._admitted_blocks - self._table.stored_blocks:
            self._end_unwritten(self._unwritten.popleft()[1])

    def _end_unwritten(self, nodes: Numbers) -> None:
        table = self._table
        nodes = nodes[(table.state[nodes] == _UNWRITTEN) & (table.slot[nodes] != 0)]
        table.state[nodes] = _TIER_ONLY
        self._enqueue(nodes)

    def _queue_of(self, node: int) -> int:
        table = self._table
        group: int = table.cost_level.item(node) * CLASSES + table.reuse_class.item(node)
        return group * _STATES + int(table.state.item(node))

    def _queue_values(self, queue: int) -> list[float]:
        """Returns the value of a block in this queue at each age bucket."""
        group, state = divmod(queue, _STATES)
        if state == _UNTOUCHED:
            # Negative values put these before all other blocks, and the newest of them first.
            return [float(bucket - AGE_BUCKETS) for bucket in range(AGE_BUCKETS)]
        if state == _UNWRITTEN:
            return [math.inf] * AGE_BUCKETS
        level, reuse_class = divmod(group, CLASSES)
        densities = self._model.density[int(state == _HELD), reuse_class]
        values: list[float] = (densities * self._cost_by_level[level]).tolist()
        return values

    def _values(self, nodes: Numbers) -> Reals:
        table = self._table
        rows = (table.holders[nodes] != 0) * CLASSES + table.reuse_class[nodes]
        buckets = age_buckets(table.now - table.used_at[nodes])
        densities: Reals = self._model.density.take(rows * AGE_BUCKETS + buckets)
        return densities * self._cost_by_level.take(table.cost_level[nodes])

    def _worth_a_put(self, chain: Numbers) -> Flags:
        table = self._table
        held = table.holders[chain] != 0
        wanted = self._values(chain) >= self._admission_thresholds.take(held)
        # A block is useless without those before it. So the tier also wants the parent of a stored
        # block once no replica holds it, and every block before one that it wants.
        wanted |= (table.ref_count[chain] != 0) & ~held
        missing: Flags = np.logical_or.accumulate(wanted[::-1])[::-1] & (table.slot[chain] == 0)
        return missing

    def _update_if_due(self) -> None:
        """Trims the ghosts and updates the model, each when enough has happened since last time."""
        table, stored = self._table, self._table.stored_blocks
        if len(table) > self._keys_after_trim + _KEYS_BETWEEN_TRIMS:
            table.trim(max(stored, min(_MAX_HISTORY_TURNOVERS * stored, _MIN_HISTORY_BLOCKS)))
            self._keys_after_trim = len(table)
        elapsed = table.now - self._updated_at
        interval = min(max(stored // _UPDATES_PER_TURNOVER, _MIN_UPDATE_BLOCKS), _MAX_UPDATE_BLOCKS)
        if elapsed < interval:
            return
        self._updated_at = table.now
        nodes, step = table.sample()
        # A piece counts as evidence only while it has a class of its own and can still be read.
        has_own_class = table.reuse_class[nodes] >= FIRST_CHECKPOINT_CLASS
        nodes = nodes[~table.is_piece[nodes] | (has_own_class & (table.slot[nodes] != 0))]
        ages = table.now - table.used_at[nodes]
        decay = 0.5 ** (elapsed / max(_HALF_LIFE_TURNOVERS * stored, _MIN_HISTORY_BLOCKS))
        self._model.update(table.reuse_class[nodes], ages, step * elapsed, decay)
        self._update_thresholds()
        self._queues.invalidate_values()

    def _update_thresholds(self) -> None:
        table, slot_count = self._table, len(self._node_by_slot)
        slots = np.arange(1, slot_count, slot_count // _SAMPLE_SLOTS + 1)
        nodes = self._node_by_slot[slots]
        nodes = nodes[table.slot[nodes] == slots]
        # A block of unknown cost counts as one of average cost.
        levels = table.cost_level[nodes]
        if len(known_levels := levels[levels != 0]):
            self._cost_by_level[0] = 2 ** (known_levels.mean() / 2)
        # A block that a replica holds must not push out a block that only the tier has.
        values = self._values(nodes)
        unheld_values = values[table.holders[nodes] == 0]
        self._admission_thresholds = np.array([_marginal(values), _marginal(unheld_values)])


def _marginal(values: Reals) -> float:
    return float(np.sort(values)[int(len(values) * _MARGINAL_SHARE)]) if len(values) else 0.0

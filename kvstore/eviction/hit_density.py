"""The default policy, which users know as `placement`. It evicts the block that is missed least."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from kvstore.base.arrays import Flags, Numbers, Reals, widened
from kvstore.base.prompts import Prompt
from kvstore.eviction.candidates import (
    COST_LEVELS,
    UNWRITTEN,
    VALUED,
    WORTHLESS,
    EvictionCandidates,
)
from kvstore.eviction.checkpoints import CheckpointIndex
from kvstore.eviction.ghost_table import GhostTable
from kvstore.eviction.policy import Arrival, Cause, Offer, Use
from kvstore.eviction.reuse_model import ReuseModel
from kvstore.eviction.traits import is_prompt_end
from kvstore.eviction.use_recorder import UseRecorder

_LEVEL_OF_1_S_PER_BYTE = 112
# A turnover is the time in which as many blocks are used as are stored.
_UPDATES_PER_TURNOVER = 16
_MIN_UPDATE_BLOCKS, _MAX_UPDATE_BLOCKS = 512, 8192
# A small tier must look as far back as a large one to see the reuses that it misses.
_MIN_HISTORY_BLOCKS = 1 << 18
_MAX_HISTORY_TURNOVERS = 128
_KEYS_BETWEEN_TRIMS = 2048
# A block is worth a put unless it would be among this share of the tier that is evicted first.
_MARGINAL_SHARE = 1 / 32
_SAMPLE_SLOTS = 1024
_TICK_S, _LEAST_READS = 1e-6, 1e-9
# A session is fetched ahead once it is worth more than this share of the tier.
_RETURNING_SHARE = 1 / 4
# Lookups wait while returning sessions are listed.
_MAX_RETURNING, _MAX_CHAIN = 4, 1 << 14
# `np.add.at` takes a slow path when it is given a Python integer.
_ONE = np.int32(1)


class HitDensityPolicy:
    """Evicts the block of the lowest value, which is its hit density times its cost to recompute.

    The memory tier and the simulator call it as `Policy` describes. It has no lock of its own.
    This class keeps the tree of stored blocks. `UseRecorder` notes how they are used, `ReuseModel`
    learns from that, and `EvictionCandidates` finds the next to go.

    A checkpoint is useless once any shard has evicted a block before it, and shards agree exactly
    only on age. So for a turnover after a checkpoint, a tier that `is_sharded` gives no traits to
    prompts that no replica reports.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        model: ReuseModel | None = None,
        is_sharded: bool = False,
    ) -> None:
        self.model = model or ReuseModel()
        self._clock = clock
        self._is_sharded = is_sharded
        self._by_age_until = 0
        self._table = GhostTable()
        self._candidates = EvictionCandidates(self._table, self.model)
        self._recorder = UseRecorder(self._table, self.model, self._revalue)
        self._checkpoints = CheckpointIndex()
        self._node_by_slot: Numbers = np.zeros(1, np.int64)
        self._admitted_blocks = 0
        self._updated_at_blocks = 0
        self._keys_after_trim = 0
        # A block is worth a put from the first value on, or from the second if a replica holds it.
        self._admission_thresholds: Reals = np.zeros(2)
        # Each entry has `_admitted_blocks` at the time of a put, and the nodes of that put.
        self._unwritten: deque[tuple[int, Numbers]] = deque()

    def recognize(self, keys: bytes, session: int = 0) -> tuple[int, Prompt | None]:
        self._tick()
        return self._recorder.recognize(self._table.find(keys), session)

    def put(self, offer: Offer) -> None:
        if offer.keys:
            self._tick()
            self._recorder.record_put(offer)

    def admit(self, blocks: Sequence[int], parents: Sequence[int], arrival: Arrival) -> None:
        if not blocks:
            return
        self._tick()
        table, slots = self._table, np.array(blocks)
        nodes = table.add_missing(arrival.keys, table.find(arrival.keys))
        self._node_by_slot = widened(self._node_by_slot, max(blocks))
        self._node_by_slot[slots], table.slot[nodes] = nodes, slots
        table.stored_blocks += len(nodes)
        self._admitted_blocks += len(nodes)
        self._link(nodes, self._node_by_slot[parents], arrival.cause is Cause.REPORTED)
        anchor = table.protected_parent.item(nodes[0])
        if arrival.checkpoint and self._is_sharded:
            self._by_age_until = self._admitted_blocks + table.stored_blocks
        self._recorder.by_age_alone = self._admitted_blocks < self._by_age_until
        if arrival.checkpoint and self._is_sharded:
            table.last_event[nodes] = table.traits[nodes] = 0
        elif arrival.checkpoint:
            self._checkpoints.add(nodes.tolist(), anchor)
            self._recorder.record_checkpoint(nodes, anchor)
        elif self._checkpoints:
            pieces = self._checkpoints.pieces_after(anchor)
            if pieces and not table.is_continued.item(anchor):
                self._recorder.record_superseded(np.array(pieces))
            table.is_continued[table.protected_parent[nodes]] = True
        self._record_cost(nodes, arrival.cost_per_byte)
        table.state[nodes] = WORTHLESS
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
        self._tick()
        table, nodes = self._table, self._node_by_slot[chain]
        # A put or a report has already set the time of use of the blocks that it covered.
        table.used_at[nodes[table.last_event[nodes] == 0]] = table.now
        self._revalue(nodes)

    def read(
        self, chain: Sequence[int], prompt: Prompt | None = None, cold: Flags | None = None
    ) -> None:
        if chain:
            self._tick()
            self._recorder.record_read(nodes := self._node_by_slot[chain], prompt)
            self._revalue(nodes if cold is None else nodes[~cold])
            self._update_if_due()

    def use(self, use: Use, blocks: Numbers) -> Flags:
        self._tick()
        table = self._table
        chain = table.add_missing(use.keys, table.find(use.keys))
        self._recorder.record_report(chain, use)
        table.holders[chain[use.newly_held]] += 1
        self._record_cost(chain, use.cost_per_byte)
        self._revalue(chain[blocks != 0])
        self._update_if_due()
        return self._worth_a_put(chain)

    def hold(self, keys: bytes) -> None:
        self._tick()
        table = self._table
        nodes = table.add_missing(keys, table.find(keys))
        table.holders[nodes] += 1
        self._candidates.offer(nodes)
        self._update_if_due()

    def drop(self, keys: bytes) -> Flags:
        self._tick()
        table = self._table
        nodes = table.find(keys)
        table.holders[nodes] -= 1
        unheld = table.holders[nodes] == 0
        stored = nodes[unheld & (table.slot[nodes] != 0)]
        self._candidates.offer(stored)
        any_missing = len(stored) < np.count_nonzero(unheld)
        wanted: Flags = unheld & (any_missing and self._worth_a_put(nodes))
        return wanted

    def pin(self, blocks: Sequence[int]) -> None:
        if blocks:
            np.add.at(self._table.ref_count, self._node_by_slot[blocks], _ONE)

    def unpin(self, blocks: Sequence[int]) -> None:
        if blocks:
            self._release(self._node_by_slot[blocks])

    def discard(self, blocks: Sequence[int]) -> None:
        table, nodes = self._table, self._node_by_slot[blocks]
        table.slot[nodes], table.is_leaf[nodes] = 0, False
        table.stored_blocks -= len(nodes)
        self._unlink(nodes)
        if self._checkpoints:
            self._checkpoints.remove_pieces(nodes.tolist())
            self._checkpoints.remove_anchors(nodes.tolist())
        table.abandon(nodes[table.ref_count[nodes] != 0])

    def demand(self, keys: bytes) -> Reals:
        table, nodes = self._table, self._table.find(keys)
        # The comparison with a block without traits cancels out much of the model's own drift.
        traits = np.append(table.traits[nodes], 0)
        reads = self.model.late_reuses(traits, self._candidates.usual_stay_s) + _LEAST_READS
        reads = reads[:-1] / reads[-1]
        costs = self._candidates.cost_by_level
        reads *= costs.take(table.cost_level[nodes]) / costs[0]
        return np.where(table.last_event[nodes], reads, np.nan)

    def returning(self) -> list[bytes]:
        """A session's value rises as its usual gap runs out, and then passes that of the others."""
        self._tick()
        table, tails = self._table, self._recorder.sessions.tails()
        tails = tails[~table.is_fetched[tails]]
        is_end = np.array([is_prompt_end(each) for each in table.traits[tails].tolist()], np.bool_)
        ends = np.where(is_end, table.parent[tails], tails)
        absent = (table.slot[ends] | table.holders[ends] == 0) & (ends != 0)
        if not absent.any():
            return []
        values = self._candidates.values(ends) * absent
        low_value = _quantile(self._candidates.values(self._sample_stored()), _RETURNING_SHARE)
        best = [at for at in values.argsort()[: -_MAX_RETURNING - 1 : -1] if values[at] > low_value]
        table.is_fetched[tails[best]] = True
        chains = (list(islice(table.ancestors(tails.item(at)), _MAX_CHAIN)) for at in best)
        return [table.keys_of(np.array(chain[::-1])) for chain in chains]

    def sort_keys(self, blocks: Numbers) -> tuple[np.ndarray, ...]:
        table, nodes = self._table, self._node_by_slot[blocks]
        values = self._candidates.values(nodes) * (table.state[nodes] != WORTHLESS)
        return table.sequence[nodes], -table.used_at[nodes], -values

    def victims(self) -> Iterator[int]:
        return self._victims_below(math.inf)

    def lesser_than(self, offer: Offer) -> Iterator[int] | None:
        self._tick()
        if not (traits := self._recorder.traits_if_declinable(offer)):
            return None
        density = self.model.density(traits, 0, held=False)
        return self._victims_below(density * self._candidates.cost_by_level.item(0))

    def _victims_below(self, below: float) -> Iterator[int]:
        self._tick()
        victims = self._candidates.evict(below)
        return self._with_whole_checkpoints(victims) if self._checkpoints else victims

    def _with_whole_checkpoints(self, victims: Iterator[int]) -> Iterator[int]:
        for slot in victims:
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
        nodes = np.array(useless, np.int64)
        table.state[nodes] = WORTHLESS
        self._candidates.offer(nodes)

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
        table.protected_parent[nodes] = parents
        linked = parents != 0
        table.parent[nodes[linked]] = parents = parents[linked]
        np.add.at(table.ref_count, parents, _ONE)

    def _unlink(self, nodes: Numbers) -> None:
        parents = self._table.protected_parent[nodes]
        self._table.protected_parent[nodes] = 0
        self._release(parents[parents != 0])

    def _release(self, nodes: Numbers) -> None:
        np.subtract.at(self._table.ref_count, nodes, _ONE)
        self._candidates.offer(nodes)

    def _revalue(self, nodes: Numbers) -> None:
        """Ranks stored blocks by their value from now on, unless they wait for a lower tier."""
        state = self._table.state
        state[nodes] = state[nodes] & UNWRITTEN  # Every other state becomes VALUED, which is 0.
        self._candidates.offer(nodes)

    def _record_cost(self, nodes: Numbers, cost_per_byte: float) -> None:
        if cost_per_byte:
            level = round(2 * math.log2(cost_per_byte)) + _LEVEL_OF_1_S_PER_BYTE
            self._table.cost_level[nodes] = min(max(level, 1), COST_LEVELS - 1)

    def _begin_unwritten(self, nodes: Numbers) -> None:
        """Keeps blocks until a lower tier has them.

        Nothing tells the policy of a write that was given up, so the wait ends after one turnover.
        """
        self._table.state[nodes] = UNWRITTEN
        self._unwritten.append((self._admitted_blocks, nodes))
        while self._unwritten[0][0] < self._admitted_blocks - self._table.stored_blocks:
            self._end_unwritten(self._unwritten.popleft()[1])

    def _end_unwritten(self, nodes: Numbers) -> None:
        table = self._table
        nodes = nodes[table.state[nodes] == UNWRITTEN]
        table.state[nodes] = VALUED
        self._candidates.offer(nodes)

    def _worth_a_put(self, chain: Numbers) -> Flags:
        table = self._table
        held = table.holders[chain] != 0
        wanted = self._candidates.values(chain) >= self._admission_thresholds.take(held)
        # A block is useless without those before it. So the tier also wants the parent of a stored
        # block once no replica holds it, and every block before one that it wants.
        wanted |= (table.ref_count[chain] != 0) & ~held
        missing: Flags = np.logical_or.accumulate(wanted[::-1])[::-1] & (table.slot[chain] == 0)
        return missing

    def _tick(self) -> None:
        self._table.now = max(self._clock(), self._table.now + _TICK_S)

    def _update_if_due(self) -> None:
        """Trims the ghosts and updates the model, each when enough has happened since last time."""
        table, stored = self._table, self._table.stored_blocks
        if len(table) > self._keys_after_trim + _KEYS_BETWEEN_TRIMS:
            table.trim(max(stored, min(_MAX_HISTORY_TURNOVERS * stored, _MIN_HISTORY_BLOCKS)))
            self._keys_after_trim = len(table)
        interval = min(max(stored // _UPDATES_PER_TURNOVER, _MIN_UPDATE_BLOCKS), _MAX_UPDATE_BLOCKS)
        interval = min(interval, max(stored // 4, _MIN_UPDATE_BLOCKS // 16))
        if self._recorder.used_blocks - self._updated_at_blocks >= interval:
            self._updated_at_blocks = self._recorder.used_blocks
            self._recorder.update_model_if_due()
            self._update_thresholds()
            self._candidates.invalidate()

    def _sample_stored(self) -> Numbers:
        slot_count = len(self._node_by_slot)
        slots = np.arange(1, slot_count, slot_count // _SAMPLE_SLOTS + 1)
        nodes = self._node_by_slot[slots]
        stored: Numbers = nodes[self._table.slot[nodes] == slots]
        return stored

    def _update_thresholds(self) -> None:
        table, nodes = self._table, self._sample_stored()
        # A block of unknown cost counts as one of average cost.
        levels = table.cost_level[nodes]
        if len(known_levels := levels[levels != 0]):
            self._candidates.cost_by_level[0] = 2 ** (known_levels.mean() / 2)
        # A block that a replica holds must not push out a block that only the tier has.
        values = self._candidates.values(nodes)
        unheld_values = values[table.holders[nodes] == 0]
        marginal = [_quantile(each, _MARGINAL_SHARE) for each in (values, unheld_values)]
        self._admission_thresholds = np.array(marginal)


def _quantile(values: Reals, share: float) -> float:
    return float(np.sort(values)[int(len(values) * share)]) if len(values) else 0.0

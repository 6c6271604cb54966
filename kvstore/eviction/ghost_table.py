"""The table in which the hit density policy keeps what it knows about each key."""

import os
from collections.abc import Callable, Iterator

import numpy as np

from kvstore.base.arrays import KEY, Numbers, widened
from kvstore.base.key_index import KeyIndex

_SAMPLE_NODES = 4096
# A sweep forgets only ghosts that are among this oldest share.
_FORGOTTEN_SHARE = 0.25
# Lookups wait for a sweep, so one looks at no more rows than this.
_MAX_SWEPT_ROWS = 1 << 16
_LINK_COLUMNS = {"sequence", "protected_parent", "ref_count", "is_leaf"}


class GhostTable:
    """One row for each block that is stored, that a replica holds, or that was seen recently.

    The last of these are ghosts. They let the policy see the reuse of a block that it has evicted.
    A row's number is called a node. Nodes start at 1, and 0 means none. The policy and its parts
    read and write the columns directly, under the lock of the policy's caller.
    """

    def __init__(self) -> None:
        # The block's slot in the tier, or 0 if it is not stored.
        self.slot = np.zeros(1, np.int32)
        self.used_at = np.zeros(1, np.float64)
        # Whether the last use was a put, a read or a replica's report. It is 0 before any use.
        self.last_event = np.zeros(1, np.uint8)
        self.traits = np.zeros(1, np.int64)
        # The block's share of its last prompt, because evidence is counted in prompts.
        self.weight = np.zeros(1, np.float32)
        self.cost_level = np.zeros(1, np.int8)
        # The block's place in its chain, from 1, and how many prompts matched no further than it.
        self.depth = np.zeros(1, np.int32)
        self.forks = np.zeros(1, np.uint8)
        # As in `Prompt`. A new block starts with the values of its session.
        self.turns = np.zeros(1, np.uint8)
        self.log_gap = np.zeros(1, np.float32)
        # The other fields of the `Prompt` that last used the block.
        self.prompt_blocks = np.zeros(1, np.int32)
        self.matched_blocks = np.zeros(1, np.int32)
        self.origin = np.zeros(1, np.uint8)
        self.origin_forks = np.zeros(1, np.uint8)
        self.prompt_turns = np.zeros(1, np.uint8)
        self.session = np.zeros(1, np.uint32)
        # Whether the block is a piece of a checkpoint, and whether a chain has continued after it.
        self.is_piece = np.zeros(1, np.bool_)
        self.is_continued = np.zeros(1, np.bool_)
        # Whether the block's session has been fetched ahead since its last use.
        self.is_fetched = np.zeros(1, np.bool_)
        # How many replicas have the block in their own cache.
        self.holders = np.zeros(1, np.int32)
        # Whether the block goes first or last, whatever its value. `candidates` has the states.
        self.state = np.zeros(1, np.uint8)
        # A parent's sequence number is below its child's. That rules out cycles, and shows when a
        # parent's node has been given to another key.
        self.sequence = np.zeros(1, np.int64)
        self.parent = np.zeros(1, np.int64)
        # The parent that this stored block keeps from being evicted, or 0.
        self.protected_parent = np.zeros(1, np.int64)
        # The number of pins and protecting children. Only a block with none can be evicted.
        self.ref_count = np.zeros(1, np.int32)
        # Whether the block was stored and had no reference when that was last looked at.
        self.is_leaf = np.zeros(1, np.bool_)
        self._columns = list(vars(self))

        # The time of the latest event, in seconds. No two events have the same.
        self.now = 0.0
        self.stored_blocks = 0
        self._index = KeyIndex()
        self.find: Callable[[bytes], Numbers] = self._index.find
        self.keys_of: Callable[[Numbers], bytes] = self._index.keys_of
        self._last_sequence = 0
        self._end_node = 1
        self._samples_taken = 0
        self._sweep_node = 0

    def __len__(self) -> int:
        return self._index.published

    def add_missing(self, keys: bytes, found: Numbers) -> Numbers:
        """Returns the node of every key. `found` is the result of `find(keys)`."""
        if np.count_nonzero(found) == len(found):
            return found
        new = self._claim(np.frombuffer(keys, KEY)[found == 0])
        won = self._index.publish(new)
        self.used_at[new] = self.now
        if np.count_nonzero(won) == len(found):
            self.assign_sequence(new)
            return new
        self._index.recycle(new[~won])  # The same key may have been given twice.
        self.assign_sequence(new[won])
        return self.find(keys)

    def abandon(self, nodes: Numbers) -> None:
        """Moves keys to new rows, and leaves their children linked to rows that no key finds.

        That saves a search for the children. An old row is trimmed once the last of them has gone.
        """
        if not len(nodes):
            return
        keys = self._index.keys_of(nodes)
        self._index.remove(nodes)
        self._index.key_by_slot[nodes] = np.frombuffer(os.urandom(len(keys)), KEY)
        self._index.publish(nodes)
        new = self.add_missing(keys, np.zeros_like(nodes))
        for name in set(self._columns) - _LINK_COLUMNS:
            column = getattr(self, name)
            column[new] = column[nodes]
        self.holders[nodes] = self.last_event[nodes] = 0

    def ancestors(self, node: int) -> Iterator[int]:
        """Yields a block, its parent and so on, for as far as their rows are still theirs."""
        parent, sequence = self.parent.data, self.sequence.data
        child_sequence = sequence[node] + 1
        while 0 < sequence[node] < child_sequence:
            yield node
            node, child_sequence = parent[node], sequence[node]

    def assign_sequence(self, nodes: Numbers) -> None:
        first = self._last_sequence + 1
        self.sequence[nodes] = np.arange(first, first + len(nodes))
        self._last_sequence += len(nodes)

    def sample(self) -> tuple[Numbers, int]:
        """Returns evenly spaced nodes, and the number of nodes that each one represents."""
        step = self._end_node // _SAMPLE_NODES + 1
        self._samples_taken += 1
        nodes = np.arange(self._samples_taken % step, self._end_node, step)
        return nodes[self.sequence[nodes] != 0], step

    def trim(self, max_ghosts: int) -> None:
        """Forgets old ghosts until about `max_ghosts` are left.

        A sample gives the number of ghosts and the age from which one counts as old. The sweep then
        goes on from where the last one stopped, for as many rows as should contain the excess.
        """
        if len(self) <= max_ghosts:
            return
        sample, step = self.sample()
        sampled_ghosts = self._ghosts(sample)
        ghosts = len(sampled_ghosts) * step
        if ghosts <= max_ghosts:
            return
        old_until = np.quantile(self.used_at[sampled_ghosts], _FORGOTTEN_SHARE)
        end = self._end_node
        rows = min(
            int((ghosts - max_ghosts) / _FORGOTTEN_SHARE * end / ghosts), end, _MAX_SWEPT_ROWS
        )
        nodes = self._ghosts(np.arange(self._sweep_node, self._sweep_node + rows) % end)
        self._sweep_node = (self._sweep_node + rows) % end
        nodes = nodes[self.used_at[nodes] <= old_until]
        self._index.remove(nodes)
        self._index.recycle(nodes)
        for name in self._columns:
            getattr(self, name)[nodes] = 0

    def _ghosts(self, nodes: Numbers) -> Numbers:
        in_use = self.slot[nodes] | self.holders[nodes] | self.ref_count[nodes]
        ghosts: Numbers = nodes[(in_use == 0) & (self.sequence[nodes] != 0)]
        return ghosts

    def _claim(self, keys: np.ndarray) -> Numbers:
        nodes = self._index.claim(keys)
        # The index hands out recycled nodes first, so a node that was never used comes last.
        self._end_node = max(self._end_node, int(nodes[-1]) + 1)
        if self._end_node > len(self.slot):
            for name in self._columns:
                setattr(self, name, widened(getattr(self, name), self._end_node))
        return nodes

"""What is known of each key: of stored blocks, those that replicas hold, and recent others."""

from collections.abc import Callable

import numpy as np

from kvstore.base.arrays import KEY, Numbers, widened
from kvstore.base.key_index import KeyIndex

_SAMPLE_NODES = 4096
_FORGOTTEN_SHARE = 0.25


class History:
    """A key is a node: a small number into the columns, from 1."""

    def __init__(self) -> None:
        self.slot = np.zeros(1, np.int32)
        self.used_at = np.zeros(1, np.int64)
        self.reuses = np.zeros(1, np.uint8)
        self.kind = np.zeros(1, np.int16)
        self.cost_level = np.zeros(1, np.int8)
        # How its last use was heard of.
        self.heard = np.zeros(1, np.uint8)
        self.holders = np.zeros(1, np.int32)
        # Where it stands to replicas and lower tiers.
        self.place = np.zeros(1, np.uint8)
        # A parent is born before its child, so links form no ring and reach no reused node.
        self.born = np.zeros(1, np.int64)
        self.parent = np.zeros(1, np.int64)
        # The parent that a stored block keeps from eviction. `holds` counts such children and pins.
        self.link = np.zeros(1, np.int64)
        self.holds = np.zeros(1, np.int32)
        # Its neighbours in a ring.
        self.older = np.zeros(1, np.int32)
        self.newer = np.zeros(1, np.int32)
        self._columns = list(vars(self))

        # Time, in blocks that prompts have used.
        self.now = 0
        # Nodes that have a slot.
        self.stored = 0
        self._index = KeyIndex()
        self.find: Callable[[bytes], Numbers] = self._index.find
        self._births = 0
        self._end = 1
        self._samples = self._hand = 0

    def __len__(self) -> int:
        return self._index.published

    def add_missing(self, keys: bytes, found: Numbers) -> Numbers:
        """The node of every key."""
        if np.count_nonzero(found) == len(found):
            return found
        missing = found == 0
        won = self._index.publish(new := self._claim(np.frombuffer(keys, KEY)[missing]))
        self.used_at[new] = self.now
        if np.count_nonzero(won) < len(new):  # a key came twice
            self._index.recycle(new[~won])
            new = new[won]
        self.give_birth(new)
        return self.find(keys)

    def add_keyless(self) -> int:
        return int(self._claim(np.zeros(1, KEY))[0])

    def give_birth(self, nodes: Numbers) -> None:
        self.born[nodes] = np.arange(self._births + 1, self._births + 1 + len(nodes))
        self._births += len(nodes)

    def sample(self) -> tuple[Numbers, int]:
        """Some nodes, and how many each stands for."""
        step = self._end // _SAMPLE_NODES + 1
        self._samples += 1
        nodes = np.arange(self._samples % step, self._end, step)
        return nodes[self.born[nodes] != 0], step

    def forget_beyond(self, most_idle: int) -> None:
        """Of the keys that are neither stored, held nor a stored block's parent, the oldest."""
        if len(self) <= most_idle:
            return
        sample, step = self.sample()
        idle = self._idle(sample)
        if (excess := len(idle) * step - most_idle) <= 0:
            return
        until = np.quantile(self.used_at[idle], _FORGOTTEN_SHARE)
        span = min(int(excess / _FORGOTTEN_SHARE * self._end / (len(idle) * step)), self._end)
        nodes = self._idle(np.arange(self._hand, self._hand + span) % self._end)
        self._hand = (self._hand + span) % self._end
        self._index.remove(nodes := nodes[self.used_at[nodes] <= until])
        self._index.recycle(nodes)
        for name in self._columns:
            getattr(self, name)[nodes] = 0

    def _idle(self, nodes: Numbers) -> Numbers:
        busy = self.slot[nodes] | self.holders[nodes] | self.holds[nodes]
        idle: Numbers = nodes[(busy == 0) & (self.born[nodes] != 0)]
        return idle

    def _claim(self, keys: np.ndarray) -> Numbers:
        nodes = self._index.claim(keys)
        self._end = max(self._end, int(nodes[-1]) + 1)  # fresh ones come last
        if self._end > len(self.slot):
            for name in self._columns:
                setattr(self, name, widened(getattr(self, name), self._end))
        return nodes

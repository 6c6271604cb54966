"""Fixed policies that other caches offer, and the best that any policy could do."""

import heapq
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from kvstore.analysis.replicas import Step
from kvstore.base.prefix_lru import Lru, leading


class LazyLru:
    """An LRU tier that takes a block only when a replica drops it. `Simulation` runs it."""

    def __init__(self, capacity_blocks: int, replicas_cache: bool) -> None:
        self._blocks = Lru(capacity_blocks)
        self._replicas_cache = replicas_cache

    @property
    def written_blocks(self) -> int:
        return self._blocks.written_blocks

    def serve(self, step: Step) -> int:
        found = leading(step.chain, self._blocks, step.local_blocks)
        self._blocks.store(step.chain[step.local_blocks : found])
        self._blocks.store(step.dropped if self._replicas_cache else step.chain)
        return found


class Arc:
    """Megiddo and Modha's Adaptive Replacement Cache, which `Simulation` runs as a baseline.

    It uses each chain's blocks from the tail to the head, so that the head is evicted last.
    """

    def __init__(
        self, capacity_blocks: int, shards: int = 1, owners: Mapping[int, int] | None = None
    ) -> None:
        """In a cluster, `owners` has the shard of every block."""
        self._shards = [_ArcShard(capacity_blocks // shards) for _ in range(shards)]
        self._owners = owners or {}

    @property
    def written_blocks(self) -> int:
        return sum(shard.written_blocks for shard in self._shards)

    def __contains__(self, block: object) -> bool:
        return isinstance(block, int) and block in self._shards[self._owners.get(block, 0)]

    def serve(self, step: Step) -> int:
        found = leading(step.chain, self, step.local_blocks)
        for block in reversed(step.chain):
            self._shards[self._owners.get(block, 0)].use(block)
        return found


class _ArcShard:
    """The four lists of one shard's ARC."""

    def __init__(self, capacity_blocks: int) -> None:
        self.written_blocks = 0
        self._capacity = capacity_blocks
        self._once, self._often, self._once_gone, self._often_gone = (
            OrderedDict[int, None]() for _ in range(4)
        )
        self._once_target = 0.0

    def __contains__(self, block: object) -> bool:
        return block in self._once or block in self._often

    def use(self, block: int) -> None:
        if not self._capacity:
            return None
        once, often, once_gone, often_gone = (
            self._once,
            self._often,
            self._once_gone,
            self._often_gone,
        )
        if block in often:
            return often.move_to_end(block)
        if block in once:
            often[block] = once.pop(block)
            return None
        self.written_blocks += 1
        if block in once_gone or block in often_gone:
            gone, other = (once_gone, often_gone) if block in once_gone else (often_gone, once_gone)
            step = max(len(other) / len(gone), 1) * (1 if gone is once_gone else -1)
            self._once_target = min(max(self._once_target + step, 0), self._capacity)
            self._make_room(gone is often_gone)
            often[block] = gone.pop(block)
            return None
        if len(once) + len(once_gone) == self._capacity:
            (once_gone or once).popitem(last=False)
        elif len(once) + len(often) + len(once_gone) + len(often_gone) == 2 * self._capacity:
            often_gone.popitem(last=False)
        self._make_room(False)
        once[block] = None
        return None

    def _make_room(self, for_often: bool) -> None:
        once, target = self._once, self._once_target
        if len(once) + len(self._often) < self._capacity:
            return
        if once and (len(once) > target or (for_often and len(once) == target) or not self._often):
            self._once_gone[once.popitem(last=False)[0]] = None
        else:
            self._often_gone[self._often.popitem(last=False)[0]] = None


class Optimum:
    """A tier that knows the future, which `Simulation` runs as an upper bound.

    It takes a block at the last use or drop before a replica will lack it, and the time until then
    is called a stay. When it is full, it gives up the stay that ends last (Belady's rule). A block
    counts as a hit even behind a missing one, so no real policy serves more blocks.
    """

    def __init__(self, capacity_blocks: int, steps: Sequence[Step]) -> None:
        self.written_blocks = 0
        self._capacity_blocks = capacity_blocks
        self._turn = 0
        # By the turn at which they start: minus the turn and the position that they end at.
        self._stays: list[list[tuple[int, int, int]]] = [[] for _ in steps]
        offered_at: dict[int, int] = {}
        for turn, step in enumerate(steps):
            for position, block in enumerate(step.chain[step.local_blocks :]):
                if block in offered_at:
                    self._stays[offered_at[block]].append((-turn, -position, block))
            offered_at.update(dict.fromkeys(step.chain + step.dropped, turn))
        self._stored: set[int] = set()
        self._by_end: list[tuple[int, int, int]] = []

    def serve(self, step: Step) -> int:
        stored, starting = self._stored, self._stays[self._turn]
        self._turn += 1
        hits = stored.intersection(step.chain[step.local_blocks :])
        stored -= hits
        for stay in starting:
            heapq.heappush(self._by_end, stay)
            stored.add(stay[2])
        while len(stored) > self._capacity_blocks:
            stored.remove(heapq.heappop(self._by_end)[2])
        self.written_blocks += sum(block in stored and block not in hits for *_, block in starting)
        return step.local_blocks + len(hits)

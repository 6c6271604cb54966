"""A model of an engine's own prefix cache, which the simulator and the router both use."""

from collections import OrderedDict
from collections.abc import Container, Sequence


def leading(chain: Sequence[int], blocks: Container[int], start: int = 0) -> int:
    """Returns the position of the chain's first block, from `start` on, that `blocks` lacks."""
    while start < len(chain) and chain[start] in blocks:
        start += 1
    return start


class Lru(OrderedDict[int, None]):
    """A set of block ids that evicts as an engine's prefix cache does. It has no lock."""

    def __init__(self, capacity_blocks: int) -> None:
        super().__init__()
        self.capacity_blocks = capacity_blocks
        self.written_blocks = 0

    def store(self, chain: Sequence[int]) -> list[int]:
        """Stores a chain so that its tail is evicted first.

        Returns the evicted ids, heads first.
        """
        before = len(self)
        for block in reversed(chain):
            self[block] = None
            self.move_to_end(block)
        self.written_blocks += len(self) - before
        return [self.popitem(last=False)[0] for _ in range(len(self) - self.capacity_blocks)][::-1]

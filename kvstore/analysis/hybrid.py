"""Simulates an engine whose model can continue a prompt only from a checkpoint."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvstore.analysis.replicas import Step


class Checkpoints(NamedTuple):
    """The size of a simulated model's checkpoints, and where `HybridEngine` stores them."""

    # A checkpoint takes the room of this many blocks, and is stored as this many pieces.
    blocks: int
    at_every_block: bool = False


class BlockStore(Protocol):
    """The client calls that `HybridEngine` makes, on simulated shards or on real ones."""

    @property
    def written_blocks(self) -> int: ...

    def wait_until(self, at_s: float) -> None:
        """Lets the trace's time pass."""

    def lookup(self, blocks: Sequence[int]) -> int:
        """Returns how many leading blocks are stored, without counting a use."""

    def has_all(self, blocks: Sequence[int]) -> bool: ...

    def get(self, blocks: Sequence[int]) -> None:
        """Reads blocks that are all stored."""

    def put(self, blocks: Sequence[int], ancestors: Sequence[int], checkpoint: bool) -> None:
        """Stores blocks that follow `ancestors`, which is their chain from its head."""


class HybridEngine:
    """Serves prompts from a tier as the connector of a hybrid model does. `Simulation` runs it.

    A hit is the longest stored prefix that ends in a whole checkpoint. The engine has no cache of
    its own, and reports nothing to the tier.
    """

    def __init__(
        self, store: BlockStore, checkpoints: Checkpoints, block_tokens: int, highest_block: int
    ) -> None:
        self._store = store
        self._checkpoints = checkpoints
        self._block_tokens = block_tokens
        self._highest_block = highest_block

    @property
    def written_blocks(self) -> int:
        return self._store.written_blocks

    def serve(self, step: Step) -> int:
        self._store.wait_until(step.at_s)
        # State is taken only at a block's end, so a partial last block is never stored.
        chain = step.chain[: step.tokens // self._block_tokens]
        matched_blocks = hit_blocks = self._store.lookup(chain)
        while hit_blocks and not self._has_checkpoint(chain[hit_blocks - 1]):
            hit_blocks -= 1
        if hit_blocks:
            self._store.get(chain[:hit_blocks])
            self._store.get(self._pieces(chain[hit_blocks - 1]))
        if hit_blocks < len(chain):
            self._store.put(chain[hit_blocks:], chain[:hit_blocks], checkpoint=False)
        for end in self._checkpoint_ends(hit_blocks, matched_blocks, len(chain)):
            self._store.put(self._pieces(chain[end - 1]), chain[:end], checkpoint=True)
        return hit_blocks

    def _checkpoint_ends(self, hit_blocks: int, matched_blocks: int, blocks: int) -> Sequence[int]:
        """Returns the prefix lengths, among those being computed, that get a checkpoint."""
        if self._checkpoints.at_every_block:
            return range(hit_blocks + 1, blocks + 1)
        # Where this prompt left a stored prefix, a third prompt is likely to leave it too.
        return [end for end in sorted({matched_blocks, blocks}) if end > hit_blocks]

    def _has_checkpoint(self, anchor: int) -> bool:
        return self._store.has_all(self._pieces(anchor))

    def _pieces(self, anchor: int) -> range:
        first = self._highest_block + anchor * self._checkpoints.blocks
        return range(first, first + self._checkpoints.blocks)

"""What an engine hands to a `Loader` or a `Saver`, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.engine.copy_stream import Rearrange
from kvstore.engine.fp8 import Fp8

Shortfall = Literal["busy", "error", "evicted", "full", "slow", "staging_full", "unavailable"]


@dataclass(frozen=True)
class BlockFormat:
    """How one kind of block is stored: as `parts` pieces of equal size, each under its own key."""

    engine_bytes: int
    parts: int = 1
    fp8: Fp8 | None = None

    @property
    def stored_bytes(self) -> int:
        return self.fp8.block_bytes if self.fp8 else self.engine_bytes

    def blocks_per_batch(self, buffer_bytes: int) -> int:
        return min(buffer_bytes // self.stored_bytes, MAX_KEYS_PER_CALL // self.parts)


@dataclass(frozen=True)
class Run:
    """Consecutive blocks of one format. `keys` has one key for each piece of each block.

    `rearrange` scatters into the engine's memory in a load, and gathers from it in a save.
    `parent` and `checkpoint` matter to a save only, and mean what they do in `Client.put`.
    """

    format: BlockFormat
    keys: Sequence[bytes]
    rearrange: Rearrange
    parent: bytes | None = None
    checkpoint: bool = False

    @property
    def blocks(self) -> int:
        return len(self.keys) // self.format.parts

    @property
    def stored_bytes(self) -> int:
        return self.blocks * self.format.stored_bytes

    def batch(self, buffer: torch.Tensor, blocks: int) -> torch.Tensor:
        """The start of `buffer`, with one row for each of so many blocks."""
        return buffer[: blocks * self.format.stored_bytes].view(blocks, -1)

    def pieces(self, first: int, batch: torch.Tensor) -> tuple[Sequence[bytes], torch.Tensor]:
        """The keys and buffers, as the client takes them, of a batch that starts at `first`."""
        start, count = first * self.format.parts, len(batch) * self.format.parts
        return self.keys[start : start + count], batch.view(count, -1)

    def scatter(self, first: int, batch: torch.Tensor) -> None:
        fp8 = self.format.fp8
        (fp8.unpacking(self.rearrange) if fp8 else self.rearrange)(first, batch)

    def gather(self, first: int, batch: torch.Tensor) -> None:
        fp8 = self.format.fp8
        (fp8.packing(self.rearrange) if fp8 else self.rearrange)(first, batch)


@dataclass(frozen=True)
class TransferResult:
    """How many leading blocks a load or a save moved, and why it moved no more."""

    blocks: int
    seconds: float = 0.0
    shortfall: Shortfall | None = None

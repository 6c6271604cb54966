"""What an engine hands to a `Loader` or a `Saver`, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from kvstore.base.arrays import Extents, Numbers
from kvstore.engine.fp8 import Fp8

Shortfall = Literal["busy", "error", "evicted", "full", "slow", "staging_full", "unavailable"]
# Moves pieces between the engine's memory and a window on the engine's device. It is given their
# ascending positions among a run's keys, and the window as bytes, with one row for each piece.
Rearrange = Callable[[Numbers, torch.Tensor], None]
# Scatters the pieces at some positions into host memory, straight from extents of a mapped arena.
ScatterExtents = Callable[[Numbers, memoryview, Extents], None]


@dataclass(frozen=True)
class BlockFormat:
    """How one kind of block is stored: as `parts` pieces of equal size, each under its own key."""

    engine_bytes: int
    parts: int = 1
    fp8: Fp8 | None = None

    @property
    def piece_bytes(self) -> int:
        return self.fp8.packed_bytes if self.fp8 else self.engine_bytes // self.parts

    @property
    def stored_bytes(self) -> int:
        return self.piece_bytes * self.parts


@dataclass(frozen=True)
class Run:
    """Consecutive blocks of one format. `keys` has one key for each piece of each block.

    `rearrange` scatters into the engine's memory in a load, and gathers from it in a save.
    `parent`, `checkpoint`, `ttl_s` and `age_s` matter to a save only, as in `Client.put`.
    `scatter_extents` is optional, and spares a load on a CPU the copy into a window.
    """

    format: BlockFormat
    keys: Sequence[bytes]
    rearrange: Rearrange
    parent: bytes | None = None
    checkpoint: bool = False
    scatter_extents: ScatterExtents | None = None
    ttl_s: float | None = None
    age_s: float = 0.0

    @property
    def blocks(self) -> int:
        return len(self.keys) // self.format.parts

    def rows(self, buffer: torch.Tensor, pieces: int) -> torch.Tensor:
        """The start of `buffer`, with one row for each of so many stored pieces."""
        return buffer[: pieces * self.format.piece_bytes].view(pieces, -1)

    def scatter(self, positions: Numbers, rows: torch.Tensor) -> None:
        fp8 = self.format.fp8
        self.rearrange(positions, fp8.unpack(rows) if fp8 else rows)

    def gather(self, positions: Numbers, rows: torch.Tensor) -> None:
        if fp8 := self.format.fp8:
            self.rearrange(positions, whole := rows.new_empty((len(rows), fp8.whole_bytes)))
            fp8.pack(whole, rows)
        else:
            self.rearrange(positions, rows)


@dataclass(frozen=True)
class TransferResult:
    """How many leading blocks a load or a save moved, and why it moved no more."""

    blocks: int
    seconds: float = 0.0
    shortfall: Shortfall | None = None

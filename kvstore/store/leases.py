"""What a pool hands out."""

from dataclasses import dataclass
from enum import Flag, auto

from kvstore.base.arrays import Extents, Numbers
from kvstore.base.labels import Labels
from kvstore.eviction.policy import Cause


class SizeMismatchError(ValueError):
    def __init__(self, position: int, stored_bytes: int) -> None:
        super().__init__(f"block {position} has {stored_bytes} bytes")
        self.position = position
        self.stored_bytes = stored_bytes


def check_sizes(stored_sizes: Numbers, buffer_sizes: Numbers) -> None:
    """Raises unless each of the leading stored blocks has the size of the buffer for it."""
    if len(wrong := (stored_sizes != buffer_sizes[: len(stored_sizes)]).nonzero()[0]):
        raise SizeMismatchError(int(wrong[0]), int(stored_sizes[wrong[0]]))


class LeasePurpose(Flag):
    """Why the shard itself holds a lease. Such a lease can give way, and a client's cannot."""

    CLIENT = 0
    PREFETCH = auto()
    WRITE_BEHIND = auto()


@dataclass(eq=False, slots=True)
class Lease:
    """Keeps blocks from eviction until it is released or runs out."""

    slots: list[int]
    ends_at: float
    purpose: LeasePurpose = LeasePurpose.CLIENT


@dataclass(eq=False, slots=True)
class LeasedRead:
    lease: Lease
    extents: Extents
    payload_bytes: int
    # How many of the next blocks are stored too, the first of them below memory.
    remaining_blocks: int = 0


@dataclass(eq=False, slots=True)
class Reservation:
    """Room for the missing blocks of a chain. It never runs out, though its lease may."""

    keys: bytes
    parent: bytes
    lease: Lease
    positions: Numbers
    slots: Numbers
    extents: Extents
    payload_bytes: int
    left_out: Numbers  # positions
    labels: Labels | None = None  # of the slots
    cause: Cause = Cause.PUT
    cost_per_byte: float = 0.0
    unwritten: bool = False
    # The blocks are pieces of a checkpoint, and `parent` is the parent of each.
    checkpoint: bool = False
    # No chain, but blocks from another shard with the most valuable first.
    ranked: bool = False

"""What a shard asks of an eviction policy."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from kvstore.base.arrays import Flags, Numbers


class Cause(Enum):
    """Why blocks are admitted."""

    # A prompt made them, and nothing else tells of that prompt.
    PUT = auto()
    # A replica sent them, whose reports tell of its prompts.
    REPORTED = auto()
    # They come from a lower tier or another shard.
    MOVED = auto()


class Arrival(NamedTuple):
    keys: bytes
    cause: Cause
    # They are yet to be written to a lower tier, and `detach` will say when they are.
    unwritten: bool = False
    # Seconds to compute a byte of them, or 0 if that is not known.
    cost_per_byte: float = 0.0
    # How much of the tier they take.
    share: float = 0.0
    # They are pieces of a checkpoint, and `touch_checkpoint` follows.
    checkpoint: bool = False


class Use(NamedTuple):
    """A replica's prompt. A shard of a cluster sees only some blocks of its chain."""

    keys: bytes
    # The block of the chain that each key is part of, and how many blocks there are.
    positions: Numbers
    chain_blocks: int
    # Leading blocks that the replica had itself, and that it had or loaded.
    local_blocks: int
    reused_blocks: int
    # Which keys the replica holds from now on, and did not before.
    newly_held: Flags
    cost_per_byte: float = 0.0
    # If the prompt has grown as it was answered: the leading blocks that were told of before.
    told_blocks: int = 0


def has_room(free: int, capacity: int) -> bool:
    """While a tier has, any block is worth a put, whatever its policy says."""
    return 16 * free > capacity


class Policy(Protocol):
    """Blocks are slots: dense numbers from 1, reused after eviction. 0 is no block.

    A policy never gives up a pinned block, nor a block before its children.
    """

    def admit(self, blocks: Sequence[int], parents: Sequence[int], arrival: Arrival) -> None:
        """New blocks, parents first. A `touch` of their chain follows, or else a `pin`.

        A block that is unpinned without ever being touched is the first to go.
        """

    def detach(self, blocks: Sequence[int]) -> None:
        """They are safe in a lower tier, with their parents, which need not outlast them."""

    def touch(self, chain: Sequence[int]) -> None:
        """These blocks, head first, were written, found written, or read for a reported prompt."""

    def touch_checkpoint(self, pieces: Sequence[int], anchor: int) -> None:
        """These pieces of the checkpoint after block `anchor` were written or found written."""

    def read(self, chain: Sequence[int]) -> None:
        """A prompt that no report tells of read these blocks, head first."""

    def use(self, use: Use, blocks: Numbers) -> Flags:
        """`blocks` has each key's slot, or 0. Returns which keys are worth a put."""

    def hold(self, keys: bytes) -> None:
        """One more replica holds each key, and has done for a while."""

    def drop(self, keys: bytes) -> Flags:
        """One replica that held each key no longer does. Returns which are worth a put."""

    def pin(self, blocks: Sequence[int]) -> None:
        """Pins add up, and each needs its `unpin`."""

    def unpin(self, blocks: Sequence[int]) -> None: ...

    def discard(self, blocks: Sequence[int]) -> None:
        """Forgets unpinned blocks out of turn. Their children stay. It may take linear time."""

    def ranking(self) -> Iterator[int]:
        """Most valuable first, as of this call. Going through it needs no lock."""

    def victims(self) -> Iterator[int]:
        """Least valuable first. A block is forgotten as it is yielded; the caller stops at will."""

"""The contract between a tier and its eviction policy."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from kvstore.base.arrays import Flags, Numbers, Reals
from kvstore.base.prompts import Prompt
from kvstore.keys import KEY_BYTES


class Cause(Enum):
    """The reason why blocks are admitted, which a tier gives to its policy in an `Arrival`."""

    # A client put them, and the put is all that the shard learns about their prompt.
    PUT = auto()
    # A replica put them, and it describes its prompts in separate reports.
    REPORTED = auto()
    # They come from a lower tier or from another shard.
    MOVED = auto()


class Offer(NamedTuple):
    """A put that no replica reports, which the tier passes to `Policy.put`."""

    keys: bytes
    # The key before the first, or empty.
    parent: bytes
    # For each key, whether no tier had it, so that the engine must have computed it.
    computed: Flags
    # In a cluster: the whole prompt, and the index of each key's block in it.
    prompt: Prompt | None = None
    positions: Numbers | None = None

    def head(self, count: int) -> "Offer":
        return self._replace(
            keys=self.keys[: count * KEY_BYTES],
            computed=self.computed[:count],
            positions=None if self.positions is None else self.positions[:count],
        )


class Arrival(NamedTuple):
    """What a tier tells its policy about the blocks of one `admit` call."""

    keys: bytes
    cause: Cause
    # The blocks are still to be written to a lower tier, and `detach` will say when they are.
    unwritten: bool = False
    # The seconds that it takes to recompute one byte of them, or 0 if that is unknown.
    cost_per_byte: float = 0.0
    # The blocks are pieces of a checkpoint, and have its anchor as their parent.
    checkpoint: bool = False


class Use(NamedTuple):
    """A replica's report of one prompt, which the tier passes to `Policy.use`.

    A shard of a cluster gets only the keys that it owns.
    """

    keys: bytes
    # For each key, the index of its block in the prompt's chain. Several keys may share an index.
    positions: Numbers
    chain_blocks: int
    # The number of leading blocks that the replica found in its own cache.
    local_blocks: int
    # The number of leading blocks that it did not compute, because it had them or loaded them.
    reused_blocks: int
    # For each key, whether the replica holds it from now on and did not before.
    newly_held: Flags
    cost_per_byte: float = 0.0
    # A request is reported again when its answer has added blocks. This is the number of leading
    # blocks that its earlier reports covered.
    told_blocks: int = 0
    answer_tokens: int = 0
    # A hash of the engine's id for the session, or 0.
    session: int = 0
    prompt: Prompt | None = None


def has_room(free: int, capacity: int) -> bool:
    """Says whether a tier is so empty that it wants every block, whatever its policy says."""
    return 16 * free > capacity


class Policy(Protocol):
    """Decides which block a tier evicts next. The tier makes every call under its own lock.

    A block is named by its slot. Slots are small numbers that start at 1 and are reused after an
    eviction, and 0 means no block. A policy never evicts a pinned block, and never evicts a block
    before its children.

    A checkpoint is the recurrent state or attention window that a model needs to continue after
    one block of a chain, its anchor. It is stored as blocks, called pieces, that are children of
    the anchor. A reader needs all of the pieces and the whole chain up to the anchor.
    """

    def recognize(self, keys: bytes, session: int = 0) -> tuple[int, Prompt | None]:
        """Returns how many keys lead up to the deepest known one, and what that says of a prompt.

        The prompt has no length yet. This changes nothing.
        """

    def put(self, offer: Offer) -> None:
        """Takes in a put before its blocks are admitted, including those that were declined."""

    def admit(self, blocks: Sequence[int], parents: Sequence[int], arrival: Arrival) -> None:
        """Adds new blocks, parents first. The caller must then touch them or pin them.

        A block that is unpinned without ever having been touched is evicted first.
        """

    def detach(self, blocks: Sequence[int]) -> None:
        """Lets the parents of these blocks be evicted before them, as a lower tier has both."""

    def touch(self, chain: Sequence[int]) -> None:
        """Marks blocks, given head first, as wanted, without counting a reuse.

        The tier calls it for every block of a put, and for a read that a replica also reports.
        """

    def read(
        self, chain: Sequence[int], prompt: Prompt | None = None, cold: Flags | None = None
    ) -> None:
        """Counts a reuse of blocks, given head first, by a prompt that no replica reports.

        The `cold` ones may be part of a scan of a lower tier, and are still evicted first.
        """

    def use(self, use: Use, blocks: Numbers) -> Flags:
        """Takes in a replica's report, and returns which of its keys are worth a put.

        `blocks` has the slot of each key, or 0 for a key that is not stored.
        """

    def hold(self, keys: bytes) -> None:
        """Notes that one more replica holds each key, without counting a use."""

    def drop(self, keys: bytes) -> Flags:
        """Notes that one replica has given up each key, and returns which keys are worth a put."""

    def pin(self, blocks: Sequence[int]) -> None:
        """Keeps blocks from being evicted. Pins add up, and each needs its own `unpin`."""

    def unpin(self, blocks: Sequence[int]) -> None:
        """Takes one pin from each block."""

    def discard(self, blocks: Sequence[int]) -> None:
        """Forgets unpinned blocks out of turn, but not their children."""

    def demand(self, keys: bytes) -> Reals:
        """Returns how much each block should save in a lower tier, or NaN if that is unknown.

        It is 1 for a block of a first turn.
        """

    def returning(self) -> list[bytes]:
        """Returns the evicted chains of sessions that are about to come back, each only once."""

    def sort_keys(self, blocks: Numbers) -> tuple[np.ndarray, ...]:
        """Returns columns by which `np.lexsort` puts the most valuable of these blocks first."""

    def victims(self) -> Iterator[int]:
        """Evicts and yields blocks, the least valuable first, until the caller stops asking."""

    def lesser_than(self, offer: Offer) -> Iterator[int] | None:
        """As `victims`, but it ends before blocks that are worth more than those of this put.

        Returns None if the put should be stored whatever that takes.
        """

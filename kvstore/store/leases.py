"""What the memory tier hands out: leases for reading, and reservations for writing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

from kvstore.base.arrays import Extents, Numbers
from kvstore.base.labels import Marks
from kvstore.base.limits import MAX_LEASE_S
from kvstore.base.prompts import Prompt
from kvstore.eviction.policy import Cause, Offer, Policy


class SizeMismatchError(ValueError):
    """A client's buffer differs in size from the stored block. The session tells the client."""

    def __init__(self, position: int, stored_bytes: int) -> None:
        super().__init__(f"block {position} has {stored_bytes} bytes")
        self.position = position
        self.stored_bytes = stored_bytes


def check_sizes(stored_sizes: Numbers, buffer_sizes: Numbers) -> None:
    """Raises unless each stored block, whose size is not 0, has the size of the buffer for it."""
    differs = stored_sizes != buffer_sizes[: len(stored_sizes)]
    if differs.any() and len(wrong := (differs & (stored_sizes != 0)).nonzero()[0]):
        raise SizeMismatchError(int(wrong[0]), int(stored_sizes[wrong[0]]))


class PutUse(NamedTuple):
    """Says that a put is all that the shard hears of its prompt, and what else the client knows."""

    may_decline: bool = False
    prompt: Prompt | None = None
    positions: Numbers | None = None


class LeasePurpose(Flag):
    """Who holds a lease. The shard's own leases can be revoked to make room, but a client's cannot.

    CLIENT is the empty flag, so as a set of revocable purposes it means none.
    """

    CLIENT = 0
    PREFETCH = auto()
    WRITE_BEHIND = auto()


@dataclass(eq=False, slots=True)
class Lease:
    """Keeps blocks from eviction until it is released or expires."""

    slots: list[int]
    ends_at: float
    purpose: LeasePurpose = LeasePurpose.CLIENT
    size_bytes: int = 0


class LeaseTable:
    """The valid leases, whose blocks the policy pins. `MemoryTier` calls it under its lock."""

    def __init__(self, policy: Policy, clock: Callable[[], float]) -> None:
        self.expired_client_leases = 0
        self._policy = policy
        self._clock = clock
        self._valid: set[Lease] = set()

    def __contains__(self, lease: Lease) -> bool:
        return lease in self._valid

    def __iter__(self) -> Iterator[Lease]:
        return iter(self._valid)

    def __len__(self) -> int:
        return len(self._valid)

    def start(
        self, slots: list[int], lease_s: float, purpose: LeasePurpose, size_bytes: int
    ) -> Lease:
        lease = Lease(slots, self._clock() + min(lease_s, MAX_LEASE_S), purpose, size_bytes)
        self.resume(lease)
        return lease

    def resume(self, lease: Lease) -> None:
        """Makes a lease valid. None of its blocks may have left since it was started."""
        self._policy.pin(lease.slots)
        self._valid.add(lease)

    def end(self, lease: Lease) -> bool:
        """Returns whether the lease was still valid."""
        if lease not in self._valid:
            return False
        self._valid.remove(lease)
        self._policy.unpin(lease.slots)
        return True

    def expire(self) -> None:
        now = self._clock()
        for lease in [lease for lease in self._valid if lease.ends_at <= now]:
            self.end(lease)
            self.expired_client_leases += not lease.purpose


@dataclass(eq=False, slots=True)
class LeasedRead:
    """One window of a read: a lease on some blocks, and where their payload lies in the arena."""

    lease: Lease
    extents: Extents
    payload_bytes: int
    # How many more blocks of the read are stored, and will come in later windows.
    remaining_blocks: int = 0


@dataclass(eq=False, slots=True)
class Reservation:
    """Room in the arena for the blocks of a put or a promotion, until they are published.

    It never expires, because a stalled writer may still wake and write. Its `lease`, which pins the
    chain's stored blocks meanwhile, does expire.
    """

    keys: bytes
    parent: bytes
    lease: Lease
    # Which of `keys` have room, and the slot of each.
    positions: Numbers
    slots: Numbers
    extents: Extents
    payload_bytes: int
    # The positions of the missing blocks that found no room.
    left_out: Numbers
    # Who writes, and whether that writer's bound is all that left blocks out.
    client: int = 0
    capped: bool = False

    # The put as the policy sees it, and how many of the blocks that are left out it has declined.
    offer: Offer | None = None
    declined_blocks: int = 0

    # The caller sets the rest before it publishes the blocks. Each slot has its marks.
    marks: Marks | None = None
    cause: Cause = Cause.PUT
    cost_per_byte: float = 0.0
    # The blocks have yet to be written to a lower tier.
    unwritten: bool = False
    # The blocks are pieces of a checkpoint, and `parent` is the parent of each.
    checkpoint: bool = False
    # The blocks are not a chain. They come from another shard, with the most valuable first.
    ranked: bool = False

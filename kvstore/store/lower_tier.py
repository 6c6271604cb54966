"""What a shard asks of a tier below its memory."""

import threading
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from kvstore.base.arrays import Flags
from kvstore.store.catalogue import Catalogue, RecordRun
from kvstore.store.segment import Headers
from kvstore.store.views import Views
from kvstore.wire import shard_pb2 as pb


class WriteOutcome(Enum):
    WRITTEN = auto()
    GIVEN_UP = auto()  # and counted
    TRY_AGAIN = auto()


class TierCounters:
    """By field of TierStatus."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def add(self, **amounts: int) -> None:
        with self._lock:
            self._counts.update(amounts)

    def status(self, catalogue: Catalogue) -> pb.TierStatus:
        status = pb.TierStatus(blocks=catalogue.blocks, payload_bytes=catalogue.payload_bytes)
        with self._lock:
            for field, count in self._counts.items():
                setattr(status, field, count)
        return status


class LowerTier(Protocol):
    """Safe between threads. Only `read`, `write`, `sweep` and `close` do I/O, and none raises."""

    counts: TierCounters
    # How many reads and writes to have under way, and how much each should carry.
    readers: int
    writers: int
    read_bytes: int
    write_bytes: int
    # How long to wait for more blocks before a write that is not full.
    linger_s: float

    @property
    def catalogue(self) -> Catalogue: ...

    @property
    def readable(self) -> bool: ...

    @property
    def writable(self) -> bool: ...

    def wants(self, keys: bytes) -> Flags:
        """Which of the blocks it lacks, or is about to lose."""

    def expect(self, headers: Headers) -> None:
        """These come next, parents first. Their writes may end in any order."""

    def write(
        self, headers: Headers, blocks: list[Views], intact: Callable[[], bool]
    ) -> WriteOutcome:
        """Once `intact` says no, the memory of `blocks` may have been reused."""

    def read(self, run: RecordRun, blocks: list[Views]) -> Flags:
        """Which blocks came whole. After a failure, asking again leads to another outcome."""

    def sweep(self, purged: bool) -> int:
        """Hides what is purged or has expired, begins to erase it, and says how much."""

    @property
    def erasing(self) -> bool: ...

    def status(self) -> pb.TierStatus: ...

    def close(self) -> None:
        """When no write is under way any more."""

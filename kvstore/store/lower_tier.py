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
    """How a tier's write ended. A tier counts the blocks that it gives up on in its metrics."""

    WRITTEN = auto()
    GIVEN_UP = auto()
    TRY_AGAIN = auto()


class TierCounters:
    """One lower tier's counters, named after the fields of `TierStatus`. The lock guards them."""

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
    """A tier below memory: the disk or the backing store.

    `WriteBehind` writes to it and `Prefetcher` reads from it, each from several threads at once.
    Only `find`, `read`, `write`, `sweep` and `close` do I/O, and no method raises.
    """

    counts: TierCounters
    # How many reads and writes to have under way, and how much each should carry.
    readers: int
    writers: int
    read_bytes: int
    write_bytes: int
    # A read takes in a gap of up to this between two records, rather than stop at it.
    gap_bytes: int
    # How long to wait for more blocks before a write that is not full.
    linger_s: float

    @property
    def catalogue(self) -> Catalogue: ...

    @property
    def readable(self) -> bool: ...

    @property
    def writable(self) -> bool: ...

    def wants(self, keys: bytes) -> Flags:
        """Returns which of the blocks the tier lacks, or is about to lose."""

    def find(self, keys: bytes) -> None:
        """Brings into the catalogue those of these missing blocks that only the tier knows of."""

    def expect(self, headers: Headers) -> None:
        """Announces the next blocks with parents first, since their writes may end in any order."""

    def write(
        self, headers: Headers, blocks: list[Views], intact: Callable[[], bool]
    ) -> WriteOutcome:
        """Writes blocks. If `intact` returns False, their memory may have been reused meanwhile."""

    def read(self, run: RecordRun, blocks: list[Views]) -> Flags:
        """Fills `blocks`, and returns which of them passed their checksum.

        The catalogue forgets damaged records, but not those that met a passing error.
        """

    def sweep(self, purged: bool) -> None:
        """Removes purged and expired blocks from the catalogue, and begins to erase them."""

    @property
    def erasing(self) -> bool:
        """Whether the tier still has bytes that a sweep must erase."""

    def status(self) -> pb.TierStatus: ...

    def close(self) -> None:
        """Closes the tier. The caller first waits for its writes to end."""

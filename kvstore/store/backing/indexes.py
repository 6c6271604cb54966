"""Keeps a bounded share of a backing store's segment indexes in the catalogue."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from kvstore.store.backing.listing import NO_HEAD, Listing, State
from kvstore.store.catalogue import Catalogue
from kvstore.store.segment import NAME, Headers, Segment

# A segment with a head can be found again, so only this many blocks of such segments are kept.
MAX_BLOCKS_WITH_HEADS = 1 << 20
# A segment's own entry takes as much memory as this many blocks.
_BLOCKS_PER_ENTRY = 8
_READS_AT_ONCE = 32
_MAX_PENDING_READS = 4096
_READS_PER_POLL = 256
# This is less than a client waits before it passes a shard over.
_LOOKUP_WAIT_S = 0.15


class SegmentIndexes:
    """Decides which segments' blocks the catalogue lists, and reads their indexes.

    It reads every new segment's index while there is room, newest first. Beyond that, it drops the
    indexes that it has had for longest, and reads one again when a lookup names the segment's head.
    The lock guards the tables of indexed segments and pending reads, and is not held during I/O.
    """

    def __init__(
        self,
        listing: Listing,
        catalogue: Catalogue,
        max_blocks: int,
        read_index: Callable[[Segment], Headers | None],
    ) -> None:
        """`read_index` returns None after a failure, and the read is then tried again later."""
        self._listing = listing
        self._catalogue = catalogue
        self._read_index = read_index
        # These three are by whether the segments have heads.
        self._max_blocks = {True: min(max_blocks, MAX_BLOCKS_WITH_HEADS), False: max_blocks}
        self._blocks: Counter[bool] = Counter()
        self._segments = {kind: OrderedDict[str, tuple[Segment, int]]() for kind in (True, False)}
        self._lock = threading.Lock()
        self._pending: dict[str, Future[bool]] = {}
        self._readers = ThreadPoolExecutor(_READS_AT_ONCE, "kvstore-index")

    def find(self, keys: bytes) -> None:
        """Reads the indexes of segments that begin with any of the keys, and waits briefly."""
        if self._listing.counts[State.COLD] or self._listing.counts[State.UNREAD]:
            wait(self._start_reads(self._listing.with_heads(keys), replace=False), _LOOKUP_WAIT_S)

    def read_newest(self, recent_us: int) -> bool:
        """Reads some unread indexes, and returns whether any arrived."""
        for has_head, most in self._max_blocks.items():
            if self._listing.counts[State.UNREAD] and 8 * self._blocks[has_head] > 7 * most:
                self._listing.cool(recent_us, has_head)
        unread = self._listing.first(_READS_PER_POLL, State.UNREAD, newest=True)
        # Another shard's recent copy may be there to mend a damaged one.
        recent = [each for each in unread if each[0] > f"{recent_us:016}"]
        reads = self._start_reads(recent, True) + self._start_reads(unread[len(recent) :], False)
        return sum(read.result() for read in reads) > 0

    def add(self, segment: Segment, headers: Headers, replace: bool = True) -> None:
        has_head, blocks, dropped = _has_head(segment.name), len(headers) + _BLOCKS_PER_ENTRY, []
        with self._lock:
            segments = self._segments[has_head]
            if segment.name in segments or not self._listing.change(segment.name, State.INDEXED):
                return
            while segments and self._blocks[has_head] + blocks > self._max_blocks[has_head]:
                name, (oldest, its_blocks) = segments.popitem(last=False)
                self._blocks[has_head] -= its_blocks
                self._listing.change(name, State.COLD)
                dropped.append(oldest)
            segments[segment.name] = segment, blocks
            self._blocks[has_head] += blocks
        for oldest in dropped:
            self._catalogue.drop(oldest)
        self._catalogue.add(segment, headers, replace)
        if segment.condemned:
            self._listing.change(segment.name, State.CONDEMNED)

    def forget(self, name: str) -> int:
        """Forgets a segment that is gone, and returns how many listed blocks went with it."""
        has_head = _has_head(name)
        with self._lock:
            self._listing.remove(name)
            segment, blocks = self._segments[has_head].pop(name, (None, 0))
            self._blocks[has_head] -= blocks
        return self._catalogue.drop(segment) if segment else 0

    def close(self) -> None:
        self._readers.shutdown(wait=False)

    def _start_reads(self, objects: list[tuple[str, int]], replace: bool) -> list[Future[bool]]:
        with self._lock, suppress(RuntimeError):  # The tier has been closed.
            for name, size_bytes in objects:
                if name not in self._pending and len(self._pending) < _MAX_PENDING_READS:
                    segment = Segment(name, size_bytes)
                    self._pending[name] = self._readers.submit(self._read, segment, replace)
            return [self._pending[name] for name, _ in objects if name in self._pending]
        return []

    def _read(self, segment: Segment, replace: bool) -> bool:
        try:
            if (headers := self._read_index(segment)) is not None:
                self.add(segment, headers, replace)
            return headers is not None
        finally:
            with self._lock:
                del self._pending[segment.name]


def _has_head(name: str) -> bool:
    parts = NAME.fullmatch(name)
    return bool(parts and parts["head"] not in (None, NO_HEAD.hex()))

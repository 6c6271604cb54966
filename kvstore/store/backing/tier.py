"""Writes whole segments to a store, and follows what every shard has written there.

The catalogue is a copy of all segments' indexes, so a lookup asks the store nothing.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from sortedcontainers import SortedDict

from kvstore.base.arrays import Flags
from kvstore.base.labels import Retention, models_of
from kvstore.base.limits import MAX_BLOCK_BYTES, MAX_BLOCKS
from kvstore.base.throttled_log import ThrottledLog
from kvstore.store import segment as seg
from kvstore.store import views as v
from kvstore.store.backing.object_store import ObjectStore
from kvstore.store.catalogue import Catalogue, RecordRun
from kvstore.store.lower_tier import TierCounters, WriteOutcome
from kvstore.store.segment import Headers, Segment
from kvstore.store.views import Views
from kvstore.wire import shard_pb2 as pb

DEFAULT_AGE_S = 7 * 86_400
_POLL_S = 1.0
# A poll lists only the segments of the last two minutes. Full listings are spaced out so that they
# take this fraction of the time.
_RECENT_US = 120_000_000
_FULL_LISTING_FRACTION = 0.05
_START_WAIT_S = 1.5
_SILENCE_S = 10.0
_MAX_PAUSE_S = 8.0
_INDEXES_AT_ONCE = 8
_INDEXES_PER_POLL = 1024


@dataclass(frozen=True)
class BackingBounds:
    """The values of --backing-size and --backing-age, past which old segments are deleted."""

    size_bytes: int | None = None
    age_s: float | None = None


class BackingTier:
    """The `LowerTier` that all shards have in common, on a shared filesystem or in a bucket.

    Each write uploads a new segment. A polling thread lists the store, reads the indexes of other
    shards' segments, and deletes what is past the bounds. The lock guards the sets of known, unread
    and condemned segments and their totals, and is not held during I/O.
    """

    readers = 8
    writers = 4
    read_bytes = 16 << 20
    write_bytes = 32 << 20
    linger_s = 0.2

    def __init__(
        self,
        store: ObjectStore,
        location: str,
        bounds: BackingBounds,
        retention: Retention | None = None,
    ) -> None:
        self.counts = TierCounters()
        self.catalogue = Catalogue(retention or Retention())
        self._store = store
        self._location = location
        self._bounds = bounds if bounds != BackingBounds() else BackingBounds(age_s=DEFAULT_AGE_S)
        self.write_bytes = min(self.write_bytes, (bounds.size_bytes or 1 << 62) // 16)
        self._log = ThrottledLog("kvstore.shard")
        self._lock = threading.Lock()
        self._segments: SortedDict[str, Segment] = SortedDict()
        self._unread: set[Segment] = set()
        self._condemned: set[Segment] = set()
        self._purged_at = self._listed_all_at = 0.0
        self._used_bytes = self._named_blocks = self._rewrite_before_us = 0
        self._answered_at = -math.inf
        self._paused_until = self._pause_s = self._list_all_at = 0.0
        self._refusal: OSError | None = None
        self._polled, self._wake = threading.Event(), threading.Event()
        self._closed = False
        threading.Thread(target=self._poll_loop, daemon=True).start()
        self._polled.wait(_START_WAIT_S)
        if self._refusal:
            self.close()
            raise OSError(f"cannot use {location} for --backing: {self._refusal}")

    @property
    def readable(self) -> bool:
        return time.monotonic() - self._answered_at < _SILENCE_S

    @property
    def writable(self) -> bool:
        return self.readable and time.monotonic() >= self._paused_until

    def wants(self, keys: bytes) -> Flags:
        return self.catalogue.written_before(keys, self._rewrite_before_us)

    def expect(self, headers: Headers) -> None:
        pass

    def write(
        self, headers: Headers, blocks: list[Views], intact: Callable[[], bool]
    ) -> WriteOutcome:
        """Uploads one segment for each model, so that a purge can delete whole segments."""
        models, outcome = models_of(headers["label"]), WriteOutcome.WRITTEN
        for model in np.unique(models):
            rows = (models == model).nonzero()[0]
            outcome = self._upload(headers[rows], [blocks[row] for row in rows], intact)
            if outcome is WriteOutcome.TRY_AGAIN:
                break
        return outcome

    def sweep(self, purged: bool) -> int:
        blocks, condemned = self.catalogue.sweep(purged)
        self.counts.add(removed_blocks=blocks)
        self._condemn(*condemned)
        if purged:
            self._purged_at = time.monotonic()
            self._wake.set()
        return blocks

    @property
    def erasing(self) -> bool:
        unknown = self._unread or self._listed_all_at < self._purged_at
        return bool(self._condemned or (self._purged_at and unknown))

    def read(self, run: RecordRun, blocks: list[Views]) -> Flags:
        segment, whole = run.segment, np.zeros(len(blocks), np.bool_)
        try:
            whole = seg.read_run(partial(self._store.read, segment.name), run.headers, blocks)
        # Another shard deleted the segment to keep within its bounds.
        except FileNotFoundError:
            self._forget(segment)
        except OSError as error:
            self._note_error("read from", error)
            # A listing brings it back, or shows that the whole store is in trouble.
            self._forget(segment, evicted=False)
            self._wake.set()
        else:
            if not whole.all():
                self._note_damage(
                    segment, self.catalogue.drop_damaged(segment, run.headers[~whole])
                )
        return whole

    def status(self) -> pb.TierStatus:
        status = self.counts.status(self.catalogue)
        status.name, status.location = "backing", self._location
        status.readable, status.writable = self.readable, self.writable
        status.capacity_bytes, status.used_bytes = self._bounds.size_bytes or 0, self._used_bytes
        return status

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def _condemn(self, *segments: Segment) -> None:
        with self._lock:
            self._condemned.update(each for each in segments if each.condemned and not each.dropped)

    def _upload(
        self, headers: Headers, blocks: list[Views], intact: Callable[[], bool]
    ) -> WriteOutcome:
        size_bytes = seg.batch_bytes(headers) + seg.index_bytes(len(headers))
        if size_bytes > (self._bounds.size_bytes or math.inf) / 2:
            self.counts.add(dropped_blocks=len(headers))
            return WriteOutcome.GIVEN_UP
        if not self.writable:
            return WriteOutcome.TRY_AGAIN
        segment = Segment(seg.new_name(len(headers)), size_bytes)
        headers["checksum"] = seg.checksums(headers, blocks)
        batch = seg.pack_batch(headers, blocks, segment, 0)
        # A copy, so that no other shard meets a record whose memory was reused in the upload.
        v.gather([*batch, seg.pack_index(headers, segment)], content := v.page_buffer(size_bytes))
        if not intact():
            return WriteOutcome.TRY_AGAIN
        try:
            self._store.write(segment.name, content)
        except OSError as error:
            self._note_error("write to", error)
            if self.writable:
                self._pause_s = min(2 * self._pause_s or 0.25, _MAX_PAUSE_S)
                self._paused_until = time.monotonic() + self._pause_s
            return WriteOutcome.TRY_AGAIN
        self._pause_s = 0
        self.catalogue.add(segment := self._enter(segment), headers)
        self._condemn(segment)
        if self._over_bounds():
            self._wake.set()
        return WriteOutcome.WRITTEN

    def _poll_loop(self) -> None:
        while not self._closed:
            self._wake.clear()
            progressed = False
            try:
                self._list()
                self._trim()
                progressed = self._read_indexes()
            except OSError as error:
                self._answered_at = -math.inf
                if isinstance(error, PermissionError) and not self._polled.is_set():
                    self._refusal = error
                else:
                    self._note_error("list", error)
            self._polled.set()
            if not (progressed and self._unread):
                self._wake.wait(_POLL_S)

    def _list(self) -> None:
        started = time.monotonic()
        full = started >= self._list_all_at or self._listed_all_at < self._purged_at
        after = "" if full else f"{time.time_ns() // 1000 - _RECENT_US:016}"
        with self._lock:
            unseen = {name: self._segments[name] for name in self._segments.irange(minimum=after)}
        for name, size_bytes in self._store.names(after):
            self._note_progress()
            unseen.pop(name, None)
            if name not in self._segments and _could_be_ours(name, size_bytes):
                self._enter(Segment(name, size_bytes), unread=True)
        for segment in unseen.values():
            self._forget(segment)
        self._answered_at = time.monotonic()
        if full:
            self._listed_all_at = started
            self._list_all_at = started + (self._answered_at - started) / _FULL_LISTING_FRACTION

    def _trim(self) -> None:
        while not self._closed and (oldest := self._over_bounds()):
            try:
                self._store.delete(oldest.name)
            except OSError as error:
                self._note_error("delete from", error)
                break
            self._note_progress()
            self._forget(oldest)

        # The oldest go first, so a block that is still read is written anew before its turn.
        size_bytes, age_s = self._bounds.size_bytes, self._bounds.age_s
        before_us = int((time.time() - age_s / 2) * 1e6) if age_s else 0
        with self._lock:
            if size_bytes and self._used_bytes > size_bytes * 3 // 4:
                quarter = self._segments.peekitem(len(self._segments) // 4)[1]
                before_us = max(before_us, quarter.begun_at_us - 1)
        self._rewrite_before_us = max(before_us, 0)

    def _over_bounds(self) -> Segment | None:
        """Returns the next segment to delete, or None if all may stay."""
        with self._lock:
            if self._condemned:
                return next(iter(self._condemned))
            if not self._segments:
                return None
            oldest = self._segments.peekitem(0)[1]
        too_old = time.time() - oldest.begun_at_us / 1e6 > (self._bounds.age_s or math.inf)
        too_much = self._used_bytes > (self._bounds.size_bytes or math.inf)
        return oldest if too_old or too_much or self._named_blocks > MAX_BLOCKS else None

    def _read_indexes(self) -> bool:
        """Reads the indexes of the newest unread segments, and returns whether any was read."""
        with self._lock:
            batch = sorted(self._unread, key=lambda segment: segment.name)[-_INDEXES_PER_POLL:]
        # Another shard's recent copy may be there to mend a damaged one.
        recent_us = time.time_ns() // 1000 - _RECENT_US
        progressed = False
        with ThreadPoolExecutor(_INDEXES_AT_ONCE) as readers:
            for segment, headers in zip(batch, readers.map(self._index, batch), strict=True):
                if headers is not None:
                    self.catalogue.add(segment, headers, replace=segment.begun_at_us > recent_us)
                    self.counts.add(recovered_blocks=len(headers))
                    self._condemn(segment)
                    with self._lock:
                        self._unread.discard(segment)
                    progressed = True
        return progressed

    def _index(self, segment: Segment) -> Headers | None:
        if self._closed or not self.readable:
            return None
        read = partial(self._store.read, segment.name)
        try:
            if (headers := seg.read_index(read, segment)) is None:
                headers = seg.scan(read, segment).whole
                self._note_damage(segment, max(segment.named_blocks - len(headers), 0))
        except FileNotFoundError:
            return None
        except OSError as error:
            self._note_error("read from", error)
            return None
        self._note_progress()
        return headers

    def _enter(self, segment: Segment, unread: bool = False) -> Segment:
        """Returns the one `Segment` of this name.

        A listing may see our upload before it returns.
        """
        with self._lock:
            known = self._segments.setdefault(segment.name, segment)
            if known is segment:
                self._used_bytes += segment.size_bytes
                self._named_blocks += _credible_blocks(segment)
                if unread:
                    self._unread.add(segment)
            return known

    def _forget(self, segment: Segment, evicted: bool = True) -> None:
        with self._lock:
            if self._segments.get(segment.name) is not segment:
                return
            del self._segments[segment.name]
            self._condemned.discard(segment)
            self._unread.discard(segment)
            self._used_bytes -= segment.size_bytes
            self._named_blocks -= _credible_blocks(segment)
            blocks = self.catalogue.drop(segment)
        self.counts.add(evicted_blocks=blocks if evicted else 0)

    def _note_progress(self) -> None:
        """Keeps the tier readable during a long listing or cleanup in which the store answers."""
        if self.readable:
            self._answered_at = time.monotonic()

    def _note_error(self, doing: str, error: OSError) -> None:
        self.counts.add(io_errors=1)
        self._log.warn(doing, f"cannot {doing} {self._location}: {error}")

    def _note_damage(self, segment: Segment, blocks: int) -> None:
        if blocks:
            self.counts.add(damaged_blocks=blocks)
            place = f"{segment.name} in {self._location}"
            self._log.warn("damage", f"lost {blocks} damaged block(s) of {place}")


def _could_be_ours(name: str, size_bytes: int) -> bool:
    return bool(seg.NAME.fullmatch(name)) and 0 <= size_bytes <= 2 * MAX_BLOCK_BYTES


def _credible_blocks(segment: Segment) -> int:
    """Caps the count in a segment's name, or a false one could get all older ones deleted."""
    return min(segment.named_blocks, segment.size_bytes // seg.HEADER.itemsize)

"""Writes whole segments to a store, and follows what every shard has written there."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from kvstore.base.arrays import Flags
from kvstore.base.background import keep_running, with_pauses
from kvstore.base.labels import Clock, Retention, models_of
from kvstore.base.limits import MAX_BLOCKS
from kvstore.base.throttled_log import ThrottledLog
from kvstore.store import segment as seg
from kvstore.store import views as v
from kvstore.store.backing.indexes import SegmentIndexes
from kvstore.store.backing.listing import NO_HEAD, Listing, State, describe
from kvstore.store.backing.object_store import ObjectStore
from kvstore.store.catalogue import Catalogue, RecordRun
from kvstore.store.lower_tier import TierCounters, WriteOutcome
from kvstore.store.segment import Headers, Segment
from kvstore.store.views import Views
from kvstore.wire import shard_pb2 as pb

DEFAULT_AGE_S = 7 * 86_400
MAX_SEGMENTS = 1 << 22
INDEX_BYTES_PER_BLOCK = 256
_POLL_S = 1.0
# A poll lists only the segments that were begun at most this long before the last poll.
_RECENT_US = 120_000_000
# Each kind of listing is spaced out so that it takes at most this fraction of the time.
_LISTING_FRACTION = 0.05
_NAMES_PER_STEP = 500
_START_WAIT_S = 1.5
# The store's blocks are misses after this much silence, or this many failed polls in a row.
_SILENCE_S, _MAX_FAILED_POLLS = 10.0, 3
_MAX_PAUSE_S = 8.0
_DELETES_AT_ONCE, _DELETES_PER_POLL = 8, 256
# A chain that is smaller on both counts shares its segment with others.
_MIN_CHAIN_BLOCKS, _MIN_CHAIN_BYTES = 32, 1 << 20
# Blocks share a segment only if they expire within this time of each other.
_EXPIRY_MS = 2000


@dataclass(frozen=True)
class BackingBounds:
    """The values of --backing-size and --backing-age, past which old segments are deleted."""

    size_bytes: int | None = None
    age_s: float | None = None


class BackingTier:
    """The `LowerTier` that all shards have in common, on a shared filesystem or in a bucket.

    Each write uploads new segments. One thread lists the whole store from time to time. Another
    polls for new segments, has their indexes read, and deletes what is past the bounds. Names and
    ages go by the store's own clock, so that no shard's clock can have the store emptied.
    """

    readers = 8
    writers = 4
    read_bytes = 16 << 20
    write_bytes = 32 << 20
    # Reading this much in passing takes about as long as another request.
    gap_bytes = seg.MAX_GAP_BYTES
    linger_s = 0.2

    def __init__(
        self,
        store: ObjectStore,
        location: str,
        bounds: BackingBounds,
        retention: Retention | None = None,
        max_index_blocks: int = MAX_BLOCKS,
    ) -> None:
        retention = retention or Retention()
        self.counts = TierCounters()
        self.catalogue = Catalogue(retention)
        self._listing = Listing(retention)
        self._indexes = SegmentIndexes(self._listing, self.catalogue, max_index_blocks, self._index)
        self._store = store
        self._location = location
        self._bounds = bounds if bounds != BackingBounds() else BackingBounds(age_s=DEFAULT_AGE_S)
        self.write_bytes = min(self.write_bytes, (bounds.size_bytes or 1 << 62) // 16)
        self._log = ThrottledLog("kvstore.shard")
        self._clock = Clock()
        self._purged_at = self._listed_all_at = 0.0
        self._rewrite_before_us = self._recent_us = self._failed_polls = 0
        self._readable_until = -math.inf
        self._paused_until = self._pause_s = self._list_recent_at = 0.0
        self._refusal: OSError | None = None
        self._polled, self._wake, self._list_all_now = (threading.Event() for _ in range(3))
        # A scan holds a whole segment in memory, so only one runs at a time.
        self._scanning = threading.Lock()
        self._closed = False
        keep_running("backing-poll", self._poll_loop)
        keep_running("backing-list", self._list_all_loop)
        self._polled.wait(_START_WAIT_S)
        if self._refusal:
            self.close()
            raise OSError(f"cannot use {location} for --backing: {self._refusal}")

    @property
    def readable(self) -> bool:
        return time.monotonic() < self._readable_until

    @property
    def writable(self) -> bool:
        return self.readable and time.monotonic() >= self._paused_until

    def wants(self, keys: bytes) -> Flags:
        return self.catalogue.written_before(keys, self._rewrite_before_us)

    def find(self, keys: bytes) -> None:
        if self.readable:
            self._indexes.find(keys)

    def expect(self, headers: Headers) -> None:
        pass

    def write(
        self, headers: Headers, blocks: list[Views], intact: Callable[[], bool]
    ) -> WriteOutcome:
        outcome = WriteOutcome.WRITTEN
        for head, rows in _segments_for(headers):
            outcome = self._upload(head, headers[rows], [blocks[row] for row in rows], intact)
            if outcome is WriteOutcome.TRY_AGAIN:
                break
        return outcome

    def sweep(self, purged: bool) -> None:
        blocks, condemned = self.catalogue.sweep(purged)
        self.counts.add(removed_blocks=blocks)
        for segment in condemned:
            self._listing.change(segment.name, State.CONDEMNED)
        self._listing.sweep()
        if purged:
            self._purged_at = time.monotonic()
            self._list_all_now.set()
            self._wake.set()

    @property
    def erasing(self) -> bool:
        counts = self._listing.counts
        unknown = self._listed_all_at < self._purged_at or counts[State.UNREAD]
        return bool((self._purged_at and unknown) or counts[State.CONDEMNED])

    def read(self, run: RecordRun, blocks: list[Views]) -> Flags:
        segment, whole = run.segment, np.zeros(len(blocks), np.bool_)
        try:
            whole = seg.read_run(partial(self._store.read, segment.name), run.headers, blocks)
        # Another shard deleted the segment to keep within its bounds.
        except FileNotFoundError:
            self._forget(segment.name)
        except OSError as error:
            self._note_error("read from", error)
            self._wake.set()  # A poll shows whether the whole store is in trouble.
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
        status.capacity_bytes = self._bounds.size_bytes or 0
        status.used_bytes = self._listing.used_bytes
        return status

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._list_all_now.set()
        self._indexes.close()

    def _upload(
        self, head: bytes, headers: Headers, blocks: list[Views], intact: Callable[[], bool]
    ) -> WriteOutcome:
        size_bytes = seg.batch_bytes(headers) + seg.index_bytes(len(headers))
        if size_bytes > (self._bounds.size_bytes or math.inf) / 2:
            self.counts.add(dropped_blocks=len(headers))
            return WriteOutcome.GIVEN_UP
        if not self.writable:
            return WriteOutcome.TRY_AGAIN
        description = describe(
            len(headers),
            int(headers["label"].min()),
            head,
            int(headers["salt"][0]),
            int(headers["expires_at_ms"].max()),
        )
        segment = Segment(seg.new_name(self._clock.now_us(), description), size_bytes)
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
        self._listing.add([(segment.name, size_bytes)], State.INDEXED)
        self._indexes.add(segment, headers)
        if self._listing.used_bytes > (self._bounds.size_bytes or math.inf):
            self._wake.set()
        return WriteOutcome.WRITTEN

    def _poll_loop(self) -> None:
        while not self._closed:
            self._wake.clear()
            progressed = False
            try:
                if time.monotonic() >= self._list_recent_at:
                    self._list_recent()
                progressed = self._trim() | self._indexes.read_newest(self._recent_us)
            except OSError as error:
                self._failed_polls += 1
                if self._failed_polls >= _MAX_FAILED_POLLS:
                    self._readable_until = -math.inf
                if isinstance(error, PermissionError) and not self._polled.is_set():
                    self._refusal = error
                else:
                    self._note_error("list", error)
            self._polled.set()
            if not progressed:
                self._wake.wait(_POLL_S)

    def _list_recent(self) -> None:
        started = time.monotonic()
        self._clock.follow(self._store.now_ms())
        recent_us = self._clock.now_us() - _RECENT_US
        # After an outage, the segments of that time are left to the listing of the whole store.
        since_us = max(self._recent_us, recent_us - _RECENT_US)
        self._list(f"{since_us:016}", lambda name: None)
        self._recent_us, self._failed_polls = recent_us, 0
        self._list_recent_at = started + (time.monotonic() - started) / _LISTING_FRACTION
        self._readable_until = self._list_recent_at + _SILENCE_S

    def _list_all_loop(self) -> None:
        self._polled.wait()
        while not self._closed:
            self._list_all_now.clear()
            started = time.monotonic()
            self._list_all()
            self._list_all_now.wait(max((time.monotonic() - started) / _LISTING_FRACTION, _POLL_S))

    def _list_all(self) -> None:
        """Lists the whole store. After a failure it goes on from the last name that it got."""
        started, last_names = time.monotonic(), [""]
        self._listing.begin_listing()
        while not self._closed:
            try:
                self._list(last_names[0], partial(last_names.__setitem__, 0))
            except OSError as error:
                self._note_error("list", error)
                last_names[0] *= self._store.lists_in_order
                time.sleep(_POLL_S)
                continue
            for name in self._listing.unlisted():
                self._forget(name)
            self._listed_all_at = started
            if self._listing.counts[State.UNREAD]:
                self._wake.set()
            return

    def _list(self, after: str, note_reached: Callable[[str], None]) -> None:
        objects = self._store.names(after)
        for _ in with_pauses():
            if self._closed or not (some := list(islice(objects, _NAMES_PER_STEP))):
                return
            self._listing.add(some)
            note_reached(some[-1][0])

    def _trim(self) -> bool:
        """Deletes some of the segments that must go, and returns whether any went."""
        size_bytes, age_s = self._bounds.size_bytes or math.inf, self._bounds.age_s or math.inf
        listing, now_us = self._listing, self._clock.now_us()
        due = dict(listing.first(_DELETES_PER_POLL, State.CONDEMNED))
        left_bytes, left_segments = listing.used_bytes - sum(due.values()), len(listing) - len(due)
        for name, its_bytes in listing.first(_DELETES_PER_POLL):
            is_too_old = now_us - Segment(name, 0).begun_at_us > age_s * 1e6
            if name not in due and (
                is_too_old or left_bytes > size_bytes or left_segments > MAX_SEGMENTS
            ):
                due[name] = its_bytes
                left_bytes, left_segments = left_bytes - its_bytes, left_segments - 1
        with ThreadPoolExecutor(_DELETES_AT_ONCE) as threads:
            deleted = sum(threads.map(self._delete, due))

        # The oldest go first, so a block that is still read is written anew before its turn.
        before_us = max(now_us - age_s * 1e6 / 2, 0)
        if listing.used_bytes > size_bytes * 3 / 4:
            before_us = max(before_us, listing.begun_at_us(1 / 4) - 1)
        self._rewrite_before_us = int(before_us)
        return deleted > 0

    def _delete(self, name: str) -> bool:
        if self._closed or not self.readable:
            return False
        try:
            self._store.delete(name)
        except OSError as error:
            self._note_error("delete from", error)
            return False
        self._note_progress()
        self._forget(name)
        return True

    def _index(self, segment: Segment) -> Headers | None:
        if self._closed or not self.readable:
            return None
        read = partial(self._store.read, segment.name)
        try:
            if (headers := seg.read_index(read, segment)) is None:
                with self._scanning:
                    headers = seg.scan(read, segment).whole
                self._note_damage(segment, max(segment.named_blocks - len(headers), 0))
        except FileNotFoundError:
            self._forget(segment.name)
            return None
        except OSError as error:
            self._note_error("read from", error)
            return None
        self._note_progress()
        self.counts.add(recovered_blocks=len(headers))
        return headers

    def _forget(self, name: str) -> None:
        self.counts.add(evicted_blocks=self._indexes.forget(name))

    def _note_progress(self) -> None:
        """Keeps the tier readable during a long cleanup in which the store answers."""
        if self.readable:
            self._readable_until = max(self._readable_until, time.monotonic() + _SILENCE_S)

    def _note_error(self, doing: str, error: OSError) -> None:
        self.counts.add(io_errors=1)
        self._log.warn(doing, f"cannot {doing} {self._location}: {error}")

    def _note_damage(self, segment: Segment, blocks: int) -> None:
        if blocks:
            self.counts.add(damaged_blocks=blocks)
            place = f"{segment.name} in {self._location}"
            self._log.warn("damage", f"lost {blocks} damaged block(s) of {place}")


def _segments_for(headers: Headers) -> list[tuple[bytes, list[int]]]:
    """Divides a batch into segments, and returns the head and the rows of each.

    A segment has one model, one salt and about one expiry, so that it can be deleted whole. If it
    can, it has one chain within one run, because those blocks are read together however many shards
    the cluster has.
    """
    columns = (models_of(headers["label"]), headers["salt"], headers["expires_at_ms"] // _EXPIRY_MS)
    terms = list(zip(*(column.tolist() for column in columns), strict=True))
    runs = headers["run"].tolist()
    chains: dict[bytes, list[int]] = {}
    chain_by_key: dict[bytes, list[int]] = {}
    chain: list[int] | None = None
    for row, (key, parent) in enumerate(headers[["key", "parent"]].tolist()):
        # Blocks from another shard name no parent, but a run's blocks come one after the other.
        chain = chain if parent == NO_HEAD and runs[row] else chain_by_key.get(parent)
        if not (chain and (terms[row], runs[row]) == (terms[chain[0]], runs[chain[0]])):
            chain = chains[key] = []
        chain.append(row)
        chain_by_key[key] = chain
    own, shared = [], defaultdict[tuple[int, ...], list[int]](list)
    for head, rows in chains.items():
        is_large = len(rows) >= _MIN_CHAIN_BLOCKS or headers["size"][rows].sum() >= _MIN_CHAIN_BYTES
        if is_large and head != NO_HEAD:
            own.append((head, rows))
        else:
            shared[terms[rows[0]]] += rows
    return own + [(NO_HEAD, rows) for rows in shared.values()]

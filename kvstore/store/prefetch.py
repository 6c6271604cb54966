"""Promotes blocks from the lower tiers into memory, for the gets and lookups that want them.

A fetched block waits for its reader under a lease, and is the first to be evicted once it has been
read. So a scan or a long prefix flows through a small fraction of the arena.
"""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from queue import SimpleQueue

import numpy as np

from kvstore.base.arrays import KEY, Flags
from kvstore.base.background import keep_running
from kvstore.base.labels import marks_of
from kvstore.keys import KEY_BYTES
from kvstore.store import segment as seg
from kvstore.store import views as v
from kvstore.store.catalogue import RecordRun
from kvstore.store.leases import Lease, LeasePurpose, Reservation
from kvstore.store.lower_tier import LowerTier
from kvstore.store.memory_tier import MemoryTier
from kvstore.wire.packed import some_keys, split_keys

# Gets may have an eighth of the arena in flight or waiting to be read, and so may lookups. Expected
# prompts may have four times as much, as they are wanted whole and displace only lesser blocks.
_ARENA_PER_BUDGET, _EXPECTED_BUDGETS = 8, 4
_MAX_AHEAD_BYTES_PER_GET = 256 << 20
_MAX_PREFETCHES = 16
_MAX_HELD_FETCHES = 1024
_KEYS_PER_FETCH = 512
_SHORT_GET_BYTES = 4 << 20
_HOLD_S = 5.0
_ROOM_RETRY_S = 0.01
# A get ends at a block that it has fetched this often in vain.
_MAX_TRIES = 3


class _Urgency(IntEnum):
    """Why a cursor's next fetch is wanted. A free reader serves these in order."""

    # Both are awaited. A short get goes first, because it then holds nobody up for long.
    SHORT = 0
    AWAITED = 1
    GET = 2
    LOOKUP = 3
    # Nobody has asked yet, but a prompt is expected.
    EXPECTED = 4


_URGENCIES = tuple(_Urgency)


@dataclass(eq=False)
class _Cursor:
    """How far fetching has come for one get or lookup.

    The blocks before `next` are in memory or on their way.
    """

    keys: bytes
    next: int = 0
    # The block that a get waits for. None for a lookup.
    awaited: int | None = None
    is_short: bool = False
    is_expected: bool = False
    # Wakes the get. It uses the prefetcher's lock.
    woken: threading.Condition | None = None
    # The line in which the cursor waits for a reader, if any.
    line: "_Line | None" = None
    held: set["_Fetch"] = field(default_factory=set)
    ahead_bytes: int = 0
    ended: bool = False
    # The position of a block that no tier has, or -1.
    missing_at: int = -1
    # How often the awaited block has been fetched.
    tries: int = 0

    @property
    def urgency(self) -> _Urgency:
        if self.awaited is None:
            return _Urgency.EXPECTED if self.is_expected else _Urgency.LOOKUP
        if self.next != self.awaited:
            return _Urgency.GET
        return _Urgency.SHORT if self.is_short else _Urgency.AWAITED


_Line = OrderedDict[_Cursor, None]


@dataclass(eq=False)
class _Fetch:
    """One read from a lower tier, from its launch until its blocks have been read or given up."""

    cursor: _Cursor
    tier: LowerTier
    run: RecordRun
    reservation: Reservation
    keys: list[bytes]
    lease: Lease | None = None
    held_until: float = 0.0


class Prefetcher:
    """Reads blocks from the lower tiers into the arena, on several threads for each tier.

    `TieredStore` calls `prefetch` after a lookup, and `fetch_for_get` during a read. A cursor with
    something to fetch waits in a tier's line, and goes to the back after each fetch. Only the
    front of a line is ever looked at, so a block costs the same however many gets wait.

    The lock guards all cursors, lines, fetches and byte counts. It is held while calling the memory
    tier and the catalogues, but never during I/O.
    """

    def __init__(self, memory: MemoryTier, arena: memoryview, tiers: Sequence[LowerTier]) -> None:
        # This also serves as the clock by which catalogues record a block's last use. If less than
        # an arena has been fetched since that use, plain LRU would still have the block in memory,
        # so it is not part of a scan.
        self.fetched_bytes = 0
        self._closed = False
        self._memory = memory
        self._arena = arena
        self._budget_bytes = len(arena) // _ARENA_PER_BUDGET
        self._lock = threading.Lock()
        self._lines = {tier: [_Line() for _ in _Urgency] for tier in tiers}
        self._waiters: dict[bytes, set[_Cursor]] = {}  # by the key that they await
        self._prefetches: dict[bytes, _Cursor] = {}  # by last key
        self._in_flight: set[bytes] = set()
        self._held: OrderedDict[bytes, _Fetch] = OrderedDict()  # by last key, oldest first
        self._ahead_bytes: Counter[_Urgency] = Counter()  # all gets count as GET
        self._fetches_by_tier: Counter[LowerTier] = Counter()
        self._in_flight_bytes: Counter[LowerTier] = Counter()
        self._queues: dict[LowerTier, SimpleQueue[_Fetch | None]] = {
            tier: SimpleQueue() for tier in tiers
        }
        for tier, queue in self._queues.items():
            for _ in range(tier.readers + 1):
                keep_running("read", partial(self._read_loop, queue))

    def prefetch(self, keys: bytes, is_expected: bool = False) -> None:
        """Starts to fetch blocks that are below memory, because a get is likely to follow.

        Those of an expected prompt then stay for as long as they are worth it, even unread.
        """
        with self._lock:
            self._expire()
            cursor = _Cursor(keys, is_expected=is_expected)
            self._line_up(self._prefetches.setdefault(keys[-KEY_BYTES:], cursor))
            if len(self._prefetches) > _MAX_PREFETCHES:
                self._stop(next(iter(self._prefetches.values())))
            self._launch_due()

    @contextmanager
    def fetch_for_get(
        self, keys: bytes, first: int, size_bytes: int
    ) -> Iterator[Callable[[int, float], bool]]:
        """Fetches the `size_bytes` of blocks from `first` on, for as long as the context lasts.

        Yields `wait_for(position, until)`, which returns whether that block reached memory in time.
        """
        cursor = _Cursor(keys, next=first, awaited=first, woken=threading.Condition(self._lock))
        cursor.is_short = size_bytes <= _SHORT_GET_BYTES
        try:
            with self._lock:
                self._line_up(cursor)
                self._launch_due()
            yield partial(self._await, cursor)
        finally:
            with self._lock:
                self._leave_line(cursor)
                cursor.ended = True
                for fetch in list(cursor.held):
                    self._release(self._held.pop(fetch.keys[-1]))
                self._launch_due()

    def note_read(self, keys: bytes) -> None:
        """Releases the fetched blocks that a reader has now leased, which makes room for more."""
        with self._lock:
            # A lookup keeps up with a get that passes it, or it would fetch the same blocks again.
            for lookup in self._prefetches.values():
                if some_keys(lookup.keys, lookup.next, 1) in keys:
                    self._next_absent(lookup)
            if self._held and (read := list(filter(self._held.__contains__, split_keys(keys)))):
                for key in dict.fromkeys(read):
                    self._release(self._held.pop(key))
                self._launch_due()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for tier, queue in self._queues.items():
            for _ in range(tier.readers + 1):
                queue.put(None)

    def _await(self, cursor: _Cursor, position: int, until: float) -> bool:
        assert cursor.woken
        key = some_keys(cursor.keys, position, 1)
        with self._lock:
            cursor.awaited, cursor.next = position, max(cursor.next, position)
            cursor.tries = 0
            waiters = self._waiters.setdefault(key, set())
            waiters.add(cursor)
            try:
                while (left_s := until - time.monotonic()) > 0:
                    arrived = key not in self._in_flight and self._memory.holds(key)[0]
                    if not arrived and key not in self._in_flight:
                        if cursor.tries >= _MAX_TRIES:
                            return False
                        # It failed, or was evicted, or has not had its turn.
                        cursor.next, cursor.missing_at = position, -1
                    self._line_up(cursor)
                    self._launch_due()
                    if arrived or cursor.missing_at == position:
                        return bool(arrived)
                    # Nothing tells a cursor that found no room when there is some.
                    in_line = cursor.line is not None and cursor.urgency <= _Urgency.AWAITED
                    will_be_woken = in_line or key in self._in_flight
                    cursor.woken.wait(left_s if will_be_woken else min(left_s, _ROOM_RETRY_S))
                return False
            finally:
                waiters.remove(cursor)
                if not waiters:
                    del self._waiters[key]

    def _line_up(self, cursor: _Cursor, tier: LowerTier | None = None) -> None:
        """Puts the cursor in the line for its urgency.

        It keeps its place if it is there already.
        """
        if tier is None:
            if any(cursor.line is lines[cursor.urgency] for lines in self._lines.values()):
                return
            if not (found := self._locate(cursor)):
                return
            tier = found[0]
        self._leave_line(cursor)
        cursor.line = self._lines[tier][cursor.urgency]
        cursor.line[cursor] = None

    def _leave_line(self, cursor: _Cursor) -> None:
        if cursor.line is not None:
            del cursor.line[cursor]
            cursor.line = None

    def _stop(self, lookup: _Cursor) -> None:
        self._leave_line(lookup)
        if self._prefetches.get(last_key := lookup.keys[-KEY_BYTES:]) is lookup:
            del self._prefetches[last_key]

    def _launch_due(self) -> None:
        """Gives each tier's free readers to the cursors at the front of its lines."""
        self._expire()
        while not self._closed and (due := self._next_in_line()):
            tier, cursor = due
            self._leave_line(cursor)
            urgency = cursor.urgency
            if found := self._locate(cursor):
                # Meanwhile the blocks may have moved, or another cursor may have fetched the first.
                if found[0] is not tier or cursor.urgency is not urgency:
                    self._line_up(cursor, found[0])
                elif self._launch(cursor, *found):
                    self._line_up(cursor, tier)
                    continue
            if urgency <= _Urgency.AWAITED and cursor.woken:
                cursor.woken.notify()

    def _has_free_reader(self, tier: LowerTier, urgency: _Urgency) -> bool:
        # Each tier has one more reader for short gets, which then wait only in the drive's queue.
        if urgency is _Urgency.SHORT and self._fetches_by_tier[tier] == tier.readers:
            return True
        # A tier that hangs keeps the memory reserved for its reads, so each tier's is limited.
        has_room = self._in_flight_bytes[tier] <= len(self._arena) // 4
        return has_room and self._fetches_by_tier[tier] < tier.readers

    def _next_in_line(self) -> tuple[LowerTier, _Cursor] | None:
        for tier, lines in self._lines.items():
            for urgency, line in zip(_URGENCIES, lines, strict=True):
                if not (line and self._has_free_reader(tier, urgency)):
                    continue
                if urgency <= _Urgency.AWAITED or self._may_read_ahead(urgency):
                    return tier, next(iter(line))
        return None

    def _may_read_ahead(self, urgency: _Urgency) -> bool:
        budgets = _EXPECTED_BUDGETS if urgency is _Urgency.EXPECTED else 1
        within_budget = self._ahead_bytes[urgency] < budgets * self._budget_bytes
        has_room = within_budget or self._memory.free_bytes > self._budget_bytes
        return has_room and len(self._held) < _MAX_HELD_FETCHES

    def _locate(self, cursor: _Cursor) -> tuple[LowerTier, RecordRun] | None:
        """Finds the cursor's next fetch. Returns None if it has none for now."""
        if cursor.urgency is _Urgency.GET and cursor.ahead_bytes >= _MAX_AHEAD_BYTES_PER_GET:
            return None
        if cursor.missing_at != cursor.next and (keys := self._next_absent(cursor)):
            for tier in self._lines:
                max_bytes = min(tier.read_bytes, self._budget_bytes // 4)
                if tier.readable and (
                    run := tier.catalogue.locate(keys, max_bytes, tier.gap_bytes)
                ):
                    if seg.sizes_of(run.headers)[0] <= self._memory.capacity_bytes:
                        return tier, run
                    break
            cursor.missing_at = cursor.next
        if cursor.awaited is None:
            self._stop(cursor)
        return None

    def _launch(self, cursor: _Cursor, tier: LowerTier, run: RecordRun) -> bool:
        """Starts a fetch, and returns whether there was room for it in memory."""
        keys, sizes = run.headers["key"].tobytes(), seg.sizes_of(run.headers)
        needed_now = cursor.next == cursor.awaited
        revocable = (
            LeasePurpose.PREFETCH | LeasePurpose.WRITE_BEHIND if needed_now else LeasePurpose.CLIENT
        )
        if not (reservation := self._memory.begin_promotion(keys, sizes, revocable)):
            return False
        count = len(reservation.slots)
        run = RecordRun(run.segment, run.headers[:count], run.used_at[:count])
        reservation.marks = marks_of(run.headers)
        cursor.tries += needed_now
        fetch = _Fetch(cursor, tier, run, reservation, split_keys(some_keys(keys, 0, count)))
        is_unbroken = some_keys(cursor.keys, cursor.next, count) == some_keys(keys, 0, count)
        cursor.next += count if is_unbroken else 1
        self._in_flight.update(fetch.keys)
        self._count_in_flight(fetch, +1)
        self._count_ahead(fetch, +1)
        self._queues[tier].put(fetch)
        return True

    def _next_absent(self, cursor: _Cursor) -> bytes:
        """Moves on to the next blocks that are neither in memory nor on their way."""
        while keys := some_keys(cursor.keys, cursor.next, _KEYS_PER_FETCH):
            present = self._memory.holds(keys)
            if self._in_flight and not self._in_flight.isdisjoint(listed := split_keys(keys)):
                present |= np.array([key in self._in_flight for key in listed])
            first = len(present) if present.all() else int(present.argmin())
            cursor.next += first
            if first < len(present):
                return np.frombuffer(keys, KEY)[~present].tobytes()
        return b""

    def _read_loop(self, queue: SimpleQueue[_Fetch | None]) -> None:
        while fetch := queue.get():
            sizes = seg.sizes_of(fetch.run.headers).tolist()
            intact = np.zeros(len(sizes), np.bool_)
            try:
                blocks = list(v.split(v.at(self._arena, fetch.reservation.extents), sizes))
                intact = fetch.tier.read(fetch.run, blocks)
            finally:
                self._publish(fetch, intact)

    def _publish(self, fetch: _Fetch, intact: Flags) -> None:
        size_bytes = int(seg.sizes_of(fetch.run.headers)[intact].sum())
        fetch.tier.counts.add(read_blocks=int(intact.sum()), read_bytes=size_bytes)
        with self._lock:
            self.fetched_bytes += size_bytes
            cold = self.fetched_bytes - fetch.run.used_at > len(self._arena)
            cold &= not fetch.cursor.is_expected
            fetch.lease = self._memory.finish_promotion(fetch.reservation, intact, cold, _HOLD_S)
            if fetch.cursor.is_expected:
                self._memory.touch(fetch.reservation.keys, is_use=False)
                self._memory.count(prefetched_blocks=len(fetch.lease.slots))
            self._finish(fetch)
            self._launch_due()
            for key in self._waiters.keys() & fetch.keys:
                for cursor in self._waiters[key]:
                    assert cursor.woken
                    cursor.woken.notify()

    def _finish(self, fetch: _Fetch) -> None:
        self._in_flight.difference_update(fetch.keys)
        self._count_in_flight(fetch, -1)
        if earlier := self._held.pop(fetch.keys[-1], None):
            self._release(earlier)
        if fetch.cursor.ended:
            self._release(fetch)
        else:
            fetch.held_until = time.monotonic() + _HOLD_S
            self._held[fetch.keys[-1]] = fetch
            fetch.cursor.held.add(fetch)

    def _expire(self) -> None:
        now = time.monotonic()
        while self._held and self._held[key := next(iter(self._held))].held_until < now:
            fetch = self._held.pop(key)
            self._release(fetch)
            if fetch.cursor.awaited is None:
                self._stop(fetch.cursor)  # No get has followed.

    def _release(self, fetch: _Fetch) -> None:
        assert fetch.lease
        self._memory.end_lease(fetch.lease)
        fetch.cursor.held.discard(fetch)
        self._count_ahead(fetch, -1)

    def _count_in_flight(self, fetch: _Fetch, sign: int) -> None:
        self._fetches_by_tier[fetch.tier] += sign
        self._in_flight_bytes[fetch.tier] += sign * fetch.reservation.payload_bytes

    def _count_ahead(self, fetch: _Fetch, sign: int) -> None:
        cursor, size_bytes = fetch.cursor, sign * fetch.reservation.payload_bytes
        cursor.ahead_bytes += size_bytes
        self._ahead_bytes[max(cursor.urgency, _Urgency.GET)] += size_bytes

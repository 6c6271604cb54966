"""Promotes blocks from the lower tiers into memory, for the gets and lookups that want them.

A fetched block waits for its reader under a lease, and is the first to be evicted once it has been
read. So a scan or a long prefix flows through a small fraction of the arena.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import numpy as np

from kvstore.keys import KEY_BYTES
from kvstore.store import segment as seg
from kvstore.store import views as v
from kvstore.store.catalogue import RecordRun
from kvstore.store.leases import Lease, LeasePurpose, Reservation
from kvstore.store.lower_tier import LowerTier
from kvstore.store.memory_tier import MemoryTier
from kvstore.wire.packed import some_keys, split_keys

# Gets may have an eighth of the arena in flight or waiting to be read, and so may lookups.
_ARENA_PER_BUDGET = 8
_MAX_AHEAD_BYTES_PER_GET = 256 << 20
_MAX_PREFETCHES = 16
_MAX_HELD_FETCHES = 1024
_KEYS_PER_FETCH = 512
_HOLD_S = 5.0
_ROOM_RETRY_S = 0.01


@dataclass(eq=False)
class _Cursor:
    """How far fetching has come for one get or lookup.

    The blocks before `next` are in memory or on their way.
    """

    keys: bytes
    next: int = 0
    # The block that a get waits for. None for a lookup.
    awaited: int | None = None
    fetches: int = 0
    ahead_bytes: int = 0
    ended: bool = False
    # The position of a block that no tier has, or -1.
    missing_at: int = -1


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

    `TieredStore` calls `prefetch` after a lookup, and `fetch_for_get` during a read. The condition
    `_changed` guards all cursors, fetches and byte counts. It is held while calling the memory tier
    and the catalogues, but never during I/O.
    """

    def __init__(self, memory: MemoryTier, arena: memoryview, tiers: Sequence[LowerTier]) -> None:
        # This also serves as the clock by which catalogues record a block's last use. If less than
        # an arena has been fetched since that use, plain LRU would still have the block in memory,
        # so it is not part of a scan.
        self.fetched_bytes = 0
        self._memory = memory
        self._arena = arena
        self._budget_bytes = len(arena) // _ARENA_PER_BUDGET
        self._changed = threading.Condition(threading.Lock())
        self._gets: list[_Cursor] = []
        self._prefetches: dict[bytes, _Cursor] = {}  # by last key
        self._in_flight: set[bytes] = set()
        self._held: dict[bytes, _Fetch] = {}  # by last key, oldest first
        self._ahead_bytes: Counter[bool] = Counter()  # by whether it is for a get
        self._fetches_by_tier: Counter[LowerTier] = Counter()
        self._in_flight_bytes: Counter[LowerTier] = Counter()
        self._queues: dict[LowerTier, SimpleQueue[_Fetch | None]] = {
            tier: SimpleQueue() for tier in tiers
        }
        for tier, queue in self._queues.items():
            for _ in range(tier.readers):
                threading.Thread(
                    target=self._read_loop, args=(queue,), name="kvstore-read", daemon=True
                ).start()

    def prefetch(self, keys: bytes) -> None:
        """Starts to fetch blocks that a lookup found below memory, since a get is likely to
        follow.
        """
        with self._changed:
            self._expire()
            self._prefetches.setdefault(keys[-KEY_BYTES:], _Cursor(keys))
            if len(self._prefetches) > _MAX_PREFETCHES:
                del self._prefetches[next(iter(self._prefetches))]
            self._launch_all()

    @contextmanager
    def fetch_for_get(self, keys: bytes, first: int) -> Iterator[Callable[[int, float], bool]]:
        """Fetches the blocks from position `first` on, for as long as the context lasts.

        Yields `wait_for(position, until)`, which returns whether that block reached memory in time.
        """
        cursor = _Cursor(keys, next=first, awaited=first)
        try:
            with self._changed:
                self._gets.append(cursor)
                self._launch_all()
            yield partial(self._await, cursor)
        finally:
            with self._changed:
                self._gets.remove(cursor)
                cursor.ended = True
                if cursor.fetches:
                    for key in [key for key, held in self._held.items() if held.cursor is cursor]:
                        self._release(self._held.pop(key))

    def note_read(self, keys: bytes) -> None:
        """Releases the fetched blocks that a reader has now leased, which makes room for more."""
        with self._changed:
            if self._held and (read := self._held.keys() & split_keys(keys)):
                for key in read:
                    self._release(self._held.pop(key))
                self._launch_all()

    def close(self) -> None:
        for tier, queue in self._queues.items():
            for _ in range(tier.readers):
                queue.put(None)

    def _await(self, cursor: _Cursor, position: int, until: float) -> bool:
        key = some_keys(cursor.keys, position, 1)
        with self._changed:
            cursor.awaited = position
            self._launch_all()  # the last window has just made room
            while (left_s := until - time.monotonic()) > 0:
                if key not in self._in_flight:
                    if self._memory.holds(key)[0]:
                        return True
                    # It failed, or was evicted, or has not had its turn.
                    cursor.next, cursor.missing_at = position, -1
                    self._launch(cursor)
                    if cursor.missing_at == position:
                        return False
                self._changed.wait(left_s if key in self._in_flight else min(left_s, _ROOM_RETRY_S))
            return False

    def _launch_all(self) -> None:
        self._expire()
        for cursor in self._gets:
            while self._launch(cursor):
                pass
        for last_key, cursor in list(self._prefetches.items()):
            while self._launch(cursor):
                pass
            if cursor.missing_at >= 0 or cursor.next * KEY_BYTES == len(cursor.keys):
                del self._prefetches[last_key]

    def _launch(self, cursor: _Cursor) -> bool:
        """Starts the cursor's next fetch if the limits allow it, and returns whether it did."""
        for_get = cursor.awaited is not None
        # A prefetch keeps up with a get that passes it, or it would fetch the same blocks again.
        if (for_get and not self._may_fetch(cursor)) or not (keys := self._next_absent(cursor)):
            return False
        if not self._may_fetch(cursor):
            return False
        for tier in self._queues:
            max_bytes = min(tier.read_bytes, self._budget_bytes // 4)
            if tier.readable and (run := tier.catalogue.locate(keys, max_bytes)):
                break
        else:
            cursor.missing_at = cursor.next
            return False
        sizes = seg.sizes_of(run.headers)
        if sizes[0] > self._memory.capacity_bytes:
            cursor.missing_at = cursor.next
            return False
        # A tier that hangs keeps the memory reserved for its reads, so each tier's is limited.
        if (
            self._fetches_by_tier[tier] >= tier.readers
            or self._in_flight_bytes[tier] > len(self._arena) // 4
        ):
            return False

        needed_now = cursor.next == cursor.awaited
        revocable = (
            LeasePurpose.PREFETCH | LeasePurpose.WRITE_BEHIND if needed_now else LeasePurpose.CLIENT
        )
        if not (
            reservation := self._memory.begin_promotion(
                run.headers["key"].tobytes(), sizes, revocable
            )
        ):
            return False
        count = len(reservation.slots)
        run = RecordRun(run.segment, run.headers[:count], run.used_at[:count])
        reservation.labels = run.headers["label"]
        fetch = _Fetch(cursor, tier, run, reservation, split_keys(some_keys(keys, 0, count)))
        cursor.next += count
        self._in_flight.update(fetch.keys)
        self._count_in_flight(fetch, +1)
        self._count_ahead(fetch, +1)
        self._queues[tier].put(fetch)
        return True

    def _may_fetch(self, cursor: _Cursor) -> bool:
        if cursor.missing_at == cursor.next:
            return False
        if cursor.next == cursor.awaited:
            return True
        if len(self._held) >= _MAX_HELD_FETCHES:
            return False
        for_get = cursor.awaited is not None
        if for_get and cursor.ahead_bytes >= _MAX_AHEAD_BYTES_PER_GET:
            return False
        within_budget = self._ahead_bytes[for_get] < self._budget_bytes
        return within_budget or self._memory.free_bytes > self._budget_bytes

    def _next_absent(self, cursor: _Cursor) -> bytes:
        """Moves on to the next blocks that are neither in memory nor on their way."""
        while keys := some_keys(cursor.keys, cursor.next, _KEYS_PER_FETCH):
            present = self._memory.holds(keys)
            if self._in_flight:
                present |= np.array([key in self._in_flight for key in split_keys(keys)])
            first = len(present) if present.all() else int(present.argmin())
            cursor.next += first
            if first < len(present):
                return some_keys(keys, first, int(np.append(present[first:], True).argmax()))
        return b""

    def _read_loop(self, queue: SimpleQueue[_Fetch | None]) -> None:
        while fetch := queue.get():
            run, reservation = fetch.run, fetch.reservation
            sizes = seg.sizes_of(run.headers)
            blocks = list(v.split(v.at(self._arena, reservation.extents), sizes.tolist()))
            intact = fetch.tier.read(run, blocks)
            size_bytes = int(sizes[intact].sum())
            fetch.tier.counts.add(read_blocks=int(intact.sum()), read_bytes=size_bytes)
            with self._changed:
                self.fetched_bytes += size_bytes
                cold = self.fetched_bytes - run.used_at > len(self._arena)
                fetch.lease = self._memory.finish_promotion(reservation, intact, cold, _HOLD_S)
                self._finish(fetch)
                self._launch_all()
                self._changed.notify_all()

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

    def _expire(self) -> None:
        now = time.monotonic()
        while self._held and self._held[key := next(iter(self._held))].held_until < now:
            fetch = self._held.pop(key)
            self._release(fetch)
            if self._prefetches.get(last_key := fetch.cursor.keys[-KEY_BYTES:]) is fetch.cursor:
                del self._prefetches[last_key]  # no get has followed

    def _release(self, fetch: _Fetch) -> None:
        assert fetch.lease
        self._memory.end_lease(fetch.lease)
        self._count_ahead(fetch, -1)

    def _count_in_flight(self, fetch: _Fetch, sign: int) -> None:
        self._fetches_by_tier[fetch.tier] += sign
        self._in_flight_bytes[fetch.tier] += sign * fetch.reservation.payload_bytes

    def _count_ahead(self, fetch: _Fetch, sign: int) -> None:
        cursor, size_bytes = fetch.cursor, sign * fetch.reservation.payload_bytes
        cursor.fetches += sign
        cursor.ahead_bytes += size_bytes
        self._ahead_bytes[cursor.awaited is not None] += size_bytes

"""Fetches blocks from the lower tiers into memory, ahead of the gets and after the lookups.

A fetched block waits for its reader under a lease, and is the first to go once it has been read.
So a scan or a long prefix flows through a small share of the arena.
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
from kvstore.store.catalogue import Run
from kvstore.store.leases import Lease, Purpose, Reservation
from kvstore.store.lower_tier import LowerTier
from kvstore.store.memory_tier import MemoryTier
from kvstore.wire.packed import some_keys, split_keys

# Of the arena: what gets may have on its way or waiting, and as much again for lookups.
_AHEAD_SHARE = 8
_MOST_AHEAD_BYTES_PER_GET = 256 << 20
_MOST_PREFETCHES = 16
_MOST_FLIGHTS = 1024
_KEYS_PER_FLIGHT = 512
_HOLD_S = 5.0
_ROOM_RETRY_S = 0.01


@dataclass(eq=False)
class _Cursor:
    """One get or lookup. Blocks before `next` are in memory or on their way."""

    keys: bytes
    next: int = 0
    # The block that a get waits for. None for a lookup.
    awaited: int | None = None
    flights: int = 0
    ahead_bytes: int = 0
    ended: bool = False
    stuck_at: int = -1  # a block that no tier has


@dataclass(eq=False)
class _Flight:
    cursor: _Cursor
    tier: LowerTier
    run: Run
    reservation: Reservation
    keys: list[bytes]
    lease: Lease | None = None
    held_until: float = 0.0


class Prefetcher:
    def __init__(self, pool: MemoryTier, arena: memoryview, tiers: Sequence[LowerTier]) -> None:
        # The clock of a block's last use. If less than an arena has been fetched since then, the
        # block would still be in memory under plain LRU, so it is no part of a scan.
        self.fetched_bytes = 0
        self._pool = pool
        self._arena = arena
        self._share_bytes = len(arena) // _AHEAD_SHARE
        self._changed = threading.Condition(threading.Lock())
        self._gets: list[_Cursor] = []
        self._prefetches: dict[bytes, _Cursor] = {}  # by last key
        self._flying: set[bytes] = set()
        self._held: dict[bytes, _Flight] = {}  # by last key, oldest first
        self._ahead_bytes: Counter[bool] = Counter()  # by whether it is for a get
        self._flights: Counter[LowerTier] = Counter()
        self._flying_bytes: Counter[LowerTier] = Counter()
        self._queues: dict[LowerTier, SimpleQueue[_Flight | None]] = {
            tier: SimpleQueue() for tier in tiers
        }
        for tier, queue in self._queues.items():
            for _ in range(tier.readers):
                threading.Thread(
                    target=self._work, args=(queue,), name="kvstore-read", daemon=True
                ).start()

    def prefetch(self, keys: bytes) -> None:
        with self._changed:
            self._expire()
            self._prefetches.setdefault(keys[-KEY_BYTES:], _Cursor(keys))
            if len(self._prefetches) > _MOST_PREFETCHES:
                del self._prefetches[next(iter(self._prefetches))]
            self._launch_all()

    @contextmanager
    def following(self, keys: bytes, first: int) -> Iterator[Callable[[int, float], bool]]:
        """Yields a function that waits, until a time, for the block at a position to arrive."""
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
                if cursor.flights:
                    for key in [key for key, held in self._held.items() if held.cursor is cursor]:
                        self._retire(self._held.pop(key))

    def note_read(self, keys: bytes) -> None:
        with self._changed:
            if self._held and (read := self._held.keys() & split_keys(keys)):
                for key in read:
                    self._retire(self._held.pop(key))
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
                if key not in self._flying:
                    if self._pool.holds(key)[0]:
                        return True
                    # It failed, or was evicted, or has not had its turn.
                    cursor.next, cursor.stuck_at = position, -1
                    self._launch(cursor)
                    if cursor.stuck_at == position:
                        return False
                self._changed.wait(left_s if key in self._flying else min(left_s, _ROOM_RETRY_S))
            return False

    def _launch_all(self) -> None:
        self._expire()
        for cursor in self._gets:
            while self._launch(cursor):
                pass
        for last_key, cursor in list(self._prefetches.items()):
            while self._launch(cursor):
                pass
            if cursor.stuck_at >= 0 or cursor.next * KEY_BYTES == len(cursor.keys):
                del self._prefetches[last_key]

    def _launch(self, cursor: _Cursor) -> bool:
        for_get = cursor.awaited is not None
        # A prefetch keeps up with a get that passes it, or it would fetch the same blocks again.
        if (for_get and not self._may_fetch(cursor)) or not (keys := self._next_absent(cursor)):
            return False
        if not self._may_fetch(cursor):
            return False
        for tier in self._queues:
            most_bytes = min(tier.read_bytes, self._share_bytes // 4)
            if tier.readable and (run := tier.catalogue.locate(keys, most_bytes)):
                break
        else:
            cursor.stuck_at = cursor.next
            return False
        sizes = seg.sizes_of(run.headers)
        if sizes[0] > self._pool.capacity_bytes:
            cursor.stuck_at = cursor.next
            return False
        # A tier that hangs keeps the room of its flights, and must leave some to the others.
        if self._flights[tier] >= tier.readers or self._flying_bytes[tier] > len(self._arena) // 4:
            return False

        needed_now = cursor.next == cursor.awaited
        giving_way = Purpose.READ_AHEAD | Purpose.WRITE_BEHIND if needed_now else Purpose.CLIENT
        if not (
            reservation := self._pool.begin_promotion(
                run.headers["key"].tobytes(), sizes, giving_way
            )
        ):
            return False
        count = len(reservation.slots)
        run = Run(run.segment, run.headers[:count], run.used_at[:count])
        reservation.labels = run.headers["label"]
        flight = _Flight(cursor, tier, run, reservation, split_keys(some_keys(keys, 0, count)))
        cursor.next += count
        self._flying.update(flight.keys)
        self._count_flying(flight, +1)
        self._count_ahead(flight, +1)
        self._queues[tier].put(flight)
        return True

    def _may_fetch(self, cursor: _Cursor) -> bool:
        if cursor.stuck_at == cursor.next:
            return False
        if cursor.next == cursor.awaited:
            return True
        if len(self._held) >= _MOST_FLIGHTS:
            return False
        for_get = cursor.awaited is not None
        if for_get and cursor.ahead_bytes >= _MOST_AHEAD_BYTES_PER_GET:
            return False
        within_share = self._ahead_bytes[for_get] < self._share_bytes
        return within_share or self._pool.free_bytes > self._share_bytes

    def _next_absent(self, cursor: _Cursor) -> bytes:
        """Moves on to the next blocks that are neither in memory nor on their way."""
        while keys := some_keys(cursor.keys, cursor.next, _KEYS_PER_FLIGHT):
            present = self._pool.holds(keys)
            if self._flying:
                present |= np.array([key in self._flying for key in split_keys(keys)])
            first = len(present) if present.all() else int(present.argmin())
            cursor.next += first
            if first < len(present):
                return some_keys(keys, first, int(np.append(present[first:], True).argmax()))
        return b""

    def _work(self, queue: SimpleQueue[_Flight | None]) -> None:
        while flight := queue.get():
            run, reservation = flight.run, flight.reservation
            sizes = seg.sizes_of(run.headers)
            blocks = list(v.split(v.at(self._arena, reservation.extents), sizes.tolist()))
            whole = flight.tier.read(run, blocks)
            size_bytes = int(sizes[whole].sum())
            flight.tier.counts.add(read_blocks=int(whole.sum()), read_bytes=size_bytes)
            with self._changed:
                self.fetched_bytes += size_bytes
                cold = self.fetched_bytes - run.used_at > len(self._arena)
                flight.lease = self._pool.finish_promotion(reservation, whole, cold, _HOLD_S)
                self._land(flight)
                self._launch_all()
                self._changed.notify_all()

    def _land(self, flight: _Flight) -> None:
        self._flying.difference_update(flight.keys)
        self._count_flying(flight, -1)
        if earlier := self._held.pop(flight.keys[-1], None):
            self._retire(earlier)
        if flight.cursor.ended:
            self._retire(flight)
        else:
            flight.held_until = time.monotonic() + _HOLD_S
            self._held[flight.keys[-1]] = flight

    def _expire(self) -> None:
        now = time.monotonic()
        while self._held and self._held[key := next(iter(self._held))].held_until < now:
            flight = self._held.pop(key)
            self._retire(flight)
            if self._prefetches.get(last_key := flight.cursor.keys[-KEY_BYTES:]) is flight.cursor:
                del self._prefetches[last_key]  # no get has followed

    def _retire(self, flight: _Flight) -> None:
        assert flight.lease
        self._pool.end(flight.lease)
        self._count_ahead(flight, -1)

    def _count_flying(self, flight: _Flight, sign: int) -> None:
        self._flights[flight.tier] += sign
        self._flying_bytes[flight.tier] += sign * flight.reservation.payload_bytes

    def _count_ahead(self, flight: _Flight, sign: int) -> None:
        cursor, size_bytes = flight.cursor, sign * flight.reservation.payload_bytes
        cursor.flights += sign
        cursor.ahead_bytes += size_bytes
        self._ahead_bytes[cursor.awaited is not None] += size_bytes

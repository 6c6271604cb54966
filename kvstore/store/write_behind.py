"""Writes blocks from memory to a lower tier in the background, oldest first."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.base.background import keep_running
from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.store import segment as seg
from kvstore.store import views as v
from kvstore.store.block_copies import copy_blocks
from kvstore.store.leases import LeasedRead
from kvstore.store.lower_tier import LowerTier, WriteOutcome
from kvstore.store.memory_tier import MemoryTier
from kvstore.store.segment import EXPENDABLE, HEADER, Headers
from kvstore.wire import shard_pb2 as pb

MAX_BACKLOG_BLOCKS = MAX_KEYS_PER_CALL
_BLOCKS_PER_WRITE = 512
_LEASE_S = 10.0
_RETRY_S = 0.05
_FINAL_WRITE_WAIT_S = 2.0


class _Batch(NamedTuple):
    """The blocks that one writer thread has taken from the backlog."""

    keys: list[bytes]
    # These two cover only the blocks that the tier still wants.
    headers: Headers
    # Only the first lower tier writes straight from the arena, under this lease. A slower tier
    # writes copies, so that it pins no memory.
    read: LeasedRead | None


class WriteBehind:
    """The backlog of blocks to write to one lower tier, and the threads that write them.

    `TieredStore` adds keys after each commit. A put does not wait for the write, and may evict a
    block that is still in the backlog, which is then counted as dropped. The lock guards the
    backlog and the keys that are being written, and is not held during I/O.
    """

    def __init__(
        self, memory: MemoryTier, arena: memoryview, tier: LowerTier, above: Sequence[LowerTier]
    ) -> None:
        """`above` are the tiers between this one and memory."""
        self.tier = tier
        self.finished_writes = 0
        self._memory = memory
        self._arena = arena
        self._above = above
        self._write_bytes = min(tier.write_bytes, len(arena) // (2 * tier.writers))
        self._lock = threading.Lock()
        self._added, self._write_finished = (threading.Condition(self._lock) for _ in range(2))
        self._backlog: deque[tuple[bytes, bytes, int]] = deque()  # key, parent, size
        self._backlog_bytes = 0
        self._backlog_since = 0.0
        # The keys that are in the backlog or are being written.
        self._pending: set[bytes] = set()
        self._expendable: set[bytes] = set()
        self._ending = self._ended = False
        for _ in range(tier.writers):
            keep_running("write", self._write_loop)

    def add(
        self,
        keys: NDArray[np.void],
        parents: NDArray[np.void],
        sizes: Numbers,
        expendable: Flags | None = None,
    ) -> None:
        """An `expendable` block is written, but is the first to go unless it is read."""
        with self._lock:
            if not self._ending:
                room = max(MAX_BACKLOG_BLOCKS - len(self._backlog), 0)
                self._queue(keys[:room], parents[:room], sizes[:room])
                if expendable is not None:
                    self._expendable.update(keys[:room][expendable[:room]].tolist())
                if len(keys) > room:
                    self.tier.counts.add(dropped_blocks=len(keys) - room)

    def add_last(self, keys: bytes, sizes: Numbers) -> None:
        """Queues the blocks that the tier still lacks, as the shard stops.

        `add` then does nothing.
        """
        lacking = self.tier.catalogue.sizes(keys) == 0
        last = np.frombuffer(keys, KEY)[lacking]
        with self._lock:
            self._ending = True
            self._queue(last, np.zeros_like(last), sizes[lacking])

    def await_write(self, finished_writes: int, until: float) -> bool:
        """Waits for a write to end after `finished_writes` was read, and returns whether one did.

        It returns at once if there is nothing to write.
        """
        with self._lock:
            self._write_finished.wait_for(
                lambda: self.finished_writes != finished_writes or self._is_idle(),
                until - time.monotonic(),
            )
            return self.finished_writes != finished_writes and time.monotonic() < until

    def await_end(self) -> None:
        """Waits until all is written or the tier has refused for a while, and stops the threads."""
        with self._lock:
            while not self._is_idle():
                if not self._write_finished.wait(_FINAL_WRITE_WAIT_S) and not self.tier.writable:
                    break
            self._ended = True
            self._added.notify_all()

    def status(self) -> pb.TierStatus:
        # Read first, so that a backlog of 0 comes with counts that are final.
        with self._lock:
            backlog_blocks = len(self._pending)
        status = self.tier.status()
        status.backlog_blocks = backlog_blocks
        return status

    def _is_idle(self) -> bool:
        return not self._pending

    def _queue(self, keys: NDArray[np.void], parents: NDArray[np.void], sizes: Numbers) -> None:
        backlog = self._backlog
        if not backlog:
            self._backlog_since = time.monotonic()
        for key, parent, size in zip(keys.tolist(), parents.tolist(), sizes.tolist(), strict=True):
            if key not in self._pending:
                self._pending.add(key)
                backlog.append((key, parent, size))
                self._backlog_bytes += size
        self._added.notify()

    def _write_loop(self) -> None:
        while batch := self._next_batch():
            retry = np.zeros(0, HEADER)
            try:
                retry = self._write(batch)
                while len(retry) and not (self.tier.writable or self._ended):
                    time.sleep(_RETRY_S)
            finally:
                if batch.read:
                    self._memory.end_lease(batch.read.lease)
                self._finish(batch.keys, retry)

    def _next_batch(self) -> _Batch | None:
        with self._lock:
            while not self._ended and ((wait_s := self._linger_s()) is None or wait_s > 0):
                self._added.wait(wait_s)
            if self._ended:
                return None
            keys: list[bytes] = []
            parents, size_bytes = [], 0
            while self._backlog and len(keys) < _BLOCKS_PER_WRITE:
                key, parent, size = self._backlog[0]
                if keys and size_bytes + size > self._write_bytes:
                    break
                self._backlog.popleft()
                keys.append(key)
                parents.append(parent)
                size_bytes += size
            self._backlog_bytes -= size_bytes
            if self._backlog:
                self._added.notify()

            headers = np.zeros(len(keys), HEADER)
            headers["key"] = np.frombuffer(b"".join(keys), KEY)
            headers["parent"] = np.frombuffer(b"".join(parents), KEY)
            if self._expendable:
                headers["flags"] = [EXPENDABLE * (key in self._expendable) for key in keys]
            headers = headers[self.tier.wants(headers["key"].tobytes())]
            # Announcing and leasing under the lock keeps batches in order, so parents come first.
            self.tier.expect(headers)
            read = None if self._above else self._memory.lease_for_copy(headers, _LEASE_S)
            return _Batch(keys, headers, read)

    def _linger_s(self) -> float | None:
        if not self._backlog:
            return None
        full = self._backlog_bytes >= self._write_bytes or len(self._backlog) >= _BLOCKS_PER_WRITE
        if full or self._ending:
            return 0
        return self._backlog_since + self.tier.linger_s - time.monotonic()

    def _write(self, batch: _Batch) -> Headers:
        """Writes a batch, and returns the headers of the blocks that are worth another try."""
        headers, read = batch.headers, batch.read
        if read:
            headers = headers[headers["size"] != 0]
            blocks = list(v.split(v.at(self._arena, read.extents), headers["size"].tolist()))
        else:
            headers, blocks = copy_blocks(self._memory, self._arena, self._above, headers)
        self.tier.counts.add(dropped_blocks=len(batch.headers) - len(headers))
        outcome = WriteOutcome.GIVEN_UP
        if blocks:
            outcome = self.tier.write(
                headers, blocks, lambda: not read or self._memory.is_valid(read.lease)
            )
        if outcome is WriteOutcome.WRITTEN:
            size_bytes = int(headers["size"].sum())
            self.tier.counts.add(written_blocks=len(headers), written_bytes=size_bytes)
        if read:
            self._memory.end_lease(read.lease)
            keys = b"".join(batch.keys)
            self._memory.detach(
                np.frombuffer(keys, KEY)[self.tier.catalogue.sizes(keys) != 0].tobytes()
            )
        return headers if outcome is WriteOutcome.TRY_AGAIN else np.zeros(0, HEADER)

    def _finish(self, keys: list[bytes], retry: Headers) -> None:
        with self._lock:
            self._pending.difference_update(keys)
            self._expendable.difference_update(keys)
            self._queue(retry["key"], retry["parent"], seg.sizes_of(retry))
            self._backlog.rotate(len(retry))  # They keep their place at the front.
            self.finished_writes += 1
            self._write_finished.notify_all()

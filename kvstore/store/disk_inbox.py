"""Takes blocks from other shards straight to the disk, so that they displace nothing in memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.store import views as v
from kvstore.store.disk.tier import DiskTier
from kvstore.store.lower_tier import WriteOutcome
from kvstore.store.segment import EXPENDABLE, Headers, sizes_of
from kvstore.store.tiered_store import TieredStore
from kvstore.wire import shard_pb2 as pb

_BLOCKS_PER_WRITE = 512


class Delivery(NamedTuple):
    """The offered blocks that the disk will take in one write, and a buffer for their payload."""

    positions: Numbers
    headers: Headers
    payload: memoryview
    # More of the offered blocks are missing, and would be taken in another write.
    more: bool


class DiskInbox:
    """Receives spare copies and handed-off blocks for one tenant's disk.

    A session calls `accept`, fills the payload and calls `write`. The buffers lie outside the
    arena, and a semaphore allows only as many as the disk has writers.
    """

    def __init__(self, store: TieredStore, disk: DiskTier) -> None:
        self._store = store
        self._disk = disk
        self._buffers = threading.Semaphore(disk.writers)

    @contextmanager
    def accept(
        self, offered: Headers, destination: "pb.Destination.ValueType", max_wait_s: float
    ) -> Iterator[Delivery | None]:
        """Yields None if no block is missing, or if the disk cannot or must not take any."""
        disk = self._disk
        missing = (~self._store.holds(offered["key"].tobytes())).nonzero()[0]
        sizes = sizes_of(offered)[missing[:_BLOCKS_PER_WRITE]]
        is_welcome = disk.writable and (destination == pb.DISK or disk.has_free_room)
        is_readable = len(missing) and sizes[0] <= self._store.memory.capacity_bytes
        if not (is_welcome and is_readable and self._buffers.acquire(timeout=max_wait_s)):
            yield None
            return
        try:
            count = max(int(sizes.cumsum().searchsorted(disk.write_bytes, "right")), 1)
            headers = offered[missing[:count]]
            headers["flags"] = EXPENDABLE * (destination == pb.FREE_DISK_EXPENDABLE)
            payload = v.page_buffer(int(np.sum(sizes[:count])))
            yield Delivery(missing[:count], headers, payload, count < len(missing))
        finally:
            self._buffers.release()

    def write(self, delivery: Delivery) -> None:
        disk, headers = self._disk, delivery.headers
        blocks = list(v.split([delivery.payload], headers["size"].tolist()))
        disk.expect(headers)
        if disk.write(headers, blocks, lambda: True) is WriteOutcome.WRITTEN:
            disk.counts.add(written_blocks=len(headers), written_bytes=len(delivery.payload))

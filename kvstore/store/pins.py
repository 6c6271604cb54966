"""Keeps pinned blocks from eviction: on the disk if they are there, and otherwise in memory."""

import threading
from collections.abc import Callable

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers, widened
from kvstore.base.background import in_steps
from kvstore.base.labels import Clock
from kvstore.base.limits import MAX_PIN_S
from kvstore.store.disk.tier import DiskTier
from kvstore.store.memory_tier import MemoryTier
from kvstore.store.pin_table import PinTable
from kvstore.store.small_files import load_file, save_file
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.packed import leading, split_keys

PINS_FILE = "kvstore-pins"
# Pins may take this share of the disk, or of memory while they are not on a disk.
_PINNED_SHARE = 0.5
_MAX_PINS, _MAX_PINNED_BLOCKS = 1 << 16, 1 << 22


class Pins:
    """One tenant's pins on this shard. Sessions call `pin` and `unpin`, and a thread calls `tend`.

    The lock guards the table, and is held while calling the tiers. Lookups never need it.
    """

    def __init__(
        self,
        memory: MemoryTier,
        disk: DiskTier | None,
        clock: Clock,
        write_to_disk: Callable[[np.ndarray, Numbers], None],
    ) -> None:
        # This is set when `tend` has work to do.
        self.changed = threading.Event()
        self._memory = memory
        self._disk = disk
        self._clock = clock
        self._write_to_disk = write_to_disk
        self._max_bytes = int(_PINNED_SHARE * (disk or memory).capacity_bytes)
        self._lock, self._saving = threading.Lock(), threading.Lock()
        self._table = PinTable.unpack(load_file(disk.folder / PINS_FILE) if disk else b"")
        # A block that no tier has any more has the size 0.
        self._size_by_slot: Numbers = np.zeros(len(self._table.rows), np.int64)
        self._in_memory: set[int] = set()
        self._pinned_bytes = self._pinned_blocks = self._refused_blocks = 0
        self._next_end_ms, self._is_saved = 0.0, True
        self._keep(self._table.index.published_slots())

    def pin(self, keys: bytes, name: bytes, seconds: float) -> int:
        """Returns how many leading blocks are now kept for that long."""
        with self._lock:
            self._expire()
            sizes, on_disk = self._find(keys)
            stored, slots = leading(sizes), self._table.index.find(keys)
            added_bytes = sizes * (self._size_by_slot[slots] == 0)
            memory_bytes = _PINNED_SHARE * self._memory.capacity_bytes - self._memory.kept_bytes
            fits = added_bytes.cumsum() <= max(self._max_bytes - self._pinned_bytes, 0)
            fits &= (added_bytes * ~on_disk).cumsum() <= max(memory_bytes, 0)
            fits &= (slots == 0).cumsum() <= _MAX_PINNED_BLOCKS - self._table.index.published
            count = leading(fits[:stored]) if self._table.pins < _MAX_PINS else 0
            self._refused_blocks += stored - count
            if not count:
                return 0
            until_ms = self._clock.now_ms() + int(min(seconds, MAX_PIN_S) * 1000)
            listed = np.frombuffer(keys, KEY)[:count]
            slots = self._table.add(listed, name, until_ms)
            self._size_by_slot = widened(self._size_by_slot, self._table.index.end_slot)
            self._keep(slots[np.sort(np.unique(slots, return_index=True)[1])])
            if self._disk:
                self._write_to_disk(listed[~on_disk[:count]], sizes[:count][~on_disk[:count]])
            self._next_end_ms, self._is_saved = min(self._next_end_ms, until_ms), False
            self.changed.set()
            return leading(self._size_by_slot[slots])

    def unpin(self, keys: bytes, name: bytes) -> None:
        with self._lock:
            if self._table.end([name]) or self._table.end(split_keys(keys)):
                self._next_end_ms, self._is_saved = 0, False
                self._expire()
                self.changed.set()

    def pinned_among(self, keys: np.ndarray) -> list[tuple[np.ndarray, bytes, int]]:
        """Returns the pinned ones in groups, each with its name and its remaining milliseconds."""
        with self._lock:
            slots = self._table.index.find(keys.tobytes())
            rows = self._table.rows[slots[slots != 0]]
        now_ms = self._clock.now_ms()
        return [
            (
                rows["key"][(rows["name"] == np.void(name)) & (rows["until_ms"] == end)],
                name,
                end - now_ms,
            )
            for name, end in set(rows[["name", "until_ms"]].tolist())
            if end > now_ms
        ]

    def tend(self) -> None:
        """Ends the pins that are due, frees the memory of blocks now on the disk, and saves."""
        with self._saving:
            with self._lock:
                self._expire()
                if not self._disk:
                    return
                self._keep(np.array(sorted(self._in_memory), np.int64))
                packed, self._is_saved = None if self._is_saved else self._table.pack(), True
            if packed and not save_file(self._disk.folder / PINS_FILE, packed):
                self._is_saved = False

    def forget_lost(self, keys: bytes) -> None:
        """Stops counting those of the blocks that no tier has any more."""
        with self._lock:
            slots = np.unique(self._table.index.find(keys))
            self._keep(slots[slots != 0])

    def sweep(self) -> None:
        """Does the same for all blocks."""
        for step in in_steps(self._table.index.end_slot):
            with self._lock:
                self._keep(self._table.index.published_slots(step))

    def status(self) -> pb.PoolStatus:
        return pb.PoolStatus(
            pinned_blocks=self._pinned_blocks,
            pinned_bytes=self._pinned_bytes,
            max_pinned_bytes=self._max_bytes,
            refused_pin_blocks=self._refused_blocks,
        )

    def _find(self, keys: bytes) -> tuple[Numbers, Flags]:
        """Returns each block's size, and whether it is on the disk."""
        sizes = self._memory.sizes(keys)
        disk_sizes = self._disk.catalogue.sizes(keys) if self._disk else np.zeros_like(sizes)
        return np.maximum(sizes, disk_sizes), disk_sizes != 0

    def _keep(self, slots: Numbers) -> None:
        """Has each block kept in the tier where it belongs, and notes its size."""
        if not len(slots):
            return
        keys, on_disk = self._table.rows["key"][slots], np.zeros(len(slots), np.bool_)
        if self._disk:
            on_disk = self._disk.catalogue.keep(keys.tobytes())
        in_memory = self._memory.keep(keys[~on_disk].tobytes())
        self._memory.keep(keys[on_disk].tobytes(), False)
        self._in_memory.difference_update(slots.tolist())
        self._in_memory.update(slots[~on_disk][in_memory].tolist())
        self._set_sizes(slots, self._find(keys.tobytes())[0])

    def _expire(self) -> None:
        if (now_ms := self._clock.now_ms()) < self._next_end_ms:
            return
        slots = self._table.expire(now_ms)
        self._next_end_ms = self._table.next_end_ms()
        keys = self._table.rows["key"][slots].tobytes()
        self._memory.keep(keys, False)
        if self._disk:
            self._disk.catalogue.keep(keys, False)
        self._in_memory.difference_update(slots.tolist())
        self._set_sizes(slots, np.zeros_like(slots))

    def _set_sizes(self, slots: Numbers, sizes: Numbers) -> None:
        before, self._size_by_slot[slots] = self._size_by_slot[slots], sizes
        self._pinned_bytes += int(sizes.sum() - before.sum())
        self._pinned_blocks += int(np.count_nonzero(sizes) - np.count_nonzero(before))

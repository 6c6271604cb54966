"""Where in the arena each block lies. No payload is touched here."""

from array import array
from typing import TypeVar

import numpy as np

from kvstore.base.arrays import Extents, Numbers, widened
from kvstore.store.free_space import FreeSpace

# Blocks are aligned to a cache line, so that two writers never touch the same line.
ALIGNMENT_BYTES = 64

# A block that fits no hole is stored in pieces, so that a large block evicts only its own size in
# small blocks. A hole is used for a piece only if it has a sixteenth of the block or 64 KiB, so
# that blocks do not end up in slivers that are slow to move.
_PIECES_PER_BLOCK = 16
_AMPLE_PIECE_BYTES = 64 << 10
# Smaller holes could then stay empty for ever. So once more than this fraction of the arena is
# free, a hole of one page is used too.
_IDLE_FRACTION = 1 / 12
_PAGE_BYTES = 4096
_IN_PIECES = -1

Size = TypeVar("Size", int, Numbers)


def aligned(size_bytes: Size) -> Size:
    return (size_bytes + (ALIGNMENT_BYTES - 1)) & -ALIGNMENT_BYTES


class ArenaAllocator:
    """Assigns each of the memory tier's slots its place in the arena.

    It has no lock, because `MemoryTier` calls it under its own.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes & -ALIGNMENT_BYTES
        self.used_bytes = 0
        self.space = FreeSpace(self.capacity_bytes)
        self.size_by_slot: Numbers = np.zeros(1, np.int64)
        self.room_by_slot: Numbers = np.zeros(1, np.int64)  # the size with its padding
        self._offset_by_slot: Numbers = np.zeros(1, np.int64)
        self._pieces_by_slot: dict[int, bytes] = {}

    def allocate(self, slots: Numbers, size_bytes: int) -> int:
        """Gives room to as many leading slots as fit, and says how many."""
        if (highest := int(slots.max())) >= len(self.size_by_slot):
            self.size_by_slot = widened(self.size_by_slot, highest)
            self.room_by_slot = widened(self.room_by_slot, highest)
            self._offset_by_slot = widened(self._offset_by_slot, highest)

        room_bytes = aligned(size_bytes)
        offsets = self.space.take_whole(room_bytes, len(slots))
        while len(offsets) < len(slots) and (pieces := self._take_pieces(room_bytes)):
            flat = array("q", (number for piece in pieces for number in piece))
            flat[-1] -= room_bytes - size_bytes
            self._pieces_by_slot[int(slots[len(offsets)])] = flat.tobytes()
            offsets.append(_IN_PIECES)

        allocated = slots[: len(offsets)]
        self._offset_by_slot[allocated] = offsets
        self.size_by_slot[allocated] = size_bytes
        self.room_by_slot[allocated] = room_bytes
        self.used_bytes += len(allocated) * room_bytes
        return len(allocated)

    def extents(self, slots: Numbers) -> Extents:
        """Returns where the slots' payload lies, in order."""
        return _merged(*self._pieces(slots))

    def free(self, slots: Numbers) -> None:
        offsets, lengths = self._pieces(slots)
        order = offsets.argsort()
        for offset, length in _merged(offsets[order], aligned(lengths[order])).tolist():
            self.space.give(offset, length)
        self.used_bytes -= int(self.room_by_slot[slots].sum())
        for slot in slots[self._offset_by_slot[slots] == _IN_PIECES].tolist():
            del self._pieces_by_slot[slot]

    def _take_pieces(self, room_bytes: int) -> list[tuple[int, int]]:
        smallest_bytes = min(room_bytes // _PIECES_PER_BLOCK, _AMPLE_PIECE_BYTES)
        pieces = self.space.take_pieces(room_bytes, smallest_bytes)
        if not pieces and self.space.free_bytes > _IDLE_FRACTION * self.capacity_bytes:
            return self.space.take_pieces(room_bytes, min(smallest_bytes, _PAGE_BYTES))
        return pieces

    def _pieces(self, slots: Numbers) -> tuple[Numbers, Numbers]:
        offsets, lengths = self._offset_by_slot[slots], self.size_by_slot[slots]
        if self._pieces_by_slot and (broken := offsets == _IN_PIECES).any():
            packed = [self._pieces_by_slot[slot] for slot in slots[broken].tolist()]
            counts = np.ones(len(slots), np.int64)
            counts[broken] = [len(pieces) // 16 for pieces in packed]
            offsets, lengths, broken = (each.repeat(counts) for each in (offsets, lengths, broken))
            pairs = np.frombuffer(b"".join(packed), np.int64)
            offsets[broken], lengths[broken] = pairs[::2], pairs[1::2]
        return offsets, lengths


def _merged(offsets: Numbers, lengths: Numbers) -> Extents:
    """Merges each run of adjacent pieces into one extent."""
    ends = offsets + lengths
    breaks = np.ones(len(offsets) + 1, np.bool_)
    np.not_equal(offsets[1:], ends[:-1], out=breaks[1:-1])
    starts = offsets[breaks[:-1]]
    extents = np.empty((len(starts), 2), np.int64)
    extents[:, 0] = starts
    extents[:, 1] = ends[breaks[1:]] - starts
    return extents

"""The NumPy types in which every layer handles many blocks at once."""

import mmap

import numpy as np
from numpy.typing import NDArray

from kvstore.base.limits import MAX_BLOCKS
from kvstore.keys import KEY_BYTES

KEY = np.dtype((np.void, KEY_BYTES))
Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Reals = NDArray[np.float64]
# Shape (n, 2): an offset into the arena and a length.
Extents = NDArray[np.int64]
# For each block, the run that it is placed by, or 0 if it is placed by its own key.
Runs = NDArray[np.uint32]

# Copying a longer column would stall lookups. It moves once into address space for its largest
# size, which takes memory only as it is used.
_MAX_COPIED_ROWS = 1 << 16
_RESERVED_ROWS = 4 * MAX_BLOCKS
_MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on.
_ODD_FACTORS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
_HALF_BITS = np.uint64(32)


def hashes_of(keys: bytes) -> NDArray[np.uint64]:
    """Returns 64 bits for each key, which are evenly spread even if the keys are not."""
    halves = np.frombuffer(keys, "<u8").reshape(-1, 2)
    mixed = (halves ^ halves >> _HALF_BITS) @ _ODD_FACTORS
    hashes: NDArray[np.uint64] = mixed ^ mixed >> _HALF_BITS
    return hashes


def widened(column: np.ndarray, index: int) -> np.ndarray:
    """Returns the column, grown and padded with zeros if `index` lies past its end."""
    if index < len(column):
        return column
    rows = 2 * index
    if isinstance(column.base, np.ndarray) and index < len(column.base):
        return column.base[:rows]
    if rows <= _MAX_COPIED_ROWS:
        wider = np.zeros(rows, column.dtype)
    else:
        size_bytes = max(rows, _RESERVED_ROWS) * column.itemsize
        space = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        wider = np.frombuffer(space, column.dtype)[:rows]
    wider[: len(column)] = column
    return wider

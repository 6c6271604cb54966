"""The NumPy types in which every layer handles many blocks at once."""

import numpy as np
from numpy.typing import NDArray

from kvstore.keys import KEY_BYTES

KEY = np.dtype((np.void, KEY_BYTES))
Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]
# Shape (n, 2): an offset into the arena and a length.
Extents = NDArray[np.int64]


def widened(column: np.ndarray, index: int) -> np.ndarray:
    """Returns the column, grown and padded with zeros if `index` lies past its end."""
    if index < len(column):
        return column
    wider = np.zeros(2 * index, column.dtype)
    wider[: len(column)] = column
    return wider

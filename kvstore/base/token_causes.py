"""The causes under which prompt tokens are counted. docs/misses.md explains each."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

# A `TokenCause` for each key.
TokenCauses = NDArray[np.uint8]


class TokenCause(IntEnum):
    """Where a token's KV came from, or why it was computed. The numbers are sent in frames.

    A block that is stored in several pieces has the highest cause of any of them.
    """

    ENGINE = 0
    MEMORY = 1
    DISK = 2
    BACKING = 3
    NEW = 4
    EVICTED = 5
    EXPIRED = 6
    PURGED = 7
    LOST_SHARD = 8
    NO_CHECKPOINT = 9
    LATE = 10
    CHEAPER = 11
    UNSHARED = 12

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def is_hit(self) -> bool:
        return self < TokenCause.NEW

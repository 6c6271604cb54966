import numpy as np
from numpy.typing import NDArray

FIND: int
INSERT: int
REMOVE: int

def probe(
    action: int,
    buckets: NDArray[np.uint64],
    key_by_slot: NDArray[np.void],
    seed: int,
    keys: bytes | NDArray[np.void],
    slots: NDArray[np.int64],
    /,
) -> None: ...

"""Lists a tier's keys with the most valuable first, without holding its lock for long."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.base.background import in_steps
from kvstore.base.key_index import KeyIndex


def keys_by_value(
    lock: AbstractContextManager[object],
    index: KeyIndex,
    sort_keys: Callable[[Numbers], tuple[np.ndarray, ...]],
) -> Iterator[bytes]:
    """Yields the keys in batches. The tier goes on working, so a key may be gone by its turn."""
    parts = []
    for step in in_steps(index.end_slot):
        with lock:
            if len(slots := index.published_slots(step)):
                parts.append((slots, *sort_keys(slots)))
    if not parts:
        return
    # NumPy releases the GIL for these.
    slots, *columns = map(np.concatenate, zip(*parts, strict=True))
    del parts
    slots = slots[np.lexsort(columns)]
    del columns
    for step in in_steps(len(slots)):
        with lock:
            keys = index.keys_of(slots[step])
        yield keys

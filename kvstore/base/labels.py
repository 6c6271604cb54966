"""A block's label says when it was stored and for which model. Purges and expiry use it."""

import time

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvstore.base.arrays import Flags

# A label's high bits are milliseconds since 1970, and its low bits are a hash of the model's name.
# Two models with the same hash are purged together.
Labels = NDArray[np.uint64]
MODEL_BITS = 22
_MODEL_MASK = (1 << MODEL_BITS) - 1
# In a label, this means that the writer named no model, so every purge removes the block. In a
# purge, it means all models.
ANY_MODEL = 0


def model_tag(name: str | None) -> int:
    if not name:
        return ANY_MODEL
    return xxh3_64_intdigest(name.encode(errors="surrogatepass")) % _MODEL_MASK + 1


def models_of(labels: Labels) -> Labels:
    return labels & np.uint64(_MODEL_MASK)


class Clock:
    """The wall clock that labels and purges use. `Membership` keeps it in step with Redis's.

    All shards of a cluster thus agree on which blocks are older than a purge.
    """

    def __init__(self) -> None:
        self.offset_ms = 0

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000 + self.offset_ms


class Retention:
    """Decides which of one tenant's blocks are purged or past their time to live.

    Every tier asks it before taking a block in, and during a sweep. Only `PurgeLog` changes it,
    under its own lock. Readers need no lock, because the table is replaced and never changed in
    place.
    """

    def __init__(self, ttl_s: float | None = None, clock: Clock | None = None) -> None:
        self.ttl_s = ttl_s
        self._clock = clock or Clock()
        self._until_ms_by_model: dict[int, int] = {}
        self._last_purge_ms = 0

    def purge(self, model: int, until_ms: int) -> bool:
        """Purges the model's blocks stored up to `until_ms`. Returns False if they already were."""
        if until_ms <= self._until_ms_by_model.get(model, 0):
            return False
        self._last_purge_ms = max(self._last_purge_ms, until_ms)
        self._until_ms_by_model = self._until_ms_by_model | {model: until_ms}
        return True

    def label(self, model: int) -> int:
        """Returns the label for a new block, which no purge known so far covers."""
        return (
            max(self._clock.now_ms(), self._last_purge_ms + 1) << MODEL_BITS | model & _MODEL_MASK
        )

    def is_purged(self, labels: Labels) -> Flags:
        purged = np.zeros(len(labels), np.bool_)
        if self._last_purge_ms and (labels < _first_label_after(self._last_purge_ms)).any():
            models = models_of(labels)
            for model, until_ms in self._until_ms_by_model.items():
                covered = (models == model) | (models == ANY_MODEL) | (model == ANY_MODEL)
                purged |= covered & (labels < _first_label_after(until_ms))
        return purged

    def is_dead(self, labels: Labels) -> Flags:
        """Returns which labels are purged or have expired."""
        dead = self.is_purged(labels)
        if self.ttl_s:
            expired_ms = max(self._clock.now_ms() - int(self.ttl_s * 1000), 0)
            dead |= labels < _first_label_after(expired_ms)
        return dead


def _first_label_after(time_ms: int) -> np.uint64:
    return np.uint64((time_ms + 1) << MODEL_BITS)

"""A block's marks say when, for whom and for how long it was stored. Purges and expiry use them."""

import time

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvstore.base.arrays import Flags
from kvstore.base.departures import Departures
from kvstore.base.limits import MAX_MODEL_NAME_BYTES
from kvstore.base.token_causes import TokenCause

# A label's high bits are milliseconds since 1970, and its low bits are a hash of the model's name.
# Two models with the same hash are purged together.
Labels = NDArray[np.uint64]
# Every tier keeps these for each block, and they go with it from tier to tier. A salt is the hash
# from `salt_tag`, and the last three are 0 if the block has none. Any array with such fields will
# do as `Marks`.
MARKS = np.dtype([("label", "<u8"), ("salt", "<u8"), ("expires_at_ms", "<u8"), ("run", "<u4")])
MARK_FIELDS = ["label", "salt", "expires_at_ms", "run"]
Marks = NDArray[np.void]
MODEL_BITS = 22
_MODEL_MASK = (1 << MODEL_BITS) - 1
# In a label, this means that the writer named no model, so every purge removes the block. In a
# purge, it means all models.
ANY_MODEL = 0
# A clock gains or loses at most this fraction of the elapsed time to follow another.
_MAX_DRIFT = 0.01
_MAX_SEEN_MODELS = 4096
# A later label is false, and a purge up to it would leave no room for the times of new labels.
_NO_CLOCK_IS_PAST_MS = (1 << 64 - MODEL_BITS) - (1 << 33)


def model_tag(name: str | None) -> int:
    if not name:
        return ANY_MODEL
    return xxh3_64_intdigest(name.encode(errors="surrogatepass")) % _MODEL_MASK + 1


def is_valid_model_name(name: str) -> bool:
    """Returns whether a name may be sent to a shard and shown there. Any name can have a tag."""
    return name.isprintable() and len(name.encode()) <= MAX_MODEL_NAME_BYTES


def marks_of(rows: Marks) -> Marks:
    return rows[MARK_FIELDS].astype(MARKS)


def models_of(labels: Labels) -> Labels:
    return labels & np.uint64(_MODEL_MASK)


class Clock:
    """The time that labels, purges and ages use. It never steps, whatever a wall clock does.

    It starts at this host's time and then counts elapsed time. In a cluster it follows Redis's
    clock, and for a backing store it follows that store's. Readers need no lock.
    """

    def __init__(self) -> None:
        self._offset_ms = time.time() * 1000 - _elapsed_ms()
        self._followed_at_ms: float | None = None
        self._newest_label_ms = 0

    def now_ms(self) -> int:
        return int(_elapsed_ms() + self._offset_ms)

    def now_us(self) -> int:
        return int((_elapsed_ms() + self._offset_ms) * 1000)

    def follow(self, reference_ms: float) -> None:
        """Takes the first reading of another clock as it is, and only drifts towards later ones."""
        elapsed_ms = _elapsed_ms()
        error_ms = reference_ms - elapsed_ms - self._offset_ms
        if self._followed_at_ms is not None:
            most_ms = (elapsed_ms - self._followed_at_ms) * _MAX_DRIFT
            error_ms = min(max(error_ms, -most_ms), most_ms)
        self._offset_ms += error_ms
        self._followed_at_ms = elapsed_ms

    def note_label(self, label: int) -> None:
        """Notes a label in use. It may come from a run or a host whose clock was ahead of ours."""
        if self._newest_label_ms < (time_ms := label >> MODEL_BITS) < _NO_CLOCK_IS_PAST_MS:
            self._newest_label_ms = time_ms

    def latest_ms(self) -> int:
        """Returns a time that no label in use is later than. A purge must reach that far."""
        return max(self.now_ms(), self._newest_label_ms)


class Retention:
    """Decides which of one tenant's blocks are purged or past their time to live.

    Every tier asks it before taking a block in, and during a sweep. Only `PurgeLog` changes it,
    under its own lock. Readers need no lock, because the table is replaced and never changed in
    place.
    """

    def __init__(
        self, ttl_s: float | None = None, clock: Clock | None = None, arena_bytes: int = 0
    ) -> None:
        self.departures = Departures(arena_bytes)
        self.ttl_s = ttl_s
        self.clock = clock or Clock()
        self._until_ms_by_model: dict[int, int] = {}
        # The purged salts in ascending order, and the first label that each purge spares.
        self._purged_salts = np.zeros((2, 1), np.uint64)
        self._last_purge_ms = 0
        # Whether any block has had an expiry of its own, and the models that blocks have had.
        self.has_expiring = False
        self.seen_models: set[int] = set()
        self.purges = self.swept_purges = 0

    @property
    def has_unswept(self) -> bool:
        """Whether the tiers may still list purged blocks, which they must then hide."""
        return self.purges != self.swept_purges

    @property
    def may_be_dead(self) -> bool:
        return bool(self.purges or self.ttl_s or self.has_expiring)

    @property
    def must_hide(self) -> bool:
        """Whether the tiers may list dead blocks that must not be served until the next sweep."""
        return self.has_expiring or self.has_unswept

    def purge(self, model: int, until_ms: int, salt: int = 0) -> bool:
        """Purges the blocks of a salt, or else of a model, that were stored up to `until_ms`.

        Returns False if they already were.
        """
        if salt:
            salts, spared = purged = self._purged_salts
            at = int(salts.searchsorted(np.uint64(salt)))
            if at < len(salts) and salts[at] == salt:
                if spared[at] >= _first_label_after(until_ms):
                    return False
                purged = np.delete(purged, at, axis=1)
            entry = np.array([salt, _first_label_after(until_ms)], np.uint64)
            self._purged_salts = np.insert(purged, at, entry, axis=1)
        elif until_ms <= self._until_ms_by_model.get(model, 0):
            return False
        else:
            self._until_ms_by_model = self._until_ms_by_model | {model: until_ms}
        self._last_purge_ms = max(self._last_purge_ms, until_ms)
        self.purges += 1
        return True

    def label(self, model: int, age_ms: int = 0) -> int:
        """Returns the label for a new block, which no purge known so far covers.

        A block that an engine last used `age_ms` ago is dated then, so later purges do cover it.
        """
        now_ms = self.clock.now_ms()
        time_ms = max(now_ms - age_ms, 0) if age_ms else max(now_ms, self._last_purge_ms + 1)
        self.clock.note_label(label := time_ms << MODEL_BITS | model & _MODEL_MASK)
        return label

    def note(self, marks: Marks) -> None:
        """Must be told of all blocks that enter a tier."""
        labels = set(marks["label"].tolist())
        self.clock.note_label(max(labels, default=0))
        if np.count_nonzero(marks["expires_at_ms"]):
            self.has_expiring = True
        if len(self.seen_models) < _MAX_SEEN_MODELS:
            self.seen_models.update([label & _MODEL_MASK for label in labels])

    def note_gone(self, keys: bytes, marks: Marks) -> None:
        """Must be told of all blocks that leave a tier, or that it hides."""
        if not self.may_be_dead:
            return self.departures.note(keys, TokenCause.EVICTED)
        causes = np.full(len(marks), TokenCause.EVICTED, np.uint8)
        causes[self.is_dead(marks)] = TokenCause.EXPIRED
        causes[self.is_purged(marks)] = TokenCause.PURGED
        return self.departures.note(keys, causes)

    def is_purged(self, marks: Marks) -> Flags:
        labels, purged = marks["label"], np.zeros(len(marks), np.bool_)
        if self._last_purge_ms and (labels < _first_label_after(self._last_purge_ms)).any():
            salts, spared = self._purged_salts
            at = salts.searchsorted(marks["salt"], "right") - 1
            purged = (salts[at] == marks["salt"]) & (labels < spared[at])
            models = models_of(labels)
            for model, until_ms in self._until_ms_by_model.items():
                covered = (models == model) | (models == ANY_MODEL) | (model == ANY_MODEL)
                purged |= covered & (labels < _first_label_after(until_ms))
        return purged

    def is_dead(self, marks: Marks) -> Flags:
        """Returns which blocks are purged or have expired."""
        dead = self.is_purged(marks)
        if self.has_expiring:
            expires_at_ms = marks["expires_at_ms"]
            dead |= (expires_at_ms != 0) & (expires_at_ms <= self.clock.now_ms())
        if self.ttl_s:
            expired_ms = max(self.clock.now_ms() - int(self.ttl_s * 1000), 0)
            dead |= marks["label"] < _first_label_after(expired_ms)
        return dead


def _elapsed_ms() -> float:
    return time.monotonic() * 1000


def _first_label_after(time_ms: int) -> np.uint64:
    return np.uint64((time_ms + 1) << MODEL_BITS)

"""Which shards a block belongs on: weighted rendezvous hashing of its run, or else of its key."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from kvstore.base.arrays import Numbers, Runs

_CELLS_PER_STEP = 1 << 15  # so that the work stays in the CPU's cache
# Added to a shard's time, this ranks it behind the shards of every zone that has no copy yet. Times
# are under 2**29.
_SAME_ZONE = np.float32(2**30)
_MAX_WEIGHT_RATIO = 1 << 24


class Member(Protocol):
    """What the hash needs to know of a shard. `Member` in shard.proto has these fields."""

    id: str
    weight: int
    zone: str


class RendezvousHash:
    """Ranks the shards for each key. Clients and shards compute the same ranking on their own.

    Each shard draws a pseudo-random time for each key, shorter on average for a heavier shard, and
    the shortest time ranks first. A draw depends only on the key and that shard, so when a shard
    comes or goes, only its own keys move. The object never changes, and needs no lock.
    """

    def __init__(self, members: Sequence[Member], copies: int, spares: int = 0) -> None:
        self.copies = min(copies, len(members))
        self.holders = min(copies + spares, len(members))
        seeds = np.array([xxh3_64_intdigest(each.id.encode()) for each in members], np.uint64)
        self._seeds = seeds.astype(np.uint32)
        self._factors = (seeds >> np.uint64(32)).astype(np.uint32) | np.uint32(1)
        weights = np.array([max(member.weight, 1) for member in members], np.float64)
        slowness = np.minimum(weights.max(initial=1) / weights, _MAX_WEIGHT_RATIO)
        self._slowness = -slowness.astype(np.float32)
        zones = np.array([member.zone for member in members], object)
        self._penalties = (zones[:, None] == zones) * _SAME_ZONE if len(set(zones)) > 1 else None

    def __len__(self) -> int:
        return len(self._seeds)

    def rank(self, keys: bytes, depth: int, runs: Runs | None = None) -> Numbers:
        """Returns the indexes of the first `depth` shards for each key. A run's keys have the same.

        The first `copies` of them are the key's owners, and a spare copy goes to the next. These
        `holders` are in different zones where possible.
        """
        if runs is None or not runs.all():
            halves = np.frombuffer(keys, "<u8").reshape(-1, 2)
            # Clients choose keys, and they need not look random.
            folded = _mix(_mix(halves[:, 0].copy()) ^ halves[:, 1]).astype(np.uint32)
            runs = folded if runs is None else np.where(runs, runs, folded)
        is_first = np.ones(len(runs), np.bool_)
        is_first[1:] = runs[1:] != runs[:-1]
        distinct = runs[is_first]
        ranks = np.empty((len(distinct), min(depth, len(self))), np.int64)
        step = max(_CELLS_PER_STEP // max(len(self), 1), 1)
        for first in range(0, len(distinct), step):
            self._pick(self._times(distinct[first : first + step]), ranks[first : first + step])
        by_key: Numbers = ranks.take(is_first.cumsum() - 1, axis=0)
        return by_key

    def _times(self, folded: np.ndarray) -> np.ndarray:
        draws = folded[:, None] ^ self._seeds
        draws *= self._factors
        draws ^= draws >> np.uint32(15)
        draws *= np.uint32(0x846CA68B)
        draws >>= np.uint32(8)
        times: np.ndarray = draws.view(np.int32).astype(np.float32)
        times += np.float32(1)
        times *= np.float32(2**-24)
        np.log(times, out=times)
        times *= self._slowness
        return times

    def _pick(self, times: np.ndarray, ranks: Numbers) -> None:
        rows, zoned = np.arange(len(times)), times
        for column in range(ranks.shape[1]):
            winners = ranks[:, column] = (zoned if column < self.holders else times).argmin(axis=1)
            times[rows, winners] = np.inf
            if self._penalties is not None and column + 1 < self.holders:
                # In 64 bits, where a time still counts beside the penalty.
                zoned = zoned.astype(np.float64) + self._penalties[winners]
            zoned[rows, winners] = np.inf


def run_starts(runs: Runs) -> Numbers:
    """Returns where each run begins. A block that is placed by its key is a run by itself."""
    return np.flatnonzero((np.diff(runs, prepend=0) != 0) | (runs == 0))


def _mix(numbers: np.ndarray) -> np.ndarray:
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        numbers *= np.uint64(factor)
        numbers ^= numbers >> np.uint64(32)
    return numbers

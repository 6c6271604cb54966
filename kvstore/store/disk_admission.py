"""Spends the disk's write budget on the blocks that are most likely to be read from it."""

import threading

import numpy as np

from kvstore.base.arrays import Flags, Numbers, Reals
from kvstore.store.disk.tier import DiskTier
from kvstore.store.memory_tier import MemoryTier

# While more than this share of a day's budget is left, every block is written.
_AMPLE_SHARE = 0.9
# Demand is sorted into bins, eight for each doubling, and only its order matters.
_BINS, _BINS_PER_DOUBLING, _LOWEST_LOG_DEMAND = 256, 8, -16
# A block with less than this share of the usual demand is of next to no use.
_USELESS_SHARE = 1 / 16
# What was offered fades over this share of the disk, or of a day's budget if that is less.
_HALF_LIFE_SHARE = 1 / 4


class DiskAdmission:
    """Judges blocks for the disk by the memory policy's estimate of their demand.

    As the budget runs down, a smaller share of the offered bytes is written, best first. So the
    budget settles where that share matches its refill. A block that was passed over is offered
    again whenever it is read or put. The lock guards the histogram of what was offered.
    """

    def __init__(self, memory: MemoryTier, disk: DiskTier) -> None:
        self._memory = memory
        self._disk = disk
        self._lock = threading.Lock()
        self._bytes_by_bin = np.zeros(_BINS)
        disk.worth_moving = self.worth_moving

    @property
    def is_selective(self) -> bool:
        return self._admitted_share() < 1

    def admit(self, keys: bytes, sizes: Numbers) -> tuple[Flags, Flags]:
        """Returns which blocks of a chain to write, and which of those to give up first."""
        bins = self._bins(keys)
        known = bins < _BINS
        half_life_bytes = _HALF_LIFE_SHARE * min(
            self._disk.capacity_bytes, self._disk.budget_bytes()[1]
        )
        with self._lock:
            self._bytes_by_bin *= 0.5 ** (int(sizes.sum()) / (half_life_bytes + 1))
            self._bytes_by_bin += np.bincount(bins[known], sizes[known], _BINS)
        # A block is useless without those before it.
        bins = np.maximum.accumulate(bins[::-1])[::-1]
        least_admitted, least_useful = self._thresholds()
        admitted = bins >= least_admitted
        self._disk.counts.add(over_budget_blocks=int(np.count_nonzero(~admitted)))
        return admitted, bins < least_useful

    def worth_moving(self, keys: bytes) -> Flags:
        """Returns which blocks a reclaim should write again."""
        return self._bins(keys) >= max(self._thresholds())

    def _bins(self, keys: bytes) -> Numbers:
        """A block that the policy does not know comes after the last bin."""
        with self._memory.policy() as policy:
            demand: Reals = policy.demand(keys)
        bins = (np.log2(np.maximum(demand, 1e-30)) - _LOWEST_LOG_DEMAND) * _BINS_PER_DOUBLING
        whole: Numbers = np.nan_to_num(bins.clip(0, _BINS - 1), nan=_BINS).astype(np.int64)
        return whole

    def _thresholds(self) -> tuple[int, int]:
        """Returns the lowest bin that the budget allows, and the lowest that is of any use."""
        with self._lock:
            below = self._bytes_by_bin.cumsum()
        shares = np.array([1 - self._admitted_share(), 1 / 2])
        least_admitted, usual = below.searchsorted(shares * below[-1]).tolist()
        return least_admitted, usual + int(np.log2(_USELESS_SHARE)) * _BINS_PER_DOUBLING

    def _admitted_share(self) -> float:
        left_bytes, bytes_per_day = self._disk.budget_bytes()
        return min(left_bytes / (_AMPLE_SHARE * bytes_per_day + 1), 1)

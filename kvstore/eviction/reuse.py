"""Learns how soon each kind of block is used again, and from that what keeping one is worth.

Time is counted in blocks that prompts used. This is a life table: for each kind and age, the reuses
seen over the time that blocks spent there. Evicted blocks are followed too, so what is learnt does
not depend on what was kept.
"""

from bisect import bisect
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvstore.base.arrays import Flags, Numbers

Reals = NDArray[np.float64]

# Ages fall in bands, two for each doubling.
BANDS = 44
_AGE_UNIT = 256
_EDGES = _AGE_UNIT * (2 ** (np.arange(BANDS + 1) / 2) - 1)
_WIDTHS = np.diff(_EDGES)
_FIRST_AGES = np.ceil(_EDGES[1:-1]).astype(np.int64)  # of the bands after the first
_BANDS_AHEAD = 12
# With no evidence a block's chance falls with its age alone, which is LRU.
_FIRST_RATES = 0.1 / _EDGES[1:]
# A prompt's blocks come back together, so a guess weighs as much as one prompt's reuses. It takes
# this many to show that a kind differs from the others at one age.
_AGE_PROMPTS = 16
_TIDE_KEPT = 0.9

band_of = partial(bisect, _FIRST_AGES.tolist())


def bands_of(ages: Numbers) -> Numbers:
    return _FIRST_AGES.searchsorted(ages, "right")


class Reuse:
    """`worth` is hits for each unit of time kept: by whether a replica holds it, kind and band."""

    def __init__(self, kinds: int, scattered: bool) -> None:
        self._scattered = scattered
        self._hits = np.zeros((kinds, BANDS))
        self._exposure = np.zeros((kinds, BANDS))
        # Reuses of blocks that some replica held: all, and those by a replica that did not.
        self._while_held, self._elsewhere = np.zeros(kinds), np.zeros(kinds)
        self._prompts = 0.0
        self._tide = 1.0
        self._recent_hits = self._recent_expected = 0.0
        self._noted: list[tuple[np.ndarray, Numbers, Flags, Flags]] = []
        self._solve()

    def note(self, kinds: np.ndarray, ages: Numbers, held: Flags, local: Flags) -> None:
        """One prompt's reuses."""
        self._noted.append((kinds, ages, held, local))

    def learn(self, kinds: np.ndarray, ages: Numbers, weight: float, kept: float) -> None:
        """Each block of a sample stands for `weight` of time. `kept` of the old evidence stays."""
        exposure = weight * self._count(kinds, ages)
        for evidence in (self._hits, self._exposure, self._while_held, self._elsewhere):
            evidence *= kept
        self._prompts = self._prompts * kept + len(self._noted)
        self._recent_hits *= _TIDE_KEPT
        if self._noted:
            kinds, ages, held, local = map(np.concatenate, zip(*self._noted, strict=True))
            self._noted = []
            self._recent_hits += len(kinds)
            self._hits += self._count(kinds, ages)
            self._while_held += np.bincount(kinds[held], minlength=len(self._hits))
            self._elsewhere += np.bincount(kinds[held & ~local], minlength=len(self._hits))
        # Time counts for more while all reuse is high, or kinds would be judged by when they came.
        self._recent_expected = self._recent_expected * _TIDE_KEPT + (exposure * self._rates).sum()
        guess = self._hits_per_prompt()
        self._tide = (self._recent_hits + guess) / (self._recent_expected + guess)
        self._exposure += exposure * self._tide
        self._solve()

    def _count(self, kinds: np.ndarray, ages: Numbers) -> Numbers:
        cells = kinds.astype(np.int64) * BANDS + bands_of(ages)
        return np.bincount(cells, minlength=self._hits.size).reshape(self._hits.shape)

    def _hits_per_prompt(self) -> float:
        return float(self._hits.sum() + 1) / (self._prompts + 1)

    def _solve(self) -> None:
        hits, exposure, guess = self._hits, self._exposure, self._hits_per_prompt()
        age_guess = _AGE_PROMPTS * guess
        # Where a kind has little evidence, it borrows the shape that all kinds have together.
        shape = (hits.sum(0) + guess) / (exposure.sum(0) + guess / _FIRST_RATES)
        scale = (hits.sum(1) + guess) / ((exposure * shape).sum(1) + guess)
        self._rates = np.outer(scale, shape)
        if not self._scattered:
            self._rates = (hits + age_guess) / (exposure + age_guess / self._rates)
        alone = _best_yields(self._rates * self._tide)
        if self._scattered:
            # The more age decides, the less two shards' different evidence can part them.
            alone = np.maximum.accumulate(alone[:, ::-1], axis=1)[:, ::-1] / np.sqrt(_EDGES[1:])

        # A held block comes back when it is dropped, so until then only other replicas need us.
        # Its children come back before it and serve only its holder, hence odds and not a share.
        overall = (self._elsewhere.sum() + guess) / (self._while_held.sum() + guess)
        share = (self._elsewhere + guess * overall) / (self._while_held + guess)
        odds = share / np.maximum(1 - share, share)
        self.worth: Reals = np.ascontiguousarray((alone, alone * odds[:, None]))


def _best_yields(rates: Reals) -> Reals:
    """The most hits for each unit of time that a block gives by staying up to some later age."""
    best = np.ascontiguousarray(rates.T)
    chance = np.minimum(-np.expm1(-best * _WIDTHS[:, None]), 0.999)
    gained = band_gained = np.cumprod(1 - chance, axis=0) / (1 - chance) * chance
    spent = band_spent = band_gained / best
    for ahead in range(1, _BANDS_AHEAD):
        gained, spent = gained[:-1] + band_gained[ahead:], spent[:-1] + band_spent[ahead:]
        np.maximum(best[:-ahead], gained / spent, out=best[:-ahead])
    return best.T

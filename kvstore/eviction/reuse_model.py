"""Learns how soon each class of block is used again, and from that its hit density.

Hit density is the number of hits that a block is expected to give for each unit of time that it is
kept. Time is counted in blocks that prompts used. The model is a life table: for each class and
age, it divides the reuses seen by the time that blocks spent there, which is called the exposure.
Evicted blocks are followed too, so what is learnt does not depend on what was kept.
"""

from bisect import bisect
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvstore.base.arrays import Flags, Numbers

Reals = NDArray[np.float64]

# Ages fall into buckets, two for each doubling.
AGE_BUCKETS = 44
_AGE_UNIT_BLOCKS = 256
_BUCKET_EDGES = _AGE_UNIT_BLOCKS * (2 ** (np.arange(AGE_BUCKETS + 1) / 2) - 1)
_BUCKET_WIDTHS = np.diff(_BUCKET_EDGES)
_INNER_EDGES = np.ceil(_BUCKET_EDGES[1:-1]).astype(np.int64)
_LOOKAHEAD_BUCKETS = 12
# Before there is evidence, the rate of reuse falls with age alone, which gives LRU.
_PRIOR_RATES = 0.1 / _BUCKET_EDGES[1:]
# A prompt's blocks come back together, so evidence is weighed in prompts. It takes this many
# prompts to show that a class differs from the others at one age.
_PRIOR_PROMPTS_PER_BUCKET = 16
# Each update keeps this share of the counts from which the trend is taken.
_TREND_DECAY = 0.9

age_bucket = partial(bisect, _INNER_EDGES.tolist())


def age_buckets(ages: Numbers) -> Numbers:
    return _INNER_EDGES.searchsorted(ages, "right")


class ReuseModel:
    """Estimates hit densities from the reuses that `HitDensityPolicy` records.

    The result is `density`. Its three axes are whether a replica holds the block, the block's
    class, and its age bucket.
    """

    def __init__(self, classes: int, clustered: bool) -> None:
        self._clustered = clustered
        self._hits = np.zeros((classes, AGE_BUCKETS))
        self._exposure = np.zeros((classes, AGE_BUCKETS))
        # These count the reuses of blocks that some replica held: all of them, and those that came
        # from a replica that did not hold the block.
        self._held_hits = np.zeros(classes)
        self._remote_hits = np.zeros(classes)
        self._prompts = 0.0
        # The trend is the ratio of recent reuses to the number that the model expected.
        self._trend = 1.0
        self._recent_hits = 0.0
        self._recent_expected = 0.0
        self._recorded: list[tuple[np.ndarray, Numbers, Flags, Flags]] = []
        self._estimate()

    def record(self, classes: np.ndarray, ages: Numbers, held: Flags, local: Flags) -> None:
        """Records one prompt's reuses. `local` marks the blocks that its own replica held."""
        self._recorded.append((classes, ages, held, local))

    def update(self, classes: np.ndarray, ages: Numbers, weight: float, decay: float) -> None:
        """Takes in the recorded reuses and a sample of all blocks, and computes `density` again.

        Each sampled block adds `weight` to the exposure. Older evidence is multiplied by `decay`.
        """
        exposure = weight * self._histogram(classes, ages)
        for evidence in (self._hits, self._exposure, self._held_hits, self._remote_hits):
            evidence *= decay
        self._prompts = self._prompts * decay + len(self._recorded)
        self._recent_hits *= _TREND_DECAY
        if self._recorded:
            classes, ages, held, local = map(np.concatenate, zip(*self._recorded, strict=True))
            self._recorded = []
            self._recent_hits += len(classes)
            self._hits += self._histogram(classes, ages)
            self._held_hits += np.bincount(classes[held], minlength=len(self._hits))
            self._remote_hits += np.bincount(classes[held & ~local], minlength=len(self._hits))
        # Exposure counts for more while all reuse is high. Otherwise a class would look good only
        # because its blocks arrived at a good time.
        expected = (exposure * self._rates).sum()
        self._recent_expected = self._recent_expected * _TREND_DECAY + expected
        prior = self._hits_per_prompt()
        self._trend = (self._recent_hits + prior) / (self._recent_expected + prior)
        self._exposure += exposure * self._trend
        self._estimate()

    def _histogram(self, classes: np.ndarray, ages: Numbers) -> Numbers:
        cells = classes.astype(np.int64) * AGE_BUCKETS + age_buckets(ages)
        return np.bincount(cells, minlength=self._hits.size).reshape(self._hits.shape)

    def _hits_per_prompt(self) -> float:
        return float(self._hits.sum() + 1) / (self._prompts + 1)

    def _estimate(self) -> None:
        hits, exposure, prior = self._hits, self._exposure, self._hits_per_prompt()
        bucket_prior = _PRIOR_PROMPTS_PER_BUCKET * prior
        # Where a class has little evidence, it borrows the curve that all classes have together.
        curve = (hits.sum(0) + prior) / (exposure.sum(0) + prior / _PRIOR_RATES)
        scale = (hits.sum(1) + prior) / ((exposure * curve).sum(1) + prior)
        self._rates = np.outer(scale, curve)
        if not self._clustered:
            self._rates = (hits + bucket_prior) / (exposure + bucket_prior / self._rates)
        density = _best_densities(self._rates * self._trend)
        if self._clustered:
            # Shards have different evidence but see the same ages, so a density that falls steeply
            # with age makes them evict the same prompts.
            falling = np.maximum.accumulate(density[:, ::-1], axis=1)[:, ::-1]
            # Replicas' reports give the shards more evidence in common, so it need fall less.
            density = falling / _BUCKET_EDGES[1:] ** (0.25 if self._held_hits.any() else 0.5)

        # A replica offers a block again when it drops it, so until then the tier's copy serves only
        # other replicas. The block's children are dropped before it and serve only its holder,
        # which is why the factor is the odds of a remote reuse and not its probability.
        overall = (self._remote_hits.sum() + prior) / (self._held_hits.sum() + prior)
        remote_share = (self._remote_hits + prior * overall) / (self._held_hits + prior)
        odds = remote_share / np.maximum(1 - remote_share, remote_share)
        self.density: Reals = np.ascontiguousarray((density, density * odds[:, None]))


def _best_densities(rates: Reals) -> Reals:
    """Returns the highest hit density that a block reaches if it is kept until some later age.

    A block whose reuse is still far off has a low rate now, and may be worth keeping all the same.
    """
    best = np.ascontiguousarray(rates.T)
    chance = np.minimum(-np.expm1(-best * _BUCKET_WIDTHS[:, None]), 0.999)
    hits = bucket_hits = np.cumprod(1 - chance, axis=0) / (1 - chance) * chance
    time = bucket_time = bucket_hits / best
    for ahead in range(1, _LOOKAHEAD_BUCKETS):
        hits = hits[:-1] + bucket_hits[ahead:]
        time = time[:-1] + bucket_time[ahead:]
        np.maximum(best[:-ahead], hits / time, out=best[:-ahead])
    return best.T

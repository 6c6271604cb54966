"""Turns `Evidence` into rates of reuse and hit densities, for `ReuseModel`."""

import numpy as np

from kvstore.base.arrays import Reals
from kvstore.eviction import traits
from kvstore.eviction.evidence import AGE_BUCKETS, AGE_EDGES_S, AGE_WIDTHS_S, Evidence

# Density does not rise in proportion to a block's factors, so it is worked out at these levels.
FACTOR_LEVELS = np.array([0, 1 / 4, 1, 4, 32])
# The numbers of age buckets for which keeping a block is considered.
_HORIZONS = (2, 3, 5, 8, 12, 20, AGE_BUCKETS)
# Ages under this share of the usual gap have too little evidence to be told apart.
_YOUNG_SHARE = 1 / 16
# Few reuses come later than this many usual gaps.
_LATEST_GAPS = 16
_MIDDLES_S = AGE_EDGES_S[:-1] + AGE_WIDTHS_S / 2

# A ratio stays near 1 until about this many prompts have shown otherwise.
_PRIOR_PROMPTS_OF_CODE, _PRIOR_PROMPTS_OF_GROUP, _PRIOR_PROMPTS_OF_CELL = 1.5, 3, 32
_PRIOR_FACTORS = np.ones(traits.CODES)
_PRIOR_FACTORS[[traits.ABANDONED, traits.ABANDONED_BY_NAME]] = 1 / 16
# Neighbours share their evidence with these weights.
_CODE_KERNEL = np.array([0.4, 1, 0.4])
_GROUP_KERNEL = 0.7 ** np.array([4, 1, 0, 1, 4])
# Each of these sorts a family's cells into groups that share a factor: by age, by usual gap, and by
# age relative to that gap. So a cell with little evidence borrows from those that are like it.
_GAP_OF_CELL, _AGE_OF_CELL = np.indices((traits.CURVES_PER_FAMILY, AGE_BUCKETS)).reshape(2, -1)
_GROUPINGS = (
    _AGE_OF_CELL,
    _GAP_OF_CELL,
    np.where(_GAP_OF_CELL, 3 * AGE_BUCKETS - _GAP_OF_CELL, 0) + _AGE_OF_CELL,
)


def fit_factors(evidence: Evidence) -> Reals:
    """Returns the factor of each code."""
    factors = np.ones(traits.CODES)
    for codes in traits.COMPARED_CODES:
        hits, expected = evidence.code_hits[codes], evidence.code_expected[codes]
        # An error that all codes of a trait have in common belongs to the curves.
        expected = expected * (hits.sum() + 1e-9) / (expected.sum() + 1e-9)
        if codes != traits.KIND_CODES:
            hits, expected = (np.convolve(each, _CODE_KERNEL, "same") for each in (hits, expected))
        prior = _PRIOR_PROMPTS_OF_CODE
        factors[codes] = (hits + prior * _PRIOR_FACTORS[codes]) / (expected + prior)
    return factors


def remote_odds(evidence: Evidence) -> Reals:
    """Returns the factor for the value of a block that a replica holds, by its code for turns.

    A replica offers a block again when it drops it, so until then the tier's copy serves only
    other replicas. The block's children are dropped before it and serve only its holder, which is
    why the factor is the odds of a remote reuse and not its probability.
    """
    overall = (evidence.remote_hits.sum() + 1) / (evidence.held_hits.sum() + 1)
    remote_share = (evidence.remote_hits + overall) / (evidence.held_hits + 1)
    odds: Reals = remote_share / np.maximum(1 - remote_share, remote_share)
    return odds


def fit_curves(evidence: Evidence) -> tuple[Reals, Reals, float]:
    """Returns each cell's rate of reuse, its density at each level, and the longest likely gap."""
    hits = evidence.cell_hits.reshape(-1, len(_AGE_OF_CELL))
    exposure_s = evidence.cell_exposure_s.reshape(hits.shape)
    gaps_s = [_usual_gap_s(each) for each in hits]
    rates = [_rates(*family) for family in zip(hits, exposure_s, gaps_s, strict=True)]
    densities = [_densities(*family) for family in zip(rates, gaps_s, strict=True)]
    return np.concatenate(rates), np.concatenate(densities, 1), _LATEST_GAPS * gaps_s[0]


def _usual_gap_s(hits: Reals) -> float:
    weights = hits.reshape(-1, AGE_BUCKETS).sum(0) + 1e-9
    return float(2 ** (np.log2(_MIDDLES_S) @ weights / weights.sum()))


def _rates(hits: Reals, exposure_s: Reals, usual_gap_s: float) -> Reals:
    # Before there is evidence, the rate of reuse falls with age alone, which gives LRU.
    rates = 1 / (_MIDDLES_S + usual_gap_s).take(_AGE_OF_CELL)
    rates *= (hits.sum() + 0.1) / (exposure_s @ rates + 1)
    factors = [np.ones(len(rates)) for _ in _GROUPINGS]
    # The groupings overlap, so each is fitted again once the others have been.
    for _ in range(2):
        for factor, groups in zip(factors, _GROUPINGS, strict=True):
            rates /= factor
            seen, expected = (
                np.convolve(np.bincount(groups, each), _GROUP_KERNEL, "same")
                for each in (hits, exposure_s * rates)
            )
            ratios = (seen + _PRIOR_PROMPTS_OF_GROUP) / (expected + _PRIOR_PROMPTS_OF_GROUP)
            factor[:] = ratios.take(groups)
            rates *= factor
    rates *= (hits + _PRIOR_PROMPTS_OF_CELL) / (exposure_s * rates + _PRIOR_PROMPTS_OF_CELL)
    return rates.reshape(-1, AGE_BUCKETS)


def _densities(rates: Reals, usual_gap_s: float) -> Reals:
    """Returns the highest hit density that a block reaches if it is kept until some later age.

    A block whose reuse is still far off has a low rate now, and may be worth keeping all the same.
    """
    first = int(AGE_EDGES_S[1:-1].searchsorted(_YOUNG_SHARE * usual_gap_s))
    ages = AGE_BUCKETS - first
    best = rates.T[first:, None, :] * FACTOR_LEVELS[1:, None]
    chance = np.minimum(-np.expm1(-best * AGE_WIDTHS_S[first:, None, None]), 0.99)
    bucket_hits = np.cumprod(1 - chance, axis=0) / (1 - chance) * chance
    # These are the hits and the seconds of keeping from each bucket to the last.
    hits = bucket_hits[::-1].cumsum(0)[::-1]
    time_s = (bucket_hits / best)[::-1].cumsum(0)[::-1]
    np.maximum(best, hits / time_s, out=best)
    for ahead in (ahead for ahead in _HORIZONS if ahead < ages):
        within = (hits[:-ahead] - hits[ahead:]) / (time_s[:-ahead] - time_s[ahead:] + 1e-300)
        np.maximum(best[:-ahead], within, out=best[:-ahead])
    densities = np.zeros((len(FACTOR_LEVELS), *rates.shape))
    densities[1:, :, first:] = best.transpose(1, 2, 0)
    densities[:, :, :first] = densities[:, :, first, None]
    return densities

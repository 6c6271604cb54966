"""Learns how soon a block is used again, and from that its hit density.

Hit density is the number of hits that a block is expected to give for each second that it is kept.
The model is a life table with proportional hazards. A block's rate of reuse is the product of a
curve, which goes by its age and its usual gap between uses, and of a factor for each of its other
traits. Evicted blocks are followed too, so what is learnt does not depend on what was kept.
"""

from bisect import bisect
from typing import NamedTuple

import numpy as np

from kvstore.base.arrays import Flags, Numbers, Reals
from kvstore.eviction.evidence import AGE_BUCKETS, AGE_EDGES_S, AGE_WIDTHS_S, CELLS, Evidence
from kvstore.eviction.fitting import FACTOR_LEVELS, fit_curves, fit_factors, remote_odds
from kvstore.eviction.traits import CODES, CURVE, TURNS, codes_of

_INNER_EDGES_S = AGE_EDGES_S[1:-1]
_LISTED_EDGES_S, _LISTED_LEVELS = _INNER_EDGES_S.tolist(), FACTOR_LEVELS[1:-1].tolist()
_LEVEL_WIDTHS = np.diff(FACTOR_LEVELS)
# The model is fitted again when its evidence has grown by this share.
_REFIT_SHARE = 1 / 32
_MAX_REUSE_CHANCE = 0.9


class Stays(NamedTuple):
    """Blocks that waited for their next use, each from one age to another."""

    traits: Numbers
    weights: np.ndarray
    from_ages_s: Reals
    to_ages_s: Reals


class ReuseModel:
    """Estimates hit densities from the stays and reuses that `UseRecorder` gives it.

    It has no lock of its own. Only the shards of a simulated cluster share one.
    """

    def __init__(self) -> None:
        # What has been learnt since `take_news`.
        self._news = Evidence()
        self.adopt(Evidence())

    def take_news(self) -> Evidence:
        news, self._news = self._news, Evidence()
        return news

    def adopt(self, evidence: Evidence) -> None:
        """Goes on from the evidence of an earlier run or of a whole cluster, and keeps its news."""
        self.evidence = evidence
        evidence.add(self._news)
        self._fit()

    def densities(self, traits: Numbers, ages_s: Reals, held: Flags) -> Reals:
        codes = codes_of(traits)
        cells, into_s = _cells(codes, ages_s)
        factors = self._factors_of(codes)
        levels = FACTOR_LEVELS[1:-1].searchsorted(factors, "right")
        cells += levels * CELLS
        low = self._density.take(cells) + self._slope.take(cells) * into_s
        cells += CELLS
        high = self._density.take(cells) + self._slope.take(cells) * into_s
        share = (factors - FACTOR_LEVELS.take(levels)) / _LEVEL_WIDTHS.take(levels)
        densities: Reals = low + (high - low) * share
        densities[held] *= self._remote_odds.take(codes[held, TURNS])
        return densities

    def density(self, traits: int, age_s: float, held: bool) -> float:
        """Does what `densities` does, for a single block and without NumPy's overhead."""
        codes, factor = traits.to_bytes(8, "little"), 1.0
        for code in codes[:CURVE]:
            factor *= self._factors.item(code)
        bucket, level = bisect(_LISTED_EDGES_S, age_s), bisect(_LISTED_LEVELS, factor)
        cell = level * CELLS + codes[CURVE] * AGE_BUCKETS + bucket
        into_s = age_s - AGE_EDGES_S.item(bucket)
        low = self._density.item(cell) + self._slope.item(cell) * into_s
        high = self._density.item(cell + CELLS) + self._slope.item(cell + CELLS) * into_s
        share = (factor - FACTOR_LEVELS.item(level)) / _LEVEL_WIDTHS.item(level)
        density: float = low + (high - low) * share
        return density * self._remote_odds.item(codes[TURNS]) if held else density

    def late_reuses(self, traits: Numbers, late_s: float) -> Reals:
        """Returns how many reuses of each block should come after a gap of more than `late_s`."""
        codes = codes_of(traits)
        early, ever = (
            -np.expm1(-self._hazard_up_to(*_cells(codes, ages_s)) * self._factors_of(codes))
            for ages_s in np.full((len(traits), 2), (late_s, late_s + self._horizon_s)).T
        )
        # Every reuse gives the block the same chance of another.
        reuses: Reals = (ever - early) / (1 - np.minimum(ever, _MAX_REUSE_CHANCE))
        return reuses

    def learn(self, stays: Stays, held: Flags, local: Flags, prompts: float) -> None:
        """Takes in stays, of which the first `len(held)` ended in a reuse.

        For those, `held` says that a replica held the block, and `local` that it was the user.
        """
        new, codes, reused = Evidence(), codes_of(stays.traits), len(held)
        new.prompts = prompts
        scaled = stays.weights * self._factors_of(codes)
        start, end = _cells(codes, stays.from_ages_s), _cells(codes, stays.to_ages_s)
        new.cell_exposure_s += np.maximum(_exposure(*end, scaled) - _exposure(*start, scaled), 0)
        expected = scaled * np.maximum(self._hazard_up_to(*end) - self._hazard_up_to(*start), 0)
        new.code_expected += _by_code(codes, expected) / self._factors

        weights, turns = stays.weights[:reused], codes[:reused, TURNS]
        new.cell_hits += np.bincount(end[0][:reused], weights, CELLS)
        new.code_hits += _by_code(codes[:reused], weights)
        new.held_hits += np.bincount(turns, weights * held, CODES)
        new.remote_hits += np.bincount(turns, weights * (held & ~local), CODES)
        self.evidence.add(new)
        self._news.add(new)
        self._unfitted_prompts += prompts
        if self._unfitted_prompts > _REFIT_SHARE * self.evidence.prompts:
            self._fit()

    def _fit(self) -> None:
        self._unfitted_prompts = 0.0
        self._factors = fit_factors(self.evidence)
        self._remote_odds = remote_odds(self.evidence)
        rates, densities, self._horizon_s = fit_curves(self.evidence)
        self._rates, hazards = rates.ravel(), rates * AGE_WIDTHS_S
        self._hazard_before = (hazards.cumsum(1) - hazards).ravel()
        self._density = densities.ravel()
        self._slope = (np.diff(densities, append=densities[..., -1:]) / AGE_WIDTHS_S).ravel()

    def _factors_of(self, codes: np.ndarray) -> Reals:
        factors: Reals = self._factors.take(codes.T[:CURVE]).prod(0)
        return factors

    def _hazard_up_to(self, cells: Numbers, into_s: Reals) -> Reals:
        hazards: Reals = self._hazard_before.take(cells) + self._rates.take(cells) * into_s
        return hazards


def _cells(codes: np.ndarray, ages_s: Reals) -> tuple[Numbers, Reals]:
    """Returns each block's cell of the curves, and how far into that cell's bucket it is."""
    buckets = _INNER_EDGES_S.searchsorted(ages_s, "right")
    return codes[:, CURVE].astype(np.int64) * AGE_BUCKETS + buckets, ages_s - AGE_EDGES_S[buckets]


def _exposure(cells: Numbers, into_s: Reals, weights: Reals) -> Reals:
    """Returns the time that blocks have spent in each cell since they were used."""
    inside = np.bincount(cells, weights, CELLS).reshape(-1, AGE_BUCKETS)
    beyond = inside[:, ::-1].cumsum(1)[:, ::-1] - inside
    exposure: Reals = (beyond * AGE_WIDTHS_S).ravel() + np.bincount(cells, weights * into_s, CELLS)
    return exposure


def _by_code(codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.bincount(codes[:, :CURVE].ravel(), weights.repeat(CURVE), CODES)

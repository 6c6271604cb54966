"""Load or recompute: bookkeeping over measured speeds, with no I/O and no clock."""

from collections import deque
from statistics import median_low

# The fraction of the time spent on prefill that a tier in trouble may cost.
RISK_FRACTION = 0.05
# Delays shorter than this are a busy host's, and say little about the tier.
SLACK_S = 0.1
# What to allow while there is no prefill speed to weigh the tier against.
UNWEIGHED_SLACK_S = 1.0

# An accelerator computes a few hundred tokens in the time of one, so a smaller step shows
# only how fast the engine is at best.
_TELLING_STEP_TOKENS = 512
_PREFILL_SAMPLES = 9
_LOAD_DECAY = 0.75
# Within this factor of each other, link and engine gain a fifth or more by sharing a prefix.
_ALIKE_SPEEDS = 4


def affordable_wait_s(work_s: float) -> float:
    """How long the tier may hold up a request whose own work takes `work_s`."""
    return max(work_s * RISK_FRACTION, SLACK_S)


class LoadCostModel:
    """Measures how fast one engine prefills and loads, and says which of the two to do.

    It also says how long a request may wait for the tier. If such a wait times out, later requests
    skip it for a while, so that a slow tier costs at most `RISK_FRACTION` of the prefill time. With
    `always_load` it still measures, but never declines a load. One thread calls it.
    """

    def __init__(self, always_load: bool = False) -> None:
        self._always_load = always_load
        # Pauses are measured in this, so that retries cost a fixed fraction at any request rate.
        self._prefilled_s = 0.0
        self._prefill_s_per_token: deque[float] = deque(maxlen=_PREFILL_SAMPLES)
        self._best_case_s_per_token: float | None = None
        self._load_tokens = self._load_s = 0.0
        self._retry_loads_at = self._retry_lookups_at = self._retry_room_at = 0.0

    def speeds(self) -> tuple[float, float]:
        """Seconds to prefill a token and to load one. 0 for what is not measured."""
        load_s = self._load_s / self._load_tokens if self._load_tokens else 0.0
        return self._recompute_s(1) or 0.0, load_s

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._prefilled_s += seconds
        if tokens >= _TELLING_STEP_TOKENS:
            self._prefill_s_per_token.append(seconds / tokens)
        else:
            best = seconds / _TELLING_STEP_TOKENS
            self._best_case_s_per_token = min(best, self._best_case_s_per_token or best)

    def note_load(
        self, tokens: int, seconds: float, fell_behind: bool, size_tokens: int | None = None
    ) -> float:
        """`tokens` arrived. Returns the seconds that this saved, which may be below zero.

        A load with a checkpoint moves as many bytes as `size_tokens` without one would.
        """
        kept = 0.0 if fell_behind else _LOAD_DECAY
        self._load_tokens = self._load_tokens * kept + (0 if fell_behind else size_tokens or tokens)
        self._load_s = self._load_s * kept + seconds
        if (recompute_s := self._recompute_s(tokens)) is None:
            saved_s = -seconds if fell_behind else 0.0
        else:
            saved_s = recompute_s - seconds
        lost_s = max(-saved_s, SLACK_S if fell_behind else 0)
        self._retry_loads_at = self._prefilled_s + lost_s / RISK_FRACTION
        return saved_s

    def note_late_lookup(self, waited_s: float) -> None:
        if waited_s:
            self._retry_lookups_at = self._prefilled_s + waited_s / RISK_FRACTION

    def max_lookup_wait_s(self, tokens: int) -> float:
        """How long a prompt may wait to hear what the tier has of it."""
        if self._always_load:
            return UNWEIGHED_SLACK_S
        if self._prefilled_s < self._retry_lookups_at:
            return 0.0
        if (recompute_s := self._recompute_s(tokens)) is None:
            return UNWEIGHED_SLACK_S
        return affordable_wait_s(recompute_s)

    def note_wait_for_room(self, waited_s: float) -> None:
        self._retry_room_at = max(self._retry_room_at, self._prefilled_s + waited_s / RISK_FRACTION)

    def max_room_wait_s(self, tokens: int) -> float:
        """How long a prompt may wait while what it will overwrite goes back to the tier."""
        if self._always_load:
            return UNWEIGHED_SLACK_S
        if self._prefilled_s < self._retry_room_at:
            return 0.0
        return affordable_wait_s(self._recompute_s(tokens) or 0.0)

    def worth_loading(
        self, tokens: int, round_trip_s: float, size_tokens: int | None = None
    ) -> bool:
        if (recompute_s := self.allowance_s(tokens)) is None:
            return True
        # Only a load can show that a slow tier has recovered, so its speed is forgotten in time.
        if self._prefilled_s >= self._retry_loads_at:
            return 2 * round_trip_s < recompute_s
        spare_s = recompute_s - 2 * round_trip_s
        return self._load_s * (size_tokens or tokens) < spare_s * self._load_tokens

    def head_fraction(self) -> float:
        """How much of a prefix to compute while the rest loads, so that both end together."""
        prefill_s, load_s = self.speeds()
        if self._always_load or not (self._prefill_s_per_token and self._load_s):
            return 0.0
        # The last load fell behind. Loading a short tail measures by how much, at no cost.
        if not load_s:
            return 1 - 1 / _ALIKE_SPEEDS
        alike = 1 / _ALIKE_SPEEDS <= load_s / prefill_s <= _ALIKE_SPEEDS
        return load_s / (load_s + prefill_s) if alike else 0.0

    def allowance_s(self, tokens: int) -> float | None:
        """How long a load of `tokens` may take, or None if there is nothing to weigh it against."""
        return None if self._always_load else self._recompute_s(tokens)

    def _recompute_s(self, tokens: int) -> float | None:
        if self._prefill_s_per_token:
            return tokens * median_low(self._prefill_s_per_token)
        return None if self._best_case_s_per_token is None else tokens * self._best_case_s_per_token

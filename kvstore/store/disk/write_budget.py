"""How much more a drive may write."""

import time
from collections.abc import Callable

_DAY_S = 86_400


class WriteBudget:
    """A token bucket that limits a drive's wear. It holds a day's writes and refills over a day.

    `Drive` spends from it under its own lock. Readers need none, as `spent` is replaced in one
    step.
    """

    def __init__(
        self,
        bytes_per_day: int,
        spent_bytes: int = 0,
        spent_at: float = 0.0,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.bytes_per_day = bytes_per_day
        self._clock = clock
        self.spent = (spent_bytes, spent_at)

    @property
    def left_bytes(self) -> int:
        spent_bytes, spent_at = self.spent
        regained_bytes = int(max(self._clock() - spent_at, 0) / _DAY_S * self.bytes_per_day)
        return self.bytes_per_day - min(max(spent_bytes - regained_bytes, 0), self.bytes_per_day)

    def spend(self, size_bytes: int) -> None:
        self.spent = (self.bytes_per_day - self.left_bytes + size_bytes, self._clock())

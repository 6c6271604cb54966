"""Warnings that cannot flood a log."""

import logging
import math
import time

_QUIET_S = 30.0


class ThrottledLog:
    """Logs one warning for each cause, and then no more of that cause for 30 seconds.

    Callers count every case in a metric. There is no lock, because a race costs only one extra
    line.
    """

    def __init__(self, name: str) -> None:
        self._log = logging.getLogger(name)
        self._logged_at: dict[str, float] = {}

    def warn(self, cause: str, line: str) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(cause, -math.inf) >= _QUIET_S:
            self._logged_at[cause] = now
            self._log.warning("%s", line, extra={"cause": cause})

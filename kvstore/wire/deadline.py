"""How long an exchange may take."""

import time
from dataclasses import dataclass
from typing import Self

# A link slower than this loses to recompute, so it is not worth waiting for.
SLOWEST_BYTES_PER_S = 50e6


@dataclass(slots=True)
class Deadline:
    """The time limits of one exchange, which a call passes down to every wait.

    `ends_at` is the monotonic time by which the whole exchange must end. `silence_s` bounds each
    single wait for the other side. `credit_s` is time that the exchange can still `earn`.
    """

    ends_at: float
    silence_s: float
    credit_s: float = 0.0

    @classmethod
    def allowing(cls, silence_s: float, payload_bytes: int = 0) -> Self:
        """Returns a deadline that allows one silence, plus the payload at the slowest speed."""
        return cls(time.monotonic() + silence_s + payload_bytes / SLOWEST_BYTES_PER_S, silence_s)

    def left_s(self) -> float:
        """Returns the time left, and raises TimeoutError if there is none."""
        left_s = self.ends_at - time.monotonic()
        if left_s <= 0:
            raise TimeoutError("the deadline passed")
        return left_s

    def earn(self, seconds: float) -> None:
        """Moves the end later, for payload that has arrived. A race can only lose some of that."""
        self.ends_at += seconds
        self.credit_s = max(self.credit_s - seconds, 0.0)

    def has_passed(self) -> bool:
        return time.monotonic() >= self.ends_at

    def wait_s(self) -> float:
        return min(self.left_s(), self.silence_s)

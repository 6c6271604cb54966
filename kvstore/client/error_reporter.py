"""How a client tells of trouble in the tier: a metric each time, and one log line."""

import ssl

from prometheus_client import Counter

from kvstore.base.throttled_log import ThrottledLog
from kvstore.wire.address import Address
from kvstore.wire.control import RefusedError
from kvstore.wire.packed import ProtocolError

_ERRORS = Counter(
    "kvstore_client_troubles", "Short counts that were not plain misses.", ["shard", "cause"]
)


class ErrorReporter:
    """Counts and logs the trouble that one `ShardClient` has, by cause, from any thread."""

    def __init__(self, shard: Address) -> None:
        self._shard = shard
        self._log = ThrottledLog("kvstore.client")

    def count(self, cause: str) -> None:
        _ERRORS.labels(str(self._shard), cause).inc()

    def report(self, cause: str, detail: object) -> None:
        self.count(cause)
        self.warn(cause, detail)

    def warn(self, cause: str, detail: object) -> None:
        self._log.warn(cause, f"kvstore shard {self._shard}: {cause}: {detail}")


def cause_of(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "timeout"
    if isinstance(error, RefusedError | ssl.SSLCertVerificationError):
        return "denied"
    return "protocol" if isinstance(error, ProtocolError) else "unreachable"

"""What the proxy counts. Labels come from its flags and from fixed words, never from a request."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from kvstore_router.proxy.replica import Replica


class Metrics:
    """The counters and gauges on the proxy's /metrics."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "kvstore_route", "registry": self.registry}
        self.attempts = Counter("attempts", "Requests sent on.", ["replica", "outcome"], **ours)
        self.refusals = Counter("refusals", "Requests that we answered.", ["cause"], **ours)
        self.unscored = Counter("unscored", "Requests routed from memory.", ["cause"], **ours)
        self.ignored_hints = Counter("ignored_hints", "Caching fields that were malformed.", **ours)
        self._up = Gauge("up", "1 while the replica is in the choice.", ["replica"], **ours)
        self._in_flight = Gauge("in_flight", "Our requests on it.", ["replica"], **ours)

    def follow(self, replica: Replica) -> None:
        self._up.labels(replica.url).set_function(lambda: replica.up)
        self._in_flight.labels(replica.url).set_function(lambda: replica.in_flight)

"""What the proxy counts. No label comes from a request."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from kvstore_router.proxy.replica import Replica

_OUTCOMES = ("answered", "failed", "abandoned")


class Metrics:
    """The counters and gauges on the proxy's /metrics."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "kvstore_route", "registry": self.registry}
        self.attempts = Counter("attempts", "Requests sent on.", ["replica", "outcome"], **ours)
        self.refusals = Counter("refusals", "Requests that we answered.", ["cause"], **ours)
        self.unscored = Counter("unscored", "Requests routed from memory.", ["cause"], **ours)
        self.ignored_hints = Counter("ignored_hints", "Caching fields that were malformed.", **ours)
        self.discovery_failures = Counter(
            "discovery_failures", "Lookups of replicas that failed.", ["source"], **ours
        )
        self._asleep = Gauge("asleep", "1 while the replica sleeps.", ["replica"], **ours)
        self._up = Gauge("up", "1 while the replica is in the choice.", ["replica"], **ours)
        self._in_flight = Gauge("in_flight", "Our requests on it.", ["replica"], **ours)

    def follow(self, replica: Replica) -> None:
        self._up.labels(replica.url).set_function(lambda: replica.up)
        self._in_flight.labels(replica.url).set_function(lambda: replica.in_flight)
        self._asleep.labels(replica.url).set_function(lambda: replica.asleep)
        for outcome in _OUTCOMES:
            self.attempts.labels(replica.url, outcome)

    def forget(self, replica: Replica) -> None:
        """Pods come and go, and each has a new address."""
        for gauge in (self._up, self._in_flight, self._asleep):
            gauge.remove(replica.url)
        for outcome in _OUTCOMES:
            self.attempts.remove(replica.url, outcome)

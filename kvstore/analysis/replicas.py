"""A trace as a tier meets it, behind a router and replicas that each keep an LRU cache."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvstore.analysis.trace import Request
from kvstore.base.prefix_lru import Lru, leading

# The `kv` router passes over a replica that has taken in this much more than the mean.
_MOST_LOAD = 1.25
_LEAST_GAP_S = 0.001


class Fleet(NamedTuple):
    """The engine replicas in front of a simulated tier, and the router that `play` applies."""

    replicas: int = 1
    replica_blocks: int = 0
    router: str = "kv"
    # The replica of each request, if a real router has chosen them already.
    routes: Sequence[int] = ()


class Step(NamedTuple):
    """One request after routing, as `play` gives it to a tier.

    The router does not look at the tier, so the same steps hold for every policy.
    """

    tokens: int
    chain: list[int]
    replica: int
    local_blocks: int
    # What the replica gives up for it, heads first.
    dropped: list[int]
    # The seconds since the trace began.
    at_s: float
    answer_tokens: int


def play(trace: Sequence[Request], fleet: Fleet) -> Iterator[Step]:
    caches = [Lru(fleet.replica_blocks) for _ in range(fleet.replicas)]
    for turn, at_s in enumerate(_arrival_times_s(trace)):
        tokens, chain, _, answer_tokens, _ = trace[turn]
        if not fleet.replica_blocks:
            yield Step(tokens, chain, 0, 0, [], at_s, answer_tokens)
            continue
        if fleet.routes:
            replica = fleet.routes[turn]
        else:
            replica = _follow_prefix(caches, chain) if fleet.router == "kv" else turn % len(caches)
        cache = caches[replica]
        local_blocks = leading(chain, cache)
        yield Step(tokens, chain, replica, local_blocks, cache.store(chain), at_s, answer_tokens)


def _arrival_times_s(trace: Sequence[Request]) -> Iterator[float]:
    """Times always rise. A trace without a time for every request has one request a second."""
    times_s = [request.at_s for request in trace if request.at_s is not None]
    if len(times_s) < len(trace) or len(set(times_s)) == 1:
        times_s = list(range(len(trace)))
    last_s = 0.0
    for at_s in times_s:
        yield (last_s := max(at_s - times_s[0], last_s + _LEAST_GAP_S))


def _follow_prefix(caches: list[Lru], chain: list[int]) -> int:
    """The longest match, and then the least load."""
    ceiling = _MOST_LOAD * sum(cache.written_blocks for cache in caches) / len(caches)
    return min(
        (-leading(chain, cache), cache.written_blocks, replica)
        for replica, cache in enumerate(caches)
        if cache.written_blocks <= ceiling
    )[2]

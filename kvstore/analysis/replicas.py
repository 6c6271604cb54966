"""A trace as a tier meets it, behind a router and replicas that each keep an LRU cache."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvstore.analysis.trace import Request
from kvstore.base.prefix_lru import Lru, leading

# The `kv` router passes over a replica that has taken in this much more than the mean.
_MOST_LOAD = 1.25


class Fleet(NamedTuple):
    """The engine replicas in front of a simulated tier, and the router that `play` applies."""

    replicas: int = 1
    replica_blocks: int = 0
    router: str = "kv"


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


def play(trace: Iterable[Request], fleet: Fleet) -> Iterator[Step]:
    caches = [Lru(fleet.replica_blocks) for _ in range(fleet.replicas)]
    for turn, (tokens, chain) in enumerate(trace):
        if not fleet.replica_blocks:
            yield Step(tokens, chain, 0, 0, [])
            continue
        replica = _follow_prefix(caches, chain) if fleet.router == "kv" else turn % len(caches)
        cache = caches[replica]
        yield Step(tokens, chain, replica, leading(chain, cache), cache.store(chain))


def _follow_prefix(caches: list[Lru], chain: list[int]) -> int:
    """The longest match, and then the least load."""
    ceiling = _MOST_LOAD * sum(cache.written_blocks for cache in caches) / len(caches)
    return min(
        (-leading(chain, cache), cache.written_blocks, replica)
        for replica, cache in enumerate(caches)
        if cache.written_blocks <= ceiling
    )[2]

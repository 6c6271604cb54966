"""What a load asks of a tier: from a stated target, or from a trace through the simulator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from kvstore.analysis.plan.roofline import Replica
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.simulate import Outcome, Simulation, Tier
from kvstore.analysis.trace import Request

# The last hits of a trace take far more room than the rest.
_SHARE_OF_POSSIBLE_HITS = 0.9
_SIZE_PRECISION = 1.05
_LEAST_SPAN_S = 0.001


@dataclass(frozen=True)
class Demand:
    """The capacity and throughput that `size_tier` must provide for one copy of each block."""

    requests_per_s: float
    token_hit_rate: float
    capacity_bytes: int
    read_bytes_per_s: float
    write_bytes_per_s: float
    # How many replicas would be busy recomputing what the tier serves.
    freed_replicas: float


def stated_demand(
    replica: Replica, tokens: int, requests_per_s: float, hit_rate: float, keep_s: float
) -> Demand:
    found = round(tokens * hit_rate)
    write_bytes_per_s = requests_per_s * (tokens - found) * replica.model.kv_bytes_per_token
    return Demand(
        requests_per_s,
        hit_rate,
        round(write_bytes_per_s * keep_s) + tokens * replica.model.kv_bytes_per_token,
        requests_per_s * found * replica.loaded_bytes_per_token,
        write_bytes_per_s,
        requests_per_s * replica.saved_s(tokens, 0, found),
    )


def trace_rate(times_s: Sequence[float | None]) -> float:
    known = [each for each in times_s if each is not None]
    if len(known) < len(times_s):
        raise ValueError(
            f"request {times_s.index(None) + 1:,} of the trace has no timestamp that is a number "
            "of milliseconds: give each one, or give --rate"
        )
    if max(known) - min(known) < _LEAST_SPAN_S:
        raise ValueError("the trace's timestamps are within a millisecond: give --rate")
    return len(known) / (max(known) - min(known))


class Replay(Simulation):
    """A simulation from which `make_plan` derives the demand of a trace.

    Its router follows prefixes, and its replicas cache as much as their memory holds.
    """

    def __init__(
        self,
        trace: Sequence[Request],
        replica: Replica,
        replicas: int,
        block_tokens: int,
        shards: int = 1,
    ) -> None:
        own_blocks = replica.layout.kv_room_tokens // block_tokens if replicas else 0
        super().__init__(trace, Fleet(replicas or 1, own_blocks), block_tokens, shards)
        self.block_bytes = block_tokens * replica.model.kv_bytes_per_token
        self._replica = replica
        self._found_blocks: list[int] = []

    def run_on(self, tier: Tier) -> Outcome:
        self._found_blocks = [tier.serve(step) for step in self.steps]
        return Outcome(self._hit_rate(self._found_blocks), tier.written_blocks)

    def hit_rates(self) -> tuple[float, float]:
        """With no tier, and with one that never evicts."""
        alone = self._hit_rate([step.local_blocks for step in self.steps])
        return alone, self.run("lru", self.distinct_blocks).token_hit_rate

    def demand(self, requests_per_s: float, hit_rate: float) -> Demand:
        """Of about the smallest LRU tier that reaches the hit rate."""
        reaches = cache(lambda blocks: self.run("lru", blocks).token_hit_rate >= hit_rate)
        low, high = 1.0, float(self.distinct_blocks)
        while high > low * _SIZE_PRECISION:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if reaches(math.ceil(middle)) else (middle, high)
        outcome = self.run("lru", blocks := math.ceil(high))
        loaded_tokens, saved_s = 0, 0.0
        for step, found_blocks in zip(self.steps, self._found_blocks, strict=True):
            local, found = (
                min(step.tokens, each * self._block_tokens)
                for each in (step.local_blocks, found_blocks)
            )
            if found > local:
                loaded_tokens += found - local
                saved_s += self._replica.saved_s(step.tokens, local, found)
        duration_s = len(self.steps) / requests_per_s
        return Demand(
            requests_per_s,
            outcome.token_hit_rate,
            blocks * self.block_bytes,
            loaded_tokens * self._replica.loaded_bytes_per_token / duration_s,
            outcome.written_blocks * self.block_bytes / duration_s,
            saved_s / duration_s,
        )

    def _hit_rate(self, found_blocks: list[int]) -> float:
        pairs = zip(self.steps, found_blocks, strict=True)
        hits = sum(min(step.tokens, blocks * self._block_tokens) for step, blocks in pairs)
        return hits / sum(step.tokens for step in self.steps)


def target_hit_rate(alone: float, most: float, wanted: float | None) -> float:
    if wanted is None:
        return alone + (most - alone) * _SHARE_OF_POSSIBLE_HITS
    if wanted > most:
        raise ValueError(f"--hit-rate {wanted:g} is out of reach: no tier gives over {most:.2%}")
    return wanted

"""What a load asks of a tier: from a stated target, or from a trace through the simulator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from kvstore.analysis.hybrid import Checkpoints
from kvstore.analysis.plan.roofline import Replica
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.simulate import Outcome, Simulation, Tier
from kvstore.analysis.trace import Request

# The last hits of a trace take far more room than the rest.
_SHARE_OF_POSSIBLE_HITS = 0.9
_SIZE_PRECISION = 1.05
_LEAST_SPAN_S = 0.001
# A simulation takes time for each block of each checkpoint.
_MOST_CHECKPOINT_BLOCKS = 128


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
    """Every prompt finds that share of its tokens, and stores the rest with one checkpoint."""
    wanted = round(tokens * hit_rate)
    end, found = replica.reusable_tokens(tokens), replica.reusable_tokens(wanted)
    written_bytes = (end - found) * replica.model.kv_bytes_per_token
    written_bytes += replica.checkpoint_bytes(replica.reusable_tokens(tokens - 1)) * (end > found)
    return Demand(
        requests_per_s,
        hit_rate if found == wanted else found / tokens,
        round(requests_per_s * written_bytes * keep_s) + replica.stored_bytes(tokens),
        requests_per_s * replica.loaded_bytes(found),
        requests_per_s * written_bytes,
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
        if replica.model.is_hybrid:
            trace, block_tokens = _in_larger_blocks(trace, block_tokens, replica.block_tokens)
        ends = [replica.reusable_tokens(max(request.tokens - 1, 0)) for request in trace]
        self.checkpoint_bytes = sum(map(replica.checkpoint_bytes, ends)) // len(trace)
        self.block_bytes = max(
            block_tokens * replica.model.kv_bytes_per_token,
            self.checkpoint_bytes // _MOST_CHECKPOINT_BLOCKS,
            1,
        )
        self.checkpoint_blocks = 0
        if replica.model.is_hybrid:
            self.checkpoint_blocks = max(round(self.checkpoint_bytes / self.block_bytes), 1)
        own_blocks = replica.layout.kv_room_tokens // block_tokens if replicas else 0
        fleet, checkpoints = Fleet(replicas or 1, own_blocks), Checkpoints(self.checkpoint_blocks)
        super().__init__(trace, fleet, block_tokens, shards, checkpoints)
        # A prompt stores at most two checkpoints: where it leaves a prefix, and at its end.
        self._most_blocks = self.distinct_blocks + 2 * self.checkpoint_blocks * len(trace)
        self._replica = replica
        self._found_blocks: list[int] = []

    def run_on(self, tier: Tier) -> Outcome:
        # The simulated hybrid engine knows nothing of its replica's own cache.
        self._found_blocks = [max(tier.serve(step), step.local_blocks) for step in self.steps]
        return Outcome(self._hit_rate(self._found_blocks), tier.written_blocks)

    def hit_rates(self) -> tuple[float, float]:
        """With no tier, and with one that never evicts."""
        alone = self._hit_rate([step.local_blocks for step in self.steps])
        return alone, self.run("lru", self._most_blocks).token_hit_rate

    def demand(self, requests_per_s: float, hit_rate: float) -> Demand:
        """Of about the smallest LRU tier that reaches the hit rate."""
        reaches = cache(lambda blocks: self.run("lru", blocks).token_hit_rate >= hit_rate)
        low, high = 1.0, float(max(self._most_blocks, 1))
        while high > low * _SIZE_PRECISION:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if reaches(math.ceil(middle)) else (middle, high)
        outcome = self.run("lru", blocks := math.ceil(high))
        loaded_bytes, saved_s = 0, 0.0
        for step, found_blocks in zip(self.steps, self._found_blocks, strict=True):
            local, found = (
                min(step.tokens, each * self._block_tokens)
                for each in (step.local_blocks, found_blocks)
            )
            if found > local:
                loaded_bytes += self._replica.loaded_bytes(found, local)
                saved_s += self._replica.saved_s(step.tokens, local, found)
        duration_s = len(self.steps) / requests_per_s
        return Demand(
            requests_per_s,
            outcome.token_hit_rate,
            blocks * self.block_bytes,
            loaded_bytes / duration_s,
            outcome.written_blocks * self.block_bytes / duration_s,
            saved_s / duration_s,
        )

    def _hit_rate(self, found_blocks: list[int]) -> float:
        pairs = zip(self.steps, found_blocks, strict=True)
        hits = sum(min(step.tokens, blocks * self._block_tokens) for step, blocks in pairs)
        return hits / sum(step.tokens for step in self.steps)


def _in_larger_blocks(
    trace: Sequence[Request], block_tokens: int, least_tokens: int
) -> tuple[list[Request], int]:
    """Keeps every so many ids of each chain. That is enough, as an id stands for all before it."""
    step = max(round(least_tokens / block_tokens), 1)
    chains = (request.chain[: request.tokens // block_tokens] for request in trace)
    pairs = zip(trace, chains, strict=True)
    larger = [request._replace(chain=chain[step - 1 :: step]) for request, chain in pairs]
    return larger, step * block_tokens


def target_hit_rate(alone: float, most: float, wanted: float | None) -> float:
    if wanted is None:
        return alone + (most - alone) * _SHARE_OF_POSSIBLE_HITS
    if wanted > most:
        raise ValueError(f"--hit-rate {wanted:g} is out of reach: no tier gives over {most:.2%}")
    return wanted

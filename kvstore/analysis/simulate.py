"""The share of prompt tokens that nobody recomputes, under each policy."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple, Protocol

from kvstore.analysis import SHARD_POLICIES
from kvstore.analysis.baselines import Arc, LazyLru, Optimum
from kvstore.analysis.hybrid import BlockStore, Checkpoints, HybridEngine
from kvstore.analysis.replicas import Fleet, Step, play
from kvstore.analysis.shard_model import ClusterModel, owners_of, runs_of_blocks
from kvstore.analysis.trace import BLOCK_TOKENS, Request

_DENSE = Checkpoints(blocks=0)


class Tier(Protocol):
    """A cache that `Simulation` can replay a trace against: a model, a baseline or real shards."""

    @property
    def written_blocks(self) -> int: ...

    def serve(self, step: Step) -> int:
        """How many of the chain's blocks the replica has or loads."""


class Outcome(NamedTuple):
    """The result of one run, which `Simulation` returns to the commands that print it."""

    token_hit_rate: float
    written_blocks: int


class Simulation:
    """Replays one trace against tiers of any policy and size.

    `kvstore simulate`, `kvstore plan` and the eviction benchmark use it. Requests are routed to
    replicas once, and every run sees the same steps.
    """

    def __init__(
        self,
        trace: Sequence[Request],
        fleet: Fleet,
        block_tokens: int = BLOCK_TOKENS,
        shards: int = 1,
        checkpoints: Checkpoints = _DENSE,
    ) -> None:
        self._checkpoints = checkpoints
        self.steps = list(play(trace, fleet))
        blocks = {block for request in trace for block in request.chain}
        self.distinct_blocks, self._highest_block = len(blocks), max(blocks, default=0)
        self._shards = shards
        chains = (request.chain for request in trace) if shards > 1 else ()
        self.runs = runs_of_blocks(chains, block_tokens)
        self._block_tokens = block_tokens
        self._replicas_cache = fleet.replica_blocks > 0
        # These leading steps fill the tier, and are left out of the hit rate.
        self.warm_up_steps = 0

    @property
    def largest_tier_blocks(self) -> int:
        """No tier would store more, even with a checkpoint after every block."""
        return self.distinct_blocks * (1 + self._checkpoints.blocks)

    def run(self, policy: str, tier_blocks: int) -> Outcome:
        """Only the shard's own policies can store checkpoints. They and ARC are sharded."""
        if policy in SHARD_POLICIES:
            cluster = ClusterModel(
                policy, tier_blocks, self._shards, self._replicas_cache, self.runs
            )
            return self.run_hybrid_on(cluster) if self._checkpoints.blocks else self.run_on(cluster)
        if self._checkpoints.blocks:
            raise ValueError(f"the policy {policy} cannot be simulated with checkpoints")
        baselines: dict[str, Callable[[], Tier]] = {
            "arc": lambda: Arc(tier_blocks, self._shards, owners_of(self.runs, self._shards)),
            "lazy-lru": lambda: LazyLru(tier_blocks, self._replicas_cache),
            "optimum": lambda: Optimum(tier_blocks, self.steps),
        }
        return self.run_on(baselines[policy]())

    def run_hybrid_on(self, store: BlockStore) -> Outcome:
        engine = HybridEngine(store, self._checkpoints, self._block_tokens, self._highest_block)
        return self.run_on(engine)

    def run_each(self, runs: Sequence[tuple[str, int]]) -> dict[tuple[str, int], Outcome]:
        """By policy and size, on all cores."""
        workers, forking = min(len(runs), len(os.sched_getaffinity(0))), get_context("fork")
        with ProcessPoolExecutor(workers, forking, _inherited.append, (self,)) as processes:
            return dict(zip(runs, processes.map(_run_inherited, runs), strict=True))

    def run_on(self, tier: Tier) -> Outcome:
        hits = [min(step.tokens, self._block_tokens * tier.serve(step)) for step in self.steps]
        tokens = sum(step.tokens for step in self.steps[self.warm_up_steps :])
        return Outcome(sum(hits[self.warm_up_steps :]) / tokens, tier.written_blocks)


# A forked process has the simulation already, where sending it would take longer than some runs.
_inherited: list[Simulation] = []


def _run_inherited(run: tuple[str, int]) -> Outcome:
    return _inherited[0].run(*run)

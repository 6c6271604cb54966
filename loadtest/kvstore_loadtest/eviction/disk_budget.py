"""A trace against a shard's real store and disk, when that may write only part of what arrives."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from kvstore.analysis.replicas import Step
from kvstore.analysis.shard_model import keys_of
from kvstore.analysis.simulate import Outcome, Simulation
from kvstore.base.arrays import Reals
from kvstore.base.labels import MARKS
from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.eviction.lru import TailFirstLru
from kvstore.keys import KEY_BYTES
from kvstore.store.disk.spec import DiskSpec
from kvstore.store.disk.tier import DiskTier
from kvstore.store.leases import PutUse
from kvstore.store.tiered_store import TieredStore
from kvstore.store.views import page_buffer

# Blocks are large enough for the pages of headers not to use up much of the budget.
_BLOCK_BYTES = 8 << 10
_WRITTEN_SHARE = 1 / 3
_WAIT_S = 60.0
# A budget starts with a day's writes in hand. The trace stands for this many days, so that most of
# it is played in the steady state.
_DAYS, _DAY_S = 9, 86_400


class _WithoutDemand(HitDensityPolicy):
    """Memory is run as ever, but the disk learns nothing and so writes in order of arrival."""

    def demand(self, keys: bytes) -> Reals:
        return np.full(len(keys) // KEY_BYTES, np.nan)


def compare_on_budget(simulation: Simulation, memory_blocks: int) -> dict[str, Outcome]:
    outcomes, speed = {}, _DAYS * _DAY_S / simulation.steps[-1].at_s
    budget_bytes = int(simulation.distinct_blocks * _BLOCK_BYTES * _WRITTEN_SHARE)
    for name, kind in (("In order of arrival", _WithoutDemand), ("By demand", HitDensityPolicy)):
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(_StoreWithDisk(kind, memory_blocks, Path(folder), budget_bytes, speed)) as tier,
        ):
            outcomes[name] = simulation.run_on(tier)
    return outcomes


class _StoreWithDisk:
    """Makes a session's calls on the trace's own clock. The disk has room for its whole budget."""

    def __init__(
        self,
        kind: type[HitDensityPolicy],
        memory_blocks: int,
        folder: Path,
        budget_bytes: int,
        speed: float,
    ) -> None:
        self._now_s = 0.0
        disk = DiskTier(
            [DiskSpec(folder, 2 * budget_bytes)],
            TailFirstLru(),
            budget_bytes // (_DAYS + 1),
            budget_clock=lambda: self._now_s * speed,
        )
        arena = page_buffer(memory_blocks * _BLOCK_BYTES)
        self._store = TieredStore(arena, kind(lambda: self._now_s), [disk])

    @property
    def written_blocks(self) -> int:
        return self._store.tier_statuses()[0].written_blocks

    def close(self) -> None:
        self._store.close()

    def serve(self, step: Step) -> int:
        self._now_s, store, found = step.at_s, self._store, 0
        keys, sizes = keys_of(step.chain), np.full(len(step.chain), _BLOCK_BYTES)
        for read in store.read(keys, sizes, _WAIT_S, _WAIT_S):
            found += len(read.lease.slots) * store.memory.release(read)
        put = store.reserve(keys, sizes, b"", _WAIT_S, _WAIT_S, use=PutUse(may_decline=True))
        store.commit(put, np.zeros(len(sizes), MARKS))
        while store.tier_statuses()[0].backlog_blocks:
            time.sleep(0.0002)
        return found

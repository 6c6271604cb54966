"""The simulator's requests against real shards, through real clients, with every byte checked."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Self

import kvstore
from kvstore.analysis.replicas import Fleet, Step
from kvstore.analysis.shard_model import keys_of, shard_ids
from kvstore.keys import Key
from kvstore.local import LocalError, local_shard
from kvstore_loadtest.cluster.local import LocalCluster

BLOCK_BYTES = 4096


class RealTier:
    """Real shards, whose simulated replicas call the client as the vLLM connector does."""

    def __init__(
        self,
        tier_blocks: int,
        fleet: Fleet,
        shards: int = 1,
        runs: Mapping[int, int] | None = None,
        speed: float = math.inf,
    ) -> None:
        """A cluster needs the simulation's `runs` to place blocks as that does.

        The trace's time passes `speed` times as fast as real time, if the shards keep up.
        """
        self._speed = speed
        self._runs = dict(runs or {})
        self.written_blocks = 0
        self._shard_bytes = tier_blocks // shards * BLOCK_BYTES
        self._fleet = fleet
        self._shard_count = shards
        self._parents: dict[bytes, bytes] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._shard_count == 1:
                shards = [stack.enter_context(local_shard(self._shard_bytes))]
            else:
                cluster = stack.enter_context(LocalCluster())
                names = shard_ids(self._shard_count)
                shards = [cluster.add(self._shard_bytes, "--id", name) for name in names]
                cluster.settle(*shards)
            self.shards = shards
            self._cache = stack.enter_context(kvstore.connect(shards[0].address, timeout_s=30))
            self._replicas = [
                stack.enter_context(self._cache.replica(f"replica-{number}"))
                for number in range(self._fleet.replicas if self._fleet.replica_blocks else 0)
            ]
            self._stack = stack.pop_all()
        self._started_at = time.monotonic()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def disconnect(self) -> None:
        """Closes the client, which then tells the shards of its last prompts."""
        self._cache.close()

    def serve(self, step: Step) -> int:
        self.wait_until(step.at_s)
        keys, local = self._keys(step.chain), step.local_blocks
        self._parents.update(zip(keys[1:], keys, strict=False))
        found_blocks = self._cache.lookup(keys[local:], is_prompt=not self._replicas)
        loaded = self._get(keys[local : local + found_blocks])
        if not self._replicas:
            self._put(keys, [position >= loaded for position in range(len(keys))])
            return loaded
        replica, dropped = self._replicas[step.replica], self._keys(step.dropped)
        wanted = replica.use(keys, local, loaded, answer_tokens=step.answer_tokens)
        if dropped:
            self._put(dropped, replica.drop(dropped).result())
        self._put(keys, wanted.result())
        return local + loaded

    # These make it a `BlockStore`, for a simulated hybrid engine.

    def wait_until(self, at_s: float) -> None:
        time.sleep(max(self._started_at + at_s / self._speed - time.monotonic(), 0))

    def has_all(self, blocks: Sequence[int]) -> bool:
        return self.lookup(blocks) == len(blocks)

    def lookup(self, blocks: Sequence[int]) -> int:
        return self._cache.lookup(self._keys(blocks), is_prompt=False)

    def get(self, blocks: Sequence[int]) -> None:
        self._get(self._keys(blocks))

    def put(self, blocks: Sequence[int], ancestors: Sequence[int], checkpoint: bool) -> None:
        if checkpoint:
            self._runs.update(dict.fromkeys(blocks, self._runs.get(ancestors[-1], 0)))
        keys, parent = self._keys(blocks), keys_of(ancestors[-1:]) or None
        self.written_blocks += self._cache.put(
            keys, _blocks(keys), parent, checkpoint=checkpoint, required=True
        )

    def _keys(self, blocks: Sequence[int]) -> list[bytes]:
        keys = [Key(keys_of([block])) for block in blocks]
        for key, block in zip(keys, blocks, strict=True):
            key.run = self._runs.get(block, 0)
        return list(keys)

    def _get(self, keys: list[bytes]) -> int:
        into = [bytearray(BLOCK_BYTES) for _ in keys]
        loaded = self._cache.get(keys, into, reported=bool(self._replicas)) if keys else 0
        if into[:loaded] != _blocks(keys[:loaded]):
            raise LocalError("the tier gave wrong bytes")
        return loaded

    def _put(self, keys: list[bytes], wanted: list[bool]) -> None:
        """One call for each run of a chain."""
        parents, run = self._parents, 0
        runs = [
            (key, run := run + (at == 0 or not wanted[at - 1] or parents.get(key) != keys[at - 1]))
            for at, key in enumerate(keys)
            if wanted[at]
        ]
        for _, pairs in groupby(runs, lambda pair: pair[1]):
            some = [key for key, _ in pairs]
            self.written_blocks += self._cache.put(
                some, _blocks(some), parents.get(some[0]), reported=bool(self._replicas)
            )


def _blocks(keys: list[bytes]) -> list[bytes]:
    return [key * (BLOCK_BYTES // len(key)) for key in keys]

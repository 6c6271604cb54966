"""Shards with their own policy code, told what a shard would tell it, over blocks of one size."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress, islice

import numpy as np

from kvstore.analysis.replicas import Step
from kvstore.base.arrays import Flags
from kvstore.base.rendezvous import RendezvousHash
from kvstore.eviction.policy import Arrival, Cause, Policy, Use, has_room
from kvstore.keys import KEY_BYTES
from kvstore.wire import shard_pb2 as pb


def keys_of(blocks: Sequence[int]) -> bytes:
    return b"".join([block.to_bytes(KEY_BYTES, "little") for block in blocks])


def shard_ids(count: int) -> list[str]:
    return [f"shard-{number}" for number in range(count)]


class ClusterModel:
    """A simulated tier whose shards run the real eviction policy. `Simulation` drives it.

    Replicas that have a cache report to it as the vLLM connector does. Others only get and put.
    """

    def __init__(
        self,
        make_policy: Callable[[], Policy],
        capacity_blocks: int,
        shards: int,
        reports: bool,
        highest_block: int,
    ) -> None:
        self._shards = [_Shard(make_policy(), capacity_blocks // shards) for _ in range(shards)]
        self._reports = reports
        placement = RendezvousHash([pb.Member(id=name, weight=1) for name in shard_ids(shards)], 1)
        owners = placement.rank(keys_of(range(highest_block + 1)), 1)[:, 0]
        self._owners = [self._shards[owner] for owner in owners.tolist()]

    @property
    def written_blocks(self) -> int:
        return sum(shard.written_blocks for shard in self._shards)

    def serve(self, step: Step) -> int:
        chain, found = step.chain, step.local_blocks
        while found < len(chain) and chain[found] in self._owners[chain[found]].slots:
            found += 1
        if not self._reports:
            for shard, (blocks, positions) in self._split(chain).items():
                read = [
                    shard.slots[b] for b, at in zip(blocks, positions, strict=True) if at < found
                ]
                shard.policy.read(read)
                shard.put(blocks, [b for b in blocks if b not in shard.slots], Cause.PUT)
            return found
        answers = [
            (shard, blocks, shard.use(blocks, positions, step, found))
            for shard, (blocks, positions) in self._split(chain).items()
        ]
        for shard, (blocks, _) in self._split(step.dropped).items():
            shard.put(
                [], shard.asks_for(blocks, shard.policy.drop(keys_of(blocks))), Cause.REPORTED
            )
        for shard, blocks, wanted in answers:
            shard.put(blocks, [b for b in wanted if b not in shard.slots], Cause.REPORTED)
        return found

    def _split(self, blocks: list[int]) -> dict["_Shard", tuple[list[int], list[int]]]:
        """Each shard's blocks, and their positions."""
        if len(self._shards) == 1 and blocks:
            return {self._shards[0]: (blocks, list(range(len(blocks))))}
        by_shard: dict[_Shard, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for position, block in enumerate(blocks):
            own, positions = by_shard[self._owners[block]]
            own.append(block)
            positions.append(position)
        return by_shard


class _Shard:
    """One shard of a `ClusterModel`. It calls its policy as `MemoryTier` does, without bytes."""

    def __init__(self, policy: Policy, capacity_blocks: int) -> None:
        self.policy = policy
        self.slots: dict[int, int] = {}
        self.written_blocks = 0
        self._capacity_blocks = capacity_blocks
        self._block_by_slot: dict[int, int] = {}

    def use(self, blocks: list[int], positions: list[int], step: Step, found: int) -> list[int]:
        at, local = np.array(positions), step.local_blocks
        # A replica's cache has no gaps, so all that it lacked follows what it had.
        use = Use(keys_of(blocks), at, len(step.chain), local, found, newly_held=at >= local)
        slots = np.array([self.slots.get(block, 0) for block in blocks])
        return self.asks_for(blocks, self.policy.use(use, slots))

    def asks_for(self, blocks: list[int], worth: Flags) -> list[int]:
        worth |= has_room(self._capacity_blocks - len(self.slots), self._capacity_blocks)
        return [block for block in compress(blocks, worth.tolist()) if block not in self.slots]

    def put(self, chain: list[int], new: list[int], cause: Cause) -> None:
        if not new:
            return
        policy, slots, blocks = self.policy, self.slots, self._block_by_slot
        kept = [slots[block] for block in chain if block in slots]
        new = new[: self._capacity_blocks - len(kept)]
        free = list(range(len(slots) + 1, min(len(slots) + len(new), self._capacity_blocks) + 1))
        if len(free) < len(new):
            policy.pin(kept)
            free += (victims := list(islice(policy.victims(), len(new) - len(free))))
            for slot in victims:
                del slots[blocks[slot]]
            policy.unpin(kept)
        new = new[: len(free)]
        slots.update(zip(new, free, strict=True))
        blocks.update(zip(free, new, strict=True))
        self.written_blocks += len(new)
        above = dict(zip(chain[1:], map(slots.get, chain), strict=False))
        parents = [above.get(block) or 0 for block in new]
        policy.admit(free, parents, Arrival(keys_of(new), cause))
        policy.touch([slots[block] for block in chain or new if block in slots])

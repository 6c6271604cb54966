"""Shards with their own policy code, told what a shard would tell it, over blocks of one size."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, islice

import numpy as np

from kvstore.analysis.replicas import Step
from kvstore.base.arrays import Flags
from kvstore.base.rendezvous import RendezvousHash
from kvstore.eviction.policy import Arrival, Cause, Policy, Use, has_room
from kvstore.keys import KEY_BYTES, run_named_by, starts_a_run
from kvstore.wire import shard_pb2 as pb


def keys_of(blocks: Sequence[int]) -> bytes:
    return b"".join([block.to_bytes(KEY_BYTES, "little") for block in blocks])


def runs_of_blocks(chains: Iterable[Sequence[int]], block_tokens: int) -> dict[int, int]:
    """Returns the run of each block, as `Namespace.keys` would give it."""
    runs: dict[int, int] = {}
    for chain in chains:
        run = 0
        for position, block in enumerate(chain):
            if block not in runs:
                is_first = starts_a_run(position * block_tokens, block_tokens)
                runs[block] = run_named_by(keys_of([block])) if is_first else run
            run = runs[block]
    return runs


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
        runs: Mapping[int, int],
    ) -> None:
        """`runs` has the run of every block. One shard needs none."""
        self._shards = [_Shard(make_policy(), capacity_blocks // shards) for _ in range(shards)]
        self._reports = reports
        members = [pb.Member(id=name, weight=1) for name in shard_ids(shards)]
        ranks = RendezvousHash(members, 1).rank(b"", 1, np.fromiter(runs.values(), np.uint32))
        owners = [self._shards[index] for index in ranks[:, 0].tolist()]
        self._owners: dict[int, _Shard] = dict(zip(runs, owners, strict=True))

    @property
    def held_blocks(self) -> list[int]:
        return [len(shard.slots) for shard in self._shards]

    @property
    def written_blocks(self) -> int:
        return sum(shard.written_blocks for shard in self._shards)

    def serve(self, step: Step) -> int:
        chain = step.chain
        found = step.local_blocks + self.lookup(chain[step.local_blocks :])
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

    def lookup(self, blocks: Sequence[int]) -> int:
        for count, block in enumerate(blocks):
            if block not in self._owner(block).slots:
                return count
        return len(blocks)

    def get(self, blocks: Sequence[int]) -> None:
        for shard, (own, _) in self._split(list(blocks)).items():
            shard.policy.read([shard.slots[block] for block in own])

    def put(self, blocks: Sequence[int], ancestors: Sequence[int], checkpoint: bool) -> None:
        if checkpoint:  # Its keys are parts of its anchor's.
            self._owners.update(dict.fromkeys(blocks, self._owner(ancestors[-1])))
        for shard, (own, _) in self._split(list(blocks)).items():
            # As the client does, this names the nearest ancestor that the shard owns.
            parent = next((each for each in reversed(ancestors) if self._owner(each) is shard), 0)
            new = [block for block in own if block not in shard.slots]
            if new:
                shard.put(own, new, Cause.PUT, parent, checkpoint)
            else:
                shard.policy.touch([shard.slots[block] for block in own])

    def _owner(self, block: int) -> "_Shard":
        """A checkpoint's piece that was never stored has no owner, and any shard lacks it."""
        return self._owners.get(block, self._shards[0])

    def _split(self, blocks: list[int]) -> dict["_Shard", tuple[list[int], list[int]]]:
        """Each shard's blocks, and their positions."""
        if len(self._shards) == 1 and blocks:
            return {self._shards[0]: (blocks, list(range(len(blocks))))}
        by_shard: dict[_Shard, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for position, block in enumerate(blocks):
            own, positions = by_shard[self._owner(block)]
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

    def put(
        self,
        chain: list[int],
        new: list[int],
        cause: Cause,
        parent: int = 0,
        checkpoint: bool = False,
    ) -> None:
        """Stores as many of the `new` blocks as fit. `parent` is the block before `chain`."""
        if not new:
            return
        policy, slots, blocks = self.policy, self.slots, self._block_by_slot
        kept = [slots[block] for block in (parent, *chain) if block in slots]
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
        parent_of = dict(zip(chain, (parent, *chain), strict=False))
        parents = [slots.get(parent if checkpoint else parent_of.get(block, 0), 0) for block in new]
        policy.admit(free, parents, Arrival(keys_of(new), cause, checkpoint=checkpoint))
        policy.touch([slots[block] for block in chain or new if block in slots])

"""Shards with their own policy code, told what a shard would tell it, over blocks of one size."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, islice

import numpy as np

from kvstore.analysis.replicas import Step
from kvstore.base.arrays import Flags
from kvstore.base.prompts import Prompt, whole_prompt
from kvstore.base.rendezvous import RendezvousHash
from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.eviction.lru import TailFirstLru
from kvstore.eviction.policy import Arrival, Cause, Offer, Policy, Use, has_room
from kvstore.eviction.reuse_model import ReuseModel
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


def owners_of(runs: Mapping[int, int], shards: int) -> dict[int, int]:
    """Returns the index of each block's shard."""
    members = [pb.Member(id=name, weight=1) for name in shard_ids(shards)]
    ranks = RendezvousHash(members, 1).rank(b"", 1, np.fromiter(runs.values(), np.uint32))
    return dict(zip(runs, ranks[:, 0].tolist(), strict=True))


class ClusterModel:
    """A simulated tier whose shards run the real eviction policy. `Simulation` drives it.

    Replicas that have a cache report to it as the vLLM connector does. Others only get and put.
    The shards share what they learn at once, where real ones take a few seconds.
    """

    def __init__(
        self,
        policy: str,
        capacity_blocks: int,
        shards: int,
        reports: bool,
        runs: Mapping[int, int],
    ) -> None:
        """`runs` has the run of every block. One shard needs none."""
        self._now_s = 0.0
        model = ReuseModel()
        self._shards = [
            _Shard(
                TailFirstLru()
                if policy == "lru"
                else HitDensityPolicy(lambda: self._now_s, model, shards > 1),
                capacity_blocks // shards,
            )
            for _ in range(shards)
        ]
        self._reports = reports
        self._owners = {block: self._shards[at] for block, at in owners_of(runs, shards).items()}
        # What the client has learnt from its last lookup of a prompt.
        self._prompt: Prompt | None = None

    @property
    def held_blocks(self) -> list[int]:
        return [len(shard.slots) for shard in self._shards]

    @property
    def written_blocks(self) -> int:
        return sum(shard.written_blocks for shard in self._shards)

    def serve(self, step: Step) -> int:
        self.wait_until(step.at_s)
        chain, by_shard = step.chain, self._split(step.chain)
        found = step.local_blocks + self._leading(chain[step.local_blocks :])
        self._prompt = self._recognize(chain)
        if not self._reports:
            self.get(chain[:found])
            self._put(chain, [], optional=True)
            return found
        answers = [
            (shard, blocks, shard.use(blocks, positions, step, found, self._prompt))
            for shard, (blocks, positions) in by_shard.items()
        ]
        for shard, (blocks, _) in self._split(step.dropped).items():
            shard.put([], shard.asks_for(blocks, shard.policy.drop(keys_of(blocks))))
        for shard, blocks, wanted in answers:
            shard.put(blocks, [block for block in wanted if block not in shard.slots])
        return found

    def wait_until(self, at_s: float) -> None:
        self._now_s = at_s

    def lookup(self, blocks: Sequence[int]) -> int:
        # A hybrid engine looks up in one process and loads in others, so no `Prompt` is passed on.
        return self._leading(blocks)

    def has_all(self, blocks: Sequence[int]) -> bool:
        return self._leading(blocks) == len(blocks)

    def get(self, blocks: Sequence[int]) -> None:
        for shard, (own, _) in self._split(list(blocks)).items():
            shard.policy.read([shard.slots[block] for block in own], self._prompt)

    def put(self, blocks: Sequence[int], ancestors: Sequence[int], checkpoint: bool) -> None:
        if not checkpoint:
            return self._put(list(blocks), ancestors, optional=False)
        # Its keys are parts of its anchor's.
        self._owners.update(dict.fromkeys(blocks, shard := self._owner(ancestors[-1])))
        new = [block for block in blocks if block not in shard.slots]
        return shard.put(list(blocks), new, ancestors[-1], checkpoint=True)

    def _put(self, blocks: list[int], ancestors: Sequence[int], optional: bool) -> None:
        for shard, (own, positions) in self._split(blocks).items():
            # As the client does, this names the nearest ancestor that the shard owns.
            parent = next((each for each in reversed(ancestors) if self._owner(each) is shard), 0)
            computed = [block not in shard.slots for block in own]
            offer = Offer(
                keys_of(own),
                keys_of([parent]) if parent else b"",
                np.array(computed),
                self._prompt,
                np.array(positions) + len(ancestors),
            )
            shard.put(own, list(compress(own, computed)), parent, offer, optional)

    def _leading(self, blocks: Sequence[int]) -> int:
        for count, block in enumerate(blocks):
            if block not in self._owner(block).slots:
                return count
        return len(blocks)

    def _recognize(self, chain: list[int]) -> Prompt | None:
        """Asks the shards about a prompt as a client does. A lone shard needs no such help."""
        if len(self._shards) == 1 or not chain:
            return None
        answers = []
        for shard, (own, positions) in self._split(chain).items():
            count, prompt = shard.policy.recognize(keys_of(own))
            if prompt:
                answers.append((positions[count - 1] + 1 if count else 0, prompt))
        return whole_prompt(answers, len(chain), keys_of(chain[-1:]))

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

    def use(
        self, blocks: list[int], positions: list[int], step: Step, found: int, prompt: Prompt | None
    ) -> list[int]:
        at, local = np.array(positions), step.local_blocks
        # A replica's cache has no gaps, so all that it lacked follows what it had.
        use = Use(keys_of(blocks), at, len(step.chain), local, found, newly_held=at >= local)
        use = use._replace(answer_tokens=step.answer_tokens, prompt=prompt)
        slots = np.array([self.slots.get(block, 0) for block in blocks])
        return self.asks_for(blocks, self.policy.use(use, slots))

    def asks_for(self, blocks: list[int], worth: Flags) -> list[int]:
        worth |= has_room(self._capacity_blocks - len(self.slots), self._capacity_blocks)
        return [block for block in compress(blocks, worth.tolist()) if block not in self.slots]

    def put(
        self,
        chain: list[int],
        new: list[int],
        parent: int = 0,
        offer: Offer | None = None,
        optional: bool = False,
        checkpoint: bool = False,
    ) -> None:
        """Stores as many of the `new` blocks as fit. `parent` is the block before `chain`."""
        if not (new or offer):
            return
        policy, slots, blocks = self.policy, self.slots, self._block_by_slot
        kept = [slots[block] for block in (parent, *chain) if block in slots]
        new = new[: self._capacity_blocks - len(kept)]
        free = list(range(len(slots) + 1, min(len(slots) + len(new), self._capacity_blocks) + 1))
        if len(free) < len(new):
            policy.pin(kept)
            lesser = policy.lesser_than(offer) if offer and optional else None
            for slot in islice(lesser or policy.victims(), len(new) - len(free)):
                del slots[blocks[slot]]
                free.append(slot)
            policy.unpin(kept)
        new = new[: len(free)]
        slots.update(zip(new, free, strict=True))
        blocks.update(zip(free, new, strict=True))
        self.written_blocks += len(new)
        parent_of = dict(zip(chain, (parent, *chain), strict=False))
        parents = [slots.get(parent if checkpoint else parent_of.get(block, 0), 0) for block in new]
        if offer:
            policy.put(offer)
        cause = Cause.PUT if offer or checkpoint else Cause.REPORTED
        policy.admit(free, parents, Arrival(keys_of(new), cause, checkpoint=checkpoint))
        policy.touch([slots[block] for block in chain or new if block in slots])

"""A call on a cluster: its keys split over the shards, which are all asked at once."""

import random
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from functools import partial
from typing import TypeVar

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.base.rendezvous import RendezvousHash
from kvstore.client import calls
from kvstore.client.buffers import Buffers
from kvstore.client.calls import PutOrigin
from kvstore.client.cluster_view import ClusterView, LiveShards
from kvstore.client.shard_client import ShardClient
from kvstore.keys import KEY_BYTES
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import leading, split_keys

T = TypeVar("T")

_NOT_FOUND = -1
_GET_ROUNDS = 3
_REMEMBERED_CHAINS = 1024
_ONE_SHARD = RendezvousHash([pb.Member()], 1)
# Engines seed the shared generator, all alike.
_random = random.SystemRandom()


class ScatterGather:
    def __init__(self, view: ClusterView) -> None:
        self._view = view
        # For the key that ends a recent call, the nearest ancestor on each shard. A shard keeps
        # only a parent that it has, and so its part of the chain's head.
        self._ancestors: dict[bytes, dict[ShardClient, bytes]] = {}

    def look_up(self, shards: LiveShards, keys: bytes, deadline: Deadline) -> int:
        listed = np.frombuffer(keys, KEY)
        holders = self._find(shards, listed, deadline, counted=True)
        count = leading(holders != _NOT_FOUND)
        if count and (last := listed[count - 1].tobytes()) not in self._ancestors:
            nearest = dict(zip(holders[:count].tolist(), range(count), strict=True))
            self._remember(
                last, {shards.clients[i]: listed[at].tobytes() for i, at in nearest.items()}
            )
        return count

    def present(self, keys: bytes, deadline: Deadline) -> Flags:
        holders = self._find(self.live_shards(deadline), np.frombuffer(keys, KEY), deadline, False)
        present: Flags = holders != _NOT_FOUND
        return present

    def locate(self, request: pb.Locate, deadline: Deadline) -> pb.Located:
        """As one shard that had every key would answer. Only first owners are asked."""
        shards, listed = self.live_shards(deadline), np.frombuffer(request.keys, KEY)
        owners = shards.placement.rank(request.keys, 1)[:, 0]
        positions_by_shard = {
            index: (owners == index).nonzero()[0] for index in np.unique(owners).tolist()
        }
        positions_by_shard = positions_by_shard or {
            _random.randrange(len(shards.clients)): np.arange(0)
        }
        asked = (
            (i, pb.Locate(keys=listed[at].tobytes(), replicas=request.replicas))
            for i, at in positions_by_shard.items()
        )
        replies = self.run_parallel(
            partial(calls.ask, shards.clients[i], pb.Request(locate=each), "located", deadline)
            for i, each in asked
        )
        answers = [reply.located if reply else pb.Located() for reply in replies]
        heard = [profile for answer in answers for profile in answer.profiles]
        latest = {each.name: each for each in sorted(heard, key=lambda each: -each.age_s)}
        present, held = np.zeros(len(listed), np.uint8), dict.fromkeys(latest, len(listed))
        for at, answer in zip(positions_by_shard.values(), answers, strict=True):
            if len(answer.present) == len(at):
                present[at] = np.frombuffer(answer.present, np.uint8)
            counts = dict(zip((each.name for each in answer.profiles), answer.held, strict=False))
            for name, most in held.items():
                if (count := counts.get(name, 0)) < len(at):
                    held[name] = min(most, int(at[count]))
        return pb.Located(present=present.tobytes(), profiles=latest.values(), held=held.values())

    def read(
        self, shards: LiveShards, keys: bytes, buffers: Buffers, deadline: Deadline, reported: bool
    ) -> int:
        """Each block is asked for where it should be. Only after a miss is it looked for."""
        listed = np.frombuffer(keys, KEY)
        filled = np.zeros(len(listed), np.bool_)
        wanted, holders = np.arange(len(listed)), _preferred_shards(shards, keys)
        for rounds_left in reversed(range(_GET_ROUNDS)):
            positions_by_shard = {
                index: wanted[holders == index] for index in np.unique(holders).tolist()
            }
            counts = self.run_parallel(
                partial(
                    calls.read,
                    *(shards.clients[i], listed[at].tobytes(), buffers, at, deadline, reported),
                )
                for i, at in positions_by_shard.items()
            )
            for positions, count in zip(positions_by_shard.values(), counts, strict=True):
                filled[positions[:count]] = True
            if filled.all() or not rounds_left or deadline.has_passed():
                break
            shards = self.live_shards(deadline)
            wanted = (~filled).nonzero()[0]
            holders = self._find(shards, listed[wanted], deadline, counted=False)
            if not (count := leading(holders != _NOT_FOUND)):
                break
            wanted, holders = wanted[:count], holders[:count]
        return leading(filled)

    def write(
        self,
        shards: LiveShards,
        keys: bytes,
        buffers: Buffers,
        origin: PutOrigin,
        deadline: Deadline,
    ) -> int:
        """To every owner. What a failing shard did not take goes to the next in rank."""
        listed = np.frombuffer(keys, KEY)
        stored = np.zeros(len(listed), np.bool_)
        parents = self._ancestors.get(origin.parent, {})
        ancestors = dict(parents)
        wanted = np.arange(len(listed))
        for is_retry in (False, True):
            positions_by_shard = {
                shard: wanted[at] for shard, at in shards.split_by_owner(listed[wanted]).items()
            }
            counts = self.run_parallel(
                partial(
                    calls.write,
                    *(shard, listed[at].tobytes(), buffers, at),
                    *(origin._replace(parent=parents.get(shard, origin.parent)), deadline),
                )
                for shard, at in positions_by_shard.items()
            )
            failed = np.zeros(len(listed), np.bool_)
            for (shard, positions), count in zip(positions_by_shard.items(), counts, strict=True):
                stored[positions[:count]] = True
                failed[positions[count:]] |= not shard.transport
                if count and not is_retry:
                    ancestors[shard] = listed[positions[count - 1]].tobytes()
            if is_retry or not failed.any() or deadline.has_passed():
                break
            shards, wanted = self.live_shards(deadline), failed.nonzero()[0]
        self._remember(keys[-KEY_BYTES:], ancestors)
        return leading(stored)

    def _find(
        self, shards: LiveShards, keys: np.ndarray, deadline: Deadline, counted: bool
    ) -> Numbers:
        """For each key, the first shard in rank that has it.

        Past its owners comes the shard that stands in for one. Any other that has it is still
        handing off.
        """
        ranks = shards.placement.rank(keys.tobytes(), shards.placement.copies + 1)
        asked: dict[int, tuple[Numbers, Numbers]] = {}
        for index in {*np.unique(ranks).tolist(), *shards.handing_off}:
            first = (ranks[:, 0] == index) & counted
            others = (ranks == index).any(axis=1) | (index in shards.handing_off)
            asked[index] = first.nonzero()[0], (others & ~first).nonzero()[0]
        answers = self.run_parallel(
            partial(
                calls.probe, shards.clients[i], keys[at].tobytes(), keys[too].tobytes(), deadline
            )
            for i, (at, too) in asked.items()
        )
        holds = np.zeros((len(keys), len(shards.clients)), np.bool_)
        for (index, positions), present in zip(asked.items(), answers, strict=True):
            if present is not None:
                holds[np.concatenate(positions), index] = present
        holders: Numbers = np.where(holds.any(axis=1), holds.argmax(axis=1), _NOT_FOUND)
        for column in ranks.T[::-1]:
            holders = np.where(holds[np.arange(len(keys)), column], column, holders)
        return holders

    def run_parallel(self, tasks: Iterable[Callable[[], T]]) -> list[T]:
        """None of them is running once this returns or raises."""
        own, *others = tasks
        futures = []
        try:
            for task in others:
                futures.append(self._view.threads.submit(task))
            first = own()
        finally:
            wait(futures)
        return [first, *(future.result() for future in futures)]

    def live_shards(self, deadline: Deadline) -> LiveShards:
        reached = self._view.live_shards(deadline)
        return reached if isinstance(reached, LiveShards) else LiveShards([reached], _ONE_SHARD, [])

    def _remember(self, key: bytes, ancestors: dict[ShardClient, bytes]) -> None:
        if len(self._ancestors) >= _REMEMBERED_CHAINS:
            self._ancestors = dict(list(self._ancestors.items())[_REMEMBERED_CHAINS // 2 :])
        self._ancestors[key] = ancestors


def _preferred_shards(shards: LiveShards, keys: bytes) -> Numbers:
    """A block's first owner, or any of the shards that have a hot one."""
    preferred = shards.placement.rank(keys, 1)[:, 0]
    if any(shard.hot_copies for shard in shards.clients):
        for position, key in enumerate(split_keys(keys)):
            if copies := shards.clients[preferred[position]].hot_copies.get(key):
                preferred[position] = _random.choice(shards.placement.rank(key, copies)[0].tolist())
    return preferred

"""Splits a call's keys over the shards, asks them all at once, and joins their answers."""

import random
from functools import partial

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.client import calls
from kvstore.client.buffers import Buffers, HostBuffers, StreamedBuffers
from kvstore.client.calls import PutOrigin
from kvstore.client.cluster_view import ClusterView, LiveShards
from kvstore.client.shard_client import ShardClient
from kvstore.keys import KEY_BYTES
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import leading, split_keys

# One exchange of a read: the shard, and the positions of the blocks that it is asked for.
_Stream = tuple[ShardClient, Numbers]

_NOT_FOUND = -1
_GET_ROUNDS = 3
_REMEMBERED_CHAINS = 1024
_TWO_STREAMS_FROM_BYTES = 32 << 20
# Engines all seed the global generator alike, and would then all pick the same shard.
_random = random.SystemRandom()


class ScatterGather:
    """Takes each call of a `Client` to the shards that own its keys. A lone shard owns them all.

    Keys are assigned to shards one by one, so the blocks of a chain are scattered over the cluster.
    A shard that fails counts as not having its blocks. Any thread may call this class. It has no
    lock, because its only state is a cache of hints for eviction, which a race can at worst lose.
    """

    def __init__(self, view: ClusterView) -> None:
        self._view = view
        # A shard evicts a chain from its tail, but can link a block only to a parent that it has
        # itself. So for the last key of each recent call we remember the chain's latest block on
        # each shard, and a put that continues the chain names that block as the parent.
        self._ancestors: dict[bytes, dict[ShardClient, bytes]] = {}

    def look_up(self, keys: bytes, deadline: Deadline) -> int:
        """Returns how many leading blocks are stored."""
        shards = self._view.live_shards(deadline)
        if shards.is_single:
            # The shard has whole chains, so it can count them itself.
            return calls.look_up(shards.clients[0], keys, deadline)
        if not keys:
            return 0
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
        """Returns whether each block is stored, without counting or fetching anything."""
        shards = self._view.live_shards(deadline)
        holders = self._find(shards, np.frombuffer(keys, KEY), deadline, counted=False)
        present: Flags = holders != _NOT_FOUND
        return present

    def locate(self, request: pb.Locate, deadline: Deadline) -> pb.Located:
        """Returns which blocks are stored, and how many leading ones each replica holds.

        Each key's first owner is asked, and the answers are joined as if one shard had every key.
        """
        shards, listed = self._view.live_shards(deadline), np.frombuffer(request.keys, KEY)
        owners = shards.rendezvous.rank(request.keys, 1)[:, 0]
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
        replies = self._view.run_parallel(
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

    def read(self, keys: bytes, buffers: Buffers, deadline: Deadline, reported: bool) -> int:
        """Fills the buffers, and returns how many leading ones were filled.

        Each block is first read from the shard that should have it. Only after a miss are the
        other shards asked whether they have it.
        """
        shards, listed = self._view.live_shards(deadline), np.frombuffer(keys, KEY)
        filled = np.zeros(len(listed), np.bool_)
        streams = _first_streams(shards, keys, buffers)
        for rounds_left in reversed(range(1 if shards.is_single else _GET_ROUNDS)):
            counts = self._view.run_parallel(
                partial(calls.read, shard, listed[at].tobytes(), buffers, at, deadline, reported)
                for shard, at in streams
            )
            for (_, positions), count in zip(streams, counts, strict=True):
                filled[positions[:count]] = True
            if not rounds_left or filled.all() or deadline.has_passed():
                break
            shards = self._view.live_shards(deadline)
            wanted = (~filled).nonzero()[0]
            holders = self._find(shards, listed[wanted], deadline, counted=False)
            if not (count := leading(holders != _NOT_FOUND)):
                break
            streams = _by_shard(shards, wanted[:count], holders[:count])
        return leading(filled)

    def write(self, keys: bytes, buffers: Buffers, origin: PutOrigin, deadline: Deadline) -> int:
        """Sends each block to all its owners, and returns how many leading ones are stored.

        If a shard fails, the blocks that it did not take are sent once more, to their new owners.
        """
        shards, listed = self._view.live_shards(deadline), np.frombuffer(keys, KEY)
        stored = np.zeros(len(listed), np.bool_)
        parents = self._ancestors.get(origin.parent, {})

        def send(positions_by_shard: dict[ShardClient, Numbers]) -> list[int]:
            counts = self._view.run_parallel(
                partial(
                    calls.write,
                    shard,
                    listed[at].tobytes(),
                    buffers,
                    at,
                    origin._replace(parent=parents[shard]) if shard in parents else origin,
                    deadline,
                )
                for shard, at in positions_by_shard.items()
            )
            for positions, count in zip(positions_by_shard.values(), counts, strict=True):
                stored[positions[:count]] = True
            return counts

        positions_by_shard = shards.split_by_owner(listed)
        counts = send(positions_by_shard)
        if shards.is_single or not keys:
            return leading(stored)

        ancestors, failed = dict(parents), np.zeros(len(listed), np.bool_)
        for (shard, positions), count in zip(positions_by_shard.items(), counts, strict=True):
            failed[positions[count:]] |= not shard.transport
            if count:
                ancestors[shard] = listed[positions[count - 1]].tobytes()
        if failed.any() and not deadline.has_passed():
            again = failed.nonzero()[0]
            new_owners = self._view.live_shards(deadline).split_by_owner(listed[again])
            send({shard: again[at] for shard, at in new_owners.items()})
        self._remember(keys[-KEY_BYTES:], ancestors)
        return leading(stored)

    def _find(
        self, shards: LiveShards, keys: np.ndarray, deadline: Deadline, counted: bool
    ) -> Numbers:
        """Returns the index of the best-ranked shard that has each key, or _NOT_FOUND.

        A key's owners are asked, and so is the next shard in rank, which takes the puts while an
        owner is down. Shards that are handing off are asked about every key. If `counted`, each
        key's first owner adds it to the lookup metrics.
        """
        ranks = shards.rendezvous.rank(keys.tobytes(), shards.rendezvous.copies + 1)
        asked: dict[int, tuple[Numbers, Numbers]] = {}
        for index in {*np.unique(ranks).tolist(), *shards.handing_off}:
            first = (ranks[:, 0] == index) & counted
            others = (ranks == index).any(axis=1) | (index in shards.handing_off)
            asked[index] = first.nonzero()[0], (others & ~first).nonzero()[0]
        answers = self._view.run_parallel(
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

    def _remember(self, key: bytes, ancestors: dict[ShardClient, bytes]) -> None:
        if len(self._ancestors) >= _REMEMBERED_CHAINS:
            self._ancestors = dict(list(self._ancestors.items())[_REMEMBERED_CHAINS // 2 :])
        self._ancestors[key] = ancestors


def _first_streams(shards: LiveShards, keys: bytes, buffers: Buffers) -> list[_Stream]:
    """Splits a read into the exchanges that run at the same time in its first round."""
    positions = np.arange(len(buffers.sizes))
    if not shards.is_single:
        return _by_shard(shards, positions, _preferred_shards(shards, keys))
    [shard] = shards.clients
    if not _worth_two_streams(shard, buffers):
        return [(shard, positions)]
    half = len(positions) // 2
    return [(shard, positions[:half]), (shard, positions[half:])]


def _by_shard(shards: LiveShards, positions: Numbers, holders: Numbers) -> list[_Stream]:
    return [(shards.clients[i], positions[holders == i]) for i in np.unique(holders).tolist()]


def _preferred_shards(shards: LiveShards, keys: bytes) -> Numbers:
    """Returns each block's first owner, or for a hot block a random shard that has a copy."""
    preferred = shards.rendezvous.rank(keys, 1)[:, 0]
    if any(shard.hot_copies for shard in shards.clients):
        for position, key in enumerate(split_keys(keys)):
            if copies := shards.clients[preferred[position]].hot_copies.get(key):
                holders = shards.rendezvous.rank(key, copies)[0]
                preferred[position] = _random.choice(holders.tolist())
    return preferred


def _worth_two_streams(shard: ShardClient, buffers: Buffers) -> bool:
    """One TCP stream is limited by the core that sends it, so a large read uses two."""
    return (
        shard.transport == "tcp"
        and isinstance(buffers, HostBuffers | StreamedBuffers)
        and len(buffers.sizes) > 1
        and int(buffers.sizes.sum()) >= _TWO_STREAMS_FROM_BYTES
    )

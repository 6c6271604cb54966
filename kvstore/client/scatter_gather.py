"""Splits a call's keys over the shards, asks them all at once, and joins their answers."""

import random
from collections.abc import Sequence
from functools import partial

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers, Runs
from kvstore.base.prompts import Prompt, whole_prompt
from kvstore.base.rendezvous import run_starts
from kvstore.base.token_causes import TokenCause, TokenCauses
from kvstore.client import calls
from kvstore.client.block_search import NOT_FOUND, BlockSearch
from kvstore.client.buffers import Buffers, HostBuffers, StreamedBuffers
from kvstore.client.calls import PutOrigin
from kvstore.client.cluster_view import ClusterView, LiveShards
from kvstore.client.explanation import explain_chain, unpack_causes
from kvstore.client.recent import Recent
from kvstore.client.shard_client import ShardClient
from kvstore.keys import KEY_BYTES
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import leading, pack_keys

# One exchange of a read: the shard, and the positions of the blocks that it is asked for.
_Stream = tuple[ShardClient, Numbers]

_GET_ROUNDS = 3
_TWO_STREAMS_FROM_BYTES = 32 << 20
# Engines all seed the global generator alike, and would then all pick the same shard.
_random = random.SystemRandom()


class ScatterGather:
    """Takes each call of a `Client` to the shards that own its keys. A lone shard owns them all.

    Keys are assigned to shards run by run, so a chain lies in a few parts on different shards.
    A shard that fails counts as not having its blocks. Any thread may call this class. It has no
    lock, because its only state is a cache of hints for eviction, which a race can at worst lose.
    """

    def __init__(self, view: ClusterView) -> None:
        self._view = view
        # A shard evicts a chain from its tail, but can link a block only to a parent that it has
        # itself. So for the last key of each recent call we remember the chain's latest block on
        # each shard, and a put that continues the chain names that block as the parent.
        self._ancestors = Recent[dict[ShardClient, bytes]]()
        # What a lookup learnt of its prompt, for the get that ends in a key, and for the put that
        # ends in or follows a key. The second also has the number of blocks up to that key.
        self._prompts_to_read = Recent[Prompt]()
        self._prompts_to_write = Recent[tuple[Prompt, int]]()

    def look_up(self, keys: Sequence[bytes], packed_keys: bytes, deadline: Deadline) -> int:
        """Returns how many leading blocks are stored."""
        shards = self._view.live_shards(deadline)
        if shards.is_single:
            # The shard has whole chains, so it can count them itself.
            return calls.look_up(shards.clients[0], packed_keys, deadline)
        return self._look_up_in_cluster(keys, packed_keys, shards, deadline)

    def explain(self, keys: Sequence[bytes], deadline: Deadline) -> TokenCauses:
        """Does what `look_up` does, and returns a cause for each key."""
        packed_keys, shards = pack_keys(keys), self._view.live_shards(deadline)
        if shards.is_single:
            request = pb.Request(lookup=pb.LookupRequest(keys=packed_keys, explain=True))
            if not (reply := calls.ask(shards.clients[0], request, "lookup", deadline)):
                cause = TokenCause.LATE if self._view.transport else TokenCause.LOST_SHARD
                return np.full(len(keys), cause, np.uint8)
            count, known = reply.lookup.count, unpack_causes(reply.lookup.causes, len(keys))
        else:
            known = unpack_causes(b"", len(keys))
            count = self._look_up_in_cluster(keys, packed_keys, shards, deadline, known)
        is_lost = self._view.has_lost_owners(packed_keys, partial(shards.runs_of, keys))
        return explain_chain(known, count, is_lost, alone=not self._view.topology.clustered)

    def _look_up_in_cluster(
        self,
        keys: Sequence[bytes],
        packed_keys: bytes,
        shards: LiveShards,
        deadline: Deadline,
        causes: TokenCauses | None = None,
    ) -> int:
        listed = np.frombuffer(packed_keys, KEY)
        search = self._search(shards, listed, shards.runs_of(keys), deadline)
        search.causes = causes
        count = leading((holders := search.find_leading(counted=True)) != NOT_FOUND)
        if count and (last := listed[count - 1].tobytes()) not in self._ancestors:
            nearest = dict(zip(holders[:count].tolist(), range(count), strict=True))
            self._ancestors.note(
                last, {shards.clients[i]: listed[at].tobytes() for i, at in nearest.items()}
            )
        if prompt := whole_prompt(search.recognized, len(keys), packed_keys[-KEY_BYTES:]):
            self._prompts_to_write.note(keys[-1], (prompt, prompt.blocks))
            if count:
                self._prompts_to_read.note(keys[count - 1], prompt)
            if 0 < count < len(keys):
                blocks = prompt.blocks - len(keys) + count
                self._prompts_to_write.note(keys[count - 1], (prompt, blocks))
        return count

    def pin(self, keys: Sequence[bytes], request: pb.Pin, deadline: Deadline) -> int:
        """Pins the leading stored blocks wherever they are, and returns how many."""
        listed, shards = np.frombuffer(pack_keys(keys), KEY), self._view.live_shards(deadline)
        holders = np.zeros(len(listed), np.int64)
        if not shards.is_single:
            holders = self._search(shards, listed, shards.runs_of(keys), deadline).find_leading(
                False
            )
        count, tasks = leading(holders != NOT_FOUND), []
        for shard, at in (streams := _by_shard(shards, np.arange(count), holders[:count])):
            own = pb.Pin(keys=listed[at].tobytes(), name=request.name, lasts_ms=request.lasts_ms)
            tasks.append(partial(calls.pin, shard, own, deadline))
        answers = zip(streams, self._view.run_parallel(tasks), strict=True)
        return min([count, *(int(at[pinned]) for (_, at), pinned in answers if pinned < len(at))])

    def unpin(self, request: pb.Pin, deadline: Deadline) -> None:
        """Tells every shard, because a pin stays where its block was when it was made."""
        clients = self._view.live_shards(deadline).clients
        self._view.run_parallel(partial(calls.pin, each, request, deadline) for each in clients)

    def prefetch(self, keys: Sequence[bytes], deadline: Deadline) -> None:
        listed, shards = np.frombuffer(pack_keys(keys), KEY), self._view.live_shards(deadline)
        requests = {
            shard: pb.Request(probe=pb.Probe(keys=listed[at].tobytes(), prefetch=True))
            for shard, at in shards.split_by_owner(listed, shards.runs_of(keys)).items()
        }
        calls.ask_each(requests, "probed", deadline, deadline.silence_s)

    def present(self, keys: Sequence[bytes], deadline: Deadline, by_key_too: bool = True) -> Flags:
        """Returns whether each block is stored, without counting or fetching anything."""
        packed_keys, shards = pack_keys(keys), self._view.live_shards(deadline)
        if shards.is_single:
            request = pb.Request(probe=pb.Probe(other_keys=packed_keys))
            reply = calls.ask(shards.clients[0], request, "probed", deadline)
            found = calls.probed(reply, len(keys))
            return np.zeros(len(keys), np.bool_) if found is None else found
        listed = np.frombuffer(packed_keys, KEY)
        search = self._search(shards, listed, shards.runs_of(keys), deadline)
        present: Flags = search.find_all(by_key_too) != NOT_FOUND
        return present

    def locate(
        self, keys: Sequence[bytes], replicas: Sequence[str], deadline: Deadline
    ) -> pb.Located:
        """Returns which blocks are stored, and how many leading ones each replica holds.

        Each key's first owner is asked, and the answers are joined as if one shard had every key.
        """
        shards, listed = self._view.live_shards(deadline), np.frombuffer(pack_keys(keys), KEY)
        runs = shards.runs_of(keys)
        owners = shards.rendezvous.rank(listed.tobytes(), 1, runs)[:, 0]
        positions_by_shard = {
            index: (owners == index).nonzero()[0] for index in np.unique(owners).tolist()
        }
        positions_by_shard = positions_by_shard or {
            _random.randrange(len(shards.clients)): np.arange(0)
        }
        asked = (
            (i, pb.Locate(keys=listed[at].tobytes(), replicas=replicas))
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
        if not shards.is_single and len(rest := (present == 0).nonzero()[0]):
            holders = self._search(shards, listed[rest], runs[rest], deadline).find_leading(False)
            present[rest] = holders != NOT_FOUND
        return pb.Located(present=present.tobytes(), profiles=latest.values(), held=held.values())

    def read(
        self, keys: Sequence[bytes], buffers: Buffers, deadline: Deadline, reported: bool
    ) -> int:
        """Fills the buffers, and returns how many leading ones were filled.

        Each block is first read from the shard that should have it. Only if that shard lacks it or
        is late are the other shards asked whether they have it.
        """
        listed, shards = np.frombuffer(pack_keys(keys), KEY), self._view.live_shards(deadline)
        filled, wait_s = np.zeros(len(listed), np.bool_), None
        if shards.is_single:
            streams = _streams_from_one(shards.clients[0], buffers)
        else:
            runs, wait_s = shards.runs_of(keys), self._view.usual_wait_s()
            sources = _preferred_shards(shards, listed, runs)
            streams = _by_shard(shards, np.arange(len(listed)), sources)
        prompt = self._prompts_to_read.pop(listed[-1:].tobytes(), None)
        read = partial(
            calls.read, buffers=buffers, deadline=deadline, reported=reported, prompt=prompt
        )
        for rounds_left in reversed(range(1 if shards.is_single else _GET_ROUNDS)):
            counts = self._view.run_parallel(
                partial(read, shard, listed[at].tobytes(), positions=at, wait_s=wait_s)
                for shard, at in streams
            )
            for (_, positions), count in zip(streams, counts, strict=True):
                filled[positions[:count]] = True
            if not rounds_left or filled.all() or deadline.has_passed():
                break
            shards, wait_s = self._view.live_shards(deadline), None
            wanted = (~filled).nonzero()[0]
            holders = self._search(shards, listed[wanted], runs[wanted], deadline).find_leading(
                False
            )
            if not (count := leading(holders != NOT_FOUND)):
                break
            streams = _by_shard(shards, wanted[:count], holders[:count])
        return leading(filled)

    def write(
        self, keys: Sequence[bytes], buffers: Buffers, origin: PutOrigin, deadline: Deadline
    ) -> int:
        """Sends each block to all its owners, and returns how many leading ones are stored.

        If a shard fails, the blocks that it did not take are sent once more, to their new owners.
        """
        listed, shards = np.frombuffer(pack_keys(keys), KEY), self._view.live_shards(deadline)
        stored, runs = np.zeros(len(listed), np.bool_), shards.runs_of(keys)
        origin = origin._replace(runs=runs)
        if self._prompts_to_write and origin.kind == pb.NEW and not origin.checkpoint:
            origin = self._with_prompt(origin, listed)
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
                    shard.tighten(deadline),
                )
                for shard, at in positions_by_shard.items()
            )
            for positions, count in zip(positions_by_shard.values(), counts, strict=True):
                stored[positions[:count]] = True
            return counts

        positions_by_shard = shards.split_by_owner(listed, runs)
        counts = send(positions_by_shard)
        if shards.is_single or not len(listed):
            return leading(stored)

        ancestors, failed = dict(parents), np.zeros(len(listed), np.bool_)
        for (shard, positions), count in zip(positions_by_shard.items(), counts, strict=True):
            failed[positions[count:]] |= not shard.transport
            if count:
                ancestors[shard] = listed[positions[count - 1]].tobytes()
        if failed.any() and not deadline.has_passed():
            again = failed.nonzero()[0]
            new_owners = self._view.live_shards(deadline).split_by_owner(listed[again], runs[again])
            send({shard: again[at] for shard, at in new_owners.items()})
        self._ancestors.note(listed[-1].tobytes(), ancestors)
        return leading(stored)

    def _with_prompt(self, origin: PutOrigin, keys: np.ndarray) -> PutOrigin:
        last = keys[-1:].tobytes()
        if noted := self._prompts_to_write.pop(last, None):
            return origin._replace(prompt=noted[0], first_position=max(noted[1] - len(keys), 0))
        if noted := self._prompts_to_write.pop(origin.parent, None):
            self._prompts_to_write.note(last, (noted[0], noted[1] + len(keys)))
            return origin._replace(prompt=noted[0], first_position=max(noted[1], 0))
        return origin

    def _search(
        self, shards: LiveShards, keys: np.ndarray, runs: Runs, deadline: Deadline
    ) -> BlockSearch:
        return BlockSearch(shards, keys, runs, deadline, self._view.usual_wait_s())


def _streams_from_one(shard: ShardClient, buffers: Buffers) -> list[_Stream]:
    positions = np.arange(len(buffers.sizes))
    if not _worth_two_streams(shard, buffers):
        return [(shard, positions)]
    half = len(positions) // 2
    return [(shard, positions[:half]), (shard, positions[half:])]


def _by_shard(shards: LiveShards, positions: Numbers, holders: Numbers) -> list[_Stream]:
    return [(shards.clients[i], positions[holders == i]) for i in np.unique(holders).tolist()]


def _preferred_shards(shards: LiveShards, keys: np.ndarray, runs: Runs) -> Numbers:
    """Returns each block's first owner, or the next shard in rank if that is late.

    For a hot run, it returns a random one of the shards that have a copy.
    """
    ranks = shards.rendezvous.rank(keys.tobytes(), 2, runs)
    is_late = np.array([shard.is_late for shard in shards.clients])
    preferred: Numbers = np.where(is_late[ranks[:, 0]], ranks[:, -1], ranks[:, 0])
    if any(shard.hot_runs for shard in shards.clients):
        for at in run_starts(runs).tolist():
            if hot := shards.clients[ranks[at, 0]].hot_runs.get(key := keys[at].tobytes()):
                copies, blocks = hot
                holders = shards.rendezvous.rank(key, max(copies, 1), runs[at : at + 1])[0]
                preferred[at : at + blocks] = _random.choice(holders.tolist())
    return preferred


def _worth_two_streams(shard: ShardClient, buffers: Buffers) -> bool:
    """One TCP stream is limited by the core that sends it, so a large read uses two."""
    return (
        shard.transport == "tcp"
        and isinstance(buffers, HostBuffers | StreamedBuffers)
        and len(buffers.sizes) > 1
        and int(buffers.sizes.sum()) >= _TWO_STREAMS_FROM_BYTES
    )

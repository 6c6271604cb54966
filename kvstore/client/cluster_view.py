"""Which shards a client talks to, learned from its seed addresses and kept up to date."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from statistics import median_low
from typing import Self, TypeVar

import numpy as np

from kvstore.base.arrays import Flags, Numbers, Runs
from kvstore.base.limits import MAX_SHARDS
from kvstore.base.rendezvous import RendezvousHash
from kvstore.client.shard_client import MAX_CALLS_AT_ONCE, ShardClient
from kvstore.client.traffic import TrafficQueue
from kvstore.keys import KEY_BYTES
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import ProtocolError, runs_of

T = TypeVar("T")

_ONE_MEMBER = RendezvousHash([pb.Member()], 1)
# Other shards are asked once a shard has taken this many usual round trips, and at least this long.
_ROUND_TRIPS_PER_WAIT, _MIN_WAIT_S = 10, 0.02
# A topology that no shard has confirmed for this long gives way even to one that is dated earlier.
_STALE_S = 5.0
_views: "weakref.WeakSet[ClusterView]" = weakref.WeakSet()


@dataclass(frozen=True)
class LiveShards:
    """A snapshot of the shards that answer, which a call uses to decide where each key goes.

    The indexes that `rendezvous` returns are into `clients`. Shards that are leaving own no key,
    and come last in `clients`.
    """

    clients: list[ShardClient]
    rendezvous: RendezvousHash
    # These shards are still moving blocks to their owners, and so may have any key.
    handing_off: list[int]
    # This is False while the cluster has a shard of a release that knows no runs.
    places_runs: bool

    @classmethod
    def single(cls, shard: ShardClient, places_runs: bool = True) -> Self:
        return cls([shard], _ONE_MEMBER, [], places_runs)

    @property
    def is_single(self) -> bool:
        return len(self.clients) == 1

    def runs_of(self, keys: Sequence[bytes]) -> Runs:
        return runs_of(keys) if self.places_runs else np.zeros(len(keys), np.uint32)

    def split_by_owner(self, keys: np.ndarray, runs: Runs) -> dict[ShardClient, Numbers]:
        """Returns the positions of the keys that each shard owns, for the shards that own any."""
        if self.is_single:
            return {self.clients[0]: np.arange(len(keys))} if len(keys) else {}
        owners = self.rendezvous.rank(keys.tobytes(), self.rendezvous.copies, runs)
        return {
            self.clients[index]: (owners == index).any(axis=1).nonzero()[0]
            for index in np.unique(owners).tolist()
        }


class ClusterView:
    """A client's `ShardClient` for each shard, and the threads that call several at once.

    It starts from the seeds, which are the addresses given to `connect`. If a seed is in a cluster,
    its sign-in reply names the members, and their heartbeats bring later changes to
    `update_topology`. `ScatterGather` and `Replica` ask `live_shards` at the start of every call.

    The lock guards changes to the topology and the members. Calls read them without it, because the
    list of members is replaced and never changed in place.
    """

    def __init__(
        self, seeds: Sequence[Address], transport: str, credentials: Credentials, timeout_s: float
    ) -> None:
        self.timeout_s = timeout_s
        self._settings = transport, credentials, timeout_s
        self.topology = pb.Topology()
        self._members: list[tuple[pb.Member, ShardClient]] = []
        self._closed = False
        self._confirmed_at = 0.0
        # The last result of `live_shards`, after the members that it is for and which were up.
        self._cached: tuple[object, list[bool], LiveShards] | None
        self._seeds = [
            ShardClient(seed, *self._settings, watcher=self, seed=True) for seed in seeds
        ]
        self._seeds_alone = [LiveShards.single(seed) for seed in self._seeds]
        self._reset()
        _views.add(self)
        self._start(timeout_s)

    @property
    def transport(self) -> str | None:
        clients = [shard for _, shard in self._members] or self._seeds
        return next(filter(None, (shard.transport for shard in clients)), None)

    @property
    def closed(self) -> bool:
        return self._closed

    def live_shards(self, deadline: Deadline) -> LiveShards:
        """Returns the shards to send a call to. If none answers, it still returns one.

        A call to that one then misses at once, and is counted as trouble. Every call comes
        through here, so the result is cached until a shard comes, goes, fails or recovers.
        """
        if self._closed:
            raise ValueError("the client is closed")
        if not self._started:
            self._start(min(deadline.silence_s, deadline.ends_at - time.monotonic()))
        if not (members := self._members):
            if len(self._seeds) > 1:
                for seed, alone in zip(self._seeds, self._seeds_alone, strict=True):
                    if seed.transport:
                        return alone
            return self._seeds_alone[0]
        now = time.monotonic()
        up = [bool(shard.transport) and now < shard.passed_over_at for _, shard in members]
        if not any(up):
            up = [bool(shard.transport) for _, shard in members]
        cached = self._cached
        if not (cached and cached[0] is members and cached[1] == up):
            cached = self._cached = members, up, self._arrange(members, up)
        return cached[2]

    def has_lost_owners(self, keys: bytes, runs: Callable[[], Runs]) -> Flags:
        """Returns, for each key, whether all the members that should have its block are down."""
        members, topology = [each for each in self._members if not each[0].leaving], self.topology
        now = time.monotonic()
        is_down = np.array([not s.transport or now >= s.passed_over_at for _, s in members])
        if not is_down.any():
            return np.zeros(len(keys) // KEY_BYTES, np.bool_)
        copies = max(topology.copies, 1)
        everyone = RendezvousHash([member for member, _ in members], copies, spares=topology.spare)
        return np.asarray(is_down[everyone.rank(keys, everyone.holders, runs())].all(axis=1))

    def usual_wait_s(self) -> float:
        """Returns how long a shard may take to answer before it counts as late."""
        usual_s = median_low([shard.round_trip_s for _, shard in self._members] or [0.0])
        return max(_ROUND_TRIPS_PER_WAIT * usual_s, _MIN_WAIT_S)

    def run_parallel(self, tasks: Iterable[Callable[[], T]]) -> list[T]:
        """Runs the first task on this thread and the others on the client's threads.

        None of them is running once this returns or raises, so none can still write to a buffer.
        """
        listed = list(tasks)
        if len(listed) <= 1:
            return [task() for task in listed]
        futures = []
        try:
            # Once the main thread has returned, Python starts no more tasks on other threads.
            with suppress(RuntimeError):
                for task in listed[1:]:
                    futures.append(self._threads.submit(task))
            first, *last = [task() for task in (listed[0], *listed[1 + len(futures) :])]
        finally:
            wait(futures)
        return [first, *(future.result() for future in futures), *last]

    def run_later(self, task: Callable[[], object]) -> None:
        """Runs a task on the client's threads, or drops it if too many such tasks are waiting."""
        if self._closed:
            raise ValueError("the client is closed")
        if self._later_permits.acquire(blocking=False):
            with suppress(RuntimeError):
                self._threads.submit(task).add_done_callback(
                    lambda _: self._later_permits.release()
                )

    def close(self) -> None:
        with self._lock:
            self._closed = True
        clients = self._clients()
        for shard in clients:
            shard.close()
        until = time.monotonic() + self.timeout_s
        for shard in clients:
            shard.await_closed(until)
        self._threads.shutdown(wait=False)

    def has_member_up(self) -> bool:
        return any(shard.transport for _, shard in self._members)

    def update_topology(self, topology: pb.Topology, from_seed: bool) -> None:
        """Adopts a topology that a shard has sent, unless ours is from a later reading of Redis.

        When no member answers, a seed's topology is adopted whatever its age.
        """
        try:
            addresses = [Address.parse(member.address) for member in topology.members]
        except ValueError as error:
            raise ProtocolError(f"the shard names a peer wrongly: {error}") from None
        with self._lock:
            lost = from_seed and not self.has_member_up()
            # Redis's clock, which dates topologies, may have stepped back.
            stale = topology.as_of_ms and time.monotonic() - self._confirmed_at > _STALE_S
            if self._closed or not (lost or stale or topology.as_of_ms >= self.topology.as_of_ms):
                return
            self._confirmed_at = time.monotonic()
            if topology.digest == self.topology.digest:
                self.topology.as_of_ms = topology.as_of_ms
                return
            # A heartbeat's reply omits the members if we knew them when we sent it.
            if not (topology.members or from_seed):
                return
            old = {shard.address: shard for _, shard in self._members}
            clients = {
                address: old.pop(address)
                if address in old
                else ShardClient(address, *self._settings, watcher=self)
                for address in dict.fromkeys(addresses[:MAX_SHARDS])
            }
            self.topology = topology
            self._members = [
                (member, clients[address])
                for member, address in zip(topology.members, addresses[:MAX_SHARDS], strict=False)
            ]
            for shard in clients.values():
                shard.start()
        for shard in old.values():
            shard.close()

    def after_fork(self) -> None:
        for shard in self._clients():
            shard.after_fork()
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.traffic = TrafficQueue()
        self._started = False
        self._cached = None
        self._later_permits = threading.Semaphore(MAX_CALLS_AT_ONCE // 2)
        # Threads are made only when needed. The limit is high because a task that waited for a
        # thread could miss its deadline.
        self._threads = ThreadPoolExecutor(MAX_SHARDS * MAX_CALLS_AT_ONCE, "kvstore-shard")

    def _clients(self) -> list[ShardClient]:
        return [*self._seeds, *(shard for _, shard in self._members)]

    def _start(self, wait_s: float) -> None:
        until = time.monotonic() + wait_s
        for shard in self._clients():
            shard.start()
        for seed in self._seeds:
            # One seed that answers is enough, wherever it stands among silent ones.
            while not (seed.await_first_attempt(0.005) or self._members or self.transport):
                if time.monotonic() >= until:
                    seed.give_up_waiting(wait_s)
        for _, shard in self._members:
            if not shard.await_first_attempt(until - time.monotonic()):
                shard.give_up_waiting(wait_s)
        self._started = True

    def _arrange(self, members: list[tuple[pb.Member, ShardClient]], up: list[bool]) -> LiveShards:
        answering = [each for each, is_up in zip(members, up, strict=True) if is_up]
        topology = self.topology
        if len(answering) < 2:
            return LiveShards.single((answering or members)[0][1], topology.places_runs)
        answering.sort(key=lambda each: each[0].leaving)
        staying = [m for m, _ in answering if not m.leaving] or [m for m, _ in answering]
        unsettled = [
            index
            for index, (member, _) in enumerate(answering)
            if member.leaving or (member.unsettled if topology.places_runs else member.handing_off)
        ]
        rendezvous = RendezvousHash(staying, max(topology.copies, 1), spares=topology.spare)
        clients = [shard for _, shard in answering]
        return LiveShards(clients, rendezvous, unsettled, topology.places_runs)


def _after_fork() -> None:
    for view in _views:
        view.after_fork()


os.register_at_fork(after_in_child=_after_fork)

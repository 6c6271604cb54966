"""The shards behind a client: learnt from the addresses that it was given, and followed."""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.base.limits import MAX_SHARDS
from kvstore.base.rendezvous import RendezvousHash
from kvstore.client.shard_client import MAX_CALLS_AT_ONCE, ShardClient
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import ProtocolError

_views: "weakref.WeakSet[ClusterView]" = weakref.WeakSet()


@dataclass(frozen=True)
class LiveShards:
    """Those that answer now. `placement` is over the first links, and the others are leaving."""

    clients: list[ShardClient]
    placement: RendezvousHash
    # Indexes of the links whose shards may hold any block.
    handing_off: list[int]

    def split_by_owner(self, keys: np.ndarray) -> dict[ShardClient, Numbers]:
        """The positions of the keys that each shard owns, if it owns any."""
        if len(self.clients) == 1:
            return {self.clients[0]: np.arange(len(keys))} if len(keys) else {}
        owners = self.placement.rank(keys.tobytes(), self.placement.copies)
        return {
            self.clients[index]: (owners == index).any(axis=1).nonzero()[0]
            for index in np.unique(owners).tolist()
        }


class ClusterView:
    def __init__(
        self, seeds: Sequence[Address], transport: str, credentials: Credentials, timeout_s: float
    ) -> None:
        self.timeout_s = timeout_s
        self._settings = transport, credentials, timeout_s
        self.topology = pb.Topology()
        self._members: list[tuple[pb.Member, ShardClient]] = []
        self._closed = False
        # What `reach` last gave, and for which members and which of them up.
        self._shards: tuple[object, list[bool], ShardClient | LiveShards] | None
        self._seeds = [
            ShardClient(seed, *self._settings, watcher=self, seed=True) for seed in seeds
        ]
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

    def live_shards(self, deadline: Deadline) -> ShardClient | LiveShards:
        """One link, if no other is worth asking."""
        if self._closed:
            raise ValueError("the client is closed")
        if not self._started:
            self._start(min(deadline.silence_s, deadline.ends_at - time.monotonic()))
        if not (members := self._members):
            if len(self._seeds) == 1:
                return self._seeds[0]
            return next((shard for shard in self._seeds if shard.transport), self._seeds[0])
        up = [bool(shard.transport) for _, shard in members]
        known = self._shards
        if not (known and known[0] is members and known[1] == up):
            known = self._shards = members, up, self._arrange(members, up)
        return known[2]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        clients = self._clients()
        for shard in clients:
            shard.close()
        until = time.monotonic() + self.timeout_s
        for shard in clients:
            shard.await_closed(until)
        self.threads.shutdown(wait=False)

    def has_member_up(self) -> bool:
        return any(shard.transport for _, shard in self._members)

    def update_topology(self, topology: pb.Topology, from_seed: bool) -> None:
        """Shards hear of a change at different times, so the latest reading of Redis counts."""
        try:
            addresses = [Address.parse(member.address) for member in topology.members]
        except ValueError as error:
            raise ProtocolError(f"the shard names a peer wrongly: {error}") from None
        with self._lock:
            lost = from_seed and not self.has_member_up()
            if self._closed or not (lost or topology.as_of_ms >= self.topology.as_of_ms):
                return
            if topology.digest == self.topology.digest:
                self.topology.as_of_ms = topology.as_of_ms
                return
            if not (topology.members or from_seed):  # a heartbeat that crossed a change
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
        self._started = False
        self._shards = None
        # Made as they are needed. A task that queued for one could pass its deadline.
        self.threads = ThreadPoolExecutor(MAX_SHARDS * MAX_CALLS_AT_ONCE, "kvstore-shard")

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

    def _arrange(
        self, members: list[tuple[pb.Member, ShardClient]], up: list[bool]
    ) -> ShardClient | LiveShards:
        answering = [each for each, is_up in zip(members, up, strict=True) if is_up]
        if len(answering) < 2:
            return (answering or members)[0][1]
        answering.sort(key=lambda each: each[0].leaving)
        staying = [m for m, _ in answering if not m.leaving] or [m for m, _ in answering]
        return LiveShards(
            [shard for _, shard in answering],
            RendezvousHash(staying, max(self.topology.copies, 1)),
            [index for index, (m, _) in enumerate(answering) if m.handing_off or m.leaving],
        )


def _after_fork() -> None:
    for view in _views:
        view.after_fork()


os.register_at_fork(after_in_child=_after_fork)

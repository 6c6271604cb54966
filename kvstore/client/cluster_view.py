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

_fleets: "weakref.WeakSet[ClusterView]" = weakref.WeakSet()


@dataclass(frozen=True)
class LiveShards:
    """Those that answer now. `placement` is over the first links, and the others are leaving."""

    links: list[ShardClient]
    placement: RendezvousHash
    # Indexes of the links whose shards may hold any block.
    handing_off: list[int]

    def owned(self, keys: np.ndarray) -> dict[ShardClient, Numbers]:
        """The positions of the keys that each shard owns, if it owns any."""
        if len(self.links) == 1:
            return {self.links[0]: np.arange(len(keys))} if len(keys) else {}
        owners = self.placement.rank(keys.tobytes(), self.placement.copies)
        return {
            self.links[index]: (owners == index).any(axis=1).nonzero()[0]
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
        _fleets.add(self)
        self._start(timeout_s)

    @property
    def transport(self) -> str | None:
        links = [link for _, link in self._members] or self._seeds
        return next(filter(None, (link.transport for link in links)), None)

    @property
    def closed(self) -> bool:
        return self._closed

    def reach(self, deadline: Deadline) -> ShardClient | LiveShards:
        """One link, if no other is worth asking."""
        if self._closed:
            raise ValueError("the client is closed")
        if not self._started:
            self._start(min(deadline.silence_s, deadline.ends_at - time.monotonic()))
        if not (members := self._members):
            if len(self._seeds) == 1:
                return self._seeds[0]
            return next((link for link in self._seeds if link.transport), self._seeds[0])
        up = [bool(link.transport) for _, link in members]
        known = self._shards
        if not (known and known[0] is members and known[1] == up):
            known = self._shards = members, up, self._arrange(members, up)
        return known[2]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        links = self._links()
        for link in links:
            link.close()
        until = time.monotonic() + self.timeout_s
        for link in links:
            link.await_closed(until)
        self.threads.shutdown(wait=False)

    def has_member_up(self) -> bool:
        return any(link.transport for _, link in self._members)

    def hear(self, topology: pb.Topology, from_seed: bool) -> None:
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
            old = {link.address: link for _, link in self._members}
            links = {
                address: old.pop(address)
                if address in old
                else ShardClient(address, *self._settings, watcher=self)
                for address in dict.fromkeys(addresses[:MAX_SHARDS])
            }
            self.topology = topology
            self._members = [
                (member, links[address])
                for member, address in zip(topology.members, addresses[:MAX_SHARDS], strict=False)
            ]
            for link in links.values():
                link.start()
        for link in old.values():
            link.close()

    def after_fork(self) -> None:
        for link in self._links():
            link.after_fork()
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._started = False
        self._shards = None
        # Made as they are needed. A task that queued for one could pass its deadline.
        self.threads = ThreadPoolExecutor(MAX_SHARDS * MAX_CALLS_AT_ONCE, "kvstore-shard")

    def _links(self) -> list[ShardClient]:
        return [*self._seeds, *(link for _, link in self._members)]

    def _start(self, wait_s: float) -> None:
        until = time.monotonic() + wait_s
        for link in self._links():
            link.start()
        for seed in self._seeds:
            # One seed that answers is enough, wherever it stands among silent ones.
            while not (seed.await_tried(0.005) or self._members or self.transport):
                if time.monotonic() >= until:
                    seed.give_up_waiting(wait_s)
        for _, link in self._members:
            if not link.await_tried(until - time.monotonic()):
                link.give_up_waiting(wait_s)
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
            [link for _, link in answering],
            RendezvousHash(staying, max(self.topology.copies, 1)),
            [index for index, (m, _) in enumerate(answering) if m.handing_off or m.leaving],
        )


def _after_fork() -> None:
    for fleet in _fleets:
        fleet.after_fork()


os.register_at_fork(after_in_child=_after_fork)

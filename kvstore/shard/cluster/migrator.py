"""Sends one tenant's blocks to other shards."""

import time
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from kvstore.base.arrays import KEY, Numbers
from kvstore.client.buffers import HostBuffers
from kvstore.client.calls import Origin, probe, write
from kvstore.client.shard_client import ShardClient
from kvstore.store.activity import Activity
from kvstore.store.segment import Headers, sizes_of
from kvstore.store.views import Views
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore.wire.deadline import Deadline

_TIMEOUT_S = 2.0
_STEP_KEYS = 2048
_PUT_BYTES = 8 << 20
# At its rate, a put takes this long and a step ten times that.
_PUT_S = 0.05


class Holdings(Protocol):
    """One tenant's blocks on this shard."""

    activity: Activity

    def ranked(self) -> bytes:
        """Every key, the most valuable first. One may come twice."""

    def sizes(self, keys: bytes) -> Numbers:
        """0 for a block that is not here."""

    def collect(self, keys: bytes) -> tuple[Headers, list[Views]]:
        """Copies of those that are still here."""

    def forget(self, keys: bytes) -> None: ...


class Pace:
    """What all of a shard's couriers have sent, and their bound."""

    def __init__(self, bytes_per_s: int) -> None:
        self.sent_blocks = self.sent_bytes = 0
        self.put_bytes = min(_PUT_BYTES, int(bytes_per_s * _PUT_S))
        self._bytes_per_s = bytes_per_s
        self._free_at = 0.0

    def wait_for(self, size_bytes: int) -> None:
        since = max(self._free_at, time.monotonic() - _PUT_S)
        self._free_at = since + size_bytes / self._bytes_per_s
        time.sleep(max(self._free_at - time.monotonic(), 0))


class BlockMigrator:
    def __init__(self, holdings: Holdings, credentials: Credentials, pace: Pace) -> None:
        self.holdings = holdings
        self._credentials = credentials
        self._pace = pace
        self._links: dict[str, ShardClient] = {}
        self._room_bytes: dict[str, int] = {}

    def start_round(self, members: list[pb.Member]) -> None:
        # Past a shard's size, what we send would push out the better blocks that we sent before.
        self._room_bytes = {member.address: member.weight for member in members}
        for address in self._links.keys() - self._room_bytes.keys():
            self._links.pop(address).close()

    def steps(self, keys: bytes) -> Iterator[tuple[np.ndarray, int]]:
        """Those that are here, a few at a time, and how many come after."""
        rest = np.frombuffer(keys, KEY)
        while len(rest):
            sizes = self.holdings.sizes(rest[:_STEP_KEYS].tobytes())
            count = max(_fitting(sizes, 10 * self._pace.put_bytes), 16)
            some, rest = rest[:count][sizes[:count] != 0], rest[count:]
            yield some[np.sort(np.unique(some, return_index=True)[1])], len(rest)

    def send(
        self,
        keys: np.ndarray,
        to: pb.Member,
        kind: "pb.PutKind.ValueType" = pb.HANDED_OFF,
        were_read: bool = False,
    ) -> bool:
        """Those that the shard lacks. False if it did not answer."""
        if not (link := self._links.get(to.address)):
            # Over shm we would map every peer's whole arena.
            link = ShardClient(Address.parse(to.address), "tcp", self._credentials, _TIMEOUT_S)
            self._links[to.address] = link
        present = probe(link, b"", keys.tobytes(), Deadline.allowing(_TIMEOUT_S), were_read)
        if present is None:
            return False
        rest = keys[~present]
        while len(rest) and self._room_bytes[to.address] > 0:
            count = _fitting(self.holdings.sizes(rest.tobytes()), self._pace.put_bytes)
            (headers, blocks), rest = self.holdings.collect(rest[:count].tobytes()), rest[count:]
            sizes = sizes_of(headers)
            self._pace.wait_for(size_bytes := int(sizes.sum()))
            stored = write(
                link,
                headers["key"].tobytes(),
                HostBuffers([block for [block] in blocks], sizes),
                np.arange(len(sizes)),
                Origin(labels=headers["label"], kind=kind),
                Deadline.allowing(_TIMEOUT_S, size_bytes),
            )
            self._pace.sent_blocks += stored
            self._pace.sent_bytes += int(sizes[:stored].sum())
            self._room_bytes[to.address] -= size_bytes
            if stored < len(sizes) and not link.transport:  # else they do not fit there
                return False
        return True


def _fitting(sizes: Numbers, most_bytes: int) -> int:
    """At least one."""
    return max(int(sizes.cumsum().searchsorted(most_bytes, "right")), 1)

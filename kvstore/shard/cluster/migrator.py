"""Sends one tenant's blocks to other shards."""

import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.base.background import with_pauses
from kvstore.client.buffers import HostBuffers
from kvstore.client.calls import PutOrigin, ask, pin, probed, write
from kvstore.client.shard_client import ShardClient
from kvstore.shard.cluster.local_blocks import LocalBlocks
from kvstore.store.segment import sizes_of
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore.wire.deadline import Deadline

_TIMEOUT_S = 2.0
_STEP_KEYS = 1024
_PUT_BYTES = 8 << 20
# Puts are sized to take this long at --handoff-rate, and a step is ten puts.
_PUT_S = 0.05


class RateLimiter:
    """Holds all of a shard's migrators to --handoff-rate, and counts what they have sent.

    Only the hand-off thread changes it, so it has no lock.
    """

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
    """Copies one tenant's blocks to other shards, with the exchanges that a client's put uses.

    `HandOff` decides what goes where, and calls this from its one thread, so there is no lock.
    """

    def __init__(
        self, local_blocks: LocalBlocks, credentials: Credentials, limiter: RateLimiter
    ) -> None:
        self.local_blocks = local_blocks
        self._credentials = credentials
        self._limiter = limiter
        self._clients: dict[str, ShardClient] = {}
        self._room_bytes: dict[str, int] = {}
        self._full: set[str] = set()

    def start_pass(self, members: list[pb.Member]) -> None:
        # Past a shard's size, what we send would push out the better blocks that we sent before.
        self._room_bytes = {member.address: member.weight for member in members}
        self._full.clear()
        for address in self._clients.keys() - self._room_bytes.keys():
            self._clients.pop(address).close()

    def steps(self, keys: bytes) -> Iterator[np.ndarray]:
        """Yields small batches of the keys that are still here."""
        rest = np.frombuffer(keys, KEY)
        for _ in with_pauses():
            if not len(rest):
                return
            sizes = self.local_blocks.sizes(rest[:_STEP_KEYS].tobytes())
            count = max(_fitting(sizes, 10 * self._limiter.put_bytes), 16)
            some, rest = rest[:count][sizes[:count] != 0], rest[count:]
            yield some[np.sort(np.unique(some, return_index=True)[1])]

    def probe(self, keys: np.ndarray, to: pb.Member, were_read: bool = False) -> Flags | None:
        """Returns which blocks the other shard has, or None if it did not answer."""
        request = pb.Request(probe=pb.Probe(other_keys=keys.tobytes(), were_read=were_read))
        reply = ask(self._client(to), request, "probed", Deadline.allowing(_TIMEOUT_S))
        return probed(reply, len(keys))

    def send(
        self, keys: np.ndarray, to: pb.Member, origin: PutOrigin, in_pass: bool = False
    ) -> bool:
        """Puts blocks on the other shard. Returns False if it did not answer."""
        shard, rest = self._client(to), keys
        while len(rest) and (self._room_bytes[to.address] > 0 or not in_pass):
            count = _fitting(self.local_blocks.sizes(rest.tobytes()), self._limiter.put_bytes)
            headers, blocks = self.local_blocks.copy_blocks(rest[:count].tobytes())
            rest, sizes, stored = rest[count:], sizes_of(headers), 0
            self._limiter.wait_for(size_bytes := int(sizes.sum()))
            # The other shard may just have stored one of these keys with another size.
            with suppress(ValueError):
                stored = write(
                    shard,
                    headers["key"].tobytes(),
                    HostBuffers([block for [block] in blocks], sizes),
                    np.arange(len(sizes)),
                    origin._replace(marks=headers, runs=headers["run"]),
                    Deadline.allowing(_TIMEOUT_S, size_bytes),
                )
            self._limiter.sent_blocks += stored
            self._limiter.sent_bytes += int(sizes[:stored].sum())
            self._room_bytes[to.address] -= size_bytes * in_pass
            # A short count from a shard that still answers only means that it is full.
            if stored < len(sizes) and not shard.transport:
                return False
            if stored < len(sizes) and origin.destination > pb.DISK:
                self._full.add(to.address)
                break
        return True

    def pin(self, keys: np.ndarray, to: pb.Member) -> None:
        """Repeats our pins of these blocks on the other shard."""
        for some, name, lasts_ms in self.local_blocks.pins.pinned_among(keys):
            request = pb.Pin(keys=some.tobytes(), name=name, lasts_ms=lasts_ms)
            pin(self._client(to), request, Deadline.allowing(_TIMEOUT_S))

    def is_full(self, member: pb.Member) -> bool:
        """Returns whether the shard's disk refused blocks for lack of free room in this pass."""
        return member.address in self._full

    def _client(self, member: pb.Member) -> ShardClient:
        if not (shard := self._clients.get(member.address)):
            # Over shm we would map every peer's whole arena.
            shard = ShardClient(Address.parse(member.address), "tcp", self._credentials, _TIMEOUT_S)
            self._clients[member.address] = shard
        return shard


def _fitting(sizes: Numbers, max_bytes: int) -> int:
    """Returns how many leading blocks fit in `max_bytes`, but at least one."""
    return max(int(sizes.cumsum().searchsorted(max_bytes, "right")), 1)

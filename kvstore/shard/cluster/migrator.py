"""Sends one tenant's blocks to other shards."""

import time
from collections.abc import Iterator

import numpy as np

from kvstore.base.arrays import KEY, Numbers
from kvstore.client.buffers import HostBuffers
from kvstore.client.calls import PutOrigin, probe, write
from kvstore.client.shard_client import ShardClient
from kvstore.shard.cluster.local_blocks import LocalBlocks
from kvstore.store.segment import sizes_of
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore.wire.deadline import Deadline

_TIMEOUT_S = 2.0
_STEP_KEYS = 2048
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

    def start_round(self, members: list[pb.Member]) -> None:
        # Past a shard's size, what we send would push out the better blocks that we sent before.
        self._room_bytes = {member.address: member.weight for member in members}
        for address in self._clients.keys() - self._room_bytes.keys():
            self._clients.pop(address).close()

    def steps(self, keys: bytes) -> Iterator[tuple[np.ndarray, int]]:
        """Yields small batches of the keys still here, each with the number left after it."""
        rest = np.frombuffer(keys, KEY)
        while len(rest):
            sizes = self.local_blocks.sizes(rest[:_STEP_KEYS].tobytes())
            count = max(_fitting(sizes, 10 * self._limiter.put_bytes), 16)
            some, rest = rest[:count][sizes[:count] != 0], rest[count:]
            yield some[np.sort(np.unique(some, return_index=True)[1])], len(rest)

    def send(
        self,
        keys: np.ndarray,
        to: pb.Member,
        kind: "pb.PutKind.ValueType" = pb.HANDED_OFF,
        were_read: bool = False,
    ) -> bool:
        """Sends the blocks that the other shard lacks. Returns False if it did not answer."""
        if not (shard := self._clients.get(to.address)):
            # Over shm we would map every peer's whole arena.
            shard = ShardClient(Address.parse(to.address), "tcp", self._credentials, _TIMEOUT_S)
            self._clients[to.address] = shard
        present = probe(shard, b"", keys.tobytes(), Deadline.allowing(_TIMEOUT_S), were_read)
        if present is None:
            return False
        rest = keys[~present]
        while len(rest) and self._room_bytes[to.address] > 0:
            count = _fitting(self.local_blocks.sizes(rest.tobytes()), self._limiter.put_bytes)
            (headers, blocks), rest = (
                self.local_blocks.copy_blocks(rest[:count].tobytes()),
                rest[count:],
            )
            sizes = sizes_of(headers)
            self._limiter.wait_for(size_bytes := int(sizes.sum()))
            stored = write(
                shard,
                headers["key"].tobytes(),
                HostBuffers([block for [block] in blocks], sizes),
                np.arange(len(sizes)),
                PutOrigin(labels=headers["label"], kind=kind),
                Deadline.allowing(_TIMEOUT_S, size_bytes),
            )
            self._limiter.sent_blocks += stored
            self._limiter.sent_bytes += int(sizes[:stored].sum())
            self._room_bytes[to.address] -= size_bytes
            # A short count from a shard that still answers only means that it is full.
            if stored < len(sizes) and not shard.transport:
                return False
        return True


def _fitting(sizes: Numbers, max_bytes: int) -> int:
    """Returns how many leading blocks fit in `max_bytes`, but at least one."""
    return max(int(sizes.cumsum().searchsorted(max_bytes, "right")), 1)

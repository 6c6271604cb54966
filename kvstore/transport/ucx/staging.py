"""A client process's UCX agent, and the registered buffers through which its payload passes.

A transfer cannot be cancelled: one that timed out still completes when its shard wakes. So
transfers touch only staging buffers and `OwnedMemory`, never a plain caller's buffers. A staging
buffer is reused only after its transfer has completed or failed.
"""

import logging
import mmap
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from kvstore.base.arrays import Extents
from kvstore.transport.owned import OwnedMemory
from kvstore.transport.ucx.agent import Agent, UcxError
from kvstore.wire.deadline import Deadline

STAGING_BUFFER_BYTES = 4 << 20
# The limit applies to host memory and to each GPU. Buffers are made as they are needed.
MAX_STAGING_BUFFERS = 64
# This keeps a frozen shard from taking the buffers that the other shards need.
_MAX_TRANSFERS_PER_SHARD = 16
_log = logging.getLogger("kvstore.client")


@dataclass(eq=False)
class StagingBuffer:
    """A piece of host or GPU memory that is registered with UCX, for one transfer at a time."""

    memory: Any  # a memoryview, or a tensor of bytes on `device`
    address: int
    device: Any = None

    @property
    def gpu(self) -> int | None:
        return self.device.index if self.device else None


@dataclass(eq=False)
class _Peer:
    """A shard's agent that ours is connected to, with the calls and transfers that need it."""

    name: str
    calls: set[object] = field(default_factory=set)
    transfers: int = 0
    failed: bool = False


@dataclass(eq=False)
class Transfer:
    """A read or write that has been started between a buffer of ours and a shard's arena."""

    peer: _Peer
    buffer: StagingBuffer | OwnedMemory
    handle: int


class StagingPool:
    """The one UCX agent of a client process and its staging buffers, for every `UcxClientEnd`.

    The lock guards the agent, the peers and the lists of buffers.
    """

    def __init__(self, loopback: bool) -> None:
        self._agent = Agent(loopback, serves=False)
        self._lock = threading.Lock()
        self._peers: dict[bytes, _Peer] = {}  # by metadata
        self._kept: dict[object, _Peer] = {}  # by user
        # All buffers, and the free ones, by device.
        self._buffers: dict[Any, list[StagingBuffer]] = defaultdict(list)
        self._free: dict[Any, list[StagingBuffer]] = defaultdict(list)
        self._abandoned: list[Transfer] = []
        # Whether each owner's memory could be registered.
        self._owners: weakref.WeakKeyDictionary[OwnedMemory, bool] = weakref.WeakKeyDictionary()
        # Arrays whose owner is gone. Their addresses must not be reused while still registered.
        self._disowned: list[tuple[Any, tuple[int, int, int | None]]] = []

    @property
    def busy_buffers(self) -> int:
        return sum(map(len, self._buffers.values())) - sum(map(len, self._free.values()))

    @contextmanager
    def connect(self, user: object, metadata: bytes, deadline: Deadline) -> Iterator[_Peer]:
        """Yields the peer that `metadata` describes, and keeps it until `user` names another."""
        with self._locked(deadline):
            self._sweep()
            if not (peer := self._peers.get(metadata)):
                peer = self._peers[metadata] = _Peer(self._agent.add_peer(metadata))
            self._kept[user] = peer
            peer.calls.add(call := object())
        try:
            yield peer
        finally:
            peer.calls.discard(call)

    def collect_garbage(self, leaving: object = None) -> None:
        with suppress(TimeoutError), self._locked(Deadline.allowing(1.0)):
            self._kept.pop(leaving, None)
            self._sweep()

    def register(self, owner: OwnedMemory, deadline: Deadline) -> bool:
        """Returns whether transfers can use that memory. It is registered only once."""
        with self._locked(deadline):
            if owner not in self._owners:
                place = owner.address, len(owner.array), owner.gpu
                try:
                    self._agent.register(*place)
                except UcxError as error:
                    _log.warning("kvstore copies through staging buffers, as %s", error)
                    self._owners[owner] = False
                else:
                    self._owners[owner] = True
                    weakref.finalize(owner, self._disowned.append, (owner.array, place))
            return self._owners[owner]

    def acquire(
        self, peer: _Peer, owner: OwnedMemory | None, device: Any, deadline: Deadline
    ) -> StagingBuffer | OwnedMemory | None:
        """Returns `owner`, or else a staging buffer, for one transfer. None means try again."""
        with self._locked(deadline):
            self._reclaim()
            if peer.transfers >= _MAX_TRANSFERS_PER_SHARD:
                return None
            if owner:
                owner.transfers += 1
            elif not self._ensure_free_buffer(device):
                return None
            peer.transfers += 1
            return owner or self._free[device].pop()

    def release(self, peer: _Peer, buffer: StagingBuffer | OwnedMemory) -> None:
        with self._lock:
            self._release(peer, buffer)

    def start(
        self,
        peer: _Peer,
        buffer: StagingBuffer | OwnedMemory,
        address: int,
        places: Extents,
        write: bool,
        deadline: Deadline,
    ) -> Transfer:
        """Starts a transfer between the buffer, from `address` on, and `places` in the arena."""
        ours = places.copy()
        ours[:, 0] = address + places[:, 1].cumsum() - places[:, 1]
        with self._locked(deadline), self._tracking_failure(peer):
            if peer.failed:
                raise UcxError("UCX has lost its connection to the shard")
            return Transfer(
                peer, buffer, self._agent.start(peer.name, ours, places, buffer.gpu, write)
            )

    def is_done(self, transfer: Transfer, deadline: Deadline) -> bool:
        with self._locked(deadline), self._tracking_failure(transfer.peer):
            return self._agent.is_done(transfer.handle)

    def finish(self, transfer: Transfer) -> None:
        """Frees the buffer of a transfer that is done."""
        with self._lock:
            self._agent.release(transfer.handle)
            self._release(transfer.peer, transfer.buffer)

    def abandon(self, transfer: Transfer) -> None:
        """Gives a transfer up. Its buffer is reused once UCX can no longer touch it."""
        self._abandoned.append(transfer)

    def can_stage_on(self, device: Any) -> bool:
        with self._lock:
            return bool(self._buffers[device]) or self._ensure_free_buffer(device)

    def _ensure_free_buffer(self, device: Any) -> bool:
        """Returns whether a buffer is free. Raises only if the device's first cannot be made."""
        if not self._free[device] and len(self._buffers[device]) < MAX_STAGING_BUFFERS:
            try:
                buffer = _new_buffer(device)
                self._agent.register(buffer.address, STAGING_BUFFER_BYTES, buffer.gpu)
            except UcxError:
                if not self._buffers[device]:
                    raise
            else:
                self._buffers[device].append(buffer)
                self._free[device].append(buffer)
        return bool(self._free[device])

    def _reclaim(self) -> None:
        for transfer in self._abandoned[:]:
            # An error means that the connection is gone, and with it whatever was on its way.
            with suppress(UcxError), self._tracking_failure(transfer.peer):
                if not self._agent.is_done(transfer.handle):
                    continue
            self._abandoned.remove(transfer)
            self._agent.release(transfer.handle)
            self._release(transfer.peer, transfer.buffer)

    def _sweep(self) -> None:
        self._reclaim()
        while self._disowned:
            _still_alive, place = self._disowned.pop()
            with suppress(UcxError):
                self._agent.deregister(*place)
        kept = set(self._kept.values())
        for metadata, peer in list(self._peers.items()):
            # NIXL reports an error for a forgotten peer's transfers, though they go on.
            if not peer.transfers and (peer.failed or not (peer.calls or peer in kept)):
                self._agent.remove_peer(self._peers.pop(metadata).name)

    def _release(self, peer: _Peer, buffer: StagingBuffer | OwnedMemory) -> None:
        peer.transfers -= 1
        if isinstance(buffer, OwnedMemory):
            buffer.transfers -= 1
        else:
            self._free[buffer.device].append(buffer)

    @contextmanager
    def _locked(self, deadline: Deadline) -> Iterator[None]:
        if not self._lock.acquire(timeout=deadline.wait_s()):
            raise TimeoutError("UCX was busy until the deadline")
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def _tracking_failure(self, peer: _Peer) -> Iterator[None]:
        try:
            yield
        except UcxError:
            peer.failed = True
            raise


def _new_buffer(device: Any) -> StagingBuffer:
    if device is None:
        memory = memoryview(mmap.mmap(-1, STAGING_BUFFER_BYTES, mmap.MAP_PRIVATE))
        return StagingBuffer(memory, np.frombuffer(memory, np.uint8).ctypes.data)
    import torch

    try:
        with torch.inference_mode(False):  # or only callers in that mode could write it
            tensor = torch.empty(STAGING_BUFFER_BYTES, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        raise UcxError(f"{device} has no room for staging") from None
    # The allocator may hand out memory that queued kernels still use, and a NIC waits for none.
    torch.cuda.current_stream(device).synchronize()
    return StagingBuffer(tensor, tensor.data_ptr(), device)


_making = threading.Lock()
_made = cache(StagingPool)


def shared_staging(loopback: bool) -> StagingPool:
    with _making:
        return _made(loopback)


def _after_fork() -> None:
    global _making
    _making = threading.Lock()
    _made.cache_clear()


os.register_at_fork(after_in_child=_after_fork)

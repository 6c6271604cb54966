"""The client's end of the `ucx` transport."""

import ipaddress
import logging
import socket
import time
from collections import deque
from contextlib import closing
from typing import Any

import numpy as np

from kvstore.base.arrays import Extents
from kvstore.transport import _copy
from kvstore.transport.contract import Batches
from kvstore.transport.owned import OwnedBatch, OwnedMemory
from kvstore.transport.shm import COPY_THREADS
from kvstore.transport.tcp import TcpClientEnd
from kvstore.transport.ucx.agent import UcxError
from kvstore.transport.ucx.hardware import gpu_direct_means, has_rdma
from kvstore.transport.ucx.staging import (
    STAGING_BUFFER_BYTES,
    StagingBuffer,
    Transfer,
    shared_staging,
)
from kvstore.transport.windows import ExtentCursor, windows
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline

_DIRECT_TRANSFER_BYTES = 16 << 20
# NIXL has no call that waits. Spinning would take the GIL from the engine.
_POLL_S = 20e-6
_SLOW_POLL_FROM_S, _SLOW_POLL_S = 0.02, 0.001
_log = logging.getLogger("kvstore.client")


class UcxClientEnd:
    """The `ClientEnd` that reads and writes a shard's arena with one-sided UCX transfers.

    Frames go over the TCP port. Payload passes through staging buffers: a few are in flight while
    the caller's bytes are copied to or from another. An `OwnedBatch` needs no staging. The
    `StagingPool` does all the locking.
    """

    name = "ucx"

    def __init__(self, frames: TcpClientEnd) -> None:
        self.failed = False
        self._frames = frames
        self._staging = shared_staging(ipaddress.ip_address(frames.address.host).is_loopback)
        # Without a NIC to move the bytes, UCX needs the cores and their cache for itself.
        self._offloaded = has_rdma()
        self._in_flight = 4 if self._offloaded else 2
        self._fabric_tested = False
        self._devices: dict[Any, bool] = {}

    def dial(self, deadline: Deadline) -> socket.socket:
        return self._frames.dial(deadline)

    def greet(self, channel: Channel) -> None:
        key = channel.expect("remote_key").remote_key
        if not self._fabric_tested:  # that frames arrive says nothing about the fabric
            self._move(key, np.array([[0, 1]]), [[memoryview(bytearray(1))]], False, channel)
            self._fabric_tested = True

    def reaches(self, device: Any) -> bool:
        if device not in self._devices:
            try:
                if self._offloaded and not gpu_direct_means():
                    raise UcxError("this host has no GPUDirect RDMA, as `kvstore doctor` explains")
                self._devices[device] = self._staging.can_stage_on(device)
            except UcxError as error:
                self._devices[device] = False
                _log.warning("kvstore reaches %s through host memory: %s", device, error)
        return self._devices[device]

    def read(self, channel: Channel, extents: Extents, into: Batches) -> None:
        self._move(channel.expect("remote_key").remote_key, extents, into, False, channel)

    def write(self, channel: Channel, extents: Extents, blocks: Batches) -> None:
        self._move(channel.expect("remote_key").remote_key, extents, blocks, True, channel)

    def is_sound(self) -> bool:
        self._staging.collect_garbage()
        return not self.failed

    def close(self) -> None:
        self._staging.collect_garbage(leaving=self)

    def _move(
        self, key: pb.RemoteKey, extents: Extents, batches: Batches, write: bool, channel: Channel
    ) -> None:
        staging, deadline = self._staging, channel.deadline
        cursor = ExtentCursor(extents + np.array([key.arena_address, 0]))
        pending: deque[tuple[Transfer, list[Any]]] = deque()

        def finish_oldest() -> None:
            transfer, parts = pending[0]
            waiting_since = time.monotonic()
            while not staging.is_done(transfer, deadline):
                self._pause(waiting_since, deadline)
            if not write and isinstance(transfer.buffer, StagingBuffer):
                self._copy_staged(transfer.buffer, parts, False, deadline)
            staging.finish(pending.popleft()[0])

        def launch(parts: list[Any], owner: OwnedMemory | None) -> None:
            device = None if isinstance(parts[0], memoryview) else parts[0].device
            if len(pending) == self._in_flight:
                finish_oldest()
            waiting_since = time.monotonic()
            while not (buffer := staging.acquire(peer, owner, device, deadline)):
                if pending:
                    finish_oldest()
                else:
                    self._pause(waiting_since, deadline)
            try:
                if write and isinstance(buffer, StagingBuffer):
                    self._copy_staged(buffer, parts, True, deadline)
                address = buffer.address if isinstance(buffer, StagingBuffer) else _address(*parts)
                places = cursor.take(sum(map(len, parts)))
                transfer = staging.start(peer, buffer, address, places, write, deadline)
                pending.append((transfer, parts))
            except BaseException:
                staging.release(peer, buffer)
                raise

        try:
            with staging.connect(self, key.agent, deadline) as peer:
                for batch in batches:
                    if isinstance(batch, OwnedBatch) and staging.register(batch.owner, deadline):
                        for part in batch:
                            for parts in windows([part], _DIRECT_TRANSFER_BYTES):
                                launch(parts, batch.owner)
                    else:
                        for parts in windows(batch, STAGING_BUFFER_BYTES):
                            launch(parts, None)
                    while pending:
                        finish_oldest()
        except UcxError:
            self.failed = True
            raise
        finally:
            for transfer, _ in pending:
                staging.abandon(transfer)

    def _pause(self, waiting_since: float, deadline: Deadline) -> None:
        if (waited_s := time.monotonic() - waiting_since) >= deadline.silence_s:
            self.failed = True
            raise TimeoutError(f"nothing moved through UCX for {deadline.silence_s:.2g} s")
        time.sleep(_POLL_S if waited_s < _SLOW_POLL_FROM_S else _SLOW_POLL_S)

    def _copy_staged(
        self, buffer: StagingBuffer, parts: list[Any], to_buffer: bool, deadline: Deadline
    ) -> None:
        whole = np.array([[0, STAGING_BUFFER_BYTES]])
        if buffer.device is not None:
            from kvstore.transport.dma import TensorCopies

            with closing(TensorCopies(buffer.memory, ExtentCursor(whole), to_buffer)) as copies:
                copies.queue(parts)
        elif to_buffer and not self._offloaded:
            np.concatenate(parts, out=np.frombuffer(buffer.memory, np.uint8, sum(map(len, parts))))
        else:
            threads = COPY_THREADS if self._offloaded else 1
            _copy.copy(buffer.memory, whole, 0, parts, to_buffer, threads, deadline.left_s())


def _address(part: Any) -> int:
    if isinstance(part, memoryview):
        return np.frombuffer(part, np.uint8).ctypes.data
    return int(part.data_ptr())

"""The client's end: a few slots in flight, while the caller's buffers are copied to or from one."""

import ipaddress
import logging
import socket
import time
from collections import deque
from typing import Any

import numpy as np

from kvstore.base.arrays import Extents
from kvstore.transport import _copy
from kvstore.transport.contract import Batches
from kvstore.transport.shm import COPY_THREADS
from kvstore.transport.tcp import TcpClientEnd
from kvstore.transport.ucx.agent import UcxError
from kvstore.transport.ucx.hardware import has_rdma
from kvstore.transport.ucx.staging import SLOT_BYTES, Slot, Transfer, shared_staging
from kvstore.transport.windows import Cursor, windows
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline

# NIXL has no call that waits. Spinning would take the GIL from the engine.
_POLL_S = 20e-6
_SLOW_POLL_FROM_S, _SLOW_POLL_S = 0.02, 0.001
_log = logging.getLogger("kvstore.client")


class UcxClientEnd:
    """Its frames go by the TCP port."""

    name = "ucx"

    def __init__(self, frames: TcpClientEnd) -> None:
        self.failed = False
        self._frames = frames
        self._staging = shared_staging(ipaddress.ip_address(frames.address.host).is_loopback)
        # Without a NIC to move the bytes, UCX needs the cores and their cache for itself.
        self._offloaded = has_rdma()
        self._in_flight = 4 if self._offloaded else 2
        self._proven = False
        self._devices: dict[Any, bool] = {}

    def dial(self, deadline: Deadline) -> socket.socket:
        return self._frames.dial(deadline)

    def greet(self, channel: Channel) -> None:
        key = channel.expect("remote_key").remote_key
        if not self._proven:  # that frames arrive says nothing about the fabric
            self._move(key, np.array([[0, 1]]), [[memoryview(bytearray(1))]], False, channel)
            self._proven = True

    def reaches(self, device: Any) -> bool:
        if device not in self._devices:
            try:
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
        self._staging.tidy()
        return not self.failed

    def close(self) -> None:
        self._staging.tidy(leaving=self)

    def _move(
        self, key: pb.RemoteKey, extents: Extents, batches: Batches, write: bool, channel: Channel
    ) -> None:
        staging, deadline = self._staging, channel.deadline
        cursor = Cursor(extents + np.array([key.arena_address, 0]))
        flying: deque[tuple[Transfer, list[Any]]] = deque()

        def land() -> None:
            transfer, parts = flying[0]
            waiting_since = time.monotonic()
            while not staging.is_done(transfer, deadline):
                self._pause(waiting_since, deadline)
            if not write:
                self._exchange(transfer.slot, parts, False, deadline)
            staging.end(flying.popleft()[0])

        def launch(parts: list[Any]) -> None:
            device = None if isinstance(parts[0], memoryview) else parts[0].device
            if len(flying) == self._in_flight:
                land()
            waiting_since = time.monotonic()
            while not (slot := staging.take(peer, device, deadline)):
                if flying:
                    land()
                else:
                    self._pause(waiting_since, deadline)
            try:
                if write:
                    self._exchange(slot, parts, True, deadline)
                places = cursor.take(sum(map(len, parts)))
                flying.append((staging.start(peer, slot, places, write, deadline), parts))
            except BaseException:
                staging.give_back(peer, slot)
                raise

        try:
            with staging.meeting(self, key.agent, deadline) as peer:
                for batch in batches:
                    for parts in windows(batch, SLOT_BYTES):
                        launch(parts)
                    while flying:
                        land()
        except UcxError:
            self.failed = True
            raise
        finally:
            for transfer, _ in flying:
                staging.end(transfer)

    def _pause(self, waiting_since: float, deadline: Deadline) -> None:
        if (waited_s := time.monotonic() - waiting_since) >= deadline.silence_s:
            self.failed = True
            raise TimeoutError(f"nothing moved through UCX for {deadline.silence_s:.2g} s")
        time.sleep(_POLL_S if waited_s < _SLOW_POLL_FROM_S else _SLOW_POLL_S)

    def _exchange(self, slot: Slot, parts: list[Any], to_slot: bool, deadline: Deadline) -> None:
        whole = np.array([[0, SLOT_BYTES]])
        if slot.device is not None:
            from kvstore.transport.dma import copy_tensors

            copy_tensors(slot.memory, Cursor(whole), parts, to_slot)
        elif to_slot and not self._offloaded:
            np.concatenate(parts, out=np.frombuffer(slot.memory, np.uint8, sum(map(len, parts))))
        else:
            threads = COPY_THREADS if self._offloaded else 1
            _copy.copy(slot.memory, whole, 0, parts, to_slot, threads, deadline.left_s())

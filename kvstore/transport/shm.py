"""The `shm` transport: the client maps the shard's arena, and copies payload by itself."""

import os
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from kvstore.base.arrays import Extents
from kvstore.base.limits import MAX_CONNECTIONS, MAX_GREETING_BYTES
from kvstore.transport import _copy
from kvstore.transport.contract import Arena, Batches
from kvstore.transport.mapping import ArenaMapping
from kvstore.transport.windows import ExtentCursor
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import ProtocolError

if TYPE_CHECKING:
    from kvstore.transport.dma import PinnedArena

# The engine needs the other cores.
COPY_THREADS = min(len(os.sched_getaffinity(0)), 4)


@dataclass(frozen=True)
class ArenaReader:
    """Stands in a batch of its own for the next `size_bytes`, and copies them by itself.

    `read` is given the arena and the extents of those bytes, and must keep no view of them.
    """

    size_bytes: int
    read: Callable[[memoryview, Extents], None]

    def __len__(self) -> int:
        return self.size_bytes


class ShmClientEnd:
    """The `ClientEnd` for a shard on the same host.

    It receives the arena's descriptor over a Unix socket. Its lock makes sure that the arena is
    mapped only once, and wrapped for pinning only once. Copies run without the lock.
    """

    name = "shm"

    def __init__(self, socket_name: str) -> None:
        self._socket_name = socket_name
        self._mapping: ArenaMapping | None = None
        self._pinned: PinnedArena | None = None
        self._lock = threading.Lock()

    def dial(self, deadline: Deadline) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(deadline.wait_s())
            connection.connect("\0" + self._socket_name)
        except OSError as error:
            connection.close()
            raise ConnectionError(f"the shard's shared memory is out of reach ({error})") from None
        return connection

    def greet(self, channel: Channel) -> None:
        channel.send(pb.Request(map_arena=pb.MapArena()))
        channel.await_readable()
        _, descriptors, _, _ = socket.recv_fds(channel.socket, 1, 1)
        if not descriptors:
            raise ProtocolError("the arena's descriptor did not arrive")
        with open(descriptors[0], "r+b", buffering=0) as arena, self._lock:
            if self._mapping is None:
                self._mapping = ArenaMapping(arena.fileno(), owner=False)

    def reaches(self, device: Any) -> bool:
        return True

    def read(self, channel: Channel, extents: Extents, into: Batches) -> None:
        self._copy(channel, extents, into, to_arena=False)

    def write(self, channel: Channel, extents: Extents, blocks: Batches) -> None:
        self._copy(channel, extents, blocks, to_arena=True)

    def is_sound(self) -> bool:
        return True

    def close(self) -> None:
        # A copy under way keeps the memory mapped until it ends.
        mapping, self._mapping, self._pinned = self._mapping, None, None
        if mapping:
            mapping.stop_faulting()

    def _copy(self, channel: Channel, extents: Extents, batches: Batches, to_arena: bool) -> None:
        if (mapping := self._mapping) is None:
            raise ConnectionError("the shard's arena is no longer mapped")
        mapping.start_faulting()
        if not (first := next(rest := iter(batches), None)):
            return
        batches = chain([first], rest)
        if not isinstance(first[0], memoryview | ArenaReader):
            self._copy_tensors(mapping, first[0].device, channel, extents, batches, to_arena)
            return
        done_bytes = 0
        for buffers in batches:
            left_s = channel.deadline.left_s()
            if buffers and isinstance(reader := buffers[0], ArenaReader):
                places = ExtentCursor(extents, done_bytes).take(reader.size_bytes)
                if (places[:, 0] > len(mapping.view) - places[:, 1]).any():
                    raise ProtocolError("extents lie outside the arena")
                reader.read(mapping.view, places)
                done_bytes += reader.size_bytes
                continue
            try:
                done_bytes += _copy.copy(
                    mapping.view, extents, done_bytes, buffers, to_arena, COPY_THREADS, left_s
                )
            except IndexError as error:
                raise ProtocolError(str(error)) from None

    def _copy_tensors(
        self,
        mapping: ArenaMapping,
        device: Any,
        channel: Channel,
        extents: Extents,
        batches: Batches,
        to_arena: bool,
    ) -> None:
        """Waits for the device only at the end, so that the next window's launches cost no time."""
        from kvstore.transport.dma import PinnedArena, TensorCopies

        with self._lock:
            arena = self._pinned = self._pinned or PinnedArena(mapping, device)
        with closing(TensorCopies(arena.memory, ExtentCursor(extents), to_arena)) as copies:
            for parts in batches:
                channel.deadline.left_s()
                copies.queue(parts)
        channel.deadline.left_s()


class ShmShardEnd:
    """The `Port` on a Unix socket. It gives each client the arena, and moves no payload itself."""

    name = "shm"

    def __init__(self) -> None:
        # An abstract name leaves no file behind.
        self.socket_name = f"kvstore-{secrets.token_hex(16)}"
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind("\0" + self.socket_name)
        self.listener.listen(MAX_CONNECTIONS)

    def secure(self, connection: socket.socket) -> socket.socket:
        # These frames never leave the host, and the client got its ticket over TLS.
        return connection

    def greet(self, channel: Channel, arena: Arena) -> None:
        if not channel.receive(pb.Request, MAX_GREETING_BYTES).HasField("map_arena"):
            raise ProtocolError("on the Unix socket, MapArena must follow Welcome")
        socket.send_fds(channel.socket, [b"\0"], [arena.descriptor])

    def serve_read(self, channel: Channel, arena: Arena, extents: Extents) -> None:
        pass

    def serve_write(self, channel: Channel, arena: Arena, extents: Extents) -> None:
        pass

    def cut_off(self, channel: Channel, size_bytes: int, free: Callable[[], None]) -> None:
        """A refused client still has the arena mapped, and may write until it hangs up."""
        with suppress(OSError):
            channel.socket.shutdown(socket.SHUT_WR)
            channel.await_hang_up()
        free()

"""What each end of a transport does. Frames, leases and reservations are the same for all."""

import socket
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from kvstore.base.arrays import Extents
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline

# The caller's bytes in order, as memoryviews, or as flat tensors of bytes on a device that the end
# `reaches`. An end finishes one batch before it asks for the next, so that the caller can stage
# device memory a window at a time. Over `shm`, tensors' copies are by then only queued on the
# current stream.
Batches = Iterable[list[Any]]


class ClientEnd(Protocol):
    """The client's end of a transport to one shard, which moves the payload of its calls.

    All of a client's threads use the same end at once. When a method returns or raises, the end no
    longer touches the caller's buffers, except those in an `OwnedMemory` that has `transfers`.
    """

    name: str

    def dial(self, deadline: Deadline) -> socket.socket:
        """Opens a connection for frames."""

    def greet(self, channel: Channel) -> None:
        """Finishes setting up a new connection, after the shard's Welcome."""

    def reaches(self, device: Any) -> bool:
        """Whether bytes can move to and from that GPU with no copy by the CPU."""

    def read(self, channel: Channel, extents: Extents, into: Batches) -> None:
        """Copies the arena's bytes at `extents` into the caller's buffers."""

    def write(self, channel: Channel, extents: Extents, blocks: Batches) -> None:
        """Copies the caller's bytes into the arena at `extents`."""

    def is_sound(self) -> bool:
        """Is asked at each heartbeat. After a False, the client chooses a transport again."""

    def close(self) -> None: ...


class Arena(NamedTuple):
    """The shared memory that holds one tenant's blocks: its file descriptor, and a view of it."""

    descriptor: int
    view: memoryview


class ShardEnd(Protocol):
    """The shard's end of a transport, which a `Session` calls on its own thread.

    Where the client moves the payload by itself, `serve_read` and `serve_write` move none.
    """

    name: str

    def greet(self, channel: Channel, arena: Arena) -> None: ...

    def serve_read(self, channel: Channel, arena: Arena, extents: Extents) -> None: ...

    def serve_write(self, channel: Channel, arena: Arena, extents: Extents) -> None: ...

    def cut_off(self, channel: Channel, size_bytes: int, free: Callable[[], None]) -> None:
        """Ends a write that was not committed, and calls `free` once no more bytes can arrive.

        That may be long after this has returned.
        """


class Port(ShardEnd, Protocol):
    """A shard's end that listens for connections itself. `FrameServer` accepts them."""

    listener: socket.socket

    def secure(self, connection: socket.socket) -> socket.socket:
        """Wraps an accepted connection in TLS if the port uses it. It waits for no client."""

"""What each end of a transport does. Frames, leases and reservations are the same for all."""

import socket
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from kvstore.base.arrays import Extents
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline

# The caller's bytes in order. A batch is finished before the next is asked for, so that the
# caller can stage device memory a window at a time. They are memoryviews, or flat tensors of
# bytes on a device that the end `reaches`.
Batches = Iterable[list[Any]]


class ClientEnd(Protocol):
    """Shared by a client's threads. When a call returns or raises, it is done with the buffers."""

    name: str

    def dial(self, deadline: Deadline) -> socket.socket: ...

    def greet(self, channel: Channel) -> None:
        """Runs after Welcome."""

    def reaches(self, device: Any) -> bool:
        """Whether bytes can move to and from that GPU with no copy by the CPU."""

    def read(self, channel: Channel, extents: Extents, into: Batches) -> None: ...

    def write(self, channel: Channel, extents: Extents, blocks: Batches) -> None: ...

    def is_sound(self) -> bool:
        """Asked at each heartbeat. If not, the transport is chosen afresh."""

    def close(self) -> None: ...


class Arena(NamedTuple):
    """One tenant's."""

    descriptor: int
    view: memoryview


class ShardEnd(Protocol):
    name: str

    def greet(self, channel: Channel, arena: Arena) -> None: ...

    def serve_read(self, channel: Channel, arena: Arena, extents: Extents) -> None: ...

    def serve_write(self, channel: Channel, arena: Arena, extents: Extents) -> None: ...

    def cut_off(self, channel: Channel) -> None:
        """After a write that was not committed. Returns once no more of it can land."""


class Port(ShardEnd, Protocol):
    """An end that takes connections itself."""

    listener: socket.socket

    def secure(self, connection: socket.socket) -> socket.socket:
        """Without waiting for the client."""

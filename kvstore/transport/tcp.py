"""The `tcp` transport: payload follows its frame as raw bytes, with no copy in between."""

import socket
import ssl
from collections.abc import Callable
from typing import Any

from kvstore.base.arrays import Extents
from kvstore.transport.contract import Arena, Batches
from kvstore.wire.address import Address
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline
from kvstore.wire.tls import Tls


class TcpClientEnd:
    """The `ClientEnd` that works with any shard. Its state never changes, so it has no lock."""

    name = "tcp"

    def __init__(self, address: Address, tls: Tls | None = None, host_name: str = "") -> None:
        self.address = address
        self._tls = tls
        self._host_name = host_name

    def dial(self, deadline: Deadline) -> socket.socket:
        connection = socket.create_connection(self.address, deadline.wait_s())
        _tune(connection)
        return self._tls.secure(connection, self._host_name) if self._tls else connection

    def greet(self, channel: Channel) -> None:
        pass

    def reaches(self, device: Any) -> bool:
        return False

    def read(self, channel: Channel, extents: Extents, into: Batches) -> None:
        for buffers in into:
            channel.receive_payload(buffers)

    def write(self, channel: Channel, extents: Extents, blocks: Batches) -> None:
        for buffers in blocks:
            channel.send_payload(buffers)

    def is_sound(self) -> bool:
        return True

    def close(self) -> None:
        pass


class TcpShardEnd:
    """The `Port` on TCP, which all its sessions use to send from and receive into the arena."""

    name = "tcp"

    def __init__(self, listener: socket.socket, tls: Callable[[], ssl.SSLContext | None]) -> None:
        _tune(listener)  # accepted connections inherit the options
        self.listener = listener
        self._tls = tls

    def secure(self, connection: socket.socket) -> socket.socket:
        if not (context := self._tls()):
            return connection
        return context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)

    def greet(self, channel: Channel, arena: Arena) -> None:
        pass

    def serve_read(self, channel: Channel, arena: Arena, extents: Extents) -> None:
        channel.send_payload(_views(arena, extents))

    def serve_write(self, channel: Channel, arena: Arena, extents: Extents) -> None:
        channel.receive_payload(_views(arena, extents))

    def cut_off(self, channel: Channel, size_bytes: int, free: Callable[[], None]) -> None:
        free()


def _views(arena: Arena, extents: Extents) -> list[memoryview]:
    return [arena.view[offset : offset + length] for offset, length in extents.tolist()]


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that vanishes sends no FIN. This frees its connections after about a minute.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)

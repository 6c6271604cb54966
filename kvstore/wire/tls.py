"""TLS settings, and a channel that speaks it."""

import os
import socket
import ssl
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from google.protobuf.message import Message

from kvstore.base.watched_files import WatchedFiles
from kvstore.wire.channel import READ_BYTES, Channel, frame
from kvstore.wire.deadline import Deadline

T = TypeVar("T")

_BYTES_BETWEEN_DEADLINES = 1 << 20


@dataclass(frozen=True)
class Tls:
    """The paths of the PEM files that a client or shard uses for TLS.

    Without `ca`, the system's authorities are trusted. `cert` and `key` are this side's own. A
    shard's certificate must be for `name`, or without that for the host that was dialled.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    name: str | None = None

    @classmethod
    def from_variables(cls) -> Self | None:
        parts = ("CA", "CERT", "KEY", "NAME")
        values = [os.environ.get(f"KVSTORE_TLS_{part}") or None for part in parts]
        return cls(*values) if any(values) else None

    @property
    def paths(self) -> list[str | os.PathLike[str] | None]:
        return [self.ca, self.cert, self.key]

    @cached_property
    def client_context(self) -> WatchedFiles[ssl.SSLContext]:
        return WatchedFiles(self.paths, partial(self.context, ssl.Purpose.SERVER_AUTH))

    def context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        reading = self.ca
        try:
            context = ssl.create_default_context(purpose, cafile=self.ca)
            if self.cert:
                reading = f"{self.cert} with {self.key or 'no other key'}"
                context.load_cert_chain(self.cert, self.key, password="")  # and no prompt
        except OSError as error:
            raise ValueError(f"cannot use {reading} for TLS: {error}") from None
        context.set_alpn_protocols(["h2"])
        return context

    def secure(self, connection: socket.socket, host: str) -> ssl.SSLSocket:
        """The handshake happens with the first bytes, and so within their deadline."""
        return self.client_context.value.wrap_socket(
            connection, server_hostname=self.name or host, do_handshake_on_connect=False
        )


def open_channel(connection: socket.socket, deadline: Deadline) -> Channel:
    return (_TlsChannel if isinstance(connection, ssl.SSLSocket) else Channel)(connection, deadline)


class _TlsChannel(Channel):
    """A `Channel` over TLS, which `open_channel` returns for a TLS socket.

    It tries each operation before it polls, because a readable socket may hold only half a record,
    and a quiet one may have decrypted bytes waiting.
    """

    def __init__(self, connection: socket.socket, deadline: Deadline) -> None:
        super().__init__(connection, deadline)
        connection.setblocking(False)

    def send(self, message: Message) -> None:
        # The first record is sent even past the deadline, because a Refusal is given no time.
        framed = memoryview(frame(message))
        self.send_payload([framed[self._retry(self.socket.send, framed) :]])

    def has_more(self) -> bool:
        while not self._unread:
            try:
                self._unread = self.socket.recv(READ_BYTES)
                break
            except ssl.SSLWantReadError:
                self._readable.poll()
        return bool(self._unread)

    def _spin(self) -> None:
        pass

    def _read_some(self) -> bytes:
        return self._retry(self.socket.recv, READ_BYTES)

    def _receive_into(self, buffers: deque[memoryview]) -> int:
        return self._move_records(self.socket.recv_into, buffers[0])

    def _send_some(self, buffers: deque[memoryview]) -> int:
        return self._move_records(self.socket.send, buffers[0])

    def _move_records(self, move: Callable[[memoryview], int], buffer: memoryview) -> int:
        self.deadline.left_s()
        rest = buffer = buffer[:_BYTES_BETWEEN_DEADLINES]
        while rest and (moved_bytes := self._retry(move, rest)):
            rest = rest[moved_bytes:]
        return len(buffer) - len(rest)

    def _retry(self, call: Callable[[Any], T], argument: object) -> T:
        while True:
            try:
                return call(argument)
            except ssl.SSLWantReadError:
                self._wait(self._readable)
            except ssl.SSLWantWriteError:
                self._wait(self._writable)

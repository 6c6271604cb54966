"""One connection: frames and raw payload, with every wait bounded by a deadline."""

import os
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from kvstore.base.limits import MAX_REPLY_BYTES
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import ProtocolError

M = TypeVar("M", bound=Message)

_LENGTH_BYTES = 4
# A client polls this long for a reply before it sleeps. That covers most lookups, to which sleeping
# and waking would add a fifth.
_SPIN_S = 150e-6
READ_BYTES = 64 << 10
_DONT_WAIT = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_WAIT_ALL = int(socket.MSG_WAITALL)

# Payload moves in blocking calls, which keep Python out of the way. The kernel ends each after a
# slice of waiting, and then the deadline is looked at.
_SLICE = struct.pack("ll", 0, 10_000)  # a timeval of 10 ms
_BYTES_PER_CALL = 16 << 20
_BUFFERS_PER_CALL = 1024  # IOV_MAX


class Channel:
    """One connection between a client and a shard, which carries frames and raw payload.

    `ConnectionPool` uses it on the client, and `Session` on the shard. It has no lock, so only one
    thread may use it at a time. That thread sets `deadline` before it starts an exchange.
    """

    def __init__(self, connection: socket.socket, deadline: Deadline) -> None:
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _SLICE)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SLICE)
        self.socket = connection
        self.deadline = deadline
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._writable.register(connection, select.POLLOUT)
        # These bytes arrived behind the last frame, and belong to the next frame or payload.
        self._unread = b""

    def close(self) -> None:
        self.socket.close()

    def ask(self, request: pb.Request, expected: str) -> pb.Reply:
        """Sends a request, and returns the reply, which must be of the `expected` kind."""
        self.send(request)
        self._spin()
        return self.expect(expected)

    def expect(self, expected: str) -> pb.Reply:
        reply = self.receive(pb.Reply, MAX_REPLY_BYTES)
        if (kind := reply.WhichOneof("kind")) == expected:
            return reply
        if kind == "refusal":
            raise ProtocolError(f"the shard refused: {reply.refusal.reason}")
        raise ProtocolError(f"expected a {expected} frame, got {kind or 'an unknown one'}")

    def send(self, message: Message) -> None:
        framed = frame(message)
        try:
            sent_bytes = self.socket.send(framed, _DONT_WAIT)
        except BlockingIOError:
            sent_bytes = 0
        if sent_bytes < len(framed):
            self.send_payload([memoryview(framed)[sent_bytes:]])

    def receive(self, kind: type[M], limit_bytes: int) -> M:
        if len(self._unread) < _LENGTH_BYTES:
            self._read_up_to(_LENGTH_BYTES)
        length = int.from_bytes(self._unread[:_LENGTH_BYTES], "little")
        if length > limit_bytes:
            raise ProtocolError(f"a frame of {length} bytes is over the limit of {limit_bytes}")
        if len(self._unread) < (end := _LENGTH_BYTES + length):
            self._read_up_to(end)
        body, self._unread = self._unread[_LENGTH_BYTES:end], self._unread[end:]
        try:
            return kind.FromString(body)
        except DecodeError:
            raise ProtocolError(f"a frame of {length} bytes is not a kvstore message") from None

    def has_more(self) -> bool:
        """Waits without a deadline until the peer sends again (True) or hangs up (False)."""
        if not self._unread:
            self._readable.poll()
            self._unread = self.socket.recv(READ_BYTES)
        return bool(self._unread)

    def has_answer(self, wait_s: float) -> bool:
        """Returns whether the peer sends or hangs up within this time. It does not raise."""
        return bool(self._unread or self._readable.poll(max(wait_s, 0) * 1000))

    def await_hang_up(self) -> None:
        while self.has_more():
            self._unread = b""

    def await_readable(self) -> None:
        self._wait(self._readable)

    def send_payload(self, buffers: list[memoryview]) -> None:
        _move(buffers, self._send_some)

    def receive_payload(self, buffers: list[memoryview]) -> None:
        _move(buffers, self._receive_some)

    def _spin(self) -> None:
        stop_at = time.monotonic() + _SPIN_S
        while not self._readable.poll(0):
            if time.monotonic() >= stop_at:
                return
            os.sched_yield()
        self._unread += self.socket.recv(READ_BYTES)

    def _wait(self, poll: "select.poll") -> None:
        wait_s = self.deadline.wait_s()
        if not poll.poll(wait_s * 1000):
            raise TimeoutError(f"nothing moved for {wait_s:.2g} s")

    def _read_up_to(self, size_bytes: int) -> None:
        # Reading in parts means that a false length cannot make us allocate that much.
        parts = [self._unread]
        size_bytes -= len(self._unread)
        while size_bytes > 0:
            if not (part := self._read_some()):
                raise ConnectionResetError("the connection closed before a whole frame came")
            parts.append(part)
            size_bytes -= len(part)
        self._unread = b"".join(parts)

    def _receive_some(self, buffers: deque[memoryview]) -> int:
        if early := self._unread[: len(buffers[0])]:
            buffers[0][: len(early)] = early
            self._unread = self._unread[len(early) :]
            return len(early)
        if received_bytes := self._receive_into(buffers):
            return received_bytes
        raise ConnectionResetError("the connection closed in the middle of a payload")

    def _read_some(self) -> bytes:
        self._wait(self._readable)
        return self.socket.recv(READ_BYTES)

    def _receive_into(self, buffers: deque[memoryview]) -> int:
        self._wait(self._readable)
        return self.socket.recvmsg_into(buffers, 0, _WAIT_ALL)[0]

    def _send_some(self, buffers: deque[memoryview]) -> int:
        self._wait(self._writable)
        try:
            return self.socket.sendmsg(buffers, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:  # the kernel is short of memory for sockets
            return 0


def frame(message: Message) -> bytes:
    body = message.SerializeToString()
    return len(body).to_bytes(_LENGTH_BYTES, "little") + body


def _move(buffers: list[memoryview], move_some: Callable[[deque[memoryview]], int]) -> None:
    for window in _windows(buffers):
        while window:
            moved_bytes = move_some(window)
            while window and moved_bytes >= len(window[0]):
                moved_bytes -= len(window.popleft())
            if moved_bytes:
                window[0] = window[0][moved_bytes:]


def _windows(buffers: list[memoryview]) -> Iterator[deque[memoryview]]:
    """Groups the buffers into the amounts that one system call is given."""
    window: deque[memoryview] = deque()
    window_bytes = 0
    for buffer in buffers:
        for start in range(0, len(buffer), _BYTES_PER_CALL):
            window.append(buffer[start : start + _BYTES_PER_CALL])
            window_bytes += len(window[-1])
            if window_bytes >= _BYTES_PER_CALL or len(window) == _BUFFERS_PER_CALL:
                yield window
                window, window_bytes = deque(), 0
    yield window

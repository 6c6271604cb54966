"""Chooses the transport to a shard, and keeps connections to it for reuse."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable
from typing import Self, TypeVar

from kvstore.transport.contract import ClientEnd
from kvstore.transport.shm import ShmClientEnd
from kvstore.transport.tcp import TcpClientEnd
from kvstore.transport.ucx.client_end import UcxClientEnd
from kvstore.transport.ucx.hardware import has_rdma
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline
from kvstore.wire.tls import open_channel
from kvstore.wire.tokens import ARENA_ID_BYTES

TRANSPORTS = ("auto", "shm", "tcp", "ucx")
# The first use of UCX starts it on both sides.
_UCX_START_S = 5.0
T = TypeVar("T")
Exchange = Callable[[Channel, ClientEnd], T]

_log = logging.getLogger("kvstore.client")


class ConnectionPool:
    """The frame connections to one run of one shard, all over the same transport.

    `ShardClient` opens a pool after each sign-in that brings a new arena, and runs every exchange
    through it. An exchange has a connection to itself. The lock guards the list of idle
    connections.
    """

    def __init__(self, end: ClientEnd, ticket: bytes) -> None:
        self.end = end
        self.ticket = ticket
        self._client_id = secrets.randbits(64)
        self._lock = threading.Lock()
        self._open: dict[Channel, bytes] = {}  # Each has the ticket that it showed.
        self._idle: list[Channel] = []
        self._closed = False

    @classmethod
    def open(
        cls, offer: pb.SignInReply, transport: str, tcp: TcpClientEnd, deadline: Deadline
    ) -> Self:
        """Returns a pool whose transport has answered a ping.

        `auto` tries shm, then ucx, then tcp. It skips ucx without RDMA, where that is slower than
        tcp.
        """
        if transport in ("auto", "shm"):
            try:
                return cls(ShmClientEnd(offer.shm_socket), offer.ticket)._tested(deadline)
            except OSError as error:
                # A slow shard is no reason to settle for the slower transport.
                if transport == "shm" or isinstance(error, TimeoutError):
                    raise
                _log.info("kvstore does without shm: %s", error)
        if transport == "ucx" or (transport == "auto" and offer.rdma and has_rdma()):
            max_wait_s = max(deadline.silence_s, _UCX_START_S)
            try:
                return cls(UcxClientEnd(tcp), offer.ticket)._tested(Deadline.allowing(max_wait_s))
            except OSError as error:
                if transport == "ucx":
                    raise
                _log.warning("kvstore does without RDMA to %s: %s", tcp.address.host, error)
            deadline = Deadline.allowing(deadline.silence_s)
        return cls(tcp, offer.ticket)._tested(deadline)

    def run(self, exchange: Exchange[T], deadline: Deadline) -> T:
        """Runs an exchange on an idle or new connection, which is reused only if all went well."""
        channel, finished = self.take(deadline), False
        try:
            result = exchange(channel, self.end)
            finished = True
            return result
        finally:
            self.give_back(channel, reusable=finished)

    def take(self, deadline: Deadline) -> Channel:
        """Returns an idle or new connection, which the caller must give back."""
        with self._lock:
            if self._idle:
                self._idle[-1].deadline = deadline
                return self._idle.pop()
        channel = open_channel(self.end.dial(deadline), deadline)
        self._open[channel] = ticket = self.ticket
        try:
            hello = pb.Hello(ticket=ticket, ucx=self.end.name == "ucx", client=self._client_id)
            channel.ask(pb.Request(hello=hello), "welcome")
            self.end.greet(channel)
        except BaseException:
            self.give_back(channel, reusable=False)
            raise
        return channel

    def give_back(self, channel: Channel, reusable: bool) -> None:
        with self._lock:
            if reusable and not self._closed and self._open.get(channel) == self.ticket:
                self._idle.append(channel)
            else:
                self._hang_up(channel)

    def renew(self, ticket: bytes) -> bool:
        """Takes the ticket of another token, unless it is for another arena.

        The arena stays mapped. Connections with the old ticket end when their exchanges do.
        """
        if ticket[:ARENA_ID_BYTES] != self.ticket[:ARENA_ID_BYTES]:
            return False
        if ticket != self.ticket:
            self.ticket = ticket
            self.drop_idle()
        return True

    def ping(self, deadline: Deadline, known_digest: int = 0) -> pb.News:
        request = pb.Request(heartbeat=pb.Heartbeat(topology_digest=known_digest))
        return self.run(lambda channel, _: channel.ask(request, "news").news, deadline)

    def drop_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._hang_up(self._idle.pop())

    def close(self) -> None:
        """Closes idle connections now, and the others when their exchanges end.

        Closing one earlier would free its reservation while its thread may still be writing the
        arena.
        """
        self._closed = True
        self.drop_idle()
        self.end.close()

    def disown(self) -> None:
        """Closes a forked child's copies of the parent's sockets, which it must not use or keep."""
        for channel in list(self._open):
            channel.close()

    def _tested(self, deadline: Deadline) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.ping(deadline)
            on_failure.pop_all()
        return self

    def _hang_up(self, channel: Channel) -> None:
        channel.close()
        self._open.pop(channel, None)

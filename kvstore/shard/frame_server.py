"""The frame ports: a bounded number of connections, each on a thread of its own.

Payload moves in system calls that release the GIL, so these threads use every core.
"""

import contextlib
import errno
import socket
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from kvstore.base.background import keep_running
from kvstore.base.limits import MAX_CONNECTIONS
from kvstore.base.throttled_log import ThrottledLog
from kvstore.shard.session import STALL_S, Session
from kvstore.transport.contract import Port
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import ProtocolError
from kvstore.wire.tls import open_channel

_ACCEPT_RETRY_S = 0.1
# This many connections are divided equally among the tenants, and no tenant may use another's.
_RESERVED_CONNECTIONS = MAX_CONNECTIONS // 4
# Connections that have yet to name their tenant may exceed the limit by this many.
_MAX_UNNAMED_EXCESS = 256
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class FrameServer:
    """Accepts frame connections for `Shard`, and runs a `Session` on a thread for each.

    The lock guards the tables of open sessions and the count of refused connections.
    """

    def __init__(
        self,
        ends: list[Port],
        new_session: Callable[[Channel, Port], Session],
        tenants: Sequence[str],
    ) -> None:
        self._ends = ends
        self._new_session = new_session
        self._log = ThrottledLog("kvstore.shard")
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._sessions: dict[Channel, Session] = {}
        self._unnamed: dict[Channel, None] = {}  # The oldest comes first.
        self._channels_by_tenant: dict[str, set[Channel]] = {name: set() for name in tenants}
        self.refused_connections = 0

    def connections(self) -> Counter[str]:
        """Returns the number of open connections of each transport."""
        with self._lock:
            return Counter(session.transport for session in self._sessions.values())

    def start(self) -> None:
        for end in self._ends:
            keep_running("accept", partial(self._accept, end))

    def stop(self) -> None:
        """Takes no more connections. Those that are open end with the process."""
        self._stopped.set()
        for end in self._ends:
            end.listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, end: Port) -> None:
        while not self._stopped.is_set():
            try:
                connection = end.secure(end.listener.accept()[0])
            except OSError as error:
                if not self._stopped.wait(_ACCEPT_RETRY_S * (error.errno in _OUT_OF_RESOURCES)):
                    self._log.warn("accept", f"cannot accept a connection: {error}")
                continue
            channel = open_channel(connection, Deadline.allowing(STALL_S))
            try:
                self._admit(channel, end)
            except RuntimeError as error:  # The system has no more threads.
                self._refuse(channel, error)
                self._forget(channel)

    def _admit(self, channel: Channel, end: Port) -> None:
        session = self._new_session(channel, end)
        with self._lock:
            # The oldest gives way, so that silent connections cannot keep other clients out.
            if len(self._sessions) >= MAX_CONNECTIONS + _MAX_UNNAMED_EXCESS and self._unnamed:
                del self._unnamed[oldest := next(iter(self._unnamed))]
                self.refused_connections += 1
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(oldest.socket, socket.SHUT_RDWR)
            self._sessions[channel], self._unnamed[channel] = session, None
        threading.Thread(target=self._serve, args=(channel, session), daemon=True).start()

    def _admit_to_tenant(self, channel: Channel, tenant: str) -> None:
        with self._lock:
            reserve = _RESERVED_CONNECTIONS // len(self._channels_by_tenant)
            others = [each for name, each in self._channels_by_tenant.items() if name != tenant]
            limit = MAX_CONNECTIONS - sum(max(len(channels), reserve) for channels in others)
            if len(own := self._channels_by_tenant[tenant]) >= limit:
                raise ProtocolError(f"the tenant is at its limit of {limit} connections")
            own.add(channel)
            self._unnamed.pop(channel, None)

    def _serve(self, channel: Channel, session: Session) -> None:
        try:
            session.serve(partial(self._admit_to_tenant, channel))
        except (ProtocolError, TimeoutError) as error:
            self._refuse(channel, error)
        except OSError as error:
            self._log.warn("lost", f"lost a {session.transport} connection: {error}")
        finally:
            session.close()
            self._forget(channel)

    def _refuse(self, channel: Channel, error: Exception) -> None:
        with self._lock:
            self.refused_connections += 1
        self._log.warn(type(error).__name__, f"refused a connection: {error}")
        # A stalled reader would take a frame for the next bytes of its payload.
        if not isinstance(error, TimeoutError):
            channel.deadline = Deadline.allowing(0)
            with contextlib.suppress(OSError):
                channel.send(pb.Reply(refusal=pb.Refusal(reason=str(error))))

    def _forget(self, channel: Channel) -> None:
        with self._lock:
            self._sessions.pop(channel, None)
            self._unnamed.pop(channel, None)
            for channels in self._channels_by_tenant.values():
                channels.discard(channel)
        channel.close()

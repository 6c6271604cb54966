"""A relay that makes a local shard as slow as a poor network would."""

import math
import socket
import threading
import time
from contextlib import suppress
from typing import Self

from kvstore.wire.address import Address
from kvstore.wire.control import sign_in
from kvstore.wire.deadline import Deadline

# A shard names its frame port by number, so the relay takes the same ports on another address.
_HOST = "127.0.0.2"
_TURN_S = 0.005
# Without it, each late wake would be lost, and one stream would get less than the rate.
_CATCH_UP_S = 0.01
_MOST_BYTES = 1 << 20


def relay_address(target: Address) -> Address:
    return Address(_HOST, target.port)


class Relay:
    """All connections share `bytes_per_s` each way, which may be changed. Leaving it cuts them."""

    def __init__(self, target: Address, *more_ports: int, bytes_per_s: float = math.inf) -> None:
        self.bytes_per_s = bytes_per_s
        self._target = target
        # New connections to the target's port go here.
        self.leads_to = target
        self.address = str(relay_address(target))
        self._free_at = [0.0, 0.0]  # when each way has carried what it was given
        ports = target.port, *more_ports
        self._sockets = {socket.create_server((_HOST, port)) for port in ports}
        for listener in list(self._sockets):
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._hang_up(*self._sockets)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            target = self._target.host, listener.getsockname()[1]
            while True:
                near = listener.accept()[0]
                try:
                    far = socket.create_connection(
                        self.leads_to if target == self._target else target
                    )
                except OSError:
                    near.close()
                    continue
                self._sockets |= {near, far}
                for way in ((near, far, 0), (far, near, 1)):
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source: socket.socket, sink: socket.socket, way: int) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while source.recv(1, socket.MSG_PEEK):  # the rate may change during this wait
                data = source.recv(math.ceil(min(self.bytes_per_s * _TURN_S, _MOST_BYTES)))
                now = time.monotonic()
                since = max(self._free_at[way], now - _CATCH_UP_S)
                self._free_at[way] = free_at = since + len(data) / self.bytes_per_s
                time.sleep(max(free_at - now, 0))
                sink.sendall(data)
        self._hang_up(source, sink)

    def _hang_up(self, *sockets: socket.socket) -> None:
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
            self._sockets.discard(each)


class SlowLink(Relay):
    """To a shard, for `tcp` clients."""

    def __init__(self, shard_address: str, bytes_per_s: float = math.inf) -> None:
        shard = Address.parse(shard_address)
        self.frames_port = sign_in(shard, "", Deadline.allowing(10))[1].frames_port
        super().__init__(shard, self.frames_port, bytes_per_s=bytes_per_s)

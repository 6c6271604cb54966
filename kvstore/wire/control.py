"""The calling end of a shard's gRPC port.

It speaks gRPC through h2 and not grpcio, whose threads crash or hang a process that forks around
a call. A client lives inside an engine, and engines fork.
"""

import random
import socket
import struct
from contextlib import suppress
from typing import TypeVar
from urllib.parse import unquote

from google.protobuf.message import DecodeError, Message
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from kvstore.base.limits import MAX_REQUEST_BYTES
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import ProtocolError
from kvstore.wire.tls import Tls
from kvstore.wire.tokens import TokenSource

M = TypeVar("M", bound=Message)

_SERVICE = pb.DESCRIPTOR.services_by_name["Shard"].full_name
_PREFIX = struct.Struct(">?I")  # whether a message is compressed, and its length
_STREAM = 1
_REFUSALS = ("7", "9", "16")  # PERMISSION_DENIED, FAILED_PRECONDITION, UNAUTHENTICATED
_READ_BYTES = 64 << 10


class Credentials:
    """What a caller shows a shard: a tenant's or the admin's token, and its TLS settings.

    The admin's token cannot sign in, so a caller that has both gives `tenant_token` too.
    """

    def __init__(
        self, token: TokenSource = "", tls: Tls | None = None, tenant_token: TokenSource = ""
    ) -> None:
        self.tls = tls
        self._token = token
        self._sign_in_token = tenant_token or token

    @property
    def token(self) -> str:
        return self._token() if callable(self._token) else self._token

    @property
    def sign_in_token(self) -> str:
        return self._sign_in_token() if callable(self._sign_in_token) else self._sign_in_token


class RefusedError(ConnectionError):
    """The shard understood the call, and says why it will not do it."""


def sign_in(
    address: Address, credentials: Credentials | str, deadline: Deadline
) -> tuple[str, pb.SignInReply]:
    """Returns the numeric host that answered, and its reply. Frames must go to that same host."""
    if isinstance(credentials, str):
        credentials = Credentials(credentials)
    request = pb.SignInRequest(token=credentials.sign_in_token)
    return _call(address, credentials.tls, "SignIn", request, pb.SignInReply, deadline)


def read_status(
    address: Address, timeout_s: float = 5.0, credentials: Credentials | None = None
) -> pb.StatusReply:
    credentials = credentials or Credentials()
    request = pb.StatusRequest(token=credentials.token)
    return call(address, credentials.tls, "Status", request, pb.StatusReply, timeout_s)


def call(
    address: Address,
    tls: Tls | None,
    method: str,
    request: Message,
    kind: type[M],
    timeout_s: float,
) -> M:
    return _call(address, tls, method, request, kind, Deadline.allowing(timeout_s))[1]


def _dial(address: Address, tls: Tls | None, deadline: Deadline) -> socket.socket:
    """Connects to any address of the name, which may stand for all shards.

    Each address but the last gets only a quarter of the wait, so a silent one cannot use it all.
    """
    places = [each[4] for each in socket.getaddrinfo(*address, type=socket.SOCK_STREAM)]
    random.SystemRandom().shuffle(places)
    *earlier, last = [(str(place[0]), address.port) for place in places]
    for place in earlier:
        with suppress(OSError):
            connection = socket.create_connection(place, deadline.wait_s() / 4)
            break
    else:
        connection = socket.create_connection(last, deadline.wait_s())
    return tls.secure(connection, address.host) if tls else connection


def _call(
    address: Address,
    tls: Tls | None,
    method: str,
    request: Message,
    kind: type[M],
    deadline: Deadline,
) -> tuple[str, M]:
    """Fails with `OSError`, as everything else on the network does."""
    if tls:
        tls.client_context.refresh()
    http = H2Connection(H2Configuration(header_encoding="latin-1"))
    http.initiate_connection()
    scheme = "https" if tls else "http"
    headers = {":method": "POST", ":scheme": scheme, ":path": f"/{_SERVICE}/{method}"}
    headers |= {":authority": str(address), "content-type": "application/grpc", "te": "trailers"}
    body = request.SerializeToString()
    with _dial(address, tls, deadline) as connection:
        host = connection.getpeername()[0]
        try:
            http.send_headers(_STREAM, list(headers.items()))
            http.send_data(_STREAM, _PREFIX.pack(False, len(body)) + body, end_stream=True)
            reply = _await_reply(connection, http, deadline)
            # Protobuf would take the first fields of a message for all of it.
            if reply[: _PREFIX.size] != _PREFIX.pack(False, len(body := reply[_PREFIX.size :])):
                raise ProtocolError(f"the answer to {method} is not one whole message")
            return host, kind.FromString(body)
        except (H2Error, DecodeError) as error:
            raise ProtocolError(f"{method} failed, so this may be no shard: {error!r}") from None


def _await_reply(connection: socket.socket, http: H2Connection, deadline: Deadline) -> bytes:
    headers: dict[object, object] = {}
    reply = b""
    while len(reply) <= MAX_REQUEST_BYTES:
        connection.settimeout(deadline.wait_s())
        connection.sendall(http.data_to_send())
        if not (data := connection.recv(_READ_BYTES)):
            raise ProtocolError("it hung up without an answer in gRPC, and may want TLS")
        for event in http.receive_data(data):
            if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                headers.update(event.headers)
            elif isinstance(event, events.DataReceived):
                reply += event.data
                http.acknowledge_received_data(event.flow_controlled_length, _STREAM)
            elif isinstance(event, events.StreamEnded | events.StreamReset):
                if (status := headers.get("grpc-status")) == "0":
                    return reply
                reason = unquote(str(headers.get("grpc-message", "no reason given")))
                if status in _REFUSALS:
                    raise RefusedError(reason)
                raise ProtocolError(f"gRPC status {status}: {reason}")
    raise ProtocolError(f"a gRPC reply is over the limit of {MAX_REQUEST_BYTES} bytes")

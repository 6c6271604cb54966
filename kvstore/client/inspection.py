"""Asks shards for their status and tests transports, for `kvstore status`, `top` and `doctor`."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median
from typing import NamedTuple

from kvstore.client.connection_pool import ConnectionPool
from kvstore.transport.tcp import TcpClientEnd
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, RefusedError, read_status, sign_in
from kvstore.wire.deadline import Deadline

SHARDS_AT_ONCE = 16
_TIMEOUT_S = 3.0
_PINGS = 9
_PEERS_AT_ONCE = 64

# A shard's entry in Redis, its state in words, and its status if it answered.
Peer = tuple[pb.Registration, str, pb.StatusReply | None]


class TransportCheck(NamedTuple):
    """The transport that `check_transport` reached a shard with, and its median round trip."""

    transport: str
    round_trip_s: float
    shard_has_rdma: bool


def ask_peers(cluster: pb.ClusterStatus, credentials: Credentials) -> list[Peer]:
    def ask(shard: pb.Registration) -> Peer:
        with suppress(OSError, ValueError):
            answer = read_status(Address.parse(shard.address), _TIMEOUT_S, credentials)
            busy = "handing off" if answer.cluster.handing_off else "up"
            return shard, "leaving" if shard.state == pb.LEAVING else busy, answer
        return shard, "no answer", None

    with ThreadPoolExecutor(_PEERS_AT_ONCE) as threads:
        peers = list(threads.map(ask, cluster.live))
    return peers + [
        (each, "left" if each.state == pb.GONE else "down", None) for each in cluster.down
    ]


def check_transport(address: Address, transport: str, credentials: Credentials) -> TransportCheck:
    """Connects as a client would and pings, but raises the errors that a client only logs."""
    deadline = Deadline.allowing(_TIMEOUT_S)
    host, offer = sign_in(address, credentials, deadline)
    if not offer.ticket:
        raise RefusedError("it may not hold this tenant's blocks")
    tcp = TcpClientEnd(Address(host, offer.frames_port), credentials.tls, address.host)
    pool = ConnectionPool.open(offer, transport, tcp, deadline)

    def ping_s() -> float:
        started = time.perf_counter()
        pool.ping(Deadline.allowing(_TIMEOUT_S), offer.topology.digest)
        return time.perf_counter() - started

    try:
        return TransportCheck(pool.end.name, median(ping_s() for _ in range(_PINGS)), offer.rdma)
    finally:
        pool.close()

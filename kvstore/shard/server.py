"""Puts a shard together: its tenants and its ports."""

import ipaddress
import socket
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import TypeVar
from urllib.parse import urlsplit

import grpc
from prometheus_client import start_http_server

from kvstore.base.limits import MAX_CONNECTIONS
from kvstore.shard.frame_server import FrameServer
from kvstore.shard.grpc_service import ShardService, grpc_server
from kvstore.shard.host import Host
from kvstore.shard.metrics import Metrics
from kvstore.shard.quotas import Quota, read_quotas
from kvstore.shard.settings import Settings
from kvstore.store.arena import check_fits
from kvstore.transport.shm import ShmShardEnd
from kvstore.transport.tcp import TcpShardEnd
from kvstore.transport.ucx.shard_end import UcxAccess
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address

Status = TypeVar("Status", pb.PoolStatus, pb.TierStatus)

_STOP_GRACE_S = 0.5
# Of --grace. The rest is for the lower tiers.
_HAND_OFF_FRACTION = 0.6


class Shard:
    """Serves from the moment that it is made. A port of 0 is any free one."""

    def __init__(self, settings: Settings) -> None:
        self._started_at = time.monotonic()
        self._version = version("kvstore-tier")
        self._settings = settings
        quotas = (
            read_quotas(settings.tenants) if settings.tenants else [Quota("", settings.token or "")]
        )
        if settings.admin_token in [quota.token for quota in quotas if quota.token]:
            raise ValueError("--admin-token must differ from every tenant's token")
        check_fits(settings.memory_bytes)
        tls = _server_context(settings)

        with _listening("--listen", settings.listen), _listen(settings.listen) as trial:
            # gRPC would not say why a bind failed, and may bind only part of what a name means.
            host = trial.getsockname()[0]
        loopback = ipaddress.ip_address(host).is_loopback
        self.is_open = not (loopback or quotas[0].token)
        if self.is_open and not settings.allow_anonymous:
            raise ValueError(
                f"whoever can reach {settings.listen} could read and store blocks: "
                "give --token or --tenants, or else --allow-anonymous"
            )
        self._host = Host(settings, quotas)
        metrics = Metrics(self.status)
        with _listening("--frames-port", frames_at := Address(host, settings.frames_port)):
            tcp = TcpShardEnd(_listen(frames_at), tls)
        shm = ShmShardEnd()
        self.frames_address = Address(host, tcp.listener.getsockname()[1])
        # UCX passes by tokens and TLS, so only a shard that guards nothing allows it unasked.
        allowed = (
            loopback and not (quotas[0].token or tls) if settings.ucx is None else settings.ucx
        )
        ucx = UcxAccess([tenant.arena for tenant in self._host.tenants], loopback, allowed)
        if settings.ucx:
            ucx.open_all()
        self._frames = FrameServer([shm, tcp], ucx, self._host, metrics)

        ports = pb.SignInReply(
            frames_port=self.frames_address.port, shm_socket=shm.socket_name, rdma=ucx.has_rdma
        )
        service = ShardService(self._host, quotas, settings.admin_token, ports, self.status)
        self._grpc = grpc_server(service)
        with _listening("--listen", settings.listen):
            self.address = Address(host, self._bind(str(Address(host, settings.listen.port))))
        self.redis_location = self._host.prepare(_advertised(settings, self.address))

        self.metrics_address = None
        if metrics_at := settings.metrics:
            with _listening("--metrics", metrics_at):
                http, _ = start_http_server(metrics_at.port, metrics_at.host, metrics.registry)
            self.metrics_address = Address(metrics_at.host, http.server_port)
        self._frames.start()
        self._grpc.start()
        self._host.join()

    def status(self, tenant: str | None = None) -> pb.StatusReply:
        """Of one tenant, or of all."""
        tenants = [
            pb.TenantStatus(
                name=each.quota.name,
                pool=each.store.status(),
                tiers=each.store.tier_statuses(),
            )
            for each in self._host.tenants
            if tenant in (None, each.quota.name)
        ]
        tiers = [tier for each in tenants for tier in each.tiers]
        connections = self._frames.connections()
        reply = pb.StatusReply(
            version=self._version,
            uptime_s=time.monotonic() - self._started_at,
            connections=connections.total(),
            connections_by_transport=connections,
            refused_connections=self._frames.refused_connections,
            pool=_total([each.pool for each in tenants] or [pb.PoolStatus()]),
            tiers=[
                _total(named)
                for name in ("disk", "backing")
                if (named := [tier for tier in tiers if tier.name == name])
            ],
            tenants=tenants if self._settings.tenants else [],
            cluster=self._host.cluster_status(),
        )
        for shard in (*reply.cluster.live, *reply.cluster.down) if tenant is not None else ():
            for name in set(shard.weights) - {tenant}:
                del shard.weights[name]
        return reply

    def stop(self) -> None:
        """Hands off while it still serves, then writes memory down. A stuck drive makes it wait."""
        self._host.leave(self._settings.grace_s * _HAND_OFF_FRACTION)
        for tenant in self._host.tenants:
            tenant.mapping.stop_faulting()
        self._grpc.stop(_STOP_GRACE_S).wait()
        self._frames.stop()
        self._host.close()

    def _bind(self, address: str) -> int:
        settings = self._settings
        if not (cert := settings.tls_cert):
            return self._grpc.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials(
            [((settings.tls_key or cert).read_bytes(), cert.read_bytes())],
            settings.tls_ca.read_bytes() if settings.tls_ca and settings.mutual_tls else None,
            require_client_auth=settings.mutual_tls,
        )
        return self._grpc.add_secure_port(address, credentials)


def _total(parts: Sequence[Status]) -> Status:
    total = type(parts[0])()
    for part in parts:
        total.MergeFrom(part)
    for field in total.DESCRIPTOR.fields:
        values = [getattr(part, field.name) for part in parts]
        if isinstance(values[0], int):
            setattr(total, field.name, (all if isinstance(values[0], bool) else sum)(values))
    return total


def _server_context(settings: Settings) -> ssl.SSLContext | None:
    if not (tls := settings.tls):
        return None
    context = tls.context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED if settings.mutual_tls else ssl.CERT_NONE
    return context


def _advertised(settings: Settings, bound: Address) -> Address:
    """The address that the others are told. A name stays one, as a certificate may be for it."""
    if given := settings.advertise:
        return Address(given.host, given.port or bound.port)
    if not ipaddress.ip_address(bound.host).is_unspecified:
        return Address(settings.listen.host, bound.port)
    if not settings.redis:
        return bound
    # Ours on the way to Redis, which all the others reach too. Nothing is sent.
    with suppress(OSError):
        redis_host = urlsplit(settings.redis).hostname
        family, _, _, _, redis_at = socket.getaddrinfo(redis_host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as trial:
            trial.connect(redis_at)
            if not ipaddress.ip_address(host := trial.getsockname()[0]).is_loopback:
                return Address(host, bound.port)
    raise ValueError(f"others cannot dial {bound}: give --advertise this host's address or name")


def _listen(address: Address) -> socket.socket:
    family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    return socket.create_server(
        resolved, family=family, backlog=MAX_CONNECTIONS, dualstack_ipv6=family == socket.AF_INET6
    )


@contextmanager
def _listening(flag: str, address: Address) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise OSError(f"cannot listen on {address}: {error}. Give {flag} another value") from None

"""Puts a shard together: its tenants and its ports."""

import ipaddress
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import TypeVar

from prometheus_client import start_http_server

from kvstore.base.background import keep_running
from kvstore.base.labels import Clock, Retention
from kvstore.base.limits import MAX_CONNECTIONS
from kvstore.shard.access import Access
from kvstore.shard.cluster.agent import ClusterAgent, own_registration
from kvstore.shard.cluster.redis_link import RedisLink
from kvstore.shard.frame_server import FrameServer
from kvstore.shard.grpc_service import ShardService, grpc_server
from kvstore.shard.known_models import KnownModels
from kvstore.shard.metadata import ShardMetadata
from kvstore.shard.metrics import Metrics
from kvstore.shard.purge_log import PurgeLog
from kvstore.shard.purger import Purger
from kvstore.shard.scorer import Scorer
from kvstore.shard.session import Session
from kvstore.shard.settings import Settings
from kvstore.shard.tenants import TenantRegistry
from kvstore.store.arena import check_fits
from kvstore.store.disk.tier import lock_folders
from kvstore.transport.shm import ShmShardEnd
from kvstore.transport.tcp import TcpShardEnd
from kvstore.transport.ucx.shard_end import UcxAccess
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.shard_pb2_grpc import add_ShardServicer_to_server

Status = TypeVar("Status", pb.PoolStatus, pb.TierStatus)

_STOP_GRACE_S = 0.5
# The hand-off gets this fraction of --grace, and writing to the lower tiers gets the rest.
_HAND_OFF_FRACTION = 0.6


class Shard:
    """One running shard, which `kvstore serve` makes. It serves as soon as it is constructed.

    The class only builds the parts, connects them, sums their status and stops them in order. It
    has no lock. A port of 0 in the settings means any free port.
    """

    def __init__(self, settings: Settings) -> None:
        self._started_at = time.monotonic()
        self._version = version("kvstore-tier")
        self._settings = settings
        self._access = access = Access(settings)
        self._quotas = access.quotas
        check_fits(settings.memory_bytes)
        host = self._check_listen_address()

        self._open_tenants()
        metrics = Metrics(self.status)

        with _listening("--frames-port", frames_at := Address(host, settings.frames_port)):
            tcp = TcpShardEnd(_listen(frames_at), access.frames_context)
        shm = ShmShardEnd()
        self.frames_address = Address(host, tcp.listener.getsockname()[1])
        ucx = self._open_ucx(host)
        self._grpc = grpc_server()
        with _listening("--listen", settings.listen):
            port = access.bind(self._grpc, str(Address(host, settings.listen.port)))
        self.address = Address(host, port)

        # The other shards are told our address, so the agent is made after the port is bound.
        self._credentials = access.credentials()
        self._cluster = self._new_cluster_agent() if settings.redis else None
        self.redis_location = self._cluster.membership.location if self._cluster else None

        new_session = partial(
            Session, tenants=self._tenants, cluster=self._cluster, ucx=ucx, metrics=metrics
        )
        self._frames = FrameServer(
            [shm, tcp], new_session, [each.quota.name for each in self._tenants]
        )
        ports = pb.SignInReply(
            frames_port=self.frames_address.port,
            shm_socket=shm.socket_name,
            rdma=ucx.has_rdma,
            retains=True,
        )
        add_ShardServicer_to_server(self._new_service(ports), self._grpc)

        self.metrics_address = None
        if metrics_at := settings.metrics:
            with _listening("--metrics", metrics_at):
                http, _ = start_http_server(metrics_at.port, metrics_at.host, metrics.registry)
            self.metrics_address = Address(metrics_at.host, http.server_port)
        keep_running("access", access.follow_files)
        self._frames.start()
        self._grpc.start()
        if self._cluster:
            self._cluster.join()

    def status(self, tenant: str | None = None) -> pb.StatusReply:
        """Returns the status as one tenant may see it, or with None as the admin may."""
        names = self._tenants.models.names_by_tag()
        tenants = [
            pb.TenantStatus(
                name=each.quota.name,
                pool=each.store.status(),
                tiers=each.store.tier_statuses(),
                models=each.traffic.models(each.store, names),
            )
            for each in self._tenants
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
            models=[] if self._settings.tenants else tenants[0].models,
            cluster=self._cluster.status() if self._cluster else None,
        )
        for shard in (*reply.cluster.live, *reply.cluster.down) if tenant is not None else ():
            for name in set(shard.weights) - {tenant}:
                del shard.weights[name]
        return reply

    def stop(self) -> None:
        """Hands blocks off while it still serves, and then writes memory to the lower tiers.

        A stuck drive makes this wait.
        """
        if self._cluster:
            self._cluster.leave(self._settings.grace_s * _HAND_OFF_FRACTION)
        for tenant in self._tenants:
            tenant.mapping.stop_faulting()
        self._grpc.stop(_STOP_GRACE_S).wait()
        self._frames.stop()
        self._tenants.close()

    def _check_listen_address(self) -> str:
        """Returns the numeric host to listen on. Refuses to admit strangers unless told to."""
        settings = self._settings
        with _listening("--listen", settings.listen), _listen(settings.listen) as trial:
            # gRPC would not say why a bind failed, and may bind only part of what a name means.
            host: str = trial.getsockname()[0]
        self.is_open = not (ipaddress.ip_address(host).is_loopback or self._access.needs_token)
        if self.is_open and not settings.allow_anonymous:
            raise ValueError(
                f"whoever can reach {settings.listen} could read and store blocks: "
                "give --token or --tenants, or else --allow-anonymous"
            )
        return host

    def _open_tenants(self) -> None:
        """Loads the saved purges first, so that recovery from disk skips the purged blocks."""
        settings = self._settings
        # With tenants, each disk tier locks only its own subfolder of these.
        self._locked_folders = lock_folders(settings.disks) if settings.tenants else []
        self._clock = Clock()
        usual_bytes = settings.memory_bytes // len(self._access.quotas)
        retentions = {
            quota.name: Retention(quota.ttl_s, self._clock, quota.memory_bytes or usual_bytes)
            for quota in self._quotas
        }
        self._metadata = ShardMetadata([spec.folder for spec in settings.disks])
        self._purges = PurgeLog(retentions, self._clock, self._metadata.purges, self._metadata.save)
        models = KnownModels(self._metadata, retentions.values())
        self._tenants = TenantRegistry(settings, self._access, retentions, models)

    def _open_ucx(self, host: str) -> UcxAccess:
        settings = self._settings
        loopback = ipaddress.ip_address(host).is_loopback
        # UCX bypasses tokens and TLS, so it is on by default only if the shard uses neither.
        on_by_default = loopback and not (self._access.needs_token or settings.tls)
        allowed = on_by_default if settings.ucx is None else settings.ucx
        ucx = UcxAccess([tenant.arena for tenant in self._tenants], loopback, allowed)
        if settings.ucx:
            ucx.open_all()
        return ucx

    def _new_cluster_agent(self) -> ClusterAgent:
        address = _advertised(self._settings, self.address)
        own = own_registration(self._settings, address, self._metadata, self._tenants)
        return ClusterAgent(
            self._settings, own, self._tenants, self._credentials, self._purges, self._clock
        )

    def _new_service(self, ports: pb.SignInReply) -> ShardService:
        membership = self._cluster.membership if self._cluster else None
        cluster_address = Address.parse(membership.own.address) if membership else None
        names = [quota.name for quota in self._quotas]
        return ShardService(
            tenants=self._tenants,
            cluster=self._cluster,
            purger=Purger(names, self._tenants, self._purges, membership),
            scorer=Scorer(self._tenants, self._credentials, cluster_address),
            access=self._access,
            ports=ports,
            status=self.status,
        )


def _total(parts: Sequence[Status]) -> Status:
    """Sums the statuses' counts. A flag is set in the total only if it is set in every part."""
    total = type(parts[0])()
    for part in parts:
        total.MergeFrom(part)
    for field in total.DESCRIPTOR.fields:
        values = [getattr(part, field.name) for part in parts]
        if isinstance(values[0], int):
            setattr(total, field.name, (all if isinstance(values[0], bool) else sum)(values))
    return total


def _advertised(settings: Settings, bound: Address) -> Address:
    """Returns the address that others should dial. A name is kept, since TLS may check it."""
    if given := settings.advertise:
        return Address(given.host, given.port or bound.port)
    if not ipaddress.ip_address(bound.host).is_unspecified:
        return Address(settings.listen.host, bound.port)
    # Use the address of our route to Redis, which the others reach too. Nothing is sent.
    with suppress(OSError):
        redis_host = RedisLink(settings.redis or "").host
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

"""The gRPC port, and who may call what on it."""

import ipaddress
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from kvstore.base.background import is_healthy
from kvstore.base.limits import MAX_CONNECTIONS, MAX_REQUEST_BYTES
from kvstore.client.scoring import Prompt
from kvstore.shard.access import Access
from kvstore.shard.cluster.agent import ClusterAgent
from kvstore.shard.purger import Purger
from kvstore.shard.scorer import Scorer
from kvstore.shard.tenants import TenantRegistry
from kvstore.wire import packed, shard_pb2_grpc
from kvstore.wire import shard_pb2 as pb

_WORKERS = 8
_OPTIONS = [
    # By default gRPC shares a busy port with the process that has it.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.server_handshake_timeout_ms", 10_000),
]


class ShardService(shard_pb2_grpc.ShardServicer):
    """The RPCs of shard.proto, which gRPC's worker threads call.

    Each method checks the caller's token and passes the request on. The service keeps no state, and
    so has no lock.
    """

    def __init__(
        self,
        *,
        tenants: TenantRegistry,
        cluster: ClusterAgent | None,
        purger: Purger,
        scorer: Scorer,
        access: Access,
        ports: pb.SignInReply,
        status: Callable[[str | None], pb.StatusReply],
    ) -> None:
        """`status` returns the status of the named tenant, or of all tenants for None."""
        self._tenants = tenants
        self._cluster = cluster
        self._purger = purger
        self._scorer = scorer
        self._access = access
        self._ports = ports
        self._status = status

    def SignIn(self, request: pb.SignInRequest, context: grpc.ServicerContext) -> pb.SignInReply:
        name = self._tenant_of(request.token, context)
        topology = self._cluster.topology(name) if self._cluster else pb.Topology()
        reply = pb.SignInReply(topology=topology)
        if self._tenants.get(name):
            reply.MergeFrom(self._ports)
            reply.ticket = self._access.ticket(name, request.token)
        return reply

    def Lookup(self, request: pb.LookupRequest, context: grpc.ServicerContext) -> pb.LookupReply:
        tenant = self._tenants.get(self._tenant_of(request.token, context))
        try:
            packed.count_keys(request.keys)
        except packed.ProtocolError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return pb.LookupReply(count=tenant.store.lookup(request.keys) if tenant else 0)

    def Score(self, request: pb.ScoreRequest, context: grpc.ServicerContext) -> pb.ScoreReply:
        tenant = self._tenant_of(request.token, context)
        prompt = Prompt(request.token_ids[:], request.salt or None, request.adapter or None)
        try:
            scores = self._scorer.score(tenant, prompt, request.replicas)
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if scores is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "it is connecting to its cluster: ask again")
        return pb.ScoreReply(scores=[pb.ReplicaScore(**each._asdict()) for each in scores])

    def Status(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        if self._access.is_admin(request.token):
            return self._status(None)
        return self._status(self._tenant_of(request.token, context))

    def ReadTraffic(
        self, request: pb.TrafficRequest, context: grpc.ServicerContext
    ) -> pb.TrafficReply:
        is_admin = self._access.is_admin(request.token)
        name = request.tenant if is_admin else self._tenant_of(request.token, context)
        tenant = self._tenants.get(name)
        return tenant.traffic.read(request.first_batch) if tenant else pb.TrafficReply()

    def Purge(self, request: pb.PurgeRequest, context: grpc.ServicerContext) -> pb.PurgeReply:
        with self._as_admin(request.token, context):
            return self._purger.purge(request.tenant, request.model, request.salt)

    def PurgeSalt(self, request: pb.PurgeRequest, context: grpc.ServicerContext) -> pb.PurgeReply:
        with self._as_admin(request.token, context):
            if not request.salt:
                raise ValueError("a purge by salt needs the salt's hash")
            return self._purger.purge(request.tenant, "", request.salt)

    def Drain(self, request: pb.DrainRequest, context: grpc.ServicerContext) -> pb.ClusterStatus:
        with self._as_admin(request.token, context):
            if not self._cluster:
                raise ValueError("it is in no cluster, so no shard could take its blocks")
            return self._cluster.drain()

    def _tenant_of(self, token: str, context: grpc.ServicerContext) -> str:
        if (name := self._access.tenant_of(token)) is not None:
            return name
        reason = "the token is wrong" if token else "a token is needed: set KVSTORE_TOKEN"
        return context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

    @contextmanager
    def _as_admin(self, token: str, context: grpc.ServicerContext) -> Iterator[None]:
        if self._access.has_admin_token:
            if not self._access.is_admin(token):
                reason = "the admin token is wrong or missing: set KVSTORE_ADMIN_TOKEN"
                context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        elif self._access.needs_token or not _is_local(context.peer()):
            reason = "the shard takes no admin calls from here: start it with --admin-token"
            context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        try:
            yield
        except ValueError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


class _Health(health.HealthServicer):
    """The standard health service, which says NOT_SERVING while background threads keep failing."""

    def Check(
        self, request: health_pb2.HealthCheckRequest, context: grpc.ServicerContext
    ) -> health_pb2.HealthCheckResponse:
        if is_healthy():
            return super().Check(request, context)
        return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.NOT_SERVING)


def grpc_server() -> grpc.Server:
    """Returns a server with only the health service. The caller binds it and adds the rest."""
    server = grpc.server(
        ThreadPoolExecutor(_WORKERS), options=_OPTIONS, maximum_concurrent_rpcs=MAX_CONNECTIONS
    )
    checks = _Health()
    checks.set(
        pb.DESCRIPTOR.services_by_name["Shard"].full_name, health_pb2.HealthCheckResponse.SERVING
    )
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    return server


def _is_local(peer: str) -> bool:
    """Returns whether a gRPC peer, written like ipv4:127.0.0.1:40000, is on this host."""
    host = unquote(peer).partition(":")[2].rpartition(":")[0]
    return ipaddress.ip_address(host.strip("[]")).is_loopback

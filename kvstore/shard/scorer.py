"""Tells routers how soon each replica would answer a prompt."""

import threading
from collections.abc import Mapping, Sequence

from kvstore.client.cluster_view import ClusterView
from kvstore.client.scatter_gather import ScatterGather
from kvstore.client.scoring import Locator, Prompt, Score, score
from kvstore.shard.tenants import TenantRegistry
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore.wire.deadline import Deadline

_TIMEOUT_S = 1.0


class Scorer:
    """Answers the Score RPC for the gRPC service.

    A lone shard knows where every block is. In a cluster a prompt's keys are spread over the
    shards, so the scorer connects to its own cluster as a client, once for each tenant. Its lock
    lets one call at a time make such a connection.
    """

    def __init__(
        self,
        tenants: TenantRegistry,
        credentials: Mapping[str, Credentials],
        cluster_address: Address | None,
    ) -> None:
        """`cluster_address` is the address that this shard advertises, or None for a lone one."""
        self._tenants = tenants
        self._credentials = credentials
        self._cluster_address = cluster_address
        self._connecting = threading.Lock()
        self._client_by_tenant: dict[str, ScatterGather] = {}

    def score(self, tenant: str, prompt: Prompt, replicas: Sequence[str]) -> list[Score] | None:
        """Returns None while another call is connecting, in which case the router asks again."""
        locate = self._locator(tenant)
        return [each for each, _ in score(locate, prompt, replicas)] if locate else None

    def _locator(self, name: str) -> Locator | None:
        if not self._cluster_address:
            if not (tenant := self._tenants.get(name)):
                return lambda keys, names: pb.Located()
            locate = tenant.store.replicas.locate
            return lambda keys, names: locate(pb.Locate(keys=b"".join(keys), replicas=names))
        if name not in self._client_by_tenant:
            # The connection signs in at our own gRPC port. Calls that waited for the lock could
            # take every thread that would answer that sign-in.
            if not self._connecting.acquire(blocking=False):
                return None
            try:
                seeds = [self._cluster_address]
                view = ClusterView(seeds, "tcp", self._credentials[name], _TIMEOUT_S)
                self._client_by_tenant[name] = ScatterGather(view)
            finally:
                self._connecting.release()
        deadline = Deadline.allowing(_TIMEOUT_S)
        return lambda keys, names: self._client_by_tenant[name].locate(keys, names, deadline)

"""A shard behind its ports: its tenants, its place in a cluster, and the admin's calls."""

import logging
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from kvstore.base.labels import Clock, Retention, model_tag
from kvstore.client.cluster_view import ClusterView
from kvstore.client.scatter_gather import ScatterGather
from kvstore.client.scoring import Locator
from kvstore.shard.cluster.handoff import HandOff
from kvstore.shard.cluster.local_blocks import LocalBlocks
from kvstore.shard.cluster.membership import Membership
from kvstore.shard.metadata import ShardMetadata
from kvstore.shard.purges import EVERY_TENANT, Purges
from kvstore.shard.quotas import Quota
from kvstore.shard.settings import Settings
from kvstore.shard.tenants import Tenant, TenantRegistry
from kvstore.store.disk.tier import lock_folders
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore.wire.deadline import Deadline

_PURGE_WAIT_S = 10.0
_DRAIN_WAIT_S = 0.5
_POLL_S = 0.05
_SCORE_TIMEOUT_S = 1.0
_log = logging.getLogger("kvstore.shard")


class Host:
    def __init__(self, settings: Settings, quotas: list[Quota]) -> None:
        self._settings = settings
        self._names = [quota.name for quota in quotas]
        self._credentials = {quota.name: Credentials(quota.token, settings.tls) for quota in quotas}
        self._clusters: dict[str, ScatterGather] = {}
        self._connecting = threading.Lock()
        self._clock = Clock()
        # Without tenants, the disk tier takes these folders itself.
        self._folders = lock_folders(settings.disks) if settings.tenants else []
        retentions = {quota.name: Retention(quota.ttl_s, self._clock) for quota in quotas}
        self._memo = ShardMetadata([spec.folder for spec in settings.disks])
        self._purges = Purges(retentions, self._clock, self._memo.purges, self._memo.save)
        self.tenants = TenantRegistry(settings, quotas, retentions)
        self._membership: Membership | None = None
        self._handoff: HandOff | None = None

    def prepare(self, address: Address) -> str | None:
        """Before the ports serve. Returns where Redis is."""
        settings, memo = self._settings, self._memo
        if not settings.redis:
            return None
        if settings.disks and not memo.shard_id:
            memo.shard_id = secrets.token_hex(6)
            memo.save(memo.purges)
        own = pb.Registration(
            id=settings.shard_id or memo.shard_id or str(address),
            address=str(address),
            zone=settings.zone or "",
            region=settings.region or "",
            copies=settings.copies,
            weights={tenant.quota.name: tenant.weight for tenant in self.tenants},
        )
        self._membership = Membership(
            settings.redis, own, self._clock, self._purges, self._apply_purges, self._is_erasing
        )
        self._membership.learn_purges()
        own.started_at_ms = self._clock.now_ms()
        self._handoff = HandOff(
            self._membership,
            {tenant.quota.name: LocalBlocks(tenant.store) for tenant in self.tenants},
            self._credentials,
            settings.handoff_rate,
        )
        return self._membership.location

    def join(self) -> None:
        if self._membership and self._handoff:
            self._membership.start()
            self._handoff.start()

    def leave(self, timeout_s: float) -> None:
        if not (self._membership and self._handoff and self._membership.connected):
            return
        if self._returns_to_its_disk():
            _log.info("this is a restart, so the blocks stay on disk", extra={"event": "restart"})
            self._handoff.leave_now()
            return
        before = self._handoff.limiter.sent_blocks
        whole = self._handoff.leave_within(timeout_s)
        sent_blocks = self._handoff.limiter.sent_blocks - before
        _log.log(
            logging.INFO if whole else logging.WARNING,
            "handed off %d blocks%s",
            *(sent_blocks, "" if whole else ", and not the rest: see --grace and --handoff-rate"),
            extra={"event": "handoff", "sent_blocks": sent_blocks, "complete": whole},
        )

    def close(self) -> None:
        with ThreadPoolExecutor(len(self._names)) as threads:
            list(threads.map(lambda tenant: tenant.store.close(), self.tenants))

    def topology(self, tenant: str) -> pb.Topology:
        return self._membership.view.topology(tenant) if self._membership else pb.Topology()

    def news(self, tenant: Tenant, known_digest: int) -> pb.News:
        if not (activity := tenant.store.activity):
            return pb.News()
        topology, hot = self.topology(tenant.quota.name), activity.hot_blocks.copies
        if topology.digest == known_digest:
            topology = pb.Topology(clustered=True, digest=known_digest, as_of_ms=topology.as_of_ms)
        return pb.News(topology=topology, hot_keys=b"".join(hot), hot_copies=hot.values())

    def locator(self, name: str) -> Locator | None:
        """In a cluster the shard asks as a client would. None while another call connects."""
        if not self._membership:
            tenant = self.tenants.get(name)
            return tenant.store.replicas.locate if tenant else lambda request: pb.Located()
        if name not in self._clusters:
            # Calls that waited here could take every thread that would answer the sign-in.
            if not self._connecting.acquire(blocking=False):
                return None
            try:
                own = [Address.parse(self._membership.own.address)]
                fleet = ClusterView(own, "tcp", self._credentials[name], _SCORE_TIMEOUT_S)
                self._clusters[name] = ScatterGather(fleet)
            finally:
                self._connecting.release()
        deadline = Deadline.allowing(_SCORE_TIMEOUT_S)
        return lambda request: self._clusters[name].locate(request, deadline)

    def cluster_status(self) -> pb.ClusterStatus | None:
        if not (self._membership and self._handoff):
            return None
        own, view = self._membership.own, self._membership.view
        return pb.ClusterStatus(
            id=own.id,
            state=own.state,
            redis_in_touch=self._membership.connected,
            handing_off=own.state != pb.GONE and own.settled_digest != view.digest,
            handoff_waiting_blocks=self._handoff.waiting_blocks,
            hot_blocks=self._handoff.hot_blocks,
            live=view.live.values(),
            down=view.down.values(),
            handoff_sent_blocks=self._handoff.limiter.sent_blocks,
            handoff_sent_bytes=self._handoff.limiter.sent_bytes,
            redis_failures=self._membership.failures,
        )

    def drain(self) -> pb.ClusterStatus:
        if not (self._membership and self._handoff):
            raise ValueError("it is in no cluster, so no shard could take its blocks")
        if self._membership.own.state != pb.GONE:
            if not self._membership.heartbeat():
                raise ValueError("Redis is out of reach, so the other shards cannot be told")
            if orphans := self._handoff.orphaned_tenants(self._membership.view):
                whose = f"those of [{orphans[0]}]" if orphans[0] else "its blocks"
                raise ValueError(f"no other shard may take {whose}: start one first")
            self._handoff.leave(keep_blocks=False)
        emptied = self._handoff.await_left(_DRAIN_WAIT_S) and not self._is_erasing()
        status = self.cluster_status()
        assert status
        status.state = pb.GONE if emptied else pb.LEAVING
        return status

    def purge(self, tenant: str, model: str) -> pb.PurgeReply:
        if (tenant := tenant.lower()) and tenant not in self._names:
            known = ", ".join(self._names) or "none, as it runs without --tenants"
            raise ValueError(f"there is no tenant {tenant[:80]!r}. The shard knows {known}")
        removed_blocks = self._sweep(self._purges.begin(tenant or EVERY_TENANT, model_tag(model)))
        shared_at_ms = self._membership.heartbeat() if self._membership else 0
        give_up_at = time.monotonic() + _PURGE_WAIT_S
        while True:
            reply, waiting = self._purge_progress(shared_at_ms)
            if not waiting or time.monotonic() > give_up_at:
                reply.removed_blocks = removed_blocks
                return reply
            time.sleep(_POLL_S)

    def _returns_to_its_disk(self) -> bool:
        """In doubt it does not: a needless hand-off loses no block."""
        pod, stores = self._settings.pod, [tenant.store for tenant in self.tenants]
        if not (pod and all(store.tiers and store.tiers[0].writable for store in stores)):
            return False
        try:
            return bool(self._settings.disks) and pod.is_wanted()
        except OSError as error:
            _log.warning("cannot tell whether %s will be back, so it hands off: %s", pod, error)
            return False

    def _purge_progress(self, shared_at_ms: int) -> tuple[pb.PurgeReply, bool]:
        """Also whether a live shard is yet to finish."""
        reply = pb.PurgeReply(shared=bool(shared_at_ms) or not self._membership)
        own_id = self._membership.own.id if self._membership else "this shard"
        (reply.erasing if self._is_erasing() else reply.done).append(own_id)
        unaware = False
        if self._membership:
            view = self._membership.view
            for name, other in sorted((view.live | view.down).items()):
                if name == own_id:
                    continue
                if shared_at_ms and other.purged_as_of_ms > shared_at_ms:
                    (reply.erasing if other.erasing else reply.done).append(name)
                else:
                    reply.absent.append(name)
                    unaware |= bool(shared_at_ms) and name in view.live
        return reply, unaware or bool(reply.erasing)

    def _apply_purges(self, affected: set[str]) -> None:
        self._sweep(affected)
        for tenant in self.tenants:
            tenant.store.serves_lower_tiers = True

    def _sweep(self, names: set[str]) -> int:
        tenants = filter(None, map(self.tenants.get, names))
        return sum(tenant.store.sweep(purged=True) for tenant in tenants)

    def _is_erasing(self) -> bool:
        return any(tenant.store.erasing for tenant in self.tenants)

"""A shard's part in its cluster: joining it, describing it, draining and leaving."""

import logging
import secrets
from collections.abc import Mapping
from functools import partial

from kvstore.base.background import keep_running
from kvstore.base.labels import Clock
from kvstore.keys import KEY_BYTES
from kvstore.shard.cluster.handoff import HandOff
from kvstore.shard.cluster.learning import share_evidence
from kvstore.shard.cluster.local_blocks import LocalBlocks
from kvstore.shard.cluster.membership import Membership
from kvstore.shard.cluster.redis_link import RedisLink
from kvstore.shard.metadata import ShardMetadata
from kvstore.shard.purge_log import PurgeLog
from kvstore.shard.settings import Settings
from kvstore.shard.tenants import Tenant, TenantRegistry
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials

_DRAIN_WAIT_S = 0.5
_log = logging.getLogger("kvstore.shard")


class ClusterAgent:
    """Takes a shard through its life in a cluster. A shard without --redis has no agent.

    `Shard` calls `join` once its ports serve, and `leave` when it stops. The gRPC service and the
    sessions call the rest. The agent has no lock: `Membership` and `HandOff` keep the state.
    """

    def __init__(
        self,
        settings: Settings,
        own: pb.Registration,
        tenants: TenantRegistry,
        credentials: Mapping[str, Credentials],
        purges: PurgeLog,
        clock: Clock,
    ) -> None:
        """Learns of earlier purges from Redis, so that the shard never serves a purged block."""
        assert settings.redis
        self._settings = settings
        self._tenants = tenants
        link = RedisLink(settings.redis, settings.redis_prefix)
        self.membership = Membership(link, own, clock, purges, self._catch_up_on_purges, tenants)
        self.membership.learn_purges()
        own.started_at_ms = clock.now_ms()
        local_blocks = {tenant.quota.name: LocalBlocks(tenant.store) for tenant in tenants}
        self._handoff = HandOff(self.membership, local_blocks, credentials, settings.handoff_rate)

    def join(self) -> None:
        self.membership.start()
        self._handoff.start()
        keep_running("learning", partial(share_evidence, self.membership, self._tenants))

    def leave(self, timeout_s: float) -> None:
        """Hands this shard's blocks to the others, unless it is about to restart on its disk."""
        if not self.membership.connected:
            return
        is_wanted = self._is_pod_wanted()
        if is_wanted:
            _log.info("this is a restart, so the blocks stay on disk", extra={"event": "restart"})
            self._handoff.leave_now()
            return
        sent_before = self._handoff.limiter.sent_blocks
        complete = self._handoff.leave_within(timeout_s, is_removed=is_wanted is False)
        sent_blocks = self._handoff.limiter.sent_blocks - sent_before
        _log.log(
            logging.INFO if complete else logging.WARNING,
            "handed off %d blocks%s",
            sent_blocks,
            "" if complete else ", and not the rest: see --grace and --handoff-rate",
            extra={"event": "handoff", "sent_blocks": sent_blocks, "complete": complete},
        )

    def drain(self) -> pb.ClusterStatus:
        """Starts to move every block to other shards, and waits a moment for that to end.

        The state in the reply is GONE once the shard is empty. Raises ValueError if the blocks
        have nowhere to go.
        """
        membership = self.membership
        if membership.own.state != pb.GONE:
            if not membership.heartbeat():
                raise ValueError("Redis is out of reach, so the other shards cannot be told")
            if orphans := self._handoff.orphaned_tenants(membership.view):
                whose = f"those of [{orphans[0]}]" if orphans[0] else "its blocks"
                raise ValueError(f"no other shard may take {whose}: start one first")
            self._handoff.leave(keep_blocks=False, is_removed=True)
        emptied = self._handoff.await_left(_DRAIN_WAIT_S) and not self._tenants.is_erasing()
        status = self.status()
        status.state = pb.GONE if emptied else pb.LEAVING
        return status

    def topology(self, tenant: str) -> pb.Topology:
        return self.membership.view.topology(tenant)

    def news(self, tenant: Tenant, known_digest: int) -> pb.News:
        """Answers a client's heartbeat. The members are left out if the client knows them."""
        assert tenant.store.activity
        topology = self.topology(tenant.quota.name)
        if topology.digest == known_digest:
            topology = pb.Topology(clustered=True, digest=known_digest, as_of_ms=topology.as_of_ms)
        hot = tenant.store.activity.hot_blocks.copied
        return pb.News(
            topology=topology,
            hot_keys=b"".join(hot),
            hot_copies=[run.copies for run in hot.values()],
            hot_blocks=[len(run.keys) // KEY_BYTES for run in hot.values()],
        )

    def status(self) -> pb.ClusterStatus:
        own, view = self.membership.own, self.membership.view
        return pb.ClusterStatus(
            id=own.id,
            state=own.state,
            redis_in_touch=self.membership.connected,
            handing_off=own.state != pb.GONE and own.settled_digest != view.digest,
            handoff_waiting_blocks=self._handoff.waiting_blocks,
            hot_blocks=self._handoff.hot_blocks,
            live=view.live.values(),
            down=view.down.values(),
            handoff_sent_blocks=self._handoff.limiter.sent_blocks,
            handoff_sent_bytes=self._handoff.limiter.sent_bytes,
            redis_failures=self.membership.failures,
        )

    def _catch_up_on_purges(self, purged_tenants: set[str]) -> None:
        """Runs after each answer from Redis. From the first on, old blocks are safe to serve."""
        self._tenants.remove_purged(purged_tenants)
        for tenant in self._tenants:
            tenant.store.serves_lower_tiers = True

    def _is_pod_wanted(self) -> bool | None:
        """Returns whether this pod will restart on its disk, or None if that is in doubt."""
        pod = self._settings.pod
        stores = [tenant.store for tenant in self._tenants]
        if not (pod and all(store.tiers and store.tiers[0].writable for store in stores)):
            return None
        try:
            return bool(self._settings.disks) and pod.is_wanted()
        except OSError as error:
            _log.warning("cannot tell whether %s will be back, so it hands off: %s", pod, error)
            return None


def own_registration(
    settings: Settings, address: Address, metadata: ShardMetadata, tenants: TenantRegistry
) -> pb.Registration:
    """Builds this shard's entry for Redis.

    Keys are assigned to shards by id. So a shard with a disk saves a random id there, and owns the
    same keys after a restart at another address.
    """
    if settings.disks and not metadata.shard_id:
        metadata.shard_id = secrets.token_hex(6)
        metadata.save()
    return pb.Registration(
        id=settings.shard_id or metadata.shard_id or str(address),
        address=str(address),
        zone=settings.zone or "",
        region=settings.region or "",
        copies=settings.copies,
        places_runs=True,
        retains=True,
        # A backing store already keeps a copy that every shard can read.
        spare=settings.spare and bool(settings.disks) and not settings.backing,
        weights={tenant.quota.name: tenant.weight for tenant in tenants},
    )

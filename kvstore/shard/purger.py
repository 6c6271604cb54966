"""Carries out `kvstore purge`: removes the blocks here, and waits for the other shards."""

import operator
import time

from kvstore.base.labels import model_tag
from kvstore.shard.cluster.membership import Membership
from kvstore.shard.purge_log import EVERY_TENANT, PurgeLog
from kvstore.shard.tenants import TenantRegistry
from kvstore.wire import shard_pb2 as pb

_WAIT_S = 10.0
_POLL_S = 0.05


class Purger:
    """Answers the Purge RPC for the gRPC service. It keeps no state, and so has no lock.

    A purge is recorded in the `PurgeLog`, which hides the blocks at once. The other shards learn
    of it through Redis, and report in their own entries there how far they have come.
    """

    def __init__(
        self,
        tenant_names: list[str],
        tenants: TenantRegistry,
        log: PurgeLog,
        membership: Membership | None,
    ) -> None:
        """`tenant_names` includes the tenants that only shards of other regions may hold."""
        self._tenant_names = tenant_names
        self._tenants = tenants
        self._log = log
        self._membership = membership

    def purge(self, tenant: str, model: str) -> pb.PurgeReply:
        """Returns when every live shard has erased the blocks, or after ten seconds.

        An empty `tenant` or `model` means all of them. Raises ValueError for an unknown tenant.
        """
        tenant = tenant.lower()
        if tenant and tenant not in self._tenant_names:
            known = ", ".join(self._tenant_names) or "none, as it runs without --tenants"
            raise ValueError(f"there is no tenant {tenant[:80]!r}. The shard knows {known}")
        removed_before = self._removed_blocks()
        newest_ms = self._membership.latest_label_ms() if self._membership else 0
        purged_tenants = self._log.begin(tenant or EVERY_TENANT, model_tag(model), newest_ms)
        self._tenants.remove_purged(purged_tenants)
        published_at_ms = self._membership.heartbeat() if self._membership else 0
        give_up_at = time.monotonic() + _WAIT_S
        while True:
            reply, unfinished = self._progress(published_at_ms)
            if not unfinished or time.monotonic() > give_up_at:
                for after, before in zip(self._removed_blocks(), removed_before, strict=True):
                    reply.removed_blocks += max(map(operator.sub, after, before))
                # Memory goes with the process, so only a lower tier can bring blocks back.
                at_risk = any(each.store.tiers and each.store.erasing for each in self._tenants)
                reply.unrecorded = at_risk and not (published_at_ms or self._log.is_saved)
                return reply
            time.sleep(_POLL_S)

    def _removed_blocks(self) -> list[list[int]]:
        """Returns how many blocks each tier of each tenant has removed since the start."""
        return [
            [
                store.status().removed_blocks,
                *(each.removed_blocks for each in store.tier_statuses()),
            ]
            for store in (tenant.store for tenant in self._tenants)
        ]

    def _progress(self, published_at_ms: int) -> tuple[pb.PurgeReply, bool]:
        """Returns how far each shard has come, and whether waiting longer could change that.

        `published_at_ms` is when Redis took the purge, or 0 if it did not.
        """
        reply = pb.PurgeReply(shared=bool(published_at_ms) or not self._membership)
        own_id = self._membership.own.id if self._membership else "this shard"
        (reply.erasing if self._tenants.is_erasing() else reply.done).append(own_id)
        live_shard_unaware = False
        if self._membership:
            view = self._membership.view
            for shard_id, other in sorted((view.live | view.down).items()):
                if shard_id == own_id:
                    continue
                if published_at_ms and other.purged_as_of_ms > published_at_ms:
                    (reply.erasing if other.erasing else reply.done).append(shard_id)
                else:
                    reply.absent.append(shard_id)
                    live_shard_unaware |= bool(published_at_ms) and shard_id in view.live
        return reply, live_shard_unaware or bool(reply.erasing)

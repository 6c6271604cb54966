"""Carries out `kvstore purge`: removes the blocks here, and waits for the other shards."""

import time

import numpy as np

from kvstore.base.labels import ANY_MODEL, model_tag
from kvstore.shard.cluster.membership import HEARTBEAT_S, Membership
from kvstore.shard.purge_log import EVERY_TENANT, PurgeLog
from kvstore.shard.tenants import TenantRegistry
from kvstore.wire import shard_pb2 as pb

_WAIT_S = 10.0
_POLL_S = 0.05
_LISTED_MODELS = 20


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
        self._models = tenants.models
        self._membership = membership

    def purge(self, tenant: str, model: str, salt: int = 0) -> pb.PurgeReply:
        """Returns when every live shard has erased the blocks, or after ten seconds.

        An empty `tenant` or `model` means all of them. Raises ValueError for an unknown one.
        """
        tenant = tenant.lower()
        if tenant and tenant not in self._tenant_names:
            known = ", ".join(self._tenant_names) or "none, as it runs without --tenants"
            raise ValueError(f"there is no tenant {tenant[:80]!r}. The shard knows {known}")
        tags = self._tags_of(model) if model and not salt else {ANY_MODEL}
        counts_before = self._purged_blocks()
        newest_ms = self._membership.latest_label_ms() if self._membership else 0
        for tag in tags:
            self._tenants.remove_purged(
                self._log.begin(tenant or EVERY_TENANT, tag, newest_ms, salt)
            )
        published_at_ms = self._membership.heartbeat() if self._membership else 0
        give_up_at = time.monotonic() + _WAIT_S
        while True:
            reply, unfinished = self._progress(published_at_ms, bool(salt))
            if not unfinished or time.monotonic() > give_up_at:
                gone = [
                    np.maximum(np.subtract(after, counts_before.get(shard, 0)), 0)
                    for shard, after in self._purged_blocks().items()
                ]
                # All shards have the same backing store.
                reply.removed_blocks = int(max(np.sum(gone, 0)[0], np.max(gone, 0)[1]))
                # Memory goes with the process, so only a lower tier can bring blocks back.
                at_risk = any(each.store.tiers and each.store.erasing for each in self._tenants)
                reply.unrecorded = at_risk and not (published_at_ms or self._log.is_saved)
                return reply
            time.sleep(_POLL_S)

    def _tags_of(self, model: str) -> set[int]:
        if tags := self._models.tags_of(model, self._cluster_models()):
            return tags
        if self._membership and not self._membership.connected:  # The others may know it.
            return {model_tag(model)}
        if self._membership:  # Another shard may have met the model since its last heartbeat.
            time.sleep(2 * HEARTBEAT_S)
            if tags := self._models.tags_of(model, self._cluster_models()):
                return tags
        known = ", ".join(self._models.names(self._cluster_models())[:_LISTED_MODELS])
        raise ValueError(
            f"the tier has never seen a model {model[:200]!r}, so nothing was purged. "
            + (f"It knows {known}" if known else "Give the name that the engine was started with")
        )

    def _cluster_models(self) -> set[str]:
        return self._membership.shared_models() if self._membership else set()

    def _purged_blocks(self) -> dict[str, tuple[int, int]]:
        """Returns the counts of `TenantRegistry.purged_blocks` for each live shard."""
        live = self._membership.view.live if self._membership else {}
        counts = {n: (each.purged_blocks, each.purged_backing_blocks) for n, each in live.items()}
        own_id = self._membership.own.id if self._membership else ""
        return counts | {own_id: self._tenants.purged_blocks()}

    def _progress(self, published_at_ms: int, by_salt: bool) -> tuple[pb.PurgeReply, bool]:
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
                if by_salt and not other.retains:
                    reply.outdated.append(shard_id)
                elif published_at_ms and other.purged_as_of_ms > published_at_ms:
                    (reply.erasing if other.erasing else reply.done).append(shard_id)
                else:
                    reply.absent.append(shard_id)
                    live_shard_unaware |= bool(published_at_ms) and shard_id in view.live
        return reply, live_shard_unaware or bool(reply.erasing)

"""Lets a cluster's shards learn as one, by adding up their evidence in Redis."""

import time
from functools import partial

from kvstore.eviction.evidence import VERSION, Evidence
from kvstore.eviction.reuse_model import ReuseModel
from kvstore.shard.cluster.membership import Membership
from kvstore.shard.tenants import Tenant, TenantRegistry

_SHARE_S = 1.0


def share_evidence(membership: Membership, tenants: TenantRegistry) -> None:
    """Runs for ever. If two shards write at once, one of them loses a second of evidence."""
    adopted: dict[str, bytes] = {}
    while True:
        time.sleep(_SHARE_S)
        for tenant in tenants:
            if (model := tenant.housekeeper.model) and membership.connected:
                name = tenant.quota.name
                merge = partial(_merge, tenant, model)
                packed = membership.update_shared(f"reuse-{VERSION}:{name}", merge)
                if packed and packed != adopted.get(name):
                    adopted[name], evidence = packed, Evidence.unpack(packed)
                    with tenant.store.memory.policy():
                        model.adopt(evidence)


def _merge(tenant: Tenant, model: ReuseModel, shared: bytes) -> bytes:
    """Returns the cluster's evidence with this shard's news, or with all of it if there is none."""
    evidence = Evidence.unpack(shared)
    with tenant.store.memory.policy():
        news = model.take_news()
        if not evidence.prompts:
            return model.evidence.pack() if model.evidence.prompts else b""
    if not news.prompts:
        return shared
    evidence.add(news)
    return evidence.pack()

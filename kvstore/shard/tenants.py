"""Each tenant's own arena, disk folders, backing prefix and policy. Nothing is shared."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from kvstore.base.labels import Retention
from kvstore.base.limits import MAX_BLOCKS, MIN_DRIVE_BYTES
from kvstore.base.units import format_size
from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.eviction.lru import TailFirstLru
from kvstore.eviction.reuse_model import ReuseModel
from kvstore.shard.access import Access
from kvstore.shard.housekeeping import Housekeeper
from kvstore.shard.known_models import KnownModels
from kvstore.shard.quotas import Quota, divide_capacity
from kvstore.shard.settings import Settings
from kvstore.shard.traffic_log import LOG_BYTES, TrafficLog
from kvstore.store.arena import MIN_ARENA_BYTES, create_arena, memory_limit
from kvstore.store.backing.object_store import open_store
from kvstore.store.backing.tier import INDEX_BYTES_PER_BLOCK, BackingBounds, BackingTier
from kvstore.store.disk.spec import DiskSpec
from kvstore.store.disk.tier import DiskTier
from kvstore.store.disk_inbox import DiskInbox
from kvstore.store.lower_tier import LowerTier
from kvstore.store.tiered_store import TieredStore
from kvstore.transport.contract import Arena
from kvstore.transport.mapping import ArenaMapping

_FOLDER_PREFIX = "tenant-"
# This much of each drive is kept for the files beside the tenants' folders.
_SHARED_BYTES = 64 << 10
# A backing store's index may take an eighth of the memory that the arenas leave.
_ROOM_PER_INDEX = 8
_log = logging.getLogger("kvstore.shard")


@dataclass(frozen=True)
class Tenant:
    """One tenant on this shard: its quota, arena and store."""

    quota: Quota
    mapping: ArenaMapping
    arena: Arena
    store: TieredStore
    inbox: DiskInbox | None
    housekeeper: Housekeeper
    traffic: TrafficLog

    @property
    def weight(self) -> int:
        """The tenant's capacity here, in proportion to which this shard is assigned its keys."""
        return (self.quota.memory_bytes or 0) + (self.quota.disk_bytes or 0)


class TenantRegistry:
    """Opens the tenants that this shard's region may hold, and finds them by name or ticket.

    Without --tenants there is one tenant, whose name is empty. Sessions, the gRPC service and the
    cluster agent all use the registry. It never changes after the start, and so has no lock.
    """

    def __init__(
        self,
        settings: Settings,
        access: Access,
        retentions: dict[str, Retention],
        models: KnownModels,
    ) -> None:
        self.models = models
        self._settings = settings
        self._access = access
        self._disk_bytes = sum(spec.capacity_bytes for spec in settings.disks)
        self._index_bytes = (memory_limit()[0] - settings.memory_bytes) // _ROOM_PER_INDEX
        served = [quota for quota in access.quotas if quota.allows(settings.region or "")]
        self._by_name = {
            quota.name: self._open(quota, retentions[quota.name])
            for quota in divide_capacity(served, settings.memory_bytes, self._disk_bytes)
        }
        self._warn_of_leftovers()

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._by_name.values())

    def get(self, name: str) -> Tenant | None:
        return self._by_name.get(name)

    def by_ticket(self, ticket: bytes) -> Tenant | None:
        name = self._access.tenant_of_ticket(ticket)
        return None if name is None else self.get(name)

    def remove_purged(self, names: set[str]) -> None:
        """Starts to remove the purged blocks of these tenants, which are hidden already."""
        for tenant in filter(None, map(self.get, names)):
            tenant.housekeeper.purged.set()

    def is_erasing(self) -> bool:
        """Whether a lower tier still has the bytes of blocks that were removed."""
        return any(tenant.store.erasing for tenant in self)

    def purged_blocks(self) -> tuple[int, int]:
        """Returns how many blocks purges have removed here, and from the backing store."""
        stores = [tenant.store for tenant in self]
        return sum(s.purged_blocks for s in stores), sum(s.purged_backing_blocks for s in stores)

    def close(self) -> None:
        """Writes every tenant's memory to its lower tiers, all tenants at the same time."""
        self.models.save_if_changed()
        for tenant in self:
            tenant.housekeeper.save_evidence()
        with ThreadPoolExecutor(len(self._by_name) or 1) as threads:
            list(threads.map(lambda tenant: tenant.store.close(), self))

    def _open(self, quota: Quota, retention: Retention) -> Tenant:
        settings, memory_bytes = self._settings, quota.memory_bytes or 0
        if quota.name and memory_bytes < MIN_ARENA_BYTES:
            raise ValueError(f"[{quota.name}] gets {memory_bytes} bytes of memory: give it more")
        descriptor = create_arena(memory_bytes)
        tiers: list[LowerTier] = []
        if quota.disk_bytes:
            fraction = quota.disk_bytes / self._disk_bytes
            specs = [_tenant_disk(spec, quota.name, fraction) for spec in settings.disks]
            budget = settings.disk_writes_per_day
            tiers.append(DiskTier(specs, TailFirstLru(), budget, retention, fraction))
        if settings.backing and quota.allows(settings.backing_region or ""):
            size_bytes = settings.backing_size
            size_bytes = size_bytes and max(size_bytes * memory_bytes // settings.memory_bytes, 1)
            objects = open_store(settings.backing, quota.name)
            bounds = BackingBounds(size_bytes, settings.backing_age_s)
            index_bytes = self._index_bytes * memory_bytes // settings.memory_bytes
            index_blocks = min(index_bytes // INDEX_BYTES_PER_BLOCK, MAX_BLOCKS)
            tiers.append(BackingTier(objects, settings.backing, bounds, retention, index_blocks))
        elif settings.backing:
            _log.info("[%s] does without the backing store: see --backing-region", quota.name)
        clustered = bool(settings.redis)
        model = None if settings.policy == "lru" else ReuseModel()
        policy = HitDensityPolicy(model=model, is_sharded=clustered) if model else TailFirstLru()
        mapping = ArenaMapping(descriptor, owner=True)
        store = TieredStore(mapping.view, policy, tiers, retention, clustered)
        inbox = DiskInbox(store, store.disk) if store.disk else None
        housekeeper = Housekeeper(store, model, self.models)
        log_bytes = LOG_BYTES * memory_bytes // settings.memory_bytes
        traffic = TrafficLog(log_bytes, retention.clock, settings.policy)
        arena = Arena(descriptor, mapping.view)
        return Tenant(quota, mapping, arena, store, inbox, housekeeper, traffic)

    def _warn_of_leftovers(self) -> None:
        """Warns of data that no tenant uses. It stays, as the tenant may be missing by mistake."""
        for folder, _ in self._settings.disks:
            idle = [
                path.name
                for path in folder.glob(f"{_FOLDER_PREFIX}*")
                if not self.get(path.name.removeprefix(_FOLDER_PREFIX))
            ]
            if self._settings.tenants and any(folder.glob("*.segment")):
                idle.append("*.segment")
            if idle:
                _log.warning("%s has %s, of no tenant that is served", folder, " ".join(idle))


def _tenant_disk(spec: DiskSpec, tenant: str, fraction: float) -> DiskSpec:
    if not tenant:
        return spec
    if (size_bytes := int(spec.capacity_bytes * fraction)) < MIN_DRIVE_BYTES:
        raise ValueError(
            f"[{tenant}] gets {format_size(size_bytes)} of {spec.folder}, under the minimum of "
            f"{format_size(MIN_DRIVE_BYTES)}: give it more, or disk = 0"
        )
    return DiskSpec(
        spec.folder / (_FOLDER_PREFIX + tenant), size_bytes - int(_SHARED_BYTES * fraction)
    )

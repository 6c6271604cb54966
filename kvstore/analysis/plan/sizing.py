"""The cheaper cluster that meets a demand: memory alone, or NVMe behind a little memory."""

import math
from dataclasses import dataclass
from typing import Any

from kvstore.analysis.plan.demand import Demand
from kvstore.analysis.plan.figures import GIB, Figures

HOURS_PER_MONTH = 730
# In front of a disk, memory holds bursts of writes, and fetches take an eighth of it.
_BUFFER_S = 30
_BUFFER_PROMPTS = 8
# Without --copies, each block on a disk has a spare copy on another shard's disk.
_COPIES_WITH_SPARE = 2


@dataclass(frozen=True)
class Tier:
    """The size and price of a cluster that meets a demand, as `size_tier` returns it."""

    shards: int
    # The need that takes the most shards.
    limited_by: str
    copies: int
    shard_memory_bytes: int
    shard_nvme_bytes: int
    # Reads, and writes of all copies.
    network_bytes_per_s: float
    watts: float
    usd_per_month: float

    @property
    def stored_copies(self) -> int:
        return max(self.copies, _COPIES_WITH_SPARE) if self.shard_nvme_bytes else self.copies

    def helm_values(self, rdma: bool) -> dict[str, Any]:
        disk = {"size": _quantity(self.shard_nvme_bytes)} if self.shard_nvme_bytes else {}
        return {
            "shards": self.shards,
            "memory": _quantity(self.shard_memory_bytes),
            "copies": self.copies,
            "disk": {"enabled": bool(disk), **disk},
            **({"ucx": True} if rdma else {}),
        }


def size_tier(
    demand: Demand, figures: Figures, link_bytes_per_s: float, prompt_bytes: int, copies: int
) -> Tier:
    """A shard has the same link as a replica, and together they must fill one replica's."""
    stored_bytes, writes = demand.capacity_bytes * copies, demand.write_bytes_per_s * copies
    disk_copies = max(copies, _COPIES_WITH_SPARE)

    def built(memory_bytes: float, nvme_bytes: float, nvme_need: str = "") -> Tier:
        kept = disk_copies if nvme_bytes else copies
        traffic = demand.read_bytes_per_s + demand.write_bytes_per_s * kept
        medium, rate = "network traffic", min(figures.shard_bytes_per_s, link_bytes_per_s)
        if nvme_bytes and figures.shard_nvme_bytes_per_s < rate:
            medium, rate = "NVMe traffic", figures.shard_nvme_bytes_per_s
        needs = {
            "memory": memory_bytes / figures.shard_memory_bytes,
            nvme_need: nvme_bytes and nvme_bytes / figures.shard_nvme_bytes,
            medium: traffic / figures.tier_share / rate,
            "the speed of one reload": link_bytes_per_s / rate,
            "copies": kept,
        }
        shards = math.ceil(needs[limited_by := max(needs, key=needs.__getitem__)])
        memory_gib, nvme_gib = (
            math.ceil(each / shards / GIB) for each in (memory_bytes, nvme_bytes)
        )

        def total(of_shard: float, of_memory_gib: float, of_nvme_tib: float) -> float:
            return shards * (of_shard + memory_gib * of_memory_gib + nvme_gib / 1024 * of_nvme_tib)

        f = figures
        watts = total(f.shard_watts, f.memory_watts_per_gib, f.nvme_watts_per_tib)
        usd = total(f.shard_usd_per_month, f.memory_usd_per_gib_month, f.nvme_usd_per_tib_month)
        return Tier(
            shards, limited_by, copies, memory_gib * GIB, nvme_gib * GIB, traffic, watts, usd
        )

    candidates = [built(stored_bytes, 0)]
    if figures.shard_nvme_bytes:
        # A drive takes only so many times its size a day, so a busy one is larger than its data.
        endurance_bytes = demand.write_bytes_per_s * 86_400 / figures.drive_writes_per_day
        needs = (demand.capacity_bytes, "NVMe capacity"), (endurance_bytes, "NVMe endurance")
        nvme_bytes, need = max(needs)
        buffer_bytes = max(writes * _BUFFER_S, prompt_bytes * _BUFFER_PROMPTS)
        candidates.append(built(buffer_bytes, nvme_bytes * disk_copies / figures.tier_share, need))
    return min(candidates, key=lambda tier: tier.usd_per_month)


def _quantity(size_bytes: int) -> str:
    return f"{size_bytes >> 40}Ti" if size_bytes % (1 << 40) == 0 else f"{size_bytes >> 30}Gi"

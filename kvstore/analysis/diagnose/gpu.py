"""What a GPU did in a window, from the metrics of NVIDIA's dcgm-exporter."""

from dataclasses import dataclass
from statistics import fmean
from typing import Self

from kvstore.analysis.diagnose.series import Readings, Series

# Each is a name in the exporter's etc/default-counters.csv and the name that it had until 4.8,
# with what turns their values into the unit of the first.
UTILISATION = {"DCGM_FI_DEV_GPU_UTIL_RATIO": 1, "DCGM_FI_DEV_GPU_UTIL": 0.01}
ENGINE = {"DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": 1, "DCGM_FI_PROF_GR_ENGINE_ACTIVE": 1.0}
TENSOR = {"DCGM_FI_PROF_TENSOR_UTIL_RATIO": 1, "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": 1.0}
DRAM = {"DCGM_FI_PROF_DRAM_UTIL_RATIO": 1, "DCGM_FI_PROF_DRAM_ACTIVE": 1.0}
MEMORY = {"DCGM_FI_DEV_FB_USED_BYTES": 1, "DCGM_FI_DEV_FB_USED": 2.0**20}
POWER = {"DCGM_FI_DEV_BOARD_POWER_WATTS": 1, "DCGM_FI_DEV_POWER_USAGE": 1.0}
# The old one is typed as a counter, but DCGM makes it a rate.
NVLINK = {
    "DCGM_FI_DEV_NVLINK_THROUGHPUT_BYTES_PER_SECOND": 1,
    "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL": 1e6,
}
PCIE = {"DCGM_FI_PROF_PCIE_TX_BYTES": 1.0}, {"DCGM_FI_PROF_PCIE_RX_BYTES": 1.0}  # a second
GPU_METRICS = [
    name
    for field in (UTILISATION, ENGINE, TENSOR, DRAM, MEMORY, POWER, NVLINK, *PCIE)
    for name in field
]
# Less than these is the driver's own, and no program's.
_HELD_FROM_BYTES = 1 << 30
_RUNS_FROM = 0.01
# Samples past these are impossible, and are left out. DCGM's marks for no value are past both.
_MOST_SHARE, _MOST_OF_ANYTHING = 1.05, 1e14


@dataclass(frozen=True)
class Gpu:
    """What a card or MIG instance did while it was allocated. The checks read it from `Figures`.

    A field is None if DCGM did not report it.
    """

    name: str
    host: str
    model: str
    mig_profile: str | None
    # Pods, as namespace/name, or the jobs of a batch scheduler.
    owners: list[str]
    allocated_share: float
    active_share: float
    tensor_share: float | None
    dram_share: float | None
    memory_used_bytes: float | None
    card_power_w: float | None
    pcie_bytes_per_s: float | None  # the lesser of the two ways
    nvlink_bytes_per_s: float | None

    @classmethod
    def of(cls, read: Readings) -> Self | None:
        # MIG instances have only the first, and cards without profiling only the second.
        if not (active := _levels(read, ENGINE) or _levels(read, UTILISATION)):
            return None
        memory = _levels(read, MEMORY)
        held = {at for each in read if _owner(each) for at in each.points}
        held |= {at for at, used_bytes in memory.items() if used_bytes >= _HELD_FROM_BYTES}
        held |= {at for at, share in active.items() if share >= _RUNS_FROM}
        held &= active.keys()

        def mean(levels: dict[float, float]) -> float | None:
            values = [value for at, value in levels.items() if at in held or not held]
            return fmean(values) if values else None

        first = next(iter(read))
        labels = first.labels
        node = labels.get("hostname") or labels.get("Hostname") or first.target.name
        mig = f" MIG {labels['GPU_I_ID']}" if labels.get("GPU_I_ID") else ""
        pcie = [rate for way in PCIE if (rate := mean(_levels(read, way))) is not None]
        return cls(
            name=f"{node} GPU {labels.get('gpu', '?')}{mig}",
            host=first.target.host,
            model=labels.get("modelName", ""),
            mig_profile=labels.get("GPU_I_PROFILE"),
            owners=sorted(set(filter(None, map(_owner, read)))),
            allocated_share=len(held) / len(active),
            active_share=min(mean(active) or 0.0, 1.0),
            tensor_share=mean(_levels(read, TENSOR)),
            dram_share=mean(_levels(read, DRAM)),
            memory_used_bytes=mean(memory),
            card_power_w=mean(_levels(read, POWER)),
            pcie_bytes_per_s=min(pcie) if len(pcie) == len(PCIE) else None,
            nvlink_bytes_per_s=mean(_levels(read, NVLINK)),
        )


def device_of(series: Series) -> tuple[str, str | None]:
    """The card, and the MIG instance on it."""
    labels = series.labels
    card = labels.get("UUID") or labels.get("uuid") or f"{series.target.name}/{labels.get('gpu')}"
    return card, labels.get("GPU_I_ID")


def either(field: dict[str, float]) -> str:
    return " or ".join(field)


def _levels(read: Readings, field: dict[str, float]) -> dict[float, float]:
    """Pods that share a card each repeat its value, or give their part beside the whole."""
    levels: dict[float, float] = {}
    most = _MOST_SHARE if field in (UTILISATION, ENGINE, TENSOR, DRAM) else _MOST_OF_ANYTHING
    for name, scale in field.items():
        for each in read.named(name):
            for at, value in each.points.items():
                if 0 <= value * scale <= most:
                    levels[at] = max(levels.get(at, 0.0), value * scale)
    return levels


def _owner(series: Series) -> str:
    labels = series.labels
    if pod := labels.get("pod") or labels.get("pod_name"):
        return f"{labels.get('namespace') or labels.get('pod_namespace', '')}/{pod}".lstrip("/")
    return f"job {job}" if (job := labels.get("hpc_job")) else ""

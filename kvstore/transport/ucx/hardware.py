"""What this host has for RDMA, as the kernel tells it."""

import os
import resource
from pathlib import Path

from kvstore.base.units import format_size

RAISE_MEMLOCK = (
    "raise it with `ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd, "
    "or `--ulimit memlock=-1` or the IPC_LOCK capability in a container"
)
_CAP_IPC_LOCK = 1 << 14


def rdma_ports(root: Path = Path("/")) -> dict[str, bool]:
    """Returns whether each RDMA port is active, by a name like mlx5_0:1."""
    return {
        f"{state.parents[2].name}:{state.parent.name}": state.read_text().startswith("4:")
        for state in sorted(root.glob("sys/class/infiniband/*/ports/*/state"))
    }


def has_rdma(root: Path = Path("/")) -> bool:
    """Also checks for a device file, since a container may see ports that it cannot use."""
    return any(rdma_ports(root).values()) and any(root.glob("dev/infiniband/uverbs*"))


def gpu_direct_means(root: Path = Path("/")) -> str | None:
    """Returns what lets a NIC reach GPU memory.

    Without it, UCX emulates that slowly in software.
    """
    if (root / "sys/module/nvidia_peermem").exists():
        return "nvidia_peermem"
    driver = root / "proc/driver/nvidia/version"
    is_open = driver.exists() and "Open Kernel Module" in driver.read_text()
    return "DMA-BUF, on Linux 5.12 or later" if is_open else None


def lockable_bytes(root: Path = Path("/")) -> int | None:
    """How much this process may pin. None for no limit."""
    status = (root / "proc/self/status").read_text()
    capabilities = int(status.partition("CapEff:")[2].split()[0], 16)
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    unlimited = capabilities & _CAP_IPC_LOCK or limit_bytes == resource.RLIM_INFINITY
    return None if unlimited else limit_bytes


def memlock_shortfall(needed_bytes: int, root: Path = Path("/")) -> str | None:
    if (limit_bytes := lockable_bytes(root)) is None or limit_bytes >= needed_bytes:
        return None
    return (
        f"RDMA must pin {format_size(needed_bytes)} and memlock is {format_size(limit_bytes)}: "
        + RAISE_MEMLOCK
    )


def rdma_variables() -> dict[str, str]:
    """Returns the variables that make UCX use RDMA even between two processes of one host.

    Values that the user has set are kept.
    """
    first = next(name for name, active in rdma_ports().items() if active)
    chosen = {"UCX_TLS": "ib,cuda_copy", "UCX_NET_DEVICES": first}
    return {name: os.environ.get(name, value) for name, value in chosen.items()}

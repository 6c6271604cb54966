"""The arena: memory that clients can map, and that no crash leaves behind."""

import fcntl
import os
from pathlib import Path

from kvstore.base.units import format_size

MIN_ARENA_BYTES = 4096
# This allows for the interpreter, gRPC and the index of a few hundred thousand blocks.
SHARD_OVERHEAD_BYTES = 128 << 20


def check_fits(capacity_bytes: int) -> None:
    """Refuses an arena over the memory limit now, since its pages are only allocated later."""
    if capacity_bytes < MIN_ARENA_BYTES:
        raise ValueError(
            f"an arena of {capacity_bytes} bytes is under the minimum of {MIN_ARENA_BYTES}: "
            "give --memory a unit, as in 2GiB"
        )
    limit_bytes, source = memory_limit()
    if capacity_bytes + SHARD_OVERHEAD_BYTES > limit_bytes:
        raise ValueError(
            f"an arena of {format_size(capacity_bytes)} and the shard's own "
            f"{format_size(SHARD_OVERHEAD_BYTES)} do not fit {source} of "
            f"{format_size(limit_bytes)}: lower --memory or raise that limit"
        )


def create_arena(capacity_bytes: int) -> int:
    """Creates an arena as an anonymous memory file, and returns its descriptor."""
    check_fits(capacity_bytes)
    descriptor = os.memfd_create("kvstore-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, capacity_bytes)
    # A client that could shrink the arena would kill every other process that maps it.
    seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    return descriptor


def memory_limit(root: Path = Path("/")) -> tuple[int, str]:
    """The tightest of the machine's memory and this process's cgroups, and which that is."""
    limits = [(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "the machine's memory")]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # Any ancestor may set the limit, and a container sees its own group as the mount's root.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            file = mount / folder / name
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append((int(text), "the container's memory limit"))
    return min(limits)

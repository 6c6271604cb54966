"""Asks the kernel to back an arena with huge pages, and to spread it over NUMA nodes."""

import ctypes
import mmap
import os
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np

# The C library has no wrappers for mbind and get_mempolicy.
_SYSCALLS = {"x86_64": (237, 239), "aarch64": (235, 236)}
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3
_MAX_NODES = 1024


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """This takes effect where the host's `transparent_hugepage/shmem_enabled` allows it."""
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def nodes_of(cpus: set[int], root: Path = Path("/")) -> set[int]:
    """Returns the NUMA nodes that those CPUs belong to."""
    links = (root / "sys/devices/system/cpu").glob("cpu[0-9]*/node[0-9]*")
    return {
        int(link.name.removeprefix("node"))
        for link in links
        if int(link.parent.name.removeprefix("cpu")) in cpus
    }


def spread_over_nodes(memory: mmap.mmap) -> None:
    """Interleaves the pages over the nodes that this process runs on, before any is touched.

    One thread touches the whole arena, which would otherwise fill that thread's node first. A
    policy from `numactl` is left in force, and so is the default if the kernel refuses.
    """
    nodes = nodes_of(os.sched_getaffinity(0))
    if len(nodes) < 2 or platform.machine() not in _SYSCALLS:
        return
    mbind, get_mempolicy = _SYSCALLS[platform.machine()]
    mode = np.zeros(1, np.int32)
    if _syscall(get_mempolicy, mode.ctypes.data, 0, 0, 0, 0) or mode[0] != _MPOL_DEFAULT:
        return
    mask = np.packbits(np.isin(np.arange(_MAX_NODES), list(nodes)), bitorder="little")
    address = np.frombuffer(memory, np.uint8).ctypes.data
    _syscall(mbind, address, len(memory), _MPOL_INTERLEAVE, mask.ctypes.data, _MAX_NODES, 0)


def _syscall(*words: int) -> int:
    return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, words)))

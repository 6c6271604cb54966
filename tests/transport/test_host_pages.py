"""What the kernel is told about an arena's pages."""

import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from kvstore.store.arena import create_arena
from kvstore.transport import host_pages
from kvstore.transport.mapping import ArenaMapping
from support import MIB


def entry_in(file, memory):
    """Returns that file in /proc from the first line about this mapping on."""
    address = np.frombuffer(memory, np.uint8).ctypes.data
    return re.split(f"(?m)^{address:x}[- ]", Path("/proc/self", file).read_text())[1]


@pytest.mark.parametrize("owner", [True, False])
def test_an_arena_asks_for_huge_pages_where_the_kernel_has_them(owner):
    with open(create_arena(4 * MIB), "rb") as arena:
        mapping = ArenaMapping(arena.fileno(), owner)
    mapping.stop_faulting()
    flags = entry_in("smaps", mapping.view).partition("VmFlags:")[2].splitlines()[0].split()
    assert ("hg" in flags) == Path("/sys/kernel/mm/transparent_hugepage").exists()


def test_the_nodes_are_those_of_the_cpus_in_use(tmp_path):
    for cpu, node in enumerate([0, 0, 1, 12]):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/node{node}").mkdir(parents=True)
    assert host_pages.nodes_of({0, 1}, tmp_path) == {0}
    assert host_pages.nodes_of({1, 3}, tmp_path) == {0, 12}


@pytest.mark.parametrize(("nodes", "policy"), [({0}, "default"), ({0, 1}, "interleave")])
def test_an_arena_is_interleaved_only_where_the_shard_spans_nodes(monkeypatch, nodes, policy):
    monkeypatch.setattr(host_pages, "nodes_of", lambda cpus: nodes)
    host_pages.spread_over_nodes(memory := mmap.mmap(-1, MIB))
    assert entry_in("numa_maps", memory).startswith(policy)

"""A tiered store in the test's own process, where its I/O can be held, failed and cut short."""

import time

import numpy as np

from kvstore.base.labels import MARKS
from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.eviction.lru import TailFirstLru
from kvstore.store import segment as seg
from kvstore.store import views as v
from kvstore.store.disk.spec import DiskSpec
from kvstore.store.disk.tier import DiskTier
from kvstore.store.leases import PutUse
from kvstore.store.tiered_store import TieredStore
from kvstore.wire.packed import runs_of
from support import MIB, payload, wait_until


def open_disk(*folders, size=64 * MIB, **more):
    return DiskTier([DiskSpec(folder, size) for folder in folders], TailFirstLru(), **more)


def folder_bytes(folder):
    """By the larger of what its files claim and what they take."""
    total = folder.stat().st_size
    for path in list(folder.iterdir()):
        try:
            stat = path.stat()
        except FileNotFoundError:
            continue
        total += max(stat.st_size, stat.st_blocks * 512)
    return total


def segments(folder):
    return sorted(folder.rglob("*.segment"))


def flip(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        [byte] = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def served(tier, keys):
    """Those of the keys whose blocks the tier gives back, each checked."""
    found = set()
    for key in keys:
        if run := tier.catalogue.locate(key, 0):
            block = v.page_buffer(int(seg.sizes_of(run.headers)[0]))
            if tier.read(run, [[block]])[0]:
                assert block == payload(key, len(block))
                found.add(key)
    return found


class Rig:
    """Does what a session does."""

    def __init__(self, capacity_bytes, *tiers, policy=None, **more):
        self.arena = v.page_buffer(capacity_bytes)
        self.tiered = TieredStore(self.arena, policy or HitDensityPolicy(), tiers, **more)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.tiered.close()
        self.tiered.memory.check()
        wait_until(lambda: self.tiered.memory.status().reservations == 0)
        assert self.tiered.memory.status().leases == 0

    def put(self, keys, size, parent=b"", max_wait_s=10):
        sizes = np.full(len(keys), size, np.int64)
        put = self.tiered.reserve(b"".join(keys), sizes, parent, 60, max_wait_s, use=PutUse())
        content = b"".join(payload(keys[at], sizes[at]) for at in put.reservation.positions)
        v.scatter(memoryview(bytearray(content)), v.at(self.arena, put.reservation.extents))
        marks = np.zeros(len(keys), MARKS)
        marks["run"] = runs_of(keys)
        return self.tiered.commit(put, marks)

    def store(self, keys, size):
        assert self.put(keys, size) == len(keys)
        return self.written()

    def get(self, keys, size, max_wait_s=10):
        sizes, count = np.full(len(keys), size, np.int64), 0
        for read in self.tiered.read(b"".join(keys), sizes, 60, max_wait_s):
            content = b"".join(v.at(self.arena, read.extents))
            assert self.tiered.memory.release(read)
            window = range(count, count := count + len(read.lease.slots))
            assert content == b"".join(payload(keys[at], sizes[at]) for at in window)
        return count

    def lookup(self, keys):
        return self.tiered.lookup(b"".join(keys))

    def status(self):
        return self.tiered.tier_statuses()[-1]

    def written(self):
        give_up_at = time.monotonic() + 60
        while any(tier.backlog_blocks for tier in self.tiered.tier_statuses()):
            assert time.monotonic() < give_up_at
            time.sleep(0.001)
        return self.status()

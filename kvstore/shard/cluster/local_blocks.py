"""A stack as a hand-off sees it. The backing store is every shard's, and no part of that."""

import numpy as np

from kvstore.base.arrays import KEY, Numbers
from kvstore.keys import KEY_BYTES
from kvstore.store.block_copies import collect
from kvstore.store.disk.tier import DiskTier
from kvstore.store.segment import HEADER, Headers
from kvstore.store.tiered_store import TieredStore
from kvstore.store.views import Views


class LocalBlocks:
    def __init__(self, stack: TieredStore) -> None:
        assert stack.activity
        self.activity = stack.activity
        self._stack = stack
        self._disks = [tier for tier in stack.tiers if isinstance(tier, DiskTier)]

    def ranked(self) -> bytes:
        disks = self._disks if self._stack.serves_from_below else []
        return b"".join([self._stack.pool.ranked(), *(disk.catalogue.ranked() for disk in disks)])

    def sizes(self, keys: bytes) -> Numbers:
        sizes = self._stack.pool.sizes(keys)
        for disk in self._disks:
            sizes = np.where(sizes, sizes, disk.catalogue.sizes(keys))
        return sizes

    def collect(self, keys: bytes) -> tuple[Headers, list[Views]]:
        headers = np.zeros(len(keys) // KEY_BYTES, HEADER)
        headers["key"] = np.frombuffer(keys, KEY)
        return collect(self._stack.pool, self._stack.arena, self._disks, headers)

    def forget(self, keys: bytes) -> None:
        self._stack.pool.forget(keys)
        for disk in self._disks:
            disk.forget(keys)

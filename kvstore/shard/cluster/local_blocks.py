"""The blocks that a hand-off may have to move."""

import numpy as np

from kvstore.base.arrays import KEY, Numbers
from kvstore.keys import KEY_BYTES
from kvstore.store.block_copies import copy_blocks
from kvstore.store.disk.tier import DiskTier
from kvstore.store.segment import HEADER, Headers
from kvstore.store.tiered_store import TieredStore
from kvstore.store.views import Views


class LocalBlocks:
    """One tenant's blocks in this shard's memory and on its disk, for the hand-off thread.

    The backing store is left out, because every shard can read it. The tiers do their own locking.
    """

    def __init__(self, store: TieredStore) -> None:
        assert store.activity
        self.activity = store.activity
        self._store = store
        self._disks = [tier for tier in store.tiers if isinstance(tier, DiskTier)]

    def ranked(self) -> bytes:
        """Returns the keys in memory and then those on disk, each with the most valuable first."""
        disks = self._disks if self._store.serves_lower_tiers else []
        return b"".join([self._store.memory.ranked(), *(disk.catalogue.ranked() for disk in disks)])

    def sizes(self, keys: bytes) -> Numbers:
        sizes = self._store.memory.sizes(keys)
        for disk in self._disks:
            sizes = np.where(sizes, sizes, disk.catalogue.sizes(keys))
        return sizes

    def copy_blocks(self, keys: bytes) -> tuple[Headers, list[Views]]:
        headers = np.zeros(len(keys) // KEY_BYTES, HEADER)
        headers["key"] = np.frombuffer(keys, KEY)
        return copy_blocks(self._store.memory, self._store.arena, self._disks, headers)

    def forget(self, keys: bytes) -> None:
        self._store.memory.forget(keys)
        for disk in self._disks:
            disk.forget(keys)

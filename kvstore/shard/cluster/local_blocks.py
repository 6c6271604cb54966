"""The blocks that a hand-off may have to move."""

from collections.abc import Iterator

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers, Runs
from kvstore.base.background import in_steps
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
        self.pins = store.pins
        self._store = store
        self._disks = [tier for tier in store.tiers if isinstance(tier, DiskTier)]

    @property
    def has_disk(self) -> bool:
        return bool(self._disks)

    @property
    def count(self) -> int:
        """A block that is both in memory and on disk counts twice, as `ranked` lists it twice."""
        return self._store.status().blocks + sum(disk.catalogue.blocks for disk in self._disks)

    def ranked(self) -> Iterator[bytes]:
        """Yields the keys in memory and then those on disk, each with the most valuable first."""
        yield from self._store.memory.ranked()
        for disk in self._disks if self._store.serves_lower_tiers else []:
            yield from disk.catalogue.ranked()

    def in_memory(self, keys: bytes) -> Flags:
        return self._store.memory.holds(keys)

    def runs(self, keys: bytes) -> Runs:
        runs = self._store.memory.runs(keys)
        for disk in self._disks:
            runs = np.where(runs, runs, disk.catalogue.runs(keys))
        return runs

    def sizes(self, keys: bytes) -> Numbers:
        sizes = self._store.memory.sizes(keys)
        for disk in self._disks:
            sizes = np.where(sizes, sizes, disk.catalogue.sizes(keys))
        return sizes

    def copy_blocks(self, keys: bytes) -> tuple[Headers, list[Views]]:
        headers = np.zeros(len(keys) // KEY_BYTES, HEADER)
        headers["key"] = np.frombuffer(keys, KEY)
        return copy_blocks(self._store.memory, self._store.arena, self._disks, headers)

    def forget(self, keys: bytes, keep_on_disk: bool = False) -> None:
        """With `keep_on_disk`, it frees only the memory of those blocks that the disk has."""
        listed = np.frombuffer(keys, KEY)
        for step in in_steps(len(listed)):
            some = listed[step]
            for disk in self._disks:
                if keep_on_disk:
                    some = some[disk.catalogue.sizes(some.tobytes()) != 0]
                else:
                    disk.forget(some.tobytes())
            self._store.memory.forget(some.tobytes())
            self.pins.forget_lost(some.tobytes())

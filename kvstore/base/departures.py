"""Remembers why blocks left a shard, so that a later miss can be explained."""

import numpy as np
from numpy.typing import NDArray

from kvstore.base.arrays import hashes_of
from kvstore.base.token_causes import TokenCause, TokenCauses

_ARENA_BYTES_PER_ENTRY = 16 << 10
_MIN_INDEX_BITS, _MAX_INDEX_BITS = 18, 24
_CAUSE_MASK = np.uint32(7)


class Departures:
    """A table of fixed size, in which each key has one place and overwrites what was there.

    An entry is 29 bits of the key's hash and 3 bits of cause. Every tier writes to the table. It
    has no lock, because a race can at worst give a miss an older cause.
    """

    def __init__(self, arena_bytes: int = 0) -> None:
        bits = (arena_bytes // _ARENA_BYTES_PER_ENTRY).bit_length() - 1
        bits = min(max(bits, _MIN_INDEX_BITS), _MAX_INDEX_BITS)
        self._entries = np.zeros(1 << bits, np.uint32)
        self._shift = np.uint64(64 - bits)

    def note(self, keys: bytes, causes: TokenCause | TokenCauses) -> None:
        places, checks = self._locate(keys)
        self._entries[places] = checks | np.asarray(causes, np.uint32)

    def causes(self, keys: bytes) -> TokenCauses:
        """Returns why each block left, or NEW if nothing is remembered of it."""
        places, checks = self._locate(keys)
        noted = self._entries[places] ^ checks
        is_known = (noted > TokenCause.NEW) & (noted <= _CAUSE_MASK)
        return np.where(is_known, noted, TokenCause.NEW).astype(np.uint8)

    def _locate(self, keys: bytes) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
        hashes = hashes_of(keys)
        return hashes >> self._shift, hashes.astype(np.uint32) & ~_CAUSE_MASK

"""The sums from which the reuse model is fitted. Shards add them up, and a restart keeps them."""

import zlib
from contextlib import suppress

import numpy as np

from kvstore.eviction.traits import CODES, CURVES, GAP_CLASSES, SHORTEST_GAP_S

# Ages fall into buckets, two for each doubling, up to three days.
AGE_BUCKETS = GAP_CLASSES
AGE_EDGES_S = SHORTEST_GAP_S * (2 ** (np.arange(AGE_BUCKETS + 1) / 2) - 1)
AGE_WIDTHS_S = np.diff(AGE_EDGES_S)
# A cell is one age bucket of one curve.
CELLS = CURVES * AGE_BUCKETS
HALF_LIFE_PROMPTS = 1000
# This must change with the meaning of any sum, so that other releases pass the bytes over.
VERSION = 1


class Evidence:
    """Reuses and exposure. A prompt's blocks come back together, so they count as one in all."""

    def __init__(self) -> None:
        self._sums = sums = np.zeros(1 + 2 * CELLS + 4 * CODES)
        # For each cell: the reuses, and the time that blocks spent there times their factors.
        self.cell_hits, self.cell_exposure_s = sums[1 : 1 + 2 * CELLS].reshape(2, CELLS)
        by_code = sums[1 + 2 * CELLS :].reshape(4, CODES)
        # For each code: the reuses, and how many were expected without that code's factor.
        self.code_hits, self.code_expected = by_code[:2]
        # The reuses of blocks that some replica held, and those that came from another replica.
        self.held_hits, self.remote_hits = by_code[2:]

    @property
    def prompts(self) -> float:
        return float(self._sums[0])

    @prompts.setter
    def prompts(self, prompts: float) -> None:
        self._sums[0] = prompts

    def add(self, newer: "Evidence") -> None:
        """The sums so far fade by the number of prompts that the newer ones have seen."""
        self._sums *= 0.5 ** (newer.prompts / HALF_LIFE_PROMPTS)
        self._sums += newer._sums

    def pack(self) -> bytes:
        return zlib.compress(self._sums.astype("<f4").tobytes(), 1)

    @classmethod
    def unpack(cls, packed: bytes) -> "Evidence":
        """Bytes that are damaged or missing give no evidence, as it can be gathered again."""
        evidence = cls()
        with suppress(zlib.error, ValueError):
            unpacker = zlib.decompressobj()
            sums = np.frombuffer(unpacker.decompress(packed, evidence._sums.nbytes), "<f4")
            is_whole = unpacker.eof and len(sums) == len(evidence._sums)
            if is_whole and ((sums >= 0) & (sums < 1e15)).all():
                evidence._sums[:] = sums
        return evidence

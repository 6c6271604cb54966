"""Which blocks are read so often that more shards should have them. Bookkeeping only."""

import math
import threading
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvstore.base.arrays import KEY, Runs
from kvstore.base.rendezvous import run_starts
from kvstore.keys import KEY_BYTES
from kvstore.wire.packed import leading, some_keys

# A run is hot if it alone would make up this fraction of one shard's reads. It then gets enough
# copies to make up half of that fraction on each. So a shard holds about sixteen such copies, in a
# cluster of any size.
_HOT_FRACTION = 1 / 8
_WINDOW_READS = 1024
_SAMPLE_READS = 32
# Shared blocks are at the head of a prompt, and this bounds the work.
_LEADING_RUNS = 32
_MAX_HOT_RUNS = 64
COOL_AFTER_S = 60.0


class HotRun(NamedTuple):
    """The leading keys that all recent reads of a run had in common, and how many shards need them.

    A block that is placed by its own key counts as a run of one.
    """

    keys: bytes
    copies: int


class _Sample(NamedTuple):
    """The reads of one run so far, and the shard's total of blocks read before the first."""

    common_keys: bytes
    reads: int
    since_blocks: int


class HotBlockTracker:
    """Finds the runs that take a large fraction of a shard's reads, so that they get copies.

    A run is known by the first key that is read of it. Sessions call `note_read`, and the lock
    guards the counts that it keeps. Only the hand-off thread calls `take_wanted` and `note_copied`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_runs = self._read_blocks = 0
        self._samples: dict[bytes, _Sample] = {}
        self._wanted: dict[bytes, HotRun] = {}
        self._copied_at: dict[bytes, float] = {}
        # Sessions read this, so it is replaced and never changed.
        self.copied: dict[bytes, HotRun] = {}

    def note_read(self, keys: bytes, runs: Runs) -> None:
        starts = run_starts(runs)
        bounds = [*starts[: _LEADING_RUNS + 1].tolist(), len(runs)][: _LEADING_RUNS + 1]
        with self._lock:
            since_blocks = self._read_blocks
            self._read_runs += len(starts)
            self._read_blocks += len(runs)
            for first, stop in pairwise(bounds):
                self._note_run(some_keys(keys, first, stop - first), since_blocks)
            if self._read_runs >= _WINDOW_READS:
                self._read_runs = self._read_blocks = 0
                self._samples.clear()

    def take_wanted(self) -> dict[bytes, HotRun]:
        with self._lock:
            wanted, self._wanted = self._wanted, {}
            return wanted

    def note_copied(self, copied: dict[bytes, HotRun], now: float) -> None:
        self._copied_at |= dict.fromkeys(copied, now)
        newest = sorted(self._copied_at.items(), key=lambda item: -item[1])[:_MAX_HOT_RUNS]
        self._copied_at = {key: at for key, at in newest if now - at < COOL_AFTER_S}
        self.copied = {key: (self.copied | copied)[key] for key in self._copied_at}

    def _note_run(self, keys: bytes, since_blocks: int) -> None:
        first = keys[:KEY_BYTES]
        common, reads, since_blocks = self._samples.pop(first, (keys, 0, since_blocks))
        if not keys.startswith(common):
            count = min(len(keys), len(common)) // KEY_BYTES
            same = np.frombuffer(keys, KEY, count) == np.frombuffer(common, KEY, count)
            common = some_keys(common, 0, leading(same))
        if reads + 1 < _SAMPLE_READS:
            self._samples[first] = _Sample(common, reads + 1, since_blocks)
            return
        fraction = _SAMPLE_READS * (len(common) // KEY_BYTES) / (self._read_blocks - since_blocks)
        if known := self.copied.get(first):
            fraction *= known.copies
        if fraction > _HOT_FRACTION and len(self._wanted) < _MAX_HOT_RUNS:
            self._wanted[first] = HotRun(common, math.ceil(2 * fraction / _HOT_FRACTION))

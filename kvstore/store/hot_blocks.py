"""Which blocks are read so often that more shards should have them. Bookkeeping only."""

import math
import threading

from kvstore.wire.packed import split_keys

# A block is hot if it alone would make up this fraction of one shard's reads. It then gets enough
# copies to make up half of that fraction on each. So a shard holds about sixteen such copies, in a
# cluster of any size.
_HOT_FRACTION = 1 / 8
_WINDOW_READS = 1024
_SAMPLE_READS = 32
_MAX_HOT_BLOCKS = 64
COOL_AFTER_S = 60.0


class HotBlockTracker:
    """Finds the blocks that take a large fraction of a shard's reads, so that they get copies.

    Sessions call `note_read`, and the lock guards the counts that it keeps. Only the hand-off
    thread calls `take_wanted` and `note_copied`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reads = 0
        # For each key: its reads so far, and the total of all reads when its count began.
        self._since_by_key: dict[bytes, tuple[int, int]] = {}
        self._wanted: dict[bytes, int] = {}
        self._copied_at: dict[bytes, float] = {}
        # How many shards have each hot block. Sessions read it, so it is replaced and never
        # changed.
        self.copies: dict[bytes, int] = {}

    def note_read(self, keys: bytes) -> None:
        with self._lock:
            counts, before = self._since_by_key, self._reads
            listed = split_keys(keys)
            self._reads += len(listed)
            # Shared blocks are at the head of a prompt, and this bounds the work.
            for key in listed[: _WINDOW_READS // _SAMPLE_READS]:
                reads, since = counts.get(key, (0, before))
                if reads + 1 < _SAMPLE_READS:
                    counts[key] = reads + 1, since
                    continue
                del counts[key]
                fraction = _SAMPLE_READS / (self._reads - since) * self.copies.get(key, 1)
                if fraction > _HOT_FRACTION and len(self._wanted) < _MAX_HOT_BLOCKS:
                    self._wanted[key] = math.ceil(2 * fraction / _HOT_FRACTION)
            if self._reads >= _WINDOW_READS:
                self._reads = 0
                counts.clear()

    def take_wanted(self) -> dict[bytes, int]:
        """Returns the newly hot blocks, with how many shards should have each."""
        with self._lock:
            wanted, self._wanted = self._wanted, {}
            return wanted

    def note_copied(self, copies: dict[bytes, int], now: float) -> None:
        self._copied_at |= dict.fromkeys(copies, now)
        newest = sorted(self._copied_at.items(), key=lambda item: -item[1])[:_MAX_HOT_BLOCKS]
        self._copied_at = {key: at for key, at in newest if now - at < COOL_AFTER_S}
        self.copies = {key: (self.copies | copies)[key] for key in self._copied_at}

"""What clients have done to one tenant's blocks, noted for the hand-off to catch up on."""

import threading

from kvstore.base.arrays import Runs
from kvstore.keys import KEY_BYTES
from kvstore.store.hot_blocks import HotBlockTracker

_MAX_BYTES = 16 << 20


class KeyLog:
    """A bounded list of keys that sessions add to and the hand-off takes. The lock guards it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._keys = bytearray()
        self._taken_bytes = 0

    def __len__(self) -> int:
        """The number of keys that are waiting, or were taken and are not yet `done`."""
        with self._lock:
            return (len(self._keys) + self._taken_bytes) // KEY_BYTES

    def add(self, keys: bytes) -> None:
        with self._lock:
            if len(self._keys) <= _MAX_BYTES:
                self._keys += keys

    def take(self) -> tuple[bytes, bool]:
        """Returns the keys added since the last call, and False if some may have been left out."""
        with self._lock:
            keys, self._keys = self._keys, bytearray()
            self._taken_bytes = len(keys)
        return bytes(keys), len(keys) <= _MAX_BYTES

    def done(self) -> None:
        self._taken_bytes = 0


class ActivityLog:
    """The blocks that clients stored and read. `TieredStore` keeps one only in a cluster.

    The hand-off uses it to find misplaced blocks, to make and refresh copies, and for hot runs.
    """

    def __init__(self) -> None:
        self.stored, self.read = KeyLog(), KeyLog()
        self.hot_blocks = HotBlockTracker()
        # The hand-off sets this while it makes a spare copy of each new block.
        self.makes_spares = False
        self.refreshed_at = 0.0

    @property
    def unspared_blocks(self) -> int:
        return len(self.stored) if self.makes_spares else 0

    def note_read(self, keys: bytes, runs: Runs) -> None:
        self.read.add(keys)
        self.hot_blocks.note_read(keys, runs)

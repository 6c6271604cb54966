"""What clients have done to one tenant's blocks, noted for the hand-off to catch up on."""

import threading

from kvstore.store.hot_blocks import HotBlockTracker

_MAX_BYTES = 16 << 20


class KeyLog:
    """A bounded list of keys that sessions add to and the hand-off takes. The lock guards it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._keys = bytearray()

    def add(self, keys: bytes) -> None:
        with self._lock:
            if len(self._keys) <= _MAX_BYTES:
                self._keys += keys

    def take(self) -> tuple[bytes, bool]:
        """Returns the keys added since the last call, and False if some may have been left out."""
        with self._lock:
            keys, self._keys = self._keys, bytearray()
        return bytes(keys), len(keys) <= _MAX_BYTES


class ActivityLog:
    """The blocks that clients stored and read. `TieredStore` keeps one only in a cluster.

    The hand-off uses it to find misplaced blocks, to refresh copies and to spread hot blocks.
    """

    def __init__(self) -> None:
        self.stored, self.read = KeyLog(), KeyLog()
        self.hot_blocks = HotBlockTracker()

    def note_read(self, keys: bytes) -> None:
        self.read.add(keys)
        self.hot_blocks.note_read(keys)

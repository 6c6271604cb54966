"""Cuts a payload's extents, and the caller's buffers, where a transfer needs them cut."""

from collections.abc import Iterable, Iterator
from typing import Any

from kvstore.base.arrays import Extents
from kvstore.wire.packed import ProtocolError


class ExtentCursor:
    """Walks through one call's extents, for a transport that moves the payload piece by piece."""

    def __init__(self, extents: Extents, skip_bytes: int = 0) -> None:
        self._extents = extents
        self._ends = extents[:, 1].cumsum()
        self._done_bytes = skip_bytes
        if (extents < 0).any() or (self._ends < 0).any():
            raise ProtocolError("extents lie outside the arena")

    def take(self, size_bytes: int) -> Extents:
        """Returns the extents of the next `size_bytes` of the payload."""
        start, end = self._done_bytes, self._done_bytes + size_bytes
        first, last = self._ends.searchsorted([start + 1, end]).tolist()
        if last == len(self._ends):
            raise ProtocolError("extents end before the payload")
        taken = self._extents[first : last + 1].copy()
        skipped_bytes = start - (self._ends[first] - taken[0, 1])
        taken[0] += skipped_bytes, -skipped_bytes
        taken[-1, 1] -= self._ends[last] - end
        self._done_bytes = end
        return taken


def windows(parts: Iterable[Any], window_bytes: int) -> Iterator[list[Any]]:
    """Regroups flat buffers or tensors into views of `window_bytes`. The last may be smaller."""
    window: list[Any] = []
    room_bytes = window_bytes
    for part in parts:
        while len(part) >= room_bytes:
            yield [*window, part[:room_bytes]]
            part, window, room_bytes = part[room_bytes:], [], window_bytes
        if len(part):
            window.append(part)
            room_bytes -= len(part)
    if window:
        yield window

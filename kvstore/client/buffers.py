"""The blocks of one `get` or `put`, as flat views of the caller's memory."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.transport.contract import ClientEnd
from kvstore.transport.owned import OwnedMemory, batch_of
from kvstore.wire.deadline import Deadline


class Buffers(Protocol):
    """The caller's buffers of one call, as `calls.read` and `calls.write` pass them to a transport.

    `sizes` has each block's bytes. Several threads may use the object at once, for different
    positions.
    """

    sizes: Numbers

    def through(self, end: ClientEnd) -> "Buffers":
        """Returns these buffers in a form that the transport can reach, staged if necessary."""

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]:
        """Yields the bytes of the blocks at `positions`, in batches."""

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        """Yields batches to write those blocks into. Once it is closed, no write is under way."""


class HostBuffers:
    """`Buffers` in host memory, which every transport can use as they are."""

    def __init__(self, parts: list[Any], sizes: Numbers, owner: OwnedMemory | None = None) -> None:
        """`parts` has a view for each block, or one for them all. A connector names their owner."""
        self._owner = owner
        self._parts = parts
        self.sizes = sizes

    def through(self, end: ClientEnd) -> Buffers:
        return self

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]:
        yield batch_of(select_parts(self._parts, self.sizes, positions), self._owner)

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        yield from self.to_send(positions)


class JoinedBuffers:
    """`Buffers` for a `put` whose blocks lie in several of a connector's staging buffers."""

    def __init__(self, parts: list[HostBuffers]) -> None:
        self._parts = parts
        self.sizes = np.concatenate([part.sizes for part in parts])

    def through(self, end: ClientEnd) -> Buffers:
        return self

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]:
        for part in self._parts:
            count = len(part.sizes)
            if len(own := positions[(positions >= 0) & (positions < count)]):
                yield from part.to_send(own)
            positions = positions - count

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        raise TypeError("joined buffers can only be sent")


@dataclass
class StreamedBuffers:
    """`Buffers` for a `get` that a connector consumes window by window, with no room for it all.

    `fill` yields a window for the next few of the given positions, and uses the window's bytes when
    it is resumed. They are right only if the `get` counts them. Each byte that arrives moves the
    call's deadline `s_per_byte` later, so the call lasts as long as it keeps that pace.
    """

    sizes: Numbers
    fill: Callable[[Numbers, ClientEnd], Generator[list[Any], None, None]]
    s_per_byte: float
    deadline: Deadline | None = None
    end: ClientEnd | None = None

    def pacing(self, deadline: Deadline) -> Buffers:
        deadline.credit_s = self.s_per_byte * int(self.sizes.sum())
        return replace(self, deadline=deadline)

    def through(self, end: ClientEnd) -> Buffers:
        return replace(self, end=end)

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]:
        raise TypeError("streamed buffers can only be filled")

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        assert self.end
        assert self.deadline
        with closing(self.fill(positions, self.end)) as windows:
            for window in windows:
                yield window
                self.deadline.earn(self.s_per_byte * sum(map(len, window)))


def select_parts(parts: list[Any], sizes: Numbers, positions: Numbers) -> list[Any]:
    """Returns views of the blocks at ascending `positions`, merging neighbours where it can."""
    if len(positions) == len(sizes):
        return parts
    if len(parts) == len(sizes):
        return [parts[position] for position in positions.tolist()]
    runs = np.split(positions, (np.diff(positions) != 1).nonzero()[0] + 1)
    return [parts[0][run[0] * sizes[0] : (run[-1] + 1) * sizes[0]] for run in runs]

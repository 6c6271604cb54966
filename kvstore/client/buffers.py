"""The blocks of one `get` or `put`, as flat views of the caller's memory."""

from collections.abc import Generator
from typing import Any, Protocol

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.transport.contract import ClientEnd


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

    def __init__(self, parts: list[Any], sizes: Numbers) -> None:
        """`parts` has a view for each block, or one for them all."""
        self._parts = parts
        self.sizes = sizes

    def through(self, end: ClientEnd) -> Buffers:
        return self

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]:
        yield select_parts(self._parts, self.sizes, positions)

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        yield from self.to_send(positions)


def select_parts(parts: list[Any], sizes: Numbers, positions: Numbers) -> list[Any]:
    """Returns views of the blocks at ascending `positions`, merging neighbours where it can."""
    if len(positions) == len(sizes):
        return parts
    if len(parts) == len(sizes):
        return [parts[position] for position in positions.tolist()]
    runs = np.split(positions, (np.diff(positions) != 1).nonzero()[0] + 1)
    return [parts[0][run[0] * sizes[0] : (run[-1] + 1) * sizes[0]] for run in runs]

"""A caller's bytes, arrays and tensors as flat views of their memory, checked and not copied."""

from collections.abc import Generator
from typing import Any, Protocol

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.transport.contract import ClientEnd


class Buffers(Protocol):
    sizes: Numbers

    def through(self, end: ClientEnd) -> "Buffers":
        """The same, in the form that this end takes."""

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]: ...

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        """Once it has ended or is closed, nothing writes into the buffers."""


class HostBuffers:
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
    """The bytes of the blocks at ascending `positions`, with neighbours in one part if they can."""
    if len(positions) == len(sizes):
        return parts
    if len(parts) == len(sizes):
        return [parts[position] for position in positions.tolist()]
    runs = np.split(positions, (np.diff(positions) != 1).nonzero()[0] + 1)
    return [parts[0][run[0] * sizes[0] : (run[-1] + 1) * sizes[0]] for run in runs]

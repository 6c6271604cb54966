"""Helpers for bytes that are scattered over several memoryviews."""

from collections.abc import Iterable, Iterator

import numpy as np

from kvstore.base.arrays import Extents
from kvstore.transport import _copy

# What direct I/O aligns to. It suits drives of 512-byte and of 4 KiB sectors.
PAGE_BYTES = 4096

Views = list[memoryview]


def paged(size_bytes: int) -> int:
    return (size_bytes + PAGE_BYTES - 1) & -PAGE_BYTES


def page_buffer(size_bytes: int) -> memoryview:
    """Returns a zeroed buffer that starts on a page boundary."""
    memory = np.zeros(size_bytes + PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % PAGE_BYTES
    return memory[start : start + size_bytes].data


def is_whole_pages(view: memoryview) -> bool:
    return not (len(view) % PAGE_BYTES or np.frombuffer(view, np.uint8).ctypes.data % PAGE_BYTES)


def at(arena: memoryview, extents: Extents) -> Views:
    return [arena[offset : offset + size_bytes] for offset, size_bytes in extents.tolist()]


def length(views: Views) -> int:
    return sum(map(len, views))


def split(views: Iterable[memoryview], sizes: Iterable[int]) -> Iterator[Views]:
    """The same bytes in groups of the given sizes. The last group may fall short."""
    views, rest = iter(views), memoryview(b"")
    for size_bytes in sizes:
        group = []
        while size_bytes and len(rest := rest if len(rest) else next(views, rest)):
            group.append(rest[:size_bytes])
            rest = rest[size_bytes:]
            size_bytes -= len(group[-1])
        if not group:
            return
        yield group


def gather(views: Views, whole: memoryview) -> None:
    _copy.copy(whole, np.array([[0, len(whole)]]), 0, views, True, 1, np.inf)


def scatter(whole: memoryview, views: Views) -> None:
    _copy.copy(whole, np.array([[0, len(whole)]]), 0, views, False, 1, np.inf)

"""Files read and written past the page cache, wherever the filesystem allows that."""

import errno
import os
import threading
from itertools import repeat
from pathlib import Path
from typing import Self

from kvstore.store import views as v
from kvstore.store.views import PAGE_BYTES, Views

_BOUNCE_BYTES = 1 << 20
_VIEWS_PER_CALL = 1024  # IOV_MAX
_MAX_BYTES_PER_CALL = (1 << 31) - PAGE_BYTES


class _BounceBuffer(threading.local):
    """Each thread's page-aligned buffer, for I/O on memory that is not aligned itself."""

    def __init__(self) -> None:
        self.buffer = v.page_buffer(_BOUNCE_BYTES + PAGE_BYTES)


_bounce = _BounceBuffer()


class DirectFile:
    """A file of a lower tier, opened with O_DIRECT if its filesystem allows that.

    Whole pages move straight between the drive and the caller's memory, and anything else goes
    through a bounce buffer. Every call names its offset, so threads need no lock to use one file.
    """

    def __init__(self, path: Path, flags: int = os.O_RDONLY, mode: int = 0o600) -> None:
        self.direct = True
        try:
            self._descriptor = os.open(path, flags | os.O_DIRECT, mode)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.direct = False
            self._descriptor = os.open(path, flags, mode)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self, offset: int, views: Views) -> None:
        """What lies past the file's end is left unfilled, or filled with anything."""
        if self._moves_in_place(offset, views):
            os.preadv(self._descriptor, views, offset)
            return
        for group in v.split(views, repeat(_BOUNCE_BYTES)):
            skip_bytes, size_bytes = offset % PAGE_BYTES, v.length(group)
            pages = _bounce.buffer[: v.paged(skip_bytes + size_bytes)]
            read_bytes = os.preadv(self._descriptor, [pages], offset - skip_bytes)
            pages[read_bytes:] = bytes(len(pages) - read_bytes)  # never the bytes of another read
            v.scatter(pages[skip_bytes:], group)
            offset += size_bytes

    def write(self, offset: int, views: Views) -> None:
        """`offset` and the total length must be whole pages."""
        if self._moves_in_place(offset, views):
            self._write(offset, views)
            return
        for group in v.split(views, repeat(_BOUNCE_BYTES)):
            pages = _bounce.buffer[: v.length(group)]
            v.gather(group, pages)
            self._write(offset, [pages])
            offset += len(pages)

    def allocate(self, size_bytes: int) -> None:
        """Reserves the file's space, so that writes run in parallel and never lack room."""
        os.ftruncate(self._descriptor, size_bytes)
        try:
            os.posix_fallocate(self._descriptor, 0, size_bytes)
        except OSError as error:
            # EBADF comes from glibc's emulation of fallocate, which cannot read a write-only file.
            if error.errno not in (errno.EBADF, errno.EINVAL, errno.EOPNOTSUPP):
                raise

    def finish(self, size_bytes: int) -> None:
        """Ends the file there, and leaves none of it in the page cache.

        The drive's own cache is not flushed: that stalls every other write, and checksums tell
        what a power cut has lost.
        """
        os.ftruncate(self._descriptor, size_bytes)
        if not self.direct:
            os.fdatasync(self._descriptor)
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _write(self, offset: int, views: Views) -> None:
        if os.pwritev(self._descriptor, views, offset) < v.length(views):
            raise OSError(errno.ENOSPC, "a write was cut short")

    def _moves_in_place(self, offset: int, views: Views) -> bool:
        if len(views) > _VIEWS_PER_CALL or v.length(views) > _MAX_BYTES_PER_CALL:
            return False
        return not self.direct or (not offset % PAGE_BYTES and all(map(v.is_whole_pages, views)))


def write_zeros(path: Path, places: list[tuple[int, int]]) -> None:
    """Overwrites parts of a file, each given by its offset and size. They need not be pages."""
    zeros = memoryview(bytes(_BOUNCE_BYTES))
    with path.open("r+b") as file:
        for offset, size_bytes in places:
            file.seek(offset)
            for done in range(0, size_bytes, len(zeros)):
                file.write(zeros[: size_bytes - done])
        file.flush()
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

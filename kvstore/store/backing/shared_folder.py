"""Segments as files of a shared filesystem. It needs an atomic rename, and no locks."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvstore.store.direct_io import DirectFile
from kvstore.store.segment import NAME
from kvstore.store.views import Views

_PARTIAL = ".partial"
_ABANDONED_S = 3600


class SharedFolder:
    """The `ObjectStore` for a file:// URL. A write is renamed into place, so it needs no lock."""

    lists_in_order = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._made = False

    def now_ms(self) -> float:
        """A file server dates a folder that is touched by its own clock."""
        self._make()
        try:
            os.utime(self._path)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            return time.time() * 1000  # We cannot delete anything here either.
        return self._path.stat().st_mtime * 1000

    def names(self, after: str) -> Iterator[tuple[str, int]]:
        now_s = self.now_ms() / 1000
        with os.scandir(self._path) as entries:
            for entry in entries:
                if entry.name <= after or not NAME.fullmatch(entry.name.removesuffix(_PARTIAL)):
                    continue
                # Another shard may have deleted it just now.
                with suppress(FileNotFoundError), _stale_as_missing():
                    if not entry.is_file():
                        continue
                    if not entry.name.endswith(_PARTIAL):
                        yield entry.name, entry.stat().st_size
                    elif now_s - entry.stat().st_mtime > _ABANDONED_S:
                        os.unlink(entry.path)

    def read(self, name: str, offset: int, views: Views) -> None:
        with _stale_as_missing(), DirectFile(self._path / name) as file:
            file.read(offset, views)

    def write(self, name: str, content: memoryview) -> None:
        partial = self._path / (name + _PARTIAL)
        try:
            # Other shards may run as other users of one group.
            with DirectFile(partial, os.O_WRONLY | os.O_CREAT, 0o660) as file:
                file.write(0, [content])
                file.finish(len(content))
            partial.rename(self._path / name)
        except OSError:
            partial.unlink(missing_ok=True)
            raise

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), _stale_as_missing():
            (self._path / name).unlink()

    def _make(self) -> None:
        """Makes the folder only once, because later a missing one is more likely a lost mount."""
        if not self._made:
            try:
                self._path.mkdir(parents=True, exist_ok=True)
            except (NotADirectoryError, FileExistsError) as error:
                raise PermissionError(str(error)) from None
            self._made = True


@contextmanager
def _stale_as_missing() -> Iterator[None]:
    """NFS says ESTALE of a file that another host has deleted."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ESTALE:
            raise FileNotFoundError(str(error)) from None
        raise

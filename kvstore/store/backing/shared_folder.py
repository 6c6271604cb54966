"""Segments as files of a shared filesystem. It needs an atomic rename, and no locks."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvstore.store.direct_io import DirectFile
from kvstore.store.segment import NAME
from kvstore.store.views import Views

_PARTIAL = ".partial"
_ABANDONED_S = 3600


class SharedFolder:
    """The `ObjectStore` for a file:// URL. A write is renamed into place, so it needs no lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._made = False

    def names(self, after: str) -> Iterator[tuple[str, int]]:
        if not self._made:
            # Only once: later, a missing folder is more likely a mount that has gone.
            try:
                self._path.mkdir(parents=True, exist_ok=True)
            except (NotADirectoryError, FileExistsError) as error:
                raise PermissionError(str(error)) from None
            self._made = True
        with os.scandir(self._path) as entries:
            for entry in entries:
                if entry.name <= after or not NAME.fullmatch(entry.name.removesuffix(_PARTIAL)):
                    continue
                if not entry.is_file():
                    continue
                with suppress(FileNotFoundError):  # another shard deleted it just now
                    if not entry.name.endswith(_PARTIAL):
                        yield entry.name, entry.stat().st_size
                    elif time.time() - entry.stat().st_mtime > _ABANDONED_S:
                        os.unlink(entry.path)

    def read(self, name: str, offset: int, views: Views) -> None:
        with DirectFile(self._path / name) as file:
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
        (self._path / name).unlink(missing_ok=True)

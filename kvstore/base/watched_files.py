"""Settings that follow the files they were read from."""

import logging
import os
import stat
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

# A file that changed more recently than this may still be being written.
_SETTLE_NS = 500_000_000
_log = logging.getLogger("kvstore")


class WatchedFiles(Generic[T]):
    """Keeps what `read` last made of some files, and reads them again when they have changed.

    Only the first read raises. After that, bad files leave `value` as it was and log one line.
    There is no lock, because a race costs only one extra read.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str] | None], read: Callable[[], T]):
        self._paths = [os.fspath(path) for path in paths if path]
        self._read = read
        self._seen = self._versions()
        self.value = read()

    def refresh(self) -> T:
        """Returns the newest good value. It may wait for a drive, unlike `value`."""
        versions, now_ns = self._versions(), time.time_ns()
        if versions == self._seen or any(abs(now_ns - at) < _SETTLE_NS for _, at in versions):
            return self.value
        self._seen = versions
        try:
            value = self._read()
        except (OSError, ValueError) as error:
            _log.warning("%s. What was read before stays in use", error)
        else:
            if self._versions() == versions:
                self.value = value
                _log.info("read %s again", ", ".join(self._paths))
        return self.value

    def _versions(self) -> list[tuple[int, int]]:
        return [_version(path) for path in self._paths]


def _version(path: str) -> tuple[int, int]:
    """Returns the inode and the time of its last change, which no copying tool can set back."""
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    # A pipe can be read only once.
    return (status.st_ino, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else (0, 0)

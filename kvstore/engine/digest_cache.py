"""Lets one user's processes on a host compute a slow digest once between them."""

import fcntl
import logging
import os
import stat
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path

_log = logging.getLogger("kvstore.engine")

_MAX_STALL_S = 30.0
_MAX_WAIT_S = 3600.0
_POLL_S = 0.05
_MAX_ENTRIES = 1024
_RECORD = struct.Struct("<q32s")  # When hashing began, and the digest. A checksum follows.


class DigestEntry:
    """One key's place in the cache, which this process has locked.

    Where the cache cannot be used, the entry has no file: it is empty and forgets every write.
    """

    def __init__(self, key: bytes, descriptor: int | None) -> None:
        self._key = key
        self._descriptor = descriptor

    def read(self, not_before_ns: int) -> str | None:
        """The digest, if it is intact and its hashing began at `not_before_ns` or later."""
        if self._descriptor is None:
            return None
        try:
            content = os.pread(self._descriptor, _RECORD.size + sha256().digest_size, 0)
        except OSError:
            return None
        record, checksum = content[: _RECORD.size], content[_RECORD.size :]
        if checksum != sha256(self._key + record).digest():
            return None
        began_ns, digest = _RECORD.unpack(record)
        return digest.hex() if not_before_ns <= began_ns <= time.time_ns() else None

    def write(self, digest: str, began_ns: int) -> None:
        if self._descriptor is not None:
            record = _RECORD.pack(began_ns, bytes.fromhex(digest))
            with suppress(OSError):
                os.pwrite(self._descriptor, record + sha256(self._key + record).digest(), 0)

    def report_progress(self) -> None:
        """Keeps the other processes waiting. They give up on a holder that has stalled."""
        if self._descriptor is not None:
            with suppress(OSError):
                os.utime(self._descriptor)


@contextmanager
def locked_entry(key: bytes) -> Iterator[DigestEntry]:
    """Waits for any process that holds the entry. Trouble with the cache gives an empty entry."""
    with ExitStack() as stack:
        try:
            # Device and inode numbers, which keys contain, mean nothing after a reboot.
            key += Path("/proc/sys/kernel/random/boot_id").read_bytes()
            folder = Path(tempfile.gettempdir(), f"kvstore-digests-{os.geteuid()}")
            folder.mkdir(mode=0o700, exist_ok=True)
            parent = stack.enter_context(_open_private(str(folder), os.O_DIRECTORY))
            _remove_oldest(parent)
            name = sha256(key).hexdigest()
            descriptor = stack.enter_context(_open_private(name, os.O_RDWR | os.O_CREAT, parent))
            _lock(descriptor)
            # Closing would leave the lock with any child that was forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            entry = DigestEntry(key, descriptor)
        except OSError as error:
            _log.warning("this process hashes the weights by itself: %s", error)
            entry = DigestEntry(key, None)
        yield entry


@contextmanager
def _open_private(name: str, flags: int, parent: int | None = None) -> Iterator[int]:
    """Checks what was opened and not its path, which another user could swap."""
    descriptor = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=parent)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"another user can write to {name}")
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    started_s = progressed_s = time.monotonic()
    touched_ns = None
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        now_s = time.monotonic()
        if (seen_ns := os.fstat(descriptor).st_mtime_ns) != touched_ns:
            touched_ns, progressed_s = seen_ns, now_s
        if now_s - progressed_s > _MAX_STALL_S or now_s - started_s > _MAX_WAIT_S:
            raise TimeoutError(f"another process has not finished in {now_s - started_s:.0f} s")
        time.sleep(_POLL_S)


def _remove_oldest(folder: int) -> None:
    names = os.listdir(folder)
    if len(names) > _MAX_ENTRIES:
        with suppress(OSError):  # Another process may be removing them too.
            names.sort(key=lambda name: os.lstat(name, dir_fd=folder).st_mtime_ns)
            for name in names[: len(names) - _MAX_ENTRIES // 2]:
                os.unlink(name, dir_fd=folder)

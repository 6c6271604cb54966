"""A drive's folder: the checks that it belongs to this shard alone, and its ledger."""

import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_intdigest

from kvstore.base.limits import MAX_BLOCKS
from kvstore.store.direct_io import DirectFile
from kvstore.store.segment import FORMAT, NAME, Segment

METADATA_FILE = "kvstore-memo"
_MARKER_PREFIX = "kvstore-format-"
_LEDGER = "kvstore-ledger"
_SPARE = "kvstore-spare"
_ROW = struct.Struct("<QQQ")
_MAX_LEDGER_BYTES = 64 << 20


class DriveFolder:
    """One --disk folder, which a file lock keeps other shards out of until it is closed.

    `Drive` keeps its segments here. Only files with kvstore's own names are ever written or
    deleted.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.spare = path, path / _SPARE
        path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._check_owner(set(os.listdir(path)))
            with DirectFile(path / f"{_MARKER_PREFIX}{FORMAT}", os.O_RDONLY | os.O_CREAT) as marker:
                self.direct = marker.direct
            self.spare.unlink(missing_ok=True)
            self.ledger = Ledger(path / _LEDGER)
        except BaseException as error:
            os.close(self._lock)
            if isinstance(error, BlockingIOError):
                raise ValueError(
                    f"{path} is in use by another shard, or named twice: give each its own folder"
                ) from None
            raise
        room = os.statvfs(path)
        self.filesystem_bytes = room.f_blocks * room.f_frsize

    def segments(self) -> dict[str, int]:
        """Returns the size of each segment by name, oldest first."""
        with os.scandir(self.path) as entries:
            ours = (each for each in entries if NAME.fullmatch(each.name) and each.is_file())
            return dict(sorted((each.name, each.stat().st_size) for each in ours))

    def close(self) -> None:
        self.ledger.close()
        os.close(self._lock)

    def _check_owner(self, names: set[str]) -> None:
        markers = {name for name in names if name.startswith(_MARKER_PREFIX)}
        formats = {name.removeprefix(_MARKER_PREFIX) for name in markers}
        if unknown := formats - set(map(str, range(1, FORMAT + 1))):
            raise ValueError(
                f"{self.path} has format {max(unknown)!r}, and this release reads formats up to "
                f"{FORMAT}: upgrade kvstore, or give --disk another folder"
            )
        strangers = {name for name in names if not NAME.fullmatch(name)}
        strangers -= {METADATA_FILE, _LEDGER, _SPARE, "lost+found"}
        if strangers and not markers:
            raise ValueError(
                f"{self.path} holds {min(strangers)!r}, so it is not a kvstore folder: "
                "give --disk an empty or new one"
            )


class Ledger:
    """A small file with the number of blocks in each segment, and the spent write budget.

    It lets a restart count the blocks of a segment that was cut short or deleted. No block depends
    on it, so its errors are ignored. `Drive` calls it under its own lock.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        content = b""
        with suppress(OSError):
            content = os.pread(self._descriptor, min(path.stat().st_size, _MAX_LEDGER_BYTES), 0)
        rows = [
            (first, second) if check == _check(first, second) else (0, 0)
            for first, second, check in _ROW.iter_unpack(
                content[: len(content) - len(content) % _ROW.size]
            )
        ]
        self.spent = rows[0] if rows else (0, 0)
        self.blocks_by_nonce = {nonce: n for nonce, n in rows[1:] if nonce and n <= MAX_BLOCKS}
        self._row_by_nonce: dict[int, int] = {}
        self._spare_rows: list[int] = []

    def restart(self) -> None:
        """Forgets the segments that it listed."""
        with suppress(OSError):
            os.ftruncate(self._descriptor, _ROW.size)

    def note_spent(self, spent_bytes: int, spent_at: float) -> None:
        self._write(0, spent_bytes, int(spent_at))

    def note_blocks(self, segment: Segment, blocks: int) -> None:
        rows, spare = self._row_by_nonce, self._spare_rows
        if segment.nonce not in rows:
            rows[segment.nonce] = spare.pop() if spare else len(rows) + 1
        self._write(rows[segment.nonce], segment.nonce, blocks)

    def remove(self, segment: Segment) -> None:
        if row := self._row_by_nonce.pop(segment.nonce, 0):
            self._write(row, 0, 0)
            self._spare_rows.append(row)

    def close(self) -> None:
        os.close(self._descriptor)

    def _write(self, row: int, first: int, second: int) -> None:
        with suppress(OSError):
            packed = _ROW.pack(first, second, _check(first, second))
            os.pwrite(self._descriptor, packed, row * _ROW.size)


def _check(first: int, second: int) -> int:
    return xxh3_64_intdigest(struct.pack("<QQ", first, second))

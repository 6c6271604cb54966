"""One drive's log: appends to the open segment, seals it, and stays within its size."""

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from kvstore.base.throttled_log import ThrottledLog
from kvstore.store import segment as seg
from kvstore.store.direct_io import DirectFile, write_zeros
from kvstore.store.disk.folder import DriveFolder
from kvstore.store.disk.ranking import RankedCatalogue
from kvstore.store.disk.write_budget import WriteBudget
from kvstore.store.lower_tier import TierCounters
from kvstore.store.segment import HEADER, Headers, Segment
from kvstore.store.views import PAGE_BYTES, Views, paged
from kvstore.wire import shard_pb2 as pb

_SEGMENTS_PER_DRIVE = 64
# After a crash the open segment must be read whole, so its size is limited.
_MAX_SEGMENT_BYTES = 256 << 20
# Lookups wait while a segment's headers are sorted, to seal it or to reclaim it.
_MAX_SEGMENT_BLOCKS = 1 << 14
# The ledger and the directory itself are allowed this much, plus a page for each segment.
_OVERHEAD_BYTES = 4 * PAGE_BYTES
# Room that only a reclaim may use, to move blocks into.
_RESERVED_SEGMENTS = 2
_ROOM_WAIT_S = 5.0
_PAUSE_S = 1.0
_FULL_FOR_S = 60.0
# Mixed-use NVMe drives are rated for this many writes of their whole size a day.
_DRIVE_WRITES_PER_DAY = 3


@dataclass(eq=False)
class DiskSegment(Segment):
    """A `Segment` that is a file in one drive's folder."""

    drive: "Drive" = field(kw_only=True)

    def read(self, offset: int, views: Views) -> None:
        # Opened for each read, so that a deleted file is noticed and frees its space at once.
        with DirectFile(self.drive.folder.path / self.name) as file:
            file.read(offset, views)


@dataclass(eq=False)
class _OpenSegment:
    """A segment that is still being appended to. It is sealed when its last reference goes."""

    segment: DiskSegment
    file: DirectFile
    end: int = 0
    allocated_blocks: int = 0
    written_blocks: int = 0
    batches: list[Headers] = field(default_factory=list)
    # Each write under way holds a reference, and so does the drive while it appends here.
    references: int = 1


class NoRoomError(Exception):
    """The drive could not free enough space for a write in time. `DiskTier` drops that write."""


class Drive:
    """The log of segments in one --disk folder, kept within its size and write budget.

    `DiskTier` appends from several writer threads, and reclaims sealed segments from one more. The
    condition `_changed` guards the open, sealed and condemned segments, the used bytes and the
    ledger. A write takes its offset under that lock, and writes its payload outside it.
    """

    def __init__(
        self,
        folder: DriveFolder,
        capacity_bytes: int,
        bytes_per_day: int | None,
        budget_fraction: float,
        budget_clock: Callable[[], float],
        catalogue: RankedCatalogue,
        counts: TierCounters,
    ) -> None:
        self.folder = folder
        self.capacity_bytes = min(capacity_bytes, folder.filesystem_bytes or capacity_bytes)
        self.segment_bytes = min(
            paged(self.capacity_bytes // _SEGMENTS_PER_DRIVE), _MAX_SEGMENT_BYTES
        )
        rated_bytes = _DRIVE_WRITES_PER_DAY * max(folder.filesystem_bytes, capacity_bytes)
        daily_bytes = int((bytes_per_day or rated_bytes) * budget_fraction)
        spent_bytes, spent_at = folder.ledger.spent
        self.budget = WriteBudget(daily_bytes, spent_bytes, spent_at, budget_clock)
        self.used_bytes = _OVERHEAD_BYTES
        self._catalogue = catalogue
        self._counts = counts
        self._log = ThrottledLog("kvstore.shard")
        self._changed = threading.Condition()
        self._sealed: dict[str, DiskSegment] = {}
        self._condemned: set[DiskSegment] = set()  # until they are deleted
        self._expiring: set[DiskSegment] = set()
        self._open: _OpenSegment | None = None
        self._wanted_bytes = self._io_errors = self._full_at_bytes = 0
        self._paused_until = self._full_until = 0.0
        self._closed = False
        # A reclaimed file becomes the next segment, as blocks that a filesystem has handed out
        # once are faster to write. Its room counts as free.
        self._has_spare = False

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def adopt(self, segment: DiskSegment, headers: Headers) -> None:
        """Takes over a segment that an earlier run left, during recovery."""
        self._sealed[segment.name] = segment
        self.used_bytes += segment.size_bytes + PAGE_BYTES
        if segment.condemned:
            self._condemned.add(segment)
        self._note_expiring(segment, headers)
        self.folder.ledger.note_blocks(segment, len(headers))

    def append(
        self, headers: Headers, blocks: list[Views], intact: Callable[[], bool], moving: bool
    ) -> bool:
        """Appends a batch, and returns whether its memory was still intact afterwards.

        `moving` marks a reclaim's write, which may use the reserved room. Raises NoRoomError or
        OSError.
        """
        target, offset = self._allocate(headers, moving)
        try:
            self._catalogue.announce(target.segment, headers)
            batch = seg.pack_batch(headers, blocks, target.segment, offset)
            try:
                target.file.write(offset, batch)
            finally:
                self._note_expiring(target.segment, headers)
            if not intact():
                return False
            with self._changed:
                target.batches.append(headers)
                target.written_blocks += len(headers)
                if not target.segment.dropped:
                    self.folder.ledger.note_blocks(target.segment, target.written_blocks)
            self._catalogue.add(target.segment, headers)
            return True
        except OSError:
            self._retire(target)
            raise
        finally:
            if target.segment.condemned:
                self.condemn(target.segment)
            self._drop_reference(target)

    @property
    def erasing(self) -> bool:
        return bool(self._condemned)

    def condemn(self, segment: DiskSegment) -> None:
        """Has a segment sealed if it is open, and then reclaimed before any other."""
        with self._changed:
            if segment.dropped:
                return
            self._condemned.add(segment)
            self._changed.notify_all()
            target = self._open
        if target and target.segment is segment:
            self._retire(target)

    def drop_leftovers(self) -> None:
        """Erases what reused files still have of their earlier segments, after a purge."""
        with self._changed:
            target, self._has_spare = self._open, False
            with suppress(OSError):
                self.folder.spare.unlink()
        if target:
            self._retire(target)

    def erase_expired(self, now_ms: int) -> None:
        """Overwrites the payload of expired records, which is far less work than a reclaim."""
        for segment in list(self._expiring):
            with self._changed:
                headers = np.concatenate(segment.expiring)
                due = headers["expires_at_ms"] <= now_ms
                segment.expiring = [headers[~due]]
                if self._closed or not (due.any() or segment.dropped):
                    continue
                if segment.dropped or due.all():
                    self._expiring.discard(segment)
                self._spend(int(seg.sizes_of(headers)[due].sum()))
            try:
                if not segment.dropped:
                    places = headers[due][["offset", "size"]].tolist()
                    write_zeros(self.folder.path / segment.name, places)
            except OSError as error:
                if not segment.dropped:
                    self.note_error("erase expired blocks", error)
                    segment.condemned = True
                    self.condemn(segment)

    def next_to_reclaim(self, too_many_blocks: Callable[[], bool]) -> DiskSegment | None:
        """Waits for a segment that must be reclaimed. Returns None once the drive is closed."""

        def is_due() -> bool:
            wanted_bytes = max(self._wanted_bytes, self.segment_bytes + PAGE_BYTES)
            short = self._room_bytes(moving=False) < wanted_bytes or too_many_blocks()
            return bool(self._closed or (short and self._sealed) or next_condemned())

        def next_condemned() -> DiskSegment | None:
            return next((each for each in self._condemned if each.name in self._sealed), None)

        with self._changed:
            self._changed.wait_for(is_due)
            if self._closed:
                return None
            if condemned := next_condemned():
                return condemned
            sealed = list(self._sealed.values())
        cheapest = self._catalogue.cheapest(sealed)
        assert isinstance(cheapest, DiskSegment)
        return cheapest

    def delete(self, segment: DiskSegment, recycle: bool = False) -> int:
        """Deletes a segment, and returns how many blocks went with it."""
        with self._changed:
            if segment.dropped:
                return 0
            count = self._catalogue.drop(segment)
            self.folder.ledger.remove(segment)
            was_sealed = self._sealed.pop(segment.name, None)
            target = self._open
        if was_sealed:
            must_go = segment.condemned or segment.expiring
            self._unlink(segment, recycle and not (self._has_spare or must_go))
        elif target and target.segment is segment:
            self._retire(target)
        return count

    def note_error(self, doing: str, error: OSError, pause: bool = False) -> None:
        self._io_errors += 1
        self._counts.add(io_errors=1)
        self._log.warn(doing, f"cannot {doing} in {self.folder.path}: {error}")
        if pause:
            self._paused_until = time.monotonic() + _PAUSE_S

    def status(self) -> pb.DriveStatus:
        return pb.DriveStatus(
            folder=os.fsencode(self.folder.path).decode(errors="replace"),
            capacity_bytes=self.capacity_bytes,
            used_bytes=self.used_bytes,
            direct_io=self.folder.direct,
            budget_bytes_per_day=self.budget.bytes_per_day,
            budget_left_bytes=self.budget.left_bytes,
            io_errors=self._io_errors,
        )

    def close(self) -> None:
        with self._changed:
            self._closed, target = True, self._open
            self._changed.notify_all()
        if target:
            self._retire(target)

    def _note_expiring(self, segment: DiskSegment, headers: Headers) -> None:
        if len(expiring := headers[headers["expires_at_ms"] != 0]):
            with self._changed:
                segment.expiring.append(expiring)
                self._expiring.add(segment)

    def _allocate(self, headers: Headers, moving: bool) -> tuple[_OpenSegment, int]:
        size_bytes = seg.batch_bytes(headers)
        file_bytes = max(self.segment_bytes, size_bytes + seg.index_bytes(len(headers)))
        give_up_at = time.monotonic() + (0 if moving else _ROOM_WAIT_S)
        full = None
        try:
            with self._changed:
                while not (self._open and _fits(self._open, size_bytes, len(headers))):
                    if self._closed or file_bytes > self.capacity_bytes // 2:
                        raise NoRoomError
                    if self._room_bytes(moving) >= file_bytes + PAGE_BYTES:
                        if begun := self._begin(file_bytes):
                            full, self._open = self._open, begun
                        continue
                    self._wanted_bytes = max(self._wanted_bytes, file_bytes + PAGE_BYTES)
                    self._changed.notify_all()
                    if not self._changed.wait(max(give_up_at - time.monotonic(), 0)):
                        self._wanted_bytes = 0
                        raise NoRoomError
                target, offset = self._open, self._open.end
                target.end += size_bytes
                target.allocated_blocks += len(headers)
                target.references += 1
                self._spend(size_bytes)
                return target, offset
        finally:
            if full:
                self._drop_reference(full)

    def _begin(self, file_bytes: int) -> _OpenSegment | None:
        """Opens a new segment. If the filesystem is full, it shrinks the log and returns None."""
        segment = DiskSegment(seg.new_name(time.time_ns() // 1000), file_bytes, drive=self)
        path = self.folder.path / segment.name
        if self._has_spare:
            self._has_spare = False
            with suppress(FileNotFoundError):
                self.folder.spare.rename(path)
        file = DirectFile(path, os.O_WRONLY | os.O_CREAT)
        try:
            file.allocate(file_bytes)
        except OSError as error:
            file.close()
            path.unlink()
            worth_cycling = self.used_bytes >= 4 * _RESERVED_SEGMENTS * file_bytes
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not worth_cycling:
                raise
            self.note_error("grow", error)
            self._full_at_bytes, self._full_until = self.used_bytes, time.monotonic() + _FULL_FOR_S
            return None
        self.used_bytes += file_bytes + PAGE_BYTES
        self._wanted_bytes = 0
        self._changed.notify_all()
        return _OpenSegment(segment, file)

    def _room_bytes(self, moving: bool) -> int:
        full = time.monotonic() < self._full_until
        reserved_bytes = 0 if moving else _RESERVED_SEGMENTS * (self.segment_bytes + PAGE_BYTES)
        limit_bytes = self._full_at_bytes if full else self.capacity_bytes
        return limit_bytes - self.used_bytes - reserved_bytes

    def _spend(self, size_bytes: int) -> None:
        self.budget.spend(size_bytes)
        self.folder.ledger.note_spent(*self.budget.spent)

    def _retire(self, target: _OpenSegment) -> None:
        """Stops appending to a segment. It is sealed once the writes under way have ended."""
        with self._changed:
            if self._open is not target:
                return
            self._open = None
        self._drop_reference(target)

    def _drop_reference(self, target: _OpenSegment) -> None:
        with self._changed:
            target.references -= 1
            if target.references:
                return
        segment = target.segment
        size_bytes = self._seal(target)
        with self._changed:
            self._spend(seg.index_bytes(target.written_blocks))
            self.used_bytes -= segment.size_bytes - size_bytes
            segment.size_bytes = size_bytes
            self._changed.notify_all()
            if target.batches and not segment.dropped:
                self._sealed[segment.name] = segment
                return
            self._catalogue.drop(segment)
        self._unlink(segment)

    def _seal(self, target: _OpenSegment) -> int:
        """Returns the size of the file."""
        headers = np.concatenate([np.zeros(0, HEADER), *target.batches])
        try:
            with target.file as file:
                return seal(file, target.segment, headers, target.end)
        except OSError as error:
            self.note_error("seal a segment", error)
            return target.segment.size_bytes

    def _unlink(self, segment: DiskSegment, recycle: bool = False) -> None:
        path = self.folder.path / segment.name
        try:
            if recycle:
                path.rename(self.folder.spare)
            else:
                path.unlink()
        except FileNotFoundError:
            recycle = False
        except OSError as error:  # so its space stays taken
            self.note_error("delete a segment", error, pause=True)
            return
        with self._changed:
            self.used_bytes -= segment.size_bytes + PAGE_BYTES
            self._has_spare |= recycle
            self._condemned.discard(segment)
            self._changed.notify_all()


def seal(file: DirectFile, segment: Segment, headers: Headers, end: int) -> int:
    """Ends the file in its index, and returns its size."""
    index = seg.pack_index(headers[headers["offset"].argsort()], segment)
    file.write(end, [index])
    file.finish(end + len(index))
    return end + len(index)


def _fits(target: _OpenSegment, size_bytes: int, blocks: int) -> bool:
    if target.allocated_blocks >= _MAX_SEGMENT_BLOCKS:
        return False
    index_bytes = seg.index_bytes(target.allocated_blocks + blocks)
    return target.end + size_bytes + index_bytes <= target.segment.size_bytes

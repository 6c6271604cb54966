"""The drives as one tier: spreads writes over them, reads back, and reclaims."""

import errno
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

from kvstore.base.arrays import Flags
from kvstore.base.background import keep_running
from kvstore.base.labels import Retention
from kvstore.base.limits import MAX_BLOCKS
from kvstore.base.throttled_log import ThrottledLog
from kvstore.base.units import format_size
from kvstore.eviction.policy import Policy
from kvstore.store import segment as seg
from kvstore.store import views as v
from kvstore.store.catalogue import RecordRun
from kvstore.store.disk.drive import DiskSegment, Drive, NoRoomError
from kvstore.store.disk.folder import DriveFolder
from kvstore.store.disk.ranking import RankedCatalogue
from kvstore.store.disk.recovery import recover
from kvstore.store.disk.spec import DiskSpec
from kvstore.store.lower_tier import TierCounters, WriteOutcome
from kvstore.store.segment import Headers, Segment
from kvstore.store.views import PAGE_BYTES, Views
from kvstore.wire import shard_pb2 as pb

_QUEUE_DEPTH = 8  # reads under way on a drive, and as many writes
_REQUEST_BYTES = 4 << 20
QUEUE_BYTES = _QUEUE_DEPTH * _REQUEST_BYTES
# Reclaims begin at about 95%. Blocks that must evict nothing stop here, which leaves a margin.
_FREE_ROOM_FRACTION = 0.85
# These say that the process is short of something for now, and nothing about the file.
_PASSING_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN)
_RETRY_S = 0.1


class DiskTier:
    """The `LowerTier` on local drives, with one catalogue for them all.

    It recovers earlier segments when it is made, and runs a reclaiming thread for each drive. The
    lock guards only the counts by which a write picks its drive. Each `Drive` has its own lock.
    """

    linger_s = 0.0
    read_bytes = _REQUEST_BYTES
    gap_bytes = 2 * PAGE_BYTES
    readable = True

    def __init__(
        self,
        specs: Sequence[DiskSpec],
        policy: Policy,
        bytes_per_day: int | None = None,
        retention: Retention | None = None,
        budget_fraction: float = 1.0,
        budget_clock: Callable[[], float] = time.time,
    ) -> None:
        """`budget_fraction` is this tenant's fraction of each drive's write budget."""
        self.counts = TierCounters()
        self._retention = retention or Retention()
        self.catalogue = RankedCatalogue(policy, self._retention)
        # The store sets this, to tell a reclaim which blocks are worth writing again.
        self.worth_moving: Callable[[bytes], Flags | bool] = lambda keys: True
        self._drives = [
            Drive(
                folder,
                size,
                bytes_per_day,
                budget_fraction,
                budget_clock,
                self.catalogue,
                self.counts,
            )
            for folder, (_, size) in zip(lock_folders(specs), specs, strict=True)
        ]
        self.readers = self.writers = _QUEUE_DEPTH * len(specs)
        self.write_bytes = min(_REQUEST_BYTES, *(each.segment_bytes // 4 for each in self._drives))
        self._log = ThrottledLog("kvstore.shard")
        self._lock = threading.Lock()
        self._writes: Counter[Drive] = Counter()
        self._promised_bytes: Counter[Drive] = Counter()
        self._load_by_drive = dict.fromkeys(self._drives, 0.0)
        recover(self._drives, self.catalogue, self.counts)
        self._reclaimers = [
            keep_running("reclaim", partial(self._reclaim, drive)) for drive in self._drives
        ]

    @property
    def writable(self) -> bool:
        return any(not each.paused and self._affords(each, PAGE_BYTES) for each in self._drives)

    @property
    def has_free_room(self) -> bool:
        used_bytes = sum(drive.used_bytes for drive in self._drives)
        return used_bytes < _FREE_ROOM_FRACTION * self.capacity_bytes

    @property
    def capacity_bytes(self) -> int:
        return sum(drive.capacity_bytes for drive in self._drives)

    @property
    def folder(self) -> Path:
        """The place for the tenant's small files."""
        return self._drives[0].folder.path

    def budget_bytes(self) -> tuple[int, int]:
        """Returns how much may be written now, and in a day."""
        budgets = [drive.budget for drive in self._drives]
        return sum(each.left_bytes for each in budgets), sum(each.bytes_per_day for each in budgets)

    def wants(self, keys: bytes) -> Flags:
        return self.catalogue.written_before(keys, 0)

    def expect(self, headers: Headers) -> None:
        if self.writable:
            self.catalogue.rank(headers)

    def write(
        self, headers: Headers, blocks: list[Views], intact: Callable[[], bool]
    ) -> WriteOutcome:
        size_bytes = seg.batch_bytes(headers) + seg.index_bytes(len(headers))
        if not (drive := self._pick_drive(size_bytes)):
            if any(self._affords(each, size_bytes) for each in self._drives):
                self.counts.add(dropped_blocks=len(headers))
            else:
                self.counts.add(over_budget_blocks=len(headers))
                self._log.warn("budget", "the disk's write budget is spent, so it drops writes")
            return WriteOutcome.GIVEN_UP
        try:
            headers["checksum"] = seg.checksums(headers, blocks)
            # If the memory is still intact here, the checksums are of the right bytes. So if it is
            # reused during the write, the record fails its checksum, even after a restart.
            whole = intact() and drive.append(headers, blocks, intact, moving=False)
            return WriteOutcome.WRITTEN if whole else WriteOutcome.TRY_AGAIN
        except NoRoomError:
            self._log.warn("room", f"no room in {drive.folder.path} for {format_size(size_bytes)}")
        except OSError as error:
            drive.note_error("write", error, pause=True)
        finally:
            with self._lock:
                self._writes[drive] -= 1
                self._promised_bytes[drive] -= size_bytes
        if any(each is not drive and not each.paused for each in self._drives) and drive.paused:
            return WriteOutcome.TRY_AGAIN
        self.counts.add(dropped_blocks=len(headers))
        return WriteOutcome.GIVEN_UP

    def read(self, run: RecordRun, blocks: list[Views]) -> Flags:
        assert isinstance(run.segment, DiskSegment)
        try:
            return self._read(run.segment, run.headers, blocks)
        except OSError:
            return np.zeros(len(blocks), np.bool_)

    def find(self, keys: bytes) -> None:
        pass

    def sweep(self, purged: bool) -> None:
        self._erase(*self.catalogue.sweep(purged))
        for drive in self._drives:
            drive.erase_expired(self._retention.clock.now_ms())
            if purged:
                drive.drop_leftovers()

    def forget(self, keys: bytes) -> None:
        self._erase(*self.catalogue.forget(keys))

    @property
    def erasing(self) -> bool:
        return any(drive.erasing for drive in self._drives)

    def status(self) -> pb.TierStatus:
        status = self.counts.status(self.catalogue)
        status.drives.extend(drive.status() for drive in self._drives)
        status.name, status.readable, status.writable = "disk", True, self.writable
        status.location = ", ".join(drive.folder for drive in status.drives)
        status.capacity_bytes = sum(drive.capacity_bytes for drive in status.drives)
        status.used_bytes = sum(drive.used_bytes for drive in status.drives)
        return status

    def close(self) -> None:
        for drive, reclaimer in zip(self._drives, self._reclaimers, strict=True):
            drive.close()
            reclaimer.join()
            drive.folder.close()

    def _erase(self, blocks: int, condemned: list[Segment]) -> None:
        self.counts.add(removed_blocks=blocks)
        for segment in condemned:
            assert isinstance(segment, DiskSegment)
            segment.drive.condemn(segment)

    def _affords(self, drive: Drive, size_bytes: int) -> bool:
        return drive.budget.left_bytes - self._promised_bytes[drive] >= size_bytes

    def _pick_drive(self, size_bytes: int) -> Drive | None:
        """Spreads writes in proportion to size, so that all drives keep blocks equally long.

        A drive whose queue is full, such as a stuck one, is picked only if every drive's is.
        """
        with self._lock:
            able = [d for d in self._drives if not d.paused and self._affords(d, size_bytes)]
            if not able:
                return None
            loads = self._load_by_drive
            drive = min(able, key=lambda each: (self._writes[each] >= _QUEUE_DEPTH, loads[each]))
            # A drive that was paused catches up by at most a 64th of its size.
            recent = max(loads.values()) - 1 / 64
            loads[drive] = max(loads[drive], recent) + size_bytes / drive.capacity_bytes
            self._writes[drive] += 1
            self._promised_bytes[drive] += size_bytes
            return drive

    def _read(self, segment: DiskSegment, headers: Headers, blocks: list[Views]) -> Flags:
        """Drops damaged records. Raises OSError for a passing error, and drops none."""
        whole = np.zeros(len(headers), np.bool_)
        try:
            whole = seg.read_run(segment.read, headers, blocks)
        except FileNotFoundError:  # reclaimed just now, or deleted behind our back
            self._note_damage(segment, segment.drive.delete(segment))
        except OSError as error:
            segment.drive.note_error("read", error)
            if error.errno in _PASSING_ERRORS:
                raise
            if half := len(headers) // 2:  # the others should not go with one bad sector
                halves = (slice(half), slice(half, None))
                return np.concatenate([self._read(segment, headers[h], blocks[h]) for h in halves])
        if not whole.all():
            self._note_damage(segment, self.catalogue.drop_damaged(segment, headers[~whole]))
        return whole

    def _note_damage(self, segment: DiskSegment, blocks: int) -> None:
        if blocks:
            self.counts.add(damaged_blocks=blocks)
            path = segment.drive.folder.path / segment.name
            self._log.warn("damage", f"lost {blocks} damaged or missing block(s) of {path}")

    def _reclaim(self, drive: Drive) -> None:
        while segment := drive.next_to_reclaim(lambda: self.catalogue.blocks > MAX_BLOCKS):
            try:
                if self.catalogue.blocks <= MAX_BLOCKS:
                    with suppress(NoRoomError):
                        self._move_live_records(segment)
            except OSError:  # The error will pass, so the segment's blocks are not given up.
                time.sleep(_RETRY_S)
                continue
            self.counts.add(evicted_blocks=drive.delete(segment, recycle=True))

    def _move_live_records(self, segment: DiskSegment) -> None:
        rest = self.catalogue.live_records(segment)
        # Blocks that are pinned, or that only share a segment with purged ones, must not be lost.
        keys = rest["key"].tobytes()
        must_move = self.catalogue.is_kept(keys) | segment.condemned
        self._move(segment, rest[must_move], within_budget=False)
        self._move(segment, rest[~must_move & self.worth_moving(keys)], within_budget=True)

    def _move(self, segment: DiskSegment, rest: Headers, within_budget: bool) -> None:
        drive = segment.drive
        while len(rest) and not drive.paused:
            sizes = seg.sizes_of(rest)
            count = max(int(sizes.cumsum().searchsorted(self.write_bytes, "right")), 1)
            headers, rest, sizes = rest[:count], rest[count:], sizes[:count]
            if within_budget and not self._affords(drive, seg.batch_bytes(headers) + PAGE_BYTES):
                return
            blocks = list(v.split([v.page_buffer(int(sizes.sum()))], sizes.tolist()))
            whole = np.zeros(count, np.bool_)
            first = 0
            while first < count:
                run = slice(first, first := first + seg.run_length(headers[first:], self.gap_bytes))
                whole[run] = self._read(segment, headers[run], blocks[run])
            if whole.any():
                blocks = [blocks[index] for index in whole.nonzero()[0]]
                try:
                    drive.append(headers[whole], blocks, lambda: True, moving=True)
                except OSError as error:
                    is_passing = error.errno in _PASSING_ERRORS
                    drive.note_error("write", error, pause=not is_passing)
                    if is_passing:
                        raise
                else:
                    self.counts.add(moved_bytes=int(sizes[whole].sum()))


def lock_folders(specs: Sequence[DiskSpec]) -> list[DriveFolder]:
    folders = []
    with ExitStack() as on_failure:
        for spec in specs:
            try:
                folders.append(DriveFolder(spec.folder))
            except OSError as error:
                raise OSError(f"cannot use {spec.folder} for --disk: {error.strerror}") from None
            on_failure.callback(folders[-1].close)
        on_failure.pop_all()
    return folders

"""A warm start: what earlier runs left on the drives goes back into the catalogue."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from kvstore.store import segment as seg
from kvstore.store.direct_io import DirectFile
from kvstore.store.disk.drive import DiskSegment, Drive, seal
from kvstore.store.disk.ranking import RankedCatalogue
from kvstore.store.lower_tier import TierCounters
from kvstore.store.segment import Headers
from kvstore.store.views import paged

_INDEXES_AT_ONCE = 16


def recover(drives: Sequence[Drive], catalogue: RankedCatalogue, counts: TierCounters) -> None:
    segments = [
        DiskSegment(name, size_bytes, drive=drive)
        for drive in drives
        for name, size_bytes in drive.folder.segments().items()
    ]
    segments.sort(key=lambda segment: segment.name)
    for drive in drives:
        drive.folder.ledger.restart()

    with ThreadPoolExecutor(_INDEXES_AT_ONCE) as readers:
        for segment, headers in zip(segments, readers.map(_index, segments), strict=True):
            expected = segment.drive.folder.ledger.blocks_by_nonce.pop(segment.nonce, 0)
            if headers is None:
                headers, broken_blocks = _salvage(segment)
                counts.add(damaged_blocks=max(expected - len(headers), broken_blocks))
            catalogue.rank(headers)
            catalogue.add(segment, headers)
            segment.drive.adopt(segment, headers)

    for drive in drives:
        counts.add(damaged_blocks=sum(drive.folder.ledger.blocks_by_nonce.values()))
    for segment in segments:
        if segment.drive.used_bytes > segment.drive.capacity_bytes:  # --disk was lowered
            counts.add(evicted_blocks=segment.drive.delete(segment))
    counts.add(recovered_blocks=catalogue.blocks)


def _index(segment: DiskSegment) -> Headers | None:
    try:
        return seg.read_index(segment.read, segment)
    except OSError as error:
        segment.drive.note_error("read an index", error)
        return None


def _salvage(segment: DiskSegment) -> tuple[Headers, int]:
    """Scans a segment that has no index, and returns its intact records and the count of the rest.

    It then writes the index, so that the next start need not scan again.
    """
    scan = seg.scan(segment.read, segment, tolerated=(OSError,))
    whole = scan.whole
    try:
        if scan.failed_reads:  # they may succeed another time, so the file stays as it is
            raise OSError(f"{scan.failed_reads} reads of {segment.name} failed")
        end = paged(int((whole["offset"] + seg.sizes_of(whole)).max(initial=0)))
        with DirectFile(segment.drive.folder.path / segment.name, os.O_WRONLY) as file:
            segment.size_bytes = seal(file, segment, whole, end)
    except OSError as error:
        segment.drive.note_error("salvage a segment", error)
    return whole, scan.broken_blocks

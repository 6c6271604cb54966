"""The format of a segment, which the disk and the backing store share. docs/format.md has it."""

import re
import secrets
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.store import views as v
from kvstore.store.allocator import aligned
from kvstore.store.views import PAGE_BYTES, Views, paged

FORMAT = 2
NAME = re.compile(
    r"(?P<time>[0-9]{16})-(?P<nonce>[0-9a-f]{16})(?:-(?P<blocks>[0-9]{1,8}))?"
    r"(?P<v2>(?:-(?P<label>[0-9a-f]{16})-(?P<head>[0-9a-f]{32})"
    r"(?:-(?P<salt>[0-9a-f]{16})-(?P<expiry>[0-9a-f]{16}))?)?-v2)?\.segment"
)

_FORMAT_1_FIELDS = [
    ("nonce", "<u8"),
    ("offset", "<u4"),
    ("size", "<u4"),
    ("checksum", "<u8"),
    ("parent", KEY),
    ("key", KEY),
    ("label", "<u8"),
]
_FORMAT_2_FIELDS = [
    ("salt", "<u8"),
    ("expires_at_ms", "<u8"),
    ("reserved", "<u8"),
    ("run", "<u4"),
    ("flags", "<u4"),
]
# In memory every header has this form. A record of format 1 has zeros in the later fields.
HEADER = np.dtype(_FORMAT_1_FIELDS + _FORMAT_2_FIELDS)
_STORED_HEADERS = {1: np.dtype(_FORMAT_1_FIELDS), 2: HEADER}
# This bit of `flags` marks a copy that was stored only because there was room for it.
EXPENDABLE = 1
Headers = NDArray[np.void]
# Fills the views from an offset of the segment.
ReadAt = Callable[[int, Views], None]

# A record's checksum covers its key and its label, and then its payload.
_CHECKED = slice(40, 64)
# Headers of both formats start at multiples of this.
_HEADER_ALIGNMENT_BYTES = 32
_TRAILER = struct.Struct("<8sQQ40x")
_MAGIC = b"kvsindex"
_LIKELY_INDEX_BYTES = 16 << 10
_SCAN_BYTES = 1 << 20
MAX_GAP_BYTES = 2 << 20
_ZEROS, _DISCARD = v.page_buffer(PAGE_BYTES), v.page_buffer(MAX_GAP_BYTES)


@dataclass(eq=False)
class Segment:
    """One file or object of a lower tier, which holds many blocks and is deleted as a whole.

    The tier sets its name and size. The other fields belong to the `Catalogue`, under its lock.
    """

    name: str
    size_bytes: int
    # Its number in the catalogue or 0, and the slots of all blocks that were ever added to it.
    number: int = 0
    slots: list[Numbers] = field(default_factory=list)
    dropped: bool = False
    # The oldest label that was ever written to it, by model and salt.
    oldest_labels: dict[tuple[int, int], int] = field(default_factory=dict)
    # The headers of its records that have an expiry and have not been erased.
    expiring: list[Headers] = field(default_factory=list)
    # It holds purged bytes, or nothing of use, and must be deleted.
    condemned: bool = False
    # Some of its records are EXPENDABLE.
    has_expendable: bool = False

    def __post_init__(self) -> None:
        parts = NAME.fullmatch(self.name)
        assert parts
        self.begun_at_us, self.nonce = int(parts["time"]), int(parts["nonce"], 16)
        self.named_blocks = int(parts["blocks"] or 0)
        self.stored_header = _STORED_HEADERS[2 if parts["v2"] else 1]


def new_name(time_us: int, description: str = "") -> str:
    """`description` is what a backing store's listing tells of the segment."""
    # A nonce is never 0, which is what unwritten space holds.
    return f"{time_us:016}-{secrets.randbits(64) | 1:016x}{description}-v2.segment"


def checksums(headers: Headers, blocks: list[Views]) -> NDArray[np.uint64]:
    checked = headers.tobytes()
    seeds = (headers["salt"] ^ headers["expires_at_ms"]).tolist()
    sums = []
    for index, block in enumerate(blocks):
        start = index * HEADER.itemsize
        hasher = xxh3_64(checked[start + _CHECKED.start : start + _CHECKED.stop], seeds[index])
        for piece in block:
            hasher.update(piece)
        sums.append(hasher.intdigest())
    return np.array(sums, np.uint64)


def batch_bytes(headers: Headers) -> int:
    return paged(headers.nbytes) + paged(int(aligned(sizes_of(headers)).sum()))


def index_bytes(blocks: int, header: np.dtype = HEADER) -> int:
    return paged(blocks * header.itemsize + _TRAILER.size)


def sizes_of(headers: Headers) -> Numbers:
    return headers["size"].astype(np.int64)


def pack_batch(headers: Headers, blocks: list[Views], segment: Segment, offset: int) -> Views:
    """Returns the bytes to write at `offset`, and fills in each header's nonce and offset."""
    head = v.page_buffer(paged(headers.nbytes))
    rooms = aligned(sizes_of(headers))
    headers["nonce"] = segment.nonce
    headers["offset"] = offset + len(head) + rooms.cumsum() - rooms
    head[: headers.nbytes] = headers.tobytes()
    views = [head, *_with_gaps(headers, blocks, _ZEROS)]
    padding = _ZEROS[: -v.length(views) % PAGE_BYTES]
    return [*views, padding] if len(padding) else views


def pack_index(headers: Headers, segment: Segment) -> memoryview:
    body = _converted(headers, segment.stored_header).tobytes()
    body += _TRAILER.pack(_MAGIC, len(headers), xxh3_64_intdigest(body, segment.nonce))
    index = v.page_buffer(paged(len(body)))
    index[-len(body) :] = body
    return index


def run_length(headers: Headers, gap_bytes: int) -> int:
    """How many leading records of one segment are near enough for one read."""
    gaps = _gaps(headers)
    return 1 + int(np.append((gaps < 0) | (gaps > gap_bytes), True).argmax())


def read_run(read: ReadAt, headers: Headers, blocks: list[Views]) -> Flags:
    """Reads neighbouring records into `blocks`, and says which came whole."""
    read(int(headers["offset"][0]), list(_with_gaps(headers, blocks, _DISCARD)))
    whole: Flags = checksums(headers, blocks) == headers["checksum"]
    return whole


def read_index(read: ReadAt, segment: Segment) -> Headers | None:
    """Returns the headers in the segment's index, or None if that is missing or damaged."""
    if segment.size_bytes < PAGE_BYTES:
        return None
    stored = segment.stored_header
    likely_bytes = index_bytes(segment.named_blocks, stored) if segment.named_blocks else 0
    tail = _read_tail(read, segment, likely_bytes or _LIKELY_INDEX_BYTES)
    magic, count, checksum = _TRAILER.unpack(tail[-_TRAILER.size :])
    if magic != _MAGIC or (size_bytes := index_bytes(count, stored)) > segment.size_bytes:
        return None
    if size_bytes > len(tail):
        tail = _read_tail(read, segment, size_bytes)
    body = tail[: -_TRAILER.size][len(tail) - _TRAILER.size - count * stored.itemsize :]
    if xxh3_64_intdigest(body, segment.nonce) != checksum:
        return None
    headers = _converted(np.frombuffer(body, stored), HEADER)
    return headers if _lie_within(headers, segment).all() else None


@dataclass(frozen=True)
class ScanResult:
    """What `scan` found in a segment: the headers of its intact records, and counts of the rest."""

    whole: Headers
    broken_blocks: int
    failed_reads: int


def scan(read: ReadAt, segment: Segment, tolerated: tuple[type[OSError], ...] = ()) -> ScanResult:
    """Every whole record of a segment with no usable index, wherever the damage lies.

    Only the segment's own headers start with its nonce, so no payload can pass for one.
    """
    content = v.page_buffer(paged(segment.size_bytes))
    starts = range(0, len(content), _SCAN_BYTES)
    failed_reads = len(starts)
    for start in starts:
        with suppress(*tolerated):
            read(start, [content[start : start + _SCAN_BYTES]])
            failed_reads -= 1
    stored = segment.stored_header
    count = max((len(content) - stored.itemsize) // _HEADER_ALIGNMENT_BYTES + 1, 0)
    rows: Headers = np.ndarray(count, stored, content, strides=_HEADER_ALIGNMENT_BYTES)
    headers = _converted(rows[rows["nonce"] == segment.nonce], HEADER)
    places = headers[["offset", "size"]].tolist()
    blocks = [[content[offset : offset + size_bytes]] for offset, size_bytes in places]
    good = checksums(headers, blocks) == headers["checksum"]
    good &= _lie_within(headers, segment)
    # Each header is stored twice, in its batch and in the index, and either copy will do.
    whole = headers[good][np.unique(headers["offset"][good], return_index=True)[1]]
    broken = headers[
        ~(np.isin(headers["offset"], whole["offset"]) | np.isin(headers["key"], whole["key"]))
    ]
    return ScanResult(whole, len(np.unique(broken["offset"])), failed_reads)


def _converted(headers: Headers, header: np.dtype) -> Headers:
    if headers.dtype == header:
        return headers
    converted = np.zeros(len(headers), header)
    for name, _ in _FORMAT_1_FIELDS:
        converted[name] = headers[name]
    return converted


def _lie_within(headers: Headers, segment: Segment) -> Flags:
    sizes = sizes_of(headers)
    within: Flags = (sizes > 0) & (headers["offset"] + sizes <= segment.size_bytes)
    return within


def _read_tail(read: ReadAt, segment: Segment, size_bytes: int) -> memoryview:
    tail = v.page_buffer(min(size_bytes, segment.size_bytes))
    read(segment.size_bytes - len(tail), [tail])
    return tail


def _gaps(headers: Headers) -> Numbers:
    offsets: Numbers = headers["offset"].astype(np.int64)
    return offsets[1:] - (offsets + sizes_of(headers))[:-1]


def _with_gaps(headers: Headers, blocks: list[Views], filler: memoryview) -> Iterator[memoryview]:
    for block, gap_bytes in zip(blocks, [*_gaps(headers).tolist(), 0], strict=True):
        yield from block
        if gap_bytes:
            yield filler[:gap_bytes]

"""Every segment that a backing store is known to have, in about 150 bytes each."""

import threading
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from kvstore.base.arrays import KEY, Numbers, widened
from kvstore.base.background import in_steps
from kvstore.base.key_index import KeyIndex
from kvstore.base.labels import MODEL_BITS, Retention
from kvstore.base.limits import MAX_BLOCK_BYTES
from kvstore.keys import KEY_BYTES
from kvstore.store.segment import NAME

NO_HEAD = bytes(KEY_BYTES)
_SAMPLED_SEGMENTS = 4096


class State(IntEnum):
    """How much a shard knows of a segment. A free row has none of these."""

    UNREAD = 1
    # Its blocks are in the catalogue.
    INDEXED = 2
    # The catalogue has no room for its blocks.
    COLD = 3
    CONDEMNED = 4


# The first eight fields are the parts of a segment's name.
_ROW = np.dtype(
    [
        ("begun_at_us", "<i8"),
        ("nonce", "<u8"),
        ("blocks", "<u4"),
        ("label", "<u8"),
        ("head", KEY),
        ("salt", "<u8"),
        ("expires_at_ms", "<u8"),
        ("is_format_2", "?"),
        ("size_bytes", "<u4"),
        ("state", "u1"),
        ("listed_in", "<u4"),
    ]
)


def describe(blocks: int, label: int, head: bytes, salt: int = 0, expires_at_ms: int = 0) -> str:
    """Returns the part of a name that tells a listing what the segment holds."""
    terms = f"-{salt:016x}-{expires_at_ms:016x}" if salt or expires_at_ms else ""
    return f"-{blocks}-{label:016x}-{head.hex()}{terms}"


class Listing:
    """The names and sizes of a store's segments, for `BackingTier`. The lock guards them all.

    A segment's *head* is the key of its first block, if it holds one chain. That lets a lookup find
    a segment whose index is not in memory. A method that goes through all rows does so in steps.
    """

    def __init__(self, retention: Retention) -> None:
        self.used_bytes = 0
        self.counts = np.zeros(len(State) + 1, np.int64)
        self._retention = retention
        self._lock = threading.Lock()
        self._index, self._heads = KeyIndex(), KeyIndex()
        self._rows = np.zeros(1, _ROW)
        self._slot_by_head: Numbers = np.zeros(1, np.int64)
        self._listings = 0

    def __len__(self) -> int:
        return self._index.published

    def add(self, objects: Sequence[tuple[str, int]], state: State = State.UNREAD) -> None:
        """Notes that objects exist. It skips those that no shard can have written."""
        rows = np.array([row for each in objects if (row := _parse(*each, state))], _ROW)
        self._retention.note(rows)
        with self._lock:
            rows["listed_in"], ids = self._listings, _ids(rows)
            known = self._index.find(ids.tobytes())
            self._rows["listed_in"][known] = self._listings
            slots = self._index.claim(ids[known == 0])
            won = self._index.publish(slots)
            self._index.recycle(slots[~won])
            slots, rows = slots[won], rows[known == 0][won]
            self._rows = widened(self._rows, self._index.end_slot)
            self._rows[slots] = rows
            self.used_bytes += int(rows["size_bytes"].sum())
            self.counts[state] += len(rows)

            has_head = rows["head"] != np.void(NO_HEAD)
            heads = self._heads.claim(rows["head"][has_head])
            self._heads.recycle(heads[~self._heads.publish(heads)])
            self._slot_by_head = widened(self._slot_by_head, self._heads.end_slot)
            self._slot_by_head[self._heads.find(rows["head"][has_head].tobytes())] = slots[has_head]

    def remove(self, name: str) -> None:
        with self._lock:
            if not len(slots := self._slots_of(name)):
                return
            row = self._rows[slots[0]]
            head = self._heads.find(row["head"].tobytes())
            if head[0] and self._slot_by_head[head[0]] == slots[0]:
                self._heads.remove(head)
                self._heads.recycle(head)
            self.used_bytes -= int(row["size_bytes"])
            self._set_state(slots, 0)
            self._index.remove(slots)
            self._index.recycle(slots)

    def change(self, name: str, state: State) -> bool:
        """Returns False, and changes nothing, if the segment is gone or condemned."""
        with self._lock:
            slots = self._slots_of(name)
            self._set_state(slots := slots[self._rows["state"][slots] != State.CONDEMNED], state)
            if state is State.COLD:
                self._condemn_dead(slots)
            return bool(len(slots))

    def with_heads(self, keys: bytes) -> list[tuple[str, int]]:
        """Returns the segments outside the catalogue that begin with any of these keys."""
        with self._lock:
            heads = self._heads.find(keys)
            slots = self._slot_by_head[heads[heads != 0]]
            return self._named(
                slots[np.isin(self._rows["state"][slots], (State.UNREAD, State.COLD))]
            )

    def first(
        self, count: int, state: State | None = None, newest: bool = False
    ) -> list[tuple[str, int]]:
        """Returns the oldest or the newest segments, of one state or of any."""
        if state and not self.counts[state]:
            return []
        rows = self._rows[: self._index.end_slot]
        # NumPy releases the GIL for this, and a row that changes meanwhile does no harm.
        slots = (rows["state"] == state if state else rows["state"] != 0).nonzero()[0]
        times = rows["begun_at_us"][slots] * (-1 if newest else 1)
        nearest = times.argpartition(min(count, len(slots) - 1))[:count] if len(slots) else slots
        with self._lock:
            return self._named(slots[nearest[times[nearest].argsort()]])

    def begun_at_us(self, fraction: float) -> int:
        """Returns about when that fraction of the segments had been begun."""
        with self._lock:
            rows = self._rows[:: self._index.end_slot // _SAMPLED_SEGMENTS + 1]
            times = np.sort(rows["begun_at_us"][rows["state"] != 0])
        return int(times[int(fraction * len(times))]) if len(times) else 0

    def cool(self, before_us: int, with_head: bool) -> None:
        """Gives up on reading the indexes of older segments, of those with or without a head."""
        for step in in_steps(self._index.end_slot):
            with self._lock:
                rows = self._rows[step]
                chosen = (rows["state"] == State.UNREAD) & (rows["begun_at_us"] < before_us)
                chosen &= (rows["head"] != np.void(NO_HEAD)) == with_head
                self._set_state(slots := chosen.nonzero()[0] + step.start, State.COLD)
                self._condemn_dead(slots)

    def sweep(self) -> None:
        """Condemns the segments that have expired, and the cold ones whose names are purged."""
        has_any = self.counts[State.COLD] or self._retention.has_expiring
        for step in in_steps(self._index.end_slot if has_any else 0):
            with self._lock:
                states, expiring = self._rows["state"][step], self._rows["expires_at_ms"][step] != 0
                chosen = (states == State.COLD) | (expiring & (states != 0))
                self._condemn_dead(chosen.nonzero()[0] + step.start)

    def begin_listing(self) -> None:
        self._listings += 1

    def unlisted(self) -> list[str]:
        """Returns the segments that have not been added since `begin_listing`."""
        names = []
        for step in in_steps(self._index.end_slot):
            with self._lock:
                slots = self._index.published_slots(step)
                missed = slots[self._rows["listed_in"][slots] != self._listings]
                names += [name for name, _ in self._named(missed)]
        return names

    def _condemn_dead(self, slots: Numbers) -> None:
        rows = self._rows[slots]
        # A name of format 1 has no label, so it counts as of any model.
        begun = (rows["begun_at_us"] // 1000).astype(np.uint64) << MODEL_BITS
        rows["label"] = np.where(rows["label"], rows["label"], begun)
        self._set_state(slots[self._retention.is_dead(rows)], State.CONDEMNED)

    def _set_state(self, slots: Numbers, state: int) -> None:
        np.subtract.at(self.counts, self._rows["state"][slots], 1)
        self._rows["state"][slots] = state
        self.counts[state] += len(slots)

    def _slots_of(self, name: str) -> Numbers:
        slots = self._index.find(_ids(np.array([_parse(name, 0, State.UNREAD)], _ROW)).tobytes())
        used: Numbers = slots[slots != 0]
        return used

    def _named(self, slots: Numbers) -> list[tuple[str, int]]:
        return [(_name(*row[:8]), row[8]) for row in self._rows[slots].tolist() if row[9]]


def _parse(name: str, size_bytes: int, state: State) -> tuple[object, ...] | None:
    if not ((parts := NAME.fullmatch(name)) and 0 <= size_bytes <= 2 * MAX_BLOCK_BYTES):
        return None
    fields = (
        int(parts["time"]),
        int(parts["nonce"], 16),
        int(parts["blocks"] or 0),
        int(parts["label"] or "0", 16),
        bytes.fromhex(parts["head"]) if parts["head"] else NO_HEAD,
        int(parts["salt"] or "0", 16),
        int(parts["expiry"] or "0", 16),
        bool(parts["v2"]),
    )
    return (*fields, size_bytes, state, 0) if _name(*fields) == name else None


def _name(
    time_us: int,
    nonce: int,
    blocks: int,
    label: int,
    head: bytes,
    salt: int,
    expires_at_ms: int,
    is_format_2: bool,
) -> str:
    rest = f"-{blocks}" * (blocks > 0)
    if is_format_2:
        rest = describe(blocks, label, head, salt, expires_at_ms) + "-v2"
    return f"{time_us:016}-{nonce:016x}{rest}.segment"


def _ids(rows: np.ndarray) -> np.ndarray:
    return np.column_stack((rows["begun_at_us"].view("<u8"), rows["nonce"])).view(KEY).ravel()

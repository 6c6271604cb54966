"""Which blocks are pinned, under which names and until when. Bookkeeping only."""

import struct
from contextlib import suppress

import numpy as np

from kvstore.base.arrays import KEY, Numbers, widened
from kvstore.base.key_index import KeyIndex

# A block's row has the end and the name of its longest pin, and the slot of the block before it.
_ROW = np.dtype([("key", KEY), ("name", KEY), ("until_ms", "<i8"), ("parent", "<i8")])
_END = np.dtype([("name", KEY), ("slot", "<i8"), ("until_ms", "<i8")])
_COUNT = struct.Struct("<Q")


class PinTable:
    """The pinned chains of one tenant. `Pins` calls it under its own lock.

    A pin is kept as its last block, and covers that block's ancestors too. So a prefix that two
    pins share stays pinned when one of them ends. Blocks are named by slots of the table's own.
    """

    def __init__(self) -> None:
        self.index = KeyIndex()
        self.rows = np.zeros(1, _ROW)
        self.pins = 0
        self._until_ms_by_end: dict[bytes, dict[int, int]] = {}

    def add(self, keys: np.ndarray, name: bytes, until_ms: int) -> Numbers:
        """Pins a chain, and returns its slots. A pin is never shortened."""
        is_new = self.index.find(keys.tobytes()) == 0
        claimed = self.index.claim(keys[is_new])
        self.index.recycle(claimed[~(won := self.index.publish(claimed))])
        self.rows = rows = widened(self.rows, self.index.end_slot)
        rows["key"][claimed[won]], rows["until_ms"][claimed[won]] = keys[is_new][won], 0
        slots = self.index.find(keys.tobytes())
        rows["parent"][slots[0]] *= not is_new[0]
        rows["parent"][slots[1:]] = slots[:-1]
        longer = slots[rows["until_ms"][slots] < until_ms]
        rows["until_ms"][longer], rows["name"][longer] = until_ms, np.void(name)
        self._add_end(name, slots.item(-1), until_ms)
        return slots

    def end(self, names: list[bytes]) -> bool:
        """Ends the pins that have these names, and returns whether there were any."""
        if not [ends for name in names if (ends := self._until_ms_by_end.pop(name, None))]:
            return False
        until_ms, parents = self.rows["until_ms"], self.rows["parent"].tolist()
        until_ms[:], covered = 0, {0}
        for name, slot, end_ms in sorted(self._ends(), key=lambda end: -end[2]):
            chain = []
            while slot not in covered:
                covered.add(slot)
                chain.append(slot)
                slot = parents[slot]
            until_ms[chain], self.rows["name"][chain] = end_ms, np.void(name)
        return True

    def expire(self, now_ms: int) -> Numbers:
        """Returns the slots of the blocks that are no longer pinned, and frees them."""
        slots = self.index.published_slots()
        ended = slots[self.rows["until_ms"][slots] <= now_ms]
        self.index.remove(ended)
        self.index.recycle(ended)
        parents = self.rows["parent"]
        parents[np.isin(parents, ended)] = 0
        ends, self._until_ms_by_end, self.pins = self._ends(), {}, 0
        for name, slot, until_ms in ends:
            if min(until_ms, self.rows["until_ms"].item(slot)) > now_ms:
                self._add_end(name, slot, until_ms)
        return ended

    def next_end_ms(self) -> float:
        return min((until_ms for *_, until_ms in self._ends()), default=float("inf"))

    def pack(self) -> bytes:
        slots, ends = self.index.published_slots(), np.array(self._ends(), _END)
        # The file numbers the rows from 1, without gaps.
        numbers = np.zeros(len(self.rows), np.int64)
        numbers[slots] = np.arange(1, len(slots) + 1)
        rows = self.rows[slots]
        rows["parent"], ends["slot"] = numbers[rows["parent"]], numbers[ends["slot"]]
        return _COUNT.pack(len(rows)) + rows.tobytes() + ends.tobytes()

    @classmethod
    def unpack(cls, packed: bytes) -> "PinTable":
        """Returns an empty table for bytes that `pack` cannot have made."""
        with suppress(ValueError, struct.error, OverflowError):
            table, (count,) = cls(), _COUNT.unpack_from(packed)
            rows = np.frombuffer(packed, _ROW, count, _COUNT.size)
            ends = np.frombuffer(packed[_COUNT.size + rows.nbytes :], _END)
            links = np.concatenate((rows["parent"], ends["slot"]))
            is_sound = ((links >= 0) & (links <= count)).all()
            if is_sound and table.index.publish(table.index.claim(rows["key"])).all():
                table.rows = widened(np.concatenate((table.rows, rows)), table.index.end_slot)
                for name, slot, until_ms in ends.tolist():
                    table._add_end(name, slot, until_ms)
                return table
        return cls()

    def _add_end(self, name: bytes, slot: int, until_ms: int) -> None:
        ends = self._until_ms_by_end.setdefault(name, {})
        self.pins += slot not in ends
        ends[slot] = max(ends.get(slot, 0), until_ms)

    def _ends(self) -> list[tuple[bytes, int, int]]:
        by_name = self._until_ms_by_end.items()
        return [(name, *end) for name, ends in by_name for end in ends.items()]

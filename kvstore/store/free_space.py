"""The holes of an arena."""

from sortedcontainers import SortedList


class FreeSpace:
    """The free ranges of an arena, for `ArenaAllocator`. Holes that touch are always merged.

    It has no lock, because it is only used under the memory tier's.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.free_bytes = 0
        self._by_length: SortedList[tuple[int, int]] = SortedList()
        self._length_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}
        self._add(0, capacity_bytes)

    def holes(self) -> list[tuple[int, int]]:
        return list(self._length_by_start.items())

    def take_whole(self, size_bytes: int, count: int) -> list[int]:
        """The offsets of up to `count` unbroken blocks, in as few runs as the holes allow."""
        offsets: list[int] = []
        holes = self._by_length
        while (wanted := count - len(offsets)) and holes and holes[-1][0] >= size_bytes:
            tightest = holes.bisect_left((wanted * size_bytes, 0))
            length, start = holes[min(tightest, len(holes) - 1)]
            run_bytes = min(wanted, length // size_bytes) * size_bytes
            self._carve(start, run_bytes)
            offsets += range(start, start + run_bytes, size_bytes)
        return offsets

    def take_pieces(self, size_bytes: int, smallest_hole_bytes: int) -> list[tuple[int, int]]:
        """Offsets and lengths that add up to one block, from the largest holes, or none at all."""
        pieces = []
        for length, start in reversed(self._by_length):
            if length < smallest_hole_bytes or not size_bytes:
                break
            pieces.append((start, min(length, size_bytes)))
            size_bytes -= pieces[-1][1]
        if size_bytes:
            return []
        for start, length in pieces:
            self._carve(start, length)
        return pieces

    def give(self, start: int, length: int) -> None:
        if start + length in self._length_by_start:
            length += self._remove(start + length)
        if start in self._start_by_end:
            start = self._start_by_end[start]
            length += self._remove(start)
        self._add(start, length)

    def _carve(self, start: int, length: int) -> None:
        if rest := self._remove(start) - length:
            self._add(start + length, rest)

    def _add(self, start: int, length: int) -> None:
        self._by_length.add((length, start))
        self._length_by_start[start] = length
        self._start_by_end[start + length] = start
        self.free_bytes += length

    def _remove(self, start: int) -> int:
        length = self._length_by_start.pop(start)
        del self._start_by_end[start + length]
        self._by_length.remove((length, start))
        self.free_bytes -= length
        return length

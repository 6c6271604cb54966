"""A small memory of recent calls, which links the calls that belong to one prompt."""

from typing import TypeVar

T = TypeVar("T")
_MAX_ENTRIES = 1024


class Recent(dict[bytes, T]):
    """Holds only hints, so it has no lock: a race can at worst lose one."""

    def note(self, key: bytes, value: T) -> None:
        if len(self) >= _MAX_ENTRIES:
            for old in list(self)[: _MAX_ENTRIES // 2]:
                self.pop(old, None)
        self[key] = value

"""A value of --disk."""

from pathlib import Path
from typing import NamedTuple, Self

from kvstore.base.limits import MIN_DRIVE_BYTES
from kvstore.base.units import format_size, parse_size


class DiskSpec(NamedTuple):
    """One value of --disk: a folder, and how much the disk tier may store in it."""

    folder: Path
    capacity_bytes: int

    @classmethod
    def parse(cls, text: str) -> Self:
        folder, _, size = text.strip().rpartition(":")
        if not folder:
            raise ValueError(f"{text!r} is not DIR:SIZE: write it like /mnt/nvme0/kvstore:2TB")
        if (capacity_bytes := parse_size(size)) < MIN_DRIVE_BYTES:
            raise ValueError(
                f"{size!r} is under the minimum of {format_size(MIN_DRIVE_BYTES)} a folder"
            )
        return cls(Path(folder).expanduser().absolute(), capacity_bytes)

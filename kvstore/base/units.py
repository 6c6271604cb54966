"""Sizes and durations as people write them."""

import re
from datetime import timedelta
from fractions import Fraction

_PREFIXES = "KMGT"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*(?:([KMGT])(I)?)?B?", re.ASCII)
_SECONDS = {"S": 1, "M": 60, "H": 3600, "D": 86_400}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)\s*([SMHD]?)", re.ASCII)


def parse_size(text: str) -> int:
    """As in Kubernetes, G is 1000**3 bytes and Gi is 1024**3."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size: write it like 2GiB, 2G or 512Mi")
    number, prefix, binary = match.groups()
    unit_bytes: int = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0)
    size_bytes = int(Fraction(number) * unit_bytes)
    if not size_bytes:
        raise ValueError(f"{text!r} is less than one byte")
    return size_bytes


def parse_duration(text: str) -> float:
    """In seconds, which is also what a bare number means."""
    match = _DURATION.fullmatch(text.strip().upper())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a duration over zero: write it like 30s, 15m, 12h or 7d")
    return float(match[1]) * _SECONDS[match[2] or "S"]


def format_size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, len(_PREFIXES))
    unit = f"{_PREFIXES[power - 1]}iB" if power else "B"
    return f"{round(size_bytes / 1024**power, 2):g} {unit}"


def format_duration(seconds: float) -> str:
    if not 60 <= abs(seconds) < timedelta.max.total_seconds():
        return f"{seconds:.1f} s"
    return f"{'-' if seconds < 0 else ''}{timedelta(seconds=round(abs(seconds)))}"

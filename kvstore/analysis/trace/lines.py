"""Files with one JSON object a line, plain or gzipped, as traces and request logs are."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

MAX_LINE_BYTES = 8 << 20
NOT_AN_ARRAY = "write one object a line and not an array, which `jq -c '.[]'` converts"
_GZIP_MAGIC = b"\x1f\x8b"


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank. One that is over the limit ends the reading."""
    number = 0
    with path.open("rb") as raw:
        unpacked = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        file = io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape")
        try:
            while line := file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(
                        f"{path}, line {number}: it is over the limit of {MAX_LINE_BYTES >> 20} MiB"
                    )
                # Files that were joined have a byte order mark where each began.
                if (line := line.removeprefix("\ufeff")).strip():
                    yield number, line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}, line {number + 1}: the gzip is damaged: {error}") from None


def open_for_writing(path: Path) -> TextIO:
    """The file is gzipped if its name ends in .gz."""
    return gzip.open(path, "wt") if path.suffix.lower() == ".gz" else path.open("w")


def parse_object(line: str) -> dict[str, Any]:
    """Returns the line's object as `fields_of` does, or raises ValueError with the cause."""
    try:
        line.encode()
        value = json.loads(line)
    except UnicodeEncodeError as error:
        raise ValueError(f"not one JSON object in UTF-8 (column {error.start + 1})") from None
    except json.JSONDecodeError as error:
        cause = NOT_AN_ARRAY if line.lstrip().startswith("[") else error.msg
        raise ValueError(f"not one JSON object in UTF-8: {cause} (column {error.colno})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("expected an object" + f": {NOT_AN_ARRAY}" * isinstance(value, list))
    return fields_of(value)


def fields_of(value: object) -> dict[str, Any]:
    """Returns an object's fields that are not null, by names in lower case."""
    if not isinstance(value, dict):
        return {}
    return {name.strip().lower(): each for name, each in value.items() if each is not None}

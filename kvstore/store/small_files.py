"""The small files beside a drive's segments, each of which is replaced whole and has a checksum."""

import logging
import os
from pathlib import Path

from xxhash import xxh3_64_hexdigest

_log = logging.getLogger("kvstore.shard")


def save_file(path: Path, body: bytes) -> bool:
    """Returns whether the drive took the file."""
    try:
        with (partial := path.with_suffix(".partial")).open("wb") as file:
            file.write(xxh3_64_hexdigest(body).encode() + b"\n" + body)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)
    except OSError as error:
        _log.warning("cannot write %s: %s", path, error)
        return False
    return True


def load_file(path: Path) -> bytes:
    """Returns nothing if the file is missing or damaged."""
    try:
        checksum, _, body = path.read_bytes().partition(b"\n")
        if checksum == xxh3_64_hexdigest(body).encode():
            return body
        _log.warning("%s is passed over: its checksum is wrong", path)
    except FileNotFoundError:
        pass
    except OSError as error:
        _log.warning("%s is passed over: %s", path, error)
    return b""

"""What a shard remembers beside its blocks: its id, and the purges that it has heard of."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from kvstore.shard.purge_log import well_formed
from kvstore.store.disk.folder import METADATA_FILE

_log = logging.getLogger("kvstore.shard")


class ShardMetadata:
    """A small file with the shard's id and its purges, which `Shard` reads when it starts.

    Each drive has a copy, so that any of them can be lost. A shard without a disk saves nothing.
    Once the shard serves, only `PurgeLog` calls `save`, under its own lock.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._paths = [folder / METADATA_FILE for folder in folders]
        self.shard_id = ""
        self.purges: dict[str, int] = {}
        for path in filter(Path.exists, reversed(self._paths)):
            try:
                shard_id, purges = _parse(path.read_bytes())
            except (OSError, ValueError, RecursionError) as error:
                _log.warning("%s is passed over: %s", path, error)
                continue
            self.shard_id = shard_id or self.shard_id
            for name, until_ms in purges.items():
                self.purges[name] = max(self.purges.get(name, 0), until_ms)

    def save(self, purges: dict[str, int]) -> bool:
        """Returns whether any drive took the file."""
        self.purges, saved = purges, False
        body = json.dumps({"id": self.shard_id, "purges": purges}).encode()
        for path in self._paths:
            try:
                with (partial := path.with_suffix(".partial")).open("wb") as file:
                    file.write(xxh3_64_hexdigest(body).encode() + b"\n" + body)
                    file.flush()
                    os.fsync(file.fileno())
                partial.rename(path)
                saved = True
            except OSError as error:
                _log.warning("cannot write %s: %s", path, error)
        return saved


def _parse(content: bytes) -> tuple[str, dict[str, int]]:
    checksum, _, body = content.partition(b"\n")
    if checksum != xxh3_64_hexdigest(body).encode():
        raise ValueError("its checksum is wrong")
    match json.loads(body):
        case {"id": str(shard_id), "purges": dict(purges)} if shard_id.isprintable():
            return shard_id, well_formed(purges)
    raise ValueError("it lacks an id or purges")

"""What a shard remembers beside its blocks: its id, and the purges and models it knows."""

import json
import logging
import threading
from collections.abc import Sequence
from pathlib import Path

from kvstore.shard.purge_log import well_formed
from kvstore.store.disk.folder import METADATA_FILE
from kvstore.store.small_files import load_file, save_file

_log = logging.getLogger("kvstore.shard")


class ShardMetadata:
    """A small file with the shard's id, purges and models, which `Shard` reads when it starts.

    Each drive has a copy, so that any of them can be lost. A shard without a disk saves nothing.
    `PurgeLog` and `KnownModels` both call `save`, and the lock lets one of them write at a time.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._paths = [folder / METADATA_FILE for folder in folders]
        self.shard_id = ""
        self.purges: dict[str, int] = {}
        self.models: set[str] = set()
        self._lock = threading.Lock()
        for path in reversed(self._paths):
            match _parse(body := load_file(path)):
                case {"id": str(shard_id), "purges": dict(purges), **rest} if (
                    shard_id.isprintable()
                ):
                    self.shard_id = shard_id or self.shard_id
                    for name, until_ms in well_formed(purges).items():
                        self.purges[name] = max(self.purges.get(name, 0), until_ms)
                    if isinstance(models := rest.get("models"), list):
                        self.models.update(each for each in models if isinstance(each, str))
                case _ if body:
                    _log.warning("%s is passed over: it lacks an id or purges", path)

    def save(self, purges: dict[str, int] | None = None) -> bool:
        """Returns whether any drive took the file."""
        with self._lock:
            self.purges = self.purges if purges is None else purges
            fields = {"id": self.shard_id, "purges": self.purges, "models": sorted(self.models)}
            saved = [save_file(path, json.dumps(fields).encode()) for path in self._paths]
            return any(saved)


def _parse(body: bytes) -> object:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None

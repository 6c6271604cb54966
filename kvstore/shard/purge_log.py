"""The purges that a shard knows of. They never expire, because a shard may be away for long."""

import re
import threading
from collections.abc import Callable, Mapping

from kvstore.base.labels import ANY_MODEL, MODEL_BITS, Clock, Retention

EVERY_TENANT = "*"
MAX_PURGES = 10_000
# Shards know Redis's time only to within a round trip.
_MARGIN_MS = 100
_NAME = re.compile(r"[0-9]{1,7}:[\w*-]{0,63}(:[0-9a-f]{16})?", re.ASCII)
# A later purge would leave no room in a label for the times of the blocks stored after it.
_LATEST_MS = (1 << 64 - MODEL_BITS) - (1 << 32)


def well_formed(until_ms: Mapping[str, object]) -> dict[str, int]:
    """Returns the purges from Redis or a file that a shard could have made, and skips the rest."""
    return {
        name: int(ms)
        for name, ms in until_ms.items()
        if _NAME.fullmatch(name) and isinstance(ms, int | float) and 0 < ms < _LATEST_MS
    }


class PurgeLog:
    """Records each purge, applies it to the tenants' `Retention`, and saves it to disk.

    `until_ms` maps `MODEL:TENANT` or `0:TENANT:SALT` to the time up to which those blocks are
    purged. A shard that knows no salts takes the second for an unknown tenant's. `Purger` begins
    purges, and `Membership` passes on the ones that it finds in Redis. The lock lets one of them
    update and save the log at a time.
    """

    def __init__(
        self,
        retentions: Mapping[str, Retention],
        clock: Clock,
        saved: Mapping[str, int],
        save: Callable[[dict[str, int]], bool],
    ) -> None:
        self.until_ms: dict[str, int] = {}
        self._retentions = retentions
        self._clock = clock
        self._lock = threading.Lock()
        # Whether the last change reached a disk.
        self.is_saved = False
        self._save: Callable[[dict[str, int]], bool] = lambda _: False
        self.learn(saved)
        self._save = save

    def begin(self, tenant: str, model: int, newest_ms: int = 0, salt: int = 0) -> set[str]:
        """Records a purge of all blocks so far. Returns the tenants that must now be swept.

        `newest_ms` is the latest time that another shard's labels may have.
        """
        name = f"{ANY_MODEL}:{tenant}:{salt:016x}" if salt else f"{model}:{tenant}"
        if len(self.until_ms) >= MAX_PURGES and name not in self.until_ms and (model or salt):
            raise ValueError(f"{MAX_PURGES} different purges are on record: purge a whole tenant")
        # New blocks are labelled just after the last purge, which may lie ahead of the clock.
        now_ms = max(self._clock.latest_ms(), newest_ms, *self.until_ms.values())
        return self.learn({name: now_ms + _MARGIN_MS})

    def learn(self, until_ms: Mapping[str, int]) -> set[str]:
        """Merges purges into the log. Returns the tenants that must now be swept."""
        with self._lock:
            news = {name: ms for name, ms in until_ms.items() if ms > self.until_ms.get(name, 0)}
            affected = set()
            for name, ms in news.items():
                model, whose, salt = f"{name}:0".split(":")[:3]
                for tenant, retention in self._retentions.items():
                    is_meant = whose in (tenant, EVERY_TENANT)
                    if is_meant and retention.purge(int(model), ms, int(salt, 16)):
                        affected.add(tenant)
            if news:
                self.until_ms = self.until_ms | news
                self.is_saved = self._save(self.until_ms)
            return affected

"""Each tenant's background chores: sweeps, pins, fetching ahead and saving what was learnt."""

import threading
import time

from kvstore.base.background import keep_running
from kvstore.eviction.evidence import VERSION, Evidence
from kvstore.eviction.reuse_model import ReuseModel
from kvstore.shard.known_models import KnownModels
from kvstore.store.small_files import load_file, save_file
from kvstore.store.tiered_store import TieredStore

# A block past its tenant's time to live is served until the next sweep: for at most a twentieth of
# that time, within these bounds.
_SWEEPS_PER_TTL = 20
_SWEEP_BOUNDS_S = (0.1, 60.0)
_TEND_S = 0.5
# Each kind of chore is spaced out so that it takes at most this fraction of the time.
_BUSY_FRACTION = 0.05
_SAVE_EVIDENCE_S = 30.0
_EVIDENCE_FILE = f"kvstore-reuse-{VERSION}"


class Housekeeper:
    """Runs two threads for one tenant's store. `model` is that of its policy, if that learns."""

    def __init__(self, store: TieredStore, model: ReuseModel | None, models: KnownModels) -> None:
        self.model = model
        # This wakes the thread that sweeps the store.
        self.purged = threading.Event()
        self._store = store
        self._models = models
        self._saving = threading.Lock()
        self._saved_evidence = load_file(store.disk.folder / _EVIDENCE_FILE) if store.disk else b""
        if model and self._saved_evidence:
            model.adopt(Evidence.unpack(self._saved_evidence))
        keep_running("sweep", self._sweep_loop)
        keep_running("tend", self._tend_loop)

    def save_evidence(self) -> None:
        if self.model and self.model.evidence.prompts and (disk := self._store.disk):
            with self._store.memory.policy():
                packed = self.model.evidence.pack()
            with self._saving:
                if packed != self._saved_evidence and save_file(
                    disk.folder / _EVIDENCE_FILE, packed
                ):
                    self._saved_evidence = packed

    def _sweep_loop(self) -> None:
        retention, (least_s, most_s) = self._store.retention, _SWEEP_BOUNDS_S
        ttl_interval_s = min(max((retention.ttl_s or 0) / _SWEEPS_PER_TTL, least_s), most_s)
        took_s = 0.0
        while True:
            interval_s = max(_TEND_S, took_s / _BUSY_FRACTION)
            if retention.ttl_s:
                interval_s = (
                    min(interval_s, ttl_interval_s) if retention.has_expiring else ttl_interval_s
                )
            if not retention.has_unswept:
                self.purged.wait(interval_s)
            self.purged.clear()
            if retention.must_hide or retention.ttl_s:
                started = time.monotonic()
                self._store.sweep()
                took_s = time.monotonic() - started

    def _tend_loop(self) -> None:
        pins, save_at = self._store.pins, time.monotonic() + _SAVE_EVIDENCE_S
        while True:
            pins.changed.wait(_TEND_S)
            pins.changed.clear()
            started = time.monotonic()
            pins.tend()
            self._store.prefetch_returning()
            self._models.save_if_changed()
            if started > save_at:
                save_at = started + _SAVE_EVIDENCE_S
                self.save_evidence()
            time.sleep(min((time.monotonic() - started) / _BUSY_FRACTION, _SAVE_EVIDENCE_S))

"""Loads blocks into an engine's memory in the background. Any failure ends as a short count."""

import logging
import math
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from kvstore.base.arrays import Numbers
from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.client import Client
from kvstore.client.buffers import StreamedBuffers
from kvstore.engine.copy_stream import buffer_bytes, mark_engine_work
from kvstore.engine.cost_model import SLACK_S, UNWEIGHED_SLACK_S
from kvstore.engine.load_windows import LoadWindows
from kvstore.engine.runs import Run, Shortfall, TransferResult
from kvstore.transport.contract import ClientEnd
from kvstore.wire.deadline import SLOWEST_BYTES_PER_S

MAX_LOADS = 4096
# Loads queue only with others of their size class, so a short one never waits behind a long one.
_CLASS_LIMITS_BYTES = (16 << 20, 512 << 20, 1 << 62)
_LOADS_AT_ONCE_PER_CLASS = 2
# A load's pace is checked this many times. It may fall behind by one such step.
_PACE_STEPS = 16
# A get that is given up loses what it had read from memory. So unless the link is this many times
# as fast as recompute, each step is a get of its own.
_SAFE_SPEED_RATIO = 4
_log = logging.getLogger("kvstore.engine")


class Loader:
    """Runs several loads at once, each normally as one exchange with each shard.

    The engine's thread calls `load`, which never waits. `reported` is as for `Client.get`.
    """

    def __init__(
        self, client: Client, device: torch.device, largest_piece_bytes: int, reported: bool = False
    ) -> None:
        self._client = client
        self._device = device
        self._reported = reported
        window_bytes = buffer_bytes(device, largest_piece_bytes)
        self._classes = {
            limit_bytes: (
                ThreadPoolExecutor(_LOADS_AT_ONCE_PER_CLASS, "kvstore-load"),
                LoadWindows(device, min(window_bytes, limit_bytes), _LOADS_AT_ONCE_PER_CLASS),
            )
            for limit_bytes in _CLASS_LIMITS_BYTES
        }
        self._room = threading.Semaphore(MAX_LOADS)
        self._closed = False
        # The speed of the latest get, or None before the first.
        self._bytes_per_s: float | None = None

    def load(
        self, runs: Sequence[Run], allowance_s: float | None, after_engine: bool = True
    ) -> Future[TransferResult]:
        """Loads the runs up to the first block that is missing, and counts blocks over them all.

        The memory of later blocks may hold anything afterwards. The load is given up once it is too
        slow to end within `allowance_s`, the time that recompute would take. Queueing counts too.
        With `after_engine`, it first waits for the work that the engine has queued on its GPU.
        """
        if not self._room.acquire(blocking=False):
            refused: Future[TransferResult] = Future()
            refused.set_result(TransferResult(0, shortfall="busy"))
            return refused
        size_bytes = sum(len(run.keys) * run.format.piece_bytes for run in runs)
        limit_bytes = next(limit for limit in self._classes if size_bytes <= limit)
        threads, windows = self._classes[limit_bytes]
        mark = mark_engine_work(self._device) if after_engine else None
        return threads.submit(self._load, runs, windows, allowance_s, time.monotonic(), mark)

    def close(self) -> None:
        """Ends every load after its get under way."""
        self._closed = True
        for threads, _ in self._classes.values():
            threads.shutdown()

    def _load(
        self,
        runs: Sequence[Run],
        windows: LoadWindows,
        allowance_s: float | None,
        queued_at: float,
        mark: torch.cuda.Event | None,
    ) -> TransferResult:
        try:
            waited_s = time.monotonic() - queued_at
            if mark:
                mark.synchronize()
            # The wait for the engine's own step is no fault of the tier's.
            started = time.monotonic() - waited_s
            pieces, shortfall = self._fetch(runs, windows, allowance_s, started)
            return TransferResult(
                _whole_blocks(runs, pieces), time.monotonic() - started, shortfall
            )
        except Exception:
            _log.exception("kvstore: a load failed, so its tokens are recomputed")
            return TransferResult(0, shortfall="error")
        finally:
            self._room.release()

    def _fetch(
        self, runs: Sequence[Run], windows: LoadWindows, allowance_s: float | None, started: float
    ) -> tuple[int, Shortfall | None]:
        """Returns how many leading pieces arrived, and why no more did."""
        keys = [key for run in runs for key in run.keys]
        sizes = np.repeat([run.format.piece_bytes for run in runs], [len(run.keys) for run in runs])
        total_bytes, due = int(sizes.sum()), started + SLACK_S
        if allowance_s is None:
            allowance_s = total_bytes / SLOWEST_BYTES_PER_S
            due = time.monotonic() + UNWEIGHED_SLACK_S
        step_bytes = max(total_bytes // _PACE_STEPS, int(sizes.max(initial=1)))
        s_per_byte = allowance_s / max(total_bytes, 1)
        due += step_bytes * s_per_byte
        first = 0

        def fill(positions: Numbers, end: ClientEnd) -> Generator[list[Any], None, None]:
            # A copy from shared memory cannot be slow, so its windows need not be small.
            most_bytes = total_bytes if end.name == "shm" else step_bytes
            return windows.fill(runs, positions + first, end, most_bytes)

        while first < len(keys):
            if self._closed:
                return first, "unavailable"
            stop = first + MAX_KEYS_PER_CALL
            if not self._is_safely_fast(s_per_byte):
                stop = first + math.ceil(len(keys) / _PACE_STEPS)
            into, began = StreamedBuffers(sizes[first:stop], fill, s_per_byte), time.monotonic()
            count = self._client.get(
                keys[first:stop], into, deadline_s=due - began, reported=self._reported
            )
            arrived_bytes, now = int(into.sizes[:count].sum()), time.monotonic()
            first += count
            due += arrived_bytes * s_per_byte
            if count < len(into.sizes):
                if now >= due:
                    self._bytes_per_s = 0.0
                    return first, "slow"
                return first, "evicted" if self._client.transport else "unavailable"
            self._bytes_per_s = arrived_bytes / (now - began)
        return first, None

    def _is_safely_fast(self, recompute_s_per_byte: float) -> bool:
        if self._bytes_per_s is None:
            return self._client.transport == "shm"
        return self._bytes_per_s * recompute_s_per_byte >= _SAFE_SPEED_RATIO


def _whole_blocks(runs: Sequence[Run], pieces: int) -> int:
    blocks = 0
    for run in runs:
        blocks += min(max(pieces, 0), len(run.keys)) // run.format.parts
        pieces -= len(run.keys)
    return blocks

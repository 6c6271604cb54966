"""Loads blocks into an engine's memory in the background. Any failure ends as a short count."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from kvstore.client import Client
from kvstore.engine.copy_stream import CopyStream
from kvstore.engine.cost_model import SLACK_S, UNWEIGHED_SLACK_S
from kvstore.engine.runs import Run, Shortfall, TransferResult
from kvstore.wire.deadline import SLOWEST_BYTES_PER_S

MAX_LOADS = 4096
# A load that is given up loses the batch under way, so a batch is a small part of the load.
_BATCHES_PER_LOAD = 16
_log = logging.getLogger("kvstore.engine")


class Loader:
    """Fetches one batch of blocks while it scatters the one before into the engine's memory.

    The engine's thread calls `load`, which never waits. `reported` is as for `Client.get`.
    """

    def __init__(
        self, client: Client, device: torch.device, largest_block_bytes: int, reported: bool = False
    ) -> None:
        self._client = client
        self._reported = reported
        self._fetching = CopyStream(device, largest_block_bytes)
        self._placing = CopyStream(device, largest_block_bytes)
        self._buffers = deque(self._fetching.new_device_buffer() for _ in range(2))
        self._room = threading.Semaphore(MAX_LOADS)
        self._closed = False
        self._fetcher = ThreadPoolExecutor(1, "kvstore-load")
        self._placer = ThreadPoolExecutor(1, "kvstore-place")

    def load(self, runs: Sequence[Run], allowance_s: float | None) -> Future[TransferResult]:
        """Loads the runs in turn, up to the first block that is missing, and counts over them all.

        The load is given up once it is too slow to end within `allowance_s`, which is the time
        that recomputing would take. Time in the queue counts.
        """
        if not self._room.acquire(blocking=False):
            refused: Future[TransferResult] = Future()
            refused.set_result(TransferResult(0, shortfall="busy"))
            return refused
        queued_at = time.monotonic()
        return self._fetcher.submit(self._load, runs, allowance_s, queued_at, self._fetching.mark())

    def close(self) -> None:
        """Ends every load after its batch under way."""
        self._closed = True
        self._fetcher.shutdown()
        self._placer.shutdown()

    def _load(
        self,
        runs: Sequence[Run],
        allowance_s: float | None,
        queued_at: float,
        mark: torch.cuda.Event | None,
    ) -> TransferResult:
        placings: deque[Future[None]] = deque()

        def place(run: Run, first: int, batch: torch.Tensor) -> None:
            """When this returns, the other buffer is free for the next batch."""
            placings.append(self._placer.submit(self._place, run, first, batch, mark))
            self._buffers.rotate()
            if len(placings) == len(self._buffers):
                placings.popleft().result()

        try:
            waited_s = time.monotonic() - queued_at
            with self._fetching.after(mark):
                # The wait for the engine's own step is no fault of the tier's.
                started = time.monotonic() - waited_s
                blocks, shortfall = self._fetch(runs, place, allowance_s, started)
            while placings:
                placings.popleft().result()
            return TransferResult(blocks, time.monotonic() - started, shortfall)
        except Exception:
            _log.exception("kvstore: a load failed, so its tokens are recomputed")
            return TransferResult(0, shortfall="error")
        finally:
            wait(placings)
            self._room.release()

    def _place(
        self, run: Run, first: int, batch: torch.Tensor, mark: torch.cuda.Event | None
    ) -> None:
        with self._placing.after(mark):
            run.scatter(first, batch)

    def _fetch(
        self,
        runs: Sequence[Run],
        place: Callable[[Run, int, torch.Tensor], None],
        allowance_s: float | None,
        started: float,
    ) -> tuple[int, Shortfall | None]:
        total_bytes = sum(run.stored_bytes for run in runs)
        due = started + SLACK_S
        if allowance_s is None:
            allowance_s = total_bytes / SLOWEST_BYTES_PER_S
            due = time.monotonic() + UNWEIGHED_SLACK_S
        batch_bytes = min(total_bytes // _BATCHES_PER_LOAD, self._fetching.buffer_bytes)
        loaded = 0
        for run in runs:
            step = max(run.format.blocks_per_batch(batch_bytes), 1)
            reported = self._reported and not run.checkpoint
            for first in range(0, run.blocks, step):
                if self._closed:
                    return loaded, "unavailable"
                batch = run.batch(self._buffers[0], min(step, run.blocks - first))
                due += allowance_s * batch.nbytes / total_bytes
                keys, buffers = run.pieces(first, batch)
                left_s = due - time.monotonic()
                pieces = self._client.get(keys, buffers, deadline_s=left_s, reported=reported)
                behind = time.monotonic() >= due
                if count := pieces // run.format.parts:
                    place(run, first, batch[:count])
                    loaded += count
                if count < len(batch):
                    gone: Shortfall = "evicted" if self._client.transport else "unavailable"
                    return loaded, "slow" if behind else gone
        return loaded, None

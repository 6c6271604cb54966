"""Loads and saves in the background. Whatever goes wrong in one ends as a short count."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Literal

import torch

from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.client import Client
from kvstore.engine.choice import SLACK_S, UNWEIGHED_SLACK_S
from kvstore.engine.fp8 import Fp8
from kvstore.engine.lane import Lane, Rearrange
from kvstore.wire.deadline import SLOWEST_BYTES_PER_S

STAGING_BYTES = 512 << 20
MAX_JOBS = 4096
# A load that is given up loses the window under way, so a window is a small share of it.
_WINDOWS_PER_LOAD = 16

Shortfall = Literal["busy", "error", "evicted", "full", "slow", "staging_full", "unavailable"]
_log = logging.getLogger("kvstore.engine")


@dataclass(frozen=True)
class Moved:
    """How many leading blocks a job moved, and why no more."""

    blocks: int
    seconds: float = 0.0
    shortfall: Shortfall | None = None


@dataclass(eq=False)
class Saving:
    # Set once the engine's memory is no longer read. That does not depend on the tier's speed.
    released: threading.Event = field(default_factory=threading.Event)
    moved: Future[Moved] = field(default_factory=Future)
    stored_blocks: int = 0
    refused: Shortfall | None = None


class Transfers:
    """A block is `parts` stored pieces of equal size, and `keys` has one key for each piece."""

    def __init__(
        self,
        client: Client,
        device: torch.device,
        block_bytes: int,
        parts: int = 1,
        model: str | None = None,
        reported: bool = False,
        fp8: Fp8 | None = None,
    ) -> None:
        """`model` is the name that a purge goes by, and `reported` is as for the client."""
        self._fp8 = fp8
        self._model = model
        self._reported = reported
        self._client = client
        self.block_bytes = fp8.block_bytes if fp8 else block_bytes  # as stored
        self._parts = parts
        self._inward, self._placing, self._outward = (
            Lane(device, self.block_bytes) for _ in range(3)
        )
        self._window_blocks = min(self._inward.window_blocks, MAX_KEYS_PER_CALL // parts)
        self._load_windows = [self._inward.new_device_window() for _ in range(2)]
        self._spare_windows: list[torch.Tensor] = []
        self._staging = threading.Semaphore(max(STAGING_BYTES // self._load_windows[0].nbytes, 1))
        self._jobs = threading.Semaphore(MAX_JOBS)
        self._closed = False
        self._loader, self._placer, self._stager, self._sender = (
            ThreadPoolExecutor(1, f"kvstore-{name}") for name in ("load", "place", "stage", "send")
        )

    def load(
        self, keys: Sequence[bytes], scatter: Rearrange, block_s: float | None
    ) -> Future[Moved]:
        """Gives up once it is behind an engine that recomputes a block in `block_s`."""
        if not self._jobs.acquire(blocking=False):
            refused: Future[Moved] = Future()
            refused.set_result(Moved(0, shortfall="busy"))
            return refused
        scatter = self._fp8.unpacking(scatter) if self._fp8 else scatter
        return self._loader.submit(self._load, keys, scatter, block_s, self._inward.mark())

    def save(
        self, keys: Sequence[bytes], parent: bytes | None, gather: Rearrange, hold_s: float
    ) -> Saving:
        """Copies the blocks out, then sends them. What finds no room in `hold_s` is dropped."""
        saving = Saving()
        gather = self._fp8.packing(gather) if self._fp8 else gather
        if self._jobs.acquire(blocking=False):
            until, mark = time.monotonic() + hold_s, self._outward.mark()
            self._stager.submit(self._stage, saving, keys, parent, gather, until, mark)
        else:
            saving.released.set()
            saving.moved.set_result(Moved(0, shortfall="busy"))
        return saving

    def close(self) -> None:
        """Ends every job after its window under way."""
        self._closed = True
        for threads in (self._loader, self._placer, self._stager, self._sender):
            threads.shutdown()

    def _load(
        self,
        keys: Sequence[bytes],
        scatter: Rearrange,
        block_s: float | None,
        mark: torch.cuda.Event | None,
    ) -> Moved:
        placings: deque[Future[None]] = deque()

        def place(first: int, window: torch.Tensor) -> None:
            """One window is scattered while the next arrives. On return the other is free."""
            placings.append(self._placer.submit(self._place, scatter, first, window, mark))
            if len(placings) == len(self._load_windows):
                placings.popleft().result()

        try:
            with self._inward.after(mark):
                started = time.monotonic()
                blocks, shortfall = self._fetch(keys, place, block_s, started)
            while placings:
                placings.popleft().result()
            return Moved(blocks, time.monotonic() - started, shortfall)
        except Exception:
            _log.exception("kvstore: a load failed, so its tokens are recomputed")
            return Moved(0, shortfall="error")
        finally:
            wait(placings)
            self._jobs.release()

    def _place(
        self, scatter: Rearrange, first: int, window: torch.Tensor, mark: torch.cuda.Event | None
    ) -> None:
        with self._placing.after(mark):
            scatter(first, window)

    def _fetch(
        self, keys: Sequence[bytes], place: Rearrange, block_s: float | None, started: float
    ) -> tuple[int, Shortfall | None]:
        slack_s = SLACK_S
        if block_s is None:
            block_s, slack_s = self.block_bytes / SLOWEST_BYTES_PER_S, UNWEIGHED_SLACK_S
        total = len(keys) // self._parts
        step = min(max(total // _WINDOWS_PER_LOAD, 1), self._window_blocks)
        for turn, first in enumerate(range(0, total, step)):
            if self._closed:
                return first, "unavailable"
            window = self._load_windows[turn % 2][: min(step, total - first)]
            due = started + slack_s + (first + len(window)) * block_s
            pieces = self._pieces(keys, first, window)
            left_s = due - time.monotonic()
            count = self._client.get(*pieces, deadline_s=left_s, reported=self._reported)
            count //= self._parts
            behind = time.monotonic() >= due
            if count:
                place(first, window[:count])
            if count < len(window):
                return first + count, "slow" if behind else self._or_unavailable("evicted")
        return total, None

    def _stage(
        self,
        saving: Saving,
        keys: Sequence[bytes],
        parent: bytes | None,
        gather: Rearrange,
        until: float,
        mark: torch.cuda.Event | None,
    ) -> None:
        shortfall: Shortfall | None = None
        total = len(keys) // self._parts
        try:
            with self._outward.after(mark):
                for first in range(0, total, self._window_blocks):
                    if saving.refused or self._closed or not self._client.transport:
                        shortfall = "unavailable"
                        break
                    if not self._staging.acquire(timeout=max(until - time.monotonic(), 0)):
                        shortfall = "staging_full"
                        break
                    count = min(self._window_blocks, total - first)
                    window = self._fill_window(first, count, gather)
                    self._sender.submit(self._send, saving, keys, parent, first, count, window)
        except Exception:
            _log.exception("kvstore: a save failed, so it is dropped")
            shortfall = "error"
        saving.released.set()
        self._sender.submit(self._end_save, saving, shortfall)

    def _fill_window(self, first: int, count: int, gather: Rearrange) -> torch.Tensor:
        try:
            spare = self._spare_windows
            window = spare.pop() if spare else self._outward.new_window()
            self._outward.from_engine(window[:count], first, gather)
        except Exception:
            self._staging.release()
            raise
        return window

    def _send(
        self,
        saving: Saving,
        keys: Sequence[bytes],
        parent: bytes | None,
        first: int,
        count: int,
        window: torch.Tensor,
    ) -> None:
        try:
            if saving.refused:
                return
            if self._closed:
                saving.refused = "unavailable"
            # A block is never read without its parent, unless a replica is known to hold that.
            elif not (first or self._reported) and parent and not self._client.lookup([parent]):
                saving.refused = self._or_unavailable("evicted")
            else:
                parent = keys[first * self._parts - 1] if first else parent
                stored = self._client.put(
                    *self._pieces(keys, first, window[:count]),
                    parent,
                    model=self._model,
                    reported=self._reported,
                )
                saving.stored_blocks += stored // self._parts
                if stored < count * self._parts:
                    saving.refused = self._or_unavailable("full")
        except Exception:
            _log.exception("kvstore: a save failed, so it is dropped")
            saving.refused = "error"
        finally:
            self._spare_windows.append(window)
            self._staging.release()

    def _end_save(self, saving: Saving, shortfall: Shortfall | None) -> None:
        self._jobs.release()
        saving.moved.set_result(Moved(saving.stored_blocks, shortfall=saving.refused or shortfall))

    def _pieces(
        self, keys: Sequence[bytes], first: int, window: torch.Tensor
    ) -> tuple[Sequence[bytes], torch.Tensor]:
        count = len(window) * self._parts
        return keys[first * self._parts :][:count], window.view(count, -1)

    def _or_unavailable(self, shortfall: Shortfall) -> Shortfall:
        return shortfall if self._client.transport else "unavailable"

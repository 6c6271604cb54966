"""Saves blocks from an engine's memory in the background. Any failure ends as a short count."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.client import Client
from kvstore.client.buffers import HostBuffers, JoinedBuffers
from kvstore.engine.copy_stream import CopyStream, buffer_bytes, mark_engine_work, new_host_buffer
from kvstore.engine.runs import Run, Shortfall, TransferResult
from kvstore.transport.owned import OwnedMemory

STAGING_BYTES = 512 << 20
MAX_SAVES = 4096
# A put costs the same bookkeeping at any size, so one sends up to this fraction of the staging.
_PUT_FRACTION = 0.5
_PARENT_POLL_S = 0.005
_log = logging.getLogger("kvstore.engine")


@dataclass(eq=False)
class Saving:
    """A save under way. Only the saver's threads change it."""

    # Set once the engine's memory is no longer read. That does not depend on the tier's speed.
    released: threading.Event = field(default_factory=threading.Event)
    ended: Future[TransferResult] = field(default_factory=Future)
    stored_blocks: int = 0
    refused: Shortfall | None = None


class _Staged(NamedTuple):
    """A staging buffer that holds so many `blocks` of a run, from its block `first` on."""

    first: int
    blocks: int
    buffer: OwnedMemory


class Saver:
    """One thread copies blocks into staging buffers, and another sends those to the tier.

    The engine's thread calls `save`, which never waits. `model` and `reported` are as for
    `Client.put`.
    """

    def __init__(
        self,
        client: Client,
        device: torch.device,
        largest_block_bytes: int,
        model: str | None = None,
        reported: bool = False,
    ) -> None:
        self._client = client
        self._model = model
        self._reported = reported
        self._device = device
        self._stream = CopyStream(device)
        self._buffer_bytes = buffer_bytes(device, largest_block_bytes)
        self._spare_buffers: list[OwnedMemory] = []
        buffers = max(STAGING_BYTES // self._buffer_bytes, 1)
        self._staging = threading.Semaphore(buffers)
        self._buffers_per_put = max(int(_PUT_FRACTION * buffers), 1)
        self._room = threading.Semaphore(MAX_SAVES)
        self._closed = False
        self._stager = ThreadPoolExecutor(1, "kvstore-stage")
        self._sender = ThreadPoolExecutor(1, "kvstore-send")

    def save(self, run: Run, hold_s: float, parent_wait_s: float = 0.0) -> Saving:
        """Copies the blocks out, then sends them. What finds no staging in `hold_s` is dropped.

        `parent_wait_s` is for a run whose parent another process is saving at the same time.
        """
        saving = Saving()
        if self._room.acquire(blocking=False):
            until, mark = time.monotonic() + hold_s, mark_engine_work(self._device)
            self._stager.submit(self._stage, saving, run, until, parent_wait_s, mark)
        else:
            saving.released.set()
            saving.ended.set_result(TransferResult(0, shortfall="busy"))
        return saving

    def close(self) -> None:
        """Ends every save after its batch under way."""
        self._closed = True
        self._stager.shutdown()
        self._sender.shutdown()

    def _stage(
        self,
        saving: Saving,
        run: Run,
        until: float,
        parent_wait_s: float,
        mark: torch.cuda.Event | None,
    ) -> None:
        shortfall: Shortfall | None = None
        most_blocks = MAX_KEYS_PER_CALL // run.format.parts // self._buffers_per_put
        step = min(self._buffer_bytes // run.format.stored_bytes, most_blocks)
        staged: list[_Staged] = []

        def send_staged() -> None:
            if staged:
                self._sender.submit(self._send, saving, run, staged.copy())
                staged.clear()

        try:
            # A block is never read without its parent, unless a replica is known to hold that.
            if run.parent and not self._reported:
                self._sender.submit(self._check_parent, saving, run.parent, parent_wait_s)
            if mark:
                mark.synchronize()
            with self._stream.current():
                for first in range(0, run.blocks, step):
                    if saving.refused or self._closed or not self._client.transport:
                        shortfall = "unavailable"
                        break
                    if not self._staging.acquire(timeout=max(until - time.monotonic(), 0)):
                        shortfall = "staging_full"
                        break
                    count = min(step, run.blocks - first)
                    staged.append(_Staged(first, count, self._fill_buffer(run, first, count)))
                    if len(staged) == self._buffers_per_put:
                        send_staged()
        except Exception:
            _log.exception("kvstore: a save failed, so it is dropped")
            shortfall = "error"
        send_staged()
        saving.released.set()
        self._sender.submit(self._end, saving, shortfall)

    def _fill_buffer(self, run: Run, first: int, count: int) -> OwnedMemory:
        try:
            spare = self._spare_buffers
            buffer = spare.pop() if spare else new_host_buffer(self._device, self._buffer_bytes)
            positions = np.arange(first * run.format.parts, (first + count) * run.format.parts)
            rows = run.rows(buffer.array, len(positions))
            if self._device.type == "cpu":
                run.gather(positions, rows)
            else:
                run.gather(positions, on_device := torch.empty_like(rows, device=self._device))
                rows.copy_(on_device)
        except Exception:
            self._staging.release()
            raise
        return buffer

    def _check_parent(self, saving: Saving, parent: bytes, wait_s: float) -> None:
        give_up_at = time.monotonic() + wait_s
        while not self._closed and not self._client.lookup([parent], is_prompt=False):
            if time.monotonic() >= give_up_at or not self._client.transport:
                saving.refused = self._or_unavailable("evicted")
                return
            time.sleep(_PARENT_POLL_S)

    def _send(self, saving: Saving, run: Run, staged: list[_Staged]) -> None:
        try:
            if self._closed:
                saving.refused = saving.refused or "unavailable"
            if saving.refused:
                return
            parts, payloads = run.format.parts, []
            first, stop = staged[0].first, staged[-1].first + staged[-1].blocks
            # A write that outlasts its put is never committed, so the buffers are free afterwards.
            for _, count, buffer in staged:
                payload = run.rows(buffer.array, count * parts).view(-1).numpy().data
                sizes = np.full(count * parts, run.format.piece_bytes)
                payloads.append(HostBuffers([payload], sizes, buffer))
            stored = self._client.put(
                keys := run.keys[first * parts : stop * parts],
                JoinedBuffers(payloads),
                run.keys[first * parts - 1] if first and not run.checkpoint else run.parent,
                model=self._model,
                reported=self._reported and not run.checkpoint,
                checkpoint=run.checkpoint,
                required=True,
                ttl_s=run.ttl_s,
                age_s=run.age_s,
            )
            saving.stored_blocks += stored // run.format.parts
            if stored < len(keys):
                saving.refused = self._or_unavailable("full")
        except Exception:
            _log.exception("kvstore: a save failed, so it is dropped")
            saving.refused = "error"
        finally:
            self._spare_buffers += [each.buffer for each in staged]
            self._staging.release(len(staged))

    def _end(self, saving: Saving, shortfall: Shortfall | None) -> None:
        self._room.release()
        shortfall = saving.refused or shortfall
        saving.ended.set_result(TransferResult(saving.stored_blocks, shortfall=shortfall))

    def _or_unavailable(self, shortfall: Shortfall) -> Shortfall:
        return shortfall if self._client.transport else "unavailable"

"""The buffers through which a load passes on its way into the engine's memory."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from kvstore.base.arrays import Numbers
from kvstore.engine.copy_stream import CopyStream, new_device_buffer, new_host_buffer
from kvstore.engine.runs import Run
from kvstore.transport.contract import ClientEnd
from kvstore.transport.owned import OwnedMemory, batch_of
from kvstore.transport.shm import ArenaReader

# A load that needs no window checks its deadline after this many bytes.
_IN_PLACE_BYTES = 256 << 20
# A window, and its owner if UCX may write to it directly.
_Borrowed = tuple[torch.Tensor, OwnedMemory | None]


class _WindowPool:
    """Windows of one size, which grow in number as needed. The lock guards the idle ones.

    A window that a late UCX transfer may still write to is held back. While any is, the others are
    filled through UCX's own staging, so a frozen shard can at most double their number.
    """

    def __init__(self, make: Callable[[], OwnedMemory], count: int = 0) -> None:
        self._make = make
        self._idle = [make() for _ in range(count)]
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self) -> Iterator[_Borrowed]:
        with self._lock:
            usable = [window for window in self._idle if not window.transfers]
            none_held_back = len(usable) == len(self._idle)
            if usable:
                self._idle.remove(usable[-1])
        window = usable[-1] if usable else self._make()
        try:
            yield window.array, window if none_held_back else None
        finally:
            with self._lock:
                self._idle.append(window)


class LoadWindows:
    """Lends windows to the loads of one size class, and scatters each window once it is full.

    A load's exchanges with different shards call `fill` from different threads. On a GPU they take
    turns with a fixed number of windows in device memory. A window in host memory is made when an
    exchange finds none free, so that a slow shard keeps no other waiting. On a CPU over `shm`,
    pieces go from the arena to the engine's pages with no window.
    """

    def __init__(self, device: torch.device, window_bytes: int, device_windows: int) -> None:
        self._device = device
        self._window_bytes = window_bytes
        count = device_windows if self._is_staged else 0
        self._on_host = _WindowPool(partial(new_host_buffer, device, window_bytes))
        self._on_device = _WindowPool(partial(new_device_buffer, device, window_bytes), count)
        self._streams: SimpleQueue[CopyStream] = SimpleQueue()
        for _ in range(count):
            self._streams.put(CopyStream(device))

    @property
    def _is_staged(self) -> bool:
        """Whether the engine's memory can be filled only from a window on its own device."""
        return self._device.type != "cpu"

    def fill(
        self, runs: Sequence[Run], positions: Numbers, end: ClientEnd, most_bytes: int
    ) -> Generator[list[Any], None, None]:
        """Yields windows of up to `most_bytes` for the pieces at `positions` of all the runs."""
        in_place = all(run.scatter_extents and not run.format.fp8 for run in runs)
        if in_place and end.name == "shm" and not self._is_staged:
            for run, some in _cut(runs, positions, _IN_PLACE_BYTES):
                assert run.scatter_extents
                size_bytes = len(some) * run.format.piece_bytes
                yield [ArenaReader(size_bytes, partial(run.scatter_extents, some))]
            return
        cuts = _cut(runs, positions, min(most_bytes, self._window_bytes))
        if not (self._is_staged and end.reaches(self._device)):
            for run, some in cuts:
                with self._on_host.borrow() as (window, owner):
                    rows = run.rows(window, len(some))
                    yield batch_of([rows.view(-1).numpy().data], owner)
                    self._scatter_from_host(run, some, rows)
            return
        # Over `shm` one stream orders every copy and scatter, so the device is awaited only once.
        # A NIC obeys no stream, so there each scatter must end before the next window is filled.
        for turn in [cuts] if end.name == "shm" else ([cut] for cut in cuts):
            with self._device_window() as (window, owner):
                for run, some in turn:
                    rows = run.rows(window, len(some))
                    yield batch_of([rows.view(-1)], owner)
                    run.scatter(some, rows)

    def _scatter_from_host(self, run: Run, positions: Numbers, rows: torch.Tensor) -> None:
        if not self._is_staged:
            with torch.inference_mode():
                run.scatter(positions, rows)
            return
        with self._device_window() as (window, _):
            run.scatter(positions, run.rows(window, len(rows)).copy_(rows, non_blocking=True))

    @contextmanager
    def _device_window(self) -> Iterator[_Borrowed]:
        # Each holder is bound by its own deadline, so this wait is bounded too.
        stream = self._streams.get()
        try:
            with self._on_device.borrow() as borrowed, stream.current():
                yield borrowed
        finally:
            self._streams.put(stream)


def _cut(
    runs: Sequence[Run], positions: Numbers, window_bytes: int
) -> Iterator[tuple[Run, Numbers]]:
    """Yields a run and positions within it for each window. A window has at least one piece."""
    start = 0
    for run in runs:
        first, stop = np.searchsorted(positions, [start, start + len(run.keys)]).tolist()
        own, step = positions[first:stop] - start, max(window_bytes // run.format.piece_bytes, 1)
        for offset in range(0, len(own), step):
            yield run, own[offset : offset + step]
        start += len(run.keys)

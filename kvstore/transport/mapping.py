"""An arena mapped into this process and faulted in ahead of use."""

import io
import mmap
import os
import threading

import numpy as np

from kvstore.transport.host_pages import prefer_huge_pages, spread_over_nodes

_STEP_BYTES = 16 << 20
_FOLLOW_S = 0.05


class ArenaMapping:
    """An arena mapped into this process, by the shard that owns it or by a `shm` client.

    The first touch of a page is several times slower than a copy, so a background thread touches
    every page ahead of use. In a client it begins only with the first payload, because page tables
    for a large arena take gigabytes, and a scheduler's client never needs them. The condition
    guards how far that thread has come.
    """

    def __init__(self, descriptor: int, owner: bool) -> None:
        prefer_huge_pages(memory := mmap.mmap(descriptor, 0))
        if owner:
            spread_over_nodes(memory)
        self.view = memoryview(memory)
        self._faulted_bytes = 0
        self._progress = threading.Condition()
        self._stopped = threading.Event()
        self._wanted = threading.Event()
        if owner:
            self._wanted.set()
        # The descriptor is the caller's to close, so the thread gets one of its own.
        arena = open(os.dup(descriptor), "rb", buffering=0)  # noqa: SIM115
        threading.Thread(
            target=self._fault_in, args=(arena, owner), name="kvstore-fault-in", daemon=True
        ).start()

    def start_faulting(self) -> None:
        if not self._wanted.is_set():
            self._wanted.set()

    def stop_faulting(self) -> None:
        with self._progress:
            self._stopped.set()
            self._progress.notify_all()
        self._wanted.set()

    def await_faulted(self, end_bytes: int) -> bool:
        """Waits until the pages up to there exist. Returns False once the mapping is given up."""
        self.start_faulting()
        with self._progress:
            self._progress.wait_for(
                lambda: self._faulted_bytes >= end_bytes or self._stopped.is_set()
            )
        return not self._stopped.is_set()

    def _fault_in(self, arena: io.FileIO, owner: bool) -> None:
        self._wanted.wait()
        memory = np.frombuffer(self.view, np.uint8)
        with arena:
            while (start := self._faulted_bytes) < len(memory) and not self._stopped.is_set():
                end = min(start + _STEP_BYTES, len(memory))
                # A page counts against the container that touches it first: let that be the shard.
                if owner or os.fstat(arena.fileno()).st_blocks * 512 >= end:
                    memory[start : end : mmap.PAGESIZE].max()  # reads, without the GIL
                    with self._progress:
                        self._faulted_bytes = end
                        self._progress.notify_all()
                else:
                    self._stopped.wait(_FOLLOW_S)

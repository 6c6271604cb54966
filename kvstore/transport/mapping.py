"""An arena mapped into this process and faulted in ahead of use."""

import io
import mmap
import os
import threading

import numpy as np

_STEP_BYTES = 16 << 20
_FOLLOW_S = 0.05


class ArenaMapping:
    """An arena mapped into this process, by the shard that owns it or by a `shm` client.

    The first touch of a page is several times slower than a copy, so a background thread touches
    every page ahead of use.
    """

    def __init__(self, descriptor: int, owner: bool) -> None:
        self.view = memoryview(mmap.mmap(descriptor, 0))
        self._stopped = threading.Event()
        # The descriptor is the caller's to close, so the thread gets one of its own.
        arena = open(os.dup(descriptor), "rb", buffering=0)  # noqa: SIM115
        threading.Thread(
            target=self._fault_in, args=(arena, owner), name="kvstore-fault-in", daemon=True
        ).start()

    def stop_faulting(self) -> None:
        self._stopped.set()

    def _fault_in(self, arena: io.FileIO, owner: bool) -> None:
        memory = np.frombuffer(self.view, np.uint8)
        done_bytes = 0
        with arena:
            while done_bytes < len(memory) and not self._stopped.is_set():
                end = min(done_bytes + _STEP_BYTES, len(memory))
                # A page counts against the container that touches it first: let that be the shard.
                if owner or os.fstat(arena.fileno()).st_blocks * 512 >= end:
                    memory[done_bytes : end : mmap.PAGESIZE].max()  # reads, without the GIL
                    done_bytes = end
                else:
                    self._stopped.wait(_FOLLOW_S)

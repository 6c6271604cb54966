"""Copies between a caller's tensors and memory that their device reaches by itself."""

import logging
import threading
import weakref
from contextlib import suppress

import torch

from kvstore.transport.windows import ExtentCursor
from kvstore.wire.packed import ProtocolError

# Pinning holds up the engine's launches, so it is done a little at a time. No copy may span two.
PIN_BYTES = 64 << 20
_PORTABLE = 1  # cudaHostRegisterPortable: for every device
_log = logging.getLogger("kvstore.client")


class PinnedArena:
    """A mapped arena that `ShmClientEnd` lets a GPU copy to and from directly.

    Each stretch of it is pinned once, when a GPU first needs it. The lock guards the set of pinned
    stretches.
    """

    def __init__(self, view: memoryview) -> None:
        with torch.inference_mode(False):
            self.memory = torch.frombuffer(view, dtype=torch.uint8)
        self._lock = threading.Lock()
        self._pinned: set[int] = set()  # addresses
        self._refused = False
        weakref.finalize(self, _unpin, self._pinned, view).atexit = False

    def pin(self, offset: int, device: torch.device) -> None:
        stretch = self.memory[offset - offset % PIN_BYTES :][:PIN_BYTES]
        with self._lock, torch.cuda.device(device):
            if self._refused or (address := stretch.data_ptr()) in self._pinned:
                return
            runtime = torch.cuda.cudart()
            if not (error := int(runtime.cudaHostRegister(address, len(stretch), _PORTABLE))):
                self._pinned.add(address)
                return
            self._refused = True
            _log.warning("kvstore cannot pin the arena (CUDA error %d), so it loads slower", error)
            # CUDA reports the error again at the next launch, which must not be the engine's.
            with suppress(RuntimeError):
                torch.ones(1, device=device)


def copy_tensors(
    memory: torch.Tensor,
    cursor: ExtentCursor,
    parts: list[torch.Tensor],
    to_memory: bool,
    arena: PinnedArena | None = None,
) -> None:
    """Copies on the current stream. Once this returns or raises, no copy is under way."""
    try:
        for part in parts:
            for offset, length in cursor.take(len(part)).tolist():
                if offset + length > len(memory):
                    raise ProtocolError("extents lie outside the arena")
                while step := min(length, PIN_BYTES - offset % PIN_BYTES):
                    if arena and part.is_cuda:
                        arena.pin(offset, part.device)
                    pair = memory[offset : offset + step], part[:step]
                    target, source = pair if to_memory else pair[::-1]
                    target.copy_(source, non_blocking=True)
                    part, offset, length = part[step:], offset + step, length - step
    finally:
        if parts and parts[0].is_cuda:
            torch.cuda.current_stream(parts[0].device).synchronize()


def _unpin(addresses: set[int], still_mapped: memoryview) -> None:
    for address in addresses:
        torch.cuda.cudart().cudaHostUnregister(address)

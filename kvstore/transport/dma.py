"""Copies between a caller's tensors and memory that their device reaches by itself."""

import logging
import threading
import weakref
from contextlib import suppress

import torch

from kvstore.transport.mapping import ArenaMapping
from kvstore.transport.windows import ExtentCursor
from kvstore.wire.packed import ProtocolError

# Pinning holds up the engine's launches, so it is done a little at a time. No copy may span two.
PIN_BYTES = 64 << 20
_PORTABLE = 1  # cudaHostRegisterPortable: for every device
_log = logging.getLogger("kvstore.client")


class PinnedArena:
    """A mapped arena that `ShmClientEnd` lets a GPU copy to and from directly.

    A background thread pins it from start to end, so no load waits for that. A copy from a stretch
    that is not pinned yet is right too, only slower.
    """

    def __init__(self, mapping: ArenaMapping, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.memory = torch.frombuffer(mapping.view, dtype=torch.uint8)
        self._addresses: list[int] = []
        weakref.finalize(self, _unpin, self._addresses, mapping.view).atexit = False
        self.pinning = threading.Thread(
            target=self._pin_all, args=(mapping, device), name="kvstore-pin", daemon=True
        )
        self.pinning.start()

    def _pin_all(self, mapping: ArenaMapping, device: torch.device) -> None:
        for start in range(0, len(self.memory), PIN_BYTES):
            stretch = self.memory[start : start + PIN_BYTES]
            if not (mapping.await_faulted(start + len(stretch)) and _pin(stretch, device)):
                return
            self._addresses.append(stretch.data_ptr())


class TensorCopies:
    """Queues copies between tensors and `memory` at a cursor's extents, on the current stream.

    The user must call `close`, after which no copy is under way.
    """

    def __init__(self, memory: torch.Tensor, cursor: ExtentCursor, to_memory: bool) -> None:
        self._memory = memory
        self._cursor = cursor
        self._to_memory = to_memory
        self._streams: set[torch.cuda.Stream] = set()

    def queue(self, parts: list[torch.Tensor]) -> None:
        if parts and parts[0].is_cuda:
            self._streams.add(torch.cuda.current_stream(parts[0].device))
        for part in parts:
            for offset, length in self._cursor.take(len(part)).tolist():
                if offset + length > len(self._memory):
                    raise ProtocolError("extents lie outside the arena")
                while step := min(length, PIN_BYTES - offset % PIN_BYTES):
                    pair = self._memory[offset : offset + step], part[:step]
                    target, source = pair if self._to_memory else pair[::-1]
                    target.copy_(source, non_blocking=True)
                    part, offset, length = part[step:], offset + step, length - step

    def close(self) -> None:
        for stream in self._streams:
            stream.synchronize()


def _pin(stretch: torch.Tensor, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(stretch.data_ptr(), len(stretch), _PORTABLE)):
            _log.warning("kvstore cannot pin the arena (CUDA error %d), so it loads slower", error)
            # CUDA reports the error again at the next launch, which must not be the engine's.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
    return not error


def _unpin(addresses: list[int], still_mapped: memoryview) -> None:
    for address in addresses:
        torch.cuda.cudart().cudaHostUnregister(address)

"""Copies to and from an engine's memory that run beside the engine's own work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kvstore.transport.owned import OwnedMemory

# On a CPU a buffer should stay in the cache. On a GPU kernel launches cost most.
_BUFFER_BYTES = {"cpu": 16 << 20, "cuda": 32 << 20}


def buffer_bytes(device: torch.device, least_bytes: int) -> int:
    return max(_BUFFER_BYTES[device.type if device.type == "cuda" else "cpu"], least_bytes)


def new_host_buffer(device: torch.device, size_bytes: int) -> OwnedMemory:
    pinned = device.type == "cuda"
    buffer = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    return OwnedMemory(buffer, buffer.data_ptr())


def new_device_buffer(device: torch.device, size_bytes: int) -> OwnedMemory:
    buffer = torch.empty(size_bytes, dtype=torch.uint8, device=device)
    if device.type == "cuda":
        # The allocator may hand out memory that queued kernels use, and a NIC waits for none.
        torch.cuda.current_stream(device).synchronize()
    return OwnedMemory(buffer, buffer.data_ptr(), buffer.device.index)


def mark_engine_work(device: torch.device) -> torch.cuda.Event | None:
    """Marks the end of the work that the engine has queued. Call it on the engine's thread."""
    if device.type != "cuda":
        return None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event


class CopyStream:
    """A CUDA stream for the copies of a load or a save, which one thread uses at a time.

    On a CPU there is no stream, and copies simply run on the calling thread.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Copies inside this context run on the stream, and have all ended when it is left."""
        if self._stream is None:
            with torch.inference_mode():
                yield
            return
        torch.cuda.set_device(self._stream.device)
        try:
            with torch.inference_mode(), torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()

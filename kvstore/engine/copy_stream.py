"""Copies to and from an engine's memory that run beside the engine's own work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# Moves blocks between the engine's memory and a buffer on the engine's device. The buffer is
# bytes, with one row for each block. The number is the index of the buffer's first block.
Rearrange = Callable[[int, torch.Tensor], None]

# On a CPU a buffer should stay in the cache. On a GPU kernel launches cost most.
_BUFFER_BYTES = {"cpu": 16 << 20, "cuda": 64 << 20}


class CopyStream:
    """One stage of a transfer, used by one thread of a `Loader` or a `Saver`.

    On CUDA it has a stream of its own and pinned buffers. On a CPU the engine's pages are copied
    straight to or from the buffer that the client uses.
    """

    def __init__(self, device: torch.device, largest_block_bytes: int) -> None:
        on_gpu = device.type == "cuda"
        self.buffer_bytes = max(_BUFFER_BYTES["cuda" if on_gpu else "cpu"], largest_block_bytes)
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._device = device

    def new_device_buffer(self) -> torch.Tensor:
        return torch.zeros(self.buffer_bytes, dtype=torch.uint8, device=self._device)

    def new_host_buffer(self) -> torch.Tensor:
        pinned = self._stream is not None
        return torch.empty(self.buffer_bytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def mark(self) -> torch.cuda.Event | None:
        """Marks the end of the work that the engine has queued. Call it on the engine's thread."""
        if self._stream is None:
            return None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._stream.device))
        return event

    @contextmanager
    def after(self, mark: torch.cuda.Event | None) -> Iterator[None]:
        """Copies inside this context start after `mark`, and have all ended when it is left."""
        if self._stream is None or mark is None:
            with torch.inference_mode():
                yield
            return
        torch.cuda.set_device(self._stream.device)
        mark.synchronize()
        try:
            with torch.inference_mode(), torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()

    def from_engine(self, blocks: torch.Tensor, first: int, gather: Rearrange) -> None:
        """Fills `blocks`, which are in a host buffer, from the engine's memory."""
        if self._stream is None:
            gather(first, blocks)
        else:
            gather(first, on_device := torch.empty_like(blocks, device=self._device))
            blocks.copy_(on_device)

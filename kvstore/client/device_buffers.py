"""`Buffers` for CUDA tensors, which are staged in pinned memory if the transport needs that."""

from collections.abc import Generator
from typing import Any

import torch

from kvstore.base.arrays import Numbers
from kvstore.client.buffers import Buffers, select_parts
from kvstore.transport.contract import ClientEnd
from kvstore.transport.windows import windows

WINDOW_BYTES = 32 << 20


class DeviceBuffers:
    """`Buffers` on one GPU, which `as_buffers` makes for a call with CUDA tensors.

    Every copy runs on the caller's stream, whichever thread makes it, and so after the work queued
    there.
    """

    def __init__(self, parts: list[Any], sizes: Numbers) -> None:
        places = {str(getattr(part, "device", "cpu")) for part in parts}
        if len(places) > 1 or not parts[0].is_cuda:
            raise ValueError(
                "the buffers of a call must all be in host memory or all on one CUDA device, "
                f"not on {' and '.join(sorted(places))}"
            )
        self._parts = parts
        self._stream = torch.cuda.current_stream(parts[0].device)
        self.sizes = sizes

    def through(self, end: ClientEnd) -> Buffers:
        return self if end.reaches(self._parts[0].device) else _StagedBuffers(self, self._stream)

    def select(self, positions: Numbers) -> list[Any]:
        return select_parts(self._parts, self.sizes, positions)

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]:
        with torch.cuda.stream(self._stream):
            yield self.select(positions)

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        return self.to_send(positions)


class _StagedBuffers:
    """`DeviceBuffers` for a transport that cannot reach the GPU.

    The payload passes through pinned host memory. One window is copied to or from the device while
    the next is on the network.
    """

    def __init__(self, buffers: DeviceBuffers, stream: torch.cuda.Stream) -> None:
        self._select = buffers.select
        self._stream = stream
        self.sizes = buffers.sizes

    def through(self, end: ClientEnd) -> Buffers:
        return self

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]:
        fetched = map(self._fetch, windows(self._select(positions), WINDOW_BYTES))
        ahead = next(fetched, None)
        while ahead:
            (staging, arrived), ahead = ahead, next(fetched, None)
            arrived.synchronize()
            yield [staging.numpy().data]

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        try:
            for window in windows(self._select(positions), WINDOW_BYTES):
                staging, pieces = _stage(window)
                yield [staging.numpy().data]
                self._stream.synchronize()  # keeps staging to two windows
                with torch.cuda.stream(self._stream):
                    for part, piece in zip(window, pieces, strict=True):
                        part.copy_(piece, non_blocking=True)
        finally:
            self._stream.synchronize()

    def _fetch(self, window: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Event]:
        staging, pieces = _stage(window)
        with torch.cuda.stream(self._stream):
            for part, piece in zip(window, pieces, strict=True):
                piece.copy_(part, non_blocking=True)
        return staging, self._stream.record_event()


def _stage(window: list[torch.Tensor]) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """Returns pinned memory for a window. torch caches it, and reuses none that is in use."""
    lengths = [len(part) for part in window]
    staging = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu", pin_memory=True)
    return staging, staging.split(lengths)

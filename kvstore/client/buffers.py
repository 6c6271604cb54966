"""A caller's bytes, arrays and tensors as flat views of their memory, checked and not copied."""

import sys
from collections.abc import Generator, Sequence
from typing import Any, Protocol

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.base.limits import MAX_BLOCK_BYTES
from kvstore.transport.contract import ClientEnd

_PLAIN = (bytes, bytearray, memoryview)
_NOT_CONTIGUOUS = "a block must be contiguous in memory: use .contiguous() or np.ascontiguousarray"


class Buffers(Protocol):
    sizes: Numbers

    def through(self, end: ClientEnd) -> "Buffers":
        """The same, in the form that this end takes."""

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]: ...

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        """Once it has ended or is closed, nothing writes into the buffers."""


class HostBuffers:
    def __init__(self, parts: list[Any], sizes: Numbers) -> None:
        """`parts` has a view for each block, or one for them all."""
        self._parts = parts
        self.sizes = sizes

    def through(self, end: ClientEnd) -> Buffers:
        return self

    def to_send(self, positions: Numbers) -> Generator[list[Any], None, None]:
        yield select_parts(self._parts, self.sizes, positions)

    def to_fill(self, positions: Numbers) -> Generator[list[Any], None, None]:
        yield from self.to_send(positions)


def select_parts(parts: list[Any], sizes: Numbers, positions: Numbers) -> list[Any]:
    """The bytes of the blocks at ascending `positions`, with neighbours in one part if they can."""
    if len(positions) == len(sizes):
        return parts
    if len(parts) == len(sizes):
        return [parts[position] for position in positions.tolist()]
    runs = np.split(positions, (np.diff(positions) != 1).nonzero()[0] + 1)
    return [parts[0][run[0] * sizes[0] : (run[-1] + 1) * sizes[0]] for run in runs]


def as_buffers(blocks: Any, key_count: int, writable: bool) -> Buffers:
    stacked = isinstance(blocks, np.ndarray) or _is_tensor(blocks)
    if isinstance(blocks, (str, *_PLAIN)) or not (
        blocks.ndim if stacked else isinstance(blocks, Sequence)
    ):
        raise TypeError(
            "blocks must be a list with one buffer for each key, or an array or tensor "
            f"whose first axis is the block, not this {type(blocks).__name__}"
        )
    if len(blocks) != key_count:
        raise ValueError(f"{key_count} keys came with {len(blocks)} buffers")

    if stacked and key_count and (blocks.ndim == 1 or _is_contiguous(blocks)):
        parts = [_flatten(blocks, writable)]
        sizes = np.full(key_count, len(parts[0]) // key_count, np.int64)
    else:
        parts = [_flatten(block, writable) for block in blocks]
        sizes = np.fromiter(map(len, parts), np.int64, key_count)
    if len(wrong := ((sizes < 1) | (sizes > MAX_BLOCK_BYTES)).nonzero()[0]):
        raise ValueError(
            f"buffer {wrong[0]} has {sizes[wrong[0]]} bytes, "
            f"but a block must have from 1 to {MAX_BLOCK_BYTES}"
        )

    if set(map(type, parts)) <= {memoryview}:
        return HostBuffers(parts, sizes)
    from kvstore.client.device_buffers import DeviceBuffers

    return DeviceBuffers(parts, sizes)


def _flatten(block: Any, writable: bool) -> Any:
    """A memoryview of bytes, or a uint8 tensor for memory on a device."""
    if isinstance(block, np.ndarray):
        if not block.flags.c_contiguous:
            raise ValueError(_NOT_CONTIGUOUS)
        # Through numpy: the buffer protocol knows no bfloat16, and would expose object pointers.
        view = block.ravel().view(np.uint8).data
    elif isinstance(block, _PLAIN) or not _is_tensor(block):
        if not (view := memoryview(block)).c_contiguous:
            raise ValueError(_NOT_CONTIGUOUS)
        view = view.cast("B")
    else:
        if not block.is_contiguous():
            raise ValueError(_NOT_CONTIGUOUS)
        flat = block.detach().as_strided((block.numel(),), (1,)).view(sys.modules["torch"].uint8)
        return flat.numpy().data if flat.is_cpu else flat
    if writable and view.readonly:
        raise TypeError(f"cannot read into a read-only {type(block).__name__}")
    return view


def _is_tensor(block: object) -> bool:
    # Whoever has a tensor has imported torch.
    return isinstance(block, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_contiguous(array: Any) -> bool:
    return bool(array.is_contiguous() if _is_tensor(array) else array.flags.c_contiguous)

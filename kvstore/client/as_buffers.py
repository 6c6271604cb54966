"""Checks the blocks that a caller passes to `get` or `put`, and wraps them without a copy."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvstore.base.limits import MAX_BLOCK_BYTES
from kvstore.client.buffers import Buffers, HostBuffers, JoinedBuffers

_PLAIN = (bytes, bytearray, memoryview)
_NOT_CONTIGUOUS = "a block must be contiguous in memory: use .contiguous() or np.ascontiguousarray"


def as_buffers(blocks: Any, key_count: int, writable: bool) -> Buffers:
    if isinstance(blocks, HostBuffers | JoinedBuffers):
        return blocks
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
    from kvstore.client.device_buffers import DeviceBuffers  # It imports torch.

    return DeviceBuffers(parts, sizes)


def _flatten(block: Any, writable: bool) -> Any:
    """Returns a memoryview of the block's bytes, or a uint8 tensor if it is on a device."""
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
    # A caller that has a tensor has imported torch already, so we need not.
    return isinstance(block, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_contiguous(array: Any) -> bool:
    return bool(array.is_contiguous() if _is_tensor(array) else array.flags.c_contiguous)

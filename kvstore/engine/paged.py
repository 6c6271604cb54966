"""Between an engine's paged KV and stored blocks. A page's bytes are copied, never interpreted.

A block is (parts, pages, layers, a page's bytes for that part).
"""

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


class PagedKV:
    """Gathers an engine's pages into blocks, and scatters blocks into its pages.

    Each layer is a view of shape (pages, parts, ...), with any strides but a dense last axis. Both
    directions can skip the first `skipped_pages`, which must be fewer than a block's.
    """

    def __init__(self, layers: Sequence[torch.Tensor], block_pages: int) -> None:
        self.device = layers[0].device
        self._layers = layers  # The stacks do not keep their memory alive.
        self.parts = layers[0].shape[1]
        self.block_pages = block_pages
        as_bytes = [layer.view(torch.uint8) for layer in layers]
        # Indexing moves one element at a time, so elements are made as wide as they can be.
        sizes = [
            n
            for b in as_bytes
            for n in (b.shape[-1], b.data_ptr(), b.storage_offset(), *b.stride()[:-1])
        ]
        self._word = _WORDS[math.gcd(max(_WORDS), *sizes)]
        self._stacks = list(_stacks([layer.view(self._word) for layer in as_bytes]))
        self.block_bytes = sum(layer[0].nbytes for layer in layers) * block_pages

    def gather(self, pages: Sequence[int], blocks: torch.Tensor, skipped_pages: int = 0) -> None:
        """Skipped pages are stored as zeros."""
        index = self._index(pages)
        for stack, stored in self._pairs(blocks):
            if stack.is_cpu:
                for place, page in np.ndenumerate(index.numpy()):
                    stored.numpy()[place] = stack.numpy()[page]
            else:
                torch.ops.aten.index.Tensor_out(stack, [index], out=stored)
            if skipped_pages:
                stored[0, :skipped_pages] = 0

    def scatter(self, pages: Sequence[int], blocks: torch.Tensor, skipped_pages: int = 0) -> None:
        """Skipped pages are left as they are. `pages` may end inside the last block."""
        missing_pages = -len(pages) % self.block_pages
        index = _indexable(self._index([*pages, *[0] * missing_pages]))
        first, stop = 1 if skipped_pages else 0, len(pages) // self.block_pages
        partial_blocks = {0} if skipped_pages else set()
        if missing_pages:
            partial_blocks.add(stop)
        for pair in self._pairs(blocks):
            stack, stored = map(_indexable, pair)
            stack[index[first:stop]] = stored[first:stop]
            for block in partial_blocks:
                some = slice(0 if block else skipped_pages, len(pages) - block * self.block_pages)
                stack[index[block, some]] = stored[block, some]

    def _index(self, pages: Sequence[int]) -> torch.Tensor:
        return torch.tensor(pages, device=self.device).view(-1, self.block_pages)

    def _pairs(self, blocks: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each stack, and its bytes in `blocks` as (blocks, pages, parts, layers, ...)."""
        cells = blocks.view(self._word).view(len(blocks), self.parts, self.block_pages, -1)
        slices = cells.transpose(1, 2).split([stack[0, 0].numel() for stack in self._stacks], -1)
        for stack, stored in zip(self._stacks, slices, strict=True):
            yield stack, stored.unflatten(-1, stack.shape[2:])


def _indexable(tensor: torch.Tensor) -> Any:
    """On a CPU torch indexes at half numpy's speed, on threads that compete with the engine's."""
    return tensor.numpy() if tensor.is_cpu else tensor


def _stacks(layers: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Like layers at even distances in memory, as one view (pages, parts, layers, ...).

    Engines allocate so, and then a batch takes one kernel however many layers there are.
    """
    start = 0
    while start < len(layers):
        first, count, distance_bytes = layers[start], 1, layers[start].itemsize
        for layer in layers[start + 1 :]:
            offset_bytes = layer.data_ptr() - first.data_ptr()
            alike = (layer.shape, layer.stride()) == (first.shape, first.stride())
            if (
                not alike
                or offset_bytes <= 0
                or (count > 1 and offset_bytes != count * distance_bytes)
            ):
                break
            distance_bytes, count = offset_bytes // count, count + 1
        shape, strides = list(first.shape), [step * first.itemsize for step in first.stride()]
        shape.insert(2, count)
        strides.insert(2, distance_bytes)
        yield _view_from(first, tuple(shape), tuple(strides))
        start += count


def _view_from(
    first: torch.Tensor, shape: tuple[int, ...], strides_bytes: tuple[int, ...]
) -> torch.Tensor:
    """By address, since an engine may give each layer of one allocation a storage of its own."""
    interface = {"shape": shape, "strides": strides_bytes, "typestr": f"<i{first.itemsize}"}
    memory = {**interface, "data": (first.data_ptr(), False), "version": 3}
    if first.is_cpu:
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=memory)))
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory), device=first.device)

"""Between an engine's paged KV and stored pieces. A page's bytes are copied, never interpreted.

A block has one piece for each part. A piece has one *cell* for each of the block's pages, and a
cell has that page's bytes for that part from every layer in turn.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple, Protocol

import numpy as np
import torch

from kvstore.base.arrays import Extents, Numbers
from kvstore.transport import _copy
from kvstore.transport.windows import ExtentCursor

# In a page table, this stands for a page that a scatter leaves alone and a gather stores as zeros.
NO_PAGE = -1
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


class _Cells(NamedTuple):
    """The cells to copy: the number of each in the window, and its page and part in the engine."""

    numbers: Numbers
    pages: Numbers
    parts: Numbers


class _Copier(Protocol):
    """Copies cells between the engine's memory and a window, which has one row for each cell."""

    def copy(self, cells: _Cells, window: torch.Tensor, to_engine: bool) -> None: ...


class PagedKV:
    """Gathers an engine's pages into pieces, and scatters pieces into its pages, from any thread.

    Each layer is a view of shape (pages, parts, ...), with any strides but a dense last axis. A
    `table` has one row of pages for each block. `positions` number the pieces of those blocks, and
    `pieces` has one row of bytes for each position.
    """

    def __init__(self, layers: Sequence[torch.Tensor], block_pages: int) -> None:
        self.device = layers[0].device
        # The copiers go by address, so this keeps the memory alive.
        self._layers = [layer.view(torch.uint8) for layer in layers]
        self.parts = layers[0].shape[1]
        self.block_pages = block_pages
        self.block_bytes = sum(layer[0].nbytes for layer in layers) * block_pages
        kind = _HostCopier if self.device.type == "cpu" else _IndexCopier
        self._copier: _Copier = kind(self._layers)

    def table(self, pages: Sequence[int], skipped_pages: int = 0) -> Numbers:
        """Leaves out the first `skipped_pages`. `pages` may end inside the last block."""
        table = np.full(math.ceil(len(pages) / self.block_pages) * self.block_pages, NO_PAGE)
        table[skipped_pages : len(pages)] = pages[skipped_pages:]
        return table.reshape(-1, self.block_pages)

    def gather(self, table: Numbers, positions: Numbers, pieces: torch.Tensor) -> None:
        cells, window = self._cells(table, positions), self._as_cells(pieces)
        if len(cells.numbers) < len(window):
            window.zero_()
        self._copier.copy(cells, window, to_engine=False)

    def scatter(self, table: Numbers, positions: Numbers, pieces: torch.Tensor) -> None:
        self._copier.copy(self._cells(table, positions), self._as_cells(pieces), to_engine=True)

    def scatter_extents(
        self, table: Numbers, positions: Numbers, arena: memoryview, extents: Extents
    ) -> None:
        """Scatters pieces that lie at `extents` of `arena`. The engine's memory must be a CPU's."""
        assert isinstance(self._copier, _HostCopier)
        cells, sources = self._cells(table, positions), []
        cell_bytes = self.block_bytes // (self.parts * self.block_pages)
        for run in np.split(cells.numbers, (np.diff(cells.numbers) != 1).nonzero()[0] + 1):
            if len(run):
                places = ExtentCursor(extents, run[0] * cell_bytes).take(len(run) * cell_bytes)
                sources += [arena[offset : offset + length] for offset, length in places.tolist()]
        self._copier.copy_buffers(cells, sources, to_engine=True)

    def _cells(self, table: Numbers, positions: Numbers) -> _Cells:
        blocks, parts = np.divmod(positions, self.parts)
        pages = table[blocks].ravel()
        numbers = (pages != NO_PAGE).nonzero()[0]
        # The copiers cannot tell a wrong address from a right one.
        if len(numbers) and not 0 <= pages[numbers].min() <= pages.max() < len(self._layers[0]):
            raise IndexError(f"a page is not among the cache's {len(self._layers[0])}")
        return _Cells(numbers, pages[numbers], parts[numbers // self.block_pages])

    def _as_cells(self, pieces: torch.Tensor) -> torch.Tensor:
        return pieces.view(len(pieces) * self.block_pages, -1)


class _HostCopier:
    """Copies with one native call, which is told the address of every contiguous run of bytes."""

    def __init__(self, layers: list[torch.Tensor]) -> None:
        base, span_bytes = _span(layers)
        self._memory = _view_at(base, (span_bytes,), (1,), 1, layers[0].device).numpy().data
        runs = np.concatenate([_runs(layer, base) for layer in layers])
        self._offsets, self._page_strides, self._part_strides, self._lengths = runs.T.copy()

    def copy(self, cells: _Cells, window: torch.Tensor, to_engine: bool) -> None:
        rows = window.numpy()
        whole = len(cells.numbers) == len(rows)
        buffers = [rows.data] if whole else [rows[number].data for number in cells.numbers]
        self.copy_buffers(cells, buffers, to_engine)

    def copy_buffers(self, cells: _Cells, buffers: list[memoryview], to_engine: bool) -> None:
        """`buffers` together hold exactly the bytes of the cells, in order."""
        extents = np.empty((len(cells.numbers), len(self._lengths), 2), np.int64)
        starts = np.multiply.outer(cells.pages, self._page_strides)
        starts += np.multiply.outer(cells.parts, self._part_strides)
        np.add(starts, self._offsets, out=extents[..., 0])
        extents[..., 1] = self._lengths
        # More threads would compete with the engine's.
        _copy.copy(self._memory, extents, 0, buffers, to_engine, 1, math.inf)


class _IndexCopier:
    """Copies with torch's indexing, as a GPU needs.

    Layers of one shape move together wherever they lie, so the number of kernels depends only on
    the number of different shapes.
    """

    def __init__(self, layers: list[torch.Tensor]) -> None:
        cell_offsets = np.cumsum([0, *(layer[0, 0].numel() for layer in layers)]).tolist()
        by_shape: dict[object, list[tuple[torch.Tensor, int]]] = {}
        for layer, cell_offset in zip(layers, cell_offsets, strict=False):
            by_shape.setdefault((layer.shape, layer.stride()), []).append((layer, cell_offset))
        self.shapes = [_LikeLayers(alike, cell_offsets[-1]) for alike in by_shape.values()]

    def copy(self, cells: _Cells, window: torch.Tensor, to_engine: bool) -> None:
        on_device = torch.from_numpy(np.stack(cells)).to(window.device, non_blocking=True)
        for shape in self.shapes:
            shape.copy(on_device, window, to_engine)


class _LikeLayers:
    """Layers with the same shape and strides, and where each one's bytes lie in a cell.

    It views the engine's memory as overlapping rows, one for every address at which a page of one
    part of one layer could begin. One index into those rows then picks any pages of any layers.
    """

    def __init__(self, layers: list[tuple[torch.Tensor, int]], cell_bytes: int) -> None:
        first, (base, span_bytes) = layers[0][0], _span([layer for layer, _ in layers])
        offsets = [layer.data_ptr() - base for layer, _ in layers]
        cell_offsets = [cell_offset for _, cell_offset in layers]
        page_stride, part_stride, *strides, _ = first.stride()
        step_bytes = math.gcd(page_stride, part_stride, *offsets)
        # Indexing moves one element at a time, so elements are made as wide as they can be.
        sizes = (base, step_bytes, cell_bytes, first.shape[-1], *strides, *cell_offsets)
        word_bytes = math.gcd(max(_WORDS), *sizes)
        self._word = _WORDS[word_bytes]
        self._row_shape = (*first.shape[2:-1], first.shape[-1] // word_bytes)
        rows = (span_bytes - _span([first[0, 0]])[1]) // step_bytes + 1
        shape, row_strides = (rows, *self._row_shape), (step_bytes, *strides, word_bytes)
        self._rows = _view_at(base, shape, row_strides, word_bytes, first.device)
        self._page_rows, self._part_rows = page_stride // step_bytes, part_stride // step_bytes
        self._layer_rows = torch.tensor(offsets, device=first.device) // step_bytes
        self._cell_words = torch.tensor(cell_offsets, device=first.device) // word_bytes
        self._fill_cells = len(layers) * first[0, 0].numel() == cell_bytes

    def copy(self, cells: torch.Tensor, window: torch.Tensor, to_engine: bool) -> None:
        numbers, pages, parts = cells[:, :, None]
        rows = pages * self._page_rows + parts * self._part_rows + self._layer_rows
        words = window.view(self._word)
        if self._fill_cells and len(rows) == len(window):
            stored = words.view(*rows.shape, *self._row_shape)
            if to_engine:
                self._rows[rows] = stored
            else:
                torch.ops.aten.index.Tensor_out(self._rows, [rows], out=stored)
            return
        # The window gets overlapping rows too, at the cost of a temporary copy.
        overlapping = words.view(-1).unfold(0, math.prod(self._row_shape), 1)
        stored = overlapping.unflatten(1, self._row_shape)
        places = numbers * words.shape[1] + self._cell_words
        if to_engine:
            self._rows[rows] = stored[places]
        else:
            stored[places] = self._rows[rows]


def _span(layers: list[torch.Tensor]) -> tuple[int, int]:
    """The lowest address of any layer, and the number of bytes from there to the highest."""
    base = min(layer.data_ptr() for layer in layers)
    ends = (
        layer.data_ptr() + np.dot(np.subtract(layer.shape, 1), layer.stride()) for layer in layers
    )
    return base, int(max(ends)) + 1 - base


def _runs(layer: torch.Tensor, base: int) -> Numbers:
    """A row for each contiguous run of one page and part: its offset, two strides and length."""
    page_stride, part_stride, *strides = layer.stride()
    axes, length = list(zip(layer.shape[2:], strides, strict=True)), 1
    while axes and (axes[-1][0] == 1 or axes[-1][1] == length):
        length *= axes.pop()[0]
    offsets = np.array([layer.data_ptr() - base])
    for size, stride in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return np.stack(np.broadcast_arrays(offsets, page_stride, part_stride, length), axis=1)


def _view_at(
    address: int,
    shape: tuple[int, ...],
    strides_bytes: tuple[int, ...],
    word_bytes: int,
    device: torch.device,
) -> torch.Tensor:
    """By address, since an engine may give each layer a storage of its own."""
    interface = {"shape": shape, "strides": strides_bytes, "typestr": f"<i{word_bytes}"}
    memory = {**interface, "data": (address, False), "version": 3}
    if device.type == "cpu":
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=memory)))
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory), device=device)

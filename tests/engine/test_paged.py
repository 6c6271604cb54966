"""Between paged KV and blocks, for each way in which an engine may lay its pages out."""

import numpy as np
import pytest
import torch

from kvstore.engine.paged import PagedKV, _IndexCopier
from support import DEVICES, noise

PAGES, HEADS, LAYERS, TOKENS, BLOCK_PAGES = 12, 3, 4, 8, 2
USED = [7, 2, 11, 0, 5, 6]


def allocate(order, device, dtype=torch.bfloat16, content=16):
    """One allocation with its axes in `order`, as each layer's (pages, heads, tokens, content)."""
    sizes = {"L": LAYERS, "P": PAGES, "H": HEADS, "T": TOKENS}
    memory = noise(device, *(sizes[axis] for axis in order), content * dtype.itemsize).view(dtype)
    return list(memory.permute(*map(order.index, "LPHT"), 4))


LAYOUTS = {
    "layer-major": lambda device: allocate("LPHT", device),
    "token-major": lambda device: allocate("LPTH", device),
    "page-major": lambda device: allocate("PLHT", device),
    "heads outermost": lambda device: allocate("HLPT", device),
    "fp8": lambda device: allocate("LPHT", device, torch.float8_e4m3fn),
    "an odd width": lambda device: allocate("LPTH", device, torch.uint8, 13),
    "layers in reverse": lambda device: allocate("LPHT", device)[::-1],
    "an allocation each": lambda device: [allocate("LPHT", device)[0] for _ in range(LAYERS)],
    "layers of two kinds": lambda device: (
        allocate("LPHT", device) + allocate("PLTH", device, torch.uint8, 6)
    ),
    "two kinds at uneven distances": lambda device: [
        [*allocate("PLHT", device), *allocate("LPHT", device, torch.uint8, 12)][n]
        for n in (0, 4, 1, 2, 6, 3)
    ],
}
PIECES = np.arange(len(USED) // BLOCK_PAGES * HEADS)


@pytest.fixture(params=[*DEVICES, "the GPU's way on a CPU"])
def device(request, monkeypatch):
    if request.param in ("cpu", "cuda"):
        return request.param
    monkeypatch.setattr("kvstore.engine.paged._HostCopier", _IndexCopier)
    return "cpu"


def as_pieces(layers, pages):
    """The format, the slow way."""
    cells = [
        layer.view(torch.uint8)[page, head].flatten()
        for first in range(0, len(pages), BLOCK_PAGES)
        for head in range(HEADS)
        for page in pages[first : first + BLOCK_PAGES]
        for layer in layers
    ]
    return torch.cat(cells).view(len(pages) // BLOCK_PAGES * HEADS, -1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_is_parts_then_pages_then_layers(device, layout):
    layers = LAYOUTS[layout](device)
    paged = PagedKV(layers, BLOCK_PAGES)
    pieces = noise(device, len(PIECES), paged.block_bytes // HEADS)
    paged.gather(paged.table(USED), PIECES, pieces)
    expected = as_pieces(layers, USED)
    assert torch.equal(pieces, expected)
    paged.gather(paged.table(USED, skipped_pages=1), PIECES, pieces)
    expected[:HEADS, : pieces.shape[1] // BLOCK_PAGES] = 0
    assert torch.equal(pieces, expected)


@pytest.mark.parametrize(("first", "stop"), [(0, 6), (1, 6), (1, 5)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_scatter_writes_its_pages_and_no_others(device, layout, first, stop):
    source, target = LAYOUTS[layout](device), LAYOUTS[layout](device)
    expected = [layer.view(torch.uint8).clone() for layer in target]
    for old, new in zip(expected, source, strict=True):
        old[USED[first:stop]] = new.view(torch.uint8)[USED[first:stop]]
    paged, pieces = PagedKV(target, BLOCK_PAGES), as_pieces(source, USED)
    # In a cluster, each shard's exchange brings some of each block's pieces.
    for some in (PIECES[1::2], PIECES[::2]):
        paged.scatter(paged.table(USED[:stop], first), some, pieces[some])
    for layer, right in zip(target, expected, strict=True):
        assert torch.equal(layer.view(torch.uint8), right)


@pytest.mark.parametrize(("first", "stop"), [(0, 6), (1, 6), (1, 5), (5, 5)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_scatter_from_extents_equals_one_from_a_window(layout, first, stop):
    through_window, direct = LAYOUTS[layout]("cpu"), LAYOUTS[layout]("cpu")
    for one, other in zip(direct, through_window, strict=True):
        one.view(torch.uint8).copy_(other.view(torch.uint8))
    pieces = as_pieces(LAYOUTS[layout]("cpu"), USED)
    paged = PagedKV(through_window, BLOCK_PAGES)
    paged.scatter(table := paged.table(USED[:stop], first), PIECES, pieces)

    chunks = np.array_split(pieces.numpy().ravel(), 7)
    lengths = np.array([len(chunk) for chunk in chunks])
    extents = np.column_stack([lengths.sum() - lengths.cumsum(), lengths])
    arena = np.concatenate(chunks[::-1]).data
    PagedKV(direct, BLOCK_PAGES).scatter_extents(table, PIECES, arena, extents)
    for one, other in zip(direct, through_window, strict=True):
        assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


@pytest.mark.parametrize("page", [-2, PAGES])
def test_a_page_outside_the_cache_is_refused(device, page):
    paged = PagedKV(layers := allocate("LPHT", device), BLOCK_PAGES)
    with pytest.raises(IndexError, match="not among the cache's 12"):
        paged.scatter(paged.table([page, *USED[1:]]), PIECES, as_pieces(layers, USED))


def test_layers_of_one_shape_move_as_one_wherever_they_lie():
    layers = [layer.view(torch.uint8) for layer in LAYOUTS["two kinds at uneven distances"]("cpu")]
    assert len(_IndexCopier(layers).shapes) == 2

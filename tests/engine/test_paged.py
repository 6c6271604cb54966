"""Between paged KV and blocks, for each way in which an engine may lay its pages out."""

import pytest
import torch

from kvstore.engine.paged import PagedKV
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
}
pytestmark = pytest.mark.parametrize("device", DEVICES)


def as_blocks(layers, pages):
    """The format, the slow way."""
    cells = [
        layer.view(torch.uint8)[page, head].flatten()
        for first in range(0, len(pages), BLOCK_PAGES)
        for head in range(HEADS)
        for page in pages[first : first + BLOCK_PAGES]
        for layer in layers
    ]
    return torch.cat(cells).view(len(pages) // BLOCK_PAGES, -1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_is_parts_then_pages_then_layers(device, layout):
    layers = LAYOUTS[layout](device)
    paged = PagedKV(layers, BLOCK_PAGES)
    blocks = noise(device, len(USED) // BLOCK_PAGES, paged.block_bytes)
    paged.gather(USED, blocks)
    assert torch.equal(blocks, as_blocks(layers, USED))


@pytest.mark.parametrize("kept_pages", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_scatter_writes_its_pages_and_no_others(device, layout, kept_pages):
    source, target = LAYOUTS[layout](device), LAYOUTS[layout](device)
    expected = [layer.view(torch.uint8).clone() for layer in target]
    for old, new in zip(expected, source, strict=True):
        old[USED[kept_pages:]] = new.view(torch.uint8)[USED[kept_pages:]]
    PagedKV(target, BLOCK_PAGES).scatter(USED, as_blocks(source, USED), kept_pages)
    for layer, right in zip(target, expected, strict=True):
        assert torch.equal(layer.view(torch.uint8), right)


def test_layers_of_one_allocation_move_as_one_even_with_storages_of_their_own(device):
    layers = [torch.from_dlpack(layer) for layer in allocate("LPHT", device)]
    assert len({layer.untyped_storage().data_ptr() for layer in layers}) == LAYERS
    assert len(PagedKV(layers, BLOCK_PAGES)._stacks) == 1

"""SGLang's host pools as views of their memory. Each contiguous part of a page is one block."""

from bisect import bisect_right
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

# A later prompt needs these pools only at the point where it continues: the recurrent state
# there, or the window that ends there. It needs every page of the other pools.
CHECKPOINT_POOLS = (
    PoolName.MAMBA,
    PoolName.SWA,
    PoolName.DEEPSEEK_V4_C4_STATE,
    PoolName.DEEPSEEK_V4_C4_INDEXER_STATE,
)


class HostPoolView:
    """One of SGLang's host pools, whose pages it gives as writable views and never as copies."""

    def __init__(self, name: str, pool: Any) -> None:
        self.name = name
        self.pool = pool
        self.is_checkpoint = name in CHECKPOINT_POOLS
        # DeepSeek V4's KV pool only numbers the pages. Its other pools have the bytes.
        is_empty = pool.size_per_token == 0
        buffers = [] if is_empty else pool.get_hybrid_pool_buffer()
        self._buffers = [buffer for buffer in buffers if buffer.numel()]
        self._memory_by_address = dict(map(_whole_allocation, self._buffers))
        self._addresses = sorted(self._memory_by_address)
        first_page = torch.arange(pool.page_size, device="cpu")
        self.part_bytes = [len(part) for part in self.parts(first_page)]

    def parts(self, host_indices: torch.Tensor) -> list[memoryview]:
        """The parts of the first page at `host_indices`, then those of the second, and so on."""
        parts = []
        for address, size_bytes in self._extents(host_indices):
            base = self._addresses[bisect_right(self._addresses, address) - 1]
            part = self._memory_by_address[base][address - base : address - base + size_bytes]
            if address < base or len(part) != size_bytes:
                raise ValueError(f"SGLang named a page outside its {self.name} pool")
            parts.append(part)
        return parts

    def describe(self) -> list[object]:
        """What the bytes of a page mean, as far as the pool shows. Its capacity does not count."""
        is_state = self.name == PoolName.MAMBA
        return [
            type(self.pool).__name__,
            self.pool.layout,
            self.pool.storage_format_tag,
            self.pool.layer_num if not is_state else [each.shape[1:] for each in self._buffers],
            [buffer.dtype for buffer in self._buffers],
            self.part_bytes,
        ]

    def _extents(self, host_indices: torch.Tensor) -> list[tuple[int, int]]:
        if not self._buffers:
            return []
        if self.name != PoolName.MAMBA:
            return list(zip(*self.pool.get_page_buffer_meta(host_indices), strict=True))
        # SGLang's own listing fails for a model that keeps further state beside the convolution
        # and the recurrence. Every buffer of this pool has one row for each state.
        rows = [buffer[slot] for slot in host_indices.tolist() for buffer in self._buffers]
        return [(row.data_ptr(), row.nbytes) for row in rows]


def _whole_allocation(buffer: torch.Tensor) -> tuple[int, memoryview]:
    """A buffer may be a strided view, or share its allocation with another."""
    memory = torch.empty(0, dtype=torch.uint8, device="cpu")
    memory.set_(buffer.untyped_storage())
    return memory.data_ptr(), memory.numpy().data

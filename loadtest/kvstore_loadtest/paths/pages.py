"""One tensor-parallel rank's paged KV cache, which a benchmark saves to a shard and loads back."""

import random
from functools import partial

import torch

import kvstore
from kvstore.engine.loader import Loader
from kvstore.engine.paged import PagedKV
from kvstore.engine.runs import BlockFormat, Run
from kvstore.engine.saver import Saver
from kvstore_loadtest.bench.stores import random_keys
from kvstore_loadtest.ratios import require

# Qwen3-32B at tensor-parallel size 8 has one KV head of 128 on each rank, in bfloat16.
_LAYERS, _PAGE_TOKENS, _BLOCK_TOKENS, _HEAD_BYTES = 64, 16, 128, 2 * 128 * 2
TOKEN_BYTES = _LAYERS * _HEAD_BYTES
BLOCK_BYTES = _BLOCK_TOKENS * TOKEN_BYTES
_SAVE_S = 60.0


class RankPages:
    """Stores one prompt of `blocks` blocks, whose pages lie in random order, when it is made."""

    def __init__(self, cache: kvstore.Client, device: torch.device, blocks: int) -> None:
        block_pages = _BLOCK_TOKENS // _PAGE_TOKENS
        shape = _LAYERS, blocks * block_pages, 1, _PAGE_TOKENS * _HEAD_BYTES
        self._memory = torch.randint(256, shape, dtype=torch.uint8, device=device)
        self._stored = self._memory.clone()
        self.size_bytes = self._memory.nbytes
        self._paged = PagedKV(list(self._memory), block_pages)
        self._pages = random.Random(0).sample(range(shape[1]), shape[1])
        self._run = partial(Run, BlockFormat(BLOCK_BYTES), random_keys(blocks))
        saver = Saver(cache, self._paged.device, BLOCK_BYTES)
        gather = partial(self._paged.gather, self._paged.table(self._pages))
        saved = saver.save(self._run(gather), _SAVE_S).ended.result()
        saver.close()
        require(not saved.shortfall, f"a save ended as {saved.shortfall}")
        self._loader = Loader(cache, self._paged.device, BLOCK_BYTES)

    def load(self, after_engine: bool = True) -> None:
        paged, table = self._paged, self._paged.table(self._pages)
        direct = partial(paged.scatter_extents, table)
        run = self._run(partial(paged.scatter, table), scatter_extents=direct)
        loaded = self._loader.load([run], None, after_engine).result()
        require(not loaded.shortfall, f"a load ended as {loaded.shortfall}")

    def check(self) -> None:
        """Fails unless a load into empty pages gives back every byte."""
        self._memory.zero_()
        self.load()
        require(torch.equal(self._memory, self._stored), "a load gave other bytes than were saved")

    def close(self) -> None:
        self._loader.close()

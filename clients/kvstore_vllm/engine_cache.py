"""The blocks in vLLM's own prefix cache, and their return to the tier before it overwrites them."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from itertools import compress, islice
from typing import NamedTuple

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

import kvstore
from kvstore_vllm.jobs import Release

# Asking and copying out take about this many steps, in each of which vLLM takes more pages.
_STEPS_AHEAD = 4
# What is cleared ahead may be in both places, so little of it is while nothing is queued.
_IDLE_POOL_SHARE, _MOST_POOL_SHARE = 1 / 8, 1 / 2
_BLOCKS_PER_ASK = 256


class Terms(NamedTuple):
    """When the last request for a block arrived, and for how long that may be stored.

    The block goes to the tier much later, and must then not outlive its time or a purge.
    """

    used_at: float
    ttl_s: float | None

    def age_s(self) -> float:
        return time.monotonic() - self.used_at

    def has_expired(self) -> bool:
        return self.ttl_s is not None and self.age_s() >= self.ttl_s


class Block(NamedTuple):
    """A block in vLLM's pages. `hashes` are the ones that vLLM gave those pages at the time."""

    key: bytes
    parent: bytes | None
    pages: Sequence[KVCacheBlock]
    hashes: list[object]
    terms: Terms

    @property
    def is_intact(self) -> bool:
        """vLLM takes a page's hash away before anything may write to it."""
        pairs = zip(self.pages, self.hashes, strict=True)
        return all(then is not None and page.block_hash is then for page, then in pairs)


class EngineCacheTracker:
    """Tells the tier which blocks vLLM is about to drop, and saves those that the tier asks for.

    vLLM reuses pages from the head of its free queue, so blocks near that head count as dropped.
    The scheduler's thread calls it. Lookup threads only test whether it contains a key.
    """

    def __init__(
        self,
        pool: BlockPool,
        replica: kvstore.Replica,
        step_pages: int,
        give_back: Callable[[list[Block], Release], None],
    ) -> None:
        """`give_back` saves a run of a chain, and holds its pages until they are copied."""
        self._pool = pool
        self.replica = replica
        self._step_pages = step_pages
        self._give_back = give_back
        self._by_key: dict[bytes, Block] = {}
        self._by_page: dict[int, Block] = {}
        self._asks: list[tuple[list[Block], Future[list[bool]]]] = []
        self._asked_pages: set[int] = set()
        self._pinned_pages = 0
        self._cleared: tuple[int, ...] = ()
        self._lost_blocks = 0

    @property
    def busy(self) -> bool:
        return bool(self._asks)

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def take_lost_blocks(self) -> int:
        """How many blocks the tier has asked for too late since the last call."""
        lost, self._lost_blocks = self._lost_blocks, 0
        return lost

    def note(
        self, key: bytes, parent: bytes | None, pages: Sequence[KVCacheBlock], terms: Terms
    ) -> None:
        """Starts to track a block that is computed, and whose use the tier has been told of."""
        if same := self._by_key.get(key):
            self._remove(same)
        if missed := {old.key: old for page in pages if (old := self._by_page.get(page.block_id))}:
            self._ask(list(missed.values()))
        hashes = [page.block_hash for page in pages]
        block = self._by_key[key] = Block(key, parent, pages, hashes, terms)
        self._by_page.update((page.block_id, block) for page in pages)

    def clear(self, pages: int, queued_pages: int) -> bool:
        """Offers the tier the blocks that vLLM will overwrite next.

        Returns whether vLLM could take `pages` now without losing a block that the tier wants.
        """
        self._take_answers()
        total = self._pool.num_gpu_blocks
        most = min(_STEPS_AHEAD * self._step_pages, int(total * _MOST_POOL_SHARE))
        ahead = min(max(queued_pages, int(total * _IDLE_POOL_SHARE)), most)
        queue = self._pool.free_block_queue
        span = max(pages + ahead - self._pinned_pages, 0)
        state = span, queue.num_free_blocks, queue.fake_free_list_head.next_free_block.block_id
        if not pages and state == self._cleared:
            return True
        self._cleared = state
        near = [page.block_id for page in islice(queue.iter_blocks_after(None), span)]
        due = {block.key: block for block in filter(None, map(self._by_page.get, near))}
        self._ask(list(due.values())[::-1])
        return span >= pages and self._asked_pages.isdisjoint(near[:pages])

    def _release(self, pages: list[KVCacheBlock]) -> None:
        """Returns pages to the head of the queue. vLLM's own call would put them at its tail."""
        self._pinned_pages -= len(pages)
        for page in pages:
            page.ref_cnt -= 1
        unused = [page for page in reversed(pages) if not page.ref_cnt]
        # A request may have hit them meanwhile, and left them to us.
        self._pool.free_block_queue.append_n([p for p in unused if p.block_id in self._by_page])
        self._pool.free_block_queue.prepend_n(
            [p for p in unused if p.block_id not in self._by_page]
        )

    def _ask(self, blocks: list[Block]) -> None:
        for first in range(0, len(blocks), _BLOCKS_PER_ASK):
            some = blocks[first : first + _BLOCKS_PER_ASK]
            for block in some:
                self._remove(block)
                self._asked_pages.update(page.block_id for page in block.pages)
            self._asks.append((some, self.replica.drop([block.key for block in some])))

    def _take_answers(self) -> None:
        while self._asks and self._asks[0][1].done():
            blocks, answer = self._asks.pop(0)
            self._asked_pages.difference_update(p.block_id for b in blocks for p in b.pages)
            wanted = [b for b in compress(blocks, answer.result()) if not b.terms.has_expired()]
            intact = [block for block in wanted if block.is_intact]
            self._lost_blocks += len(wanted) - len(intact)
            for run in _runs(intact):
                self._pinned_pages += sum(len(block.pages) for block in run)
                self._give_back(run, self._release)

    def _remove(self, block: Block) -> None:
        del self._by_key[block.key]
        for page in block.pages:
            del self._by_page[page.block_id]


def _runs(blocks: list[Block]) -> Iterator[list[Block]]:
    first = 0
    for stop in range(1, len(blocks) + 1):
        last = blocks[stop - 1]
        if stop == len(blocks) or (blocks[stop].parent, blocks[stop].terms) != (
            last.key,
            last.terms,
        ):
            yield blocks[first:stop]
            first = stop

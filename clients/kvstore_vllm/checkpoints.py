"""The keys of a checkpoint, and the pages of vLLM's that it is saved from or loaded into.

Each group's share of a checkpoint is cut into blocks, counted back from the checkpoint's position,
so only the first can be partly empty. The keys depend on every token before that position.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvstore.keys import part_keys
from kvstore_vllm.groups import CacheGroups, Group
from kvstore_vllm.messages import Span


@dataclass(frozen=True)
class Checkpoint:
    """The place after so many `tokens` of a prompt. `key` is that of the block that ends there."""

    key: bytes
    tokens: int
    # The tokens after that place on which a draft model's KV before it depends.
    lookahead: Sequence[int]


class Checkpoints:
    """`at` and `keys` only compute, so lookup threads may call them.

    The rest is the scheduler's.
    """

    def __init__(self, groups: CacheGroups, manager: KVCacheManager) -> None:
        self._groups = groups
        self._manager = manager

    def at(self, request: Request, chain_keys: list[bytes], blocks: int) -> Checkpoint:
        tokens = blocks * self._groups.block_tokens
        lookahead = request.all_token_ids[tokens : tokens + self._groups.lookahead_tokens]
        return Checkpoint(chain_keys[blocks - 1], tokens, list(lookahead))

    def keys(self, checkpoint: Checkpoint, group: Group, most: int | None = None) -> list[bytes]:
        """One for each block. There is none where a chunked window has just begun anew."""
        pages = len(self._needed_pages(checkpoint, group))
        blocks = range(math.ceil(pages / group.block_pages))[:most]
        name = f"checkpoint of {pages} pages before {checkpoint.lookahead}"
        return part_keys([checkpoint.key], [f"{name}/{n}" for n in blocks]) if blocks else []

    def to_load(self, checkpoint: Checkpoint, request: Request, local_tokens: int) -> list[Span]:
        """Leaves out the pages from the engine's own cache, which others may be reading."""
        tables = self._manager.get_blocks(request.request_id).blocks
        spans = []
        for group in self._groups.checkpointed:
            needed = self._needed_pages(checkpoint, group)
            first = max(needed.start, local_tokens // group.page_tokens)
            if pages := tables[group.index][first : needed.stop]:
                spans.append(self._span(checkpoint, group, pages))
        return spans

    def to_save(
        self, checkpoint: Checkpoint, request: Request, is_running: bool
    ) -> tuple[list[Span], list[KVCacheBlock]] | None:
        """The spans and their pages, or None if vLLM does not hold all of them.

        The pages are complete once the step that vLLM is planning has run.
        """
        spans, all_pages = [], []
        for group in self._groups.checkpointed:
            needed = self._needed_pages(checkpoint, group)
            if group.kind == "recurrent":
                pages = self._snapshot(checkpoint, request, group)
            elif is_running:
                table = self._manager.get_blocks(request.request_id).blocks[group.index]
                pages = list(table[needed.start : needed.stop])
            else:
                return None
            if len(pages) < len(needed) or any(page.is_null for page in pages):
                return None
            if pages:
                spans.append(self._span(checkpoint, group, pages))
                all_pages += pages
        return spans, all_pages

    def _snapshot(
        self, checkpoint: Checkpoint, request: Request, group: Group
    ) -> list[KVCacheBlock]:
        """A request's own page changes with each step. Only one that vLLM has hashed is final."""
        pool = self._manager.block_pool
        index = checkpoint.tokens // pool.hash_block_size - 1
        if index >= len(request.block_hashes):
            return []
        return list(pool.get_cached_block(request.block_hashes[index], [group.index]) or ())

    def _needed_pages(self, checkpoint: Checkpoint, group: Group) -> range:
        """As positions in a request's page table. vLLM's own manager of the group says which."""
        manager = self._manager.coordinator.single_type_managers[group.index]
        skipped_tokens = manager.get_num_skipped_tokens(checkpoint.tokens)
        return range(skipped_tokens // group.page_tokens, checkpoint.tokens // group.page_tokens)

    def _span(self, checkpoint: Checkpoint, group: Group, pages: Sequence[KVCacheBlock]) -> Span:
        """`pages` end at the checkpoint."""
        blocks = math.ceil(len(pages) / group.block_pages)
        skipped = blocks * group.block_pages - len(pages)
        page_ids = [page.block_id for page in pages]
        keys = self.keys(checkpoint, group)[-blocks:]
        return Span(group.index, keys, page_ids[:1] * skipped + page_ids, skipped)

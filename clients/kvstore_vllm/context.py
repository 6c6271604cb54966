"""The objects that the scheduler's planners of loads and saves all work with."""

from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvstore.engine.runs import TransferResult
from kvstore_vllm.checkpoints import Checkpoints
from kvstore_vllm.groups import CacheGroups
from kvstore_vllm.jobs import Jobs, OnEnd, Release
from kvstore_vllm.lookups import Prefix
from kvstore_vllm.messages import Save, Span
from kvstore_vllm.metrics import Counts
from kvstore_vllm.sharing import KeySpace

# A request's pages for some blocks of its chain, by the index of their group.
ChainPages = dict[int, list[KVCacheBlock]]


@dataclass(frozen=True)
class Context:
    """It lasts as long as its key space does. Only the scheduler's thread uses it."""

    config: VllmConfig
    groups: CacheGroups
    manager: KVCacheManager
    checkpoints: Checkpoints
    jobs: Jobs
    counts: Counts
    space: KeySpace

    @property
    def block_bytes(self) -> int:
        """The stored size of one block of a chain, over all groups and workers."""
        return sum(self.space.block_bytes(group.index) for group in self.groups.chained)

    def span_bytes(self, spans: list[Span]) -> int:
        return sum(len(span.keys) * self.space.block_bytes(span.group) for span in spans)

    def chain_pages(self, prefix: Prefix, first: int, stop: int) -> ChainPages:
        tables = self.manager.get_blocks(prefix.state.request.request_id).blocks
        return {
            g.index: list(tables[g.index][first * g.block_pages : stop * g.block_pages])
            for g in self.groups.chained
        }

    def save_chain(
        self,
        keys: list[bytes],
        parent: bytes | None,
        pages: ChainPages,
        on_end: OnEnd,
        release: Release | None = None,
        after_this_step: bool = False,
        ttl_s: float | None = None,
        age_s: float = 0.0,
    ) -> None:
        def count(result: TransferResult) -> None:
            self.counts.add("saved_tokens", result.blocks * self.groups.block_tokens)
            self.counts.add("saved_bytes", result.blocks * self.block_bytes)
            if result.shortfall:
                self.counts.add("dropped_saves", cause=result.shortfall)
            on_end(result)

        spans = [Span(g, keys, [page.block_id for page in own]) for g, own in pages.items()]
        job = self.jobs.open(count, [page for own in pages.values() for page in own], release)
        save = Save(job, spans, len(keys), parent, ttl_s=ttl_s, age_s=age_s)
        self.jobs.send_save(save, after_this_step)

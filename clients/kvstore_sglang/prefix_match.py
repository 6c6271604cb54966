"""Finds the prefixes of a prompt at which every pool of a model can be restored."""

from collections.abc import Mapping, Sequence

from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransferResult

from kvstore_sglang.stored_pool import StoredPool


def match_prefix(
    page_hashes: Sequence[str], pools: Mapping[str, StoredPool], window_pages: Mapping[str, int]
) -> PoolTransferResult:
    """A pool in `window_pages` needs that many pages before a prefix's end. The others need all.

    The result lists every restorable length and not only the longest, because checkpoints are
    sparse and SGLang must find a length that all of its ranks have.
    """
    kv_pages = pools[PoolName.KV].lookup(page_hashes)
    hit_pages_by_pool = {str(PoolName.KV): kv_pages}
    for name, pool in pools.items():
        if name != PoolName.KV and name not in window_pages:
            hit_pages_by_pool[name] = pool.lookup(page_hashes[:kv_pages])

    full_pages = min(hit_pages_by_pool.values())
    restorable = set(range(1, full_pages + 1))
    for name, pages in window_pages.items():
        ends = _window_ends(pools[name].present(page_hashes[:full_pages]), pages)
        hit_pages_by_pool[name] = max(ends, default=0)
        restorable.intersection_update(ends)

    hit_pages = max(restorable, default=0)
    for name, pages in window_pages.items():
        # Only a lookup makes the tier fetch from disk, and only this checkpoint will be loaded.
        pools[name].lookup(page_hashes[max(hit_pages - pages, 0) : hit_pages])
    return PoolTransferResult(hit_pages, hit_pages_by_pool, sorted(restorable))


def _window_ends(present: Sequence[bool], window_pages: int) -> list[int]:
    """The prefix lengths whose window is whole. Pages before the first are SGLang's to supply."""
    ends = []
    run_pages = 0
    for length, is_present in enumerate(present, start=1):
        run_pages = run_pages + 1 if is_present else 0
        if run_pages >= min(window_pages, length):
            ends.append(length)
    return ends

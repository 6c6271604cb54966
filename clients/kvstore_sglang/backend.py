"""HiCache's storage interface: the calls that SGLang makes, each passed to the right pool."""

import logging
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from kvstore.engine.weights import WeightsChangedError
from kvstore_sglang import identity, refusals, settings
from kvstore_sglang.host_pools import HostPoolView
from kvstore_sglang.prefix_match import match_prefix
from kvstore_sglang.stored_pool import StoredPool

_log = logging.getLogger("kvstore.sglang")


class KVStoreBackend(HiCacheStorage):
    """Keeps one SGLang rank's pages in kvstore.

    SGLang's loader makes the backend and registers every host pool with it. SGLang's prefetch and
    backup threads then move the KV pool with the v1 calls, and the other pools with the v2 calls.
    """

    def __init__(self, storage_config: HiCacheStorageConfig, loader_arguments: object) -> None:
        refusals.check_options()
        self._config = storage_config
        self._zero_copy = bool(storage_config.extra_config.get("interface_v1"))
        self._host_pools: dict[str, HostPoolView] = {}
        # This is empty until every pool has been accepted, and again once sharing has stopped.
        self._stored_pools: dict[str, StoredPool] = {}
        self._client = settings.connect(storage_config.extra_config)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        refusals.check_kv_pool(mem_pool_host, self._zero_copy)
        super().register_mem_pool_host(mem_pool_host)
        self._host_pools[PoolName.KV] = HostPoolView(PoolName.KV, mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name == PoolName.KV:
            return
        if self._stored_pools:
            # A running server keeps a backend attached that fails here.
            self._stored_pools = {}
            raise refusals.refusal(
                f"a {host_pool_name} pool that is added after the start",
                "the pages that are already stored lack it",
            )
        refusals.check_side_pool(host_pool_name, host_pool, self.mem_pool_host)
        self._host_pools[str(host_pool_name)] = HostPoolView(host_pool_name, host_pool)

    def on_host_pools_registered(self) -> None:
        refusals.check_pool_set(self._config, self._host_pools)
        try:
            namespaces = identity.find_namespaces(self._config, self._host_pools, self._zero_copy)
        except WeightsChangedError as error:
            self._stop_sharing(str(error))
            return
        stored_pools = {}
        for name, host_pool in self._host_pools.items():
            parts_per_page = len(host_pool.part_bytes)
            if name == PoolName.KV and not self._zero_copy:
                parts_per_page = min(parts_per_page, 1)  # SGLang joins the parts in a flat copy.
            stored_pools[name] = StoredPool(
                self._client, namespaces[name], parts_per_page, identity.model_name()
            )
        self._stored_pools = stored_pools

    def batch_exists(
        self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> int:
        # This call does not say how long a window is, so it cannot vouch for a checkpoint.
        pools = self._shared_pools()
        if not pools or any(pool.is_checkpoint for pool in self._host_pools.values()):
            return 0
        return min(pool.lookup(keys) for pool in pools.values())

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        if not (pools := self._shared_pools()):
            return PoolTransferResult.empty()
        return match_prefix(keys, pools, self._window_pages(pool_transfers or []))

    def batch_get_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        transfer = PoolTransfer(PoolName.KV, host_indices, keys=keys)
        return self.batch_get_v2([transfer], extra_info)[PoolName.KV]

    def batch_set_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        transfer = PoolTransfer(PoolName.KV, host_indices, keys=keys)
        return self.batch_set_v2([transfer], extra_info)[PoolName.KV]

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        pools = self._shared_pools()
        results = {}
        for transfer in transfers:
            page_hashes, loaded_pages = transfer.keys or [], 0
            if pools and page_hashes:
                parts = self._host_pools[transfer.name].parts(transfer.host_indices)
                loaded_pages = pools[transfer.name].load(page_hashes, parts)
            results[transfer.name] = _leading(loaded_pages, len(page_hashes))
        return results

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        pools = self._shared_pools()
        results = {}
        for transfer in transfers:
            page_hashes, saved_pages = transfer.keys or [], 0
            if pools and page_hashes:
                pool, host_pool = pools[transfer.name], self._host_pools[transfer.name]
                if host_pool.is_checkpoint:
                    parent = self._checkpoint_parent(pools, page_hashes)
                else:
                    parent = pool.last_key(extra_info.prefix_keys if extra_info else None)
                parts = host_pool.parts(transfer.host_indices)
                saved_pages = pool.save(page_hashes, parts, parent, host_pool.is_checkpoint)
            results[transfer.name] = _leading(saved_pages, len(page_hashes))
        return results

    # Without `interface_v1` SGLang calls these for the KV pool, with a flat copy of each page.

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        pools = self._shared_pools()
        pages = pools[PoolName.KV].load(keys, target_locations) if pools else 0
        return [*target_locations[:pages], *[None] * (len(keys) - pages)]

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        pools = self._shared_pools()
        return bool(pools) and pools[PoolName.KV].save(keys, values, None) == len(keys)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(
        self, key: str, target_location: Any = None, target_sizes: Any = None
    ) -> torch.Tensor | None:
        return self.batch_get([key], [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> None:
        _log.warning("nothing was cleared: other replicas share the pages in kvstore")

    def close(self) -> None:
        self._client.close()

    def _window_pages(self, transfers: list[PoolTransfer]) -> dict[str, int]:
        """How many trailing pages SGLang will load of each checkpoint pool.

        A hit would be wrong if SGLang left out a pool or needed other pages than we expect. It
        logs the error for that, and counts a miss.
        """
        expected = {
            name: PoolHitPolicy.TRAILING_PAGES if pool.is_checkpoint else PoolHitPolicy.ALL_PAGES
            for name, pool in self._host_pools.items()
            if name != PoolName.KV
        }
        asked = {transfer.name: transfer.hit_policy for transfer in transfers}
        if asked != expected or len(asked) != len(transfers):
            raise refusals.refusal(f"a lookup of {asked}", f"this model's pools are {expected}")
        return {
            transfer.name: max(len(transfer.keys or ()), 1)
            for transfer in transfers
            if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES
        }

    def _checkpoint_parent(
        self, pools: dict[str, StoredPool], page_hashes: list[str]
    ) -> bytes | None:
        """The full-attention block at which a checkpoint ends, from the first pool that has one."""
        for name, pool in pools.items():
            if pool.parts_per_page and not self._host_pools[name].is_checkpoint:
                return pool.last_key(page_hashes)
        return None

    def _shared_pools(self) -> dict[str, StoredPool]:
        if self._stored_pools and identity.weights_were_updated():
            self._stop_sharing("the weights were updated")
        return self._stored_pools

    def _stop_sharing(self, cause: str) -> None:
        self._stored_pools = {}
        _log.warning("kvstore is off until SGLang restarts: %s", cause)


def _leading(succeeded_pages: int, pages: int) -> list[bool]:
    return [page < succeeded_pages for page in range(pages)]

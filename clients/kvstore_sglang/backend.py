"""SGLang's storage calls as client calls. Each contiguous part of a page is one block."""

import logging
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolName,
)

import kvstore
from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.engine.weights import WeightsChangedError
from kvstore_sglang import identity, refusals, settings

_log = logging.getLogger("kvstore.sglang")


class KVStoreBackend(HiCacheStorage):
    """Made by SGLang's loader, and called from SGLang's own prefetch and backup threads."""

    def __init__(self, storage_config: HiCacheStorageConfig, loader_arguments: object) -> None:
        refusals.check_options()
        self._rank = storage_config
        self._space: kvstore.Namespace | None = None  # while None, nothing is read or written
        self._parts_per_page = 1
        self._model = identity.model_name()
        self._client = settings.connect(storage_config.extra_config)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        refusals.check_pool(pool := mem_pool_host)
        super().register_mem_pool_host(pool)
        memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        memory.set_(pool.kv_buffer.untyped_storage())
        self._pool_address, self._pool_bytes = memory.data_ptr(), memory.numpy().data
        if zero_copy := bool(self._rank.extra_config.get("interface_v1")):
            self._parts_per_page = len(self._parts(torch.arange(pool.page_size, device="cpu")))
        try:
            self._space = identity.find_namespace(self._rank, pool, zero_copy)
        except WeightsChangedError as error:
            self._switch_off(str(error))

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name != PoolName.KV:
            # A running server keeps a backend attached that fails here.
            self._space = None
            raise refusals.refusal(
                f"this model's {host_pool_name} pool", "it stores no state beside K and V"
            )

    def batch_exists(
        self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> int:
        # Reads and writes come in small batches, but a lookup spans the whole prompt.
        step = MAX_KEYS_PER_CALL // self._parts_per_page
        found = 0
        while block_keys := self._keys(keys[found : found + step]):
            found += (pages := self._client.lookup(block_keys) // self._parts_per_page)
            if pages < step:
                break
        return found

    def batch_get_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        pages = self._read(keys, self._parts(host_indices))
        return [page < pages for page in range(len(keys))]

    def batch_set_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        prefix = (extra_info and extra_info.prefix_keys) or []
        pages = self._write(keys, self._parts(host_indices), prefix)
        return [page < pages for page in range(len(keys))]

    # Without `interface_v1` SGLang calls these, with a flat copy of each page.

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        pages = self._read(keys, target_locations)
        return [*target_locations[:pages], *[None] * (len(keys) - pages)]

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        return self._write(keys, values, []) == len(keys)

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

    def _read(self, hashes: list[str], parts: Any) -> int:
        keys = self._keys(hashes)
        return self._client.get(keys, parts) // self._parts_per_page if keys else 0

    def _write(self, hashes: list[str], parts: Any, prefix: list[str]) -> int:
        keys, before = self._keys(hashes), self._keys(prefix[-1:])
        parent = before[-1] if before else None
        stored = self._client.put(keys, parts, parent, model=self._model) if keys else 0
        return stored // self._parts_per_page

    def _keys(self, hashes: list[str]) -> list[bytes]:
        if self._space and identity.weights_were_updated():
            self._switch_off("the weights were updated")
        if not (space := self._space):
            return []
        parts = range(self._parts_per_page)
        return [key for page_hash in hashes for key in space.keys(parts, salt=page_hash)]

    def _parts(self, host_indices: torch.Tensor) -> list[memoryview]:
        addresses, sizes = self.mem_pool_host.get_page_buffer_meta(host_indices)
        starts = (address - self._pool_address for address in addresses)
        return [self._pool_bytes[at : at + size] for at, size in zip(starts, sizes, strict=True)]

    def _switch_off(self, cause: str) -> None:
        self._space = None
        _log.warning("kvstore is off until SGLang restarts: %s", cause)

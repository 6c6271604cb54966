"""LMCache's multiprocess server, by the engine-driven calls that its SDK makes on a CPU."""

import os
import secrets
import sys
from typing import Any

from kvstore.keys import KEY_BYTES
from kvstore.wire.address import Address
from kvstore_loadtest.bench.stores import TIMEOUT_S, Call, Load

VARIABLES = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "LMCACHE_LOG_LEVEL": "ERROR"}
# Its server hashes tokens where the others are given keys. So a key is all of a chunk's tokens.
_CHUNK_TOKENS = KEY_BYTES // 4
_CORES = len(os.sched_getaffinity(0))


def command(
    address: Address, room_bytes: int, shares_memory: bool, chunk_tokens: int = _CHUNK_TOKENS
) -> list[str]:
    flags = ["--host", address.host, "--port", str(address.port), "--max-workers", str(_CORES)]
    flags += ["--l1-size-gb", str(room_bytes / 2**30), "--no-l1-use-lazy"]
    flags += ["--eviction-policy", "LRU", "--chunk-size", str(chunk_tokens)]
    flags += ["--supported-transfer-mode", "engine_driven", "--disable-observability"]
    flags += ["--shm-name", "bench" if shares_memory else ""]
    return [sys.executable, "-P", "-m", "lmcache.v1.multiprocess.server", *flags]


class LMCache:
    fills = True

    def __init__(self, address: str, load: Load) -> None:
        import torch
        from lmcache.v1.distributed.api import MemoryLayoutDesc
        from lmcache.v1.multiprocess.custom_types import RegisterEngineDrivenContextPayload
        from lmcache.v1.multiprocess.transfer_context import base
        from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

        torch.set_num_threads(max(_CORES // load.clients, 1))  # more would spin against each other
        self.load = load
        block_bytes = load.source.shape[1]
        self._source, self._target = (
            torch.from_numpy(rows).view(-1, 1, 1, block_bytes) for rows in load[:2]
        )
        self._model, self._id = f"bench-{block_bytes}", secrets.randbits(63)
        self._client = RequestClientFactory.create(address)
        layout = RegisterEngineDrivenContextPayload(
            *(self._id, self._model, 1, _CHUNK_TOKENS, 1, block_bytes, "uint8"),
            use_mla=True,  # one plane, not one for K and one for V
            num_physical_slots=1,
        )
        pool = self._client.register_kv_cache_engine_driven_context(layout).result(TIMEOUT_S)
        chunk = MemoryLayoutDesc([self._source.shape[1:]], [torch.uint8])
        metadata = base.EngineDrivenContextMetadata(chunk, _CHUNK_TOKENS, use_mla=True)
        self._context = base.create_engine_driven_context(
            metadata, self._client, TIMEOUT_S, pool.shm_name, pool.pool_size
        )
        self.call_bytes = 256 << 20 if pool.shm_name else 8 << 20

    def putter(self, keys: list[bytes], rows: slice) -> Call:
        key, blocks = self._key(keys), list(self._source[rows])

        def put() -> int:
            inline = blocks
            if room := self._context.prepare_store(key, self._id):
                inline = []
                for slot, position in zip(*room, strict=True):
                    slot.copy_(blocks[position])
            stored = self._context.commit_store(key, self._id, inline)
            self._client.end_session(key.request_id)
            return len(keys) if stored else 0

        return put

    def getter(self, keys: list[bytes], rows: slice) -> Call:
        key, buffers = self._key(keys), list(self._target[rows])

        def get() -> int:
            # The lookup takes the read locks, and a retrieve fails without them.
            self._client.lookup(key.no_worker_id_version(), 1).result(TIMEOUT_S)
            self._client.wait_prefetch_status(key.request_id, TIMEOUT_S).result(TIMEOUT_S)
            chunks = self._context.prepare_retrieve(key, self._id, len(keys)) or []
            for buffer, chunk in zip(buffers, chunks, strict=False):
                buffer.copy_(chunk)
            self._context.commit_retrieve(key, self._id)
            self._client.end_session(key.request_id)
            return len(chunks)

        return get

    def end_pass(self, keys: list[bytes]) -> None:
        self._client.clear(True).result(TIMEOUT_S)

    def close(self) -> None:
        self._client.unregister_kv_cache_engine_driven_context(self._id).result(TIMEOUT_S)
        self._context.close()
        self._client.close()

    def _key(self, keys: list[bytes]) -> Any:
        from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey

        span = b"".join(keys), 0, len(keys) * _CHUNK_TOKENS
        return IPCCacheServerKey(self._model, 1, 0, *span, secrets.token_hex(), num_kv_readers=1)

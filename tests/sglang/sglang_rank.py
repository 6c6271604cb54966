"""One SGLang rank without its model: real options, pools and cache controller, on a CPU."""

import json
import sys
import threading
from array import array
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock, patch

import torch
import transformers.utils

# SGLang imports torchvision for its vision models, and PyPI's build needs a CUDA torch.
# transformers has to learn first that it is missing.
if not transformers.utils.is_torchvision_available():
    for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional"):
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))

from sglang.srt import runtime_context
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.server_args import ServerArgs

PAGE_TOKENS = 4
_DEVICE_TOKENS = 2048
_WAIT_S = 60
LOADER = {"backend_name": "kvstore", "module_path": "kvstore_sglang"}
LOADER |= {"class_name": "KVStoreBackend", "interface_v1": 1}


def prompt(pages, first_token=0, page_tokens=PAGE_TOKENS, **namespace):
    return RadixKey(array("q", range(first_token, first_token + pages * page_tokens)), **namespace)


def publish_options(world_rank, **options):
    """Makes this process the given rank of a server with these `ServerArgs` fields."""
    runtime_context.reset_context()
    arguments = ServerArgs(
        device="cpu",
        enable_hierarchical_cache=True,
        **{"attention_backend": "torch_native", "hicache_ratio": 2.0, **options},
    )
    ranks = runtime_context.SpawnRanks(world_rank)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    return arguments


def _device_pool(attention, dtype, page_tokens):
    shape = {"size": _DEVICE_TOKENS, "page_size": page_tokens, "dtype": dtype, "layer_num": 3}
    shape |= {"device": "cpu", "enable_memory_saver": False}
    if attention == "mha":
        return memory_pool.MHATokenToKVPool(head_num=2, head_dim=16, **shape)
    if attention == "narrow_v":
        return memory_pool.MHATokenToKVPool(head_num=2, head_dim=16, v_head_dim=8, **shape)
    shape |= {"kv_lora_rank": 32, "qk_rope_head_dim": 8}
    if attention == "mla":
        return memory_pool.MLATokenToKVPool(**shape)
    return memory_pool.DSATokenToKVPool(index_head_dim=128, kv_cache_dim=40, **shape)


class Rank:
    """Plays the scheduler's side of the controller's queues. Options are `ServerArgs` fields."""

    def __init__(self, extra, attention="mha", kv_dtype=torch.bfloat16, world_rank=0, **options):
        options = {"page_size": PAGE_TOKENS, **options}
        arguments = publish_options(world_rank, **options)
        self._extra = LOADER | extra
        self._page_tokens = page_tokens = options["page_size"]
        pool = _device_pool(attention, kv_dtype, page_tokens)
        allocator = PagedTokenToKVPoolAllocator(
            _DEVICE_TOKENS, page_tokens, kv_dtype, "cpu", pool, False
        )
        with patch.object(common, "_cuda_host_register"):  # pinning needs a GPU
            stack = hybrid_pool_assembler._select_strategy(pool, {ComponentType.FULL}).build(
                cache=None,
                kvcache=pool,
                params=CacheInitParams(False, None, allocator, page_tokens),
                server_args=arguments,
                load_cache_event=threading.Event(),
            )
        self.controller = stack.cache_controller
        self.host = self.controller.storage_host_pool
        self.host.pin_memory = False

    def attach(self):
        extra, *_ = HybridCacheController.parse_storage_backend_extra_config(
            json.dumps(self._extra)
        )
        self.controller.attach_storage_backend(
            "dynamic",
            model_name=runtime_context.get_serving().served_model_name,
            storage_backend_extra_config=extra,
            host_pools=self.controller.mem_pool_host.entries,
        )
        self.backend = self.controller.storage_backend
        return self

    def detach(self):
        self.controller.detach_storage_backend()

    def hashes(self, key):
        return get_storage_hash_str(key, page_size=self._page_tokens)

    def save(self, key, first_page=0):
        """Backs up random pages. Returns the bytes of those that SGLang counts as stored."""
        hashes = self.hashes(key)
        indices = self._allocate(len(hashes) - first_page)
        self.host.kv_buffer.view(torch.uint8).random_(256)
        self.controller.write_storage(indices, key, hashes[first_page:], hashes[:first_page])
        done = self.controller.ack_backup_queue.get(timeout=_WAIT_S)
        return self._release(indices, done.completed_tokens)

    def find(self, key):
        self.controller.prefetch(CacheRequestHandle("request", 0), key)
        return self.controller.prefetch_hit_queue.get(timeout=_WAIT_S)

    def fetch(self, found):
        """The bytes of the pages that SGLang counts as loaded."""
        if not found.hash_value:
            return []
        found.host_indices = self._allocate(len(found.hash_value))
        self.host.kv_buffer.view(torch.uint8).zero_()
        self.controller.prefetch_buffer.put(found)
        tokens = 0
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=_WAIT_S)).completed_req:
            tokens = ack.completed_tokens or tokens
        return self._release(found.host_indices, tokens)

    def load(self, key):
        return self.fetch(self.find(key))

    def _allocate(self, pages):
        """Out of order, as in a pool that has been in use."""
        indices = self.host.alloc(pages * self._page_tokens).view(pages, -1)
        return indices[torch.randperm(pages)].flatten()

    def _release(self, indices, tokens):
        pages = map(self.host.get_data_page, indices[: tokens : self._page_tokens].tolist())
        content = [page.view(torch.uint8).numpy().tobytes() for page in pages]
        self.host.free(indices)
        return content

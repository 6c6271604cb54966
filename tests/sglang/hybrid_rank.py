"""One SGLang rank of a model with several pools: its real prefix tree, controller and host pools.

SGLang's copy from the device needs a GPU, so here it leaves random bytes in the host pools.
"""

import atexit
import json
from types import SimpleNamespace
from unittest.mock import patch

from sglang_rank import LOADER, prompt, publish_options  # first: it makes the rest importable

# isort: split
import torch
from sglang.srt.configs import mamba_utils
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import (
    CacheRequestHandle,
    InsertParams,
    MatchPrefixParams,
)
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.mem_cache.utils import get_storage_hash_str

from support import wait_until

_DEVICE_PAGES = 24
_KV_HEADS = 4
_CPU = {"device": "cpu", "enable_memory_saver": False}
_MLA = {"kv_lora_rank": 32, "qk_rope_head_dim": 8}


def _requests(tp_size, state=None, **side_states):
    """The request table, which also owns the recurrent state."""
    if state is None:
        return memory_pool.ReqToTokenPool(4, 4096, **_CPU)
    shape = mamba_utils.Mamba2StateShape.create(
        tp_world_size=tp_size,
        intermediate_size=32,
        n_groups=4,
        num_heads=4,
        head_dim=8,
        state_size=0 if state == "convolution" else 8,
        conv_kernel=4,
    )
    return memory_pool.HybridReqToTokenPool(
        size=4,
        mamba_size=8,
        mamba_spec_state_size=4,
        row_width=4096,
        cache_params=mamba_utils.Mamba2CacheParams(shape=shape, layers=[0, 2]),
        mamba_layer_ids=[0, 2],
        enable_mamba_extra_buffer=True,
        **side_states,
        **_CPU,
    )


def _linear(shape, requests, kind=memory_pool.HybridLinearKVPool, **more):
    layers = {"full_attention_layer_ids": [1, 3], "mamba_pool": requests.mamba_pool}
    return kind(**shape, **layers, **more, **_CPU)


def _windowed(shape, requests, **more):
    layers = {"swa_attention_layer_ids": [4, 5, 6], "full_attention_layer_ids": [1, 3]}
    return SWAKVPool(size_swa=shape["size"], **shape, **layers, **more, **_CPU)


def _compressed_keys(shape, requests):
    index = {"qsa_index_kv_heads": 1, "qsa_index_head_dim": 16, "qsa_compress_ratio": 4}
    return _linear(
        shape, requests, QSATokenToKVPool, qsa_token_topk=64, num_request_slots=5, **index
    )


def _dsa(shape, requests):
    shape = {name: shape[name] for name in ("size", "page_size", "dtype")}
    return memory_pool.DSATokenToKVPool(
        layer_num=3, index_head_dim=128, kv_cache_dim=40, **shape, **_MLA, **_CPU
    )


def _minimax(shape, requests):
    layers = {"dense_layer_ids": [0], "sparse_layer_ids": [1, 2], "start_layer": 0, "end_layer": 3}
    return memory_pool.MiniMaxSparseKVPool(
        idx_head_dim=16, disable_value_sparse_layer_ids=[1, 2], **layers, **shape, **_CPU
    )


def _deepseek_v4(shape, requests, ratios=(0, 4, 128, 4), **more):
    tokens = shape["size"]
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=4,
        swa_size=tokens,
        c4_size=tokens // 4,
        c128_size=tokens // 128,
        c4_state_pool_size=tokens // 16,
        c128_state_pool_size=0,
        page_size=256,
        swa_page_size=256,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=len(ratios),
        compression_ratios=list(ratios),
        full_size=tokens,
        **more,
        **_CPU,
    )


def _family(device_pool, page_tokens=4, window_pages=0, requests=(), **arguments):
    return SimpleNamespace(
        device_pool=lambda shape, table: device_pool(shape, table, **arguments),
        page_tokens=page_tokens,
        window_pages=window_pages,
        requests=dict(requests),
    )


_RECURRENT = {"state": "recurrent"}
_SIDE_STATES = {"short_conv_layer_ids": [0], "short_conv_state_shape": (8, 3)}
_SIDE_STATES |= {"ngram_context_len": 2}
_DSA = {"use_mla": True, "use_dsa": True, "index_head_dim": 128, "kv_cache_dim": 40, **_MLA}
FAMILIES = {
    "recurrent": _family(_linear, requests=_RECURRENT),
    "convolution": _family(_linear, requests={"state": "convolution"}),
    "recurrent_mla": _family(_linear, requests=_RECURRENT, use_mla=True, **_MLA),
    "recurrent_dsa": _family(_linear, 64, requests=_RECURRENT, **_DSA),
    "recurrent_qsa": _family(_compressed_keys, 64, requests=_RECURRENT | _SIDE_STATES),
    "window": _family(_windowed, window_pages=2),
    "window_narrow_v": _family(_windowed, window_pages=2, v_head_dim=8),
    "window_recurrent": _family(_windowed, window_pages=2, requests=_RECURRENT),
    "dsa": _family(_dsa, 64),
    "minimax": _family(_minimax),
    "deepseek_v4": _family(_deepseek_v4, 256, 1),
    "deepseek_v41": _family(_deepseek_v4, 256, 1, ratios=(0, 2, 2, 1), kv_source_layers=(1, 3)),
}


def _page_tensors(pool, index):
    """Views of one page by the shapes of the pool's tensors, and not by the backend's means."""
    if not pool.size_per_token:
        return []
    buffers = [buffer for buffer in pool.get_hybrid_pool_buffer() if buffer.numel()]
    row = index // pool.page_size
    return [
        buffer[index : index + pool.page_size] if len(buffer) == pool.size else buffer[row]
        for buffer in buffers
    ]


class HybridRank:
    """Plays the scheduler's side of SGLang's prefix tree. Options are `ServerArgs` fields."""

    def __init__(self, extra, family, world_rank=0, **options):
        self.family = family = FAMILIES[family]
        extra = LOADER | {"hicache_storage_pass_prefix_keys": True, "prefetch_threshold": 1} | extra
        self._arguments = publish_options(
            world_rank,
            page_size=family.page_tokens,
            hicache_storage_backend="dynamic",
            hicache_storage_backend_extra_config=json.dumps(extra),
            hicache_storage_prefetch_policy="wait_complete",
            **options,
        )
        tp_size = options.get("tp_size", 1)
        tokens, window = (family.page_tokens * n for n in (_DEVICE_PAGES, family.window_pages))
        requests = _requests(tp_size, **family.requests)
        paging = {"size": tokens, "page_size": family.page_tokens, "dtype": torch.bfloat16}
        pool = family.device_pool(
            paging | {"head_num": _KV_HEADS // tp_size, "head_dim": 16}, requests
        )
        paging |= {"device": "cpu", "kvcache": pool, "need_sort": False}
        if window:
            self._allocator = SWATokenToKVPoolAllocator(size_swa=tokens, **paging)
        else:
            self._allocator = PagedTokenToKVPoolAllocator(**paging)
        if family.requests:
            requests.state.bind_routes(pool.layer_router)
            self._allocator.state = requests.state
        shape = StaticPoolShape(
            has_window=bool(window),
            has_state=bool(family.requests),
            token_capacity=tokens,
            window=window or None,
            checkpoint_interval=family.page_tokens,
        )
        self._params = CacheInitParams(
            False,
            requests,
            self._allocator,
            family.page_tokens,
            sliding_window_size=window or None,
            enable_mamba_extra_buffer=True,
            tree_slots=kv_storage_of(requests, self._allocator, shape=shape).tree_slots(),
            tree_core_backend="python",
        )
        self.tree = UnifiedRadixCache(self._params)

    def attach(self):
        with patch.object(common, "_cuda_host_register"):  # pinning needs a GPU
            self.tree.init_hicache(self._arguments, self._params)
        atexit.unregister(self.tree.shutdown)
        self.controller = self.tree.cache_controller
        self.backend = self.controller.storage_backend
        self.pools = {str(each.name): each.host_pool for each in self.tree.host_pool_group.entries}
        for pool in self.pools.values():
            pool.pin_memory = False
            pool.backup_from_device_all_layer_physical = _noise_into(pool)
        return self

    def detach(self):
        if self.tree.cache_controller:
            self.tree.cache_controller.detach_storage_backend()

    def prompt(self, pages, **more):
        return prompt(pages, page_tokens=self.family.page_tokens, **more)

    def hashes(self, pages):
        return get_storage_hash_str(self.prompt(pages), page_size=self.family.page_tokens)

    def compute(self, *prompt_pages):
        """Finishes a request of each length, which leaves a checkpoint at its end."""
        for pages in prompt_pages:
            key = self.prompt(pages)
            if self.family.window_pages:
                slots = self._allocator.full_attn_allocator.alloc(len(key))
                window_slots = self._allocator.swa_attn_allocator.alloc(len(key))
                self._allocator.full_to_swa_index_mapping[slots] = window_slots
            else:
                slots = self._allocator.alloc(len(key))
            state = self._allocator.state_slots.alloc(1) if self.family.requests else None
            self.tree.insert(InsertParams(key=key, value=slots, mamba_value=state))
            wait_until(self._is_idle)
        return self

    def prefetch(self, pages):
        """Asks storage for a prompt. Returns how many of its pages the tree can then reuse."""
        request, tokens = CacheRequestHandle("request", 0), self.prompt(pages).token_ids
        self.tree.prefetch_from_storage(request, self.tree.root_node_handle(), tokens, None, [])
        wait_until(lambda: self._is_idle() and self.tree.check_prefetch_progress(request))
        return self._match(pages).host_hit_length // self.family.page_tokens

    def cached(self, pages):
        """The bytes in each host pool that a request needs to continue after so many pages."""
        node = self.tree.resolve_node_handle(self._match(pages).best_match_node)
        path = []
        while node.parent is not None:
            path.insert(0, node)
            node = node.parent
        needed_pages = {
            PoolName.KV: (ComponentType.FULL, pages),
            PoolName.SWA: (ComponentType.SWA, min(self.family.window_pages, pages)),
            PoolName.MAMBA: (ComponentType.MAMBA, 1),
        }
        sources = {each.pool_name: each.indices_from_pool for each in self.tree.sidecar_pool_specs}
        content = {}
        for name, pool in self.pools.items():
            component, count = needed_pages[sources.get(name, name)]
            slots = [each.component_data[component].host_value for each in path]
            starts = torch.cat([each for each in slots if each is not None])[:: pool.page_size]
            assert len(starts) >= count
            content[name] = [
                [part.view(torch.uint8).numpy().tobytes() for part in _page_tensors(pool, start)]
                for start in starts[-count:].tolist()
            ]
        return content

    def forget(self):
        """Empties the rank's own caches, as `/flush_cache` does, and wipes their memory."""
        self.tree.reset()
        for pool in self.pools.values():
            for buffer in pool.get_hybrid_pool_buffer() if pool.size_per_token else []:
                buffer.zero_()
        return self

    def _match(self, pages):
        return self.tree.match_prefix(MatchPrefixParams(key=self.prompt(pages)))

    def _is_idle(self):
        self.tree.check_hicache_events()
        return not (self.tree.ongoing_write_through or self.tree.ongoing_backup)


def _noise_into(pool):
    def copy_from_device(device_pool, host_indices, device_indices, io_backend):
        for index in host_indices[:: pool.page_size].tolist():
            for part in _page_tensors(pool, index):
                part.view(torch.uint8).random_(256)

    return copy_from_device

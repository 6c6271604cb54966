"""Which parts of a block one worker's pages are, named so that equal names mean equal bytes."""

import json
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheSpec, MLAAttentionSpec

from kvstore.engine.fp8 import NAME as FP8_NAME
from kvstore.engine.fp8 import Fp8
from kvstore.engine.paged import PagedKV
from kvstore.engine.runs import BlockFormat
from kvstore_vllm.groups import CacheGroups, Group
from kvstore_vllm.messages import GroupLayout, RankLayout
from kvstore_vllm.refusals import UnsupportedModelError, refuse_by_layer

# These keep a head's bytes in that head's slice of a page, whatever the number of heads.
_HEADS_APART = {
    "CPUAttentionBackend",
    "FlashAttentionBackend",
    "FlashInferBackend",
    "FlexAttentionBackend",
    "TritonAttentionBackend",
}
_PLAIN_QUANTISATION = ("NONE", "FP8_PER_TENSOR")


@dataclass(frozen=True)
class GroupPages:
    """One worker's pages of one group, and how they are stored."""

    group: Group
    paged: PagedKV
    format: BlockFormat
    layout: GroupLayout


@dataclass(frozen=True)
class RankCache:
    """A worker's KV cache as vLLM registered it. `model` is None if vLLM's worker was not found."""

    config: VllmConfig
    cache: KVCacheConfig
    tensors: dict[str, torch.Tensor]
    tp_rank: int
    model: torch.nn.Module | None

    def pages_by_group(self, groups: CacheGroups, fp8: bool) -> dict[int, GroupPages]:
        grouped = {name for group in self.cache.kv_cache_groups for name in group.layer_names}
        if missing := grouped - set(self.tensors):
            raise UnsupportedModelError(f"a layer whose KV is not registered ({min(missing)})")
        # Layers that read another's KV are registered under their own names too.
        addresses = {self.tensors[name].data_ptr() for name in grouped}
        for name, tensor in self.tensors.items():
            if tensor.data_ptr() not in addresses:
                raise UnsupportedModelError(f"a layer whose KV is in no cache group ({name})")
        found = [self._group_pages(group, groups) for group in groups.stored if group.specs]
        if fp8:
            found = [each if each.group.kind == "recurrent" else _in_fp8(each) for each in found]
        return {each.group.index: each for each in found}

    def layout(self, pages_by_group: dict[int, GroupPages]) -> RankLayout:
        first_layer = min(map(_layer_order, self.tensors), default=[])
        layouts = {index: pages.layout for index, pages in pages_by_group.items()}
        return RankLayout((first_layer, self.tp_rank), layouts)

    def _group_pages(self, group: Group, groups: CacheGroups) -> GroupPages:
        specs = list(group.specs.values())
        # Different groups lie over the same memory, so aliases are looked for within a group.
        candidates = sorted(self.tensors if groups.is_dense else group.specs, reverse=True)
        owners = {self.tensors[name].data_ptr(): name for name in candidates}
        names = sorted(owners.values(), key=_layer_order)
        layers = [_as_pages(n, self.tensors[n], self.cache.num_blocks, specs) for n in names]
        modules = [self.config.compilation_config.static_forward_context[name] for name in names]
        for module in modules:
            refuse_by_layer(module)

        backends = [module.get_attn_backend().__name__ for module in modules]
        heads = {layer.shape[1] for layer in layers}
        by_head = len(heads) == 1 and group.dcp_ranks == 1 and _heads_are_apart(specs, backends)
        form = [
            (name, backend, getattr(module, "isa", None), str(layer.dtype), layer.shape[2:])
            for name, backend, module, layer in zip(names, backends, modules, layers, strict=True)
        ]
        # Where a page's bytes may be spread in any way, their meaning may depend on their order.
        order = None if by_head else (self.cache.kv_cache_layout, [x.shape[1] for x in layers])
        described = json.dumps([form, order, *self._more_form(group, layers[0].device)])
        prefix = sha256(described.encode()).hexdigest()

        copies = self._copies(group)
        rank, copy = divmod(self.tp_rank, copies)
        ranks = self.config.parallel_config.tensor_parallel_size // copies
        if by_head:
            count = heads.pop()
            if count == copies == 1:
                # The ranks that hold one KV head store it under the name of the first of them.
                copy = rank % self._kv_head_copies(modules)
                rank -= copy
            parts = [f"{prefix}/head {rank * count + n} of {ranks * count}" for n in range(count)]
        else:
            parts = [f"{prefix}/rank {rank} of {ranks}"]
            layers = [layer.unsqueeze(1) for layer in layers]
        paged = PagedKV(layers, group.block_pages)
        layout = GroupLayout(tuple(parts), paged.block_bytes, saves=copy == 0)
        return GroupPages(group, paged, BlockFormat(paged.block_bytes, len(parts)), layout)

    def _more_form(self, group: Group, device: torch.device) -> list[Any]:
        """What else gives a page's bytes their meaning. For a dense model on one rank, nothing."""
        form: list[Any] = []
        if group.dcp_ranks > 1:
            form += [group.dcp_ranks, self.config.parallel_config.cp_kv_cache_interleave_size]
        if group.kind == "recurrent":
            form += [repr((s.shapes, s.dtypes, s.mamba_type)) for s in group.specs.values()]
            form.append(device.type)
            # vLLM's CPU kernels arrange a state to suit the instructions that they run on.
            if device.type == "cpu":
                features = torch.cpu.get_capabilities()
                form += [features.get("amx_tile"), features.get("avx512_bf16")]
        return form

    def _copies(self, group: Group) -> int:
        """How many neighbouring tensor-parallel ranks hold the same pages, as with MLA."""
        tp_size: int = self.config.parallel_config.tensor_parallel_size
        specs = group.specs.values()
        if group.kind == "recurrent":
            return tp_size if all(spec.tp_replicated for spec in specs) else 1
        limits = {spec.max_tp_shards for spec in specs}
        if group.dcp_ranks > 1 or None in limits or len(limits) > 1:
            return 1
        return max(tp_size // int(limits.pop()), 1)

    def _kv_head_copies(self, attention_layers: list[Any]) -> int:
        """Over 1 with more ranks than KV heads. The projection beside each layer knows."""
        if self.model is None or self.config.parallel_config.decode_context_parallel_size > 1:
            return 1
        copies = dict.fromkeys(map(id, attention_layers), 1)
        for parent in self.model.modules():
            children = list(parent.children())
            stated = {getattr(child, "num_kv_head_replicas", None) for child in children} - {None}
            for child in children:
                if id(child) in copies and len(stated) == 1:
                    copies[id(child)] = max(filter(None, stated))
        return min(copies.values()) if len(set(copies.values())) == 1 else 1


def _in_fp8(pages: GroupPages) -> GroupPages:
    """The same pages under other names, which only engines that store FP8 ask for."""
    specs = pages.group.specs.values()
    if len(dtypes := {spec.dtype for spec in specs}) > 1 or not all(map(_is_plain, specs)):
        raise ValueError("fp8 stores 16-bit KV, and this cache holds other state too: turn it off")
    engine_bytes, parts = pages.format.engine_bytes, pages.format.parts
    packed = BlockFormat(engine_bytes, parts, Fp8(dtypes.pop(), engine_bytes // parts))
    names = tuple(f"{part}/{FP8_NAME}" for part in pages.layout.parts)
    layout = GroupLayout(names, packed.stored_bytes, pages.layout.saves)
    return GroupPages(pages.group, pages.paged, packed, layout)


def _layer_order(name: str) -> list[str]:
    return [part.zfill(9) for part in name.split(".")]


def _as_pages(
    name: str, tensor: torch.Tensor, pages: int, specs: list[KVCacheSpec]
) -> torch.Tensor:
    """As (pages, heads, kernel pages, tokens, content). A kernel may cut a page into several."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise UnsupportedModelError(f"a KV cache on {tensor.device.type}")
    if tensor.ndim == 4 and len(tensor) % pages == 0 and tensor.stride(-1) == 1:
        view: torch.Tensor = tensor.unflatten(0, (pages, -1)).transpose(1, 2)
        forms = {(spec.num_heads, spec.num_states, spec.state_content_size_bytes) for spec in specs}
        if (view.shape[1], view.shape[2] * view.shape[3], view[0, 0, 0, 0].nbytes) in forms:
            return view
    raise UnsupportedModelError(
        f"this KV layout: {name} has shape {tuple(tensor.shape)}, "
        f"which is not ({pages} pages, heads, tokens, content)"
    )


def _heads_are_apart(specs: list[KVCacheSpec], backends: list[str]) -> bool:
    if all(isinstance(spec, MLAAttentionSpec) and spec.num_heads == 1 for spec in specs):
        return True
    return set(backends) <= _HEADS_APART and all(map(_is_plain, specs))


def _is_plain(spec: KVCacheSpec) -> bool:
    return (
        isinstance(spec, AttentionSpec)
        and spec.kv_quant_mode.name in _PLAIN_QUANTISATION
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
    )

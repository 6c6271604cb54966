"""A vLLM worker whose model computes nothing useful, but checks every byte of its KV.

A token's KV is a function of the weights and of all tokens up to it. Each step reads back all that
a real layer would read, so a wrong, missing or overwritten page fails the test at once.
"""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from releases import planned_spec, worker_hooks
from safetensors.torch import load_file
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache, copy_kv_cache_blocks_inplace
from vllm.v1.worker.worker_base import WorkerBase


class Model(torch.nn.Module):
    def __init__(self, weight, layers, tp, backend):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([weight]), requires_grad=False)
        self.attention = {}
        for number, (name, layer) in enumerate(layers.items()):
            attention, projection = torch.nn.Module(), torch.nn.Module()
            attention.get_attn_backend = lambda: type(backend, (), {})
            projection.num_kv_head_replicas = max(tp // (layer.kv_heads or tp), 1)
            self.add_module(str(number), torch.nn.Sequential(projection, attention))
            self.attention[name] = attention

    def load_weights(self, weights):
        self.weight.copy_(dict(weights)["weight"])
        return {"weight"}


class Worker(WorkerBase):
    def __init__(self, config, cache, layers, tp_rank, layout, backend, kernel_page_tokens):
        self.config, self.cache, self.layers, self.tp_rank = config, cache, layers, tp_rank
        self.tp = config.parallel_config.tensor_parallel_size
        self.dcp = config.parallel_config.decode_context_parallel_size
        self.lossy = config.kv_transfer_config.kv_connector_extra_config.get("fp8")
        self.model = Model(self._weight_on_disk(), layers, self.tp, backend)
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        kernel_pages = [kernel_page_tokens] if kernel_page_tokens else None
        self.tensors = allocate_kv_cache(cache, torch.device("cpu"), layout, kernel_pages)
        config.compilation_config.static_forward_context.update(self.model.attention)
        with (
            patch(f"{ActiveKVConnector.__module__}.get_kv_transfer_group", lambda: self.connector),
            patch("kvstore_vllm.connector.get_tensor_model_parallel_rank", lambda: tp_rank),
        ):
            self.hooks = worker_hooks(config, cache, self.tensors)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def reload_weights(self, weights_iterator=None, weights_path=None):
        if weights_path:
            self.config.model_config.model = weights_path
        on_disk = [("weight", torch.tensor([self._weight_on_disk()]))]
        self.model.load_weights(weights_iterator or on_disk)

    def update_weights(self, weight):
        self.model.weight.fill_(weight)

    def reset_weights(self):
        self.model.weight.zero_()

    def prepare_pages(self, step):
        """What vLLM's model runner does to pages before it hands the connector its plan."""
        if zeroed := step.new_block_ids_to_zero:
            for name, tensor in self.tensors.items():
                if self.layers[name].kv_heads:
                    tensor.unflatten(0, (self.cache.num_blocks, -1))[zeroed] = 0
        copies = step.kv_cache_block_copies
        with patch("vllm.v1.worker.utils.async_tensor_h2d", lambda ids, device: torch.tensor(ids)):
            copy_kv_cache_blocks_inplace(self.tensors.values(), self.cache.num_blocks, copies)

    def forward(self, states, tables, computed, stop):
        """Computes the tokens from `computed` to `stop`. `states` has one more than those."""
        states = states + np.uint32(self.model.weight.item() * 1000)
        for group, pages in zip(self.cache.kv_cache_groups, tables, strict=True):
            for name in filter(self.layers.__contains__, group.layer_names):
                layer, spec = self.layers[name], planned_spec(group, name)
                run = self._attend if layer.kv_heads else self._recur
                own_states = states[1:] if layer.is_draft else states
                run(name, spec, own_states, np.array(pages), computed, stop)

    def _attend(self, name, spec, states, pages, computed, stop):
        layer, memory = self.layers[name], self.tensors[name].view(torch.uint8).numpy()
        first = max(computed - layer.window + 1, 0) if layer.window else 0
        if layer.chunk:
            first = computed // layer.chunk * layer.chunk
        # A compressed layer has one entry for several tokens. Context-parallel ranks take turns.
        ratio, ranks = spec.tokens_per_state, self.dcp if spec.dcp_sharded else 1
        entries = np.arange(first // ratio, stop // ratio)
        entries = entries[entries % ranks == self.tp_rank % ranks]
        page, slot = np.divmod(entries // ranks, page_entries := spec.block_size // ratio)
        page, slot = np.divmod(pages[page] * page_entries + slot, memory.shape[2])
        first_head = self.tp_rank * layer.kv_heads // self.tp
        right = self._bytes(name, states[(entries + 1) * ratio - 1], first_head, memory)
        if self.lossy:  # Only values that FP8 holds exactly.
            right = (right.view(np.uint16) & 0x83F0 | 0x3C00).view(np.uint8)
        old = entries < computed // ratio
        is_right = (memory[page[old], :, slot[old]] == right[old]).all()
        assert is_right, f"wrong KV in {name}"
        memory[page[~old], :, slot[~old]] = right[~old]

    def _recur(self, name, spec, states, pages, computed, stop):
        memory = self.tensors[name].view(torch.uint8).numpy()
        before, after = self._bytes(name, states[[computed - 1, stop - 1]], self.tp_rank, memory)
        if computed:
            is_right = (memory[pages[(computed - 1) // spec.block_size], :, 0] == before).all()
            assert is_right, f"wrong state in {name}"
        memory[pages[(stop - 1) // spec.block_size], :, 0] = after

    def _bytes(self, name, states, first_head, memory):
        _, heads, _, size = memory.shape
        _, _, layer, kind = name.split(".")
        place = ((int(layer) * 8 + int(kind)) * 64 + first_head + np.arange(heads))[:, None] * 4099
        mix = ((place + np.arange(size)) * 2 + 1).astype(np.uint32) * np.uint32(2654435761)
        return (states[:, None, None] * mix >> np.uint32(24)).astype(np.uint8)

    def _weight_on_disk(self):
        file = Path(self.config.model_config.model, "model.safetensors")
        return load_file(file)["weight"].item() if file.exists() else 0.0

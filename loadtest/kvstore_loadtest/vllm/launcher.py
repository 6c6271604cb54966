"""Several servers of one model on one machine, and what they are asked."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from kvstore.local import LocalError
from kvstore_hf.demo.prompts import build_prompts
from kvstore_loadtest.vllm.server import Server, vllm_server

CONTEXT_TOKENS = 8192
_GPU_SHARE = 0.8
# After its last step a server spins for a second, on the cores that the next one needs.
_SPIN_S = 1.1


def load_tokenizer(model: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise LocalError(f"cannot load the model {model!r}: {error}") from None


class Launcher:
    """Starts vLLM servers of one model on this machine, for the demo, benchmarks and load test."""

    def __init__(self, model: str, context_tokens: int = CONTEXT_TOKENS) -> None:
        self._model = model
        try:
            config = AutoConfig.from_pretrained(model).get_text_config()
        except (OSError, ValueError) as error:
            raise LocalError(f"cannot load the model {model!r}: {error}") from None
        context_tokens = max(context_tokens, CONTEXT_TOKENS)
        self.context_tokens: int = min(
            getattr(config, "max_position_embeddings", context_tokens), context_tokens
        )
        self.prompts = build_prompts(load_tokenizer(model), self.context_tokens)
        # vLLM's CPU kernels for recurrent layers take only 16-bit values.
        layer_types = getattr(config, "layer_types", None) or ()
        is_recurrent = {"linear_attention", "mamba", "conv"}.intersection(layer_types)
        self._cpu_dtype = "bfloat16" if is_recurrent else "float32"
        self.device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        cells = config.num_hidden_layers * getattr(config, "num_key_value_heads", heads)
        self.most_bytes_per_token: int = cells * 2 * head_size * torch.float32.itemsize

    @contextmanager
    def servers(
        self,
        *flags_of_each: Sequence[str],
        own_cores: bool = False,
        cache_tokens: int = 0,
        dev_mode: bool = False,
    ) -> Iterator[list[Server]]:
        """`own_cores` is for servers that work at the same time. By default they take turns."""
        common = ["--max-model-len", str(self.context_tokens)]
        if on_cpu := self.device == "CPU":
            # Most CPUs only emulate 16-bit arithmetic, and compiling takes minutes.
            common += ["--dtype", self._cpu_dtype, "--enforce-eager"]
            cache_bytes = max(cache_tokens, 2 * CONTEXT_TOKENS) * self.most_bytes_per_token
            common += ["--kv-cache-memory-bytes", str(cache_bytes)]
        else:
            common += ["--gpu-memory-utilization", str(_GPU_SHARE / len(flags_of_each))]
        with ExitStack() as stack:
            servers = []
            for index, flags in enumerate(flags_of_each):
                binding = _binding(index, len(flags_of_each)) if on_cpu and own_cores else {}
                mode = {"VLLM_SERVER_DEV_MODE": "1"} if dev_mode else {}
                starting = vllm_server(self._model, [*common, *flags], **binding, **mode)
                servers.append(stack.enter_context(starting))
                if not on_cpu:  # each sizes its cache by the memory that it finds free
                    servers[-1].wait_until_ready()
            for server in servers:
                server.complete(self.prompts[0][:64], max_tokens=2, cache_salt="warm-up")
            yield servers


def _binding(index: int, servers: int) -> dict[str, str]:
    cores = sorted(os.sched_getaffinity(0))
    return {"VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores[index::servers] or cores))}


def settle() -> None:
    time.sleep(_SPIN_S)

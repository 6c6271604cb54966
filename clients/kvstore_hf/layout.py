"""Between a transformers cache and stored blocks.

A block is (KV heads, layers, K and V, tokens, head size): all layers together, head-major.
"""

import math
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.generation.utils import ALL_CACHE_NAMES

from kvstore_hf.identity import UnsupportedModelError

# `past_key_values` or `cache`, by release.
CACHE_ARGUMENT = ALL_CACHE_NAMES[0]
_PROBE_TOKENS = 3


@dataclass(frozen=True)
class Layout:
    """The shape of a model's KV cache, from which `PrefixCache` derives the bytes of a block."""

    kv_heads: int
    head_size: int
    dtype: torch.dtype
    layer_devices: tuple[torch.device, ...]
    block_tokens: int
    _spare_memory: deque[memoryview] = field(default_factory=lambda: deque(maxlen=1), compare=False)

    @classmethod
    def of(cls, model: Any, block_tokens: int) -> Self:
        """Runs a few tokens and looks at what the model really keeps."""
        _refuse_by_config(model)
        cache = DynamicCache(config=model.config)
        if kinds := {type(layer) for layer in cache.layers} - {DynamicLayer}:
            raise UnsupportedModelError(
                "sliding-window, recurrent or other layers that are not full attention "
                f"({', '.join(sorted(kind.__name__ for kind in kinds))})"
            )
        tokens = torch.zeros((1, _PROBE_TOKENS), dtype=torch.long, device=model.device)
        with torch.no_grad():
            model(input_ids=tokens, use_cache=True, **{CACHE_ARGUMENT: cache})

        layers: list[Any] = cache.layers
        if {layer.get_seq_length() for layer in layers} != {_PROBE_TOKENS}:
            raise UnsupportedModelError("layers that keep other state than K and V for each token")
        forms = {(kv.shape, kv.dtype) for layer in layers for kv in (layer.keys, layer.values)}
        if len(forms) > 1:
            raise UnsupportedModelError("K and V of differing shapes or types, as in MLA")
        ((_, kv_heads, _, head_size), dtype) = forms.pop()
        devices = tuple(layer.keys.device for layer in layers)
        return cls(kv_heads, head_size, dtype, devices, block_tokens)

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"hf/{dtype}/{len(self.layer_devices)}x{self.kv_heads}x{self.head_size}"

    @property
    def block_bytes(self) -> int:
        return math.prod(self._block_shape) * self.dtype.itemsize

    def new_rooms(self, tokens: int) -> list[torch.Tensor]:
        """For each layer (K and V, 1, KV heads, tokens, head size)."""
        shape = (2, 1, self.kv_heads, tokens, self.head_size)
        if {device.type for device in self.layer_devices} != {"cpu"}:
            return [torch.empty(shape, dtype=self.dtype, device=on) for on in self.layer_devices]
        memory = self._host_memory(len(self.layer_devices) * math.prod(shape) * self.dtype.itemsize)
        layers = np.split(memory, len(self.layer_devices))
        return [torch.from_numpy(layer).view(self.dtype).view(shape) for layer in layers]

    def scatter(self, rooms: list[torch.Tensor], first_block: int, window: torch.Tensor) -> None:
        blocks = window.view(self.dtype).view(-1, *self._block_shape)
        for layer, room in enumerate(rooms):
            target = self._as_blocks(room[:, 0], first_block, len(blocks))
            _copy(target, blocks[:, :, layer].permute(2, 1, 0, 3, 4))

    def gather(self, cache: Any, first_block: int, window: torch.Tensor) -> None:
        blocks = window.view(self.dtype).view(-1, *self._block_shape)
        for index, layer in enumerate(cache.layers):
            for side, states in enumerate((layer.keys, layer.values)):
                source = self._as_blocks(states[0].detach(), first_block, len(blocks))
                _copy(blocks[:, :, index, side], source.transpose(0, 1))

    def describes(self, cache: Any) -> bool:
        shape = (1, self.kv_heads, cache.get_seq_length(), self.head_size)
        return len(cache.layers) == len(self.layer_devices) and all(
            type(layer) in (DynamicLayer, ReloadedLayer)
            and (layer.keys.shape, layer.keys.dtype) == (shape, self.dtype)
            for layer in cache.layers
        )

    @property
    def _block_shape(self) -> tuple[int, ...]:
        return (self.kv_heads, len(self.layer_devices), 2, self.block_tokens, self.head_size)

    def _as_blocks(self, states: torch.Tensor, first_block: int, count: int) -> torch.Tensor:
        tokens = states.narrow(-2, first_block * self.block_tokens, count * self.block_tokens)
        blocks: torch.Tensor = tokens.unflatten(-2, (count, self.block_tokens))
        return blocks

    def _host_memory(self, size_bytes: int) -> NDArray[np.uint8]:
        """The last load's, once no cache uses that: a first write costs several times a copy."""
        memory = memoryview(b"")
        with suppress(IndexError):
            memory = self._spare_memory.pop()
        if len(memory) < size_bytes:
            memory = np.empty(size_bytes, np.uint8).data  # numpy asks for huge pages
        # Every view of this array has it as its base.
        lent = np.frombuffer(memory, np.uint8, size_bytes)
        weakref.finalize(lent, self._spare_memory.append, memory)
        return lent


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Off the engine's thread torch would start a second team of threads, which slows the first."""
    if target.is_cpu and source.is_cpu and source.stride(-1) == 1:
        target.view(torch.uint8).numpy()[...] = source.view(torch.uint8).numpy()
    else:
        target.copy_(source)


class ReloadedLayer(DynamicLayer):
    """Has room for the rest of the prompt, so that its prefill does not copy the whole prefix."""

    def __init__(self, room: torch.Tensor, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lazy_initialization(room[0], room[1])
        self.keys, self.values = room[:, :, :, :tokens]
        self._spare: tuple[torch.Tensor, torch.Tensor] | None = (room, self.keys)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spare, self._spare = self._spare, None
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        # After a crop, a reorder or a move to another device, the keys are not the room's any more.
        if spare is None or self.keys is not spare[1] or end > spare[0].shape[-2]:
            return super().update(key_states, value_states, *args, **kwargs)
        keys, values = spare[0][0, :, :, :end], spare[0][1, :, :, :end]
        keys[:, :, start:], values[:, :, start:] = key_states, value_states
        self.keys, self.values = keys, values
        return keys, values


def _refuse_by_config(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise UnsupportedModelError("encoder-decoder models")
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise UnsupportedModelError("prompt-learning adapters or activated LoRA")
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "use_bidirectional_attention", None) is True or (
        getattr(config, "is_causal", None) is False
    ):
        raise UnsupportedModelError("bidirectional attention, where KV depends on later tokens")
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if (kind := settings.get("rope_type")) in ("dynamic", "longrope"):
            raise UnsupportedModelError(f"{kind} rope, where K depends on the prompt's length")

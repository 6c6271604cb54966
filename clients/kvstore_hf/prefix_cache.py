"""`generate`, with a load before it and a save after it."""

import inspect
import threading
import time
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, LogitsProcessor, LogitsProcessorList

import kvstore
from kvstore.base.arrays import Numbers
from kvstore.base.throttled_log import ThrottledLog
from kvstore.engine.cost_model import LoadCostModel, affordable_wait_s
from kvstore.engine.fp8 import NAME as FP8_NAME
from kvstore.engine.fp8 import Fp8
from kvstore.engine.loader import Loader
from kvstore.engine.runs import BlockFormat, Run
from kvstore.engine.saver import Saver
from kvstore_hf.identity import change_marker, fingerprint
from kvstore_hf.layout import CACHE_ARGUMENT, Layout, ReloadedLayer
from kvstore_hf.obstacles import find_obstacle

_LONG_WAIT_S = 60.0


@dataclass(frozen=True)
class Reuse:
    """What one `generate` took from the tier and gave to it."""

    loaded_tokens: int = 0
    loaded_bytes: int = 0
    load_s: float = 0.0
    saved_tokens: int = 0
    # Computed while the loaded ones, which follow them, were on their way.
    head_tokens: int = 0


@dataclass(frozen=True)
class _Identity:
    """What holds until the model changes."""

    space: kvstore.Namespace
    layout: Layout
    format: BlockFormat
    loader: Loader
    saver: Saver
    costs: LoadCostModel


class PrefixCache:
    """Hashes the model's weights when made, and again after they or its adapters change.

    With `always_load` it uses the tier even where recompute would be faster. With `fp8` it
    stores 16-bit KV in half the bytes, which changes the model's output a little.
    """

    def __init__(
        self,
        model: Any,
        client: kvstore.Client,
        block_tokens: int = 16,
        always_load: bool = False,
        fp8: bool = False,
    ) -> None:
        self._fp8 = fp8
        self.last = Reuse()
        self._model = model
        self._client = client
        self._block_tokens = block_tokens
        self._always_load = always_load
        self._log = ThrottledLog("kvstore.hf")
        self._lock = threading.Lock()
        self._marker: object = None
        self._identify()

    def generate(
        self, input_ids: torch.Tensor | None = None, *, salt: str | None = None, **arguments: Any
    ) -> Any:
        """As `model.generate`. Only calls with the same `salt` share a prefix."""
        if input_ids is None:
            input_ids = arguments.pop("inputs", None)
        if obstacle := find_obstacle(self._model, input_ids, arguments):
            self._log.warn(obstacle, f"generating without the tier, because of {obstacle}")
            self.last = Reuse()
            return self._model.generate(input_ids, **arguments)
        assert input_ids is not None

        identity = self._identify()
        started = time.perf_counter()
        cache, head_tokens = self._load(identity, input_ids, salt)
        load_s = time.perf_counter() - started
        loaded_tokens = cache.get_seq_length() - head_tokens

        timer = _PrefillTimer(identity.costs, input_ids.shape[1] - cache.get_seq_length())
        processors = LogitsProcessorList([*(arguments.pop("logits_processor", None) or ()), timer])
        arguments |= {CACHE_ARGUMENT: cache, "logits_processor": processors}
        output = self._model.generate(input_ids, **arguments)

        sequence = output if isinstance(output, torch.Tensor) else output.sequences
        work_s = time.perf_counter() - started
        wait_s = _LONG_WAIT_S if self._always_load else affordable_wait_s(work_s)
        saved_tokens = self._save(identity, sequence, cache, salt, wait_s)
        loaded_bytes = loaded_tokens // self._block_tokens * identity.format.stored_bytes
        self.last = Reuse(loaded_tokens, loaded_bytes, load_s, saved_tokens, head_tokens)
        return output

    def load(self, input_ids: torch.Tensor, salt: str | None = None) -> DynamicCache:
        """A cache with the longest stored prefix. The last token is always left to compute."""
        return self._load(self._identify(), input_ids, salt)[0]

    def save(self, input_ids: torch.Tensor, cache: DynamicCache, salt: str | None = None) -> int:
        """Stores the full blocks of `cache` that the tier lacks, and says how many tokens."""
        return self._save(self._identify(), input_ids, cache, salt, _LONG_WAIT_S)

    def _identify(self) -> _Identity:
        with self._lock:
            if (marker := change_marker(self._model)) != self._marker:
                layout = Layout.of(self._model, self._block_tokens)
                space = kvstore.Namespace(
                    self._model.config.model_type,
                    fingerprint(self._model),
                    f"{layout.name}/{FP8_NAME}" if self._fp8 else layout.name,
                    self._block_tokens,
                )
                fp8 = Fp8(layout.dtype, layout.block_bytes) if self._fp8 else None
                stored = BlockFormat(layout.block_bytes, fp8=fp8)
                device, name = layout.layer_devices[0], self._model.config.name_or_path
                self._identity = _Identity(
                    space,
                    layout,
                    stored,
                    Loader(self._client, device, stored.stored_bytes),
                    Saver(self._client, device, stored.stored_bytes, name),
                    LoadCostModel(self._always_load),
                )
                self._marker = marker
            return self._identity

    def _load(
        self, identity: _Identity, input_ids: torch.Tensor, salt: str | None
    ) -> tuple[DynamicCache, int]:
        """With how many of its leading tokens were computed."""
        costs, tokens = identity.costs, _only_sequence(input_ids)
        cache = DynamicCache(config=self._model.config)
        keys = identity.space.keys(tokens[:-1], salt)
        if not (max_wait_s := costs.max_lookup_wait_s(len(tokens))):
            return cache, 0
        started = time.perf_counter()
        keys = keys[: self._client.lookup(keys, deadline_s=max_wait_s)]
        if (round_trip_s := time.perf_counter() - started) >= max_wait_s:
            costs.note_late_lookup(round_trip_s)
        head = int(len(keys) * costs.head_fraction())
        if not (
            head or (keys and costs.worth_loading(len(keys) * self._block_tokens, round_trip_s))
        ):
            return cache, 0

        rooms = identity.layout.new_rooms(len(tokens))

        def scatter(positions: Numbers, blocks: torch.Tensor) -> None:
            # In a cluster, a window has those blocks that one shard owns.
            starts = [0, *((np.diff(positions) != 1).nonzero()[0] + 1).tolist()]
            for start, stop in zip(starts, [*starts[1:], len(positions)], strict=True):
                identity.layout.scatter(rooms, head + int(positions[start]), blocks[start:stop])

        # The tail may take as long as the whole prefix would to compute.
        allowance_s = costs.allowance_s(len(keys) * self._block_tokens)
        loading = identity.loader.load([Run(identity.format, keys[head:], scatter)], allowance_s)
        if head_tokens := head * self._block_tokens:
            self._prefill(input_ids[:, :head_tokens], rooms, costs)
        result = loading.result()
        loaded_tokens = result.blocks * self._block_tokens
        costs.note_load(loaded_tokens, result.seconds, result.shortfall == "slow")
        if held_tokens := head_tokens + loaded_tokens:
            cache.layers[:] = [ReloadedLayer(room, held_tokens) for room in rooms]
        return cache, head_tokens

    def _prefill(
        self, input_ids: torch.Tensor, rooms: list[torch.Tensor], costs: LoadCostModel
    ) -> None:
        """Into the start of the rooms."""
        timer = _PrefillTimer(costs, input_ids.shape[1])
        cache = DynamicCache(config=self._model.config)
        cache.layers[:] = [ReloadedLayer(room, 0) for room in rooms]
        arguments: dict[str, Any] = {CACHE_ARGUMENT: cache, "use_cache": True}
        core = getattr(self._model, "get_base_model", lambda: self._model)()  # under PEFT
        if "logits_to_keep" in inspect.signature(core.forward).parameters:
            arguments["logits_to_keep"] = 1
        with torch.no_grad():
            timer.end(self._model(input_ids=input_ids, **arguments).logits[0])

    def _save(
        self,
        identity: _Identity,
        input_ids: torch.Tensor,
        cache: DynamicCache,
        salt: str | None,
        wait_s: float,
    ) -> int:
        """What has been copied out and is not yet sent after `wait_s` goes on in the background."""
        layout, until = identity.layout, time.monotonic() + wait_s
        keys = identity.space.keys(_only_sequence(input_ids)[: cache.get_seq_length()], salt)
        if keys and not layout.describes(cache):
            raise ValueError(f"the cache is not one sequence in this model's layout, {layout.name}")
        if (first := self._client.lookup(keys, deadline_s=wait_s, is_prompt=False)) == len(keys):
            return 0

        def gather(positions: Numbers, blocks: torch.Tensor) -> None:
            layout.gather(cache, first + int(positions[0]), blocks)

        parent = keys[first - 1] if first else None
        run = Run(identity.format, keys[first:], gather, parent)
        saving = identity.saver.save(run, until - time.monotonic())
        saving.released.wait()  # from here on the caller may change the cache
        wait([saving.ended], max(until - time.monotonic(), 0))
        return saving.stored_blocks * self._block_tokens


class _PrefillTimer(LogitsProcessor):
    """The first logits end the prefill."""

    def __init__(self, costs: LoadCostModel, tokens: int) -> None:
        self._costs = costs
        self._tokens = tokens
        self._started = time.perf_counter()

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        self.end(scores)
        return scores

    def end(self, scores: torch.Tensor) -> None:
        if tokens := self._tokens:
            self._tokens = 0
            scores[0, 0].item()  # waits for the device
            self._costs.note_prefill(tokens, time.perf_counter() - self._started)


def _only_sequence(input_ids: torch.Tensor) -> list[int]:
    if input_ids.ndim != 2 or len(input_ids) != 1:
        raise ValueError(f"input_ids must have shape (1, tokens), not {tuple(input_ids.shape)}")
    return input_ids[0].tolist()

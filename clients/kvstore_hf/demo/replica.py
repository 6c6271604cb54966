"""One replica of the demo: a model and a client in a process of their own."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from statistics import median
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

import kvstore
from kvstore_hf.layout import CACHE_ARGUMENT, Layout
from kvstore_hf.prefix_cache import PrefixCache, Reuse

ANSWER_TOKENS = 32
_WARM_UP_TOKENS = 64
_TIMED_RUNS = 5
_REPEAT_FOR_S = 3.0
_RECONNECT_S = 30.0


@dataclass(frozen=True)
class Answer:
    """The tokens that a replica generated, and its time to the first one."""

    tokens: list[int]
    first_token_s: float


class Replica:
    """A model that answers the demo's prompts, with or without the tier."""

    def __init__(self, model_name: str) -> None:
        transformers.logging.disable_progress_bar()
        self._on_gpu = torch.cuda.is_available()
        if not self._on_gpu:
            # Without it, attention behind a cached prefix copies K and V for each query head.
            os.environ["TRANSFORMERS_SDPA_FORCE_GQA"] = "1"
        # Most CPUs only emulate 16-bit arithmetic.
        self._model: Any = AutoModelForCausalLM.from_pretrained(
            model_name, dtype="auto" if self._on_gpu else torch.float32
        )
        self._model.to("cuda" if self._on_gpu else "cpu")
        self._cache: Any = None  # of the latest answer

    def kv_bytes_per_token(self) -> int:
        return Layout.of(self._model, block_tokens=1).block_bytes

    def join(self, address: str, prompt_tokens: int) -> tuple[str, str | None]:
        """Connects and warms up. Returns the device and the transport."""
        self._client = client = kvstore.connect(address)
        self._shared = PrefixCache(self._model, client, always_load=True)
        # A GPU has one-off costs for each length of prompt.
        self._ask(self._model.generate, [0] * (prompt_tokens if self._on_gpu else _WARM_UP_TOKENS))
        return torch.cuda.get_device_name() if self._on_gpu else "CPU", client.transport

    def await_shard(self) -> None:
        """The client finds a restarted shard by itself."""
        self._client.lookup([])  # tells it that the old one is gone
        give_up_at = time.monotonic() + _RECONNECT_S
        while not self._client.transport and time.monotonic() < give_up_at:
            time.sleep(0.01)

    def ask_through_tier(self, prompt: list[int]) -> tuple[Answer, Reuse]:
        return self._ask(self._shared.generate, prompt), self._shared.last

    def ask_alone(self, prompt: list[int]) -> Answer:
        answers = _repeat(lambda: self._ask(self._model.generate, prompt))
        return Answer(answers[-1].tokens, median(each.first_token_s for each in answers))

    def ask_from_own_cache(self, prompt: list[int], prefix_tokens: int) -> Answer:
        self._cache.crop(prefix_tokens - self._cache.get_seq_length())
        return self._ask(self._model.generate, prompt, **{CACHE_ARGUMENT: self._cache})

    def time_reload(self, prompt: list[int], runs: int = _TIMED_RUNS) -> tuple[float, float]:
        """Seconds to the first token, and of the load in it. Saves nothing, so runs are alike."""
        load_seconds = []

        def reload(input_ids: torch.Tensor, **arguments: Any) -> Any:
            started = time.perf_counter()
            arguments[CACHE_ARGUMENT] = self._shared.load(input_ids)
            if self._on_gpu:
                torch.cuda.synchronize()
            load_seconds.append(time.perf_counter() - started)
            return self._model.generate(input_ids, **arguments)

        answers = _repeat(lambda: self._ask(reload, prompt, max_new_tokens=1), runs)
        return median(each.first_token_s for each in answers), median(load_seconds)

    def kv_digest(self, prefix_tokens: int) -> str:
        digest = sha256()
        for layer in self._cache.layers:
            for states in (layer.keys, layer.values):
                prefix = states[:, :, :prefix_tokens].cpu().contiguous()
                digest.update(prefix.view(torch.uint8).numpy())
        return digest.hexdigest()

    def _ask(self, generate: Callable[..., Any], prompt: list[int], **more: Any) -> Answer:
        ids = torch.tensor([prompt], device=self._model.device)
        greedy = {"do_sample": False, "max_new_tokens": ANSWER_TOKENS}
        self._cache = None
        stopwatch = _Stopwatch()
        output = generate(
            ids,
            attention_mask=torch.ones_like(ids),
            streamer=stopwatch,
            return_dict_in_generate=True,
            **greedy | more,
        )
        self._cache = output[CACHE_ARGUMENT]
        return Answer(output.sequences[0, len(prompt) :].tolist(), stopwatch.laps_s[1])


class _Stopwatch(BaseStreamer):
    """`generate` hands it the prompt, then each new token."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.laps_s: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.laps_s.append(time.perf_counter() - self._started)

    def end(self) -> None:
        pass


def _repeat(ask: Callable[[], Answer], runs: int = _TIMED_RUNS) -> list[Answer]:
    """A short timing is noisy, and a long one is too dear to repeat."""
    answers: list[Answer] = []
    while len(answers) < runs and sum(a.first_token_s for a in answers) < _REPEAT_FOR_S:
        answers.append(ask())
    return answers

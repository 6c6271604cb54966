"""Watches a worker's weights, so that an engine whose weights are replaced gets other keys."""

import logging
import time
from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any

import torch
from vllm.config import VllmConfig

from kvstore.engine.weights import WeightsChangedError
from kvstore_vllm import identity
from kvstore_vllm.internals import intercept
from kvstore_vllm.messages import AS_STARTED, WeightsName

_ROW_WORDS = 1 << 14
_CHUNK_BYTES = 16 << 20
_log = logging.getLogger("kvstore.vllm")


class LoadedWeights:
    """Names the weights in one worker's memory. Only the worker's own thread calls it.

    It hears of writes by intercepting vLLM's calls that load weights. It finds other writes by a
    checksum, which it takes at start and whenever the scheduler asks for the name.
    """

    def __init__(self, config: VllmConfig, worker: Any) -> None:
        """`worker` is vLLM's own, or None if that was not found."""
        self._config = config
        self._worker = worker
        self._asked_before = False
        # `written` holds until the scheduler next asks for the name, and `_news` until it is told.
        self.written = self._news = False
        self._loaded_names: set[str] = set()
        # The name that the weights had when they last came whole from files, by their checksum.
        self._from_files: dict[str | None, WeightsName] = {}
        if worker is None:
            return
        self._from_files = {self._checksum(): AS_STARTED}
        intercept(worker, "reload_weights", self._reload)
        for method_name in ("update_weights", "reset_weights"):
            intercept(worker, method_name, self._write)
        for model in self._models():
            intercept(model, "load_weights", self._load)

    def take_news_of_write(self) -> bool:
        news, self._news = self._news, False
        return news

    def name(self) -> WeightsName | None:
        """None if the worker cannot tell which weights it holds."""
        first_time, self._asked_before = not self._asked_before, True
        written, self.written = self.written, False
        if first_time and not written:
            return AS_STARTED
        if self._worker is None:
            return None
        if (checksum := self._checksum()) in self._from_files:
            return self._from_files[checksum]
        return WeightsName(checksum=checksum) if checksum and self._sees_all() else None

    def _write(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.written = self._news = True
        if None in self._from_files or not self._sees_all():
            self._from_files = {}  # An equal checksum would prove nothing.
        return method(*arguments, **named)

    def _load(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        loaded_names = self._write(method, *arguments, **named)
        self._loaded_names.update(loaded_names or ())
        return loaded_names

    def _reload(
        self, method: Callable[..., Any], weights_iterator: Any = None, *more: Any, **named: Any
    ) -> None:
        """Weights that come whole from files share with engines that started from those files."""
        started_ns, self._loaded_names = time.time_ns(), set()
        self._write(method, weights_iterator, *more, **named)
        parameters = {name for name, _ in self._worker.get_model().named_parameters()}
        whole = parameters <= self._loaded_names and not self._config.speculative_config
        if weights_iterator is None and whole:
            try:
                revision = identity.revision(self._config, started_ns)
            except (OSError, ValueError, WeightsChangedError) as error:
                _log.warning("kvstore: cannot name the reloaded weights by their files: %s", error)
            else:
                self._from_files = {self._checksum(): WeightsName(revision=revision)}

    def _models(self) -> list[torch.nn.Module]:
        models = (self._worker.get_model(), self._worker.get_draft_model())
        return [model for model in models if model is not None]

    def _sees_all(self) -> bool:
        """Whether this worker and its peers in the engine can read all weights that shape KV."""
        # The experts of other data-parallel engines compute for this one too.
        if self._config.model_config.is_moe and self._config.parallel_config.data_parallel_size > 1:
            return False
        # Some kernels, such as oneDNN's, keep a private copy and empty the parameter.
        return all(each.numel() for model in self._models() for each in model.parameters())

    def _checksum(self) -> str | None:
        tensors: list[tuple[str, torch.Tensor]] = []
        for model in self._models():
            tensors += model.named_parameters()
            tensors += (each for each in model.named_buffers() if each[0].endswith("_scale"))
        try:
            return checksum_of(tensors)
        except RuntimeError as error:  # Such as a lack of device memory.
            _log.warning("kvstore: cannot take a checksum of the weights: %s", error)
            return None


@torch.inference_mode()
def checksum_of(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """SHA-256 over a random linear sum of each 64 KiB, so that the weights stay on their device.

    Two different rows have the same sum less than once in four billion times.
    """
    seeded = torch.Generator().manual_seed(0)
    factors = torch.randint(-(2**63), 2**63 - 1, (_ROW_WORDS,), generator=seeded, device="cpu") | 1
    digest = sha256()
    for name, tensor in tensors:
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        if not tensor.numel():
            continue
        factors = factors.to(tensor.device)
        sums = []
        for chunk in tensor.data.reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
            padded = torch.cat([chunk, chunk.new_zeros(-len(chunk) % (4 * _ROW_WORDS))])
            words = padded.view(torch.int32).view(-1, _ROW_WORDS).long()
            sums.append(words.mul_(factors).sum(1))
        digest.update(torch.cat(sums).cpu().numpy().tobytes())
    return digest.hexdigest()

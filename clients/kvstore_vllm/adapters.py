"""Names a LoRA adapter by its weights. A connector cannot see those in memory, only the files."""

import threading
import time
from pathlib import Path

from vllm import envs
from vllm.lora.request import LoRARequest

from kvstore.base.throttled_log import ThrottledLog
from kvstore.engine import weights

MAX_ADAPTERS = 65_536


class Adapters:
    """Reads files, so it is for the lookup threads."""

    def __init__(self, settings: str) -> None:
        self._settings = settings
        # Unless adapters may come later, they are loaded right after this.
        self._loaded_after_ns = None if envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING else time.time_ns()
        self._known: dict[str, tuple[object, str | None]] = {}
        self._lock = threading.Lock()
        self._log = ThrottledLog("kvstore.vllm")

    def name(self, adapter: LoRARequest) -> str | None:
        """None if the engine may hold other weights than the files do."""
        try:
            with self._lock:
                name = None if adapter.load_inplace else self._read(adapter.lora_path)
            reason = "it was replaced in place, or its files changed after the engine started"
        except (OSError, ValueError) as error:
            name, reason = None, str(error)
        if name is None:
            self._log.warn("adapter", f"kvstore: not sharing adapter {adapter.name!r}: {reason}")
            return None
        return f"{name}/{adapter.is_3d_lora_weight}/{self._settings}"

    def _read(self, source: str) -> str | None:
        if source not in self._known and len(self._known) >= MAX_ADAPTERS:
            raise ValueError(f"this engine has seen {MAX_ADAPTERS} adapters, which is the limit")
        path = Path(source).expanduser()
        version = _version(source, path)
        if source not in self._known:
            if isinstance(version, str):
                name = f"{source}@{version}"
            elif self._loaded_after_ns is None or version < self._loaded_after_ns:
                name = weights.fingerprint(path)
            else:
                name = None
            self._known[source] = version, name
            version = _version(source, path)
        # After a change vLLM may run either weights, and its own prefix cache mixes the two.
        if version != self._known[source][0]:
            self._known[source] = None, None
        return self._known[source][1]


def _version(source: str, path: Path) -> int | str:
    """A folder's time of change, or a repository's commit."""
    if path.is_absolute() or path.exists():
        return weights.changed_ns(path)
    if commit := weights.cached_commit(source, None, "adapter_config.json"):
        return commit
    raise FileNotFoundError(f"{source} is neither a folder nor a downloaded repository")

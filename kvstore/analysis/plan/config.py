"""Finds a model's config.json, and reads its settings however they were saved."""

import json
import re
from collections import ChainMap
from collections.abc import MutableMapping
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, Self

from kvstore.analysis.plan.known import CONFIGS, FAMILIES

# A checkpoint of mixed precision lists every expert, which takes megabytes.
MAX_CONFIG_BYTES = 32 << 20
_QUANTISATION_FILE = "hf_quant_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
# These tables are read as if their settings stood beside the others, under these names.
_FLATTENED: dict[str, dict[str, str]] = {
    "sparse_attention_config": {},
    "linear_attn_config": {
        "num_heads": "linear_num_heads",
        "head_dim": "linear_head_dim",
        "short_conv_kernel_size": "linear_conv_kernel_dim",
    },
}
_MAMBA2_NAMES = ("num_heads", "head_dim")
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp32": 4, "bf16": 2, "fp16": 2}


class Config:
    """The language model's settings from a config.json, which `read_model` looks up.

    Where a setting has several names, the first name that is found counts. The class remembers
    which settings were asked for, so that a plan can name the others.
    """

    def __init__(self, settings: dict[str, Any], source: str) -> None:
        for nest in _NESTS:
            if isinstance(inner := settings.get(nest), dict):
                outer = {name: settings[name] for name in _INHERITED if name in settings}
                settings = outer | {"model_type": settings.get("model_type", "")} | inner
        for table, renamed in _FLATTENED.items():
            if isinstance(inner := settings.get(table), dict):
                settings = settings | {renamed.get(n, str(n)): inner[n] for n in inner}
        self.source = source
        self.kind = str(settings.get("model_type", "")).lower()
        if self.kind == "mamba2":
            settings = {f"mamba_{name}": settings.get(name) for name in _MAMBA2_NAMES} | settings
        self.settings: MutableMapping[str, Any] = FAMILIES.get(self.kind, {}) | settings
        self._stated = dict(settings)
        self._asked: set[str] = set()

    @property
    def hidden(self) -> int:
        return self.number("hidden_size", "n_embd")

    @property
    def heads(self) -> int:
        return self.number("num_attention_heads", "n_head")

    def changed(self, changes: dict[str, Any]) -> Self:
        """Returns the settings of one layer. What is asked of them counts as asked of these."""
        layer = copy(self)
        layer.settings = ChainMap(changes, self.settings)
        self._stated.update({name: changes[name] for name in changes.keys() - self._stated.keys()})
        return layer

    def unread(self) -> list[str]:
        """Returns the settings that are turned on, and that nobody has asked for."""
        unasked = {name: value for name, value in self._stated.items() if name not in self._asked}
        return [name for name, value in unasked.items() if value and not _is_off(value)]

    def get(self, *names: str) -> Any:
        self._asked.update(names)
        return next((self.settings[name] for name in names if name in self.settings), None)

    def flag(self, name: str, default: bool = False) -> bool:
        if (value := self.get(name)) is None:
            return default
        if isinstance(value, str):
            value = {"true": True, "false": False}.get(value.lower(), value)
        if value not in (True, False):
            raise ValueError(f"{name} must be true or false, not {value!r:.40}")
        return bool(value)

    def number(self, *names: str, default: int | None = None, most: int = 1 << 30) -> int:
        """Without a default it must be there. With one, 0 also means that default."""
        value = self.get(*names)
        if value is None and default is None:
            raise ValueError(f"{names[0]} is missing: is this a language model's config.json?")
        if isinstance(value, str) and re.fullmatch(r"\d{1,12}(\.0*)?", value):
            value = float(value)
        if default is not None and value in (None, 0):
            return default
        if type(value) not in (int, float) or not 1 <= value <= most or value % 1:
            cause = f"must be a whole number from 1 to {most:,}, not {value!r:.40}"
            raise ValueError(f"{names[0]} {cause}")
        return int(value)

    def numbers(self, name: str) -> list[int] | None:
        """Reads a list of whole numbers, in which true and false count as 1 and 0."""
        if (listed := self.items(name)) is None:
            return None
        entries = (int(each) if isinstance(each, bool) else each for each in listed)
        return [Config({name: each}, self.source).number(name, default=0) for each in entries]

    def factor(self, name: str, default: float) -> float:
        if (value := self.get(name)) is None:
            return default
        with suppress(TypeError, ValueError, OverflowError):
            if 0.01 <= float(value) <= 1000:
                return float(value)
        raise ValueError(f"{name} must be a number from 0.01 to 1,000, not {value!r:.40}")

    def dtype_bytes(self, *names: str, default: int) -> int:
        name = str(self.get(*names) or "auto").lower().removeprefix("torch.")
        if name != "auto" and name not in _DTYPE_BYTES:
            raise ValueError(
                f"the {names[0]} must be float32, bfloat16 or float16, not {name!r:.40}"
            )
        return _DTYPE_BYTES.get(name, default)

    def table(self, name: str) -> dict[str, Any]:
        if not isinstance(value := self.get(name), dict | None):
            raise ValueError(f"{name!r:.60} must be an object, not {value!r:.40}")
        return value or {}

    def nested(self, name: str) -> "Config":
        return Config(self.table(name), self.source)

    def items(self, name: str) -> list[Any] | None:
        if not isinstance(value := self.get(name), list | None):
            raise ValueError(f"{name} must be a list, not {value!r:.40}")
        return value


def _is_off(value: object) -> bool:
    return isinstance(value, str) and value.lower() in ("false", "0")


def find_config(model: str) -> Config:
    """A file or folder comes first, then a built-in shape, then the hub."""
    if (path := Path(model)).exists():
        path = path / "config.json" if path.is_dir() else path
        return _with_quantisation(_read(path), path.with_name(_QUANTISATION_FILE), "file")
    for name, settings in CONFIGS.items():
        if model.lower() in (name, name.partition("/")[2]):
            return Config(settings, "built in")
    if model.lower().endswith(".json") or not _HUB_NAME.fullmatch(model):
        raise ValueError("there is no such file or folder, and it is not a name on Hugging Face")
    settings, beside = _read(_download(model, "config.json")), None
    if "quantization_config" not in settings:
        with suppress(ValueError):  # Few models have this file.
            beside = _download(model, _QUANTISATION_FILE)
    return _with_quantisation(settings, beside, "hub")


def _with_quantisation(settings: dict[str, Any], beside: Path | None, source: str) -> Config:
    """As vLLM does, this reads ModelOpt's own file only if config.json has no such settings."""
    if "quantization_config" not in settings and beside and beside.is_file():
        try:
            declared = _read(beside)
        except ValueError as error:
            raise ValueError(f"{beside.name}: {error}") from None
        settings["quantization_config"] = declared.get("quantization", declared)
    return Config(settings, source)


def _download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # its HTTP library's errors pass through, and differ by release
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(
            f"there is no such file or folder, and Hugging Face gave no config.json ({cause}). "
            "Set HF_TOKEN if the model is gated, or give the path of its config.json. "
            f"These need no network: {', '.join(CONFIGS)}"
        ) from None


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise ValueError(f"it is over the limit of {MAX_CONFIG_BYTES >> 20} MiB for a config.json")
    try:
        settings = json.loads(content, object_hook=_tidied)
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(settings, dict):
        raise ValueError("it is not a JSON object, as a config.json is")
    return settings


def _tidied(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name.strip().lower(): value.strip() if isinstance(value, str) else value
        for name, value in settings.items()
        if value is not None
    }

"""Finds a model's config.json, and reads its settings however they were saved."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvstore.analysis.plan.known import CONFIGS, FAMILIES

MAX_CONFIG_BYTES = 4 << 20
_QUANTISATION_FILE = "hf_quant_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")


class Config:
    """The language model's settings from a config.json, which `read_model` looks up.

    Where a setting has several names, the first name that is found counts.
    """

    def __init__(self, settings: dict[str, Any], source: str) -> None:
        for nest in _NESTS:
            if isinstance(inner := settings.get(nest), dict):
                outer = {name: settings[name] for name in _INHERITED if name in settings}
                settings = outer | inner
        self.source = source
        self.kind = str(settings.get("model_type", "")).lower()
        self.settings = FAMILIES.get(self.kind, {}) | settings

    def get(self, *names: str) -> Any:
        return next((self.settings[name] for name in names if name in self.settings), None)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.settings.get(name, default)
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

    def items(self, name: str) -> list[Any] | None:
        if not isinstance(value := self.get(name), list | None):
            raise ValueError(f"{name} must be a list, not {value!r:.40}")
        return value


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

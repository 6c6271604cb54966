"""The namespace of an engine: everything in its configuration that changes K and V."""

import json
import re
from hashlib import sha256
from pathlib import Path
from typing import Any

import vllm
from vllm.config import ModelConfig, VllmConfig

import kvstore
from kvstore.engine import weights

_ADAPTER_SETTINGS = ("enable_tower_connector_lora", "lora_dtype", "target_modules")
_MEDIA_SETTINGS = (
    "interleave_mm_strings",
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)
# With these vLLM scales positions by the context length that it was started with.
_ROPE_BY_LENGTH = re.compile(r'"(rope_)?type": "(dynamic|longrope|su)"')


def namespace(config: VllmConfig, block_tokens: int) -> kvstore.Namespace:
    """Its revision is left empty, because the weights can be replaced while the engine runs."""
    speculation = config.speculative_config
    settings = {
        "models": [_settings(model) for model in _models(config)],
        "speculation": speculation and speculation.method,
        "dummy_weights": config.load_config.load_format == "dummy",
        "kv_dtype": config.cache_config.cache_dtype,
        "kv_dtype_skips": config.cache_config.kv_cache_dtype_skip_layers,
    }
    return kvstore.Namespace(
        model=config.model_config.hf_config.model_type,
        revision="",
        # A release may change what a page's bytes mean and not its shape.
        layout=f"vllm {vllm.__version__}/{sha256(_as_text(settings).encode()).hexdigest()}",
        block_tokens=block_tokens,
    )


def revision(config: VllmConfig, loaded_ns: int) -> str:
    """Names the files that the weights came from. They must not have changed since `loaded_ns`."""
    models = {model.model: model for model in _models(config)}.values()
    return "+".join(_revision(model, loaded_ns) for model in models)


def started_ns(config: VllmConfig) -> int:
    """vLLM's clock reading from before it loaded anything."""
    return int(config.instance_id)


def adapter_settings(config: VllmConfig) -> str:
    return _as_text([getattr(config.lora_config, name, None) for name in _ADAPTER_SETTINGS])


def media_is_named_by_content(config: VllmConfig) -> bool:
    """With both of its caches off, vLLM numbers media by request, alike on every replica."""
    media = config.model_config.multimodal_config
    return bool(
        config.cache_config.enable_prefix_caching or not media or media.mm_processor_cache_gb
    )


def _models(config: VllmConfig) -> list[ModelConfig]:
    """A draft model's layers are in the same pages as the main model's."""
    speculation = config.speculative_config
    draft = speculation.draft_model_config if speculation else None
    return [config.model_config, draft] if draft else [config.model_config]


def _revision(model: ModelConfig, loaded_ns: int) -> str:
    source = model.model_weights or model.model
    if (path := Path(source)).exists():
        return weights.loaded_fingerprint(path, loaded_ns)
    if "://" in source:
        commit = model.revision
    else:
        commit = getattr(model.revision, "resolved", None)
        commit = commit or weights.cached_commit(model.model, model.revision, "config.json")
    if not commit:
        raise ValueError(
            f"kvstore cannot tell which weights {source} holds: serve a local folder, a Hugging "
            "Face repository, or a URL with a --revision that changes whenever its weights do"
        )
    return f"{source}@{commit}"


def _settings(model: ModelConfig) -> dict[str, Any]:
    described = weights.without_names(model.hf_config.to_dict())
    return {
        "config": described,
        "dtype": model.dtype,
        "quantisation": [model.quantization, model.quantization_config],
        "implementation": [model.model_impl, model.model_class_overrides, model.code_revision],
        "no_window": model.disable_sliding_window,
        "context": _ROPE_BY_LENGTH.search(_as_text(described)) and model.max_model_len,
        "media": [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
    }


def _as_text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)

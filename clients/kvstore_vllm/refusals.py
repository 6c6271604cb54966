"""What the connector does not know to be safe to share, found at start and named in the error."""

from vllm.config import VllmConfig

BIDIRECTIONAL = "bidirectional attention, where KV depends on later tokens"
# Layers that have a KV cache although they attend to later tokens.
_BIDIRECTIONAL_LAYERS = {"PrefillPrefixLMAttention", "EncoderOnlyAttention"}


class UnsupportedModelError(ValueError):
    """The engine's state cannot be shared safely. The message names the feature."""

    def __init__(
        self, feature: str, remedy: str = "serve this model without --kv-transfer-config"
    ) -> None:
        super().__init__(f"kvstore does not support {feature}: {remedy}")


def refuse_by_config(config: VllmConfig) -> None:
    model = config.model_config
    prefix_lm_scheduler = "PrefixLM" in str(config.scheduler_config.scheduler_cls)
    features = {
        BIDIRECTIONAL: config.attention_config.use_non_causal or prefix_lm_scheduler,
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": model.is_diffusion,
        "prefill context parallelism": config.parallel_config.prefill_context_parallel_size > 1,
    }
    for feature, present in features.items():
        if present:
            raise UnsupportedModelError(feature)


def refuse_by_layer(layer: object) -> None:
    if _BIDIRECTIONAL_LAYERS & {kind.__name__ for kind in type(layer).__mro__}:
        raise UnsupportedModelError(BIDIRECTIONAL)


def reason_not_to_share(config: VllmConfig) -> str | None:
    """Why this engine, which can serve with the connector, must compute every prompt whole."""
    model = config.model_config
    if model.runner_type == "pooling" and not model.is_prefix_caching_supported:
        return "its pooling reads every token's hidden state, and kvstore stores only KV"
    if config.aux_output_config.enabled:
        return "it returns each token's routed experts, and kvstore stores only KV"
    return None

"""The paths of vLLM's API that the proxy treats specially. It passes on all the others."""

import posixpath
import re

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
EMBEDDINGS = "/v1/embeddings"
SCORED = (COMPLETIONS, CHAT, MESSAGES, RESPONSES, EMBEDDINGS)
MODELS = "/v1/models"

# These change or describe one server, and vLLM's --api-key guards few of them. Whoever can
# reach the proxy must not get them, and a replica chosen by load would be the wrong one anyway.
_ADMINISTRATIVE = (
    *("v1/load_lora_adapter", "v1/unload_lora_adapter", "adapters"),
    *("sleep", "wake_up", "is_sleeping", "release_kv_cache_memory"),
    *("pause", "resume", "is_paused", "abort_requests", "inference/v1/abort_requests"),
    *("collective_rpc", "server_info", "kv_event_sources", "load", "metrics", "get_world_size"),
    *("fault_tolerance", "scale_elastic_ep", "is_scaling_elastic_ep"),
    *(r"reset_\w+", r"\w+_profile", r"\w*weight\w*"),
    # SageMaker's door to the model, which asks for no API key.
    "invocations",
)
_ADMINISTRATIVE_PATH = re.compile(rf"(?:{'|'.join(_ADMINISTRATIVE)})(?!\w)", re.IGNORECASE)
_STORED_RESPONSE = re.compile(rf"{RESPONSES}/(?!render$)([^/]+)(?:/cancel)?")


def is_administrative(path: str) -> bool:
    """Takes the decoded path, and judges it both as it is and as a server may normalise it."""
    forms = (path, posixpath.normpath(path))
    return any(_ADMINISTRATIVE_PATH.match(form.lstrip("/")) for form in forms)


def stored_response_id(path: str) -> str | None:
    return found[1] if (found := _STORED_RESPONSE.fullmatch(path)) else None

"""The headers that tell a caller which replica answered, and where its prompt came from."""

from collections.abc import Mapping

import msgspec

from kvstore_router.proxy.balancer import Fit

REPLICA_HEADER = "X-Kvstore-Replica"
ESTIMATE_HEADER = "X-Kvstore-Estimate"
ACCOUNT_HEADER = "X-Kvstore-Account"
_MOST_HEADER_CHARACTERS = 1024


class _Params(msgspec.Struct):
    """The part of `kv_transfer_params` that the connector adds when asked to explain."""

    kvstore_account: dict[str, int]


class _Answer(msgspec.Struct):
    """The one field of a whole answer that the proxy reads."""

    kv_transfer_params: _Params


def estimate_header(fit: Fit, prompt_tokens: int) -> dict[str, str]:
    """What the proxy expected when it chose. The counts add up to the prompt."""
    tier_tokens = min(fit.tier_tokens, prompt_tokens - fit.recompute_tokens)
    engine_tokens = prompt_tokens - fit.recompute_tokens - tier_tokens
    counts = {"engine": engine_tokens, "tier": tier_tokens, "compute": fit.recompute_tokens}
    return {ESTIMATE_HEADER: _as_header(counts)}


def account_header(answer: bytes) -> dict[str, str]:
    """What the engine says happened, if this is a whole answer that has an account."""
    try:
        counts = msgspec.json.decode(answer, type=_Answer).kv_transfer_params.kvstore_account
    except (ValueError, RecursionError):
        return {}
    value = _as_header(counts)
    fits = value.isascii() and len(value) <= _MOST_HEADER_CHARACTERS
    return {ACCOUNT_HEADER: value} if fits and all(map(str.isidentifier, counts)) else {}


def _as_header(counts: Mapping[str, int]) -> str:
    """A dictionary in the syntax of structured header fields."""
    return ", ".join(f"{cause}={tokens}" for cause, tokens in counts.items())

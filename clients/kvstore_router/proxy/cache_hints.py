"""Translates the caching fields of OpenAI's and Anthropic's APIs into what the connector reads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

# OpenAI's default is what the tier does anyway.
_SECONDS_BY_RETENTION = {"24h": 86_400, "in_memory": 0, "in-memory": 0}
_SECONDS_BY_TTL = {"5m": 300, "1h": 3600}


class CacheHints(NamedTuple):
    """`ignored` is the number of fields that had a value which those APIs do not define."""

    session: str | None
    retain_s: int
    ignored: int


def read_hints(body: dict[str, Any]) -> CacheHints:
    seconds = list(map(_control_seconds, _cache_controls(body)))
    if (retention := body.get("prompt_cache_retention")) is not None:
        seconds.append(_SECONDS_BY_RETENTION.get(retention) if isinstance(retention, str) else None)
    key, session = body.get("prompt_cache_key"), None
    if key and isinstance(key, str):
        # It goes into a header, which cannot carry every text.
        session = xxh3_128_hexdigest(key.encode(errors="surrogatepass"))
    ignored = seconds.count(None) + (not isinstance(key, str | None))
    return CacheHints(session, max(filter(None, seconds), default=0), ignored)


def _cache_controls(body: dict[str, Any]) -> Iterator[object]:
    """Yields those of the request, and of its tools, system prompt, messages and their parts."""
    marked = [body]
    for name in ("tools", "system", "messages"):
        marked += (listed := _objects(body.get(name)))
        marked += [part for each in listed for part in _objects(each.get("content"))]
    return (each["cache_control"] for each in marked if each.get("cache_control") is not None)


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _control_seconds(control: object) -> int | None:
    match control:
        case {"type": "ephemeral", **rest} if isinstance(ttl := rest.get("ttl") or "5m", str):
            return _SECONDS_BY_TTL.get(ttl)
    return None

"""Finds a request in OpenAI's format in a line of a log, with its time and its answer's length."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from kvstore.analysis.trace.lines import fields_of, parse_object

UNITS_PER_S = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# The fields in which batch files, gateways and log collectors put a request or its response.
_WRAPPERS = (
    *("body", "request", "request_body", "requestbody", "req", "proxy_server_request", "kwargs"),
    *("payload", "jsonpayload", "event", "data", "log", "message", "msg", "response"),
)
_MAX_DEPTH = 4
# A request's own time comes before the time at which its line was written.
_TIMES = (
    *("start_time", "starttime", "event_time_unix_ms", "timestamp"),
    *("@timestamp", "time", "ts", "created_at", "created"),
)
# These are the years 2001 to 2286, in which a Unix time's size shows its unit.
_EARLIEST_S, _LATEST_S = 10**9, 10**10
_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_OBJECT_START = re.compile(r"""\{\s*["']""")
_REQUEST_FIELD = re.compile(r"""["'](messages|prompt)\\*["']\s*:""", re.IGNORECASE)


class LoggedRequest(NamedTuple):
    """A request's body as `fields_of` gives it, and what the log says about the request."""

    body: dict[str, Any]
    at_s: float | None
    answer_tokens: int | None


def find_request(line: str, time_unit: str | None = None) -> LoggedRequest | None:
    """Returns None if the line has no chat or completion, and raises ValueError if it is broken."""
    if "\0" in line.strip("\0"):
        raise ValueError("not UTF-8 text, as it has NUL bytes")
    prefix, text = _split_prefix(line)
    if not text:
        return None
    objects = list(_objects_within(parse_object(text), _MAX_DEPTH))
    # A gateway may log some of a request's fields beside the whole request.
    body = next((each for each in reversed(objects) if _is_request(each)), None)
    if body is None:
        return None
    return LoggedRequest(body, _time_s(objects, prefix, time_unit), _answer_tokens(objects))


def _split_prefix(line: str) -> tuple[str, str]:
    """Separates what a logger wrote, such as a time and a level, from the JSON behind it."""
    if line.strip() in ("{", "[") or line.lstrip().removeprefix("[").lstrip().startswith("{"):
        return "", line
    start = _OBJECT_START.search(line)
    # A logger's other lines may have braces too, around anything.
    if not (start and _REQUEST_FIELD.search(line)):
        return line, ""
    return line[: start.start()], line[start.start() : line.rfind("}") + 1] or line


def _objects_within(fields: dict[str, Any], depth: int) -> Iterator[dict[str, Any]]:
    """Yields an object and then those that it wraps, which may be JSON in a string."""
    yield fields
    for name in _WRAPPERS if depth else ():
        value = fields.get(name)
        if not isinstance(value, str):
            inner = fields_of(value)
        elif _REQUEST_FIELD.search(value):
            inner = parse_object(_split_prefix(value)[1] or value)
        else:
            inner = {}
            # Any other text, such as a streamed response, need not be JSON.
            with suppress(ValueError):
                inner = parse_object(value)
        if inner:
            yield from _objects_within(inner, depth - 1)


def _is_request(fields: dict[str, Any]) -> bool:
    return bool(fields.get("messages") or fields.get("prompt"))


def _time_s(objects: list[dict[str, Any]], prefix: str, unit: str | None) -> float | None:
    for name in _TIMES:
        for fields in objects:
            if name in fields:
                return _parse_time_s(name, fields[name], unit)
    date = _DATE.search(prefix)
    return _parse_time_s("the time", date[0], unit) if date else None


def _parse_time_s(name: str, value: object, unit: str | None) -> float:
    text = str(value).strip()
    try:
        number = float(text)
    except ValueError:
        try:
            moment = datetime.fromisoformat(text.upper())
        except ValueError:
            raise ValueError(
                f"{name} must be a Unix time or a date such as 2026-01-31T12:00:00Z, "
                f"not {value!r:.40}"
            ) from None
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if unit and abs(number) / UNITS_PER_S[unit] < _LATEST_S:
        return number / UNITS_PER_S[unit]
    for per_s in UNITS_PER_S.values():
        if not unit and _EARLIEST_S <= number / per_s < _LATEST_S:
            return number / per_s
    raise ValueError(f"{name} is {value!r:.40}, which is no Unix time: give the right --time-unit")


def _answer_tokens(objects: list[dict[str, Any]]) -> int | None:
    """A request's `max_tokens` is only a bound, so the length comes from a logged response."""
    for fields in objects:
        usage = fields_of(fields.get("usage")) or fields
        with suppress(KeyError, ValueError, OverflowError):
            return min(max(int(float(str(usage["completion_tokens"]))), 0), (1 << 32) - 1)
    return None

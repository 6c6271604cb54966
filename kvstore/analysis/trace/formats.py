"""One line of a trace in Mooncake's, Qwen-Bailian's or Dynamo's format."""

import math
import re
from typing import Any, NamedTuple

from kvstore.analysis.trace.lines import fields_of
from kvstore.base.limits import MAX_KEYS_PER_CALL

# The second is what Dynamo called the same records at first.
_DYNAMO_SCHEMAS = ("dynamo.request.trace.v1", "dynamo.agent.trace.v1")
_DYNAMO_OTHER_EVENTS = ("tool_start", "tool_end", "tool_error", "request_payload")
# The other names that Dynamo's replay accepts in Mooncake's format.
_ALIASES = {
    "input_tokens": "input_length",
    "output_tokens": "output_length",
    "created_time": "timestamp",
    "delay_ms": "delay",
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,39}")


class Row(NamedTuple):
    """What one line says about a request, whatever its format. None is what it does not say."""

    tokens: int
    ids: list[int | str]
    at_s: float | None
    answer_tokens: int | None
    block_tokens: int | None
    # Two models share no block, even where their ids are equal.
    model: str = ""
    # A later turn of a session may give the time since the turn before it, in place of `at_s`.
    session: str | None = None
    delay_s: float | None = None


def parse_row(fields: dict[str, Any]) -> Row | None:
    """Returns None for a record that is not about a request's prompt."""
    if "hash_ids" in fields:
        return _mooncake_row(fields)
    # Dynamo's file sink wraps each record, with the time at which it was written.
    record = fields_of(fields.get("event")) or fields
    return _dynamo_row(record) if "event_type" in record else _mooncake_row(fields)


def _mooncake_row(fields: dict[str, Any]) -> Row:
    fields = {name: fields[alias] for alias, name in _ALIASES.items() if alias in fields} | fields
    _require(fields, "input_length", "hash_ids")
    # Only Qwen-Bailian's records number their chats, and only their times are in seconds.
    units_per_s = 1 if "chat_id" in fields or "parent_chat_id" in fields else 1000
    return Row(
        _count(fields, "input_length"),
        _ids(fields, "hash_ids"),
        _seconds(fields.get("timestamp"), units_per_s),
        _count(fields, "output_length") if "output_length" in fields else None,
        _count(fields, "block_tokens", least=1) if "block_tokens" in fields else None,
        session=str(_plain_id(fields["session_id"])) if "session_id" in fields else None,
        delay_s=_seconds(fields.get("delay"), 1000),
    )


def _dynamo_row(record: dict[str, Any]) -> Row | None:
    schema = str(record.get("schema", _DYNAMO_SCHEMAS[0])).strip().lower()
    event = str(record["event_type"]).strip().lower()
    if schema not in _DYNAMO_SCHEMAS:
        raise ValueError(f"the schema must be {_DYNAMO_SCHEMAS[0]}, not {schema!r:.40}")
    if event in _DYNAMO_OTHER_EVENTS:
        return None
    if event != "request_end":
        raise ValueError(f"{event!r:.40} is not an event_type of {_DYNAMO_SCHEMAS[0]}")
    request = fields_of(record.get("request"))
    _require(request, "replay")
    replay = fields_of(request["replay"])
    _require(replay, "input_length", "input_sequence_hashes", "trace_block_size")
    if "request_received_ms" in request:
        at_s = _seconds(request["request_received_ms"], 1000)
    elif (at_s := _seconds(record.get("event_time_unix_ms"), 1000)) is not None:
        at_s -= _seconds(request.get("total_time_ms"), 1000) or 0
    return Row(
        _count(replay, "input_length"),
        _ids(replay, "input_sequence_hashes"),
        at_s,
        _count(request, "output_tokens") if "output_tokens" in request else None,
        _count(replay, "trace_block_size", least=1),
        model=str(request.get("model", "")).strip().lower(),
    )


def _require(fields: dict[str, Any], *names: str) -> None:
    if missing := [name for name in names if name not in fields]:
        raise ValueError(f"{' and '.join(missing)} missing")


def _count(fields: dict[str, Any], name: str, least: int = 0) -> int:
    value = fields[name]
    if isinstance(value, str) and (digits := value.strip().removesuffix(".0")).isdecimal():
        value = int(digits)
    if type(value) not in (int, float) or not least <= value < 1 << 32 or value % 1:
        kind = "positive whole" if least else "whole"
        raise ValueError(f"{name} must be a {kind} number of tokens, not {value!r:.40}")
    return int(value)


def _ids(fields: dict[str, Any], name: str) -> list[int | str]:
    ids = fields[name]
    if isinstance(ids, list) and set(map(type, ids)) != {int}:
        ids = [_plain_id(each) for each in ids]
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise ValueError(f"{name} must be a list of integers or strings, not {ids!r:.40}")
    if len(ids) > MAX_KEYS_PER_CALL:
        raise ValueError(f"{len(ids):,} {name} are over the limit of {MAX_KEYS_PER_CALL:,}")
    return ids


def _plain_id(value: object) -> object:
    """7, 7.0 and "7" are one id. A larger float has lost digits, so it is none."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        return int(value)
    return int(value) if isinstance(value, str) and _INTEGER.fullmatch(value) else value


def _seconds(value: object, units_per_s: int) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number / units_per_s if math.isfinite(number) else None

"""What a request asks about the keeping of its KV, in `kv_transfer_params` or vLLM's KV hints."""

from dataclasses import dataclass, field
from typing import Any, Self

from vllm.v1.request import Request

from kvstore.base.limits import MAX_PIN_S, MAX_TTL_S

# These follow vLLM's own CPU tier, in vllm/v1/kv_offload/cpu/hints.py.
_PROTOCOL_VERSION, _ACTION_MAJOR_VERSION = "0.1", "1"
_DEFAULT_RETAIN_S = 300.0
_MAX_LEASE_CHARACTERS = 256
_MAX_ACTIONS = 16


@dataclass
class Hints:
    """`ignored` has the cause for each hint that was passed over. A hint never fails a request."""

    max_tokens: int | None = None
    ttl_s: float | None = None
    # The seconds of each pin, by the name of its lease or by None.
    pins: dict[str | None, float] = field(default_factory=dict)
    released: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, request: Request) -> Self:
        hints, params = cls(), request.kv_transfer_params
        if isinstance(params, dict):
            hints._read_params(params)
        if envelope := getattr(request, "kv_hints", None):
            actions = [each for each in envelope.actions if each.action_type.startswith("cpu.")]
            if len(actions) > _MAX_ACTIONS:
                hints.ignored.append("over_bound")
            for action in actions[:_MAX_ACTIONS]:
                version = envelope.protocol_version, action.action_version.split(".")[0]
                if version == (_PROTOCOL_VERSION, _ACTION_MAJOR_VERSION):
                    hints._read_action(action.action_type, action.payload, request)
                else:
                    hints.ignored.append("unsupported")
        return hints

    def _read_params(self, params: dict[str, Any]) -> None:
        if (tokens := params.get("max_offload_tokens")) is not None:
            if type(tokens) is int and tokens >= 0:
                self.max_tokens = tokens
            else:
                self.ignored.append("malformed")
        self.ttl_s = self._seconds(params.get("kvstore_ttl_s"), MAX_TTL_S)
        if seconds := self._seconds(params.get("kvstore_retain_s"), MAX_PIN_S):
            self.pins[None] = seconds

    def _read_action(self, kind: str, payload: dict[str, Any], request: Request) -> None:
        if kind == "cpu.invalidate" and payload == {"scope": "request"}:
            self.max_tokens = 0
            return
        lease = payload.get("lease_id") or getattr(request, "session_id", None)
        if kind not in ("cpu.retain", "cpu.release"):
            self.ignored.append("unsupported")
        elif not (isinstance(lease, str) and len(lease) <= _MAX_LEASE_CHARACTERS):
            self.ignored.append("malformed")
        elif kind == "cpu.release":
            self.pins.pop(name := _lease_name(lease, request), None)
            self.released.append(name)
        else:
            given = payload.get("ttl_s")
            if seconds := self._seconds(_DEFAULT_RETAIN_S if given is None else given, MAX_PIN_S):
                self.pins[_lease_name(lease, request)] = seconds

    def _seconds(self, value: object, most_s: float) -> float | None:
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            self.ignored.append("malformed")
        elif value > most_s:
            self.ignored.append("over_bound")
        else:
            return float(value)
        return None


def _lease_name(lease: str, request: Request) -> str:
    """With the salt in the name, one customer cannot release another's lease."""
    return repr((request.cache_salt or None, lease))

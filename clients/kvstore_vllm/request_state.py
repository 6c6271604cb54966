"""What a request asks of the connector, which is fixed when it arrives."""

import time
from dataclasses import dataclass, field
from typing import Self

from vllm.v1.request import Request

from kvstore.engine.probes import Probe
from kvstore_vllm.hints import Hints


@dataclass(frozen=True, eq=False)
class RequestState:
    """Lookups, loads and saves each keep their own progress, and find it by this object."""

    request: Request
    salt: str | None
    may_load: bool
    may_save: bool
    # A prefill replica has promised this prompt's KV, or a decode replica will ask for it.
    handed_over: bool
    hands_over: bool
    # Set for a request from `kvstore verify`.
    probe: Probe | None
    hints: Hints
    wants_account: bool
    arrived_at: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, request: Request, loads: bool, saves: bool, has_siblings: bool) -> Self:
        """Beside another connector in a `MultiConnector`, the hand-over flags are that one's."""
        prefilled_elsewhere = _asks(request, "do_remote_prefill")
        probe, hints = Probe.of(request.cache_salt), Hints.of(request)
        saves &= hints.max_tokens != 0
        loads &= not (prefilled_elsewhere and has_siblings)
        return cls(
            request=request,
            salt=probe.salt if probe else request.cache_salt or None,
            may_load=loads and (not probe or probe.reloads),
            may_save=saves and (not probe or not probe.reloads),
            handed_over=prefilled_elsewhere and not has_siblings,
            hands_over=_asks(request, "do_remote_decode") and not has_siblings,
            probe=probe,
            hints=hints,
            wants_account=_asks(request, "kvstore_explain"),
        )

    @property
    def must_load(self) -> bool:
        """Whether it loads even where recompute would be faster."""
        return self.handed_over or self.probe is not None

    @property
    def must_save(self) -> bool:
        """Whether its KV has to reach the tier now, even if this engine's own cache holds it."""
        return self.hands_over or self.probe is not None or bool(self.hints.pins)


def _asks(request: Request, flag: str) -> bool:
    asked = request.kv_transfer_params
    return isinstance(asked, dict) and asked.get(flag) is True

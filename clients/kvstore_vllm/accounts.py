"""Says of every token of a prompt where its KV came from, or why it was computed."""

import time
from collections import Counter
from dataclasses import dataclass, field

from vllm.tracing import extract_trace_context, instrument_manual
from vllm.v1.request import Request

from kvstore import TokenCause
from kvstore_vllm.lookups import Found

# Why tokens that the tier may have had were computed, by the `fallbacks` metric's cause.
_BY_FALLBACK = {
    "busy": TokenCause.LATE,
    "error": TokenCause.LOST_SHARD,
    "evicted": TokenCause.EVICTED,
    "handover_late": TokenCause.LATE,
    "lookup_late": TokenCause.LATE,
    "recompute_faster": TokenCause.CHEAPER,
    "slow": TokenCause.LATE,
    "unavailable": TokenCause.LOST_SHARD,
    "unshared": TokenCause.UNSHARED,
}

Account = Counter[TokenCause]


@dataclass(eq=False)
class Admission:
    """What was known when vLLM first gave a request pages, and how its load then went.

    A request that is preempted keeps this, so each of its tokens is counted once.
    """

    local_tokens: int
    # None if the request went without a lookup, or that has not ended.
    found: Found | None = None
    fallback: str | None = None
    loaded_tokens: int = 0
    admitted_at_ns: int = field(default_factory=time.time_ns)

    def account(self, prompt_tokens: int, block_tokens: int, reach_tokens: int) -> Account:
        """`reach_tokens` is the most of this prompt that any hit could supply."""
        local = min(self.local_tokens, prompt_tokens)
        loaded_end = min(local + self.loaded_tokens, prompt_tokens)
        reach = max(reach_tokens, loaded_end)
        account = Account({TokenCause.ENGINE: local, TokenCause.NEW: prompt_tokens - reach})
        for start in range(local - local % block_tokens, reach, block_tokens):
            first, stop = max(start, local), min(start + block_tokens, reach)
            loaded = max(min(loaded_end, stop) - first, 0)
            told = self.found.cause_of(start // block_tokens) if self.found else None
            account[told if told and told.is_hit else TokenCause.MEMORY] += loaded
            account[self._why_computed(start // block_tokens, told)] += stop - first - loaded
        return +account

    def _why_computed(self, block: int, told: TokenCause | None) -> TokenCause:
        fallback = _BY_FALLBACK.get(self.fallback or "")
        if not self.found or told is None or fallback is TokenCause.UNSHARED:
            return fallback or TokenCause.UNSHARED
        if not told.is_hit:
            # A prefill replica had promised this block, so it is not new.
            return TokenCause.LATE if self.fallback == "handover_late" else told
        if block >= self.found.blocks:
            return TokenCause.NO_CHECKPOINT
        # Without a fallback, this is the end of a hit that a draft model makes vLLM compute again.
        return fallback or TokenCause.NEW


def labelled(account: Account) -> dict[str, int]:
    return {cause.label: account[cause] for cause in sorted(account)}


def add_span(request: Request, admission: Admission, account: Account, replica: str) -> None:
    """The span runs from the request's arrival to its admission, in the caller's own trace."""
    attributes: dict[str, object] = {
        f"kvstore.tokens.{label}": tokens for label, tokens in labelled(account).items()
    }
    instrument_manual(
        "kvstore.account",
        int(request.arrival_time * 1e9),
        admission.admitted_at_ns,
        attributes | {"kvstore.replica": replica, "gen_ai.request.id": request.request_id},
        extract_trace_context(request.trace_headers),
    )

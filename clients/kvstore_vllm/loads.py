"""Decides how much of each waiting request is loaded. No running request ever waits for it."""

import math
import time
from concurrent.futures import wait
from dataclasses import dataclass, field

from vllm.v1.request import Request

import kvstore
from kvstore.engine.cost_model import UNWEIGHED_SLACK_S, LoadCostModel
from kvstore.engine.runs import TransferResult
from kvstore_vllm.accounts import Account, Admission
from kvstore_vllm.context import Context
from kvstore_vllm.lookups import Found, Lookups, Prefix
from kvstore_vllm.messages import Load, Span

# How long a decoder waits for the next of the blocks that its prefill replica is saving.
HANDOVER_SILENCE_S = 2.0
_HANDOVER_POLL_S = 0.002
# An engine with nothing to run would fill this time with an empty step, which is slower.
_IDLE_LOOKUP_S = 0.003


@dataclass(eq=False)
class LoadProgress:
    """One request's way to its load. Only `LoadPlanner` changes it."""

    prefix: Prefix
    preemptions: int
    # What the engine's own cache supplies.
    local_tokens: int = 0
    loaded_tokens: int = 0
    failed: bool = False
    # Why it computes what the tier might have. vLLM may ask many times before it admits a request,
    # so the cause is counted only then.
    fallback: str | None = None
    handover_blocks: int = 0
    handover_moved_at: float = field(default_factory=time.monotonic)


class LoadPlanner:
    """Weighs each hit against recompute, and turns the chosen ones into jobs."""

    def __init__(
        self, context: Context, client: kvstore.Client, lookups: Lookups, costs: LoadCostModel
    ) -> None:
        self._context = context
        self._groups = context.groups
        self._client = client
        self._lookups = lookups
        self._costs = costs

    def choose(self, load: LoadProgress, local_tokens: int, engine_is_idle: bool) -> int | None:
        """The tokens to load after `local_tokens`, or None while the request should wait."""
        prefix, state = load.prefix, load.prefix.state
        request = state.request
        load.local_tokens, load.fallback = local_tokens, None
        most_tokens = self._reach_tokens(request.num_tokens, request.num_tokens) - local_tokens
        # A checkpoint can be saved only as it is computed, so its keys are needed by then.
        needs_keys = state.may_save and self._groups.checkpointed
        may_gain = most_tokens > 0 and (state.may_load or needs_keys)
        if load.failed or not (may_gain or (needs_keys and state.must_save)):
            return 0
        self._lookups.skip_local_hit(prefix, local_tokens)
        if load.preemptions != request.num_preemptions:
            load.preemptions = request.num_preemptions
            self._lookups.look_up_anew(prefix)
        if not self._client.transport:
            return self._fall_back(load, "unavailable")

        if prefix.lookup and not prefix.found and engine_is_idle:
            wait([prefix.lookup], max(prefix.looked_up_at + _IDLE_LOOKUP_S - time.monotonic(), 0))
        handed_over = state.handed_over and state.may_load and not request.num_preemptions
        if handed_over and self._awaits_handover(load):
            return None
        if (found := prefix.found) is None:
            max_wait_s = UNWEIGHED_SLACK_S if state.probe else 0.0
            if not handed_over:
                max_wait_s = max(max_wait_s, self._costs.max_lookup_wait_s(most_tokens))
            if time.monotonic() - prefix.looked_up_at < max_wait_s:
                return None
            self._costs.note_late_lookup(max_wait_s)
            return self._fall_back(load, "lookup_late")
        if prefix.chain is None:
            return self._fall_back(load, "unshared")
        return self._weigh(load, found) if state.may_load else 0

    def admit(self, load: LoadProgress, tokens: int) -> Admission:
        """vLLM has given the request its pages, and expects `tokens` to be loaded into them."""
        admission = Admission(load.local_tokens, load.prefix.found, load.fallback)
        if not load.prefix.state.may_load:
            admission.fallback = "unshared"
        if load.fallback:
            self._context.counts.add("fallbacks", cause=load.fallback)
            load.fallback = None
        if tokens:
            self._start(load, tokens, admission)
        return admission

    def account(self, request: Request, admission: Admission) -> Account:
        tokens = request.num_prompt_tokens
        return admission.account(
            tokens, self._groups.block_tokens, self._reach_tokens(tokens, tokens)
        )

    def checkpoint_bytes(self, prefix: Prefix, blocks: int) -> int:
        """The stored size of the checkpoint that follows so many blocks."""
        context = self._context
        if not (self._groups.checkpointed and blocks):
            return 0
        checkpoint = context.checkpoints.at(prefix.state.request, prefix.keys(), blocks)
        return sum(
            len(context.checkpoints.keys(checkpoint, g)) * context.space.block_bytes(g.index)
            for g in self._groups.checkpointed
        )

    def _reach_tokens(self, stored_tokens: int, request_tokens: int) -> int:
        """Where a request would continue if the tier had its first `stored_tokens`."""
        groups = self._groups
        blocks = stored_tokens // groups.block_tokens
        if groups.checkpointed:
            return min(blocks, groups.reusable_blocks(request_tokens)) * groups.block_tokens
        # A draft's KV at the end of the last block may have been computed for other next tokens.
        unit_tokens = groups.chained[0].page_tokens if groups.is_dense else groups.block_tokens
        unsure_tokens = math.ceil(groups.lookahead_tokens / unit_tokens) * unit_tokens
        tokens = blocks * groups.block_tokens - unsure_tokens
        # The last token is always computed, for its logits.
        if groups.is_dense:
            return min(tokens, request_tokens - 1)
        return min(tokens, groups.reusable_blocks(request_tokens) * groups.block_tokens)

    def _weigh(self, load: LoadProgress, found: Found) -> int:
        state = load.prefix.state
        stored_tokens = found.blocks * self._groups.block_tokens
        tokens = self._reach_tokens(stored_tokens, state.request.num_tokens) - load.local_tokens
        if tokens <= 0:
            # This very lookup may be the call that found the shard gone.
            return 0 if self._client.transport else self._fall_back(load, "unavailable")
        size_tokens = self._size_tokens(load, tokens)
        if state.must_load or self._costs.worth_loading(tokens, found.round_trip_s, size_tokens):
            return tokens
        return self._fall_back(load, "recompute_faster")

    def _size_tokens(self, load: LoadProgress, tokens: int) -> int:
        """The size of a load with its checkpoint, counted in tokens' worth of KV."""
        context, groups = self._context, self._groups
        if not groups.checkpointed:
            return tokens
        if not groups.chained:
            return groups.block_tokens
        blocks = (load.local_tokens + tokens) // groups.block_tokens
        checkpoint_bytes = self.checkpoint_bytes(load.prefix, blocks)
        return tokens + checkpoint_bytes * groups.block_tokens // context.block_bytes

    def _fall_back(self, load: LoadProgress, cause: str) -> int:
        load.fallback = cause if load.prefix.state.may_load else None
        return 0

    def _awaits_handover(self, load: LoadProgress) -> bool:
        """A prefill replica answers while its last blocks are still on their way to the tier."""
        prefix, now = load.prefix, time.monotonic()
        if found := prefix.found:
            due_blocks = len(prefix.keys())
            if self._groups.checkpointed:
                tokens = prefix.state.request.num_tokens
                due_blocks = min(due_blocks, self._groups.reusable_blocks(tokens))
            if found.blocks >= due_blocks:
                return False
            if found.chain_blocks > load.handover_blocks:
                load.handover_blocks, load.handover_moved_at = found.chain_blocks, now
        if now - load.handover_moved_at > HANDOVER_SILENCE_S:
            load.fallback = "handover_late"
            return False
        if now - prefix.looked_up_at > _HANDOVER_POLL_S:
            self._lookups.look_up(prefix)
        return True

    def _start(self, load: LoadProgress, tokens: int, admission: Admission) -> None:
        context, groups, prefix = self._context, self._groups, load.prefix
        request, keys = prefix.state.request, prefix.keys()
        first, kept_tokens = divmod(load.local_tokens, groups.block_tokens)
        stop = math.ceil((load.local_tokens + tokens) / groups.block_tokens)
        # The checkpoint goes first. Without it the chain is of no use.
        spans: list[Span] = []
        if groups.checkpointed:
            checkpoint = context.checkpoints.at(request, keys, stop)
            spans += context.checkpoints.to_load(checkpoint, request, load.local_tokens)
        checkpoint_bytes, size_tokens = context.span_bytes(spans), self._size_tokens(load, tokens)
        pages = context.chain_pages(prefix, first, stop)
        for group in groups.chained:
            page_ids = [page.block_id for page in pages[group.index]]
            kept_pages = kept_tokens // group.page_tokens
            spans.append(Span(group.index, keys[first:stop], page_ids, kept_pages))

        def on_end(result: TransferResult) -> None:
            loaded = min(max(result.blocks * groups.block_tokens - kept_tokens, 0), tokens)
            slow = result.shortfall == "slow"
            saved_s = self._costs.note_load(
                loaded, result.seconds, slow, size_tokens * loaded // tokens
            )
            load.loaded_tokens += loaded
            # Only a dense model can continue from a load that ended short.
            admission.loaded_tokens = loaded if groups.is_dense or not result.shortfall else 0
            admission.fallback = result.shortfall
            counts = context.counts
            counts.add("hit_tokens", loaded)
            counts.add("loaded_bytes", result.blocks * context.block_bytes)
            counts.add(f"time_{'saved' if saved_s > 0 else 'lost'}_seconds", abs(saved_s))
            if not result.shortfall:
                counts.add("loaded_bytes", checkpoint_bytes)
                return
            counts.add("fallbacks", cause=result.shortfall)
            load.failed = True  # vLLM may ask again, and the request must get on.
            if result.shortfall == "evicted":
                self._lookups.correct(prefix, first + result.blocks if groups.is_dense else 0)

        whole_tokens = (stop - first) * groups.block_tokens
        allowance_s = None if prefix.state.must_load else self._costs.allowance_s(whole_tokens)
        job = context.jobs.open(on_end, held=[])
        context.jobs.send_load(Load(job, request.request_id, spans, stop - first, allowance_s))

"""Saves for a model with windows or recurrent state: checkpoints, and the chain that leads to them.

A checkpoint can weigh as much as thousands of tokens of KV, so one is saved only where a later
prompt is likely to continue: at the end of the prompt, and where the prompt left a stored prefix.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kvstore.engine.runs import TransferResult
from kvstore_vllm.context import ChainPages, Context
from kvstore_vllm.lookups import Found, Prefix
from kvstore_vllm.messages import Save


@dataclass(eq=False)
class _Progress:
    """How far one request's saves have come."""

    # The blocks after which a checkpoint is still to be saved, in order.
    due: list[int] = field(default_factory=list)
    # The token positions at which vLLM must end a step, because it keeps a state only there.
    stops: list[int] = field(default_factory=list)
    # Whether the engine's own cache has supplied the prompt up to its last checkpoint.
    all_reused: bool = False
    saved_blocks: int = 0
    ended_short: bool = False


class CheckpointSaves:
    """Plans the saves of every request. It has the same calls as `ChainSaves`.

    vLLM frees a window's pages as soon as the window has moved on. So pages are held from the step
    that computes them, and their save is sent with the step after that.
    """

    tracker = None

    def __init__(self, context: Context, on_saved: Callable[[Prefix, list[bytes]], None]) -> None:
        """`on_saved` gets the keys of the chain that ends at each checkpoint that was stored."""
        self._on_saved = on_saved
        self._context = context
        self._groups = context.groups
        self._has_recurrent_state = any(g.kind == "recurrent" for g in self._groups.checkpointed)
        self._progress: dict[Prefix, _Progress] = {}
        self._finished: list[tuple[Prefix, _Progress, list[bytes], ChainPages]] = []

    @property
    def busy(self) -> bool:
        return bool(self._finished)

    def make_room(self, tokens: int, queued_tokens: int) -> bool:
        return True

    def prepare(self, prefix: Prefix, reused_tokens: int) -> None:
        """Chooses the places. vLLM is about to decide where the request's first step ends."""
        request, block_tokens = prefix.state.request, self._groups.block_tokens
        found = prefix.found or Found()
        prompt_end = self._groups.reusable_blocks(request.num_prompt_tokens)
        # Past the end of a stored chain the next token is unknown, and a draft's KV depends on it.
        branch = found.chain_blocks - (1 if self._groups.lookahead_tokens else 0)
        # vLLM has set this to where the prompt leaves a prefix in its own cache.
        own_branch_tokens = request.shared_prefix_boundary
        places = {branch, own_branch_tokens // block_tokens, prompt_end}
        if interval := self._context.config.cache_config.prefix_cache_retention_interval:
            every = range(interval, request.num_prompt_tokens, interval)
            places.update(tokens // block_tokens for tokens in every)

        places = {place for place in places if place <= prompt_end}
        # A prompt that fills its last block continues one block earlier than its next turn does.
        if not self._groups.lookahead_tokens:
            places.add(request.num_prompt_tokens // block_tokens)

        if (max_tokens := prefix.state.hints.max_tokens) is not None:
            places = {min(place, max_tokens // block_tokens) for place in places}

        progress = self._progress.setdefault(prefix, _Progress())
        progress.due = sorted(place for place in places if place > found.blocks)
        progress.saved_blocks, progress.ended_short = found.chain_blocks, False
        progress.all_reused = reused_tokens >= prompt_end * block_tokens > 0
        stops = {place * block_tokens for place in progress.due}
        if self._vllm_keeps_prompt_end():
            stops.discard(prompt_end * block_tokens)
        progress.stops = sorted({*stops, own_branch_tokens})
        # With no stop ahead, this makes vLLM's own cache keep the state that is loaded.
        self._steer(prefix, progress, reused_tokens, otherwise=reused_tokens)

    def admit(self, prefix: Prefix, local_tokens: int, load_tokens: int) -> None:
        """`prepare` has done all that is needed."""

    def advance(self, prefix: Prefix, step_tokens: int) -> None:
        """The request is in the step that vLLM is planning."""
        progress, request = self._progress.get(prefix), prefix.state.request
        if not progress or not (progress.due or progress.stops):
            return
        end_tokens = request.num_computed_tokens + step_tokens
        settled_blocks = self._groups.settled_blocks(end_tokens)
        if found := prefix.found:
            progress.saved_blocks = max(progress.saved_blocks, found.chain_blocks)
            progress.due = [place for place in progress.due if place > found.blocks]
        # A prompt that vLLM's own cache has runs before its lookup ends. The tier may have it too.
        may_be_stored = not found and prefix.looking and progress.all_reused
        if progress.due and not may_be_stored and (keys := prefix.storable_keys()[:settled_blocks]):
            self._save_chain(prefix, progress, keys[: progress.due[-1]])
            for place in [place for place in progress.due if place <= len(keys)]:
                if self._save_checkpoint(prefix, progress, keys[:place], is_running=True):
                    progress.due.remove(place)
        # vLLM may publish a state a step or two late, but not once the answer is under way.
        if request.num_output_tokens > 1:
            progress.due, progress.stops = [], []
        self._steer(prefix, progress, end_tokens, otherwise=request.shared_prefix_boundary)

    def finish(self, prefix: Prefix) -> bool:
        """Whether the checkpoint at the prompt's end was taken, and no save has failed."""
        if (progress := self._progress.pop(prefix, None)) is None:
            return False
        request = prefix.state.request
        tokens = request.num_computed_tokens - request.num_in_flight_tokens
        blocks = min(self._groups.reusable_blocks(request.num_tokens), len(prefix.storable_keys()))
        blocks = min(blocks, self._groups.settled_blocks(tokens))
        # From 0.35, vLLM keeps the state at the answer's last block as it frees the request.
        only_states = all(group.kind == "recurrent" for group in self._groups.checkpointed)
        answer_has_blocks = blocks * self._groups.block_tokens > request.num_prompt_tokens
        if only_states and answer_has_blocks and request.num_output_tokens:
            pages = self._context.chain_pages(prefix, progress.saved_blocks, blocks)
            for own in pages.values():
                self._context.manager.block_pool.touch(own)
            self._finished.append((prefix, progress, prefix.storable_keys()[:blocks], pages))
        prompt_end = self._groups.reusable_blocks(request.num_prompt_tokens)
        return not progress.ended_short and prompt_end not in progress.due

    def end_step(self, queued_tokens: int) -> None:
        """Saves the end of each answer whose state vLLM has kept, for the next turn."""
        checkpoints = self._context.checkpoints
        for prefix, progress, keys, pages in self._finished:
            request = prefix.state.request
            if checkpoints.to_save(checkpoints.at(request, keys, len(keys)), request, False):
                self._save_chain(prefix, progress, keys, pages)
                self._save_checkpoint(prefix, progress, keys, is_running=False)
        self.close()

    def close(self) -> None:
        """Releases the pages that `finish` has kept."""
        while self._finished:
            for own in self._finished.pop()[-1].values():
                self._context.manager.block_pool.free_blocks(reversed(own))

    def _save_chain(
        self,
        prefix: Prefix,
        progress: _Progress,
        keys: list[bytes],
        pages: ChainPages | None = None,
    ) -> None:
        first = progress.saved_blocks
        if not self._groups.chained or progress.ended_short or first >= len(keys):
            return

        def on_end(result: TransferResult) -> None:
            progress.ended_short |= bool(result.shortfall)

        pages = pages or self._context.chain_pages(prefix, first, len(keys))
        parent = keys[first - 1] if first else None
        self._context.save_chain(
            keys[first:],
            parent,
            pages,
            on_end,
            after_this_step=True,
            ttl_s=prefix.state.hints.ttl_s,
        )
        progress.saved_blocks = len(keys)

    def _save_checkpoint(
        self, prefix: Prefix, progress: _Progress, keys: list[bytes], is_running: bool
    ) -> bool:
        context, request = self._context, prefix.state.request
        checkpoint = context.checkpoints.at(request, keys, len(keys))
        held = context.checkpoints.to_save(checkpoint, request, is_running)
        if held is None or progress.ended_short:
            return False
        spans, pages = held

        def on_end(result: TransferResult) -> None:
            if result.shortfall:
                progress.ended_short = True
                context.counts.add("dropped_saves", cause=result.shortfall)
            else:
                context.counts.add("saved_checkpoints")
                context.counts.add("saved_bytes", context.span_bytes(spans))
                self._on_saved(prefix, keys)

        job = context.jobs.open(on_end, pages)
        if chain_parts := context.space.parts(self._groups.chained):
            save = Save(job, spans, 1, checkpoint.key, chain_parts[-1])
        else:
            save = Save(job, spans, 1, parent=None)
        context.jobs.send_save(replace(save, ttl_s=prefix.state.hints.ttl_s), after_this_step=True)
        return True

    def _steer(self, prefix: Prefix, progress: _Progress, tokens: int, otherwise: int) -> None:
        """vLLM ends a step at `shared_prefix_boundary`, and keeps the state there."""
        progress.stops = [stop for stop in progress.stops if stop > tokens]
        if self._has_recurrent_state:
            boundary = progress.stops[0] if progress.stops else otherwise
            prefix.state.request.shared_prefix_boundary = boundary

    def _vllm_keeps_prompt_end(self) -> bool:
        """If so, vLLM is left to it, because some of its kernels do that without ending a step."""
        managers = self._context.manager.coordinator.single_type_managers
        # vLLM ends the step at a multiple of the first size, and keeps a state at one of the
        # second.
        sizes = {
            self._context.config.cache_config.block_size,
            managers[0].cache_hit_alignment_tokens,
        }
        return sizes == {self._groups.block_tokens} and not self._groups.lookahead_tokens

"""Saves for a model with only full attention: blocks that the tier wants, now or when dropped."""

import math
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import groupby, takewhile

import kvstore
from kvstore.base.limits import MAX_TTL_S
from kvstore.engine.runs import TransferResult
from kvstore_vllm.context import Context
from kvstore_vllm.engine_cache import Block, EngineCacheTracker, Terms
from kvstore_vllm.jobs import Release
from kvstore_vllm.lookups import Prefix

_SHORTEST_TTL_S = 0.001


@dataclass(eq=False)
class _Progress:
    """How far one request's saves and reports have come."""

    # The request's computed tokens when it last began to run. They may be of a step yet to end.
    admitted_tokens: int | None = None
    local_blocks: int = 0
    saved_blocks: int = 0
    ended_short: bool = False
    # How many leading blocks the tier has been told of, and how many the tracker has.
    told_blocks: int = 0
    tracked_blocks: int = 0
    told_preemptions: int = 0
    # Which of the prompt's blocks the tier wants.
    wanted: Future[list[bool]] | None = None


class ChainSaves:
    """Plans the saves of every request, one step after their blocks are computed.

    With a `replica` it tells the tier what vLLM's own cache holds, and the tier says which blocks
    it wants. Without one it saves every block that the tier lacks.
    """

    def __init__(self, context: Context, replica: kvstore.Replica | None) -> None:
        self._context = context
        self._block_tokens = context.groups.block_tokens
        self._group = context.groups.chained[0]
        self._progress: dict[Prefix, _Progress] = {}
        self.tracker: EngineCacheTracker | None = None
        if replica:
            step_pages = self._in_pages(context.config.scheduler_config.max_num_batched_tokens)
            pool = context.manager.block_pool
            self.tracker = EngineCacheTracker(pool, replica, step_pages, self._give_back)

    @property
    def busy(self) -> bool:
        return self.tracker is not None and self.tracker.busy

    def make_room(self, tokens: int, queued_tokens: int) -> bool:
        """Whether vLLM can take pages for so many now, and overwrite none that the tier wants."""
        if self.tracker is None:
            return True
        return self.tracker.clear(self._in_pages(tokens), self._in_pages(queued_tokens))

    def prepare(self, prefix: Prefix, reused_tokens: int) -> None:
        """A chain can be saved wherever a step ends, so there is nothing to arrange."""

    def admit(self, prefix: Prefix, local_tokens: int, load_tokens: int) -> None:
        """vLLM admits a request again after its load, and after each preemption."""
        progress = self._progress.setdefault(prefix, _Progress())
        progress.admitted_tokens, progress.tracked_blocks = None, 0
        progress.local_blocks = local_tokens // self._block_tokens
        if prefix.found:
            progress.saved_blocks = min(progress.saved_blocks, prefix.found.blocks)
        if not progress.wanted:
            self._report(prefix, progress, load_tokens)

    def advance(self, prefix: Prefix, step_tokens: int) -> None:
        """The request is in the step that vLLM is planning."""
        progress = self._progress[prefix]
        if progress.admitted_tokens is None:
            progress.admitted_tokens = prefix.state.request.num_computed_tokens
        elif stop := self._computed_blocks(prefix, progress):
            answered = self._track(prefix, progress, stop)
            if answered and not progress.ended_short:
                self._save(prefix, progress, stop)

    def finish(self, prefix: Prefix) -> bool:
        """Whether all of the request's saves so far have succeeded."""
        progress = self._progress.pop(prefix, _Progress())
        if stop := self._computed_blocks(prefix, progress):
            # The tracker may have given up another request's copy of a block.
            tracked = list(takewhile(prefix.held.__contains__, prefix.storable_keys()))
            progress.tracked_blocks = min(progress.tracked_blocks, len(tracked))
            self._track(prefix, progress, stop)
            # Even an answer that fills no block says that the wait for the next turn has begun.
            answer_tokens = prefix.state.request.num_output_tokens
            if stop > progress.told_blocks or answer_tokens > 1:
                self._report(prefix, progress, answer_tokens=answer_tokens)
            self._save(prefix, progress, stop)
        if self.tracker is not None:
            told = prefix.storable_keys()[: progress.told_blocks]
            if never_computed := [key for key in told if key not in self.tracker]:
                self.tracker.replica.drop(never_computed)
        return not progress.ended_short

    def end_step(self, queued_tokens: int) -> None:
        if self.tracker is not None:
            self.make_room(0, queued_tokens)
            lost_tokens = self.tracker.take_lost_blocks() * self._block_tokens
            self._context.counts.add("overwritten_tokens", lost_tokens)

    def close(self) -> None:
        """Only jobs hold pages for a chain, and they release them."""

    def _computed_blocks(self, prefix: Prefix, progress: _Progress) -> int:
        """The whole blocks that were computed by steps which have ended."""
        request = prefix.state.request
        tokens: int = request.num_computed_tokens - request.num_in_flight_tokens
        if (
            not prefix.chain
            or progress.admitted_tokens is None
            or tokens <= progress.admitted_tokens
        ):
            return 0
        if (max_tokens := prefix.state.hints.max_tokens) is not None:
            return min(
                self._context.groups.settled_blocks(tokens), max_tokens // self._block_tokens
            )
        return self._context.groups.settled_blocks(tokens)

    def _report(
        self, prefix: Prefix, progress: _Progress, load_tokens: int = 0, answer_tokens: int = 0
    ) -> None:
        if self.tracker is not None and (keys := prefix.storable_keys()):
            loaded_blocks = math.ceil(load_tokens / self._block_tokens)
            answer = self.tracker.replica.use(
                keys,
                progress.local_blocks,
                loaded_blocks,
                told_blocks=progress.told_blocks,
                answer_tokens=answer_tokens,
                session=getattr(prefix.state.request, "session_id", None),
            )
            progress.wanted, progress.told_blocks = progress.wanted or answer, len(keys)

    def _track(self, prefix: Prefix, progress: _Progress, stop: int) -> bool:
        """Hands computed blocks to the tracker. Whether the tier has said which it wants."""
        if self.tracker is not None and stop > progress.tracked_blocks:
            keys, preemptions = prefix.storable_keys()[:stop], prefix.state.request.num_preemptions
            # While the request was preempted, its blocks may have been dropped.
            if not progress.wanted or preemptions > progress.told_preemptions:
                progress.told_preemptions = preemptions
                self._report(prefix, progress)
            first, width = progress.tracked_blocks, self._group.block_pages
            [pages] = self._context.chain_pages(prefix, first, len(keys)).values()
            terms = Terms(prefix.state.arrived_at, prefix.state.hints.ttl_s)
            for index in range(first, len(keys)):
                own = pages[(index - first) * width : (index - first + 1) * width]
                self.tracker.note(keys[index], keys[index - 1] if index else None, own, terms)
            progress.tracked_blocks = stop
        return not progress.wanted or progress.wanted.done()

    def _save(self, prefix: Prefix, progress: _Progress, stop: int) -> None:
        if stop <= progress.saved_blocks:
            return
        keys = prefix.storable_keys()[:stop]
        found = prefix.found.blocks if prefix.found else 0
        wanted = [index >= found for index in range(len(keys))]
        if progress.wanted and progress.wanted.done() and not prefix.state.must_save:
            answer = progress.wanted.result()
            # Generated blocks are treated like the prompt's last block.
            wanted = answer + [answer[-1] or found >= len(answer)] * (len(keys) - len(answer))
        unsaved, progress.saved_blocks = range(progress.saved_blocks, len(keys)), stop
        for is_wanted, indexes in groupby(unsaved, wanted.__getitem__):
            if is_wanted:
                self._save_run(prefix, progress, keys, list(indexes))

    def _save_run(
        self, prefix: Prefix, progress: _Progress, keys: list[bytes], indexes: list[int]
    ) -> None:
        first, stop = indexes[0], indexes[-1] + 1

        def on_end(result: TransferResult) -> None:
            if result.shortfall:
                # The request tries once more when it finishes.
                progress.ended_short = True
                progress.saved_blocks = min(progress.saved_blocks, first + result.blocks)

        pages = self._context.chain_pages(prefix, first, stop)
        self._context.save_chain(
            keys[first:stop],
            keys[first - 1] if first else None,
            pages,
            on_end,
            ttl_s=prefix.state.hints.ttl_s,
        )

    def _give_back(self, run: list[Block], release: Release) -> None:
        def on_end(result: TransferResult) -> None:
            self._context.counts.add("returned_tokens", result.blocks * self._block_tokens)

        pages = {self._group.index: [page for block in run for page in block.pages]}
        keys = [block.key for block in run]
        age_s, ttl_s = run[0].terms.age_s(), run[0].terms.ttl_s
        left_s = ttl_s and max(ttl_s - age_s, _SHORTEST_TTL_S)
        self._context.save_chain(
            keys, run[0].parent, pages, on_end, release, ttl_s=left_s, age_s=min(age_s, MAX_TTL_S)
        )

    def _in_pages(self, tokens: int) -> int:
        return math.ceil(tokens / self._group.page_tokens)

"""How a prompt fits each replica: by the tier's score if it comes in time, or from memory."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from aiohttp import ClientSession

import kvstore
from kvstore_router.proxy import memory
from kvstore_router.proxy.balancer import Fit
from kvstore_router.proxy.metrics import Metrics
from kvstore_router.proxy.prompt import Prompt
from kvstore_router.proxy.replica import Replica
from kvstore_router.proxy.tokenizing import TokenIds, Tokenizer

SCORE_S = 0.25
_THREADS = 8


@dataclass(frozen=True)
class Scored:
    """How one prompt fits each replica. The defaults are for a request that has no prompt."""

    prompt_tokens: int = 0
    fits: dict[Replica, Fit] = field(default_factory=dict)
    # The fits of the other replicas are guesses from memory.
    by_tier: Collection[Replica] = ()
    # The tier's block, or None if a hand-over through the tier would not work now.
    block_tokens: int | None = None


class _UnscoredError(Exception):
    """The tier gave no score. The argument is the cause for the metrics."""


class Scoring:
    """Asks the tier to score prompts, on a bounded number of threads."""

    def __init__(self, cache: kvstore.Client, session: ClientSession, metrics: Metrics) -> None:
        self._cache = cache
        self._tokenizer = Tokenizer(session)
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(_THREADS, "kvstore-score")
        # Held until a thread's call ends, so that calls do not pile up behind a frozen tier.
        self._free_threads = asyncio.Semaphore(_THREADS)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def score(
        self,
        prompt: Prompt,
        replicas: Sequence[Replica],
        headers: Mapping[str, str],
        is_base_model: bool,
    ) -> Scored:
        """An adapter's keys come from its files, which only the replicas have."""
        token_ids: TokenIds = []
        block_tokens = None
        by_tier: dict[Replica, Fit] = {}
        try:
            if not (named := [one for one in replicas if one.name and one.up]):
                raise _UnscoredError("unnamed")
            if is_base_model:
                token_ids = await self._tokenizer.tokenize(prompt, named, headers)
            found, block_tokens = await self._ask(token_ids, prompt.salt, named)
            if not len(token_ids):
                raise _UnscoredError("untokenized")
            by_tier = found
        except _UnscoredError as error:
            self._metrics.unscored.labels(*error.args).inc()
        tokens = len(token_ids) or memory.guess_tokens(prompt.text)
        fits = dict(by_tier)
        for replica in replicas:
            if replica not in fits:
                local_tokens = (
                    tokens * replica.memory.known_bytes(prompt.pieces) // len(prompt.text)
                )
                fits[replica] = Fit(max(tokens - local_tokens, 1))
        return Scored(tokens, fits, by_tier.keys(), block_tokens)

    async def _ask(
        self, token_ids: TokenIds, salt: str | None, replicas: Sequence[Replica]
    ) -> tuple[dict[Replica, Fit], int]:
        names = {replica: replica.name or "" for replica in replicas}
        try:
            async with asyncio.timeout(SCORE_S):
                await self._free_threads.acquire()
                call = asyncio.wrap_future(self._threads.submit(self._call, token_ids, salt, names))
                call.add_done_callback(lambda _: self._free_threads.release())
                fits, block_tokens = await asyncio.shield(call)
        except TimeoutError:
            raise _UnscoredError("tier_late") from None
        except ValueError:
            raise _UnscoredError("untokenized") from None
        if not fits:
            raise _UnscoredError("tier_unaware")
        return fits, block_tokens

    def _call(
        self, token_ids: TokenIds, salt: str | None, names: dict[Replica, str]
    ) -> tuple[dict[Replica, Fit], int]:
        # With eight KV heads, the keys of every part would take longer than all else in routing.
        scored = self._cache.score_with_profiles(
            token_ids, list(names.values()), salt=salt, deadline_s=SCORE_S, every_part=False
        )
        fits, block_tokens = {}, 0
        for replica, (score, profile) in zip(names, scored, strict=True):
            if profile and profile.space:
                block_tokens = max(block_tokens, profile.space.block_tokens)
                fits[replica] = _fit(score, profile)
        return fits, block_tokens


def _fit(score: kvstore.Score, profile: kvstore.Profile) -> Fit:
    """In tokens, as our own requests must be set against its queue, and a speed may be missing."""
    speeds = profile.prefill_s_per_token, profile.load_s_per_token
    return Fit(max(score.recompute_tokens, 1), score.tier_tokens, profile.queued_tokens, *speeds)

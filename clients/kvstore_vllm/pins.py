"""Pins the prefixes of requests that ask to be kept, once their saves have ended."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import kvstore
from kvstore_vllm.groups import CacheGroups
from kvstore_vllm.jobs import Jobs
from kvstore_vllm.lookups import Lookups, Prefix
from kvstore_vllm.metrics import Counts

_MAX_WAITING = 1024
_log = logging.getLogger("kvstore.vllm")


class _Waiting(NamedTuple):
    """A call to the tier that must come after the jobs whose numbers are below `after_job`."""

    call: Callable[[], dict[str, int]]
    after_job: int


class Pins:
    """The scheduler's thread calls this. One more thread talks to the tier, in the same order."""

    def __init__(
        self,
        client: kvstore.Client,
        groups: CacheGroups,
        lookups: Lookups,
        jobs: Jobs,
        counts: Counts,
    ) -> None:
        self._client = client
        self._groups = groups
        self._lookups = lookups
        self._jobs = jobs
        self._counts = counts
        self._asked: list[Callable[[], dict[str, int]]] = []
        self._waiting: deque[_Waiting] = deque()
        self._running: deque[Future[dict[str, int]]] = deque()
        self._thread = ThreadPoolExecutor(1, "kvstore-pin")

    def __len__(self) -> int:
        return len(self._asked) + len(self._waiting) + len(self._running)

    def pin(self, prefix: Prefix, is_final: bool) -> None:
        """Pins what the request has computed so far. Only its final pin is counted."""
        request = prefix.state.request
        tokens = request.num_computed_tokens - request.num_in_flight_tokens
        keys = prefix.storable_keys()[: self._groups.settled_blocks(tokens)]
        for name, seconds in prefix.state.hints.pins.items():
            self._ask(partial(self._pin, prefix, keys, name, seconds, is_final))

    def release(self, name: str) -> None:
        self._ask(partial(self._unpin, name))

    def end_step(self) -> None:
        """Must come after the step's saves have been planned."""
        self._waiting += (_Waiting(call, self._jobs.opened) for call in self._asked)
        self._asked.clear()
        while self._waiting and self._jobs.have_ended(self._waiting[0].after_job):
            self._running.append(self._thread.submit(self._waiting.popleft().call))
        while self._running and self._running[0].done():
            try:
                for name, tokens in self._running.popleft().result().items():
                    self._counts.add(name, tokens)
            except Exception:
                _log.exception("kvstore: a pin failed, so its prefix may be evicted")

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _ask(self, call: Callable[[], dict[str, int]]) -> None:
        if len(self) < _MAX_WAITING:
            self._asked.append(call)
        else:
            self._counts.add("ignored_hints", cause="over_bound")

    def _unpin(self, name: str) -> dict[str, int]:
        self._client.unpin(name=name)
        return {}

    def _pin(
        self, prefix: Prefix, keys: list[bytes], name: str | None, seconds: float, is_final: bool
    ) -> dict[str, int]:
        blocks, chain, checkpoint = self._lookups.pieces_to_keep(prefix, keys)
        pinned_blocks = blocks
        if checkpoint and self._client.pin(checkpoint, seconds, name=name) < len(checkpoint):
            pinned_blocks = 0
        elif chain and (pinned := self._client.pin(chain, seconds, name=name)) < len(chain):
            # Without its end, a chain does not reach its checkpoint.
            pinned_blocks = 0 if checkpoint else pinned * blocks // len(chain)
        if not is_final:
            return {}
        # A model with checkpoints is not continued from the middle of an answer.
        due_blocks = min(
            len(keys), self._groups.reusable_blocks(prefix.state.request.num_prompt_tokens)
        )
        return {
            "pins": 1,
            "pinned_tokens": pinned_blocks * self._groups.block_tokens,
            "unpinned_tokens": max(due_blocks - pinned_blocks, 0) * self._groups.block_tokens,
        }

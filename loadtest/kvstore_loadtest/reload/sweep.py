"""Sends the bursts. In each round one server computes new documents and the next reloads them."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from kvstore.base.units import format_size
from kvstore.client.inspection import ask_peers
from kvstore.local import LocalError
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.control import read_status
from kvstore_loadtest.endpoint import Answer, Endpoint, token_ids
from kvstore_loadtest.reload.energy import Meter
from kvstore_loadtest.reload.evidence import (
    BY_SOURCE,
    ENGINE_CACHE,
    HIT_TOKENS,
    RECOMPUTE,
    Evidence,
    count,
)
from kvstore_loadtest.reload.rig import QUESTION_TOKENS, Rig, Settings

_POLL_S = 0.1
_COUNTERS_S = 10.0
_TIER_S = 300.0
_WARM_UP_TRIES = 8
# Until a server has found every shard again, others answer for those from the backing store.
_FOLLOW_S = 2.0
# A pin this short makes a server save now what it might otherwise save only on evicting it.
_SAVE_NOW = {"kvstore_retain_s": 1.0}


class _Documents(NamedTuple):
    """Names a set of documents, with the run's seed and a burst's length and concurrency."""

    turn: int
    number: int


@dataclass(frozen=True)
class Burst:
    """Requests sent at once, each with a document of its own."""

    round: int
    endpoint: str
    document_tokens: int
    concurrency: int
    intent: str
    source: str
    evidence: Evidence
    busy_s: float
    joules: float | None
    answers: list[Answer]


class Sweep:
    def __init__(self, rig: Rig, settings: Settings) -> None:
        """Refuses a rig that could prove nothing."""
        self._rig = rig
        self._settings = settings
        self._servers = list(map(Endpoint, rig.endpoints))
        # Or a second run with the same seed would find the first one's blocks.
        self._salt = secrets.token_hex(8)
        self._model = rig.model or str(self._servers[0].models()[0]["id"])
        self.facts: dict[str, str] = {}
        self._with_own_cache: set[str] = set()
        for number, server in enumerate(self._servers, 1):
            self._inspect(f"Server {number}", server)
        try:
            shards = self._shards()
        except OSError as error:
            raise LocalError(f"cannot read the shards at {rig.tier}: {error}") from None
        self.shard_count = len(shards)
        self.memory_bytes = sum(shard.pool.capacity_bytes for shard in shards)
        disks = [tier for shard in shards for tier in shard.tiers if tier.name == "disk"]
        self.disk_bytes = sum(disk.capacity_bytes for disk in disks)
        self.facts |= {f"Shard {n}": _describe(shard) for n, shard in enumerate(shards, 1)}
        self.facts["Cache salt"] = self._salt

    def run(self, meter: Meter, step: Callable[[str], None]) -> list[Burst]:
        settings = self._settings
        bursts: list[Burst] = []
        for turn in range(settings.rounds):
            writer, reader = (self._servers[(turn + i) % len(self._servers)] for i in (0, 1))
            # What a reader has loaded once, its own cache would serve the next time.
            remembers = reader.url in self._with_own_cache and not self._rig.reset_own_cache
            # Memory comes last, when the reads from below have brought everything back to it.
            for number, tier in enumerate((*self._rig.uncover, "memory")):
                documents = _Documents(turn, number if remembers else 0)
                if remembers or not number:
                    step(f"Round {turn + 1} of {settings.rounds}: {RECOMPUTE}")
                    bursts += self._compute(writer, reader, documents, meter)
                step(f"Round {turn + 1} of {settings.rounds}: {tier}")
                bursts += self._reload(reader, writer, documents, tier, meter)
        return bursts

    def _compute(
        self, server: Endpoint, other: Endpoint, documents: _Documents, meter: Meter
    ) -> Iterator[Burst]:
        """A server with a cache of its own is asked twice, before it can evict anything."""
        self._warm_up(server, other)
        for shape in product(self._settings.lengths, self._settings.concurrency):
            yield self._burst(server, documents, *shape, RECOMPUTE, meter)
            if server.url in self._with_own_cache:
                yield self._burst(server, documents, *shape, ENGINE_CACHE, meter)

    def _reload(
        self, server: Endpoint, other: Endpoint, documents: _Documents, tier: str, meter: Meter
    ) -> Iterator[Burst]:
        if uncover := self._rig.uncover.get(tier):
            uncover()
            self._await_tier()
            time.sleep(_FOLLOW_S)
        if self._rig.reset_own_cache:
            self._rig.reset_own_cache(server.url)
        self._warm_up(server, other)
        for shape in product(self._settings.lengths, self._settings.concurrency):
            yield self._burst(server, documents, *shape, tier, meter)

    def _inspect(self, name: str, server: Endpoint) -> None:
        models = {each["id"]: each for each in server.models()}
        if not (model := models.get(self._model)):
            raise LocalError(f"{server.url} serves {list(models)}, and not {self._model!r}")
        if (most := model.get("max_model_len")) and most < self._settings.context_tokens:
            raise LocalError(
                f"{server.url} takes {most:,} tokens, and the longest request has "
                f"{self._settings.context_tokens:,}: lower --lengths"
            )
        samples = {sample.name: sample for sample in server.metrics()}
        if missing := {BY_SOURCE, HIT_TOKENS} - samples.keys():
            raise LocalError(
                f"{server.url} has no metric {min(missing)}, so its hits cannot be proven: "
                "name each vLLM server that has the kvstore connector, and no router"
            )
        self.model_name = str(model.get("root") or self._model)
        self.facts[name] = f"{server.url}, vLLM {server.version()}"
        if cache := samples.get("vllm:cache_config_info"):
            pairs = (f"{key}={value}" for key, value in cache.labels.items() if value != "None")
            self.facts[f"{name} cache"] = ", ".join(pairs)
            if cache.labels.get("enable_prefix_caching") == "True":
                self._with_own_cache.add(server.url)

    def _burst(
        self,
        server: Endpoint,
        documents: _Documents,
        length: int,
        concurrency: int,
        intent: str,
        meter: Meter,
    ) -> Burst:
        seed = self._settings.seed, *documents, length, concurrency
        prompts = [token_ids(length + QUESTION_TOKENS, *seed, i) for i in range(concurrency)]
        before = self._count(server)
        meter.start()
        started = time.perf_counter()
        answers = self._ask(server, prompts, self._settings.answer_tokens, intent == RECOMPUTE)
        busy_s = time.perf_counter() - started
        joules = meter.joules(busy_s)
        evidence = self._await_counters(server, before, prompts)
        source = evidence.source(sum(map(len, prompts)), length * concurrency)
        self._await_tier()
        what = documents.turn + 1, server.url, length, concurrency
        return Burst(*what, intent, source, evidence, busy_s, joules, answers)

    def _warm_up(self, server: Endpoint, other: Endpoint) -> None:
        """Until the server loads what the other saved, which shows that both have found the tier.

        If that never happens, the bursts' counters will tell.
        """
        self._await_tier()
        for _ in range(_WARM_UP_TRIES):
            # It is new each time, or a server's own cache would answer.
            prompts = [
                token_ids(min(self._settings.lengths) + QUESTION_TOKENS, secrets.randbits(64))
            ]
            for each in (other, server):
                self._rig.settle()
                before = self._count(each)
                self._ask(each, prompts, 2, saves=True)
                evidence = self._await_counters(each, before, prompts)
            if evidence.computed_tokens < len(prompts[0]):
                break
            time.sleep(_POLL_S)
        self._await_tier()

    def _ask(
        self, server: Endpoint, prompts: list[list[int]], tokens: int, saves: bool
    ) -> list[Answer]:
        body = {"model": self._model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        if saves and server.url in self._with_own_cache:
            body["kv_transfer_params"] = _SAVE_NOW

        def ask(prompt: list[int]) -> Answer:
            with closing(Endpoint(server.url)) as own:
                return own.generate(prompt=prompt, cache_salt=self._salt, **body)

        # Not as a context, which would hold up Ctrl-C until the answers had come.
        clients = ThreadPoolExecutor(len(prompts))
        try:
            return list(clients.map(ask, prompts))
        finally:
            clients.shutdown(wait=False)

    def _await_counters(
        self, server: Endpoint, before: Counter[str], prompts: list[list[int]]
    ) -> Evidence:
        """They trail the answers, and so do the saves."""
        prompt_tokens, give_up_at = sum(map(len, prompts)), time.monotonic() + _COUNTERS_S
        while True:
            (risen := self._count(server)).subtract(before)
            seen = Evidence(**risen)
            kept_tokens = seen.saved_tokens + seen.tier_tokens + seen.engine_cache_tokens
            all_kept = kept_tokens >= prompt_tokens - QUESTION_TOKENS * len(prompts)
            settled = seen.prompt_tokens >= prompt_tokens and (all_kept or seen.fallbacks)
            if settled or time.monotonic() > give_up_at:
                return seen
            time.sleep(_POLL_S)

    def _await_tier(self) -> None:
        """Until every shard is there, and has nothing to write down or hand off."""
        give_up_at = time.monotonic() + _TIER_S
        while time.monotonic() < give_up_at:
            with suppress(OSError):
                shards = self._shards()
                if len(shards) >= self.shard_count and all(map(_at_rest, shards)):
                    return
            time.sleep(_POLL_S)
        raise LocalError(
            f"the {self.shard_count} shard(s) were not all up and at rest after {_TIER_S:g} s: "
            f"see `kvstore status {self._rig.tier}`"
        )

    def _count(self, server: Endpoint) -> Counter[str]:
        try:
            return count(server.metrics(), self._shards())
        except OSError as error:
            raise LocalError(f"lost the shards at {self._rig.tier}: {error}") from None

    def _shards(self) -> list[pb.StatusReply]:
        first = read_status(self._rig.tier, credentials=self._rig.credentials)
        shards = []
        for shard, state, status in ask_peers(first.cluster, self._rig.credentials):
            if state == "no answer":
                raise ConnectionError(f"no answer from {shard.address}")
            shards += [status] if status else []
        return shards or [first]


def _at_rest(shard: pb.StatusReply) -> bool:
    written = all(tier.readable and not tier.backlog_blocks for tier in shard.tiers)
    return written and not shard.cluster.handing_off


def _describe(shard: pb.StatusReply) -> str:
    parts = [f"kvstore {shard.version}", f"{format_size(shard.pool.capacity_bytes)} of memory"]
    for tier in shard.tiers:
        size = f"{format_size(tier.capacity_bytes)} of " if tier.capacity_bytes else ""
        modes = {"direct I/O" if drive.direct_io else "buffered I/O" for drive in tier.drives}
        parts.append(f"{size}{tier.name} ({', '.join(sorted(modes)) or tier.location})")
    return ", ".join(parts)

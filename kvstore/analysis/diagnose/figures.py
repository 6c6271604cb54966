"""What each replica and the tier did in a window, from their metrics."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Literal, Self, TypeVar

from kvstore.analysis.diagnose import names, sglang
from kvstore.analysis.diagnose.gpu import ENGINE, Gpu, device_of, either
from kvstore.analysis.diagnose.series import Readings, Series, Target, Window, grouped, share

K = TypeVar("K")

# Without one of these, a replica would pass for idle or healthy.
_ESSENTIAL = (
    names.RUNNING,
    names.WAITING,
    names.KV_USAGE,
    names.PREEMPTIONS,
    names.REQUESTS,
    names.REQUEST_S,
    names.GENERATED_TOKENS,
)
_FULL_USAGE = 0.95


@dataclass(frozen=True)
class Connector:
    """What the kvstore connector of one `Replica` saved and lost during the window."""

    saved_tokens: float
    time_saved_s: float
    time_lost_s: float
    fallbacks: dict[str, float]
    dropped_saves: dict[str, float]
    # Those of the requests that ended, by where they hit or why they missed.
    prompt_tokens_by_cause: dict[str, float]


@dataclass(frozen=True)
class Replica:
    """What a replica of vLLM or SGLang did in the window. The checks read it from `Figures`."""

    name: str
    engine: Literal["vllm", "sglang"]
    pod: str
    host: str
    model: str
    group: str
    from_s: float
    span_s: float
    requests: float
    # Of the time: with any request in it; with a queue and no room for one more request; and with
    # nothing to run but requests that load.
    busy_share: float
    full_share: float
    stalled_share: float
    # Requests in it, and those that wait for room, on average.
    load: float
    queue: float
    peak_kv_usage: float
    preemptions: float
    # Summed over the requests that ended.
    queue_s: float
    prefill_s: float
    decode_s: float
    # None if vLLM does not say where its prompt tokens come from.
    prompt_tokens: float | None
    own_cache_tokens: float
    loaded_tokens: float
    generated_tokens: float
    tokens_per_step: float
    own_cache_is_on: bool
    asks_a_connector: bool
    kvstore: Connector | None

    @property
    def computed_tokens(self) -> float:
        return (self.prompt_tokens or 0) - self.own_cache_tokens - self.loaded_tokens

    @classmethod
    def of(cls, name: str, target: Target, read: Readings, start_s: float) -> Self:
        running, waiting, usage = map(read.levels, (names.RUNNING, names.WAITING, names.KV_USAGE))
        queued = waiting
        if names.WAITING_BY_REASON in read:
            queued = read.levels(names.WAITING_BY_REASON, reason="capacity")
        present = [a + b for a, b in zip(running, waiting, strict=True)]
        load = max(fmean(present), read.rise(names.REQUEST_S) / read.span_s)
        fetching = read.levels(names.FETCHING, stage="in_progress")
        # vLLM admits a prompt only if all of it fits, so long ones queue well short of 100%.
        full = [
            count > 0 and used + share(used, ran) >= _FULL_USAGE
            for count, used, ran in zip(queued, usage, running, strict=True)
        ]
        loaded_tokens, connector = (
            read.rise(names.PROMPT_TOKENS, source="external_kv_transfer"),
            None,
        )
        if names.HIT_TOKENS in read:
            # vLLM counts what was promised, and the connector what arrived.
            loaded_tokens = min(loaded_tokens, read.rise(names.HIT_TOKENS))
            connector = Connector(
                saved_tokens=read.rise(names.SAVED_TOKENS),
                time_saved_s=read.rise(names.TIME_SAVED),
                time_lost_s=read.rise(names.TIME_LOST),
                fallbacks=_by_cause(read, names.FALLBACKS),
                dropped_saves=_by_cause(read, names.DROPPED_SAVES),
                prompt_tokens_by_cause=_by_cause(read, names.TOKENS_BY_CAUSE),
            )
        is_sglang = sglang.ALL_PROMPT_TOKENS in read
        prompt_total = sglang.ALL_PROMPT_TOKENS if is_sglang else names.PROMPT_TOKENS
        queue_s, prefill_s = read.rise(names.QUEUE_S), read.rise(names.PREFILL_S)
        # SGLang does not time decode, which is the rest of a request.
        rest_s = max(read.rise(names.REQUEST_S) - queue_s - prefill_s, 0)
        return cls(
            name=name,
            engine="sglang" if is_sglang else "vllm",
            pod=target.name,
            host=target.host,
            model=", ".join(read.labels("model_name")),
            group=target.group,
            from_s=read.times[0] - start_s,
            span_s=read.span_s,
            requests=read.rise(names.REQUESTS),
            # The gauges miss requests that end between two samples, and `load` does not.
            busy_share=min(load / fmean([n for n in present if n] or [1]), 1.0),
            full_share=fmean(full),
            stalled_share=fmean([n > 0 and not r for n, r in zip(fetching, running, strict=True)]),
            load=load,
            queue=fmean(queued),
            peak_kv_usage=max(usage),
            preemptions=read.rise(names.PREEMPTIONS),
            queue_s=queue_s,
            prefill_s=prefill_s,
            decode_s=rest_s if is_sglang else read.rise(names.DECODE_S),
            prompt_tokens=read.rise(prompt_total) if prompt_total in read else None,
            own_cache_tokens=read.rise(names.PROMPT_TOKENS, source="local_cache_hit"),
            loaded_tokens=loaded_tokens,
            generated_tokens=read.rise(names.GENERATED_TOKENS),
            tokens_per_step=share(read.rise(names.STEP_TOKENS), read.rise(names.STEPS)),
            own_cache_is_on=not read.named(names.CACHE_CONFIG, enable_prefix_caching="False"),
            asks_a_connector=read.rise(names.CONNECTOR_QUERIES) > 0,
            kvstore=connector,
        )


@dataclass(frozen=True)
class Tier:
    """What all shards together did during the window. The checks read it from `Figures`."""

    shards: int
    lookup_hit_blocks: float
    lookup_miss_blocks: float
    read_bytes: float
    read_from_below_bytes: float
    # The size of the largest level over the rate of writes, on the shard where that is least.
    # None if no shard lost a block from that level.
    keeps_s: float | None

    @classmethod
    def of(cls, shards: list[Readings]) -> Self:
        keeps_s = min(map(_keeps_s, shards))
        return cls(
            shards=len(shards),
            lookup_hit_blocks=sum(each.rise(names.LOOKUP_HITS) for each in shards),
            lookup_miss_blocks=sum(each.rise(names.LOOKUP_MISSES) for each in shards),
            read_bytes=sum(each.rise(names.READ) for each in shards),
            read_from_below_bytes=sum(each.rise(names.LOWER_READ) for each in shards),
            keeps_s=keeps_s if keeps_s < math.inf else None,
        )


@dataclass(frozen=True)
class Figures:
    """The summary of a `Window` by replica, GPU and tier, on which `check_all` runs its checks."""

    window_s: float
    replicas: list[Replica]
    gpus: list[Gpu]
    tier: Tier | None
    notes: list[str]

    @classmethod
    def of(cls, window: Window) -> Self:
        def readings(prefix: str, key: Callable[[Series], K]) -> dict[K, Readings]:
            ours = (each for each in window.series if each.name.startswith(prefix))
            return {name: Readings(some) for name, some in grouped(ours, key).items()}

        times = [at for each in window.series for at in each.points] or [0.0]
        start_s, notes, replicas, gpus, shards = min(times), list(window.notes), [], [], []
        engines = readings("vllm:", lambda each: (each.target, each.labels.get("engine", "0")))
        parallel = {target for target, engine in engines if engine != "0"}
        for (target, engine), read in engines.items():
            name = f"{target.name} engine {engine}" if target in parallel else target.name
            if names.KV_USAGE not in read:
                read = Readings(
                    replace(s, name=names.KV_USAGE) if s.name == names.EARLIER_KV_USAGE else s
                    for s in read
                )
            if _usable(name, read, _ESSENTIAL, notes):
                replicas.append(Replica.of(name, target, read, start_s))
        for target, read in readings("sglang:", lambda each: each.target).items():
            if _usable(target.name, read, sglang.GAUGES, notes):
                replicas.append(Replica.of(target.name, target, sglang.as_vllm(read), start_s))
        for target, read in readings("kvstore_", lambda each: each.target).items():
            if _usable(target.name, read, (names.EVICTED, names.WRITTEN, names.CAPACITY), notes):
                shards.append(read)
        for (card, _), read in readings("DCGM_", device_of).items():
            if gpu := Gpu.of(read):
                gpus.append(gpu)
            else:
                notes.append(f"{card} is left out: it has no {either(ENGINE)}")
        return cls(
            max(times) - start_s,
            sorted(replicas, key=lambda each: each.name),
            sorted(gpus, key=lambda each: each.name),
            Tier.of(shards) if shards else None,
            notes,
        )

    def gpus_of(self, replica: Replica) -> list[Gpu]:
        """Those of its pod, or else all that may be its own: those at the same address."""
        own = [gpu for gpu in self.gpus if replica.pod in gpu.owners]
        return own or [gpu for gpu in self.gpus if gpu.host == replica.host]


def _usable(name: str, read: Readings, needed: Iterable[str], notes: list[str]) -> bool:
    if missing := [metric for metric in needed if metric not in read]:
        notes.append(f"{name} is left out: it has no {', '.join(missing)}")
    elif not read.span_s:
        notes.append(f"{name} is left out: it has one sample, so give a longer --window")
    elif falls := max(
        (
            sum(after < before for before, after in pairwise(each.points.values()))
            for each in read
            if each.name.endswith("_total")
        ),
        default=0,
    ):
        notes.append(
            f"{name}'s counters fell {falls} time(s): it restarted, "
            "or its address is a load balancer's and its figures are wrong"
        )
    return not missing and read.span_s > 0


def _by_cause(read: Readings, name: str) -> dict[str, float]:
    return {cause: n for cause in read.labels("cause") if (n := read.rise(name, cause=cause))}


def _keeps_s(shard: Readings) -> float:
    capacity_bytes, evicted = shard.levels(names.CAPACITY)[-1], shard.rise(names.EVICTED)
    for tier in shard.labels("tier"):
        tier_bytes = shard.levels(names.LOWER_CAPACITY, tier=tier)[-1] or math.inf
        if tier_bytes > capacity_bytes:
            capacity_bytes = tier_bytes
            # A lower tier evicts a segment at a time, so a window may see none go.
            evicted = shard.levels(names.LOWER_EVICTED, tier=tier)[-1]
    written_bytes = shard.rise(names.WRITTEN)
    return capacity_bytes * shard.span_s / written_bytes if evicted and written_bytes else math.inf

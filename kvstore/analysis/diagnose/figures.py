"""What each replica and the tier did in a window, from their metrics."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Self, TypeVar

from kvstore.analysis.diagnose.gpu import ENGINE, GPU_METRICS, Gpu, device_of, either
from kvstore.analysis.diagnose.series import Readings, Series, Target, Window, share

K = TypeVar("K")
V = TypeVar("V")

RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
WAITING_BY_REASON = "vllm:num_requests_waiting_by_reason"
FETCHING = "vllm:num_requests_kv_fetch_by_stage"
KV_USAGE = "vllm:kv_cache_usage_perc"  # from 0 to 1, despite its name
_EARLIER_KV_USAGE = "vllm:gpu_cache_usage_perc"
CACHE_CONFIG = "vllm:cache_config_info"
PREEMPTIONS = "vllm:num_preemptions_total"
PROMPT_TOKENS = "vllm:prompt_tokens_by_source_total"
GENERATED_TOKENS = "vllm:generation_tokens_total"
CONNECTOR_QUERIES = "vllm:external_prefix_cache_queries_total"
REQUESTS = "vllm:e2e_request_latency_seconds_count"
REQUEST_S = "vllm:e2e_request_latency_seconds_sum"
QUEUE_S = "vllm:request_queue_time_seconds_sum"
PREFILL_S = "vllm:request_prefill_time_seconds_sum"
DECODE_S = "vllm:request_decode_time_seconds_sum"
STEPS = "vllm:iteration_tokens_total_count"
STEP_TOKENS = "vllm:iteration_tokens_total_sum"

HIT_TOKENS = "vllm:kvstore_hit_tokens_total"
SAVED_TOKENS = "vllm:kvstore_saved_tokens_total"
TIME_SAVED = "vllm:kvstore_time_saved_seconds_total"
TIME_LOST = "vllm:kvstore_time_lost_seconds_total"
FALLBACKS = "vllm:kvstore_fallbacks_total"
DROPPED_SAVES = "vllm:kvstore_dropped_saves_total"

CAPACITY = "kvstore_capacity_bytes"
WRITTEN = "kvstore_written_bytes_total"
LOOKUP_HITS = "kvstore_lookup_hit_blocks_total"
LOOKUP_MISSES = "kvstore_lookup_miss_blocks_total"
EVICTED = "kvstore_evicted_blocks_total"
READ = "kvstore_read_bytes_total"
LOWER_CAPACITY = "kvstore_tier_capacity_bytes"
LOWER_EVICTED = "kvstore_tier_evicted_blocks_total"
LOWER_READ = "kvstore_tier_read_bytes_total"

METRICS = [
    _EARLIER_KV_USAGE,
    *(RUNNING, WAITING, WAITING_BY_REASON, FETCHING, KV_USAGE, CACHE_CONFIG, PREEMPTIONS),
    *(PROMPT_TOKENS, GENERATED_TOKENS, CONNECTOR_QUERIES, STEPS, STEP_TOKENS),
    *(REQUESTS, REQUEST_S, QUEUE_S, PREFILL_S, DECODE_S),
    *(HIT_TOKENS, SAVED_TOKENS, TIME_SAVED, TIME_LOST, FALLBACKS, DROPPED_SAVES),
    *(CAPACITY, WRITTEN, LOOKUP_HITS, LOOKUP_MISSES, EVICTED, READ),
    *(LOWER_CAPACITY, LOWER_EVICTED, LOWER_READ),
    *GPU_METRICS,
]
# Without one of these, a replica would pass for idle or healthy.
_ESSENTIAL = RUNNING, WAITING, KV_USAGE, PREEMPTIONS, REQUESTS, REQUEST_S, GENERATED_TOKENS
_FULL_USAGE = 0.95


@dataclass(frozen=True)
class Connector:
    """What the kvstore connector of one `Replica` saved and lost during the window."""

    saved_tokens: float
    time_saved_s: float
    time_lost_s: float
    fallbacks: dict[str, float]
    dropped_saves: dict[str, float]


@dataclass(frozen=True)
class Replica:
    """What one vLLM replica did during the window. The checks read it from `Figures`."""

    name: str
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
        running, waiting, usage = map(read.levels, (RUNNING, WAITING, KV_USAGE))
        queued = waiting
        if WAITING_BY_REASON in read:
            queued = read.levels(WAITING_BY_REASON, reason="capacity")
        present = [a + b for a, b in zip(running, waiting, strict=True)]
        load = max(fmean(present), read.rise(REQUEST_S) / read.span_s)
        fetching = read.levels(FETCHING, stage="in_progress")
        # vLLM admits a prompt only if all of it fits, so long ones queue well short of 100%.
        full = [
            count > 0 and used + share(used, ran) >= _FULL_USAGE
            for count, used, ran in zip(queued, usage, running, strict=True)
        ]
        loaded_tokens, connector = read.rise(PROMPT_TOKENS, source="external_kv_transfer"), None
        if HIT_TOKENS in read:
            # vLLM counts what was promised, and the connector what arrived.
            loaded_tokens = min(loaded_tokens, read.rise(HIT_TOKENS))
            connector = Connector(
                saved_tokens=read.rise(SAVED_TOKENS),
                time_saved_s=read.rise(TIME_SAVED),
                time_lost_s=read.rise(TIME_LOST),
                fallbacks=_by_cause(read, FALLBACKS),
                dropped_saves=_by_cause(read, DROPPED_SAVES),
            )
        return cls(
            name=name,
            pod=target.name,
            host=target.host,
            model=", ".join(read.labels("model_name")),
            group=target.group,
            from_s=read.times[0] - start_s,
            span_s=read.span_s,
            requests=read.rise(REQUESTS),
            # The gauges miss requests that end between two samples, and `load` does not.
            busy_share=min(load / fmean([n for n in present if n] or [1]), 1.0),
            full_share=fmean(full),
            stalled_share=fmean([n > 0 and not r for n, r in zip(fetching, running, strict=True)]),
            load=load,
            queue=fmean(queued),
            peak_kv_usage=max(usage),
            preemptions=read.rise(PREEMPTIONS),
            queue_s=read.rise(QUEUE_S),
            prefill_s=read.rise(PREFILL_S),
            decode_s=read.rise(DECODE_S),
            prompt_tokens=read.rise(PROMPT_TOKENS) if PROMPT_TOKENS in read else None,
            own_cache_tokens=read.rise(PROMPT_TOKENS, source="local_cache_hit"),
            loaded_tokens=loaded_tokens,
            generated_tokens=read.rise(GENERATED_TOKENS),
            tokens_per_step=share(read.rise(STEP_TOKENS), read.rise(STEPS)),
            own_cache_is_on=not read.named(CACHE_CONFIG, enable_prefix_caching="False"),
            asks_a_connector=read.rise(CONNECTOR_QUERIES) > 0,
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
            lookup_hit_blocks=sum(each.rise(LOOKUP_HITS) for each in shards),
            lookup_miss_blocks=sum(each.rise(LOOKUP_MISSES) for each in shards),
            read_bytes=sum(each.rise(READ) for each in shards),
            read_from_below_bytes=sum(each.rise(LOWER_READ) for each in shards),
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
            if KV_USAGE not in read:
                read = Readings(
                    replace(s, name=KV_USAGE) if s.name == _EARLIER_KV_USAGE else s for s in read
                )
            if _usable(name, read, _ESSENTIAL, notes):
                replicas.append(Replica.of(name, target, read, start_s))
        for target, read in readings("kvstore_", lambda each: each.target).items():
            if _usable(target.name, read, (EVICTED, WRITTEN, CAPACITY), notes):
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


def grouped(items: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _usable(name: str, read: Readings, needed: Iterable[str], notes: list[str]) -> bool:
    if missing := [metric for metric in needed if metric not in read]:
        notes.append(f"{name} is left out: it has no {', '.join(missing)}")
    elif not read.span_s:
        notes.append(f"{name} is left out: it has one sample, so give a longer --window")
    elif falls := max(
        sum(after < before for before, after in pairwise(each.points.values()))
        for each in read
        if each.name.endswith("_total")
    ):
        notes.append(
            f"{name}'s counters fell {falls} time(s): it restarted, "
            "or its address is a load balancer's and its figures are wrong"
        )
    return not missing and read.span_s > 0


def _by_cause(read: Readings, name: str) -> dict[str, float]:
    return {cause: n for cause in read.labels("cause") if (n := read.rise(name, cause=cause))}


def _keeps_s(shard: Readings) -> float:
    capacity_bytes, evicted = shard.levels(CAPACITY)[-1], shard.rise(EVICTED)
    for tier in shard.labels("tier"):
        tier_bytes = shard.levels(LOWER_CAPACITY, tier=tier)[-1] or math.inf
        if tier_bytes > capacity_bytes:
            capacity_bytes = tier_bytes
            # A lower tier evicts a segment at a time, so a window may see none go.
            evicted = shard.levels(LOWER_EVICTED, tier=tier)[-1]
    written_bytes = shard.rise(WRITTEN)
    return capacity_bytes * shard.span_s / written_bytes if evicted and written_bytes else math.inf

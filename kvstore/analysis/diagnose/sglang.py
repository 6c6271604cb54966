"""SGLang's metrics, under the names of vLLM's that say the same."""

from collections.abc import Iterator
from dataclasses import replace

from kvstore.analysis.diagnose import names
from kvstore.analysis.diagnose.series import Readings, Series, grouped

# SGLang sets these from its start. A counter appears only once it has something to count.
GAUGES = {
    "sglang:num_running_reqs": names.RUNNING,
    "sglang:num_queue_reqs": names.WAITING,
    "sglang:token_usage": names.KV_USAGE,
}
# vLLM has no counterpart of this total, which includes the cached tokens.
ALL_PROMPT_TOKENS = "sglang:prompt_tokens_total"
_COUNTERS = {
    ALL_PROMPT_TOKENS: ALL_PROMPT_TOKENS,
    "sglang:num_retracted_requests_total": names.PREEMPTIONS,
    "sglang:generation_tokens_total": names.GENERATED_TOKENS,
    "sglang:e2e_request_latency_seconds_count": names.REQUESTS,
    "sglang:e2e_request_latency_seconds_sum": names.REQUEST_S,
    "sglang:queue_time_seconds_sum": names.QUEUE_S,
}
_STAGE_S = "sglang:per_stage_req_latency_seconds_sum"
_CACHED_TOKENS = "sglang:cached_tokens_total"
_BACKED_UP_TOKENS = "sglang:backuped_tokens_total"
METRICS = [*GAUGES, *_COUNTERS, _STAGE_S, _CACHED_TOKENS, _BACKED_UP_TOKENS]

_RANKS = ("pp_rank", "tp_rank", "attn_cp_rank", "moe_ep_rank")
# SGLang has this name for any backend that it loads from a module, as it does ours.
_OUR_BACKEND = "dynamic"


def as_vllm(read: Readings) -> Readings:
    """Returns one server's metrics as one replica's, whatever its parallelism."""
    series = [each for name in METRICS for each in _of_first_ranks(read.named(name))]
    is_ours = bool(read.named(_BACKED_UP_TOKENS, storage_backend=_OUR_BACKEND))
    translated = []
    for name, vllm_name in GAUGES.items():
        # With priorities, the total has an empty one and its parts have numbers.
        totals = [each for each in series if each.name == name and not each.labels.get("priority")]
        combine = max if vllm_name == names.KV_USAGE else sum
        points = {at: combine(each.points.get(at, 0) for each in totals) for at in read.times}
        translated += [replace(each, name=vllm_name, points=points) for each in totals[:1]]
    for each in series:
        first_at = next(iter(each.points))
        points = {at: 0.0 for at in read.times if at < first_at} | each.points
        for name, labels in _counterparts(each, is_ours):
            translated.append(Series(each.target, name, each.labels | labels, points))
    zero = replace(series[0], labels={}, points=dict.fromkeys(read.times, 0.0))
    always = [*_COUNTERS.values(), *[names.HIT_TOKENS] * is_ours]
    return Readings([*translated, *(replace(zero, name=name) for name in always)])


def _of_first_ranks(series: list[Series]) -> Iterator[Series]:
    """The ranks that work on the same requests each repeat the same figures."""

    def rank(each: Series) -> list[str]:
        return [each.labels.get(name, "").zfill(8) for name in _RANKS]

    for group in grouped(series, lambda each: each.labels.get("dp_rank")).values():
        first = min(map(rank, group))
        yield from (each for each in group if rank(each) == first)


def _counterparts(series: Series, is_ours: bool) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the names and labels under which vLLM would count the same."""
    if series.name in _COUNTERS:
        yield _COUNTERS[series.name], {}
    elif series.name == _STAGE_S and series.labels.get("stage") == "prefill_forward":
        yield names.PREFILL_S, {}
    elif series.name == _BACKED_UP_TOKENS:
        yield names.SAVED_TOKENS if is_ours else names.CONNECTOR_QUERIES, {}
    elif series.name == _CACHED_TOKENS and series.labels.get("cache_source") == "storage":
        yield names.PROMPT_TOKENS, {"source": "external_kv_transfer"}
        yield names.HIT_TOKENS if is_ours else names.CONNECTOR_QUERIES, {}
    elif series.name == _CACHED_TOKENS:
        yield names.PROMPT_TOKENS, {"source": "local_cache_hit"}

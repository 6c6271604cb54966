"""Counts that travel with vLLM's own statistics, and come out in its log and on its /metrics."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvstore import TokenCause
from kvstore_vllm.settings import Settings

_TOTALS = {
    "hit_tokens": "Tokens loaded from kvstore instead of computed.",
    "loaded_bytes": "Bytes loaded from kvstore.",
    "saved_tokens": "Tokens handed to kvstore and stored there.",
    "saved_bytes": "Bytes handed to kvstore and stored there.",
    "saved_checkpoints": "Checkpoints of windows or recurrent state that kvstore stored.",
    "returned_tokens": "Of the saved tokens, those that kvstore asked for as vLLM dropped them.",
    "overwritten_tokens": "Tokens that kvstore asked for too late.",
    "pins": "Requests that asked to be kept, and whose pin has been tried.",
    "pinned_tokens": "Tokens of those requests that kvstore has pinned.",
    "unpinned_tokens": "Tokens of their prompts that it lacked, or had no room to pin.",
    "time_saved_seconds": "Estimated prefill time that loads saved, less their own time.",
    "time_lost_seconds": "Estimated time by which loads were slower than prefill.",
}
_BY_CAUSE = {
    "prompt_tokens": (
        "Prompt tokens of finished requests, by where their KV came from or why it was computed.",
        tuple(cause.label for cause in TokenCause),
    ),
    "fallbacks": (
        "Requests that computed what kvstore had or might have had.",
        (
            *("busy", "error", "evicted", "handover_late", "lookup_late"),
            *("recompute_faster", "slow", "unavailable", "unshared"),
        ),
    ),
    "ignored_hints": (
        "Hints about the keeping of a request's KV that had no effect.",
        ("malformed", "over_bound", "unsupported"),
    ),
    "dropped_saves": (
        "Saves to kvstore that ended short.",
        ("busy", "error", "evicted", "full", "staging_full", "unavailable"),
    ),
}


@dataclass
class Counts(KVConnectorStats):
    """`data` maps a name, or `name:cause`, to its increase."""

    data: dict[str, Any]

    def add(self, name: str, amount: float = 1, cause: str | None = None) -> None:
        key = f"{name}:{cause}" if cause else name
        if amount:
            self.data[key] = self.data.get(key, 0) + amount

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> "Counts":
        return Counts(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int | float]:
        return {name: round(amount, 3) for name, amount in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    """Turns the engines' `Counts` into Prometheus counters, in vLLM's API server."""

    def __init__(self, config: VllmConfig, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        self._name_replicas(config)
        self._counters: dict[tuple[int, str], Any] = {}
        for name, meaning in _TOTALS.items():
            self._register(name, meaning, {name: []}, [])
        for name, (meaning, causes) in _BY_CAUSE.items():
            self._register(name, meaning, {f"{name}:{c}": [c] for c in causes}, ["cause"])

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, amount in transfer_stats_data.items():
            self._counters[engine_idx, key].inc(amount)

    def _name_replicas(self, config: VllmConfig) -> None:
        transfer = config.kv_transfer_config
        settings = Settings.read(transfer.kv_connector_extra_config)
        info = self._gauge_cls(
            name="vllm:kvstore_replica_info",
            documentation="The name under which this engine reports to kvstore.",
            labelnames=[*self._labelnames, "replica"],
            multiprocess_mode="mostrecent",
        )
        for engine, engine_labels in self.per_engine_labelvalues.items():
            rank = f"_dp{engine}" if engine or config.parallel_config.data_parallel_size > 1 else ""
            info.labels(*engine_labels, settings.replica_name(transfer.engine_id + rank)).set(1)

    def _register(
        self, name: str, meaning: str, series: dict[str, list[str]], labels: list[str]
    ) -> None:
        counter = self._counter_cls(
            name=f"vllm:kvstore_{name}", documentation=meaning, labelnames=self._labelnames + labels
        )
        for engine, engine_labels in self.per_engine_labelvalues.items():
            for key, values in series.items():
                self._counters[engine, key] = counter.labels(*engine_labels, *values)

"""A shard's status as Prometheus metrics, and the latency of its exchanges."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvstore.base.token_causes import TokenCause
from kvstore.wire import shard_pb2 as pb

_OPERATIONS = ("lookup", "get", "put")
_BUCKETS_S = [digit * 10.0**power for power in range(-5, 1) for digit in (1, 2.5, 5)]

# Each key is a field of the status message, and the end of the metric's name.
_GAUGES = {
    "capacity_bytes": "Size of the arena.",
    "free_bytes": "Arena that holds nothing.",
    "used_bytes": "Arena taken by stored and reserved blocks, with their padding.",
    "payload_bytes": "Payload of stored blocks.",
    "reserved_bytes": "Payload of blocks that are being written.",
    "blocks": "Stored blocks.",
    "leases": "Standing leases.",
    "reservations": "Writes under way.",
    "replicas": "Replicas that report what they hold.",
    "held_blocks": "Blocks that they hold, counted once for each holder.",
    "pinned_blocks": "Blocks that are pinned, in any tier.",
    "pinned_bytes": "Payload of pinned blocks.",
    "max_pinned_bytes": "The most payload that may be pinned.",
}
_COUNTERS = {
    "lookup_hit_blocks": "Blocks that lookups found.",
    "lookup_miss_blocks": "Blocks of lookups from the first missing one on.",
    "get_hit_blocks": "Blocks delivered under a standing lease.",
    "get_miss_blocks": "Blocks asked for and not delivered.",
    "stored_blocks": "Blocks committed.",
    "duplicate_blocks": "Blocks offered that were there already.",
    "dropped_blocks": "Blocks offered that found no room.",
    "declined_blocks": "Blocks offered that were worth less than those that they would evict.",
    "refused_pin_blocks": "Stored blocks that a pin left out, because of the bound.",
    "prefetched_blocks": "Blocks fetched for a prefetch, or for a session about to return.",
    "evicted_blocks": "Blocks evicted.",
    "read_bytes": "Payload delivered.",
    "written_bytes": "Payload committed.",
    "expired_leases": "Leases taken back from stalled clients.",
    "recalled_blocks": "Blocks asked of a replica as it dropped them.",
    "aborted_reservations": "Writes whose connection closed before the commit.",
    "removed_blocks": "Blocks purged, expired or handed off.",
}
_MODEL_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts that clients have told this shard of.",
    "hit_tokens": "Prompt tokens that hit, in an engine's own cache or in the tier.",
}
_TIER_GAUGES = {
    "readable": "1 while the tier's blocks are served.",
    "writable": "1 while the tier takes writes.",
    "capacity_bytes": "The tier's bound, or 0 if it has none.",
    "used_bytes": "Size of its segments.",
    "payload_bytes": "Payload of its blocks.",
    "blocks": "Its blocks.",
    "backlog_blocks": "Blocks that wait to be written, or are being written.",
}
_TIER_COUNTERS = {
    "read_blocks": "Blocks fetched into memory.",
    "read_bytes": "Payload fetched into memory.",
    "written_blocks": "Blocks written.",
    "written_bytes": "Payload written.",
    "dropped_blocks": "Writes given up: the block left memory first, or the tier failed.",
    "over_budget_blocks": "Writes given up for the write budget.",
    "evicted_blocks": "Blocks that went with a reclaimed or expired segment.",
    "removed_blocks": "Blocks purged, expired or handed off.",
    "moved_bytes": "Payload written again by reclaims.",
    "damaged_blocks": "Blocks lost to a wrong checksum, a failed read or a missing segment.",
    "recovered_blocks": "Blocks found there, from an earlier run or another shard.",
    "io_errors": "Failed operations.",
}
_DRIVE_GAUGES = {
    "capacity_bytes": "The folder's bound.",
    "used_bytes": "What the folder takes.",
    "direct_io": "1 if the filesystem allows direct I/O.",
    "budget_bytes_per_day": "The write budget.",
    "budget_left_bytes": "What may be written now.",
}
_DRIVE_COUNTERS = {"io_errors": "Failed operations."}
_CLUSTER_GAUGES = {
    "redis_in_touch": "1 while Redis answers.",
    "handing_off": "1 while this shard may hold blocks that their owners lack.",
    "handoff_waiting_blocks": "Blocks that the hand-off has yet to look at.",
    "hot_blocks": "Blocks of this shard that have extra copies.",
}
_CLUSTER_COUNTERS = {
    "handoff_sent_blocks": "Blocks sent to other shards.",
    "handoff_sent_bytes": "Payload sent to other shards.",
    "redis_failures": "Exchanges with Redis that failed.",
}


class Metrics(Collector):
    """A shard's Prometheus collector. Each scrape turns a fresh status into metrics.

    Sessions record their latencies in its histograms, which do their own locking.
    """

    def __init__(self, status: Callable[[], pb.StatusReply]) -> None:
        self._status = status
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._seconds = Histogram(
            "kvstore_request_seconds",
            "From a request's first frame to its last reply, payload included.",
            ["operation", "transport"],
            buckets=[round(bucket_s, 6) for bucket_s in _BUCKETS_S],
            registry=self.registry,
        )

    def timers(self, transport: str) -> dict[str, Histogram]:
        return {operation: self._seconds.labels(operation, transport) for operation in _OPERATIONS}

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        # Only a shard with tenants has that label.
        label = ["tenant"] if status.tenants else []
        owners: dict[tuple[str, ...], pb.TenantStatus | pb.StatusReply] = {
            (tenant.name,): tenant for tenant in status.tenants
        } or {(): status}
        pools = {name: owner.pool for name, owner in owners.items()}
        yield from _families("kvstore", _GAUGES, _COUNTERS, label, pools)
        tiers = {(*name, tier.name): tier for name, owner in owners.items() for tier in owner.tiers}
        yield from _families("kvstore_tier", _TIER_GAUGES, _TIER_COUNTERS, [*label, "tier"], tiers)
        yield from _model_families(label, {name: each.models for name, each in owners.items()})
        if status.HasField("cluster"):
            cluster = {(): status.cluster}
            yield from _families("kvstore_cluster", _CLUSTER_GAUGES, _CLUSTER_COUNTERS, [], cluster)
            shards = len(status.cluster.live)
            yield GaugeMetricFamily("kvstore_cluster_shards", "Live shards.", shards)
        drives = {(drive.folder,): drive for tier in status.tiers for drive in tier.drives}
        yield from _families("kvstore_drive", _DRIVE_GAUGES, _DRIVE_COUNTERS, ["folder"], drives)
        yield GaugeMetricFamily("kvstore_connections", "Frame connections.", status.connections)
        yield CounterMetricFamily(
            "kvstore_refused_connections",
            "Connections ended as malformed, stalled or over the limit.",
            status.refused_connections,
        )


def _model_families(
    label: list[str], models_by_owner: Mapping[tuple[str, ...], Sequence[pb.ModelStatus]]
) -> Iterator[Metric]:
    # Two models whose names are unknown must not be one series.
    models = {
        (*owner, model.name or f"#{model.tag}"): model
        for owner, own in models_by_owner.items()
        for model in own
    }
    labels = [*label, "model"]
    yield from _families("kvstore_model", {}, _MODEL_COUNTERS, labels, models)
    space = GaugeMetricFamily(
        "kvstore_model_payload_bytes", "Payload of a model's blocks.", labels=[*labels, "tier"]
    )
    causes = CounterMetricFamily(
        "kvstore_prompt_tokens",
        "Prompt tokens that engines have accounted for, by cause.",
        labels=[*labels, "cause"],
    )
    for values, model in models.items():
        for each in model.space:
            space.add_metric([*values, each.tier], each.payload_bytes)
        for cause in TokenCause if model.tokens_by_cause else ():
            causes.add_metric([*values, cause.label], model.tokens_by_cause.get(cause.label, 0))
    yield from (space, causes)


def _families(
    prefix: str,
    gauges: dict[str, str],
    counters: dict[str, str],
    labels: list[str],
    statuses: Mapping[Any, Message],
) -> Iterator[Metric]:
    """Yields a metric for each field. The keys of `statuses` are the values of `labels`."""
    for kind, fields in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
        for field, meaning in fields.items() if statuses else ():
            family = kind(f"{prefix}_{field}", meaning, labels=labels)
            for values, status in statuses.items():
                family.add_metric(values, getattr(status, field))
            yield family

"""The five causes, in the order to rule them out. docs/monitoring.md describes them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from kvstore.analysis.diagnose.figures import Figures, Replica, Tier
from kvstore.analysis.diagnose.gpu import DRAM, NVLINK, TENSOR, Gpu, either
from kvstore.analysis.diagnose.names import PROMPT_TOKENS
from kvstore.analysis.diagnose.remedies import KINDS, in_sglangs_terms
from kvstore.analysis.diagnose.series import grouped, share
from kvstore.base.units import format_size

_IDLE_BELOW = 0.2
_PREEMPTED_FROM = 0.02  # of requests
_OFTEN = 0.1  # of requests, of prompt tokens or of the time
_UNEVEN_FROM = 4  # times the load
_PCIE_FROM_BYTES_PER_S = 2e9
_LEAST_REQUESTS = 5
# A prompt token costs a fraction of a generated one, so fewer than this hardly count.
_PREFILL_FROM_TOKENS_PER_OUTPUT = 4
_SHORT_KEEP_S = 600
_MEMORY_BOUND_FROM = 0.5  # of the active time
_TROUBLES = {
    "tier_unreachable": ("unavailable", "error"),
    "slow_tier": ("slow", "recompute_faster", "lookup_late", "handover_late", "busy"),
    "tier_too_small": ("evicted",),
    "without_tier": ("unshared",),
}
# The same for the causes of the prompt tokens that were computed.
_MISSES = {
    "tier_unreachable": ("lost_shard",),
    "slow_tier": ("late", "cheaper"),
    "tier_too_small": ("evicted",),
    "without_tier": ("unshared",),
    "blocks_removed": ("expired", "purged"),
    "no_checkpoint": ("no_checkpoint",),
}


@dataclass(frozen=True)
class Finding:
    """One problem that a `Check` found, with the evidence and remedy that the report prints."""

    kind: str
    summary: str
    # By the replica, GPU or model that it is about.
    evidence: dict[str, str]
    remedy: str


@dataclass(frozen=True)
class Check:
    """The verdict on one of the five causes, as `check_all` returns it for the report."""

    cause: str
    title: str
    # Time with no work to do, or time lost in doing it. The two have different wholes.
    scope: Literal["fleet", "workload"]
    verdict: Literal["found", "not found", "cannot tell"]
    findings: list[Finding]
    # What could not be looked at, for lack of what.
    unknown: list[str]


@dataclass(frozen=True)
class _Sign:
    """Evidence about one replica, GPU or model, which `check_all` groups into findings."""

    kind: str
    subject: str
    evidence: str


@dataclass(frozen=True)
class _Gap:
    """Data that a check needed and did not have. `check_all` lists it as unknown."""

    lacks: str
    # Whether the cause can be ruled out all the same.
    minor: bool = False


_Signs = Iterator[_Sign | _Gap]


def check_all(figures: Figures) -> list[Check]:
    checks = []
    has_sglang = any(each.engine == "sglang" for each in figures.replicas)
    for cause, title, look in _CAUSES:
        seen = list(look(figures))
        gaps = [each for each in seen if isinstance(each, _Gap)]
        kinds = grouped((each for each in seen if isinstance(each, _Sign)), lambda sign: sign.kind)
        findings = [
            Finding(
                kind,
                summary,
                {sign.subject: sign.evidence for sign in kinds[kind]},
                remedy + in_sglangs_terms(remedy) * has_sglang,
            )
            for kind, (summary, remedy) in KINDS.items()
            if kind in kinds
        ]
        ruled_out = all(gap.minor for gap in gaps)
        checks.append(
            Check(
                cause,
                title,
                "fleet" if look is _idle else "workload",
                "found" if findings else "not found" if ruled_out else "cannot tell",
                findings,
                [gap.lacks for gap in gaps],
            )
        )
    return checks


def _idle(figures: Figures) -> _Signs:
    if not figures.gpus:
        yield _Gap("No DCGM metrics, so GPUs without an engine are unseen.", bool(figures.replicas))
    if not figures.replicas:
        lacks = "No engine's metrics, so a GPU that waits for data looks like one with no work."
        yield _Gap(lacks, bool(figures.gpus))
    for each in figures.replicas:
        if each.busy_share < _IDLE_BELOW:
            yield _Sign(
                "idle_replicas",
                each.name,
                f"no request for {1 - each.busy_share:.0%} of {each.span_s:,.0f} s, "
                f"{each.requests:,.0f} served, KV cache at most {each.peak_kv_usage:.0%} used",
            )
    held_up = set()
    for each in figures.replicas:
        gpus = figures.gpus_of(each)
        if gpus and each.busy_share >= _IDLE_BELOW > max(gpu.active_share for gpu in gpus):
            held_up |= {gpu.name for gpu in gpus}
            yield _Gap(
                f"{each.name} has requests while its GPUs hardly run, so it is not idle but held "
                "up. If no cause below says by what, look at its CPU.",
                minor=True,
            )
    for gpu in figures.gpus:
        if gpu.allocated_share and gpu.active_share < _IDLE_BELOW and gpu.name not in held_up:
            facts = [f"active {gpu.active_share:.0%} of the time"]
            if gpu.allocated_share < 1:
                facts.append(f"held for {gpu.allocated_share:.0%} of the window")
            if gpu.owners:
                facts.append(f"allocated to {', '.join(gpu.owners)}")
            if gpu.memory_used_bytes is not None:
                facts.append(f"{format_size(round(gpu.memory_used_bytes))} in use")
            if gpu.card_power_w is not None:
                facts.append(f"the card draws {gpu.card_power_w:.0f} W")
            yield _Sign("idle_mig" if gpu.mig_profile else "idle_gpus", gpu.name, ", ".join(facts))


def _kv_memory(figures: Figures) -> _Signs:
    yield from _need_requests(figures)
    for each in figures.replicas:
        preempts = each.preemptions >= _PREEMPTED_FROM * max(each.requests, 1)
        if preempts or each.full_share >= _OFTEN:
            yield _Sign(
                "kv_pressure",
                each.name,
                f"{each.preemptions:,.0f} preemptions for {each.requests:,.0f} requests, KV cache "
                f"up to {each.peak_kv_usage:.0%} used, and too full for the queue "
                f"{each.full_share:.0%} of the time",
            )


def _misplaced_work(figures: Figures) -> _Signs:
    yield from _need_requests(figures)
    pools = _pools(figures.replicas).values()
    if figures.replicas and all(len(pool) == 1 for pool in pools):
        yield _Gap("No model has two replicas to compare.", bool(figures.gpus))
    if not figures.gpus:
        yield _Gap("No DCGM metrics, so free GPUs and their links are unseen.", minor=True)
    free = [gpu.name for gpu in figures.gpus if not gpu.allocated_share]
    for pool in pools:
        for each in (each for each in pool if each.queue >= 1):
            queue = f"{each.queue:.1f} of its {each.load:.1f} requests wait on average"
            least = min((other for other in pool if _overlap(each, other)), key=lambda r: r.load)
            if least.queue < 1 and least.load * _UNEVEN_FROM <= each.load:
                yield _Sign("uneven_load", each.name, f"{queue}; {least.name} has {least.load:.1f}")
            elif free:
                yield _Sign("stranded_gpus", each.name, f"{queue}; {len(free)} free, as {free[0]}")
    for owners, gpus in grouped(figures.gpus, lambda gpu: ", ".join(gpu.owners)).items():
        least_rate = min(gpu.pcie_bytes_per_s or 0 for gpu in gpus)
        if owners and len(gpus) > 1 and least_rate >= _PCIE_FROM_BYTES_PER_S:
            traffic = f"{len(gpus)} GPUs each move {least_rate / 1e9:.1f} GB/s or more each way"
            if any(gpu.nvlink_bytes_per_s is None for gpu in gpus):
                yield _Gap(f"{owners}: {traffic} over PCIe, and have no {either(NVLINK)}.")
            elif not all(gpu.nvlink_bytes_per_s for gpu in gpus):
                yield _Sign("pcie_between_gpus", owners, traffic)


def _recompute(figures: Figures) -> _Signs:
    yield from _need_requests(figures)
    troubled = set()
    for each in figures.replicas:
        for sign in _tier_trouble(each, figures.tier):
            troubled.add(each.name)
            yield sign
    # Trouble in the tier is reason enough for a replica's lack of hits.
    working = (each for each in figures.replicas if each.load and each.name not in troubled)
    for name, pool in _pools(working).items():
        for has_tier, alike in grouped(pool, _has_tier).items():
            yield from _reuse(name, alike, has_tier, figures.tier)


def _tier_trouble(replica: Replica, tier: Tier | None) -> Iterator[_Sign]:
    often = _OFTEN * max(replica.requests, 1)
    facts: dict[str, list[str]] = {kind: [] for kind in _TROUBLES | _MISSES}
    if ours := replica.kvstore:
        for kind, causes in _TROUBLES.items():
            counts = {cause: count for cause, count in ours.fallbacks.items() if cause in causes}
            if sum(counts.values()) >= often:
                facts[kind].append(
                    f"of {replica.requests:,.0f} requests, these recomputed: {_counts(counts)}"
                )
        prompt_tokens = sum(ours.prompt_tokens_by_cause.values())
        for kind, causes in _MISSES.items():
            counts = {c: n for c, n in ours.prompt_tokens_by_cause.items() if c in causes}
            if share(sum(counts.values()), prompt_tokens) >= _OFTEN:
                facts[kind].append(
                    f"of {prompt_tokens:,.0f} prompt tokens, these missed: {_counts(counts)}"
                )
        if ours.time_lost_s - ours.time_saved_s >= _OFTEN * replica.busy_share * replica.span_s > 0:
            facts["slow_tier"].append(
                f"loads lost {ours.time_lost_s:,.1f} s against recompute "
                f"and saved {ours.time_saved_s:,.1f} s"
            )
        if (full := ours.dropped_saves.get("full", 0)) >= often:
            facts["tier_too_small"].append(f"{full:,.0f} saves found no room")
        if (late := ours.dropped_saves.get("staging_full", 0)) >= often:
            facts["slow_tier"].append(f"{late:,.0f} saves were dropped as they outran the link")
    if replica.stalled_share >= _OFTEN:
        facts["slow_tier"].append(
            f"it had nothing to run but requests that load {replica.stalled_share:.0%} of the time"
        )
    if facts["slow_tier"] and tier and tier.read_from_below_bytes:
        facts["slow_tier"].append(
            f"shards served {format_size(round(tier.read_bytes))} and fetched "
            f"{format_size(round(tier.read_from_below_bytes))} from below memory"
        )
    return (_Sign(kind, replica.name, "; ".join(some)) for kind, some in facts.items() if some)


def _reuse(name: str, pool: list[Replica], has_tier: bool, tier: Tier | None) -> _Signs:
    requests = sum(each.requests for each in pool)
    prompt_tokens = sum(each.prompt_tokens or 0 for each in pool)
    computed_tokens = sum(each.computed_tokens for each in pool)
    generated_tokens = sum(each.generated_tokens for each in pool)
    if any(each.prompt_tokens is None for each in pool):
        yield _Gap(f"{name}: no {PROMPT_TOKENS}.")
        return
    if requests < _LEAST_REQUESTS:
        yield _Gap(f"{name}: {requests:.0f} requests ended, too few to judge reuse by.")
        return
    computed = share(computed_tokens, prompt_tokens)
    prefills_much = computed_tokens >= _PREFILL_FROM_TOKENS_PER_OUTPUT * generated_tokens
    if not prefills_much or computed < (0.9 if has_tier else 0.5):
        return
    evidence = (
        f"{len(pool)} replica(s) computed {computed:.0%} of {prompt_tokens:,.0f} prompt tokens "
        f"in {requests:,.0f} requests, and generated {generated_tokens:,.0f}"
    )
    if not has_tier:
        kind = "no_tier" if any(each.own_cache_is_on for each in pool) else "own_cache_off"
    elif not (tier and all(each.kvstore for each in pool)):
        kind = "low_reuse"
    elif tier.keeps_s is not None and tier.keeps_s < _SHORT_KEEP_S:
        kind = "tier_too_small"
        evidence += f"; writes fill a shard anew every {tier.keeps_s:,.0f} s"
    else:
        kind = "no_sharing"
        asked = tier.lookup_hit_blocks + tier.lookup_miss_blocks
        saved_tokens = sum(each.kvstore.saved_tokens for each in pool if each.kvstore)
        evidence += (
            f"; {saved_tokens:,.0f} tokens were saved, and the tier had "
            f"{tier.lookup_hit_blocks:,.0f} of {asked:,.0f} blocks looked up"
        )
    yield _Sign(kind, name, evidence)


def _memory_bandwidth(figures: Figures) -> _Signs:
    active = [gpu for gpu in figures.gpus if gpu.active_share >= _IDLE_BELOW]
    profiled = [gpu for gpu in active if None not in (gpu.dram_share, gpu.tensor_share)]
    if figures.gpus and not active:
        yield _Gap("No GPU was active enough to judge.")
    elif not active:
        yield _Gap("It needs DCGM's metrics.")
    elif lacking := len(active) - len(profiled):
        yield _Gap(f"{lacking} active GPU(s) lack {either(DRAM)}, or {either(TENSOR)}.")
    for gpu in profiled:
        dram, tensor = gpu.dram_share or 0, gpu.tensor_share or 0
        if dram >= max(_MEMORY_BOUND_FROM * gpu.active_share, 2 * tensor):
            yield _Sign(
                "memory_bound",
                gpu.name,
                f"active {gpu.active_share:.0%} of the time, its memory {dram:.0%} and its "
                f"tensor cores {tensor:.0%}{_batches(gpu, figures.replicas)}",
            )


def _batches(gpu: Gpu, replicas: list[Replica]) -> str:
    sizes = [each.tokens_per_step for each in replicas if each.pod in gpu.owners]
    return f"; vLLM's steps have {max(sizes):,.0f} tokens on average" if any(sizes) else ""


def _need_requests(figures: Figures) -> _Signs:
    if not figures.replicas:
        yield _Gap("It needs the metrics of vLLM or SGLang.")
    elif not any(each.load for each in figures.replicas):
        yield _Gap("No request ran.")


def _pools(replicas: Iterable[Replica]) -> dict[str, list[Replica]]:
    """Replicas that could take each other's requests."""
    return grouped(replicas, lambda r: f"{r.model} in {r.group.strip('/')}" if r.group else r.model)


def _has_tier(replica: Replica) -> bool:
    return bool(replica.kvstore or replica.asks_a_connector)


def _overlap(one: Replica, other: Replica) -> bool:
    """Whether `other` was there for most of the time that `one` was."""
    ends_s = min(each.from_s + each.span_s for each in (one, other))
    return ends_s - max(one.from_s, other.from_s) >= one.span_s / 2


def _counts(by_cause: dict[str, float]) -> str:
    return ", ".join(f"{count:,.0f} {cause}" for cause, count in by_cause.items())


_CAUSES: list[tuple[str, str, Callable[[Figures], _Signs]]] = [
    ("idle", "Allocated but idle", _idle),
    ("kv_memory", "Out of KV memory", _kv_memory),
    ("placement", "Badly placed", _misplaced_work),
    ("recompute", "Recomputing, or waiting on the tier", _recompute),
    ("memory_bandwidth", "Bound by memory bandwidth", _memory_bandwidth),
]

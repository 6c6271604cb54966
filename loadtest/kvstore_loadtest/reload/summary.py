"""From bursts to the report's figures. A burst counts where its counters put it."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from kvstore_loadtest.reload.evidence import (
    ENGINE_CACHE,
    RECOMPUTE,
    SOURCES,
    TIERS,
    UNPROVEN,
    Evidence,
)
from kvstore_loadtest.reload.rig import QUESTION_TOKENS, Settings
from kvstore_loadtest.reload.sweep import Burst

_REMEDIES = {
    RECOMPUTE: " Unless always_load is set, the connector recomputes where that is faster.",
    ENGINE_CACHE: " Name a second server, whose own cache has not seen the documents.",
    UNPROVEN: " The servers must have no other traffic, and use the shards that --tier leads to.",
}


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: list[float]) -> Self:
        return cls(*np.percentile(values, (50, 90, 99)).tolist())


@dataclass
class Cell:
    document_tokens: int
    concurrency: int
    source: str
    requests: int
    first_token_s: Percentiles
    inter_token_s: Percentiles | None
    prompt_tokens_per_s: float
    answer_tokens_per_s: float
    # Requests whose first token met the target.
    good_share: float
    goodput_per_s: float
    hit_rate: float
    evidence: Evidence
    # The rest are for one request. Only a hit beside a recompute has the last three.
    busy_s: float
    joules: float | None
    speedup: float | None = None
    busy_saved_s: float | None = None
    joules_saved: float | None = None


@dataclass(frozen=True)
class BreakEven:
    """From `tokens` on, reload's median first token is sooner at every length that was measured."""

    source: str
    concurrency: int
    # None if it is not sooner even at the longest.
    tokens: int | None
    # If false, it won at the shortest too, and the true figure is at most this.
    interpolated: bool


@dataclass(frozen=True)
class Gain:
    """What kvstore changes for a prompt that comes back, at one length and concurrency."""

    document_tokens: int
    concurrency: int
    source: str
    # The share of such prompts that the engine's own cache is assumed to serve either way.
    engine_hit_share: float
    # These three are median times to the first token. The next two weight them by that share.
    engine_cache_s: float | None
    recompute_s: float
    reload_s: float
    today_s: float
    with_tier_s: float
    busy_saved_s: float
    document_bytes: int
    requests: int

    @property
    def speedup(self) -> float:
        return self.today_s / self.with_tier_s


@dataclass(frozen=True)
class Conclusion:
    """The report's opening, in sentences that need no knowledge of flags."""

    verdict: str
    # By heading.
    points: dict[str, str]
    gain: Gain | None


@dataclass(frozen=True)
class Report:
    conclusion: Conclusion
    model: str
    settings: Settings
    facts: dict[str, str]
    energy_measured: bool
    energy_method: str
    # What the run failed to measure, and which flags would make its conclusion fuller.
    warnings: list[str]
    advice: list[str]
    break_even: list[BreakEven]
    cells: list[Cell]
    bursts: list[Burst]


def cells_of(bursts: list[Burst], target_s: float) -> list[Cell]:
    groups = defaultdict(list)
    for burst in bursts:
        groups[burst.concurrency, burst.document_tokens, SOURCES.index(burst.source)].append(burst)
    cells = {key: _cell(groups[key], target_s) for key in sorted(groups)}
    for (concurrency, length, _), cell in cells.items():
        base = cells.get((concurrency, length, SOURCES.index(RECOMPUTE)))
        if base and cell.source in (ENGINE_CACHE, *TIERS):
            cell.speedup = base.first_token_s.p50 / cell.first_token_s.p50
            cell.busy_saved_s = base.busy_s - cell.busy_s
            if base.joules is not None and cell.joules is not None:
                cell.joules_saved = base.joules - cell.joules
    return list(cells.values())


def break_even_of(cells: list[Cell]) -> list[BreakEven]:
    curves: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    for cell in cells:
        if cell.speedup and cell.source in TIERS:
            curves[cell.concurrency, TIERS.index(cell.source)][cell.document_tokens] = cell.speedup
    return [
        BreakEven(TIERS[tier], concurrency, *_crossing(speedups))
        for (concurrency, tier), speedups in sorted(curves.items())
    ]


def warnings_of(bursts: list[Burst]) -> list[str]:
    intents = Counter(burst.intent for burst in bursts)
    strays = Counter((each.intent, each.source) for each in bursts if each.intent != each.source)
    return [
        f"{count} of {intents[intent]} bursts meant for {intent} count as {source}, "
        f"which is what their counters show.{_REMEDIES.get(source, '')}"
        for (intent, source), count in strays.items()
    ] + [
        f"Reload from {tier} was not tried: that takes {flag}."
        for tier, flag in (("disk", "--empty-memory"), ("backing", "--empty-disk"))
        if tier not in intents
    ]


def _cell(bursts: list[Burst], target_s: float) -> Cell:
    first = bursts[0]
    answers = [answer for burst in bursts for answer in burst.answers]
    gaps_s = [gap_s for answer in answers for gap_s in answer.gaps_s]
    busy_s = sum(burst.busy_s for burst in bursts)
    joules = [burst.joules for burst in bursts if burst.joules is not None]
    good = sum(answer.first_token_s <= target_s for answer in answers)
    counts: Counter[str] = Counter()
    for burst in bursts:
        counts.update(vars(burst.evidence))
    seen = Evidence(**counts)
    return Cell(
        document_tokens=first.document_tokens,
        concurrency=first.concurrency,
        source=first.source,
        requests=len(answers),
        first_token_s=Percentiles.of([answer.first_token_s for answer in answers]),
        inter_token_s=Percentiles.of(gaps_s) if gaps_s else None,
        prompt_tokens_per_s=len(answers) * (first.document_tokens + QUESTION_TOKENS) / busy_s,
        answer_tokens_per_s=sum(answer.tokens for answer in answers) / busy_s,
        good_share=good / len(answers),
        goodput_per_s=good / busy_s,
        hit_rate=(seen.engine_cache_tokens + seen.external_tokens) / max(seen.prompt_tokens, 1),
        evidence=seen,
        busy_s=busy_s / len(answers),
        joules=sum(joules) / len(answers) if joules else None,
    )


def _crossing(speedups: dict[int, float]) -> tuple[int | None, bool]:
    """Between two lengths, on logarithmic axes. Never beyond those that were measured."""
    lost = max((length for length, speedup in speedups.items() if speedup <= 1), default=0)
    won = min((length for length in speedups if length > lost), default=None)
    if not (lost and won):
        return won, False
    share = math.log(speedups[lost]) / math.log(speedups[lost] / speedups[won])
    return round(lost * (won / lost) ** share), True

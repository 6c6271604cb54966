"""The diagnosis: a fleet's idleness and its workloads' waste, each against its own whole."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from kvstore import TokenCause
from kvstore.analysis.diagnose.causes import Check, check_all
from kvstore.analysis.diagnose.figures import Figures
from kvstore.analysis.diagnose.series import Window, share
from kvstore.base.printable import printable

_SHOWN_SUBJECTS = 8
_STYLES = {"found": "bold red", "not found": "green", "cannot tell": "yellow"}


@dataclass(frozen=True)
class FleetIdleness:
    """The part of a `Report` that says how much of their time replicas and GPUs were idle."""

    replicas: int
    replica_idle_share: float | None
    allocated_gpus: int
    unallocated_gpus: int
    gpu_inactive_share: float | None


@dataclass(frozen=True)
class Workload:
    """The part of a `Report` that says where the requests' time and prompt tokens went."""

    requests: int
    time_shares: dict[str, float]
    prompt_token_shares: dict[str, float]
    # Only replicas with the vLLM connector give this account. The largest cause comes first.
    prompt_token_shares_by_cause: dict[str, float]


@dataclass(frozen=True)
class Report:
    """The result of `diagnose`, which `kvstore diagnose` prints as text or JSON."""

    # The first that was found.
    cause: str | None
    fleet: FleetIdleness
    workload: Workload
    checks: list[Check]
    figures: Figures


def diagnose(window: Window) -> Report:
    figures = Figures.of(window)
    replicas, checks = figures.replicas, check_all(figures)
    held = [gpu for gpu in figures.gpus if gpu.allocated_share]
    inactive = [1 - gpu.active_share for gpu in held]
    idle = [1 - each.busy_share for each in replicas]
    fleet = FleetIdleness(
        replicas=len(replicas),
        replica_idle_share=fmean(idle, [each.span_s for each in replicas]) if idle else None,
        allocated_gpus=len(held),
        unallocated_gpus=len(figures.gpus) - len(held),
        gpu_inactive_share=fmean(inactive, [gpu.allocated_share for gpu in held]) if held else None,
    )
    by_cause: Counter[str] = Counter()
    for each in replicas:
        by_cause.update(each.kvstore.prompt_tokens_by_cause if each.kvstore else {})
    workload = Workload(
        round(sum(each.requests for each in replicas)),
        _shares(
            waiting=sum(each.queue_s for each in replicas),
            prefill=sum(each.prefill_s for each in replicas),
            decode=sum(each.decode_s for each in replicas),
        ),
        _shares(
            computed=sum(each.computed_tokens for each in replicas),
            own_cache=sum(each.own_cache_tokens for each in replicas),
            loaded=sum(each.loaded_tokens for each in replicas),
        ),
        _shares(**dict(by_cause.most_common())),
    )
    cause = next((check.cause for check in checks if check.findings), None)
    return Report(cause, fleet, workload, checks, figures)


def print_report(report: Report) -> None:
    console, figures = Console(), report.figures

    def say(text: str, indent: int = 0, style: str = "") -> None:
        console.print(Padding.indent(_plain(text, style), indent))

    first = next((check.title.lower() for check in report.checks if check.findings), None)
    unchecked = sum(check.verdict == "cannot tell" for check in report.checks)
    none = f"No cause found, and {unchecked} not ruled out" if unchecked else "No cause found"
    say(f"First cause: {first}" if first else none, style="bold")
    say(
        f"From {figures.window_s:,.0f} s of {len(figures.replicas)} replica(s), "
        f"{len(figures.gpus)} GPU(s) and {figures.tier.shards if figures.tier else 0} shard(s)."
    )
    for note in figures.notes:
        say(note, style="yellow")
    sections = {
        "fleet": ("Fleet idleness, as a share of allocated time", _fleet_lines(report.fleet)),
        "workload": (
            "Waste inside the workload, as a share of its own work",
            _workload_lines(report.workload),
        ),
    }
    for scope, (heading, lines) in sections.items():
        console.print()
        say(heading, style="bold")
        for line in lines:
            say(line, 2)
        for number, check in enumerate(report.checks, 1):
            if check.scope == scope:
                console.print()
                say(f"{number}. {check.title}: {check.verdict}", 2, _STYLES[check.verdict])
                console.print(Padding.indent(_details(check), 5), end="")


def _details(check: Check) -> Table:
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 1))
    for finding in check.findings:
        table.add_row("Finding", f"{finding.summary}.")
        for row, pair in enumerate(islice(finding.evidence.items(), _SHOWN_SUBJECTS)):
            table.add_row("" if row else "Evidence", _plain(": ".join(pair)))
        if (more := len(finding.evidence) - _SHOWN_SUBJECTS) > 0:
            table.add_row("", f"and {more} more, which --json lists")
        table.add_row("Remedy", _plain(finding.remedy))
    for lacks in check.unknown:
        table.add_row("Unknown", _plain(lacks))
    return table


def _fleet_lines(fleet: FleetIdleness) -> Iterator[str]:
    if fleet.replica_idle_share is not None:
        idle = f"{fleet.replica_idle_share:.0%}"
        yield f"{fleet.replicas} replica(s) had no request {idle} of the time."
    if fleet.gpu_inactive_share is not None:
        yield (
            f"{fleet.allocated_gpus} allocated GPU(s) ran nothing "
            f"{fleet.gpu_inactive_share:.0%} of the time."
        )
    if fleet.unallocated_gpus:
        yield f"{fleet.unallocated_gpus} GPU(s) are allocated to nobody, and are not counted."


def _workload_lines(workload: Workload) -> Iterator[str]:
    for whole, shares in (
        (f"The time of {workload.requests:,} requests", workload.time_shares),
        ("Prompt tokens", workload.prompt_token_shares),
    ):
        if shares:
            parts = (f"{value:.0%} {name.replace('_', ' ')}" for name, value in shares.items())
            yield f"{whole}: {', '.join(parts)}."
    if by_cause := workload.prompt_token_shares_by_cause:
        hits = {cause.label for cause in TokenCause if cause.is_hit}
        for heading, is_hit in (("that hit, by where", True), ("that missed, by why", False)):
            listed = ", ".join(
                f"{value:.1%} {name.replace('_', ' ')}"
                for name, value in by_cause.items()
                if (name in hits) == is_hit
            )
            yield f"Prompt tokens {heading}: {listed or 'none'}."


def _shares(**parts: float) -> dict[str, float]:
    whole = sum(parts.values())
    return {name: share(part, whole) for name, part in parts.items() if whole}


def _plain(text: str, style: str = "") -> Text:
    """Labels are anyone's text, and may hold markup or a terminal's escapes."""
    return Text(printable(text), style, overflow="fold")

"""The report's charts, as SVG: a panel for each concurrency, and a line for each source."""

import io
import warnings
from collections.abc import Callable

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator

from kvstore_loadtest.reload.summary import Cell, Report

# Told apart by colour-blind eyes too.
_STYLES = {
    "recompute": ("#d55e00", "s"),
    "engine cache": ("#555555", "x"),
    "memory": ("#0072b2", "o"),
    "disk": ("#009e73", "^"),
    "backing": ("#cc79a7", "D"),
}
# Text stays text, and a $ in a model's name starts no formula.
_TEXT = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "kvstore"}
_TITLE_CHARACTERS = 70
_COLUMNS = 3


def charts(report: Report) -> dict[str, str]:
    """By caption."""
    target = f"{report.settings.target_s:g} s"
    return {
        f"First token: the median, shaded up to the 99th percentile. The dots mark {target}.": (
            first_token_chart(report)
        ),
        "Prompt tokens served for each second that the server was busy.": _chart(
            report, "Prompt tokens/s", lambda cell: cell.prompt_tokens_per_s
        ),
        f"Goodput: requests whose first token came within {target}, for each busy second.": _chart(
            report, "Good requests/s", lambda cell: cell.goodput_per_s, log=False
        ),
        "The server's busy time for each request, answer included.": _chart(
            report, "Busy seconds", lambda cell: cell.busy_s, log=False
        ),
    }


def first_token_chart(report: Report) -> str:
    return _chart(
        report,
        "Seconds to the first token",
        lambda cell: cell.first_token_s.p50,
        tail=lambda cell: cell.first_token_s.p99,
    )


@rc_context(_TEXT)  # type: ignore[arg-type]
def _chart(
    report: Report,
    label: str,
    value: Callable[[Cell], float],
    tail: Callable[[Cell], float] | None = None,
    log: bool = True,
) -> str:
    levels, lengths = report.settings.concurrency, report.settings.lengths
    rows = -(-len(levels) // _COLUMNS)
    figure = Figure(figsize=(9, 0.8 + 2.8 * rows), layout="constrained")
    panels = figure.subplots(rows, min(len(levels), _COLUMNS), sharey=True, squeeze=False)
    lines = {}
    for axes, level in zip(panels.flat, levels, strict=False):
        for source, (colour, marker) in _STYLES.items():
            if cells := [c for c in report.cells if (c.concurrency, c.source) == (level, source)]:
                x, y = [cell.document_tokens for cell in cells], list(map(value, cells))
                [lines[source]] = axes.plot(x, y, color=colour, marker=marker, markersize=4)
                if tail:
                    axes.fill_between(x, y, list(map(tail, cells)), color=colour, alpha=0.15, lw=0)
        if tail:
            axes.axhline(report.settings.target_s, color="grey", linestyle=":", linewidth=1)
        axes.set(xscale="log", xlabel="Document tokens", title=f"{level} at once")
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.xaxis.set_minor_locator(NullLocator())
        if log and lines:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=30))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.grid(alpha=0.3)
    for spare in panels.flat[len(levels) :]:
        spare.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel(label)
        if not log:
            axes.set_ylim(bottom=0)
    # XML has no way to write most of what cannot be printed.
    title = "".join(filter(str.isprintable, report.model))[:_TITLE_CHARACTERS]
    figure.suptitle(title, fontsize="medium")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=5, frameon=False)
    with io.StringIO() as svg, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has its own fonts
        figure.savefig(svg, format="svg", metadata={"Date": None})
        return svg.getvalue()

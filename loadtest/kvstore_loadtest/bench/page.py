"""Writes the comparison into a Markdown page, between two marks, and its chart beside that."""

from pathlib import Path

from kvstore.base.units import format_size
from kvstore_loadtest.bench import Report, comparison

START, END = "<!-- kvstore bench writes from here -->", "<!-- to here -->"
CHART = "peers.svg"
_COLOURS = {"kvstore": "#0072b2", "LMCache": "#e69f00", "Mooncake": "#009e73", "Redis": "#999999"}


def around_marks(page: Path) -> tuple[str, str]:
    before, _, rest = page.read_text("utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs a line {START} and then a line {END}")
    return before, after


def write_page(report: Report, page: Path) -> None:
    before, after = around_marks(page)
    _draw(report, page.with_name(CHART))
    peers = "".join(f", {name} {version}" for name, version in report.peer_versions.items())
    parts = [
        f"{report.machine}{peers}. A pass moves {format_size(report.working_set_bytes)}.",
        f"![Gets in GB/s, for each store]({CHART})",
    ]
    for make in (comparison.leads, comparison.rates, comparison.cpu_times, comparison.streams):
        title, header, rows = make(report)
        lines = (f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
        parts += [f"{title}:", "\n".join(lines)] if rows else []
    page.write_text("\n\n".join([before + START, *parts, END + after]), "utf-8")


def _draw(report: Report, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    cases = comparison.cases(report)
    columns = len({row.block_bytes for row in report.throughput})
    rows = len(cases) // columns
    figure = Figure(figsize=(2 + 2.6 * columns, 0.4 + 2.4 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for axes, (title, case) in zip(panels.flat, cases.items(), strict=True):
        rates = {
            n: case[s].get_gb_per_s for s, n in reversed(comparison.NAMES.items()) if s in case
        }
        colours = [_COLOURS[name.partition(",")[0]] for name in rates]
        bars = axes.barh(list(rates), list(rates.values()), color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize="small")
        axes.set_title(title, fontsize="medium")
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Gets in GB/s, by clients and block size", fontsize="medium")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvstore"}):
        figure.savefig(path, metadata={"Date": None})

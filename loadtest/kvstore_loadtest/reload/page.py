"""The report as one HTML file, as JSON, and as a table for the terminal."""

import json
from base64 import b64encode
from dataclasses import asdict
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvstore.base.printable import printable
from kvstore.base.units import format_size
from kvstore_loadtest.reload.charts import charts
from kvstore_loadtest.reload.conclusion import figure
from kvstore_loadtest.reload.evidence import ENGINE_CACHE, RECOMPUTE, TIERS
from kvstore_loadtest.reload.rig import QUESTION_TOKENS
from kvstore_loadtest.reload.summary import BreakEven, Report


def write_report(report: Report, page: Path) -> None:
    """The JSON goes beside the page, and first: it is all that was measured."""
    page.with_suffix(".json").write_text(json.dumps(asdict(report), indent=2) + "\n")
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": figure, "size": format_size, "verdict": _verdict}
    html = templates.get_template("page.html").render(
        report=report,
        settings=report.settings,
        question_tokens=QUESTION_TOKENS,
        proven=(RECOMPUTE, ENGINE_CACHE, *TIERS),
        charts={text: b64encode(svg.encode()).decode() for text, svg in charts(report).items()},
    )
    page.write_text(html, "utf-8", "replace")


def print_report(report: Report) -> None:
    names = ("Tokens", "At once", "Source", "First token", "p99", "Speed-up", "Hits", "Good/s")
    columns = (Column(name, justify="right") for name in names)
    table = Table(*columns, box=box.SIMPLE, show_edge=False, collapse_padding=True)
    for cell in report.cells:
        table.add_row(
            *(f"{cell.document_tokens:,}", str(cell.concurrency), cell.source),
            *(figure(cell.first_token_s.p50, " s"), figure(cell.first_token_s.p99, " s")),
            *(figure(cell.speedup, "x"), f"{cell.hit_rate:.0%}", figure(cell.goodput_per_s)),
        )
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(report.conclusion.verdict, style="bold", end="\n\n")
    for heading, text in report.conclusion.points.items():
        console.print(printable(f"{heading}: {text}"))
    console.print()
    console.print(table)
    for each in report.break_even:
        console.print(f"Break-even, {each.source}, {each.concurrency} at once: {_verdict(each)}")
    for sentence in (*report.warnings, *report.advice):
        console.print(sentence)


def _verdict(even: BreakEven) -> str:
    if even.tokens is None:
        return "none: recompute wins at the longest"
    return (
        f"about {even.tokens:,} tokens" if even.interpolated else f"{even.tokens:,} tokens or less"
    )

"""A figure of ours beside another from the same run, and the table of such pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from kvstore.local import LocalError


@dataclass(frozen=True)
class Row:
    """Medians over rounds. Each round's ratio is of the two measurements of that round."""

    what: str
    unit: str
    ours: float
    beside: str
    theirs: float
    ratio: float
    ratio_range: tuple[float, float]


@dataclass(frozen=True)
class Report:
    setting: str
    rows: list[Row]


def row_of(
    what: str, unit: str, ours: Sequence[float], beside: str, theirs: Sequence[float]
) -> Row:
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    spread = min(ratios), max(ratios)
    return Row(what, unit, median(ours), beside, median(theirs), median(ratios), spread)


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise LocalError(f"the benchmark is void: {otherwise}")


def print_report(report: Report) -> None:
    table = Table("", "kvstore", "Beside", "", "Ratio", "Range", box=box.SIMPLE)
    for row in report.rows:
        ours, theirs = (
            f"{figure:,.{0 if figure >= 1000 else 3}f} {row.unit}"
            for figure in (row.ours, row.theirs)
        )
        spread = "{:.3g} to {:.3g}".format(*row.ratio_range)
        table.add_row(row.what, ours, row.beside, theirs, f"{row.ratio:.3g}", spread)
    console = Console(markup=False)
    console.print(f"{report.setting}. Ratios are kvstore's to the other.")
    console.print(table)

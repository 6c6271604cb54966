"""Hit rate against tier size, as a picture."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from kvstore.base.units import format_size

if TYPE_CHECKING:
    from kvstore.analysis.forecast.curves import Forecast

_SHARES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_SUFFIXES = (".svg", ".png", ".pdf")


def check_target(path: Path) -> None:
    """Before the runs, which take a while."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"a plot's name ends in {', '.join(_SUFFIXES)}, and {path} does not")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent} for the plot")
    if not find_spec("matplotlib"):
        raise ValueError("a plot needs matplotlib: install the `plot` extra, or that package")


def sizes_to_try(distinct_blocks: int, chosen_blocks: int) -> list[int]:
    return sorted({chosen_blocks, *(round(share * distinct_blocks) for share in _SHARES)} - {0})


def draw(
    curves: dict[str, dict[int, float]], chosen_blocks: int, block_bytes: int, path: Path
) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, rates in curves.items():
        style = {"color": "grey", "linestyle": "--"} if name == "optimum" else {"marker": "."}
        axes.plot(list(rates), list(rates.values()), label=name, **style)  # type: ignore[arg-type]
    if chosen_blocks:
        axes.axvline(chosen_blocks, color="black", linewidth=0.6)
    axes.set(xscale="log", xlabel="Tier size in blocks", ylabel="Token hit rate", ylim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    in_bytes = axes.twiny()
    in_bytes.set(xscale="log", xlim=[blocks * block_bytes for blocks in axes.get_xlim()])
    in_bytes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def draw_forecast(forecast: "Forecast", path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, name, points, real_bytes in (
        (left, "Memory", forecast.memory, forecast.memory_bytes),
        (right, "Disk", forecast.disk, forecast.disk_bytes),
    ):
        sizes = [point.bytes for point in points]
        axes.plot(sizes, [point.hit_rate for point in points], marker="o", label="forecast")
        if real_bytes:
            axes.plot(real_bytes, forecast.measured_hit_rate, "kx", markersize=9, label="measured")
        axes.set(xscale="log", xlabel=name, ylim=(0, 1))
        axes.set_xticks(sizes, map(format_size, sizes))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    left.set_ylabel("Token hit rate")
    left.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    left.legend()
    figure.savefig(path)

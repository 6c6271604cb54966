"""What a plan rests on: accelerators, and assumptions. docs/planning.md has their sources."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

from kvstore.base.units import parse_duration, parse_size

GIB = 1 << 30
OWN, MEASURED = "own", "measured"


@dataclass(frozen=True)
class Figures:
    """The hardware figures and assumptions that `make_plan` works from.

    `--assume` sets any of them. The end of a field's name says how its value is written.
    """

    # One device. Arithmetic is dense and in 16 bits, and a 0 is unknown.
    tflops: float = 0
    fp8_tflops: float = 0
    memory_bytes: int = 0
    memory_bytes_per_s: float = 0
    watts: float = 0
    usd_per_hour: float = 0
    # How much of a peak is reached or used.
    compute_share: float = 0.5
    bandwidth_share: float = 0.8
    memory_share: float = 0.9
    link_share: float = 0.8
    tier_share: float = 0.75
    # The lookup and a get's round trips.
    latency_s: float = 0.002
    # What one device of a replica loads over TCP, which takes a core's time for each byte.
    tcp_bytes_per_s: float = 2.5e9
    # The most that one shard has or moves.
    shard_memory_bytes: int = 512 * GIB
    shard_nvme_bytes: int = 28 << 40
    shard_bytes_per_s: float = 4e9
    shard_nvme_bytes_per_s: float = 2e9
    drive_writes_per_day: float = 3
    # A shard's cores and network port, then what it stores on.
    shard_watts: float = 100
    shard_usd_per_month: float = 200
    memory_watts_per_gib: float = 0.15
    memory_usd_per_gib_month: float = 3
    nvme_watts_per_tib: float = 3
    nvme_usd_per_tib_month: float = 50


ACCELERATORS = {
    "h100": Figures(989, 1978, 80 * GIB, 3.35e12, 700, 3),
    "h200": Figures(989, 1978, 141 * GIB, 4.8e12, 700, 4),
    "b200": Figures(2250, 4500, 180 * GIB, 8e12, 1000, 6),
    "mi355x": Figures(2500, 5000, 288 * GIB, 8e12, 1400, 6),
    "ironwood": Figures(2307, 4614, 192 * GIB, 7.38e12, 1000, 6),
    "trainium3": Figures(671, 2517, 144 * GIB, 4.9e12, 700, 3),
}
# MIG's profiles as sevenths of the arithmetic and eighths of the memory, and eighths in GB.
_MIG_SHAPES = ((1, 1), (1, 2), (2, 2), (3, 4), (4, 4), (7, 8))
_MIG_GB = {
    "h100": {1: 10, 2: 20, 4: 40, 8: 80},
    "h200": {1: 18, 2: 35, 4: 71, 8: 141},
    "b200": {1: 23, 2: 45, 4: 90, 8: 180},
}
_RATE = re.compile(r"(.*?)((?i:bits?|be)|b|B)(?i:/s|ps)?")


def parse_rate(text: str) -> float:
    """In bytes a second. As on data sheets, b is a bit and B a byte."""
    try:
        if match := _RATE.fullmatch(text.strip()):
            return parse_size(match[1]) / (1 if match[2] == "B" else 8)
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a rate: write bits like 100Gb/s, or bytes like 12.5GB/s")


def find_figures(accelerator: str, assumed: Iterable[str] = ()) -> Figures:
    """`assumed` are NAME=VALUE."""
    figures = Figures() if accelerator in (OWN, MEASURED) else _listed(accelerator)
    for each in assumed:
        name, _, text = each.partition("=")
        name = name.strip().lower().replace("-", "_")
        if name not in (names := [field.name for field in fields(Figures)]):
            raise ValueError(
                f"--assume takes NAME=VALUE, and {name!r} is none of {', '.join(names)}"
            )
        try:
            figures = replace(figures, **{name: _parse(name, text)})  # type: ignore[arg-type]
        except ValueError as error:
            raise ValueError(f"--assume {name}: {error}") from None
    if accelerator == OWN and not (
        figures.tflops and figures.memory_bytes and figures.memory_bytes_per_s
    ):
        raise ValueError(
            "your own accelerator needs three figures, like --assume tflops=362 "
            "--assume memory_bytes=48GiB --assume memory_bytes_per_s=864GB/s"
        )
    return figures


def _listed(accelerator: str) -> Figures:
    name, colon, profile = accelerator.partition(":")
    if name not in ACCELERATORS or (colon and name not in _MIG_GB):
        known = ", ".join([*ACCELERATORS, OWN, MEASURED])
        raise ValueError(f"{accelerator!r} is none of {known}, nor a MIG slice like h100:3g.40gb")
    whole = ACCELERATORS[name]
    if not colon:
        return whole
    shapes = {f"{shape[0]}g.{_MIG_GB[name][shape[1]]}gb": shape for shape in _MIG_SHAPES}
    if profile not in shapes:
        raise ValueError(f"{name} has no MIG profile {profile!r}, only {', '.join(shapes)}")
    compute, memory = shapes[profile][0] / 7, shapes[profile][1] / 8
    # It costs what it keeps from other slices.
    share = max(compute, memory)
    return Figures(
        whole.tflops * compute,
        whole.fp8_tflops * compute,
        int(whole.memory_bytes * memory),
        whole.memory_bytes_per_s * memory,
        whole.watts * share,
        whole.usd_per_hour * share,
    )


def _parse(name: str, text: str) -> float:
    if name.endswith("_bytes"):
        return 0 if name == "shard_nvme_bytes" and text.strip() == "0" else parse_size(text)
    if name.endswith("_bytes_per_s"):
        return parse_rate(text)
    if name.endswith("_s"):
        return parse_duration(text)
    least = 0 if "usd" in name or "watts" in name else 0.001
    most = 1 if name.endswith("_share") else 1e9
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise ValueError(f"{text!r} is not a number from {least} to {most:,.0f}")
    return value

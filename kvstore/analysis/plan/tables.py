"""A plan as people read it."""

from collections.abc import Iterable
from dataclasses import asdict

import yaml
from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvstore.analysis.plan.caches import Layers
from kvstore.analysis.plan.report import NO_GAIN, Plan
from kvstore.base.limits import MAX_SHARDS
from kvstore.base.printable import printable
from kvstore.base.units import format_size


def helm_yaml(plan: Plan) -> str:
    if plan.first_token.speedup <= 1:
        raise ValueError(f"{NO_GAIN} It needs a faster --link, --rdma or longer prompts")
    if plan.helm is None:
        raise ValueError(
            f"this takes {plan.tier.shards:,} shards, and a cluster has at most {MAX_SHARDS}: "
            "split the load, and plan each part"
        )
    return yaml.safe_dump(plan.helm, sort_keys=False)


def print_plan(plan: Plan) -> None:
    console = Console(markup=False, emoji=False, highlight=False)

    def show(title: str, columns: str, rows: Iterable[Iterable[str]]) -> None:
        names = (Column(name, justify="right") for name in columns.split("|") if name)
        table = Table(Column(title), *names, box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*row)
        console.print("", table)

    model, layout, speeds = plan.replica.model, plan.replica.layout, plan.replica.speeds
    checkpoints = f", and {format_size(plan.checkpoint_bytes)} a checkpoint" * model.is_hybrid
    console.print(plan.objection or _gain(plan), end="\n\n")
    console.print(
        f"{printable(plan.model)}: {plan.kv_bytes_per_token:,} bytes of KV a token{checkpoints}\n"
        f"Layers: {', '.join(map(_layers, model.layers))}.\n"
        f"{_count(model.parameters)} parameters, "
        f"{_count(model.active_parameters)} active, in {format_size(model.weight_bytes)}.\n"
        f"A replica is {layout.devices} x {plan.accelerator}, with room for "
        f"{layout.kv_room_tokens:,} tokens of KV."
    )
    steps = [("Prefill", plan.prefill), *((f"Decode, batch {s.batch:,}", s) for s in plan.decode)]
    show(
        f"Roofline at {plan.tokens:,} tokens",
        f"Step|Tokens/s|FLOP/byte\n(ridge {plan.ridge_flops_per_byte:,.0f})|Bound by",
        (
            (name, _time(s.seconds), f"{s.tokens_per_s:,.0f}", f"{s.flops_per_byte:,.1f}", s.bound)
            for name, s in steps
        ),
    )
    show(
        "First token of",
        f"KV|Recompute|Reload by {plan.transport}\nat {_rate(speeds.link_bytes_per_s)}"
        "|Sooner|Break-even\nbandwidth",
        (
            (
                f"{each.tokens:,}",
                format_size(plan.replica.stored_bytes(each.tokens)),
                _time(each.recompute_s),
                _time(each.reload_s),
                f"{each.speedup:.1f}x",
                _rate(each.break_even_bytes_per_s) if each.break_even_bytes_per_s else "none",
            )
            for each in sorted([plan.first_token, *plan.other_lengths], key=lambda e: e.tokens)
        ),
    )
    if plan.check:
        show(
            "Measured at",
            "Recompute|Predicted|Error|Reload|Predicted|Error",
            (
                (
                    f"{c.tokens:,}" + " (fit)" * (c.tokens == plan.tokens),
                    *_beside(c.recompute_s, c.predicted_recompute_s, c.recompute_error),
                    *_beside(c.reload_s, c.predicted_reload_s, c.reload_error),
                )
                for c in plan.check
            ),
        )
    if plan.first_token.speedup > 1:
        title = f"A tier for {plan.demand.requests_per_s:.4g} requests a second"
        show(title, " ", _tier_rows(plan))
    assumed = (_assumed(name, value) for name, value in asdict(plan.assumptions).items() if value)
    if plan.helm:
        console.print(f"\nHelm values:\n{helm_yaml(plan)}", end="")
    console.print(f"\nAssumed (change any with --assume): {' '.join(assumed)}")
    for note in plan.notes:
        if note != plan.objection:
            console.print(f"\n{note}")


def _gain(plan: Plan) -> str:
    return (
        f"Reload gives the first token {plan.first_token.speedup:.1f} times sooner, and a tier of "
        f"{plan.tier.shards:,} shard(s) frees {plan.saved.devices:,.1f} devices."
    )


def _layers(layers: Layers) -> str:
    details = []
    if layers.attention in ("sliding", "chunked"):
        details.append(f"{layers.attention} {layers.window_tokens:,}")
    if layers.entry_tokens > 1:
        details.append(f"compressed {layers.entry_tokens}x")
    if layers.chosen_tokens:
        details.append(f"sparse {layers.chosen_tokens:,}")
    if not layers.kv_bytes:
        details.append("shared KV")
    return f"{layers.layers} {layers.name}" + f" ({', '.join(details)})" * bool(details)


def _tier_rows(plan: Plan) -> list[tuple[str, str]]:
    demand, tier, saved = plan.demand, plan.tier, plan.saved
    rows = [("Token hit rate", f"{demand.token_hit_rate:.1%}")]
    if simulated := plan.simulated:
        rows += [
            ("  simulated as built", f"{simulated.planned:.1%}"),
            (
                "  with no tier, and no limit",
                f"{simulated.without_tier:.1%}, {simulated.unlimited:.1%}",
            ),
        ]
    unknown = "not known"
    watts = unknown if saved.watts is None else f"{saved.watts:,.0f} W"
    usd = unknown if saved.usd_per_month is None else f"${saved.usd_per_month:,.0f}"
    return [
        *rows,
        ("KV to hold", format_size(demand.capacity_bytes)),
        ("Reads, writes", f"{_rate(demand.read_bytes_per_s)}, {_rate(demand.write_bytes_per_s)}"),
        (f"Shards, set by {tier.limited_by}", f"{tier.shards:,}"),
        ("Memory of each", format_size(tier.shard_memory_bytes)),
        ("NVMe of each", format_size(tier.shard_nvme_bytes) if tier.shard_nvme_bytes else "none"),
        ("Network of each", f"{tier.network_bytes_per_s * 8e-9 / tier.shards:,.1f} Gb/s"),
        ("Devices freed", f"{saved.devices:,.1f}"),
        ("Power of the tier, and of those", f"{tier.watts:,.0f} W, {watts}"),
        ("A month of the tier, and of those", f"${tier.usd_per_month:,.0f}, {usd}"),
    ]


def _beside(measured_s: float, predicted_s: float, error: float) -> tuple[str, ...]:
    return _time(measured_s), _time(predicted_s), f"{error:+.0%}"


def _assumed(name: str, value: float) -> str:
    """As --assume would take it."""
    if name.endswith("_bytes"):
        return f"{name}={format_size(int(value))}".replace(" ", "")
    return f"{name}={value / 1e9:g}GB/s" if name.endswith("_bytes_per_s") else f"{name}={value:g}"


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:,.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _rate(bytes_per_s: float) -> str:
    return (
        f"{bytes_per_s / 1e9:,.2f} GB/s" if bytes_per_s >= 1e8 else f"{bytes_per_s / 1e6:.3g} MB/s"
    )

"""Puts a plan together from what was asked."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from kvstore.analysis.plan.config import Config, find_config
from kvstore.analysis.plan.demand import Demand, Replay, stated_demand, target_hit_rate, trace_rate
from kvstore.analysis.plan.figures import Figures, find_figures
from kvstore.analysis.plan.known import FAMILIES
from kvstore.analysis.plan.measured import BLOCK_TOKENS, Comparison, Measurement, calibrate, compare
from kvstore.analysis.plan.model import Model, read_model
from kvstore.analysis.plan.roofline import Replica, Step, Times, lay_out, rated_speeds
from kvstore.analysis.plan.sizing import HOURS_PER_MONTH, Tier, size_tier
from kvstore.analysis.trace import Request, find_block_tokens, fits_block_tokens, read_trace
from kvstore.base.limits import MAX_CONNECTIONS, MAX_SHARDS
from kvstore.base.units import format_size

_TOKENS, _TIMED_TOKENS = 8192, 2048
_LINK_BYTES_PER_S = 100e9 / 8
_REQUESTS_PER_S, _HIT_RATE = 10.0, 0.5
_OTHER_LENGTHS = (1 / 4, 1 / 2, 2, 4)
# From "How far a cluster scales" in docs/cluster.md.
_MOST_REQUESTS_PER_S = 1800
NO_GAIN = "This would not pay. Reload is slower than recompute here, so a tier saves nothing."
NO_PROFIT = (
    "This would not pay. At these prices the tier costs more than the devices that it frees."
)
NO_HITS = "This would not pay. The tier would add no hits to this traffic."
_MOST_LISTED_CHARACTERS = 400


@dataclass(frozen=True)
class Question:
    """The options that `kvstore plan` passes to `make_plan`, which fills in those that are None."""

    model: str
    accelerator: str = "h100"
    devices: int | None = None
    kv_value_bytes: int | None = None
    link_bytes_per_s: float | None = None
    tokens: int | None = None
    requests_per_s: float | None = None
    hit_rate: float | None = None
    keep_s: float = 300
    trace: Path | None = None
    replicas: int = 0
    block_tokens: int | None = None
    copies: int = 1
    assumed: tuple[str, ...] = ()
    check: bool = False
    rdma: bool = False


class Machine(Protocol):
    """The local machine, which `make_plan` measures when it is named as the accelerator."""

    memory_bytes: int
    # Unless the model runs in its own dtype.
    value_bytes: int | None

    def measure(self, model: str, lengths: list[int]) -> Measurement: ...


@dataclass(frozen=True)
class Savings:
    """What recompute would have cost, as part of a `Plan`. A figure is None if it is unknown."""

    devices: float
    watts: float | None
    usd_per_month: float | None


@dataclass(frozen=True)
class Simulated:
    """The token hit rates that the simulator found on the trace, as part of a `Plan`."""

    without_tier: float
    planned: float
    unlimited: float
    # The simulator counts in whole blocks. These are the sizes that it gave a block and a
    # checkpoint, which is 0 for a dense model.
    block_bytes: int
    checkpoint_bytes: int


@dataclass(frozen=True)
class Plan:
    """The answer that `make_plan` returns, and that `kvstore plan` prints as tables or JSON."""

    model: str
    config_source: str
    kv_bytes_per_token: int
    # Of one prompt of `tokens`. It is 0 for a dense model.
    checkpoint_bytes: int
    block_tokens: int
    tokens: int
    accelerator: str
    transport: str
    replica: Replica
    prefill: Step
    # For one sequence, and for as many as fit.
    decode: list[Step]
    # The arithmetic for each byte of memory traffic past which a step is bound by compute.
    ridge_flops_per_byte: float
    first_token: Times
    other_lengths: list[Times]
    check: list[Comparison]
    demand: Demand
    simulated: Simulated | None
    tier: Tier
    saved: Savings
    # Why a tier would not pay, if it would not.
    objection: str | None
    # None where reload is slower than recompute, or one cluster cannot have that many shards.
    helm: dict[str, Any] | None
    assumptions: Figures
    notes: list[str]


def make_plan(asked: Question, machine: Machine | None = None) -> Plan:
    figures = find_figures(asked.accelerator, asked.assumed)
    value_bytes = machine.value_bytes if machine else None
    try:
        config = find_config(asked.model)
        model = read_model(config, asked.kv_value_bytes or value_bytes, value_bytes)
    except (OSError, ValueError) as error:
        raise ValueError(f"the model {asked.model!r}: {error}") from None

    trace: list[Request] = []
    # A recurrent model's block can be longer than the usual prompt, which then could not hit.
    rate, usual_tokens = asked.requests_per_s, _TOKENS * (1 + 2 * model.block_tokens(1) // _TOKENS)
    if asked.trace:
        trace = read_trace(asked.trace)
        times_s = [request.at_s for request in trace]
        if asked.block_tokens:
            _check_blocks(trace, asked.block_tokens)
        rate = rate or trace_rate(times_s)
        usual_tokens = max(sum(request.tokens for request in trace) // len(trace), 2)
    usual_tokens = _TIMED_TOKENS if machine else usual_tokens
    tokens = asked.tokens or min(usual_tokens, model.context_tokens or usual_tokens)

    if machine:
        figures = replace(figures, memory_bytes=figures.memory_bytes or machine.memory_bytes)
        figures = replace(figures, compute_share=0, bandwidth_share=0, latency_s=0)
        name, tokens, replica, check = _on_this_machine(asked, machine, model, figures, tokens)
    else:
        # Slices of a GPU do not work together.
        layout = lay_out(model, figures, tokens, 1 if ":" in asked.accelerator else asked.devices)
        link = (asked.link_bytes_per_s or _LINK_BYTES_PER_S) * figures.link_share
        replica = Replica(model, layout, rated_speeds(model, figures, layout.devices, link))
        name, check = asked.accelerator, []

    notes = list(_model_notes(replica, config, tokens))
    tcp_bytes_per_s = replica.layout.devices * figures.tcp_bytes_per_s
    if asked.rdma:
        notes.append(
            "RDMA is assumed, which kvstore has not been run on. Add the chart's "
            "examples/rdma.yaml to these values, for its images and devices."
        )
    elif tcp_bytes_per_s < replica.speeds.link_bytes_per_s:
        replica = replace(replica, speeds=replace(replica.speeds, link_bytes_per_s=tcp_bytes_per_s))
        notes.append(
            f"The Helm values use TCP, which limits a replica to {tcp_bytes_per_s / 1e9:g} GB/s. "
            "Give --rdma to plan for the whole link."
        )

    rate = rate or _REQUESTS_PER_S
    if trace:
        demand, tier, simulated = _size_for_trace(asked, replica, figures, tokens, trace, rate)
    else:
        hit_rate = _HIT_RATE if asked.hit_rate is None else asked.hit_rate
        demand, simulated = stated_demand(replica, tokens, rate, hit_rate, asked.keep_s), None
        tier = _size(asked, replica, figures, tokens, demand)
    times, per_s = replica.times(tokens), replica.speeds.per_s
    devices = demand.freed_replicas * replica.layout.devices if times.speedup > 1 else 0
    saved = Savings(
        devices,
        devices * figures.watts if figures.watts else None,
        devices * figures.usd_per_hour * HOURS_PER_MONTH if figures.usd_per_hour else None,
    )
    is_sized = tier.shards <= MAX_SHARDS and times.speedup > 1
    plan = Plan(
        model=asked.model,
        config_source=config.source,
        kv_bytes_per_token=model.kv_bytes_per_token,
        checkpoint_bytes=replica.checkpoint_bytes(replica.reusable_tokens(tokens - 1)),
        block_tokens=replica.block_tokens,
        tokens=tokens,
        accelerator=name,
        transport="ucx" if asked.rdma else "tcp",
        replica=replica,
        prefill=replica.prefill(tokens),
        decode=[
            replica.decode(tokens, batch)
            for batch in sorted({1, replica.layout.kv_room_tokens // tokens})
        ],
        ridge_flops_per_byte=per_s.matrix_flops / per_s.weight_bytes,
        first_token=times,
        other_lengths=[replica.times(each) for each in _other_lengths(tokens, model)],
        check=check,
        demand=demand,
        simulated=simulated,
        tier=tier,
        saved=saved,
        objection=_objection(times, saved, tier),
        helm=tier.helm_values(asked.rdma) if is_sized else None,
        assumptions=figures,
        notes=[],
    )
    return replace(plan, notes=[*notes, *_tier_notes(plan, asked.replicas)])


def _objection(times: Times, saved: Savings, tier: Tier) -> str | None:
    if times.speedup <= 1:
        return NO_GAIN
    if saved.devices <= 0:
        return NO_HITS
    is_dearer = saved.usd_per_month is not None and saved.usd_per_month < tier.usd_per_month
    return NO_PROFIT if is_dearer else None


def _check_blocks(trace: list[Request], block_tokens: int) -> None:
    """Ids of another size would make every figure wrong by that factor."""
    tokens, ids = sum(each.tokens for each in trace), sum(len(each.chain) for each in trace)
    if not fits_block_tokens(trace, block_tokens):
        raise ValueError(
            f"the trace has {ids:,} hash_ids for {tokens:,} tokens, which is not one for every "
            f"{block_tokens:,}: give --block-tokens"
        )


def _other_lengths(tokens: int, model: Model) -> list[int]:
    lengths = {round(tokens * factor) for factor in _OTHER_LENGTHS}
    return sorted(each for each in lengths if 1 < each <= (model.context_tokens or each))


def _on_this_machine(
    asked: Question, machine: Machine, model: Model, figures: Figures, tokens: int
) -> tuple[str, int, Replica, list[Comparison]]:
    if model.attention == "MLA" or model.is_hybrid:
        raise ValueError(
            "measuring uses the transformers connector, which takes no MLA and no hybrid model"
        )
    wanted = [tokens, *(_other_lengths(tokens, model) if asked.check else ())]
    # Whole blocks to load and one token to compute, within the length that was asked for.
    lengths = [max((each - 1) // BLOCK_TOKENS, 1) * BLOCK_TOKENS + 1 for each in wanted]
    tokens, *others = lengths = list(dict.fromkeys(lengths))
    layout = lay_out(model, figures, max(lengths), devices=1)
    path = Path(asked.model)
    folder = path.parent if path.is_file() else path
    measured = machine.measure(str(folder) if path.exists() else asked.model, lengths)
    if measured.kv_bytes_per_token != model.kv_bytes_per_token:
        raise ValueError(
            f"the model keeps {measured.kv_bytes_per_token:,} bytes a token, and its config reads "
            f"as {model.kv_bytes_per_token:,}: plan does not know this architecture"
        )
    speeds = calibrate(model, tokens, measured.timings[tokens])
    replica = Replica(model, layout, speeds)
    check = [compare(replica, *each) for each in sorted(measured.timings.items()) if others]
    if link := asked.link_bytes_per_s:
        link = min(link * figures.link_share, speeds.link_bytes_per_s)
        replica = replace(replica, speeds=replace(speeds, link_bytes_per_s=link))
    return f"{measured.device}, measured over {measured.transport}", tokens, replica, check


def _size(asked: Question, replica: Replica, figures: Figures, tokens: int, demand: Demand) -> Tier:
    link = replica.speeds.link_bytes_per_s
    return size_tier(demand, figures, link, replica.stored_bytes(tokens), asked.copies)


def _size_for_trace(
    asked: Question,
    replica: Replica,
    figures: Figures,
    tokens: int,
    trace: list[Request],
    requests_per_s: float,
) -> tuple[Demand, Tier, Simulated]:
    block_tokens = asked.block_tokens or find_block_tokens(trace)
    replay = Replay(trace, replica, asked.replicas, block_tokens)
    alone, most = replay.hit_rates()
    demand = replay.demand(requests_per_s, target_hit_rate(alone, most, asked.hit_rate))
    tier = _size(asked, replica, figures, tokens, demand)
    # Once more as it would be built. The disk's policy is LRU, and that of memory `placement`.
    shard_bytes = int(tier.shard_nvme_bytes * figures.tier_share) or tier.shard_memory_bytes
    blocks = tier.shards * shard_bytes // tier.stored_copies // replay.block_bytes
    built = Replay(trace, replica, asked.replicas, block_tokens, min(tier.shards, MAX_SHARDS))
    planned = built.run("lru" if tier.shard_nvme_bytes else "placement", blocks)
    sizes = replay.block_bytes, replay.checkpoint_blocks * replay.block_bytes
    return demand, tier, Simulated(alone, planned.token_hit_rate, most, *sizes)


def _model_notes(replica: Replica, config: Config, tokens: int) -> Iterator[str]:
    model, layout = replica.model, replica.layout
    if config.kind not in FAMILIES:
        yield f"The model type {config.kind!r:.40} is not known: check the count of parameters."
    if not config.get("vocab_size"):
        yield "The config has no vocab_size, so the weights and times may be far out."
    widths = ("intermediate_size", "moe_intermediate_size", "block_ff_dim", "block_configs")
    if not (config.get(*widths, "no_mlp") or config.kind == "gpt2"):
        yield "The config has no intermediate_size, so the weights and times may be far out."
    if names := [f"{name!r:.40}" for name in model.unread_settings]:
        listed = textwrap.shorten(", ".join(names), _MOST_LISTED_CHARACTERS)
        yield f"These settings are not understood, and the sizes leave them out: {listed}."
    if model.context_tokens and tokens > model.context_tokens:
        yield f"The prompt is longer than the config's {model.context_tokens:,} tokens."
    if not replica.reusable_tokens(tokens - 1):
        yield f"A prompt must be longer than one block of {replica.block_tokens:,} tokens to hit."
    if model.narrow_share:
        yield "Weights of under 8 bits are timed at the 16-bit rate. FP4 arithmetic is faster."
    if layout.kv_copies > 1:
        yield f"{layout.kv_copies} devices hold the same KV, and each loads it over the link."


def _tier_notes(plan: Plan, replicas: int) -> Iterator[str]:
    layout, tier = plan.replica.layout, plan.tier
    if plan.objection:
        yield plan.objection
    if plan.simulated and plan.simulated.checkpoint_bytes:
        yield (
            f"The simulation counts a block as {format_size(plan.simulated.block_bytes)}, and a "
            f"checkpoint as {format_size(plan.simulated.checkpoint_bytes)}."
        )
    if plan.simulated and not replicas:
        yield "Without --replicas the tier is credited with hits that replicas have by themselves."
    if (
        tier.shards > MAX_SHARDS
        or plan.demand.requests_per_s > _MOST_REQUESTS_PER_S
        or replicas * (layout.devices + 1) > MAX_CONNECTIONS
    ):
        yield (
            f"One cluster takes {MAX_SHARDS} shards, {MAX_CONNECTIONS:,} clients and about "
            f"{_MOST_REQUESTS_PER_S} requests a second. Split this load, and plan each part."
        )

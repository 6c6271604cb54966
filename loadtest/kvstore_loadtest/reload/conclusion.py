"""What a run means for someone who decides: the gain over today, what it rests on, and its cost."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvstore.base.units import format_size
from kvstore_loadtest.reload.evidence import ENGINE_CACHE, MIXED, RECOMPUTE, TIERS, UNPROVEN
from kvstore_loadtest.reload.summary import Cell, Conclusion, Gain

# A gain within this factor of 1 is no more than two runs differ by.
_CLEAR_GAIN = 1.1
_FEW_REQUESTS = 30
_TIER_NAMES = {"memory": "memory", "disk": "disk", "backing": "backing store"}


@dataclass(frozen=True)
class Deployment:
    """What the conclusion needs to know about the servers and shards, beyond what was timed."""

    servers: int
    shards: int
    memory_bytes: int
    disk_bytes: int
    hardware: str | None


@dataclass(frozen=True)
class Assumptions:
    """What only the user knows about their traffic and prices."""

    # Of the prompts that come back, the share that the engine's own cache serves today.
    engine_hit_share: float | None = None
    server_usd_per_hour: float | None = None
    tier_usd_per_hour: float | None = None


def conclude(cells: list[Cell], deployment: Deployment, assumed: Assumptions) -> Conclusion:
    # A balancer that ignores prefixes sends a prompt back to the same server this often.
    servers = max(deployment.servers, 2)
    share = 1 / servers if assumed.engine_hit_share is None else assumed.engine_hit_share
    gains = list(_gains(cells, share))
    hardware = deployment.hardware or "Not stated. The servers do not report it"
    points = {"Hardware": f"{hardware}. The gain depends on it, so it holds only there."}
    if not gains:
        verdict = "This run shows no gain or loss: it could prove no reload from kvstore."
        return Conclusion(verdict, points | {"Requests": _requests(cells, None)}, None)
    gain = max(gains, key=lambda each: (each.document_tokens, each.concurrency))
    baseline = (
        f"Today is vLLM with its own prefix cache, assumed to serve {share:.0%} of the prompts "
        "that come back"
    )
    if assumed.engine_hit_share is None:
        baseline += f", as it would on {servers} servers that take requests in turn"
    points = {
        "Gain": _gain(gain, gains),
        "Baseline": f"{baseline}. {_own_cache(gain)}",
        **points,
        "Requests": _requests(cells, gain),
        "Cost": " ".join(_cost(gain, deployment, assumed)),
    }
    return Conclusion(_verdict(gain), points, gain)


def advice_of(cells: list[Cell], deployment: Deployment, assumed: Assumptions) -> Iterator[str]:
    if assumed.engine_hit_share is None:
        yield (
            "Give --engine-hit-share for your own traffic. A router that follows prefixes raises "
            "that share and so lowers the gain, and evictions do the opposite. "
            "`kvstore simulate` finds both on a trace."
        )
    if not any(cell.source == ENGINE_CACHE for cell in cells):
        yield "To measure vLLM's own cache too, start the servers with --enable-prefix-caching."
    if not deployment.hardware:
        yield "To name the servers' hardware, give --hardware or --dcgm."
    if not (assumed.server_usd_per_hour and assumed.tier_usd_per_hour):
        yield "For the cost in money, give --server-usd-per-hour and --tier-usd-per-hour."


def figure(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    return (f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value else "0") + unit


def _gains(cells: list[Cell], share: float) -> Iterator[Gain]:
    """Yields one for each length and concurrency, from the fastest tier that was proven there."""
    found = {(cell.document_tokens, cell.concurrency, cell.source): cell for cell in cells}
    for (tokens, concurrency, source), recompute in found.items():
        tiers = [tier for tier in TIERS if (tokens, concurrency, tier) in found]
        if source != RECOMPUTE or not tiers:
            continue
        reload = found[tokens, concurrency, tiers[0]]
        own = found.get((tokens, concurrency, ENGINE_CACHE))
        own_s = (own or reload).first_token_s.p50
        yield Gain(
            document_tokens=tokens,
            concurrency=concurrency,
            source=reload.source,
            engine_hit_share=share,
            engine_cache_s=own_s if own else None,
            recompute_s=recompute.first_token_s.p50,
            reload_s=reload.first_token_s.p50,
            today_s=share * own_s + (1 - share) * recompute.first_token_s.p50,
            with_tier_s=share * own_s + (1 - share) * reload.first_token_s.p50,
            busy_saved_s=(1 - share) * (recompute.busy_s - reload.busy_s),
            document_bytes=reload.evidence.loaded_bytes // reload.requests,
            requests=recompute.requests + reload.requests + (own.requests if own else 0),
        )


def _verdict(gain: Gain) -> str:
    subject = f"a {gain.document_tokens:,}-token prompt that comes back"
    times = f"{figure(gain.with_tier_s, ' s')} instead of {figure(gain.today_s, ' s')}"
    if gain.speedup >= _CLEAR_GAIN:
        return (
            f"With kvstore, {subject} gets its first token {figure(gain.speedup)} times as fast "
            f"as today: on average in {times}."
        )
    return f"kvstore would not pay here: {subject} gets its first token on average in {times}."


def _gain(gain: Gain, gains: list[Gain]) -> str:
    least = min(gains, key=lambda each: each.speedup)
    text = (
        f"Where vLLM's own cache misses, reload from kvstore's {_TIER_NAMES[gain.source]} took "
        f"{figure(gain.reload_s, ' s')} and recompute {figure(gain.recompute_s, ' s')}, "
        f"with {gain.concurrency} at once. "
    )
    if least is not gain:
        text += (
            f"The least gain over today was {figure(least.speedup, 'x')}, for "
            f"{least.document_tokens:,} tokens with {least.concurrency} at once. "
        )
    return text + "A new prompt gains nothing."


def _own_cache(gain: Gain) -> str:
    if gain.engine_cache_s is None:
        return "That cache was not measured, so its hits are taken to be as fast as a reload."
    return f"Such a hit took {figure(gain.engine_cache_s, ' s')}, and gains nothing from kvstore."


def _requests(cells: list[Cell], gain: Gain | None) -> str:
    total = sum(cell.requests for cell in cells)
    text = f"{total:,} were measured in all."
    if gain:
        text = f"The gain rests on {gain.requests:,} requests, of {total:,} that were measured."
        if gain.requests < _FEW_REQUESTS:
            text += " That is few, so take it as a first look."
    if doubted := sum(cell.requests for cell in cells if cell.source in (MIXED, UNPROVEN)):
        text += f" For {doubted:,} the source is not proven, and they are left out."
    return text


def _cost(gain: Gain, deployment: Deployment, assumed: Assumptions) -> Iterator[str]:
    disk = f" and {format_size(deployment.disk_bytes)} of disk" if deployment.disk_bytes else ""
    price = f", at ${assumed.tier_usd_per_hour:,.2f} an hour" if assumed.tier_usd_per_hour else ""
    yield (
        f"The tier was {deployment.shards} shard(s) with {format_size(deployment.memory_bytes)} of "
        f"memory{disk}{price}. Each such prompt takes {format_size(gain.document_bytes)} there."
    )
    saved_s = 1000 * gain.busy_saved_s
    change = "save" if saved_s > 0 else "add"
    time = f"Every 1,000 that come back {change} {figure(abs(saved_s) / 60)} minutes of server time"
    if not assumed.server_usd_per_hour:
        yield f"{time}."
        return
    saved_usd = saved_s / 3600 * assumed.server_usd_per_hour
    yield f"{time}, or ${figure(abs(saved_usd))} at ${assumed.server_usd_per_hour:,.2f} an hour."
    if assumed.tier_usd_per_hour and saved_usd > 0:
        per_hour = 1000 * assumed.tier_usd_per_hour / saved_usd
        yield f"The tier pays for itself from {figure(per_hour)} of them an hour."

"""Replays live traffic through the shards' own policy, at each size of memory and disk."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean, median_low

from kvstore.analysis.forecast.sampling import SessionSampler
from kvstore.analysis.hybrid import Checkpoints
from kvstore.analysis.live_traffic import LivePrompt, LiveTraffic
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.simulate import Simulation
from kvstore.analysis.trace import Request
from kvstore.wire import shard_pb2 as pb

SCALES = (0.25, 0.5, 1, 2, 4, 8)
# A tier without a disk is shown disks of these multiples of its memory.
_NEW_DISK_SCALES = (2, 4, 8, 16, 32)
# More traffic than this, which is about three million blocks, is sampled.
_MAX_REPLAYED_BYTES = 12 << 20
# A prompt takes longer to replay for each shard that it touches, so fewer are replayed.
_MAX_REPLAYED_PROMPTS, _MIN_REPLAYED_PROMPTS, _SHARDS_PER_PROMPT_COST = 60_000, 12_500, 4
# This bounds the replay of a model whose checkpoints are far larger than its blocks.
_MAX_CHECKPOINT_BLOCKS = 256


@dataclass(frozen=True)
class Point:
    """The share of prompt tokens that nobody would compute, with one size changed."""

    bytes: int
    # Of the real size. For a tier without a disk, a disk's size is a multiple of the memory.
    scale: float
    hit_rate: float
    # The hits that would need no disk.
    memory_hit_rate: float
    # The traffic so far would not have filled this size, so more of it may hit more.
    is_filled: bool


@dataclass(frozen=True)
class Forecast:
    """What `kvstore forecast` prints. Its JSON has these fields."""

    tenant: str
    shards: int
    memory_bytes: int
    disk_bytes: int
    prompts: int
    window_s: float
    sampled_share: float
    measured_hit_rate: float
    memory: list[Point]
    disk: list[Point]
    left_out_prompts: int
    silent_shards: list[str]


def forecast(traffic: LiveTraffic, in_parallel: bool = True) -> Forecast:
    """Raises ValueError while the tier has seen too little to say anything."""
    prompts, share = _sample(traffic)
    if not prompts:
        raise ValueError("the tier has been told of no prompt yet: ask again after some traffic")
    shards = traffic.shards
    memory_bytes = sum(shard.pool.capacity_bytes for shard in shards)
    disk_bytes = sum(t.capacity_bytes for shard in shards for t in shard.tiers if t.name == "disk")
    block_bytes = _mean_block_bytes(prompts, shards)
    # Once a log has dropped its oldest prompts, the real tier was warm where the replay starts.
    warm_up = len(prompts) // 2 if traffic.whole_from_us else 0
    simulation = _simulation(prompts, max(round(len(shards) * share), 1), share, block_bytes)
    simulation.warm_up_steps = warm_up

    copies = max((each.copies for each in traffic.registrations), default=1) or 1
    spares = len(shards) > 1 and all(each.spare for each in traffic.registrations)

    def blocks_in(size_bytes: float, holders: int) -> int:
        return round(size_bytes * share / block_bytes / min(holders, len(shards)))

    memory_runs = {s: (traffic.policy, blocks_in(s * memory_bytes, copies)) for s in SCALES}
    # The disk reclaims by age far more than by value.
    disk_runs = {
        scale: ("lru", blocks_in(scale * (disk_bytes or memory_bytes), copies + spares))
        for scale in (SCALES if disk_bytes else _NEW_DISK_SCALES)
    }
    rates = _hit_rates(simulation, [*memory_runs.values(), *disk_runs.values()], in_parallel)
    real_disk_rate = rates[disk_runs[1]] if disk_bytes else 0.0

    def point(
        size_bytes: int, scale: float, blocks: int, in_memory: float, on_disk: float
    ) -> Point:
        is_filled = blocks < simulation.distinct_blocks
        return Point(
            round(scale * size_bytes), scale, max(in_memory, on_disk), in_memory, is_filled
        )

    scored = prompts[warm_up:]
    hit_tokens = sum(min(p.served.hit_blocks * p.block_tokens, p.tokens) for p in scored)
    return Forecast(
        tenant=traffic.tenant,
        shards=len(shards),
        memory_bytes=memory_bytes,
        disk_bytes=disk_bytes,
        prompts=len(prompts),
        window_s=(prompts[-1].at_us - prompts[0].at_us) / 1e6,
        sampled_share=share,
        measured_hit_rate=hit_tokens / sum(prompt.tokens for prompt in scored),
        memory=[
            point(memory_bytes, scale, run[1], rates[run], real_disk_rate)
            for scale, run in memory_runs.items()
        ],
        disk=[
            point(disk_bytes or memory_bytes, scale, run[1], rates[memory_runs[1]], rates[run])
            for scale, run in disk_runs.items()
        ],
        left_out_prompts=traffic.left_out_prompts,
        silent_shards=sorted(traffic.silent_shards),
    )


def _sample(traffic: LiveTraffic) -> tuple[list[LivePrompt], float]:
    """Returns the prompts to replay, in order, and the share of all sessions that they are."""
    share = min(_MAX_REPLAYED_BYTES / max(traffic.size_bytes, 1), 1)
    sampler = SessionSampler(share)
    whole = (prompt for prompt in traffic.read() if prompt.at_us >= traffic.whole_from_us)
    # A prompt that is kept as it is would keep its whole batch alive.
    prompts = [
        prompt._replace(served=pb.Served.FromString(prompt.served.SerializeToString()))
        for prompt in filter(sampler.picks, whole)
    ]
    prompts.sort(key=attrgetter("at_us"))
    cost = 1 + len(traffic.shards) * share / _SHARDS_PER_PROMPT_COST
    most_prompts = max(_MAX_REPLAYED_PROMPTS / cost, _MIN_REPLAYED_PROMPTS)
    if (share_again := most_prompts / max(len(prompts), 1)) < 1:
        return list(filter(SessionSampler(share_again).picks, prompts)), share * share_again
    return prompts, share


def _mean_block_bytes(
    prompts: list[LivePrompt], shards: Sequence[pb.TenantStatus | pb.StatusReply]
) -> float:
    """Engines say how large their blocks are. For other clients, the stored pieces show it."""
    spaces = [(m.tag, space) for shard in shards for m in shard.models for space in m.space]
    pieces, size_bytes = Counter[int | None](), Counter[int | None]()
    for tag, space in spaces:
        pieces.update({tag: space.pieces, None: space.pieces})
        size_bytes.update({tag: space.payload_bytes, None: space.payload_bytes})

    def block_bytes(served: pb.Served) -> float:
        tag = served.model if pieces[served.model] else None
        return served.block_bytes or max(served.parts, 1) * size_bytes[tag] / max(pieces[tag], 1)

    sizes = [block_bytes(prompt.served) for prompt in prompts]
    if not (mean := fmean(sizes, [prompt.tokens for prompt in prompts])):
        raise ValueError("the tier has no block yet, so their size is unknown: ask again later")
    return mean


def _simulation(
    prompts: list[LivePrompt], shards: int, share: float, block_bytes: float
) -> Simulation:
    block_tokens = median_low(prompt.block_tokens for prompt in prompts)
    numbers: dict[int, int] = {}
    trace = [
        Request(
            max(prompt.tokens * block_tokens // prompt.block_tokens, 1),
            # A client may look up a key twice, which no chain of a trace has.
            [
                numbers.setdefault(each, len(numbers) + 1)
                for each in dict.fromkeys(prompt.block_ids().tolist())
            ],
            (prompt.at_us - prompts[0].at_us) / 1e6,
            prompt.served.answer_tokens,
        )
        for prompt in prompts
    ]
    checkpoint_blocks = median_low(p.served.checkpoint_bytes for p in prompts) / block_bytes
    if checkpoint_blocks:
        checkpoints = Checkpoints(min(max(round(checkpoint_blocks), 1), _MAX_CHECKPOINT_BLOCKS))
        return Simulation(trace, Fleet(), block_tokens, shards, checkpoints)
    # Each prompt goes to the replica that really served it.
    replicas: dict[int, int] = {}
    routes = [replicas.setdefault(p.served.replica, len(replicas)) for p in prompts]
    replica_blocks = round(median_low(p.served.engine_blocks for p in prompts) * share)
    return Simulation(
        trace, Fleet(len(replicas), replica_blocks, routes=routes), block_tokens, shards
    )


def _hit_rates(
    simulation: Simulation, runs: list[tuple[str, int]], in_parallel: bool
) -> dict[tuple[str, int], float]:
    """All sizes that have ample room for everything give one result, so that is run once."""
    ample_blocks = 2 * simulation.largest_tier_blocks
    same = {run: ("lru", ample_blocks) if run[1] >= ample_blocks else run for run in runs}
    distinct = list(dict.fromkeys(same.values()))
    if in_parallel:
        outcomes = simulation.run_each(distinct)
    else:
        outcomes = {run: simulation.run(*run) for run in distinct}
    return {run: outcomes[same[run]].token_hit_rate for run in runs}

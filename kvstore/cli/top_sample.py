"""What `kvstore top` shows: each shard's status against the one before, and the sums."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from kvstore.analysis.model_usage import ModelUsage, models_of, tokens_by_cause, usage_by_model
from kvstore.base.arrays import Numbers
from kvstore.client.cluster_view import ClusterView
from kvstore.client.inspection import Peer, ask_peers
from kvstore.client.scatter_gather import ScatterGather
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, read_status
from kvstore.wire.deadline import Deadline

_TIMEOUT_S = 3.0
_TRIES_PER_SAMPLE = 3


@dataclass(frozen=True)
class Level:
    """Memory, the disk or the backing store. Rates are 0 until a shard has answered twice."""

    used_bytes: int
    capacity_bytes: int
    blocks: int
    read_bytes_per_s: float
    written_bytes_per_s: float
    evicted_blocks_per_s: float
    # Shards on which it is out of reach or takes no writes.
    failing: int


@dataclass(frozen=True)
class Shard:
    id: str
    address: str
    state: str
    hit_rate: float | None
    tiers: dict[str, Level]


@dataclass(frozen=True)
class TimeSaved:
    """The least and the most. They differ with several models, as shards count bytes for all."""

    s_per_s: tuple[float, float]
    since_start_s: tuple[float, float]


@dataclass(frozen=True)
class Sample:
    # Of the blocks looked up since the last sample, and since the shards started. None if none was.
    hit_rate: float | None
    hit_rate_since_start: float | None
    lookup_blocks_per_s: float
    replicas: int
    queued_tokens: int | None
    time_saved: TimeSaved | None
    time_saved_needs: str | None
    tiers: dict[str, Level]
    shards: list[Shard]
    # These two count since the start.
    models: list[ModelUsage]
    tokens_by_cause: dict[str, int]


class Sampler:
    """Follows the cluster through any shard that it has heard of."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        """Raises what `read_status` does, and no later call raises."""
        self._credentials = credentials
        self._address = address
        self._doors = [address]
        self._peers = self._peers_of(address)
        self._fleet: ClusterView | None = None
        self._saved_s_per_byte: dict[str, float] = {}
        # Each shard's last answer, and the sums of `_counted` over the runs that have ended.
        self._latest = {shard.id: answer for shard, _, answer in self._peers if answer}
        self._of_ended_runs = np.zeros(3, np.int64)
        self._models_of_ended_runs: list[pb.ModelStatus] = []
        answers = list(self._latest.values())
        # Speeds are told only to a tenant, and say nothing of the other tenants' bytes.
        if all(len(answer.tenants) <= 1 for answer in answers):
            self._fleet = ClusterView([address], "tcp", credentials, _TIMEOUT_S)

    def close(self) -> None:
        if self._fleet:
            self._fleet.close()

    def sample(self) -> Sample:
        earlier = {shard.id: answer for shard, _, answer in self._peers if answer}
        self._peers = self._ask()
        shards, changes = [], []
        for shard, state, answer in self._peers:
            if answer:
                if _has_restarted(last := self._latest.get(shard.id, answer), answer):
                    self._of_ended_runs += _counted(last)
                    self._models_of_ended_runs += models_of(last)
                self._latest[shard.id] = answer
                changes.append(change := _Change(earlier.get(shard.id, answer), answer))
                hit_rate, tiers = _hit_rate([change.lookups_per_s]), change.levels()
            else:
                hit_rate, tiers = None, {}
            shards.append(Shard(shard.id, shard.address, state, hit_rate, tiers))
        pools = [change.now.pool for change in changes]
        counted = sum(map(_counted, self._latest.values()), self._of_ended_runs)
        hit_blocks, miss_blocks, read_bytes = counted.tolist()
        tiers = _totals(shards)
        profiles = self._profiles() if pools else []
        # A model's last speeds still value what was read for it, after its replicas have gone.
        self._saved_s_per_byte |= _saved_s_per_byte(profiles)
        replicas = max((pool.replicas for pool in pools), default=0)
        saved, needs = None, None
        if not pools:
            needs = "a shard that answers"
        elif self._saved_s_per_byte:
            saved = TimeSaved(
                self._value(tiers["memory"].read_bytes_per_s),
                self._value(read_bytes),
            )
        elif not self._fleet or (replicas and not profiles):
            needs = "a tenant's --token, in place of the admin's"
        else:
            needs = "replicas that have timed a prefill and a load"
        models = self._models()
        return Sample(
            hit_rate=_hit_rate([change.lookups_per_s for change in changes]),
            hit_rate_since_start=_hit_rate([(hit_blocks, miss_blocks)]),
            lookup_blocks_per_s=sum(sum(change.lookups_per_s) for change in changes),
            replicas=replicas,
            queued_tokens=sum(each.queued_tokens for each in profiles) if profiles else None,
            time_saved=saved,
            time_saved_needs=needs,
            tiers=tiers,
            shards=sorted(shards, key=lambda each: (each.state == "up", each.id)),
            models=models,
            tokens_by_cause=tokens_by_cause(each.tokens_by_cause for each in models),
        )

    def _models(self) -> list[ModelUsage]:
        answers = {shard.id: answer for shard, _, answer in self._peers if answer}
        silent = (last for shard_id, last in self._latest.items() if shard_id not in answers)
        ended = self._models_of_ended_runs + [m for last in silent for m in models_of(last)]
        return usage_by_model(answers.values(), ended)

    def _ask(self) -> list[Peer]:
        for _ in self._doors[:_TRIES_PER_SAMPLE]:
            with suppress(OSError):
                return self._peers_of(self._doors[0])
            self._doors.append(self._doors.pop(0))
        return [(shard, "no answer", None) for shard, _, _ in self._peers]

    def _peers_of(self, door: Address) -> list[Peer]:
        reply = read_status(door, _TIMEOUT_S, self._credentials)
        own_id = reply.cluster.id or str(door)
        # It may not be in Redis's list, and the address there may be one that we cannot reach.
        peers = [
            each
            for each in ask_peers(reply.cluster, self._credentials)
            if each[2] or each[0].id != own_id
        ]
        others = [Address.parse(shard.address) for shard, _, answer in peers if answer]
        self._doors = list(dict.fromkeys([door, *others, self._address]))
        if all(shard.id != own_id for shard, _, _ in peers):
            peers.append((pb.Registration(id=own_id, address=str(door)), "up", reply))
        return peers

    def _profiles(self) -> Sequence[pb.Profile]:
        if not self._fleet:
            return []
        return ScatterGather(self._fleet).locate([], [], Deadline.allowing(_TIMEOUT_S)).profiles

    def _value(self, read_bytes: float) -> tuple[float, float]:
        values = [read_bytes * each for each in self._saved_s_per_byte.values()]
        return min(values), max(values)


class _Change:
    def __init__(self, before: pb.StatusReply, now: pb.StatusReply) -> None:
        if _has_restarted(before, now):
            before = pb.StatusReply()
        self._before, self.now = before, now
        self.lookups_per_s = (
            self._rate(before.pool, now.pool, "lookup_hit_blocks"),
            self._rate(before.pool, now.pool, "lookup_miss_blocks"),
        )

    def levels(self) -> dict[str, Level]:
        before = {tier.name: tier for tier in self._before.tiers}
        return {"memory": self._level(self._before.pool, self.now.pool, True)} | {
            tier.name: self._level(before.get(tier.name), tier, tier.readable and tier.writable)
            for tier in self.now.tiers
        }

    def _level(self, before: object, now: pb.PoolStatus | pb.TierStatus, works: bool) -> Level:
        return Level(
            now.used_bytes,
            now.capacity_bytes,
            now.blocks,
            self._rate(before, now, "read_bytes"),
            self._rate(before, now, "written_bytes"),
            self._rate(before, now, "evicted_blocks"),
            int(not works),
        )

    def _rate(self, before: object, now: object, field: str) -> float:
        rise: int = max(getattr(now, field) - getattr(before, field, 0), 0)
        return rise / (self.now.uptime_s - self._before.uptime_s) if rise else 0.0


def _counted(answer: pb.StatusReply) -> Numbers:
    pool = answer.pool
    return np.array([pool.lookup_hit_blocks, pool.lookup_miss_blocks, pool.read_bytes])


def _has_restarted(before: pb.StatusReply, now: pb.StatusReply) -> bool:
    return now.uptime_s < before.uptime_s or bool((_counted(now) < _counted(before)).any())


def _hit_rate(lookups: Sequence[tuple[float, float]]) -> float | None:
    asked = sum(map(sum, lookups))
    return sum(hits for hits, _ in lookups) / asked if asked else None


def _totals(shards: list[Shard]) -> dict[str, Level]:
    totals = {}
    for name in ("memory", "disk", "backing"):
        if levels := [shard.tiers[name] for shard in shards if name in shard.tiers]:
            # Each shard sees the whole of a backing store.
            gather = max if name == "backing" else sum
            totals[name] = Level(
                gather(each.used_bytes for each in levels),
                gather(each.capacity_bytes for each in levels),
                gather(each.blocks for each in levels),
                sum(each.read_bytes_per_s for each in levels),
                sum(each.written_bytes_per_s for each in levels),
                sum(each.evicted_blocks_per_s for each in levels),
                sum(each.failing for each in levels),
            )
    return totals


def _saved_s_per_byte(profiles: Iterable[pb.Profile]) -> dict[str, float]:
    """By model. One replica may have timed only prefills, and another only loads."""
    prefills, loads = (defaultdict[str, list[float]](list) for _ in range(2))
    for each in profiles:
        for speeds, token_s in (prefills, each.prefill_s_per_token), (loads, each.load_s_per_token):
            if token_s and each.block_bytes:
                speeds[each.model].append(token_s * each.block_tokens / each.block_bytes)
    return {
        model: fmean(prefills[model]) - fmean(loads[model]) for model in prefills.keys() & loads
    }

"""Tracks which blocks one tenant's replicas hold in their own caches, from their reports."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress, islice, takewhile
from typing import Protocol

import numpy as np

from kvstore.base.arrays import Flags
from kvstore.base.limits import (
    MAX_CHANGES_PER_REPORT,
    MAX_HELD_BLOCKS,
    MAX_KEYS_PER_CALL,
    MAX_LEASE_S,
    MAX_PROFILE_BYTES,
    MAX_REPLICAS,
)
from kvstore.eviction.policy import Use
from kvstore.store.memory_tier import MemoryTier
from kvstore.wire import packed
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.packed import ProtocolError

# Lookups wait for the memory tier's lock, so a replica's keys are dropped in steps.
_KEYS_PER_STEP = 4096


class AllTiers(Protocol):
    """What the tracker needs to know beyond memory. `TieredStore` has these methods."""

    def holds(self, keys: bytes) -> Flags: ...

    def wants(self, keys: bytes, worth_memory: Flags) -> Flags: ...

    def touch_lower_tiers(self, keys: bytes) -> None: ...


@dataclass(slots=True)
class _ReplicaState:
    """One run of a replica: its last profile, the keys it holds, and when it will be forgotten."""

    profile: pb.Profile
    reported_at: float
    ends_at: float
    held: set[bytes] = field(default_factory=set)


class ReplicaTracker:
    """Applies replicas' reports to the eviction policy, and tells routers who holds what.

    Sessions call `apply_report` and `locate`. A replica that stops reporting is forgotten, with all
    that it held. The lock guards the replicas and their keys, and is held while calling the tiers.
    """

    def __init__(
        self,
        memory: MemoryTier,
        store: AllTiers,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._memory = memory
        self._store = store
        self._clock = clock
        self._lock = threading.Lock()
        # These are in order of arrival, so that the latest run of a name is the one that counts.
        self._replicas: dict[int, _ReplicaState] = {}
        self._cost_by_model: dict[int, float] = {}
        self._next_end = math.inf
        self._held_blocks = self._recalled_blocks = 0

    def __len__(self) -> int:
        return len(self._replicas)

    def cost_per_byte(self, model: int) -> float:
        """Returns the prefill seconds that a byte of the model's cache saves, or 0 if unknown."""
        return self._cost_by_model.get(model, 0.0)

    def status(self) -> pb.PoolStatus:
        return pb.PoolStatus(
            replicas=len(self), held_blocks=self._held_blocks, recalled_blocks=self._recalled_blocks
        )

    def apply_report(self, report: pb.Report) -> pb.Reported:
        _check(report)
        self.expire()
        with self._lock:
            if report.afresh or not report.lasts_ms:
                self._forget(report.run)
            room = report.afresh and report.lasts_ms and len(self._replicas) < MAX_REPLICAS
            if not (replica := self._replicas.get(report.run)) and not room:
                return pb.Reported(unknown=True)
            profile, now = pb.Profile(), self._clock()
            profile.CopyFrom(report.profile)  # or it would keep the whole frame alive
            ends_at = now + min(report.lasts_ms / 1000, MAX_LEASE_S)
            replica = self._replicas[report.run] = _ReplicaState(
                profile, now, ends_at, replica.held if replica else set()
            )
            self._next_end = min(self._next_end, ends_at)
            if cost := _cost_per_byte(profile):
                if len(self._cost_by_model) >= MAX_REPLICAS:
                    self._cost_by_model.clear()
                self._cost_by_model[profile.model_tag] = cost
            return pb.Reported(
                wanted=[self._apply(replica, each).tobytes() for each in report.changes]
            )

    def locate(self, request: pb.Locate) -> pb.Located:
        packed.count_keys(request.keys)
        if len(request.replicas) > MAX_REPLICAS:
            raise ProtocolError(f"over the limit of {MAX_REPLICAS} replicas are named")
        self.expire()
        keys, names = packed.split_keys(request.keys), set(request.replicas)
        located = pb.Located(present=self._store.holds(request.keys).tobytes())
        with self._lock:
            latest = {replica.profile.name: replica for replica in self._replicas.values()}
        for name, replica in latest.items():
            if not names or name in names:
                located.profiles.append(replica.profile)
                located.profiles[-1].age_s = self._clock() - replica.reported_at
                located.held.append(len(list(takewhile(replica.held.__contains__, keys))))
        return located

    def expire(self) -> None:
        if self._next_end <= (now := self._clock()):
            with self._lock:
                for number in [
                    n for n, replica in self._replicas.items() if replica.ends_at <= now
                ]:
                    self._forget(number)
                self._next_end = min(
                    (replica.ends_at for replica in self._replicas.values()), default=math.inf
                )

    def _apply(self, replica: _ReplicaState, change: pb.Change) -> Flags:
        """Applies one change, and returns which of its blocks the replica should put."""
        keys = change.keys
        listed, wanted = packed.split_keys(keys), np.zeros(packed.count_keys(keys), np.bool_)
        if not keys:
            return wanted
        if change.kind == pb.Change.DROPPED:
            if (held := self._remove_held(replica, listed)).any():
                keys = b"".join(compress(listed, held.tolist()))
                wanted[held] = self._store.wants(keys, self._memory.note_dropped(keys))
                self._recalled_blocks += int(np.count_nonzero(wanted))
        elif change.kind == pb.Change.HELD:
            self._memory.note_held(
                b"".join(compress(listed, self._add_held(replica, listed).tolist()))
            )
        else:
            use = Use(
                keys,
                packed.unpack_chain_positions(change.positions, len(listed)),
                change.chain_blocks,
                change.local_blocks,
                change.reused_blocks,
                self._add_held(replica, listed),
                _cost_per_byte(replica.profile),
                change.told_blocks,
                change.answer_tokens,
                change.session,
                packed.unpack_prompt(change),
            )
            # A block past the limit of held keys cannot be asked for when it is dropped, so ask
            # now.
            unheld = np.array([key not in replica.held for key in listed])
            wanted = self._store.wants(keys, self._memory.note_use(use) | unheld)
            self._store.touch_lower_tiers(keys)
        return wanted

    def _add_held(self, replica: _ReplicaState, keys: list[bytes]) -> Flags:
        """Adds keys to the replica's, up to the limit, and returns which were added."""
        new = np.zeros(len(keys), np.bool_)
        for position, key in enumerate(keys):
            if key not in replica.held and self._held_blocks < MAX_HELD_BLOCKS:
                replica.held.add(key)
                self._held_blocks += 1
                new[position] = True
        return new

    def _remove_held(self, replica: _ReplicaState, keys: list[bytes]) -> Flags:
        held = np.zeros(len(keys), np.bool_)
        for position, key in enumerate(keys):
            if key in replica.held:
                replica.held.remove(key)
                self._held_blocks -= 1
                held[position] = True
        return held

    def _forget(self, number: int) -> None:
        if replica := self._replicas.pop(number, None):
            self._held_blocks -= len(replica.held)
            rest = iter(replica.held)
            while keys := b"".join(islice(rest, _KEYS_PER_STEP)):
                self._memory.note_dropped(keys)


def _check(report: pb.Report) -> None:
    profile = report.profile
    if profile.ByteSize() > MAX_PROFILE_BYTES:
        raise ProtocolError(f"a profile is over the limit of {MAX_PROFILE_BYTES} bytes")
    for seconds in (profile.prefill_s_per_token, profile.load_s_per_token):
        if not 0 <= seconds < math.inf:
            raise ProtocolError(f"a token cannot take {seconds} s")
    key_count = sum(packed.count_keys(change.keys) for change in report.changes)
    if len(report.changes) > MAX_CHANGES_PER_REPORT or key_count > MAX_KEYS_PER_CALL:
        raise ProtocolError(
            f"a report is over the limit of {MAX_CHANGES_PER_REPORT} changes "
            f"or {MAX_KEYS_PER_CALL} keys"
        )


def _cost_per_byte(profile: pb.Profile) -> float:
    block_s = min(profile.prefill_s_per_token, MAX_LEASE_S) * profile.block_tokens
    return block_s / profile.block_bytes if profile.block_bytes else 0.0

"""Keeps the list of shards in Redis. While Redis is down, the last list stays in force."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import redis
from google.protobuf.message import DecodeError
from redis.exceptions import ClusterDownError, MovedError, ReadOnlyError
from xxhash import xxh3_64_intdigest

from kvstore.base.background import keep_running
from kvstore.base.labels import Clock
from kvstore.base.limits import MAX_SHARDS
from kvstore.base.throttled_log import ThrottledLog
from kvstore.shard.cluster.redis_link import RedisLink
from kvstore.shard.known_models import MAX_ENTRIES, KnownModels
from kvstore.shard.purge_log import PurgeLog, well_formed
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address

HEARTBEAT_S = 0.5
# A shard that has been silent for this long is down, and its copies are made anew.
DOWN_AFTER_S = 5.0
_FORGOTTEN_AFTER_MS = 3_600_000
# A change of this much in Redis's time, against ours, is a step of its clock.
_STEP_MS = 1000
_log = logging.getLogger("kvstore.shard")


@dataclass(frozen=True)
class MembershipView:
    """The live and the down shards by id, as of one reading of Redis.

    `Membership` replaces its view at each heartbeat, so readers need no lock.
    """

    live: dict[str, pb.Registration]
    down: dict[str, pb.Registration] = field(default_factory=dict)
    as_of_ms: int = 0
    _topologies: dict[str, pb.Topology] = field(default_factory=dict)

    @cached_property
    def digest(self) -> int:
        """A hash that changes whenever blocks may have to move."""
        facts = [
            (
                name,
                each.started_at_ms,
                each.state,
                each.zone,
                each.copies,
                sorted(each.weights.items()),
            )
            for name, each in sorted(self.live.items())
        ]
        return xxh3_64_intdigest(repr(facts).encode())

    def topology(self, tenant: str) -> pb.Topology:
        """Returns the shards that may hold the tenant's blocks, in the form sent to clients."""
        if tenant not in self._topologies:
            serving = [each for _, each in sorted(self.live.items()) if tenant in each.weights]
            topology = pb.Topology(clustered=True, copies=max([1, *(s.copies for s in serving)]))
            # Beside a shard of an earlier release, the digest must be the one that it computes.
            topology.places_runs = runs = all(each.places_runs for each in serving)
            topology.spare = topology.copies == 1 and all(each.spare for each in serving)
            for each in serving:
                unsettled = each.settled_digest != self.digest
                topology.members.add(
                    id=each.id,
                    address=each.address,
                    zone=each.zone,
                    weight=each.weights[tenant],
                    leaving=each.state == pb.LEAVING,
                    handing_off=unsettled or runs,
                    unsettled=unsettled and runs,
                )
            topology.digest = xxh3_64_intdigest(topology.SerializeToString())
            topology.as_of_ms = self.as_of_ms
            self._topologies[tenant] = topology
        return self._topologies[tenant]


class Tenants(Protocol):
    """What a heartbeat tells of this shard's tenants. `TenantRegistry` has these."""

    models: KnownModels

    def is_erasing(self) -> bool: ...

    def purged_blocks(self) -> tuple[int, int]: ...


class Membership:
    """Writes this shard's entry to Redis twice a second, and reads the others' and the purges.

    `own` is this shard's entry. `HandOff` changes it, and then calls `wake` to have it sent early.
    The heartbeat thread, a drain and a purge may all call `heartbeat`, and the lock lets one of
    them talk to Redis and update `view` at a time.
    """

    def __init__(
        self,
        link: RedisLink,
        own: pb.Registration,
        clock: Clock,
        purges: PurgeLog,
        on_contact: Callable[[set[str]], None],
        tenants: Tenants,
    ) -> None:
        """`on_contact` is called after each answer, with the tenants that have new purges."""
        self._link, self.location = link, link.location
        self.own = own
        self.view = MembershipView({own.id: own})
        self.failures = 0
        self._clock = clock
        self._purges = purges
        self._on_contact = on_contact
        self._tenants = tenants
        self._log = ThrottledLog("kvstore.shard")
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._answered_at = self._lenient_until = self._unsure_until = 0.0
        self._superseded = False
        # Entries are dated by Redis's own time, which unlike our clock may step.
        self._redis_ahead_ms = 0
        self._shared_purges: dict[str, int] = {}
        self._shared_models: set[str] = set()

    @property
    def connected(self) -> bool:
        return self._answered_at > 0 and time.monotonic() - self._answered_at < 4 * HEARTBEAT_S

    def learn_purges(self) -> None:
        """Reads the purges before serving. A wrong password raises, but an outage does not."""
        try:
            self._exchange(register=False)
        except (ReadOnlyError, MovedError, ClusterDownError) as error:  # It is failing over.
            self._note_failure(error)
        except (redis.AuthenticationError, redis.ResponseError) as error:
            raise OSError(f"Redis at {self.location} refuses us: {error}") from None
        except redis.RedisError as error:
            self._note_failure(error)

    def start(self) -> None:
        if self.connected:
            self.heartbeat()
        keep_running("membership", self._heartbeat_loop)

    def latest_label_ms(self) -> int:
        """Returns a time that no other shard's labels are later than, however its clock is set."""
        entries = (self.view.live | self.view.down).values()
        ahead_ms = max(
            (each.latest_label_ms or each.seen_at_ms) - each.seen_at_ms for each in entries
        )
        return self._clock.now_ms() + self._redis_ahead_ms + ahead_ms

    def wake(self) -> None:
        self._wake.set()

    def heartbeat(self) -> int:
        """Exchanges entries and purges with Redis. Returns Redis's time, or 0 if it is down."""
        try:
            return self._exchange(register=not self._superseded)
        except redis.RedisError as error:
            self._note_failure(error)
            return 0

    def shared_models(self) -> set[str]:
        """Returns the entries of `KnownModels` of all shards, or none while Redis is down."""
        with suppress(redis.RedisError), self._lock:
            entries: Any = self._link.client().srandmember(
                self._link.key("models"), 16 * MAX_ENTRIES
            )
            return {entry.decode(errors="replace") for entry in entries}
        return set()

    def update_shared(self, name: str, update: Callable[[bytes], bytes]) -> bytes:
        """Updates a value that all shards have in common, and returns it unless Redis is down."""
        with suppress(redis.RedisError), self._lock:
            client = self._link.client()
            old: Any = client.get(key := self._link.key(name))
            if (new := update(old or b"")) and new != old:
                client.set(key, new)
            return new
        return b""

    def _heartbeat_loop(self) -> None:
        while True:
            self._wake.wait(HEARTBEAT_S)
            self._wake.clear()
            self.heartbeat()

    def _note_failure(self, error: Exception) -> None:
        with self._lock:
            self._link.reset()
        self.failures += 1
        self._answered_at = 0.0
        self._log.warn("redis", f"Redis at {self.location}: {error}. The shards stay as they were")

    def _exchange(self, register: bool) -> int:
        with self._lock:
            own, calls = self.own, self._link.client().pipeline()
            shards_key, purges_key = self._link.key("shards"), self._link.key("purges")
            asked_ms = self._clock.now_ms()
            own.seen_at_ms, own.erasing = (
                asked_ms + self._redis_ahead_ms,
                self._tenants.is_erasing(),
            )
            own.purged_blocks, own.purged_backing_blocks = self._tenants.purged_blocks()
            own.latest_label_ms = self._clock.latest_ms()
            if news := dict(self._purges.until_ms.items() - self._shared_purges.items()):
                calls.zadd(purges_key, news, gt=True)
            calls.time()
            calls.hgetall(shards_key)
            calls.zrange(purges_key, 0, -1, withscores=True)
            if register:
                calls.hset(shards_key, own.id, own.SerializeToString())
            if new_models := (models := self._tenants.models.entries()) - self._shared_models:
                calls.sadd(self._link.key("models"), *new_models)
            (seconds, microseconds), entries, purges = calls.execute()[bool(news) :][:3]
            # A Redis that lacks our entry may have lost everything else too.
            self._shared_models = models if own.id.encode() in entries else set()
            now_ms: int = seconds * 1000 + microseconds // 1000
            self._follow_redis_time(now_ms + (self._clock.now_ms() - asked_ms) // 2)

            self._shared_purges = well_formed({n.decode("latin-1"): ms for n, ms in purges})
            affected = self._purges.learn(self._shared_purges)
            self._on_contact(affected)
            own.purged_as_of_ms = now_ms
            if register or self._superseded:
                self._update_view(_parse(entries), now_ms)
            self._answered_at = time.monotonic()
            if affected:
                self.wake()
            return now_ms

    def _follow_redis_time(self, redis_ms: int) -> None:
        self._clock.follow(redis_ms)
        ahead_ms = redis_ms - self._clock.now_ms()
        if abs(ahead_ms - self._redis_ahead_ms) > _STEP_MS:
            self._lenient_until = time.monotonic() + DOWN_AFTER_S
        self._redis_ahead_ms = ahead_ms

    def _update_view(self, entries: dict[str, pb.Registration], now_ms: int) -> None:
        own, before = self.own, self.view
        # After an outage, or if Redis came back empty, the others' entries are stale through no
        # fault of theirs. They stay live until they have had time to write again.
        if not self.connected or own.id not in entries:
            self._lenient_until = time.monotonic() + DOWN_AFTER_S
        # With no earlier view to fall back on, ours may lack shards, so it is dated 0 for a while.
        if not (self.connected or before.as_of_ms):
            self._unsure_until = time.monotonic() + 4 * HEARTBEAT_S
        lenient = time.monotonic() < self._lenient_until

        def is_fresh(entry: pb.Registration) -> bool:
            return abs(now_ms - entry.seen_at_ms) < DOWN_AFTER_S * 1000 and entry.state != pb.GONE

        twin = entries.get(own.id, own)
        self._superseded = twin.started_at_ms > own.started_at_ms and is_fresh(twin)
        if self._superseded:
            self._log.warn("twin", f"{twin.address} has our id {own.id!r}: give each its own --id")
        else:
            entries[own.id] = pb.Registration.FromString(own.SerializeToString())
        live, down = {}, {}
        for name, entry in ((before.live if lenient else {}) | entries).items():
            if is_fresh(entry) or (lenient and name in before.live and entry.state != pb.GONE):
                live[name] = entry
            elif now_ms - entry.seen_at_ms > _FORGOTTEN_AFTER_MS and not lenient:
                self._link.client().hdel(self._link.key("shards"), name)
            else:
                down[name] = entry
        as_of_ms = now_ms if time.monotonic() >= self._unsure_until else 0
        self.view = MembershipView(dict(sorted(live.items())[:MAX_SHARDS]), down, as_of_ms)
        if live.keys() != before.live.keys():
            ids = sorted(live)
            line = f"the cluster has {len(ids)} shard(s): {' '.join(ids)}"
            _log.info("%s", line, extra={"shards": ids})


def _parse(entries: dict[bytes, bytes]) -> dict[str, pb.Registration]:
    parsed = {}
    for content in entries.values():
        with suppress(DecodeError, ValueError):
            entry = pb.Registration.FromString(content)
            Address.parse(entry.address)
            parsed[entry.id] = entry
    return parsed

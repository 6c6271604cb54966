"""Keeps a client connected to one shard, behind a circuit breaker."""

import logging
import math
import random
import threading
import time
from contextlib import suppress
from itertools import repeat
from typing import NamedTuple, Protocol

from kvstore.client.connection_pool import ConnectionPool, Exchange
from kvstore.client.error_reporter import ErrorReporter, cause_of
from kvstore.client.traffic import TrafficQueue
from kvstore.transport.tcp import TcpClientEnd
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.channel import Channel
from kvstore.wire.control import Credentials, RefusedError, sign_in
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import split_keys

MAX_CALLS_AT_ONCE = 64
HEARTBEAT_S = 1.0
RETRY_S = 0.1
# One client sends at most this many heartbeats a second, to all shards together.
HEARTBEATS_PER_S = 16
# A shard of a cluster that has been late for this fraction of the timeout is passed over.
_PASS_OVER_FRACTION = 0.25

_log = logging.getLogger("kvstore.client")


class LateError(TimeoutError):
    """A shard has not begun to answer in the time after which another shard is asked."""


class Question(NamedTuple):
    """A frame that `ShardClient.ask` has sent, whose reply is due by `until`."""

    pool: ConnectionPool
    channel: Channel
    until: float


class TopologyWatcher(Protocol):
    """What a `ShardClient` tells of changes in the cluster. `ClusterView` implements it."""

    topology: pb.Topology
    traffic: TrafficQueue

    def update_topology(self, topology: pb.Topology, from_seed: bool) -> None: ...

    def has_member_up(self) -> bool: ...

    def usual_wait_s(self) -> float: ...


class ShardClient:
    """Runs exchanges with one shard, for a client's calls or for another shard's hand-off.

    A failed exchange opens the breaker, and calls then miss at once. A monitor thread signs in,
    sends heartbeats and closes the breaker again, so no caller waits for a shard that is known to
    be in trouble. The lock guards the start of that thread and the opening of the breaker.

    In a cluster, a shard that answers far later than the others is *late*, and calls ask other
    shards first. If that lasts, it is passed over as if it were down. A quick heartbeat ends both.

    A `seed` that turns out to be in a cluster carries no calls. It is used only to find the
    members, at first and whenever none of them answers.
    """

    def __init__(
        self,
        address: Address,
        transport: str,
        credentials: Credentials,
        timeout_s: float,
        watcher: TopologyWatcher | None = None,
        seed: bool = False,
    ) -> None:
        self.address = address
        self.timeout_s = timeout_s
        self.errors = ErrorReporter(address)
        self.max_late_s = timeout_s * _PASS_OVER_FRACTION
        self.round_trip_s = 0.0
        # Whether the shard knows pins, salts and expiry.
        self.retains = False
        # By the first key of each hot run of this shard: how many shards have how many blocks.
        self.hot_runs: dict[bytes, tuple[int, int]] = {}
        self._wanted_transport = transport
        self._credentials = credentials
        self._signed_in_with = ""
        self._watcher = watcher
        self._seed = seed
        self._closed = False
        self._reset()

    @property
    def transport(self) -> str | None:
        pool = self._pool
        return pool.end.name if pool and not self._breaker_open else None

    @property
    def is_late(self) -> bool:
        return self.passed_over_at < math.inf

    def tighten(self, deadline: Deadline) -> Deadline:
        """Returns a deadline that waits for a late shard only until that is passed over."""
        if not self.is_late:
            return deadline
        wait_s = max(self.passed_over_at - time.monotonic(), RETRY_S)
        return Deadline(deadline.ends_at, min(deadline.silence_s, wait_s))

    def ask(self, request: pb.Request, deadline: Deadline, wait_s: float) -> Question | None:
        """Sends a frame without waiting for the reply. The caller passes the result to `hear`."""
        if (pool := self._pool) is None or self._breaker_open:
            self.errors.count("breaker_open")
            return None
        until, channel = min(time.monotonic() + wait_s, deadline.ends_at), None
        try:
            channel = pool.take(Deadline(until, wait_s))
            channel.send(request)
        except OSError as error:
            if channel:
                pool.give_back(channel, reusable=False)
            self._note_failure(LateError() if isinstance(error, TimeoutError) else error, deadline)
            return None
        channel.deadline = deadline
        return Question(pool, channel, until)

    def hear(self, question: Question, answer: str) -> pb.Reply | None:
        """Returns the reply to `ask`, or None if the shard was late or failed."""
        (pool, channel, until), reply = question, None
        try:
            if not channel.has_answer(until - time.monotonic()):
                raise LateError
            reply = channel.expect(answer)
        except OSError as error:
            self._note_failure(error, channel.deadline, is_short=channel.deadline.has_passed())
        finally:
            pool.give_back(channel, reusable=reply is not None)
        return reply

    def call(self, exchange: Exchange[int], deadline: Deadline) -> int:
        """Returns the count that the exchange returns, or 0 if the shard or the network failed."""
        short_deadline = deadline.ends_at - time.monotonic() < self.timeout_s / 2
        try:
            if not self._first_attempt_over.is_set():
                self.start()
                self.await_first_attempt(deadline.wait_s())
            pool = self._pool
            if pool is None or self._breaker_open:
                self.errors.count("breaker_open")
                return 0
            if not self._call_permits.acquire(timeout=deadline.wait_s()):
                self.errors.report("busy", f"{MAX_CALLS_AT_ONCE} other calls are under way")
                return 0
            try:
                return pool.run(exchange, deadline)
            finally:
                self._call_permits.release()
        except OSError as error:
            self._note_failure(error, deadline, short_deadline)
            return 0

    def start(self) -> None:
        with self._lock:
            if self._monitor.ident is None:
                self._monitor.start()

    def await_first_attempt(self, wait_s: float) -> bool:
        return self._first_attempt_over.wait(max(wait_s, 0))

    def give_up_waiting(self, waited_s: float) -> None:
        self._open_breaker(TimeoutError(f"no answer in {waited_s:.2g} s"))
        self._first_attempt_over.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def await_closed(self, until: float) -> None:
        if self._monitor.is_alive() and self._monitor is not threading.current_thread():
            self._monitor.join(max(until - time.monotonic(), 0))

    def after_fork(self) -> None:
        if self._pool:
            self._pool.disown()
        self._reset()

    def _reset(self) -> None:
        self._pool: ConnectionPool | None = None
        self._breaker_open = False
        self.passed_over_at = math.inf
        self._lock = threading.Lock()
        self._call_permits = threading.Semaphore(MAX_CALLS_AT_ONCE)
        self._first_attempt_over = threading.Event()
        self._wake = threading.Event()
        self._monitor = threading.Thread(
            target=self._monitor_loop, name="kvstore-monitor", daemon=True
        )

    def _note_failure(self, error: OSError, deadline: Deadline, is_short: bool = False) -> None:
        if isinstance(error, LateError) and not deadline.has_passed():
            self.errors.count("late")
            self.passed_over_at = min(self.passed_over_at, time.monotonic() + self.max_late_s)
        # Missing a short deadline says little about the shard, so a heartbeat decides.
        elif isinstance(error, LateError) or (isinstance(error, TimeoutError) and is_short):
            self.errors.report("deadline", str(error) or "the deadline passed")
        else:
            self._open_breaker(error)
        self._wake.set()

    def _monitor_loop(self) -> None:
        while not self._closed:
            pause_s = self._heartbeat_pause_s()
            try:
                self._check_shard()
            except OSError as error:
                self._open_breaker(error)
                pause_s = HEARTBEAT_S if isinstance(error, RefusedError) else RETRY_S
            else:
                if self._breaker_open:
                    self._breaker_open = False
                    _log.info("kvstore shard %s answers again", self.address)
            self._first_attempt_over.set()
            self._send_traffic(self.timeout_s)
            self._wake.wait(min(pause_s, RETRY_S) if self.is_late else pause_s)
            self._wake.clear()
        self._send_traffic(self.max_late_s)
        self._drop_pool()

    def _send_traffic(self, wait_s: float) -> None:
        """Sends the prompts in a heartbeat of their own, whose time or failure means nothing."""
        pool, watcher = self._pool, self._watcher
        if pool and watcher and watcher.traffic and not (self._breaker_open or self.is_late):
            heartbeat = pb.Heartbeat(
                topology_digest=watcher.topology.digest, traffic=watcher.traffic.take()
            )
            request = pb.Request(heartbeat=heartbeat)
            with suppress(OSError):
                deadline = Deadline.allowing(wait_s)
                pool.run(lambda channel, _: channel.ask(request, "news"), deadline)

    def _heartbeat_pause_s(self) -> float:
        """Spaces out and staggers heartbeats in a large cluster, where any shard has the news."""
        shards = len(self._watcher.topology.members) if self._watcher else 1
        if shards <= HEARTBEATS_PER_S:
            return HEARTBEAT_S
        return random.SystemRandom().uniform(0, 2 * shards / HEARTBEATS_PER_S)

    def _check_shard(self) -> None:
        if self._seed and self._watcher and self._watcher.has_member_up():
            return self._drop_pool()
        if self._pool and not self._pool.end.is_sound():
            self._drop_pool()
        self._follow_credentials()
        if self._pool:
            try:
                return self._ping(self._pool, Deadline.allowing(self.timeout_s))
            except OSError as error:
                self._open_breaker(error)
                self._pool.drop_idle()
        try:
            self._sign_in(Deadline.allowing(self.timeout_s))
        except OSError as error:
            # Our mapping would keep a dead shard's memory alive. A slow one's is worth keeping.
            if not isinstance(error, TimeoutError):
                self._drop_pool()
            raise

    def _follow_credentials(self) -> None:
        """Signs in with a new token. Calls go on with the old ticket until the shard takes that."""
        if tls := self._credentials.tls:
            tls.client_context.refresh()
        if self._pool and self._credentials.sign_in_token != self._signed_in_with:
            try:
                self._sign_in(Deadline.allowing(self.timeout_s))
            except OSError as error:
                self.errors.warn("new_token", f"cannot sign in with the new token: {error}")

    def _ping(self, pool: ConnectionPool, deadline: Deadline) -> None:
        watcher, started = self._watcher, time.monotonic()
        news = pool.ping(deadline, watcher.topology.digest if watcher else 0)
        self.round_trip_s = time.monotonic() - started
        if watcher and self.is_late and self.round_trip_s < self.max_late_s:
            # A shard that is only somewhat slow stays late, but is still worth more than a miss.
            is_quick = self.round_trip_s < watcher.usual_wait_s()
            self.passed_over_at = math.inf if is_quick else time.monotonic() + 2 * self.max_late_s
        sizes = zip(news.hot_copies, news.hot_blocks or repeat(1), strict=False)
        self.hot_runs = dict(zip(split_keys(news.hot_keys), sizes, strict=False))
        if watcher and news.topology.clustered:
            watcher.update_topology(news.topology, from_seed=False)

    def _sign_in(self, deadline: Deadline) -> None:
        token = self._credentials.sign_in_token
        host, offer = sign_in(self.address, Credentials(token, self._credentials.tls), deadline)
        self._signed_in_with = token
        if self._watcher and (self._seed or offer.topology.clustered):
            self._watcher.update_topology(offer.topology, self._seed)
        self.retains = offer.retains
        if self._seed and offer.topology.members:
            self._drop_pool()
        elif not offer.ticket:
            raise RefusedError("no shard that we know of may hold this tenant's blocks")
        elif self._pool and self._pool.renew(offer.ticket):
            self._ping(self._pool, deadline)
        else:
            self._drop_pool()
            frames_at = Address(host, offer.frames_port)
            tcp = TcpClientEnd(frames_at, self._credentials.tls, self.address.host)
            self._pool = ConnectionPool.open(offer, self._wanted_transport, tcp, deadline)

    def _drop_pool(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def _open_breaker(self, error: OSError) -> None:
        with self._lock:
            was_open, self._breaker_open = self._breaker_open, True
        if not (was_open or self._closed):
            self.errors.report(cause_of(error), f"{error}; calls miss until it answers")

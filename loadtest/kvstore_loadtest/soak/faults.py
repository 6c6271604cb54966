"""The faults, and the order in which they strike.

A fault is a generator that yields while it lasts, and leaves all as it was. So many overlap on one
thread, which they must: a child dies with the thread that started it.
"""

import os
import random
import resource
import shutil
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import redis

from kvstore.client.connection_pool import ConnectionPool
from kvstore.keys import KEY_BYTES
from kvstore.local import LocalError
from kvstore.transport.tcp import TcpClientEnd
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, call, sign_in
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import pack_numbers
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.redis_server import free_address
from kvstore_loadtest.soak.site import ADMIN, MEMORY_BYTES, TOKEN, Drive, Engine, Node, Site

Play = Iterator[None]

_SHORTEST_S = 0.2
# Past a call's deadline, the time after which a shard counts as down, and a shard's patience.
_LONGEST_S = 15.0
_MEAN_GAP_S = 1.5
_PATIENCE_S = 180.0
_DAMAGED_SHARE = 0.3
_LATE_S, _FEW_DESCRIPTORS, _CROWD = 1.5, 8, 200


class Faults:
    """Deals them from a shuffled deck of every kind, each to a victim that has no other."""

    def __init__(self, site: Site, duration_s: float) -> None:
        nodes, passing = site.nodes, site.passing_nodes
        drives = [site.backing, *(node.drive for node in nodes)]
        self._kinds: dict[str, tuple[Callable[[Any, random.Random], Play], Sequence[object]]] = {
            "shard killed": (self._kill, passing),
            "shard restarted": (self._restart, passing),
            "shard drained and replaced": (self._replace, passing),
            "shard frozen": (self._freeze, nodes),
            "host cut off": (self._cut_off, [node for node in nodes if node.host.port]),
            "client killed": (self._kill_engine, [site.passing_engine]),
            "client frozen": (self._freeze, site.engines),
            "Redis emptied": (self._empty_redis, [site.cluster]),
            "files corrupted": (self._damage(_corrupt), drives),
            "files cut short": (self._damage(_cut_short), drives),
            "files lost": (self._damage(lambda path, _: path.unlink()), drives),
            "drive full": (self._fill, drives),
            "shard late": (self._stutter, nodes),
            "descriptors run out": (self._starve, nodes),
            "clock stepped": (self._step_clock, nodes),
            "connections taken": (self._crowd, nodes),
            "put frozen in a whole arena": (self._hog, nodes),
            "everything purged": (self._purge, nodes),
            "Redis demoted": (self._demote_redis, [site.cluster]),
            "backing store away": (self._hide, [site.backing]),
        }
        self.dealt = Counter(dict.fromkeys(self._kinds, 0))
        self.playing: dict[object, Play] = {}  # by victim
        self._seed, self._log = site.seed, site.folder / "faults.log"
        self._rng, self._deck = random.Random(site.seed), list[str]()
        self._longest_s = max(min(_LONGEST_S, duration_s / 4), _SHORTEST_S)
        self._gap_s = min(_MEAN_GAP_S, duration_s / len(self._kinds))
        self._deal_at = time.monotonic() + self._gap_s

    def deal(self) -> None:
        """The next, if it is due."""
        if time.monotonic() < self._deal_at:
            return
        self._deck = self._deck or self._rng.sample(list(self._kinds), len(self._kinds))
        for kind in self._deck:
            fault, victims = self._kinds[kind]
            if free := [victim for victim in victims if victim not in self.playing]:
                # Its own dice, so that its course does not depend on when the others end.
                rng = random.Random(f"{self._seed} {kind} {self.dealt[kind]}")
                victim = rng.choice(free)
                self.playing[victim] = fault(victim, rng)
                self.dealt[kind] += 1
                self._deck.remove(kind)
                self._deal_at = time.monotonic() + rng.uniform(0, 2 * self._gap_s)
                self._note(victim, kind)
                return

    def advance(self) -> None:
        for victim, play in list(self.playing.items()):
            if next(play, "over"):
                del self.playing[victim]
                self._note(victim, "over")

    def _note(self, victim: object, what: str) -> None:
        with self._log.open("a") as log:
            print(time.strftime("%F %T"), getattr(victim, "name", "redis"), what, file=log)

    def _last(self, rng: random.Random) -> Play:
        ends_at = time.monotonic() + _SHORTEST_S * (self._longest_s / _SHORTEST_S) ** rng.random()
        while time.monotonic() < ends_at:
            yield

    def _kill(self, node: Node, rng: random.Random) -> Play:
        node.end(signal.SIGKILL)
        yield from self._last(rng)
        node.start()

    def _restart(self, node: Node, rng: random.Random, afresh: bool = False) -> Play:
        node.end(signal.SIGTERM)
        process = node.shard.process
        yield from until(lambda: process.poll() is not None, f"{node.name} did not stop")
        if process.returncode:
            raise LocalError(f"{node.name} stopped with status {process.returncode}")
        yield from self._last(rng)
        node.start(afresh)

    def _replace(self, node: Node, rng: random.Random) -> Play:
        address, request = Address.parse(node.shard.address), pb.DrainRequest(token=ADMIN.token)

        def is_drained() -> bool:
            with suppress(OSError):  # it refuses while Redis is away
                return call(address, None, "Drain", request, pb.ClusterStatus, 5).state == pb.GONE
            return False

        yield from until(is_drained, f"{node.name} did not drain", every_s=1)
        yield from self._restart(node, rng, afresh=True)

    def _freeze(self, victim: Node | Engine, rng: random.Random) -> Play:
        os.kill(victim.pid, signal.SIGSTOP)
        yield from self._last(rng)
        os.kill(victim.pid, signal.SIGCONT)

    def _stutter(self, node: Node, rng: random.Random) -> Play:
        for _ in self._last(rng):
            os.kill(node.pid, signal.SIGSTOP)
            resume_at = time.monotonic() + _LATE_S
            while time.monotonic() < resume_at:
                yield
            os.kill(node.pid, signal.SIGCONT)
            yield

    def _starve(self, node: Node, rng: random.Random) -> Play:
        limits = resource.prlimit(node.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(node.pid, resource.RLIMIT_NOFILE, (_FEW_DESCRIPTORS, limits[1]))
        yield from self._last(rng)
        resource.prlimit(node.pid, resource.RLIMIT_NOFILE, limits)

    def _step_clock(self, node: Node, rng: random.Random) -> Play:
        node.clock.shift(rng.choice((-300, 7200)))
        yield from self._last(rng)
        node.clock.shift(0)

    def _crowd(self, node: Node, rng: random.Random) -> Play:
        with closing(pool := _pool_to(node)):
            crowd = [pool.take(Deadline.allowing(_PATIENCE_S)) for _ in range(_CROWD)]
            yield from self._last(rng)
            for channel in crowd:
                pool.give_back(channel, reusable=False)

    def _hog(self, node: Node, rng: random.Random) -> Play:
        sizes = np.full(MEMORY_BYTES // 4096, 4096)
        reserve = pb.Reserve(keys=rng.randbytes(KEY_BYTES * len(sizes)), sizes=pack_numbers(sizes))
        with closing(pool := _pool_to(node)):
            channel = pool.take(Deadline.allowing(_PATIENCE_S))
            channel.ask(pb.Request(reserve=reserve), "reserved")
            yield from self._last(rng)
            pool.give_back(channel, reusable=False)

    def _purge(self, node: Node, rng: random.Random) -> Play:
        address, request = Address.parse(node.shard.address), pb.PurgeRequest(token=ADMIN.token)
        # The purge goes on after the call has given up waiting for the other shards.
        with suppress(TimeoutError):
            call(address, None, "Purge", request, pb.PurgeReply, 0.5)
        yield

    def _demote_redis(self, cluster: LocalCluster, rng: random.Random) -> Play:
        with redis.Redis.from_url(cluster.redis_url) as server:
            server.replicaof(*map(str, free_address()))
            yield from self._last(rng)
            server.replicaof("NO", "ONE")

    def _hide(self, drive: Drive, rng: random.Random) -> Play:
        away = drive.folder.rename(drive.path / "away")
        yield from self._last(rng)
        # A shard that started meanwhile has made the folder anew.
        drive.folder.mkdir(exist_ok=True)
        for tenant in away.iterdir():
            (drive.folder / tenant.name).mkdir(exist_ok=True)
            for path in tenant.iterdir():
                path.rename(drive.folder / tenant.name / path.name)
        shutil.rmtree(away)

    def _cut_off(self, node: Node, rng: random.Random) -> Play:
        node.host.cut_off()
        yield from self._last(rng)
        node.host.plug_in()

    def _kill_engine(self, engine: Engine, rng: random.Random) -> Play:
        engine.report()
        engine.start()
        yield

    def _empty_redis(self, cluster: LocalCluster, rng: random.Random) -> Play:
        cluster.stop_redis()
        yield from self._last(rng)
        cluster.start_redis()

    def _fill(self, drive: Drive, rng: random.Random) -> Play:
        filler = drive.path / "filler"
        with filler.open("wb", buffering=0) as file:
            for _ in self._last(rng):
                with suppress(OSError):  # again and again, as its shard frees room
                    while file.write(bytes(1 << 20)):
                        pass
                yield
        filler.unlink()

    def _damage(
        self, harm: Callable[[Path, random.Random], None]
    ) -> Callable[[Drive, random.Random], Play]:
        def play(drive: Drive, rng: random.Random) -> Play:
            for folder, _, names in os.walk(drive.folder):
                for name in sorted(names):
                    if rng.random() < _DAMAGED_SHARE:
                        with suppress(FileNotFoundError):  # reclaimed just now
                            harm(Path(folder, name), rng)
            yield

        return play


def until(condition: Callable[[], object], otherwise: str, every_s: float = 0) -> Play:
    give_up_at = time.monotonic() + _PATIENCE_S
    while not condition():
        if (asked_at := time.monotonic()) > give_up_at:
            raise LocalError(f"{otherwise} in {_PATIENCE_S:g} s")
        yield
        while time.monotonic() < asked_at + every_s:
            yield


def _pool_to(node: Node) -> ConnectionPool:
    address, deadline = Address.parse(node.shard.address), Deadline.allowing(_PATIENCE_S)
    host, offer = sign_in(address, Credentials(TOKEN), deadline)
    return ConnectionPool(TcpClientEnd(Address(host, offer.frames_port)), offer.ticket)


def _corrupt(path: Path, rng: random.Random) -> None:
    """Anywhere, and at the end, where a segment's index is."""
    with path.open("r+b") as file:
        size_bytes = file.seek(0, os.SEEK_END)
        for span_bytes in rng.choices((size_bytes, size_bytes, min(size_bytes, 4096)), k=4):
            offset, length = size_bytes - rng.randint(0, span_bytes), rng.choice((1, 1, 4096))
            with suppress(OSError):  # a hole in a file on a full drive
                os.pwrite(file.fileno(), rng.randbytes(min(length, size_bytes - offset)), offset)


def _cut_short(path: Path, rng: random.Random) -> None:
    os.truncate(path, rng.randint(0, path.stat().st_size))

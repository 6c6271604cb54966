"""What a soak runs and breaks: shards on several hosts, small drives, and client processes."""

import shutil
import signal
import time
from contextlib import ExitStack
from pathlib import Path

from kvstore.local import LocalShard, Worker, local_shard
from kvstore.wire.control import Credentials
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.host_clock import HostClock
from kvstore_loadtest.network import SWITCH_IP, Host, Network, run
from kvstore_loadtest.soak.load import Load, Tally

TOKEN, ADMIN = "soak", Credentials("soak-admin")
GRACE_S = 6
# Small, so that every tier turns over many times a minute.
MEMORY_BYTES = 8 << 20
_DISK_BYTES = 48 << 20
_BACKING_BYTES = 192 << 20
_FIRST_PORT = 7400
_PORTS = 20_000  # below those that the kernel hands out


class Drive:
    """A filesystem of its own in memory, which can be filled."""

    def __init__(self, stack: ExitStack, path: Path, size_bytes: int) -> None:
        self.name, self.path, self.folder = path.name, path, path / "kvstore"
        path.mkdir()
        run(["mount", "-t", "tmpfs", "-o", f"size={2 * size_bytes}", "tmpfs", str(path)])
        self.folder.mkdir()
        stack.callback(run, ["umount", "--lazy", str(path)])


class Node:
    """A shard's place, across its restarts."""

    def __init__(self, site: "Site", name: str, host: Host) -> None:
        self.name, self.host, self.log = name, host, site.folder / f"{name}.log"
        self.drive = Drive(site.stack, site.folder / f"{name}-disk", _DISK_BYTES)
        self.clock = HostClock(site.folder / f"{name}-clock")
        # Whether it has been told to end.
        self.is_ending = False
        self._site, self._life = site, site.stack.enter_context(ExitStack())
        self.start(afresh=True)

    @property
    def pid(self) -> int:
        return self.shard.process.pid

    def start(self, afresh: bool = False) -> None:
        """Afresh it is another shard: a new id, a new address and an empty disk."""
        self._life.close()
        if afresh:
            self._number = self._site.next_number()
            shutil.rmtree(self.drive.folder, ignore_errors=True)
        flags = {
            "--id": f"{self.name}-{self._number}",
            "--listen": f"{self.host.ip}:{_FIRST_PORT + self._number % _PORTS}",
            "--redis": self._site.cluster.redis_url,
            "--disk": f"{self.drive.folder}:{_DISK_BYTES}",
            "--disk-writes-per-day": "1000T",
            "--grace": GRACE_S,
            "--token": TOKEN,
            "--admin-token": ADMIN.token,
        }
        # One seed in two runs without a backing store, and so with spare copies on the disks.
        if self._site.seed % 2:
            backing = self._site.backing.folder.as_uri()
            flags |= {"--copies": 2, "--backing": backing, "--backing-size": _BACKING_BYTES}
        logged = [
            *self.host.within,
            *self.clock.within,
            "sh",
            "-c",
            'exec "$@" 2>>"$0"',
            str(self.log),
        ]
        self.shard: LocalShard = self._life.enter_context(
            local_shard(MEMORY_BYTES, *(f"{n}={v}" for n, v in flags.items()), within=logged)
        )
        self.is_ending = False

    def end(self, by_signal: signal.Signals) -> None:
        self.is_ending = True
        self.shard.process.send_signal(by_signal)


class Engine:
    """A process with clients."""

    def __init__(self, site: "Site", name: str) -> None:
        self.name, self.log = name, site.folder / f"{name}.log"
        self._site, self._life = site, site.stack.enter_context(ExitStack())
        self.start()

    def start(self) -> None:
        """The one before is killed, wherever it is in a call."""
        self._life.close()
        site = self._site
        addresses = [node.shard.address for node in site.lasting_nodes]
        self.load = self._life.enter_context(
            Worker(Load, addresses, TOKEN, site.seed, site.began_at, site.next_number(), self.log)
        )
        self.pid = self.load.call(Load.pid)

    def report(self) -> None:
        self._site.tally.add(self.load.call(Load.take_tally))


class Site:
    """Those that last are never ended, so that what they leak adds up."""

    def __init__(self, stack: ExitStack, folder: Path, seed: int) -> None:
        self.stack, self.folder, self.seed = stack, folder, seed
        self.tally = Tally()
        self._number = 0
        network = Network(stack)
        self.cluster = stack.enter_context(LocalCluster(redis_host=SWITCH_IP, admin=ADMIN))
        self.backing = Drive(stack, folder / "backing", _BACKING_BYTES)
        # Shards on the clients' own host are reached by shared memory, and come first by name.
        self.lasting_nodes = [Node(self, "local", Host()), Node(self, "remote", network.add_host())]
        self.passing_nodes = [
            Node(self, "local-passing", Host()),
            Node(self, "remote-passing", network.add_host()),
        ]
        self.nodes = self.lasting_nodes + self.passing_nodes
        self.settle()
        self.began_at = time.monotonic()
        self.lasting_engine = Engine(self, "client")
        self.passing_engine = Engine(self, "client-passing")
        self.engines = [self.lasting_engine, self.passing_engine]

    def next_number(self) -> int:
        self._number += 1
        return self._number

    def settle(self) -> None:
        self.cluster.settle(*(node.shard for node in self.nodes))

"""Hosts on one machine: network namespaces around a switch, with no way out."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count

from kvstore.local import LocalError, child_process

SWITCH_IP = "192.0.2.1"
_UNSHARE = ["unshare", "--net", "--mount", "--map-root-user"]
_ISOLATED_PID = "KVSTORE_ISOLATED_PID"


def isolate() -> None:
    """Starts this program anew, with a network and mounts of its own. Only there does it return."""
    if os.environ.get(_ISOLATED_PID) == str(os.getpid()):
        return
    os.environ["PATH"] += ":/usr/sbin:/sbin"  # where ip may be
    run([*_UNSHARE, "ip", "link"])
    os.environ[_ISOLATED_PID] = str(os.getpid())
    os.execvp("unshare", [*_UNSHARE, sys.executable, *sys.orig_argv[1:]])


def run(command: Sequence[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        cause = done.returncode and (done.stderr.strip() or f"status {done.returncode}")
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    if cause:
        raise LocalError(
            f"`{' '.join(command)}` failed: {cause}. "
            "This needs util-linux, iproute2 and the right to make user namespaces"
        )


@dataclass(frozen=True)
class Host:
    """By default the caller's own, which cannot be cut off."""

    ip: str = SWITCH_IP
    # The command that enters it.
    within: tuple[str, ...] = ()
    port: str = ""

    def cut_off(self) -> None:
        """Packets vanish, and nobody is told."""
        _ip(f"link set {self.port} nomaster")

    def plug_in(self) -> None:
        _ip(f"link set {self.port} master switch up")


class Network:
    def __init__(self, stack: ExitStack) -> None:
        if _has_routes():
            raise LocalError("hosts are made only in a network namespace of our own")
        self._stack = stack
        self._numbers = count(1)
        _ip("link set lo up")
        _ip("link add name switch address 02:00:00:00:00:01 type bridge")
        _ip(f"address add {SWITCH_IP}/24 dev switch")
        _ip("link set switch up")

    def add_host(self) -> Host:
        return self._stack.enter_context(self.host())

    @contextmanager
    def host(self) -> Iterator[Host]:
        number = next(self._numbers)
        wait = ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"]
        with child_process(wait, stdout=subprocess.PIPE) as holder:
            assert holder.stdout
            holder.stdout.readline()
            within = "nsenter", "--net", "--target", str(holder.pid)
            host = Host(f"192.0.2.{10 + number}", within, f"port{number}")
            _ip(f"link add name {host.port} type veth peer name eth0 netns {holder.pid}")
            _ip(f"address add {host.ip}/24 dev eth0", within)
            _ip("link set lo up", within)
            _ip("link set eth0 up", within)
            host.plug_in()
            yield host


def _ip(arguments: str, within: Sequence[str] = ()) -> None:
    run([*within, "ip", *arguments.split()])


def _has_routes() -> bool:
    with open("/proc/self/net/route") as table:
        return len(table.readlines()) > 1

"""Stands in for a container engine, with bubblewrap and network namespaces.

An image is a folder over this machine's /usr and Python, which take the place of its base.
"""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from kvstore_loadtest import network

REPOSITORY = Path(__file__).parents[2]
CHART = REPOSITORY / "deploy/helm/kvstore"
BUILT = REPOSITORY / "build/image"
GATEWAY = network.SWITCH_IP
_BASE = ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", sys.base_prefix]
_HOSTS_BYTES = 8192


def tool(name):
    return shutil.which(name, path=REPOSITORY / ".venv/operations/bin") or shutil.which(name)


def run(*command, **settings):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=280, **settings
    )
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


@contextmanager
def running(command, log):
    with log.open("a") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@dataclass
class Image:
    root: str
    env: dict = field(default_factory=lambda: {"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin"})
    workdir: str = "/"
    user: str = "0"
    entrypoint: list = field(default_factory=list)
    cmd: list = field(default_factory=list)

    @classmethod
    def built(cls):
        return cls(**json.loads((BUILT / "image.json").read_text()))

    def sandbox(self, env, mounts, user=None, read_only=False, also=(), capabilities=()):
        """What goes before a command, which is then process 1. `mounts` are by their targets."""
        flags = [tool("bwrap"), "--bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        flags += ["--unshare-user", "--uid", str(self.user if user is None else user).split(":")[0]]
        flags += ["--unshare-pid", "--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
        for capability in capabilities:
            flags += ["--cap-add", f"CAP_{capability}"]
        for path in (*_BASE, *also):
            flags += ["--ro-bind-try", path, path]
        for target, source in mounts.items():
            flags += ["--bind", source, target]
        flags += ["--remount-ro", "/"] if read_only else ["--tmpfs", "/tmp"]
        flags += ["--chdir", self.workdir, "--clearenv"]
        for name, value in (self.env | env).items():
            flags += ["--setenv", name, value]
        return [*map(str, flags), "--"]


def terminate(container, grace_s):
    """Returns its exit status."""
    if container.poll() is None:
        for inside in psutil.Process(container.pid).children():
            inside.send_signal(signal.SIGTERM)
    return container.wait(grace_s)


class Network(network.Network):
    """With a hosts file in place of DNS."""

    def __init__(self, stack, folder):
        super().__init__(stack)
        self.hosts_file = folder / "hosts"
        self.hosts_file.touch()
        self._names = {}

    def publish(self, ips_by_name):
        """Containers have the file mounted, so it is overwritten in place and never cut short."""
        self._names |= ips_by_name
        lines = [f"{ip} {name}\n" for name, ips in self._names.copy().items() for ip in ips]
        with self.hosts_file.open("r+") as file:
            file.write("".join(lines).ljust(_HOSTS_BYTES, "\n"))

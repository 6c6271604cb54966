"""Mooncake's and LMCache's servers, from a folder that `pip install --target` has filled."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryFile

from kvstore.local import LocalError, child_process
from kvstore.wire.address import Address
from kvstore_loadtest.bench import lmcache, mooncake
from kvstore_loadtest.bench.stores import TIMEOUT_S, Server
from kvstore_loadtest.network import isolate, run
from kvstore_loadtest.redis_server import free_address

_PACKAGES = {"Mooncake": "mooncake-transfer-engine-non-cuda", "LMCache": "lmcache"}
_LOG_TAIL_BYTES = 1500


def peer_versions(folder: Path) -> dict[str, str]:
    found = {each.name: each.version for each in distributions(path=[str(folder)])}
    if missing := [package for package in _PACKAGES.values() if package not in found]:
        raise LocalError(
            f"{folder} lacks {' and '.join(missing)}: fill it with "
            "`pip install --no-deps --target FOLDER -r loadtest/peers.txt`"
        )
    return {name: found[package] for name, package in _PACKAGES.items()}


def enter_sandbox(folder: Path) -> None:
    """Starts this program anew with only loopback, as Mooncake binds every interface."""
    isolate()
    run(["ip", "link", "set", "lo", "up"])
    run(["mount", "-t", "tmpfs", "bench", "/dev/shm"])  # LMCache would leave its pool behind
    sys.path.append(str(folder))  # workers inherit it
    os.environ.update(lmcache.VARIABLES | mooncake.VARIABLES)


@contextmanager
def peer_server(folder: Path, command: list[str], address: Address) -> Iterator[int]:
    """Yields the server's process ID once it listens."""
    variables = os.environ | {"PYTHONPATH": str(folder)}
    with (
        TemporaryFile() as log,
        child_process(command, stdout=log, stderr=log, env=variables) as process,
    ):
        _await_listening(process, address, log.fileno())
        yield process.pid


@contextmanager
def peer_servers(folder: Path, total_bytes: int) -> Iterator[dict[str, Server]]:
    """Each has room to spare, so that none nears the mark at which it evicts."""
    room_bytes = mooncake.room_for(total_bytes)
    with ExitStack() as stack:

        def start(command: list[str], address: Address) -> int:
            return stack.enter_context(peer_server(folder, command, address))

        started = {}
        # Stores that share a master would put blocks into each other's segments.
        shared, own, store = free_address(), free_address(), free_address()
        master_pid = start(mooncake.master_command(folder, shared, free_address()), shared)
        own_pid = start(mooncake.master_command(folder, own, free_address()), own)
        pids = [master_pid, start(mooncake.store_command(folder, shared, store, room_bytes), store)]
        started["mooncake-tcp"] = Server(str(shared), pids, mooncake.over_tcp)
        started["mooncake-shm"] = Server(str(store), pids, mooncake.through_shared_memory)
        started["mooncake-own"] = Server(str(own), [own_pid], mooncake.with_own_segment)
        for name, shares in (("lmcache-tcp", False), ("lmcache-shm", True)):
            pid = start(lmcache.command(at := free_address(), room_bytes, shares), at)
            started[name] = Server(str(at), [pid], lmcache.LMCache)
        yield started


def _await_listening(process: "subprocess.Popen[str]", address: Address, log: int) -> None:
    give_up_at = time.monotonic() + 2 * TIMEOUT_S
    while process.poll() is None and time.monotonic() < give_up_at:
        with suppress(ConnectionRefusedError), socket.create_connection(address):
            return
        time.sleep(0.05)
    tail = os.pread(log, _LOG_TAIL_BYTES, max(os.fstat(log).st_size - _LOG_TAIL_BYTES, 0))
    raise LocalError(f"a peer did not start: {process.args!r}\n{tail.decode(errors='replace')}")

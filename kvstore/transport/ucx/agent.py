"""A thin wrapper around NIXL's agent, whose errors say how to fix them."""

import ctypes
import importlib
import importlib.util
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from kvstore.base.arrays import Extents
from kvstore.base.units import format_size
from kvstore.transport.ucx.hardware import has_rdma, memlock_shortfall

# One for each major version of CUDA. Either works with no GPU.
_PACKAGES = ("nixl_cu13", "nixl_cu12")
# NIXL's own wrapper makes this 0, and an idle agent then spins a whole core.
_IDLE_POLL_US = 100_000


class UcxError(ConnectionError):
    """UCX is missing or has failed. Callers treat this as they do any broken connection."""


def find_library() -> str:
    """Two of NIXL's builds cannot be in one process, so this follows the engine's choice."""
    loaded = [name for name in _PACKAGES if name in sys.modules]
    cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or ""
    matching = [name for name in _PACKAGES if name == f"nixl_cu{cuda.partition('.')[0]}"]
    for name in (*loaded, *matching, *_PACKAGES):
        if importlib.util.find_spec(name):
            return name
    raise UcxError(
        "UCX needs NIXL, which is not installed: `pip install --no-deps nixl-cu12`, "
        "or the `ucx` extra where torch is wanted too"
    )


class Agent:
    """One NIXL agent, for a client's `StagingPool` or a shard's `RegistrationProcess`.

    An agent that `serves` answers peers from a thread of its own. Any other moves bytes only while
    `is_done` is polled. It has no lock, so only one thread may use it at a time.
    """

    def __init__(self, loopback: bool, serves: bool) -> None:
        # NIXL brings a libnl and also loads the system's. Unless that comes first, the two are
        # linked crosswise and the process crashes as it exits.
        with suppress(OSError):
            ctypes.CDLL("libnl-route-3.so.200")
        try:
            self._nixl = nixl = importlib.import_module(f"{find_library()}._bindings")
        except ImportError as error:
            raise UcxError(f"NIXL does not load ({error}): install it again") from None
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = serves, _IDLE_POLL_US
        # UCX_* variables override these. Its TCP ports admit anyone, so as few as can be are open.
        settings = ["TCP_CONN_NB=y"]
        if loopback:
            settings.append("NET_DEVICES=lo")
        elif has_rdma():
            settings.append("TLS=^tcp")
        with _failing("start", "see `kvstore doctor`, UCX_TLS and UCX_NET_DEVICES"):
            self._agent = nixl.nixlAgent(f"kvstore-{secrets.token_hex(8)}", config)
            # Its destructor can crash once a peer has died, and waits for threads lost in a fork.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._agent))
            self._agent.createBackend("UCX", {"engine_config": ",".join(settings)})
        self._host_bytes = 0

    def register(self, address: int, size_bytes: int, gpu: int | None = None) -> None:
        shortfall = memlock_shortfall(self._host_bytes + size_bytes) if gpu is None else None
        with _failing(f"register {format_size(size_bytes)}", shortfall or "see `kvstore doctor`"):
            place = np.array([[address, size_bytes, gpu or 0]], np.int64)
            self._agent.registerMem(self._nixl.nixlRegDList(self._kind(gpu), place))
        self._host_bytes += size_bytes if gpu is None else 0

    def deregister(self, address: int, size_bytes: int, gpu: int | None = None) -> None:
        with _failing("deregister memory"):
            place = np.array([[address, size_bytes, gpu or 0]], np.int64)
            self._agent.deregisterMem(self._nixl.nixlRegDList(self._kind(gpu), place))
        self._host_bytes -= size_bytes if gpu is None else 0

    def metadata(self) -> bytes:
        """Returns what a peer needs: this agent's address, and the keys to its memory."""
        return bytes(self._agent.getLocalMD())

    def add_peer(self, metadata: bytes) -> str:
        """Returns that agent's name."""
        with _failing("reach the shard", "see `kvstore doctor` on both hosts"):
            return str(self._agent.loadRemoteMD(metadata).decode())

    def remove_peer(self, name: str) -> None:
        with suppress(self._nixl.nixlNotFoundError):  # NIXL forgets a dead one by itself
            self._agent.invalidateRemoteMD(name)

    def start(self, name: str, ours: Extents, theirs: Extents, gpu: int | None, write: bool) -> int:
        """Each row is an address and a length. Returns a handle to poll and to release."""
        nixl = self._nixl
        with _failing("start a transfer"):
            handle: int = self._agent.createXferReq(
                nixl.NIXL_WRITE if write else nixl.NIXL_READ,
                self._describe(ours, gpu),
                self._describe(theirs, None),
                name,
            )
            try:
                self._agent.postXferReq(handle)
            except Exception:
                self.release(handle)
                raise
        return handle

    def is_done(self, handle: int) -> bool:
        with _failing("finish a transfer"):
            return bool(self._agent.getXferStatus(handle) == self._nixl.NIXL_SUCCESS)

    def release(self, handle: int) -> None:
        """Frees the handle. This does not stop the transfer, whose bytes still arrive."""
        self._agent.releaseXferReq(handle)

    def _kind(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _describe(self, places: Extents, gpu: int | None) -> Any:
        rows = np.full((len(places), 3), gpu or 0, np.int64)
        rows[:, :2] = places
        return self._nixl.nixlXferDList(self._kind(gpu), rows)


@contextmanager
def _failing(action: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's have no common base
        raise UcxError(f"UCX could not {action} ({error}){remedy and ': '}{remedy}") from None

"""`ucx` beside the bare binding, and beside `ucx_perftest`."""

import os
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np

import kvstore
from kvstore.client.buffers import HostBuffers
from kvstore.local import LocalError, child_process, local_shard
from kvstore.store.arena import create_arena
from kvstore.transport.owned import OwnedMemory
from kvstore.transport.ucx.agent import Agent
from kvstore.transport.ucx.registration import RegistrationProcess
from kvstore_loadtest.paths.turns import BLOCK_SIZES, CONNECT_S, Chain, Report, in_turns, rate_of

_PERFTEST_S = 120.0


class _Bare:
    """One batch straight between two registered buffers, polled without a pause."""

    def __init__(self, total_bytes: int) -> None:
        with open(create_arena(total_bytes), "rb") as arena:
            self._gate = RegistrationProcess(arena.fileno(), loopback=True)
        self._memory = np.ones(total_bytes, np.uint8)
        self._agent = Agent(loopback=True, serves=False)
        self._agent.register(self._memory.ctypes.data, total_bytes)
        self._name = self._agent.add_peer(self._gate.key.remote_key.agent)

    def close(self) -> None:
        self._gate.close()

    def move(self, block_bytes: int, write: bool) -> float:
        starts = np.arange(len(self._memory) // block_bytes) * block_bytes
        ours, theirs = (
            np.column_stack([starts + address, np.full_like(starts, block_bytes)])
            for address in (self._memory.ctypes.data, self._gate.key.remote_key.arena_address)
        )

        def work() -> None:
            handle = self._agent.start(self._name, ours, theirs, None, write)
            while not self._agent.is_done(handle):
                pass
            self._agent.release(handle)

        return rate_of(len(starts) * block_bytes, work)


class _Owner:
    """Passes arrays to the client as a connector passes its windows, so that none is staged."""

    def __init__(self) -> None:
        self._buffers: dict[int, HostBuffers] = {}

    def buffers_of(self, array: np.ndarray) -> HostBuffers:
        if id(array) not in self._buffers:
            flat = array.reshape(-1).view(np.uint8)
            owner = OwnedMemory(flat, flat.ctypes.data)
            sizes = np.full(len(array), array[0].nbytes)
            self._buffers[id(array)] = HostBuffers([flat.data], sizes, owner)
        return self._buffers[id(array)]


def _perftest(test: str, block_bytes: int, blocks: int) -> float:
    """Its server listens on every interface until our client has come."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = ["ucx_perftest", "-p", str(free.getsockname()[1])]
    asked = ["127.0.0.1", "-t", test, "-s", str(block_bytes), "-n", str(blocks), "-w", "2", "-f"]
    give_up_at = time.monotonic() + CONNECT_S
    with child_process(command, stdout=subprocess.DEVNULL) as server:
        while True:
            done = subprocess.run(
                [*command, *asked], capture_output=True, text=True, timeout=_PERFTEST_S
            )
            if not done.returncode:
                # The last line ends in MiB/s and messages/s, each the average and then overall.
                return float(done.stdout.split()[-3]) * 2**20 / 1e9
            if server.poll() is not None or time.monotonic() > give_up_at:
                raise LocalError(f"ucx_perftest failed: {done.stdout[-300:]}{done.stderr[-300:]}")


def run_bench(total_bytes: int, perftest: bool, step: Callable[[str], None]) -> Report:
    rows = []
    with (
        local_shard(total_bytes, "--ucx") as shard,
        kvstore.connect(shard.address, "ucx", timeout_s=CONNECT_S) as cache,
        closing(_Bare(total_bytes)) as bare,
    ):
        for size in (size for size in BLOCK_SIZES if size <= total_bytes):
            step(f"Blocks of {size >> 20} MiB")
            count = total_bytes // size
            blocks = np.random.default_rng(0).integers(1 << 62, size=(count, size // 8))
            into, chain = blocks.copy(), Chain(cache, blocks)
            direct = Chain(cache, blocks, _Owner().buffers_of)
            for what, write, ours in (
                ("put", True, chain.put),
                ("get", False, partial(chain.get, into)),
                ("connector's put", True, direct.put),
                ("connector's get", False, partial(direct.get, into)),
            ):
                limits = {"bare NIXL": partial(bare.move, size, write)}
                if perftest:
                    test = "ucp_put_bw" if write else "ucp_get"
                    limits["ucx_perftest"] = partial(_perftest, test, size, count)
                rows += [in_turns(what, size, ours, *limit) for limit in limits.items()]
    chosen = (
        f"{name}={os.environ.get(name, 'default')}" for name in ("UCX_TLS", "UCX_NET_DEVICES")
    )
    return Report(", ".join(chosen), rows)

"""How much of a shard's CPU time a lookup waits through while the shard does maintenance."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np

import kvstore
from kvstore.client.connection_pool import ConnectionPool
from kvstore.keys import KEY_BYTES, Key
from kvstore.local import LocalShard, Worker
from kvstore.transport.tcp import TcpClientEnd
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import call, sign_in
from kvstore.wire.deadline import Deadline
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.cluster.prompts import Figures

_BLOCKS, _PROMPT_BLOCKS, _BLOCK_BYTES = 4 << 20, 512, 64


def measure_stalls(blocks: int = _BLOCKS) -> Figures:
    figures: Figures = {}
    with TemporaryDirectory() as folder, LocalCluster() as cluster:

        def start(name: str) -> LocalShard:
            return cluster.add(2 * blocks * _BLOCK_BYTES, "--disk", f"{folder}/{name}:16GiB")

        @contextmanager
        def watching(what: str) -> Iterator[None]:
            result = prober.start(_Prober.watch)
            yield
            os.kill(prober_pid, signal.SIGUSR1)
            figures[f"The longest wait of a lookup during {what}, ms of CPU"] = result() * 1e3

        cluster.settle(first := start("first"))
        with Worker(_Prober, first.address, first.process.pid) as prober:
            prober_pid = prober.call(_Prober.pid)
            with watching(f"growth to {blocks:,} blocks"), kvstore.connect(first.address) as cache:
                payload = np.zeros((_PROMPT_BLOCKS, _BLOCK_BYTES), np.uint8)
                for number in range(blocks // _PROMPT_BLOCKS):
                    keys = [Key(os.urandom(KEY_BYTES)) for _ in payload]
                    for key in keys:
                        key.run = 1 + number * 2654435761 % 0xFFFFFFFF
                    cache.put(keys, payload, model=f"model {number % 2}")
            with watching("a purge of half of them"):
                request = pb.PurgeRequest(model="model 0")
                call(Address.parse(first.address), None, "Purge", request, pb.PurgeReply, 60)
                while cluster.status(first).cluster.live[0].erasing:
                    time.sleep(0.2)
            with watching("a join"):
                cluster.settle(first, start("second"), timeout_s=900)
                time.sleep(5)
    return figures


class _Prober:
    """Sends lookups to one shard from a process of its own, so that no GIL delays its readings."""

    def __init__(self, address: str, shard_pid: int) -> None:
        host, offer = sign_in(Address.parse(address), "", Deadline.allowing(10))
        self._pool = ConnectionPool(TcpClientEnd(Address(host, offer.frames_port)), offer.ticket)
        self._clock = ~shard_pid << 3 | 2
        self._told_to_stop: list[int] = []
        signal.signal(signal.SIGUSR1, lambda number, _: self._told_to_stop.append(number))

    def pid(self) -> int:
        return os.getpid()

    def watch(self) -> float:
        """Returns the most CPU time that the shard used during one lookup, once signalled."""
        request, most_s = pb.Request(lookup=pb.LookupRequest(keys=os.urandom(512 * KEY_BYTES))), 0.0
        while not self._told_to_stop:
            time.sleep(0.002)
            before_s = time.clock_gettime(self._clock)
            self._pool.run(lambda channel, _: channel.ask(request, "lookup"), Deadline.allowing(60))
            most_s = max(most_s, time.clock_gettime(self._clock) - before_s)
        self._told_to_stop.clear()
        return most_s

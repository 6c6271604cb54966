"""Background loads and saves of paged KV, through a real shard."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

import kvstore
from kvstore.client import Client, calls
from kvstore.client.buffers import StreamedBuffers
from kvstore.engine.load_windows import LoadWindows
from kvstore.engine.loader import Loader
from kvstore.engine.paged import PagedKV, _IndexCopier
from kvstore.engine.runs import BlockFormat, Run, TransferResult
from kvstore.engine.saver import Saver
from kvstore.transport.ucx.client_end import UcxClientEnd
from kvstore.wire.deadline import Deadline
from kvstore_loadtest.slow_link import SlowLink
from support import DEVICES, KIB, MIB, chain, command, held, noise, status, wait_until

LAYERS, BLOCKS, PARTS, PAGE_BYTES = 3, 40, 2, 4 * KIB
BLOCK_BYTES = LAYERS * PARTS * PAGE_BYTES
FORMAT = BlockFormat(BLOCK_BYTES, PARTS)
KEYS = chain("a", BLOCKS * PARTS)


class Replica:
    """Block n is page n."""

    def __init__(self, client, device):
        self.memory = noise(device, LAYERS, BLOCKS, PARTS, PAGE_BYTES)
        self.paged = PagedKV(list(self.memory), 1)
        self.loader = Loader(client, self.paged.device, BLOCK_BYTES)
        self.saver = Saver(client, self.paged.device, BLOCK_BYTES)

    def save(self, parent=None, hold_s=30):
        gather = partial(self.paged.gather, self.paged.table(range(BLOCKS)))
        return self.saver.save(Run(FORMAT, KEYS, gather, parent), hold_s)

    def load(self, allowance_s=None, blocks=BLOCKS):
        scatter = partial(self.paged.scatter, self.paged.table(range(BLOCKS)))
        return self.loader.load([Run(FORMAT, KEYS[: blocks * PARTS], scatter)], allowance_s)

    def close(self):
        self.loader.close()
        self.saver.close()


@pytest.fixture(params=[*DEVICES, "the GPU's way on a CPU"])
def device(request, monkeypatch):
    if request.param in ("cpu", "cuda"):
        return request.param
    monkeypatch.setattr("kvstore.engine.paged._HostCopier", _IndexCopier)
    monkeypatch.setattr(LoadWindows, "_is_staged", True)
    monkeypatch.setattr(UcxClientEnd, "reaches", lambda end, device: False)
    return "cpu"


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(kvstore.connect(*arguments, timeout_s=10))


@pytest.fixture
def replica(shard, connect, device, monkeypatch):
    sizes = dict.fromkeys(("cpu", "cuda"), 3 * BLOCK_BYTES)
    monkeypatch.setattr("kvstore.engine.copy_stream._BUFFER_BYTES", sizes)
    with ExitStack() as stack:

        def start(address=shard.address, transport="auto"):
            return stack.enter_context(closing(Replica(connect(address, transport), device)))

        yield start


def test_what_one_saves_another_loads(replica, transport):
    a, b = replica(transport=transport), replica(transport=transport)
    assert a.save().ended.result() == TransferResult(BLOCKS)
    result = b.load().result()
    assert (result.blocks, result.shortfall) == (BLOCKS, None)
    assert torch.equal(a.memory, b.memory)


def test_loads_are_exact_while_a_model_computes(replica, transport):
    a, b = replica(transport=transport), replica(transport=transport)
    weights = torch.eye(512, device=a.memory.device).roll(1, 0)
    hidden = inputs = torch.randint(16, weights.shape, device=weights.device).float()
    layers = 0
    for start in (lambda: a.save().ended, b.load, b.load):
        b.memory.zero_()
        job = start()
        while not job.done():
            hidden, layers = weights @ hidden, layers + 1
        assert job.result().blocks == BLOCKS
    assert torch.equal(a.memory, b.memory)
    assert torch.equal(hidden, inputs.roll(layers, 0))


def test_a_save_lets_go_of_the_pages_before_the_tier_has_them(replica):
    a, b = replica(), replica()
    saved = a.memory.clone()
    with held(Client, "put"):
        saving = a.save()
        assert saving.released.wait(30)
        a.memory.zero_()
    assert saving.ended.result().blocks == b.load().result().blocks == BLOCKS
    assert torch.equal(b.memory, saved)


def test_a_load_is_one_exchange_with_each_shard(replica, start_cluster):
    cluster = start_cluster()
    cluster.settle(*(shards := [cluster.add(16 * MIB) for _ in range(3)]))
    a, b = replica(shards[0].address), replica(shards[0].address)
    assert a.save().ended.result().blocks == BLOCKS
    with patch.object(calls, "read", wraps=calls.read) as read:
        assert b.load().result().blocks == BLOCKS
    assert read.call_count == len(shards)
    assert torch.equal(a.memory, b.memory)


def test_over_a_network_a_load_is_one_get_once_the_link_has_proved_fast(replica):
    replica().save().ended.result()
    b = replica(transport="tcp")
    with patch.object(Client, "get", autospec=True, side_effect=Client.get) as get:
        counts = [(b.load(3600).result().blocks, get.call_count) for _ in "ab"]
    # The first load begins with a short get, which measures the link.
    assert counts == [(BLOCKS, 2), (BLOCKS, 3)]


def test_a_short_load_does_not_wait_behind_long_ones(replica, monkeypatch):
    monkeypatch.setattr("kvstore.engine.loader._CLASS_LIMITS_BYTES", (BLOCK_BYTES, 1 << 62))
    a, b = replica(), replica()
    a.save().ended.result()
    scatter, go = b.paged.scatter, threading.Event()
    with patch.object(b.paged, "scatter", lambda *arguments: go.wait(30) and scatter(*arguments)):
        long_loads = [b.load() for _ in range(4)]
    assert b.load(blocks=1).result(30).blocks == 1
    assert not any(load.done() for load in long_loads)
    go.set()
    assert [load.result().blocks for load in long_loads] == [BLOCKS] * 4


def test_a_load_whose_lease_is_lost_counts_nothing(replica, shard):
    a, b = replica(), replica()
    a.save().ended.result()
    with held(PagedKV, "scatter", after_calls=2) as reached:
        load = b.load()
        wait_until(reached)
        assert command("purge", shard.address, "--all").returncode == 0
    assert load.result().blocks == 0


def test_a_block_that_lacks_a_part_does_not_count(replica, connect, shard):
    stored = noise("cpu", 5 * PARTS - 1, BLOCK_BYTES // PARTS)
    assert connect(shard.address).put(KEYS[: len(stored)], stored) == len(stored)
    result = replica().load().result()
    assert (result.blocks, result.shortfall) == (4, "evicted")


def test_blocks_whose_parent_is_gone_are_not_stored(replica, shard):
    assert replica().save(parent=bytes(16)).ended.result() == TransferResult(0, shortfall="evicted")
    assert status(shard).pool.written_bytes == 0


def test_a_load_that_falls_behind_recompute_is_given_up(replica, shard):
    replica().save().ended.result()
    with SlowLink(shard.address) as link:
        b = replica(link.address, "tcp")
        link.bytes_per_s = 1000
        result = b.load(allowance_s=0.04).result()
    assert (result.blocks, result.shortfall) == (0, "slow")


def test_a_single_get_is_given_up_as_soon_as_its_link_falls_behind(replica, shard):
    replica().save().ended.result()
    with SlowLink(shard.address) as link:
        b = replica(link.address, "tcp")
        assert b.load(3600).result().blocks == BLOCKS
        link.bytes_per_s = 1000
        with patch.object(Loader, "_is_safely_fast", return_value=True):
            result = b.load(allowance_s=8).result()
    assert (result.blocks, result.shortfall) == (0, "slow")


def test_a_streamed_get_earns_time_as_its_bytes_arrive():
    def fill(positions, end):
        for _ in positions:
            yield [memoryview(bytearray(10))]

    deadline = Deadline(ends_at=100, silence_s=1)
    buffers = StreamedBuffers(np.full(3, 10), fill, s_per_byte=0.5).pacing(deadline)
    windows = buffers.through(object()).to_fill(np.arange(3))
    assert [(deadline.ends_at, deadline.credit_s) for _ in windows] == [
        (100, 15),
        (105, 10),
        (110, 5),
    ]


def test_jobs_past_the_limit_are_refused_at_once(replica, monkeypatch):
    monkeypatch.setattr("kvstore.engine.saver.MAX_SAVES", 1)
    monkeypatch.setattr("kvstore.engine.loader.MAX_LOADS", 1)
    a = replica()
    with held(Client, "put"):
        first, refused = a.save(), a.save()
        assert refused.released.is_set()
        assert refused.ended.result(0) == TransferResult(0, shortfall="busy")
    assert first.ended.result().blocks == BLOCKS
    with held(Client, "get"):
        first, refused = a.load(), a.load()
        assert refused.result(0) == TransferResult(0, shortfall="busy")
    assert first.result().blocks == BLOCKS


def test_closing_ends_what_is_queued(replica):
    a = replica()
    a.save().ended.result()
    with held(Client, "get") as reached:
        loads = [a.load() for _ in range(4)]
        wait_until(reached)
        with patch.object(ThreadPoolExecutor, "shutdown"):  # which would wait for the held call
            a.close()
    assert [load.result().blocks for load in loads[2:]] == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_jobs_come_after_the_work_that_the_engine_has_queued(replica):
    a, b = replica(), replica()
    computed = noise("cuda", *a.memory.shape)
    torch.cuda._sleep(10**9)
    a.memory.copy_(computed)
    assert a.save().ended.result().blocks == BLOCKS
    torch.cuda._sleep(10**9)
    b.memory.zero_()  # the pages' last owner
    assert b.load().result().blocks == BLOCKS
    assert torch.equal(b.memory, computed)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_jobs_run_beside_the_forward_pass_that_follows(replica):
    a, b = replica(), replica()
    # The first use of a kernel, or of pinned memory, may wait for all streams.
    with held(Client, "put"):
        saving = a.save()
        saving.released.wait()
    assert saving.ended.result().blocks == b.load().result().blocks == BLOCKS
    b.memory.zero_()
    with held(Client, "get"), held(PagedKV, "gather"):
        saving, load = a.save(), b.load()
        torch.cuda._sleep(10**10)
    assert saving.ended.result().blocks == load.result().blocks == BLOCKS
    assert not torch.cuda.current_stream().query()
    assert torch.equal(b.memory, a.memory)

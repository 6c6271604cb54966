"""Background loads and saves of paged KV, through a real shard."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest.mock import patch

import pytest
import torch

import kvstore
from kvstore.client import Client
from kvstore.engine.loader import Loader
from kvstore.engine.paged import PagedKV
from kvstore.engine.runs import BlockFormat, Run, TransferResult
from kvstore.engine.saver import Saver
from kvstore_loadtest.slow_link import SlowLink
from support import DEVICES, KIB, chain, held, noise, status, wait_until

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
        def gather(first, blocks):
            self.paged.gather(range(first, first + len(blocks)), blocks)

        return self.saver.save(Run(FORMAT, KEYS, gather, parent), hold_s)

    def load(self, allowance_s=None):
        def scatter(first, blocks):
            self.paged.scatter(range(first, first + len(blocks)), blocks)

        return self.loader.load([Run(FORMAT, KEYS, scatter)], allowance_s)

    def close(self):
        self.loader.close()
        self.saver.close()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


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


def test_a_save_lets_go_of_the_pages_before_the_tier_has_them(replica):
    a, b = replica(), replica()
    saved = a.memory.clone()
    with held(Client, "put"):
        saving = a.save()
        assert saving.released.wait(30)
        a.memory.zero_()
    assert saving.ended.result().blocks == b.load().result().blocks == BLOCKS
    assert torch.equal(b.memory, saved)


def test_the_next_batch_arrives_while_one_is_scattered(replica, shard):
    a, b = replica(), replica()
    a.save().ended.result()
    with held(PagedKV, "scatter") as reached:
        load = b.load()
        wait_until(reached)
        # A batch is two blocks here. A third would overwrite the first.
        wait_until(lambda: status(shard).pool.read_bytes == 4 * BLOCK_BYTES)
    assert load.result().blocks == BLOCKS
    assert torch.equal(a.memory, b.memory)


def test_a_block_that_lacks_a_part_is_left_untouched(replica, connect, shard):
    stored = noise("cpu", 5 * PARTS - 1, BLOCK_BYTES // PARTS)
    assert connect(shard.address).put(KEYS[: len(stored)], stored) == len(stored)
    b = replica()
    before = b.memory.clone()
    result = b.load().result()
    assert (result.blocks, result.shortfall) == (4, "evicted")
    assert torch.equal(b.memory[:, 4:], before[:, 4:])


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
        loads = [a.load() for _ in range(3)]
        wait_until(reached)
        with patch.object(ThreadPoolExecutor, "shutdown"):  # which would wait for the held call
            a.close()
    assert [load.result().blocks for load in loads] == [2, 0, 0]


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

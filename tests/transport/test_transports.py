"""The client's contract, which every transport keeps, against a real shard."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import kvstore
from kvstore.base.limits import MAX_KEYS_PER_CALL
from support import (
    KIB,
    MIB,
    assert_on_both_sides_of_a_fork,
    chain,
    checked_get,
    freeze,
    payload,
    put,
    status,
    troubles,
    wait_until,
)


def test_counts_are_of_leading_blocks(cache):
    keys = chain("a", 6)
    assert cache.lookup(keys) == checked_get(cache, keys, 100) == 0
    assert put(cache, keys[:2], 100) == put(cache, keys[3:5], 100) == 2
    assert cache.lookup(keys) == checked_get(cache, keys, 100) == 2
    assert put(cache, keys[2:3], 100, parent=keys[1]) == 1
    assert cache.lookup(keys) == checked_get(cache, keys, 100) == 5
    assert cache.lookup([]) == cache.put([], []) == cache.get([], np.empty((0, 8))) == 0


@pytest.mark.parametrize("size", [1, 63, 4097, 64 * KIB, MIB + 1, 20 * MIB + 3])
def test_what_one_transport_stores_every_transport_reads(shard, cache, size):
    keys = chain(size, 3)
    assert put(cache, keys, size) == 3
    for transport in ("shm", "tcp"):
        with kvstore.connect(shard.address, transport, timeout_s=10) as other:
            assert checked_get(other, keys, size) == 3


@pytest.mark.parametrize("missing", [0, 3, 4, 5, 8, None])
def test_a_get_large_enough_for_two_streams_counts_leading_blocks(cache, missing):
    keys, size = chain("a", 9), 4 * MIB
    put(cache, [key for position, key in enumerate(keys) if position != missing], size)
    expected = 9 if missing is None else missing
    into = np.zeros((9, size), np.uint8)
    assert checked_get(cache, keys, size) == cache.get(keys, into) == expected
    assert into[:expected].tobytes() == b"".join(payload(key, size) for key in keys[:expected])
    if missing is None:
        with pytest.raises(ValueError, match="buffer 8 has 1 bytes"):
            cache.get(keys, [*into[:8], bytearray(1)])


def test_odd_sizes_at_odd_addresses_touch_no_byte_beside_them(cache):
    rng, keys = random.Random(0), chain("odd", 1500)
    sizes = [rng.choice([1, 127, 128, 191, 192, 5000, 70_001]) for _ in keys]
    blocks = list(map(payload, keys, sizes))
    assert cache.put(keys, blocks) == len(keys)
    memory = memoryview(bytearray(b"|" * (sum(sizes) + len(keys) - 1)))
    starts = np.cumsum([0, *sizes]) + np.arange(len(keys) + 1)
    into = [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]
    assert cache.get(keys, into) == len(keys)
    assert memory == b"|".join(blocks)


FORMS = {
    "array": lambda data: data.numpy().view(np.float16).reshape(6, 4, -1),
    "arrays": lambda data: list(data.numpy().view(np.float32)),
    "memoryviews": lambda data: tuple(row.data for row in data.numpy().view(np.int32)),
    "tensor": lambda data: data.view(torch.float32),
    "bfloat16 tensor": lambda data: data.view(torch.bfloat16).reshape(6, 2, -1),
    "float8 tensors": lambda data: list(data.view(torch.float8_e4m3fn)),
    "tensor with grad": lambda data: data.view(torch.float32).requires_grad_(),
}


def test_every_form_of_buffer_keeps_every_bit(cache):
    for name, form in FORMS.items():
        keys, source = chain(name, 6), torch.randint(256, (6, 4096), dtype=torch.uint8)
        assert cache.put(keys, form(source)) == 6
        for other_form in FORMS.values():
            target = torch.zeros_like(source)
            assert cache.get(keys, other_form(target)) == 6
            assert torch.equal(source, target)


def test_the_first_axis_may_have_gaps(cache):
    keys, source, target = chain("a", 4), np.arange(64).reshape(8, 8), torch.zeros(4, 2, 8).long()
    assert cache.put(keys, source[::2]) == cache.get(keys, target[:, 1]) == 4
    assert target[:, 1].tolist() == source[::2].tolist()
    assert not target[:, 0].any()


def test_the_first_writer_wins_and_later_ones_send_only_what_is_missing(shard, cache):
    keys = chain("a", 7)
    for position in (0, 1, 4):
        cache.put([keys[position]], [b"\xff" * 64])
    assert cache.put(keys, np.arange(7, dtype=np.uint8).repeat(64).reshape(7, 64)) == 7
    into = np.zeros((7, 64), np.uint8)
    assert cache.get(keys, into) == 7
    assert (into.T == [255, 255, 2, 3, 255, 5, 6]).all()
    assert status(shard).pool.written_bytes == 7 * 64


def test_a_large_block_in_the_holes_of_small_ones(start_shard, transport):
    shard, small = start_shard(8 * MIB), chain("small", 128)
    with kvstore.connect(shard.address, transport, timeout_s=10) as cache:
        for key in small:
            put(cache, [key], 64 * KIB)
        assert checked_get(cache, small[::2], 64 * KIB) == 64
        large = chain("large", 3)
        assert put(cache, large, MIB + 5) == checked_get(cache, large, MIB + 5) == 3
        assert checked_get(cache, small[::2], 64 * KIB) == 64


def test_a_full_tier_is_a_short_count_a_metric_and_one_line(shard, cache, caplog):
    keys, before = chain("a", 70), troubles(shard.address, "full")
    assert put(cache, keys, MIB) == put(cache, keys, MIB) == checked_get(cache, keys, MIB) == 64
    assert troubles(shard.address, "full") == before + 2
    assert caplog.messages == [
        f"kvstore shard {shard.address}: full: room for only 64 of 70 blocks"
    ]


def test_a_callers_mistakes_raise_and_the_client_goes_on(cache):
    keys = chain("a", 2)
    put(cache, keys, 100)
    lazy_gigabyte = np.empty((1 << 30) + 1, np.uint8)
    for error, message, call, *arguments in [
        (ValueError, "1 has 99 .* has 100", cache.get, keys, [bytearray(100), bytearray(99)]),
        (ValueError, "0 has 101 .* has 100", cache.get, keys, np.empty((2, 101), np.uint8)),
        (ValueError, "2 keys came with 1 buffers", cache.put, keys, [b"x"]),
        (ValueError, "0 bytes", cache.put, keys, [b"x", b""]),
        (ValueError, "1073741825 .* 1073741824", cache.put, keys, [b"x", lazy_gigabyte]),
        (ValueError, "key 0 has 15 bytes", cache.lookup, [bytes(15), bytes(17)]),
        (ValueError, "has 3 bytes", cache.put, keys, [b"x", b"y"], b"abc"),
        (ValueError, "262145 .* 262144", cache.lookup, keys[:1] * (MAX_KEYS_PER_CALL + 1)),
        (ValueError, "contiguous", cache.put, keys, np.ones((4, 2)).T),
        (ValueError, "contiguous", cache.get, keys, torch.ones(25, 2).T),
        (ValueError, "contiguous", cache.put, keys, [b"x", memoryview(b"abcd")[::2]]),
        (ValueError, "not on meta", cache.get, keys, torch.ones(2, 25, device="meta")),
        (TypeError, "read-only bytes", cache.get, keys, [bytes(100), bytes(100)]),
        (TypeError, "list of bytes", cache.lookup, ["0123456789abcdef"]),
        (TypeError, "list of bytes", cache.lookup, keys[0]),
        (TypeError, "one buffer for each key", cache.put, keys, b"xy"),
        (TypeError, "references|object array", cache.get, keys, np.empty((2, 4), object)),
    ]:
        with pytest.raises(error, match=message):
            call(*arguments)
        assert checked_get(cache, keys, 100) == 2


def test_bad_arguments_to_connect_raise():
    with pytest.raises(ValueError, match="auto, shm, tcp, ucx, not 'pigeon'"):
        kvstore.connect("127.0.0.1:1", "pigeon")
    with pytest.raises(ValueError, match="HOST:PORT"):
        kvstore.connect("127.0.0.1")
    with pytest.raises(ValueError, match="timeout_s"):
        kvstore.connect("127.0.0.1:1", timeout_s=float("nan"))


def test_a_call_at_the_limit_on_keys(cache):
    keys = chain("many", MAX_KEYS_PER_CALL)
    source = np.arange(len(keys))
    target = np.zeros_like(source)
    assert cache.put(keys, source) == cache.lookup(keys) == cache.get(keys, target) == len(keys)
    assert (source == target).all()


def test_threads_share_a_client(cache):
    def work(number):
        keys = chain(number % 10, 8)
        return put(cache, keys, 50_000), checked_get(cache, keys, 50_000)

    with ThreadPoolExecutor(16) as threads:
        assert set(threads.map(work, range(200))) == {(8, 8)}


def test_a_fork_in_the_middle_of_a_sign_in_harms_neither_side(shard):
    freeze(shard.process)  # so the link's thread is signing in, again and again
    with kvstore.connect(shard.address, timeout_s=0.2) as cache:
        if not (child := os.fork()):
            passed = False
            try:
                passed = wait_until(lambda: put(cache, chain("child", 1), 9))
            finally:
                os._exit(not passed)
        shard.process.send_signal(signal.SIGCONT)
        assert os.waitpid(child, 0)[1] == 0
        wait_until(lambda: checked_get(cache, chain("child", 1), 9))


def test_a_client_works_on_both_sides_of_a_fork(cache):
    def work(name):
        chains = [chain((name, turn), 4) for turn in range(100)]
        return all(put(cache, k, 999) == checked_get(cache, k, 999) == 4 for k in chains)

    assert_on_both_sides_of_a_fork(work)


def test_a_client_touches_the_arena_only_once_it_moves_payload(start_shard):
    def shared_bytes():
        return psutil.Process().memory_info().shared

    shard, before = start_shard(256 * MIB), shared_bytes()
    wait_until(lambda: psutil.Process(shard.process.pid).memory_info().shared > 256 * MIB)
    with kvstore.connect(shard.address, "shm") as cache:
        for _ in range(200):
            assert cache.lookup(chain("a", 1)) == 0
        assert shared_bytes() < before + 8 * MIB
        put(cache, chain("a", 1), KIB)
        wait_until(lambda: shared_bytes() > before + 200 * MIB)

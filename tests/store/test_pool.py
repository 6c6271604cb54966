"""The shard's bookkeeping, with a bytearray for an arena and a clock that the test turns."""

import random

import numpy as np
import pytest

from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.eviction.lru import TailFirstLru
from kvstore.store.memory_tier import MemoryTier
from support import KIB, MIB, chain, payload


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def make_pool(capacity_bytes, clock=None, **limits):
    return MemoryTier(capacity_bytes, HitDensityPolicy(), clock or Clock(), **limits)


def reserve(pool, keys, sizes, parent=b""):
    return pool.reserve(b"".join(keys), np.full(len(keys), sizes, np.int64), parent, 1)


def store(pool, keys, sizes, parent=b""):
    return pool.commit(reserve(pool, keys, sizes, parent))


def lease(pool, keys, sizes):
    return pool.lease(b"".join(keys), np.full(len(keys), sizes, np.int64), 1)


def lookup(pool, keys):
    return pool.lookup(b"".join(keys))


@pytest.mark.parametrize("seed", range(12))
def test_against_a_model(seed):
    """Readers and writers stall between every two steps, in an arena far too small."""
    rng, clock = random.Random(seed), Clock()
    capacity_bytes = 40_000 + seed
    pool = make_pool(capacity_bytes, clock, max_blocks=rng.choice([30, 1000]))
    arena = bytearray(capacity_bytes)
    chains = [chain(name, 12) for name in range(10)]
    chains += [chains[0][:5] + chain("branch", 6), chains[1][:2] * 2]
    size_of = {}
    for keys in chains:
        sizes = rng.choice([[64], [1000], [4096], [1, 65, 700, 9000]])
        size_of.update({key: rng.choice(sizes) for key in keys if key not in size_of})
    committed = set()

    def content(keys):
        return b"".join(payload(key, size_of[key]) for key in keys)

    def writer(keys, parent):
        reservation = reserve(pool, keys, [size_of[key] for key in keys], parent)
        written = [keys[position] for position in reservation.positions]
        yield
        data = content(written)
        for offset, length in reservation.extents.tolist():
            arena[offset : offset + length], data = data[:length], data[length:]
        assert not data
        yield
        if rng.random() < 0.15:
            pool.abort(reservation)
            yield
            pool.free_aborted(reservation)
        else:
            committed.update(written)
            assert pool.commit(reservation) == lookup(pool, keys)

    def reader(keys, _):
        count, started = lookup(pool, keys), clock.now
        assert set(keys[:count]) <= committed
        read = lease(pool, keys, [size_of[key] for key in keys])
        assert len(read.lease.slots) == count
        yield
        data = b"".join(arena[offset : offset + length] for offset, length in read.extents.tolist())
        yield
        if pool.release(read):
            assert data == content(keys[:count])
        else:
            assert clock.now >= started + 1 or forgotten_at >= started

    def step(client):
        if next(client, "done") == "done":
            clients.remove(client)
        pool.check()

    clients, forgotten_at = [], -1
    for _ in range(2500):
        if len(clients) < 5:
            keys, first = rng.choice(chains), rng.choice([0, 0, 0, 2])
            some = keys[first : rng.randint(first, len(keys))]
            clients.append(rng.choice([reader, writer])(some, keys[first - 1] if first else b""))
        clock.now += rng.random() < 0.03
        if seed % 2 and rng.random() < 0.02:
            pool.forget(b"".join(gone := rng.sample(rng.choice(chains), 3)))
            assert not pool.holds(b"".join(gone)).any()
            assert len(b"".join(pool.ranked())) == 16 * pool.status().blocks
            forgotten_at = clock.now
        step(rng.choice(clients))
    while clients:
        step(clients[0])

    status = pool.status()
    assert status.leases == status.reservations == 0
    assert min(status.get_hit_blocks, status.evicted_blocks, status.expired_leases) > 0
    # Nothing is held by mistake: one block can take the whole arena.
    assert store(pool, chain("whole", 1), status.capacity_bytes) == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (64 * KIB, 2 * MIB),
        (2 * MIB, 64 * KIB),
        (64 * KIB, 8 * MIB),
        (4 * KIB, MIB),
        (720 * KIB, 1_000_001),
        (100_001, 3 * MIB + 7),
    ],
)
def test_the_arena_stays_full_of_payload_when_the_block_size_shifts(before, after):
    capacity_bytes = min(128 * MIB, 16_384 * before)
    pool, keys = make_pool(capacity_bytes), chain("before", capacity_bytes // before)
    for key in keys:
        store(pool, [key], before)
    # The worst order: neighbours in the arena are far apart in age.
    for key in random.Random(0).sample(keys, len(keys)):
        pool.release(lease(pool, [key], before))

    for key in chain("after", 2 * capacity_bytes // after):
        assert store(pool, [key], after) == 1
        assert pool.status().payload_bytes >= 0.9 * capacity_bytes
    pool.check()


def test_a_long_mix_of_sizes_neither_wastes_the_arena_nor_shreds_it():
    rng, pool, recent = random.Random(1), make_pool(256 * MIB), []
    for turn in range(4000):
        keys, size = chain(turn, rng.randint(1, 4)), rng.choice([65_536, 737_280, 3_000_001])
        assert store(pool, keys, size) == len(keys)
        recent = [*recent[-150:], (keys, size)]
        read = lease(pool, *rng.choice(recent))
        assert len(read.extents) <= read.payload_bytes // (64 * KIB) + 18 * len(read.lease.slots)
        pool.release(read)
        assert turn < 500 or pool.status().payload_bytes >= 0.9 * 256 * MIB
    pool.check()


def test_a_chain_stored_in_parts_shrinks_from_its_tail():
    pool, keys = make_pool(8 * KIB), chain("a", 8)
    store(pool, keys[:4], KIB)
    assert store(pool, keys[4:], KIB, parent=keys[3]) == 4
    for evicted, key in enumerate(chain("b", 8), start=1):
        store(pool, [key], KIB)
        assert lookup(pool, keys) == 8 - evicted


def test_a_chain_larger_than_the_arena_keeps_its_head():
    pool, keys = make_pool(8 * KIB), chain("a", 20)
    assert store(pool, keys, KIB) == store(pool, keys, KIB) == 8
    assert store(pool, keys[8:], KIB, parent=keys[7]) == 0
    assert lookup(pool, keys) == 8
    assert pool.status().dropped_blocks == 36


def test_a_block_that_can_never_fit_evicts_nothing():
    pool, keys = make_pool(8 * KIB), chain("a", 8)
    store(pool, keys, KIB)
    assert store(pool, chain("huge", 1), 9 * KIB) == 0
    assert lookup(pool, keys) == 8


def test_a_read_is_a_use_and_a_lookup_is_not():
    pool, (a, b, c) = make_pool(2 * KIB), ([key] for key in chain("x", 3))
    store(pool, a, KIB)
    store(pool, b, KIB)
    pool.release(lease(pool, a, KIB))
    lookup(pool, b)
    store(pool, c, KIB)
    assert (lookup(pool, a), lookup(pool, b)) == (1, 0)


def test_a_lease_holds_its_blocks_until_it_runs_out():
    clock = Clock()
    pool, held, other = make_pool(KIB, clock), chain("held", 1), chain("other", 1)
    store(pool, held, KIB)
    read = lease(pool, held, KIB)
    assert store(pool, other, KIB) == 0
    clock.now = 1
    assert store(pool, other, KIB) == 1
    assert not pool.release(read)


def test_a_reservation_is_invisible_and_never_runs_out():
    clock = Clock()
    pool, keys = make_pool(KIB, clock), chain("stalled", 1)
    reservation = reserve(pool, keys, KIB)
    clock.now = 1e9
    assert lookup(pool, keys) == store(pool, chain("other", 1), KIB) == 0
    assert pool.commit(reservation) == 1


def test_of_two_racing_writers_the_first_to_commit_wins():
    pool, keys = make_pool(2 * KIB), chain("a", 1)
    slow, fast = reserve(pool, keys, KIB), reserve(pool, keys, KIB)
    assert pool.commit(fast) == pool.commit(slow) == 1
    assert lease(pool, keys, KIB).extents.tolist() == fast.extents.tolist()
    assert pool.status().used_bytes == KIB


@pytest.mark.parametrize("policy", [TailFirstLru, HitDensityPolicy])
def test_nothing_is_evicted_for_a_put_that_leases_leave_no_room_for(policy):
    memory, keys, small = MemoryTier(8 * KIB, policy()), chain("small", 8), np.array([KIB])
    for key in keys:
        memory.commit(memory.reserve(key, small, b"", 60))
    reads = [memory.lease(keys[0], small, 60) for _ in "ab"]
    assert memory.commit(memory.reserve(bytes(16), 8 * small, b"", 60)) == 0
    assert memory.status().blocks == 8
    # A block with two leases takes its room only once.
    assert memory.commit(memory.reserve(bytes(16), 7 * small, b"", 60)) == 1
    assert all(map(memory.release, reads))

import random
import time
from contextlib import ExitStack

import kvstore
from kvstore.local import Worker
from support import KIB, MIB, assert_no_leak, chain, checked_get, put, status


class Churner:
    def __init__(self, address, transport, seed):
        self.cache = kvstore.connect(address, transport, timeout_s=30)
        self.rng = random.Random(seed)

    def churn(self, calls):
        hits, give_up_at = 0, time.monotonic() + 150
        for _ in range(calls):
            assert time.monotonic() < give_up_at
            name = self.rng.randrange(16)
            size = [3000, 64 * KIB, 200_001, MIB][name % 4]
            keys = chain(name, self.rng.randint(1, 6))
            # Some calls run out of time at a point that nobody chose.
            deadline_s = self.rng.choice([None, None, self.rng.uniform(0, 0.004)])
            if self.rng.random() < 0.5:
                put(self.cache, keys, size, deadline_s=deadline_s)
            else:
                hits += checked_get(self.cache, keys, size, deadline_s=deadline_s)
        return hits


def test_many_processes_in_an_arena_far_too_small(start_shard):
    shard = start_shard(4 * MIB)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(Churner, shard.address, transport, seed))
            for seed, transport in enumerate(["shm", "tcp"] * 3)
        ]
        results = [worker.start(Churner.churn, 1200) for worker in workers]
        workers[0].start(Churner.churn, 10**6)  # killed in the middle of whatever it does
        hits = [result() for result in results]
    assert min(hits) > 50
    assert_no_leak(shard)
    assert status(shard).pool.evicted_blocks > 1000
    with kvstore.connect(shard.address) as cache:
        assert put(cache, chain("whole", 1), 4 * MIB) == 1

import random
from collections import OrderedDict
from itertools import islice

import numpy as np
import pytest

from kvstore.analysis.shard_model import keys_of
from kvstore.eviction.hit_density import HitDensityPolicy
from kvstore.eviction.lru import TailFirstLru
from kvstore.eviction.policy import Arrival, Cause, Use
from support import ranking

POLICIES = [TailFirstLru, HitDensityPolicy]


def admit(policy, blocks, parents, names=None, cause=Cause.PUT, **more):
    policy.admit(blocks, parents, Arrival(keys_of(names or blocks), cause, **more))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("make_policy", POLICIES)
def test_the_contract_of_every_policy(make_policy, seed):
    rng, policy = random.Random(seed), make_policy()
    parent_of, pinned, name_of, held = {}, [], {}, set()
    for _ in range(3000):
        roll, known = rng.random(), list(parent_of)
        if roll < 0.35:
            blocks = list(islice((s for s in range(1, 10**6) if s not in parent_of), 3))
            parents = [rng.choice([0, *known]), *blocks[:-1]]
            # Few names, so that evicted ones come back under other parents and in other slots.
            names = rng.sample(sorted(set(range(1, 1500)) - {name_of[b] for b in known}), 3)
            cause, unwritten = rng.choice([Cause.PUT, Cause.MOVED]), rng.random() < 0.2
            admit(policy, blocks, parents, names, cause, unwritten=unwritten)
            name_of.update(zip(blocks, names, strict=True))
            policy.touch(blocks)
            parent_of.update(zip(blocks, parents, strict=True))
        elif roll < 0.42 and known:
            rng.choice([policy.touch, policy.read])(rng.choices(known, k=4))
        elif roll < 0.47 and known:
            chain = rng.sample(known, min(len(known), 4))
            names = [name_of[block] for block in chain]
            new = np.array([name not in held for name in names])
            held.update(names)
            use = Use(keys_of(names), np.arange(len(names)), len(names), 1, 2, new, rng.random())
            assert not policy.use(use, np.array(chain)).any()
        elif roll < 0.5 and held:
            policy.drop(keys_of([held.pop()]))
        elif roll < 0.53 and known:
            policy.detach(detached := rng.choices(known, k=2))
            parent_of.update(dict.fromkeys(detached, 0))
        elif roll < 0.55 and (free := [b for b in known if not any(b in each for each in pinned)]):
            policy.discard(gone := list(set(rng.choices(free, k=2))))
            parent_of = {b: p * (p not in gone) for b, p in parent_of.items() if b not in gone}
            assert sorted(ranking(policy, list(parent_of))) == sorted(parent_of)
        elif roll < 0.62 and known:
            pinned.append(rng.choices(known, k=2))
            policy.pin(pinned[-1])
        elif roll < 0.7 and pinned:
            policy.unpin(pinned.pop(rng.randrange(len(pinned))))
        else:
            for victim in islice(policy.victims(), 4):
                assert all(victim not in blocks for blocks in pinned)
                assert victim not in parent_of.values()
                del parent_of[victim]
    for blocks in pinned:
        policy.unpin(blocks)
    assert sorted(policy.victims()) == sorted(parent_of)


def test_lru_evicts_as_a_plain_lru_does_that_touches_chains_from_their_tail():
    rng, policy, plain, slots = random.Random(0), TailFirstLru(), OrderedDict(), {(): 0}
    for _ in range(2000):
        path = tuple(rng.randrange(3) for _ in range(rng.randrange(1, 7)))
        chain = [slots.setdefault(path[: end + 1], len(slots)) for end in range(len(path))]
        first_new = sum(block in plain for block in chain)
        admit(policy, chain[first_new:], [0, *chain][first_new:-1])
        policy.touch(chain)
        for block in reversed(chain):
            plain[block] = plain.pop(block, None)
        expected = [plain.popitem(last=False)[0] for _ in range(len(plain) - 40)]
        assert list(islice(policy.victims(), len(expected))) == expected


@pytest.mark.parametrize("make_policy", POLICIES)
def test_a_block_that_was_never_touched_goes_first(make_policy):
    policy = make_policy()
    admit(policy, [1], [0])
    policy.touch([1])
    admit(policy, [2], [0], cause=Cause.MOVED)
    policy.pin([2])
    policy.unpin([2])
    assert ranking(policy, [1, 2]) == [1, 2]
    assert list(policy.victims()) == [2, 1]

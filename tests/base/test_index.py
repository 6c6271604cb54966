import random

import numpy as np
import pytest

from kvstore.base.arrays import KEY
from kvstore.base.key_index import KeyIndex


@pytest.mark.parametrize("seed", range(4))
def test_the_index_agrees_with_a_dict(seed):
    rng = random.Random(seed)
    # Counters in either half, as well as the random keys that hashing gives.
    universe = [n.to_bytes(16, order) for n in range(300) for order in ("little", "big")]
    universe += [rng.randbytes(16) for _ in range(300)]
    index, model = KeyIndex(), {}
    for _ in range(400):
        keys = rng.choices(universe, k=rng.randrange(40))
        if rng.random() < 0.5:
            slots = index.claim(np.frombuffer(b"".join(keys), KEY))
            assert not set(slots.tolist()) & {0, *model.values()}
            expected = [model.setdefault(k, s) == s for k, s in zip(keys, slots, strict=True)]
            won = index.publish(slots)
            assert won.tolist() == expected
            index.recycle(slots[~won])
        else:
            slots = np.array([model.pop(key) for key in keys if key in model], np.int64)
            index.remove(slots)
            index.recycle(slots)
        assert index.find(b"".join(universe)).tolist() == [model.get(key, 0) for key in universe]
        assert index.published == index.claimed == len(model)


def test_keys_whose_short_hashes_collide_are_told_apart():
    # With 32 bits of hash, about 60 of these pairs collide.
    stored, absent = (np.random.default_rng(seed).bytes(16 << 19) for seed in (1, 2))
    index = KeyIndex()
    slots = index.claim(np.frombuffer(stored, KEY))
    assert index.publish(slots).all()
    assert (index.find(stored) == slots).all()
    assert not index.find(absent).any()


def test_the_table_grows_a_little_with_each_call_and_loses_no_key(monkeypatch):
    rng, index, work = np.random.default_rng(0), KeyIndex(), [0]
    change = KeyIndex._change

    def counting(index, action, buckets, slots):
        work[-1] += len(slots)
        return change(index, action, buckets, slots)

    monkeypatch.setattr(KeyIndex, "_change", counting)
    kept, removed = [], []
    for _ in range(1200):
        work.append(0)
        index.publish(slots := index.claim(np.frombuffer(rng.bytes(16 * 512), KEY)))
        kept.append((index.keys_of(slots), slots))
        if rng.random() < 0.3:
            keys, slots = kept.pop(rng.integers(len(kept)))
            index.remove(slots)
            index.recycle(slots)
            removed.append(keys)
    assert all((index.find(keys) == slots).all() for keys, slots in kept)
    assert not index.find(b"".join(removed)).any()
    assert max(work[200:]) <= 8 * 512

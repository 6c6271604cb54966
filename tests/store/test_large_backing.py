"""A backing store that is larger than a shard's index of it, and one whose requests fail."""

import errno
from unittest.mock import patch

import numpy as np
import pytest

from kvstore.base.labels import ANY_MODEL, Retention
from kvstore.store.backing import tier as backing
from kvstore.store.backing.listing import Listing, State, describe
from kvstore.store.backing.object_store import open_store
from kvstore.store.backing.shared_folder import SharedFolder
from kvstore.store.backing.tier import BackingBounds, BackingTier
from kvstore.store.direct_io import DirectFile
from kvstore.store.segment import new_name
from kvstore_loadtest.cluster.prompts import prompt_keys
from lower_tiers import Rig, segments
from support import KIB, MIB, chain, wait_until

CHAINS = [chain(number, 40) for number in range(30)]


def open_tier(folder, store=None, **more):
    return BackingTier(store or SharedFolder(folder), "", BackingBounds(1 << 40), **more)


def fill(folder, chains=CHAINS, size=100):
    with Rig(64 * MIB, open_tier(folder)) as rig:
        for keys in chains:
            assert rig.put(keys, size) == len(keys)


def test_the_index_stays_within_its_bound_and_every_chain_is_found(tmp_path):
    fill(tmp_path)
    with Rig(MIB, tier := open_tier(tmp_path, max_index_blocks=200)) as rig:
        wait_until(lambda: len(tier._listing) >= 30 and not tier._listing.counts[State.UNREAD])
        for keys in CHAINS:
            wait_until(lambda keys=keys: rig.lookup(keys) == 40)
            assert (rig.get(keys, 100), rig.status().blocks <= 2 * 200) == (40, True)
    assert len(segments(tmp_path)) >= 30


def test_a_purge_erases_segments_whose_indexes_are_not_in_memory(tmp_path):
    fill(tmp_path)
    tier = open_tier(tmp_path, retention=(retention := Retention()), max_index_blocks=200)
    with Rig(MIB, tier, retention=retention) as rig:
        wait_until(lambda: tier._listing.counts[State.COLD])
        retention.purge(ANY_MODEL, retention.clock.now_ms())
        assert [rig.lookup(keys) for keys in CHAINS] == [0] * 30
        rig.tiered.sweep()
        wait_until(lambda: not rig.tiered.erasing)
    assert segments(tmp_path) == []


def test_a_listing_keeps_names_exactly_and_finds_the_oldest():
    listing, heads = Listing(Retention()), chain("head", 3000)
    names = [new_name(10**15 + n, describe(8, n + 1, head)) for n, head in enumerate(heads)]
    names.append(f"{2 * 10**15:016}-{7:016x}-5.segment")
    listing.add([(name, 32 * MIB) for name in [*names, *names, "0.segment"]])
    assert (len(listing), listing.used_bytes) == (3001, 3001 * 32 * MIB)
    assert [name for name, _ in listing.first(5000)] == names
    assert listing.with_heads(heads[9] + bytes(16)) == [(names[9], 32 * MIB)]
    listing.begin_listing()
    listing.add([(name, 32 * MIB) for name in names[1:]])
    assert listing.unlisted() == names[:1]
    listing.remove(names[9])
    assert listing.with_heads(heads[9]) == []


class FlakyPages(SharedFolder):
    """Lists in order as S3 does, and fails after eight names of any long listing."""

    lists_in_order = True

    def names(self, after):
        names = sorted(super().names(after))
        yield from names[:8]
        if names[8:]:
            raise OSError("503 Slow Down")


def test_a_failed_page_of_a_listing_costs_only_itself(tmp_path, monkeypatch):
    fill(tmp_path)
    monkeypatch.setattr(backing, "_NAMES_PER_STEP", 4)
    monkeypatch.setattr(backing, "_RECENT_US", 0)
    with Rig(MIB, tier := open_tier(tmp_path, FlakyPages(tmp_path))) as rig:
        wait_until(lambda: tier.readable and rig.status().blocks == 30 * 40)
        assert rig.status().io_errors >= 3


@pytest.mark.parametrize(("number", "left"), [(errno.EIO, 40), (errno.ESTALE, 0)])
def test_a_failed_read_is_a_miss_and_a_stale_file_is_gone(tmp_path, number, left):
    fill(tmp_path, CHAINS[:2])
    with Rig(MIB, tier := open_tier(tmp_path)) as rig:
        wait_until(lambda: rig.status().blocks == 80)
        with patch.object(DirectFile, "read", side_effect=OSError(number, "")) as read:
            assert rig.get(CHAINS[0], 100, max_wait_s=600) == 0
            assert np.count_nonzero(tier.catalogue.sizes(b"".join(CHAINS[0]))) == left
            assert read.call_count <= 5
        assert (tier.readable, rig.get(CHAINS[1], 100)) == (True, 40)


@pytest.mark.parametrize("placed_by", ["run", "key"])
def test_reads_stay_large_when_three_shards_become_two(tmp_path, placed_by):
    keys = prompt_keys(100_000, 0)
    places = [key.run for key in keys]
    if placed_by == "key":
        keys, places = list(map(bytes, keys)), [key[0] for key in keys]
    fill(
        tmp_path,
        [[k for k, at in zip(keys, places, strict=True) if at % 3 == n] for n in range(3)],
        KIB,
    )
    own = [key for key, at in zip(keys, places, strict=True) if at // 3 % 2]
    with Rig(256 * MIB, open_tier(tmp_path, store := SharedFolder(tmp_path))) as rig:
        wait_until(lambda: rig.status().blocks == len(keys))
        with patch.object(store, "read", wraps=store.read) as read:
            assert rig.get(own, KIB) == len(own)
        assert len(own) / read.call_count >= 40


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3:/KEY:hunter@bucket", "no credentials"),
        ("s3://KEY:hun/ter@bucket", "no credentials"),
        ("s4://KEY:hun/ter@bucket", "must be like"),
        ("s3://KEY:hunter[@bucket", "must be like"),
        ("s3://kv--use1-az4--x-s3/prefix", "S3 Express"),
    ],
)
def test_a_bad_url_is_refused_and_not_shown(url, cause):
    with pytest.raises(ValueError, match=cause) as error:
        open_store(url)
    assert "hun" not in str(error.value)

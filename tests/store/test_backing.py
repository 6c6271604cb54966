"""Shards that share a folder, or a bucket of a real SeaweedFS."""

import signal
from dataclasses import dataclass
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest

import kvstore
from kvstore.local import await_written
from kvstore.store import views as v
from kvstore.store.backing.object_store import open_store
from kvstore.store.backing.shared_folder import SharedFolder
from kvstore.store.backing.tier import BackingBounds, BackingTier
from kvstore.wire.address import Address
from kvstore_loadtest.seaweed import BUCKET, s3_server, weed_program
from kvstore_loadtest.slow_link import Relay
from lower_tiers import Rig, open_disk, served
from support import (
    KIB,
    MIB,
    chain,
    checked_get,
    held,
    need,
    put,
    status,
    stop,
    troubles,
    wait_until,
)

BLOCK = 64 * KIB
KEYS = chain("shared", 60)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    need(weed_program(), "SeaweedFS: run `make seaweedfs`")
    with s3_server(weed_program(), tmp_path_factory.mktemp("s3")) as server:
        yield server


@dataclass
class Place:
    url: str

    def __post_init__(self):
        self.store = open_store(self.url)

    def sizes(self):
        return dict(self.store.names(""))

    def rewrite(self, name, change):
        content = v.page_buffer(self.sizes()[name])
        self.store.read(name, 0, [content])
        self.store.write(name, change(content))


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    return Place(f"s3://{BUCKET}/team a/{tmp_path.name}")


@pytest.fixture(params=["file", "s3"])
def place(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return Place((tmp_path / "shared folder").as_uri())


@pytest.fixture
def start(start_shard):
    clients = []

    def start(place, *flags, memory=8 * MIB, timeout_s=20, **settings):
        shard = start_shard(memory, "--backing", place.url, *flags, **settings)
        clients.append(kvstore.connect(shard.address, timeout_s=timeout_s))
        return shard, clients[-1]

    yield start
    for client in clients:
        client.close()


def tier_of(place, **bounds):
    return BackingTier(place.store, place.url, BackingBounds(**bounds))


def test_the_contract_of_every_store(place):
    store, names = place.store, [f"{n:016}-{n:016x}-1.segment" for n in (1, 2)]
    assert place.sizes() == {}
    content = v.page_buffer(8192)
    content[:] = bytes(range(256)) * 32
    for name in names:
        store.write(name, content)
    assert list(store.names(names[0])) == [(names[1], 8192)]
    views = [memoryview(bytearray(size)) for size in (3, 5000)]
    store.read(names[0], 7, views)
    assert b"".join(views) == content[7:5010]
    for offset in (8190, 9000):  # past the end
        store.read(names[0], offset, views)
    for _ in range(2):
        store.delete(names[0])
    with pytest.raises(FileNotFoundError):
        store.read(names[0], 0, views)


@pytest.mark.parametrize("size", [1000, BLOCK])
def test_a_new_shard_with_an_empty_disk_serves_what_another_wrote(place, start, tmp_path, size):
    writer, cache = start(place)
    assert put(cache, KEYS, size) == 60
    stop(writer)
    reader, cache = start(place, "--disk", f"{tmp_path}/d:64MiB")
    wait_until(lambda: cache.lookup(KEYS) == 60)
    assert checked_get(cache, KEYS, size) == 60
    assert await_written(reader).written_blocks == 0
    assert status(reader).tiers[0].blocks == 60


def test_running_shards_learn_of_each_other_and_stream_past_their_memory(place, start):
    (a, to_a), (_, to_b) = (start(place, memory=MIB) for _ in "ab")
    assert put(to_a, KEYS, BLOCK) == 60
    assert await_written(a).dropped_blocks == 0
    wait_until(lambda: to_b.lookup(KEYS) == 60)
    assert checked_get(to_b, KEYS, BLOCK) == 60


def test_a_miss_asks_the_store_nothing_and_a_hit_reads_many_blocks_at_once(place):
    with Rig(64 * MIB, tier_of(place)) as rig:
        rig.store(KEYS, BLOCK)
    with Rig(256 * MIB, tier_of(place)) as rig:
        wait_until(lambda: rig.status().blocks == 60)
        with patch.object(place.store, "read", wraps=place.store.read) as read:
            assert rig.lookup(chain("other", 500)) == rig.get(chain("other", 500), BLOCK) == 0
            assert read.call_count == 0
            assert rig.get(KEYS, BLOCK) == 60
            assert read.call_count == 1


def test_blocks_that_left_memory_reach_a_slow_store_from_the_disk(tmp_path):
    place = Place((tmp_path / "shared").as_uri())
    with Rig(MIB, open_disk(tmp_path / "d"), backing := tier_of(place)) as rig:
        with held(SharedFolder, "write"):
            for first in range(0, 60, 6):
                assert rig.put(KEYS[first : first + 6], BLOCK) == 6
                wait_until(lambda: rig.tiered.tier_statuses()[0].backlog_blocks == 0)
        assert rig.written().dropped_blocks == 0
        assert served(backing, KEYS) == set(KEYS)


def test_a_size_bound_drops_the_oldest_and_keeps_what_is_read(place):
    with Rig(8 * MIB, tier := tier_of(place, size_bytes=4 * MIB)) as rig:
        rig.store(hot := chain("hot", 4), BLOCK)
        for turn in range(40):
            rig.store(chain(turn, 4), BLOCK)
            wait_until(lambda: sum(place.sizes().values()) <= 4 * MIB)
            assert rig.get(hot, BLOCK) == 4
        assert not served(tier, chain(0, 4))
        rig.written()
        assert len(served(tier, hot + chain(39, 4))) == 8
        assert rig.status().evicted_blocks > 90


def test_an_age_bound_deletes_our_segments_and_nothing_else(tmp_path, start):
    place = Place(tmp_path.as_uri())
    shard, cache = start(place, "--backing-age", "2s")
    others = [tmp_path / "notes.txt", tmp_path / "kvstore-format-1" / "0.segment"]
    for path in others:
        path.write_text("kept")
    assert put(cache, KEYS, BLOCK) == 60
    wait_until(lambda: status(shard).tiers[0].evicted_blocks == 60)
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == sorted(others)


def flipped(offset):
    def change(content):
        content[offset] ^= 4
        return content

    return change


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (flipped(8192 + 10 * BLOCK), KEYS[10:11]),
        (flipped(-100), []),
        (lambda content: content[: 8192 + 50 * BLOCK + 4096], KEYS[50:]),
    ],
    ids=["payload", "index", "truncated"],
)
def test_a_damaged_segment_loses_only_its_damaged_blocks(place, change, lost):
    with Rig(64 * MIB, tier_of(place)) as rig:
        rig.store(KEYS, BLOCK)
    [name] = place.sizes()
    place.rewrite(name, change)
    with Rig(MIB, tier := tier_of(place)) as rig:
        wait_until(lambda: rig.status().blocks)
        assert served(tier, KEYS) == set(KEYS) - set(lost)
        assert rig.status().damaged_blocks == len(lost)


def test_a_deleted_segment_is_a_miss_and_can_be_stored_again(place):
    with Rig(64 * MIB, tier_of(place)) as rig:
        rig.store(KEYS, BLOCK)
    with Rig(64 * MIB, tier_of(place)) as rig:
        wait_until(lambda: rig.status().blocks)
        place.store.delete(*place.sizes())
        assert rig.get(KEYS, BLOCK) == rig.lookup(KEYS) == 0
        assert rig.store(KEYS, BLOCK).written_blocks == rig.status().evicted_blocks == 60


def test_a_frozen_store_costs_a_miss_in_time_and_no_hit_from_memory(s3, bucket, start):
    writer, cache = start(bucket)
    assert put(cache, KEYS, BLOCK) == 60
    stop(writer)
    shard, cache = start(bucket, "--grace", "1s", timeout_s=5)
    wait_until(lambda: status(shard).tiers[0].blocks == 60)
    s3.process.send_signal(signal.SIGSTOP)
    try:
        assert checked_get(cache, KEYS, BLOCK) == 0
        assert troubles(shard.address, "lower_tier") == 1
        new = chain("new", 30)
        assert put(cache, new, BLOCK) == checked_get(cache, new, BLOCK) == 30
        stop(shard)
    finally:
        s3.process.send_signal(signal.SIGCONT)


def test_an_outage_loses_nothing_that_memory_can_hold(s3, bucket, start):
    server = Address.parse(urlsplit(s3.variables["AWS_ENDPOINT_URL"]).netloc)
    with Relay(server) as relay:
        variables = {"AWS_ENDPOINT_URL": f"http://{relay.address}"}
        a, to_a = start(bucket, variables=variables)
        assert put(to_a, KEYS, BLOCK) == 60
        await_written(a)
    b, to_b = start(bucket, variables=variables)  # it starts in the outage
    new = chain("new", 60)
    assert put(to_a, new, BLOCK) == 60
    wait_until(lambda: not status(a).tiers[0].readable)
    assert checked_get(to_b, KEYS, BLOCK) == 0
    assert min(status(shard).tiers[0].io_errors for shard in (a, b)) > 0
    with Relay(server):
        assert await_written(a).dropped_blocks == 0
        wait_until(lambda: checked_get(to_b, KEYS + new, BLOCK) == 120)


@pytest.mark.parametrize(
    ("name", "secret", "cause"),
    [("misspelt", None, "NoSuchBucket"), (BUCKET, "hunter2", "SignatureDoesNotMatch")],
)
def test_a_bucket_that_refuses_us_stops_the_start(bucket, monkeypatch, name, secret, cause):
    if secret:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    monkeypatch.setattr("kvstore.store.backing.tier._START_WAIT_S", 60)
    with pytest.raises(OSError, match=f"cannot use s3://{name} for --backing: .*{cause}") as error:
        tier_of(Place(f"s3://{name}"))
    assert "hunter2" not in str(error.value)


def test_a_delete_in_a_versioned_bucket_leaves_no_version(bucket):
    client, name = bucket.store._client, f"{1:016}-{1:016x}-1.segment"
    client.create_bucket(Bucket="versioned")
    client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    store = open_store("s3://versioned")
    store.write(name, v.page_buffer(4096))
    assert len(client.list_object_versions(Bucket="versioned")["Versions"]) == 1
    store.delete(name)
    left = client.list_object_versions(Bucket="versioned")
    assert left.get("Versions", []) + left.get("DeleteMarkers", []) == []

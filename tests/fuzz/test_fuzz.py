"""Every fuzz target on seeded inputs, and each fault that fuzzing has found."""

import json
import logging
import math
import random

import msgspec
import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

import fuzz
from fuzz import stored, tools
from fuzz.draw import INPUT_BYTES, Draw, as_file
from kvstore.analysis.diagnose.sources import query_prometheus
from kvstore.base.units import format_duration
from kvstore.cli.remote import plain
from kvstore.client.scoring import Profile
from kvstore.shard.metadata import ShardMetadata
from kvstore.shard.purge_log import well_formed
from kvstore.store import segment as seg
from kvstore.store.backing.shared_folder import SharedFolder
from kvstore.store.disk.folder import METADATA_FILE
from kvstore.wire import packed
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore_router.dynamo import events, state_file
from kvstore_router.dynamo.pages import Pages
from kvstore_router.proxy.paths import CHAT
from kvstore_router.proxy.prompt import Prompt
from kvstore_router.proxy.replica import Replica

SEGMENT = "1800000000000000-00000000000000aa.segment"
DEEP = json.loads("[" * 200 + "]" * 200)


@pytest.mark.parametrize("name", fuzz.targets())
def test_seeded_inputs(name, caplog):
    caplog.set_level(logging.CRITICAL)
    target, rng = fuzz.targets()[name], random.Random(name)
    accepted = [target(Draw(rng.randbytes(INPUT_BYTES))) for _ in range(100)]
    assert any(accepted), "nothing gets past the parser's first checks"


@pytest.mark.parametrize("extents", [[[-8, 8]], [[0, 16], [0, -8]], [[2**63 - 4, 8]]])
def test_extents_beyond_any_arena(extents):
    with pytest.raises(packed.ProtocolError, match="negative, or lies beyond"):
        packed.unpack_extents(np.array(extents).tobytes(), 8)


@pytest.mark.parametrize("text", ["[..]:1", "[::..]:1", f"[::1%{'a' * 70}]:1"])
def test_addresses_that_would_break_the_resolver(text):
    with pytest.raises(ValueError, match="HOST:PORT"):
        Address.parse(text)


@pytest.mark.parametrize("seconds", [-1, math.inf, math.nan])
def test_a_speed_that_cannot_be_is_not_measured(seconds):
    assert Profile.of(pb.Profile(prefill_s_per_token=seconds)).prefill_s_per_token == 0


@pytest.mark.parametrize("until_ms", [math.inf, math.nan, -1, 2**63, "7", None])
def test_purges_that_no_shard_made(until_ms):
    assert well_formed({"0:*": until_ms, "x:*": 7, "5:acme": 7.0}) == {"5:acme": 7}


@pytest.mark.parametrize("body", [b"[]", b"\xff", b'{"id": 1, "purges": {}}', b"[" * 9999])
def test_a_memo_that_is_wrong_under_its_checksum(body, caplog):
    path = as_file(xxh3_64_hexdigest(body).encode() + b"\n" + body, METADATA_FILE)
    assert ShardMetadata([path.parent]).shard_id == ""
    assert "is passed over" in caplog.text


@pytest.mark.parametrize("size_bytes", [0, 1 << 30])
def test_an_index_that_points_outside_its_segment(size_bytes):
    headers = np.zeros(1, seg.HEADER)
    headers["size"] = size_bytes
    content = bytes(seg.pack_index(headers, seg.Segment(SEGMENT, 0)))

    def read(offset, views):
        views[0][:] = content[offset : offset + len(views[0])]

    assert seg.read_index(read, seg.Segment(SEGMENT, len(content))) is None


def test_a_folder_with_a_segments_name(tmp_path):
    (tmp_path / SEGMENT).mkdir()
    assert not list(SharedFolder(tmp_path).names(""))


def test_a_listing_that_is_not_s3s():
    (bucket, replies), body = stored.answered_bucket(), stored.LISTING.replace(b"4096", b"x")
    replies[:] = [b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)]
    with pytest.raises(OSError, match="does not answer as S3 does"):
        list(bucket.names(""))


def test_nesting_that_parses_and_may_not_be_written_again():
    for read in (
        lambda: Prompt.parse(CHAT, json.dumps({"user": DEEP}).encode()),
        lambda: events.decode(msgspec.msgpack.encode([0.0, [{"type": DEEP}], 0])),
    ):
        with pytest.raises(ValueError, match="nested over 128 levels"):
            read()


def test_a_replicas_name_that_the_tier_would_refuse():
    replica = Replica("http://replica.invalid")
    replica._read_name(f'vllm:kvstore_replica_info{{replica="{"a" * 300}"}} 1')
    assert replica.name is None


def test_a_state_file_that_ends_within_a_token():
    chunk = msgspec.msgpack.encode([[1, None, bytes(7), None, None]])
    path = as_file(b"kvstore chains 1\n" + len(chunk).to_bytes(4, "little") + chunk)
    with pytest.raises(ValueError, match="ends within a token"):
        state_file.load(path, Pages(8))


def test_a_chain_of_pages_of_several_sizes():
    pages = Pages(8)
    first = pages.learn(1, None, bytes(8), None, None)
    second = pages.learn(2, first, bytes(16), None, None)
    assert second.uneven
    assert [event["block_size"] for event in events.stored([first, second], "GPU")] == [2, 4]


def test_a_duration_of_any_size():
    times_s = 1.5, -61, 1e18, math.nan
    assert list(map(format_duration, times_s)) == ["1.5 s", "-0:01:01", f"{1e18:.1f} s", "nan s"]


def test_a_label_that_is_not_text():
    found = {"metric": {"__name__": "vllm:num_requests_running", "engine": {}}}
    results = iter([[9, "9"], [], [found | {"values": [[1, "1"], [2, "1"]]}]])
    assert tools.diagnoses(
        lambda: query_prometheus(tools.NOWHERE, 60),
        lambda *_, **__: json.dumps({"data": {"result": next(results)}}),
    )


def test_a_state_that_a_later_release_added():
    assert plain(pb.Registration(state=7))["state"] == "7"

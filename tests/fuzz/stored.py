"""What a shard reads from below: segments, ledgers, markers, memos, and a backing store."""

import io
import json
import os
import struct
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPResponse
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import urllib3
from botocore.awsrequest import AWSResponse
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from fuzz.draw import as_file
from kvstore.base.labels import MARKS, Clock, Retention
from kvstore.shard.metadata import ShardMetadata
from kvstore.shard.purge_log import PurgeLog
from kvstore.store import segment as seg
from kvstore.store import views as v
from kvstore.store.backing.listing import State
from kvstore.store.backing.s3 import S3Bucket
from kvstore.store.backing.shared_folder import SharedFolder
from kvstore.store.backing.tier import BackingBounds, BackingTier
from kvstore.store.disk.folder import METADATA_FILE
from kvstore.wire import shard_pb2 as pb
from lower_tiers import open_disk

KEYS = [bytes([n]) * 16 for n in range(12)]
LISTING = (
    b"<ListBucketResult><IsTruncated>false</IsTruncated><Contents><Key>kv/a</Key><Size>4096</Size>"
    b"<LastModified>2026-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>"
)


def block_of(key):
    return key[:1] * (1 + key[0] * 300)


def segment_file(draw):
    """Its name and content. The index may be wrong and still have the right checksum."""
    keys = [draw.key(), *draw.some(draw.key, 3)]
    begun_at_us = draw.pick(*[time.time_ns() // 1000] * 3, draw.below(10**16))
    nonce = draw.pick(*[draw.below(1 << 16) + 1] * 3, draw.number())
    blocks = draw.pick("", f"-{len(keys)}", f"-{len(keys)}", f"-{draw.number() % 10**8}")
    described = f"{blocks}-{draw.number():016x}-{draw.pick(bytes(16), keys[0]).hex()}-v2"
    rest = draw.pick(blocks, "-v2", described)
    segment = seg.Segment(f"{begun_at_us:016}-{nonce:016x}{rest}.segment", 0)
    payloads = [[memoryview(block_of(key))] for key in keys]
    headers = np.zeros(len(keys), seg.HEADER)
    headers["key"], headers["parent"] = keys, [draw.key() for _ in keys]
    headers["size"], headers["label"] = [len(each) for [each] in payloads], draw.number()
    headers["checksum"] = seg.checksums(headers, payloads)
    batch = b"".join(seg.pack_batch(headers, payloads, segment, 0))
    while draw.one_in(4):
        field = draw.pick("size", "size", "offset", "label", "nonce")
        headers[field][draw.below(len(keys))] = draw.number(32)
    index = bytes(seg.pack_index(headers, segment)) * (not draw.one_in(4))
    return segment.name, draw.mangle(draw.mangle(batch[:256]) + batch[256:] + index, 3)


@contextmanager
def folder_of_segments(draw):
    with tempfile.TemporaryDirectory() as name:
        for file, content in draw.some(lambda: segment_file(draw), 3):
            if draw.one_in(32):
                os.makedirs(Path(name, "0" + file[1:-1] + "t"), exist_ok=True)
            else:
                Path(name, file).write_bytes(content)
        yield Path(name)


def serves_any(tier, folder):
    """Each block that it lists can be read, and is right or a miss."""
    served = False
    for key in KEYS:
        if run := tier.catalogue.locate(key, 0):
            [size_bytes] = run.headers["size"].tolist()
            assert 0 < size_bytes <= (folder / run.segment.name).stat().st_size
            if tier.read(run, [[block := v.page_buffer(size_bytes)]])[0]:
                assert block == block_of(key)
                served = True
    tier.status()
    return served


def fuzz_disk_folder(draw):
    def row():
        numbers = struct.pack("<QQ", draw.number(), draw.number())
        return numbers + struct.pack("<Q", xxh3_64_intdigest(numbers))

    with folder_of_segments(draw) as folder:
        (folder / "kvstore-ledger").write_bytes(draw.mangle(b"".join(draw.some(row, 4))))
        marker = draw.mangle(b"kvstore-format-1", 16).translate(None, b"/\0")
        (folder / os.fsdecode(marker)).touch()
        try:
            tier = open_disk(folder)
        except ValueError as error:
            if "--disk" not in str(error):
                raise
            return False
        with closing(tier):
            tier.catalogue.use(b"".join(KEYS), 0)
            listed = b"".join(tier.catalogue.ranked())
            assert len(listed) == 16 * tier.catalogue.blocks
            return serves_any(tier, folder)


def fuzz_backing_folder(draw):
    with folder_of_segments(draw) as folder:
        files = {path for path in folder.iterdir() if path.is_file()}
        with patch.multiple(
            BackingTier, _poll_loop=lambda tier: tier._polled.set(), _list_all_loop=lambda _: None
        ):
            tier = BackingTier(SharedFolder(folder), "", BackingBounds(size_bytes=1 << 30))
        tier._list_recent()
        tier._list_all()
        tier._trim()
        tier._indexes.read_newest(0)
        tier.close()
        assert not tier._listing.counts[State.UNREAD], "a purge would wait for ever"
        assert all(map(Path.exists, files)), "a name made it trim a store that has room"
        return serves_any(tier, folder)


def fuzz_memo(draw):
    content = {"id": "a1", "purges": {"0:*": 1_800_000_000_000, "5:acme": 1}}
    if draw.one_in(4):
        content["purges"][draw.text() + draw.pick("", ":*")] = draw.number()
    body = draw.mangle(json.dumps(draw.vary(content, 8)).encode(), 8)
    path = as_file(draw.mangle(xxh3_64_hexdigest(body).encode() + b"\n" + body, 8), METADATA_FILE)
    memo, retention = ShardMetadata([path.parent]), Retention()
    pb.Registration(id=memo.shard_id)
    PurgeLog({"acme": retention}, Clock(), memo.purges, memo.save)
    retention.is_dead(np.array([(retention.label(5), 0, 0, 0)], MARKS))
    return memo.shard_id


@cache
def answered_bucket():
    """Its requests never leave it: they are answered from `replies`."""
    variables = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    with patch.dict(os.environ, variables | {"AWS_ENDPOINT_URL": "http://s3.invalid"}, clear=True):
        bucket, replies = S3Bucket("bucket", "kv/"), []

    def reply(request, **_):
        raw = replies.pop() if replies else b"HTTP/1.1 400 No\r\nContent-Length: 0\r\n\r\n"
        http = HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(raw)))
        http.begin()
        body = urllib3.HTTPResponse(http, dict(http.getheaders()), preload_content=False)
        return AWSResponse(request.url, http.status, body.headers, body)

    bucket._client.meta.events.register("before-send", reply)
    return bucket, replies


def fuzz_s3_replies(draw):
    bucket, replies = answered_bucket()
    call, body = draw.pick(
        (lambda: [(name + "", size + 0) for name, size in bucket.names("")], LISTING),
        (lambda: bucket.read("a", 0, [v.page_buffer(8)]), bytes(8)),
        (lambda: bucket.write("a", v.page_buffer(8)), b""),
        (bucket.now_ms, LISTING),
        (lambda: bucket.delete("a"), b""),
    )
    status = draw.pick(200, 200, 200, 206, 301, 404, 500)
    error = b"<Error><Code>%s</Code></Error>" % draw.pick(b"NoSuchKey", b"", b"PermanentRedirect")
    body = draw.pick(body, body, body.replace(draw.pick(b"Size", b"Key"), b"X"), error, b"<html>")
    body = draw.mangle(body)
    length = draw.pick(*[f"Content-Length: {len(body)}"] * 4, "Expires: 0", "Last-Modified: x")
    replies[:] = [f"HTTP/1.1 {status} -\r\n{length}\r\n\r\n".encode() + body]
    with patch("botocore.endpoint.time"), suppress(OSError):
        call()
        return True
    return False

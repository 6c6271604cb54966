"""tests/formats/N was written by the release that brought format N. Never write it anew.

Each holds a drive's folder as SIGKILL left it, with a sealed and an open segment, and a backing
folder. Both have the chains below, and a block's payload is SHAKE128 of its key.
"""

import shutil
import struct
from hashlib import shake_128
from pathlib import Path

import pytest
from xxhash import xxh3_64_intdigest

import kvstore
from kvstore.store.segment import FORMAT
from lower_tiers import Rig, open_disk, segments
from support import MIB, chain, payload, status, wait_until

CHAINS = {size: chain(size, 6) for size in (1, 100, 4096, 5000)}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("tier", ["disk", "backing"])
def test_what_any_release_stored_opens_whole(start_shard, tmp_path, version, tier):
    folder = tmp_path / tier
    shutil.copytree(Path(__file__).parents[1] / "formats" / str(version) / tier, folder)
    if tier == "disk":
        shard = start_shard(MIB, "--disk", f"{folder}:4MiB")
    else:
        shard = start_shard(MIB, "--backing", folder.as_uri(), "--backing-size", "1GiB")
    wait_until(lambda: status(shard).tiers[0].blocks == 24)
    with kvstore.connect(shard.address, timeout_s=20) as cache:
        for size, keys in CHAINS.items():
            into = [bytearray(size) for _ in keys]
            assert cache.get(keys, into) == 6
            assert into == [shake_128(key).digest(size) for key in keys]
    assert status(shard).tiers[0].damaged_blocks == 0


def test_a_segment_reads_as_its_document_says(tmp_path):
    keys = kvstore.Namespace("model", "1", "bf16", 4).keys(range(12))
    with Rig(MIB, open_disk(tmp_path)) as rig:
        rig.store(keys, 100)
    [path] = segments(tmp_path)
    content, nonce = path.read_bytes(), int(path.stem.split("-")[1], 16)
    magic, count, checksum = struct.unpack("<8sQQ40x", content[-64:])
    index = content[-64 - 96 * count : -64]
    assert (magic, count, checksum) == (b"kvsindex", 3, xxh3_64_intdigest(index, nonce))
    assert (len(content), content[: len(index)]) == (3 * 4096, index)
    for at, (parent, key) in enumerate(zip([bytes(16), *keys], keys, strict=False)):
        header, offset = index[96 * at :][:96], 4096 + 128 * at
        assert content[offset:][:100] == payload(key, 100)
        checksum = xxh3_64_intdigest(header[40:64] + payload(key, 100))
        fields = struct.unpack("<QIIQ16s16s8xQQQII", header)
        assert fields == (nonce, offset, 100, checksum, parent, key, 0, 0, 0, keys[0].run, 0)

"""Pins, opting out, expiry, purges and `kvstore warm`, through a real server and every tier."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

import kvstore
from kvstore.local import await_written, local_shard
from kvstore_loadtest.vllm.server import MODEL_NAME, connector_flags, vllm_server
from small_models import small_model
from support import KIB, MIB, chain, command, put, status, wait_until

pytestmark = pytest.mark.timeout(900)
MEMORY_BYTES, DISK_BYTES = 4 * MIB, 16 * MIB


def prompt(seed):
    return np.random.default_rng(seed).integers(3, 200, 257).tolist()


def start(stack, folder, *tier_flags):
    shard = stack.enter_context(local_shard(MEMORY_BYTES, *tier_flags))
    small_model(hidden_size=64, head_dim=64, max_position_embeddings=1024).save_pretrained(folder)
    flags = ["--dtype", "float32", "--enforce-eager", "--skip-tokenizer-init"]
    flags += ["--kv-cache-memory-bytes", str(32 * MIB)]
    flags += connector_flags(shard.address, always_load=True)
    return shard, stack.enter_context(vllm_server(str(folder), flags, TORCHDYNAMO_DISABLE="1"))


@pytest.fixture(scope="module")
def tiers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiers")
    flags = ["--disk", f"{folder}/disk:{DISK_BYTES}", "--backing", (folder / "backing").as_uri()]
    flags += ["--backing-size", str(DISK_BYTES)]
    with ExitStack() as stack:
        shard, server = start(stack, tmp_path_factory.mktemp("model"), *flags)
        yield SimpleNamespace(folder=folder, shard=shard, server=server)


def stored(tiers, seed, **fields):
    """Serves a new prompt, and returns a sample of the bytes that it added to the backing store."""
    before = set((tiers.folder / "backing").rglob("*.segment"))
    assert tiers.server.complete(prompt(seed), **fields).cached_tokens == 0
    new = wait_until(lambda: set((tiers.folder / "backing").rglob("*.segment")) - before)
    await_written(tiers.shard)
    sample = min(new).read_bytes()[4 * KIB :][:64]
    assert folders_with(tiers, sample) == {"disk", "backing"}
    return sample


def folders_with(tiers, sample):
    try:
        paths = [path for path in tiers.folder.rglob("*") if path.is_file()]
        having = [path for path in paths if sample in path.read_bytes()]
    except FileNotFoundError:
        return folders_with(tiers, sample)
    return {path.relative_to(tiers.folder).parts[0] for path in having}


def hit_tokens(tiers, seed, **fields):
    not_again = {"max_offload_tokens": 0}
    return tiers.server.complete(prompt(seed), kv_transfer_params=not_again, **fields).cached_tokens


def test_a_request_that_opts_out_leaves_no_byte(tiers):
    before = status(tiers.shard).pool.stored_blocks
    assert hit_tokens(tiers, 0) == hit_tokens(tiers, 0) == 0
    # Saves go in order, so none of the first two is still on its way once this one has arrived.
    stored(tiers, 1)
    added = status(tiers.shard).pool.stored_blocks - before
    stored(tiers, 2)
    assert status(tiers.shard).pool.stored_blocks - before == 2 * added


def test_expired_and_purged_prefixes_leave_and_others_stay(tiers):
    kept, purged = (stored(tiers, seed, cache_salt=s) for seed, s in ((3, "b"), (4, "acme")))
    expired = stored(tiers, 5, kv_transfer_params={"kvstore_ttl_s": 5})
    wait_until(lambda: not folders_with(tiers, expired))
    assert command("purge", tiers.shard.address, "--salt", "acme").returncode == 0
    assert (folders_with(tiers, purged), folders_with(tiers, kept)) == (set(), {"disk", "backing"})
    hits = [hit_tokens(tiers, seed, cache_salt=s) for seed, s in ((3, "b"), (4, "acme"), (5, None))]
    assert hits == [256, 0, 0]
    assert command("purge", tiers.shard.address, "--model", MODEL_NAME).returncode == 0
    assert hit_tokens(tiers, 3, cache_salt="b") == 0


def test_a_malformed_hint_is_counted_and_fails_nothing(tiers):
    stored(tiers, 6, kv_transfer_params={"kvstore_retain_s": "soon", "kvstore_ttl_s": 1e12})
    for cause in ("malformed", "over_bound"):
        assert tiers.server.metric("vllm:kvstore_ignored_hints_total", cause=cause) == 1


def test_warmed_documents_outlast_a_scan_of_ten_times_the_tier(tiers, tmp_path):
    lines = [json.dumps({"Prompt": prompt(seed)}) for seed in (7, 8)]
    (path := tmp_path / "documents.JSONL").write_text("\ufeff" + "\r\n\r\n".join(lines))
    done = command("warm", path, "--endpoint", tiers.server.url, "--pin", "1h")
    assert "Computed 2 documents of 514 tokens.\nPinned 512 tokens, and not 0." in done.stdout
    stored(tiers, 9)
    with kvstore.connect(tiers.shard.address, timeout_s=10) as cache:
        for number in range(10 * (MEMORY_BYTES + DISK_BYTES) // (2 * MIB)):
            put(cache, chain(number, 8), 256 * KIB)
            wait_until(lambda: not status(tiers.shard).tiers[0].backlog_blocks)
    await_written(tiers.shard)
    assert [hit_tokens(tiers, seed) for seed in (7, 8, 9)] == [256, 256, 0]
    path.write_text(json.dumps({"prompt": [5] * 2000}))
    failed = command("warm", path, "--endpoint", tiers.server.url)
    assert (failed.returncode, "line 1" in failed.stdout) == (1, True)

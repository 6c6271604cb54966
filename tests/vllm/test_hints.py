"""What a request asks about the keeping of its KV, through vLLM's real scheduler."""

import time
from unittest.mock import patch

import model_families as families
import pytest
from engine import BLOCK, BLOCK_BYTES, prompt
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

import kvstore
from kvstore_vllm import engine_cache
from support import command, status, wait_until

TOKENS = prompt(4 * BLOCK + 9)
CACHING = {"enable_prefix_caching": True, "pages": 12 * BLOCK // 16, "max_num_batched_tokens": 256}
KINDS = {
    "dense": dict,
    "dense with its own cache": lambda: CACHING,
    "recurrent": families.small_recurrent,
    "window": families.small_window,
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def push_out(engine, **more):
    """Has the engine's own cache drop, and offer to the tier, all that it held."""
    for seed in range(100, 108):
        engine.reused(prompt(4 * BLOCK, seed), kv_transfer_params={"max_offload_tokens": 0}, **more)


def fill(shard):
    """Leaves the tier with nothing but what is pinned."""
    with kvstore.connect(shard.address) as cache:
        blocks = status(shard).pool.capacity_bytes // BLOCK_BYTES
        keys = [number.to_bytes(16) for number in range(1, blocks + 1)]
        cache.put(keys, [bytes(BLOCK_BYTES)] * blocks)


def hints(kind, **payload):
    return {"kv_hints": KvHintsEnvelope("0.1", "m", [KvHintAction("a", kind, "1.0", payload)])}


@every_kind
@pytest.mark.parametrize(("most_tokens", "blocks"), [(0, 0), (BLOCK - 1, 0), (2 * BLOCK + 5, 2)])
def test_no_more_is_stored_than_a_request_allows(start_engine, shard, kind, most_tokens, blocks):
    engine = start_engine(**kind())
    engine.reused(TOKENS, 2 * BLOCK, kv_transfer_params={"max_offload_tokens": most_tokens})
    push_out(engine)
    assert bool(status(shard).pool.written_bytes) == bool(blocks)
    assert engine.counts["saved_tokens"] == blocks * BLOCK
    assert start_engine(**kind()).reused(TOKENS) == blocks * BLOCK


@every_kind
def test_a_retained_prefix_is_pinned_whole(start_engine, start_shard, kind):
    shard = start_shard(64 * BLOCK_BYTES)
    engine = start_engine(shard.address, **kind())
    engine.reused(TOKENS, 3, kv_transfer_params={"kvstore_retain_s": 600})
    engine.reused(other := prompt(4 * BLOCK + 9, seed=1))
    assert (engine.counts["pinned_tokens"], engine.counts["unpinned_tokens"]) == (4 * BLOCK, 0)
    fill(shard)
    reader = start_engine(shard.address, **kind())
    assert [reader.reused(each) for each in (TOKENS, other)] == [4 * BLOCK, 0]


def test_a_pin_past_the_tenants_bound_is_counted(start_engine, start_shard):
    engine = start_engine(start_shard(6 * BLOCK_BYTES).address)
    engine.reused(TOKENS, kv_transfer_params={"kvstore_retain_s": 600})
    assert (engine.counts["pinned_tokens"], engine.counts["unpinned_tokens"]) == (3 * BLOCK, BLOCK)


@every_kind
def test_all_that_a_request_stored_expires(start_engine, shard, kind):
    engine = start_engine(**kind())
    engine.reused(TOKENS, kv_transfer_params={"kvstore_ttl_s": 1.5})
    assert status(shard).pool.stored_blocks > 0
    wait_until(lambda: status(shard).pool.blocks == 0)
    push_out(engine)
    assert status(shard).pool.blocks == 0


def test_a_block_that_is_given_back_keeps_its_expiry(start_engine, start_shard):
    shard = start_shard(64 * BLOCK_BYTES)
    # Only a prompt's first step waits for blocks to be given back, so each prompt is one step.
    engine = start_engine(shard.address, **CACHING | {"max_num_batched_tokens": 1024})
    engine.reused(TOKENS, kv_transfer_params={"kvstore_ttl_s": 602})
    assert command("purge", shard.address, "--all").returncode == 0
    time.sleep(0.11)
    # The engine is told that 600 of its seconds are over, and the tier that it was used just now.
    with (
        patch.object(engine_cache.Terms, "age_s", return_value=600),
        patch("kvstore_vllm.saves.MAX_TTL_S", 0.001),
    ):
        push_out(engine)
    assert engine.counts["returned_tokens"] == 4 * BLOCK
    wait_until(lambda: status(shard).pool.blocks == 0)


def test_an_engines_own_cache_does_not_bring_a_purged_salt_back(start_engine, shard):
    engine = start_engine(**CACHING)
    for salt in ("acme", "other"):
        engine.reused(TOKENS, cache_salt=salt)
    assert command("purge", shard.address, "--salt", "acme").returncode == 0
    push_out(engine)
    reader = start_engine()
    assert [reader.reused(TOKENS, cache_salt=salt) for salt in ("acme", "other")] == [0, 4 * BLOCK]


@pytest.mark.parametrize("family", [families.small_recurrent, families.small_window])
def test_a_purge_by_salt_takes_checkpoints_too(start_engine, shard, family):
    start_engine(**family()).reused(TOKENS, cache_salt="acme")
    assert status(shard).pool.blocks > 0
    assert command("purge", shard.address, "--salt", "acme").returncode == 0
    assert status(shard).pool.blocks == 0


def test_vllms_kv_hints_retain_release_and_opt_out(start_engine, shard):
    a, b = start_engine(), start_engine()
    a.reused(prompt(2 * BLOCK, seed=1), **hints("cpu.invalidate", scope="request"))
    assert status(shard).pool.blocks == 0
    a.reused(TOKENS, session_id="s", **hints("cpu.retain"))
    assert status(shard).pool.pinned_bytes == 4 * BLOCK_BYTES
    b.reused(prompt(9), cache_salt="stranger", **hints("cpu.release", lease_id="s"))
    assert status(shard).pool.pinned_bytes == 4 * BLOCK_BYTES
    b.reused(prompt(9), **hints("cpu.release", lease_id="s"))
    assert status(shard).pool.pinned_bytes == 0
    b.reused(prompt(9), **hints("cpu.retain", ttl_s=5))
    b.reused(prompt(9), **hints("cpu.new"))
    assert [b.counts[f"ignored_hints:{cause}"] for cause in ("malformed", "unsupported")] == [1, 1]


def test_a_bad_hint_is_ignored_and_counted(start_engine, shard):
    engine, bad = start_engine(), ["5", -1, True, [1], {}, float("nan")]
    for seed, value in enumerate(bad):
        params = dict.fromkeys(("max_offload_tokens", "kvstore_retain_s", "kvstore_ttl_s"), value)
        engine.reused(prompt(BLOCK + 1, seed), kv_transfer_params=params)
    engine.reused(TOKENS, kv_transfer_params={"kvstore_retain_s": 10**400, "kvstore_ttl_s": 1e12})
    assert engine.counts["ignored_hints:malformed"] == 3 * len(bad)
    assert engine.counts["ignored_hints:over_bound"] == 2
    assert start_engine().reused(TOKENS) == 4 * BLOCK
    assert status(shard).pool.pinned_blocks == 0

"""Real `vllm serve` processes of a real model, with their own prefix cache off, and a shard."""

import json
import signal
from contextlib import ExitStack

import pytest
from transformers import AutoTokenizer

from kvstore.local import local_shard
from kvstore_hf.demo.prompts import build_prompts
from kvstore_loadtest.vllm.server import MODEL_NAME, connector_flags, vllm_server
from support import MIB, assert_no_leak, freeze, status, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK, BLOCK_BYTES = 128, 128 * 46_080
FLAGS = ["--dtype", "float32", "--enforce-eager", "--max-model-len", "8192"]
FLAGS += ["--kv-cache-memory-bytes", str(512 * MIB)]
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def prompts():
    return build_prompts(AutoTokenizer.from_pretrained(MODEL), None)


@pytest.fixture(scope="module")
def shard():
    with local_shard(512 * MIB) as shard:
        yield shard


@pytest.fixture(scope="module")
def servers(shard):
    """A and B, and a server with no connector and vLLM's own prefix cache."""
    flags = [connector_flags(shard.address)] * 2 + [["--enable-prefix-caching"]]
    with ExitStack() as stack:
        servers = [
            stack.enter_context(vllm_server(MODEL, FLAGS + more, PYTHONHASHSEED=str(seed)))
            for seed, more in enumerate(flags, 1)
        ]
        for server in servers:
            server.wait_until_ready()
        yield servers


@pytest.fixture(autouse=True)
def leak_check(servers, shard):
    yield
    for server in servers[:2]:
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)  # noqa: B023
        assert "Traceback" not in server.log()
    if shard.process.poll() is None:
        assert_no_leak(shard)


def counted(server, name, **labels):
    return server.metric(f"vllm:kvstore_{name}_total", **labels)


def saved(server, prompt, blocks, **more):
    """Has the server answer, and waits until that many blocks have reached the tier."""
    before = counted(server, "saved_tokens")
    answer = server.complete(prompt, **more)
    wait_until(lambda: counted(server, "saved_tokens") - before == blocks * BLOCK)
    return answer


def test_b_reuses_what_a_computed_and_answers_as_vllms_own_prefix_cache_does(
    servers, shard, prompts
):
    a, b, own = servers
    written_bytes = status(shard).pool.written_bytes
    assert saved(a, prompts[0], 32).cached_tokens == own.complete(prompts[0]).cached_tokens == 0
    expected, reloaded = (server.complete(prompts[1], 32) for server in (own, b))
    assert reloaded.tokens == expected.tokens
    assert reloaded.cached_tokens == expected.cached_tokens == 32 * BLOCK

    assert counted(b, "hit_tokens") == 32 * BLOCK
    assert counted(b, "loaded_bytes") == counted(a, "saved_bytes") == 32 * BLOCK_BYTES
    assert status(shard).pool.written_bytes - written_bytes == 32 * BLOCK_BYTES
    assert a.complete(prompts[1]).cached_tokens == 32 * BLOCK
    assert counted(a, "time_saved_seconds") > 0


def test_a_conversations_next_turn_hits_on_another_replica(servers, prompts):
    a, b, own = servers
    first_turn = prompts[0][-(2 * BLOCK - 10) :]
    answer = saved(a, first_turn, 2, max_tokens=20, ignore_eos=True)
    own.complete(first_turn, 20, ignore_eos=True)
    next_turn = [*first_turn, *answer.tokens, *prompts[1][-12:]]
    expected, reloaded = (server.complete(next_turn, 16) for server in (own, b))
    assert (reloaded.tokens, reloaded.cached_tokens) == (expected.tokens, 2 * BLOCK)


def test_a_prefill_replica_hands_over_to_a_decode_replica(servers, prompts):
    prefiller, decoder, own = servers
    prompt = prompts[0][1000 : 1000 + 4 * BLOCK + 50]
    asked = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": 1}
    asked["kv_transfer_params"] = {"do_remote_decode": True}
    handed_on = json.loads(prefiller.post("/v1/completions", **asked))["kv_transfer_params"]
    before = counted(decoder, "hit_tokens")
    decoded = decoder.complete(prompt, 16, kv_transfer_params=handed_on)
    assert counted(decoder, "hit_tokens") - before == 4 * BLOCK
    own.complete(prompt)
    assert decoded.tokens == own.complete(prompt, 16).tokens


def test_the_prompt_of_the_getting_started_page(servers):
    a, b, _ = servers
    story = "The quick brown fox jumps over the lazy dog. " * 100
    saved(a, story, 7, max_tokens=8)
    assert b.complete(story, 8).cached_tokens == 896


def test_no_request_fails_while_the_tier_freezes_dies_and_returns_too_small(
    servers, shard, start_shard, prompts
):
    """It comes last, as it ends the shard. `kv_load_failure_policy` is left at `fail`."""
    a, b, _ = servers
    prompt = prompts[0][2000 : 2000 + 3 * BLOCK + 20]
    expected = saved(a, prompt, 3, max_tokens=8).tokens

    def reused_tokens():
        answer = b.complete(prompt, 8)
        assert answer.tokens == expected
        return answer.cached_tokens

    freeze(shard.process)
    assert reused_tokens() == 0
    shard.process.send_signal(signal.SIGCONT)
    wait_until(lambda: reused_tokens() == 3 * BLOCK, timeout_s=120)
    shard.process.kill()
    shard.process.wait()
    assert reused_tokens() == 0
    wait_until(lambda: counted(b, "fallbacks") >= 2)
    start_shard(2 * BLOCK_BYTES, "--listen", shard.address)
    wait_until(lambda: reused_tokens() == 2 * BLOCK, timeout_s=120)
    wait_until(lambda: reused_tokens() and counted(b, "dropped_saves", cause="full"))

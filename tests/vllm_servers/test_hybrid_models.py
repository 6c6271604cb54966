"""Two real servers of a small model with recurrent or sliding-window layers, and a faulty shard."""

import json
import random
import re
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvstore.analysis.plan.caches import find_block_tokens
from kvstore.analysis.plan.report import Question, make_plan
from kvstore.local import local_shard
from kvstore_loadtest.endpoint import Endpoint
from kvstore_loadtest.vllm.server import MODEL_NAME, connector_flags, vllm_server
from small_models import small_model
from support import MIB, command, script, status, stop, wait_until

SIZES = {"hidden_size": 128, "head_dim": 64, "num_hidden_layers": 4, "intermediate_size": 128}
SIZES |= {"max_position_embeddings": 4096, "initializer_range": 0.1}
TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {
    "qwen3_next": {
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
        "num_experts": 4,
        "num_experts_per_tok": 2,
    },
    "granitemoehybrid": {
        **TWO_HEADS,
        **{"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_chunk_size": 64},
        **{"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 128},
        "layer_types": ["mamba", "attention"] * 2,
    },
    "lfm2": {
        **TWO_HEADS,
        **dict.fromkeys(("conv_dim", "conv_dim_out", "block_dim", "block_ff_dim"), 128),
        "layer_types": ["conv", "full_attention"] * 2,
    },
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 200,
    },
}
FLAGS = ["--enforce-eager", "--skip-tokenizer-init", "--kv-cache-memory-bytes", str(64 * MIB)]
VARIABLES = {"TORCHDYNAMO_DISABLE": "1", "VLLM_SERVER_DEV_MODE": "1"}
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model = small_model(request.param, **SIZES | MODELS[request.param])
    model.to(torch.bfloat16).save_pretrained(folder / "model")
    (folder / "lost").touch()
    with ExitStack() as stack:

        def start_shard(*flags):
            faulty = script(Path(__file__).with_name("faulty_shard.py"), folder)
            disk = ("--disk", f"{folder / 'disk'}:512MiB")
            pair.shard = stack.enter_context(local_shard(128 * MIB, *disk, *flags, within=faulty))

        pair = SimpleNamespace(folder=folder, start_shard=start_shard)
        start_shard()
        # These models compute faster than any tier loads.
        flags = connector_flags(pair.shard.address, own_cache=True, always_load=True) + FLAGS
        # With larger steps, vLLM's CPU kernel for Mamba crashes, also without a connector.
        flags += ["--max-num-batched-tokens", "128"] * (request.param == "granitemoehybrid")
        starting = (vllm_server(str(folder / "model"), flags, **VARIABLES) for _ in "ab")
        pair.a, pair.b = servers = list(map(stack.enter_context, starting))
        for server in servers:
            server.complete([5, 6, 7])
        said = ask(pair.a, [5], salt="kvstore-verify.size").kv_transfer_params
        pair.block = said["kvstore_block_tokens"]
        yield pair
        for server in servers:
            wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)  # noqa: B023
            assert not re.search(" ERROR |kvstore: ", server.log())


def text(tokens, seed):
    return random.Random(seed).choices(range(3, 200), k=tokens)


def ask(server, prompt, salt=None):
    return Endpoint(server.url).greedy(MODEL_NAME, prompt, 8, salt)


def saved(server, prompt):
    """Has the server answer, and waits until the prompt's last checkpoint is in the tier."""
    before = server.metric("vllm:kvstore_saved_checkpoints_total")
    answer = ask(server, prompt)
    wait_until(lambda: server.metric("vllm:kvstore_saved_checkpoints_total") > before)
    return answer


def reloaded(server, prompt):
    """With the server's own cache emptied first, so that all it reuses comes from the tier."""
    wait_until(lambda: json.loads(server.post("/reset_prefix_cache"))["success"])
    return ask(server, prompt)


def test_plan_gives_vllms_block_and_the_bytes_that_the_shard_stores(pair):
    replica = make_plan(Question(str(pair.folder / "model"))).replica
    # On a CPU, vLLM's pages are a multiple of 128 tokens.
    assert find_block_tokens(replica.model.layers, 1, page_tokens=128) == pair.block
    before = status(pair.shard).pool.written_bytes
    saved(pair.a, text((tokens := 2 * pair.block) + 9, seed=7))
    planned_bytes = tokens * replica.model.kv_bytes_per_token + replica.checkpoint_bytes(tokens)
    wait_until(lambda: status(pair.shard).pool.written_bytes - before >= planned_bytes)
    assert status(pair.shard).pool.written_bytes - before == planned_bytes


@pytest.mark.parametrize(("blocks", "more_tokens"), [(2, 1), (2, 100), (3, 0)])
def test_a_reload_reuses_as_much_as_vllms_own_cache_and_answers_the_same(pair, blocks, more_tokens):
    prompt = text(blocks * pair.block + more_tokens, seed=more_tokens)
    assert saved(pair.a, prompt).cached_tokens == 0
    for later in (prompt, prompt + text(60, seed=9)):
        loaded_before = pair.a.metric("vllm:kvstore_hit_tokens_total")
        own, reload = ask(pair.a, later), reloaded(pair.b, later)
        assert reload.cached_tokens >= own.cached_tokens >= 2 * pair.block
        assert reload.top_logprobs == own.top_logprobs
        if later is prompt:
            assert pair.a.metric("vllm:kvstore_hit_tokens_total") == loaded_before


def test_losing_any_one_piece_gives_a_shorter_hit_and_the_answer_of_that_hit(pair):
    prompt, block = text(2 * pair.block + 9, seed=2), pair.block
    recomputed = ask(pair.a, prompt, salt="kvstore-verify.recompute")
    wait_until(lambda: pair.a.metric("vllm:kv_cache_usage_perc") == 0)
    wait_until(lambda: status(pair.shard).pool.reservations == 0)
    (pair.folder / "keys").write_bytes(b"")
    saved(pair.a, prompt[: block + 5])
    by_hit = {0: recomputed, block: saved(pair.a, prompt), 2 * block: ask(pair.a, prompt)}
    keys, hits = (pair.folder / "keys").read_bytes(), set()
    for start in range(0, len(keys) + 1, 16):  # The last round loses nothing.
        (pair.folder / "lost").write_bytes(keys[start : start + 16])
        answer = reloaded(pair.b, prompt)
        assert answer.top_logprobs == by_hit[answer.cached_tokens].top_logprobs
        hits.add(answer.cached_tokens)
    assert hits == by_hit.keys()


def verify(*servers):
    done = command("verify", "--json", *(f"--endpoint={server.url}" for server in servers))
    return done.returncode, {check["verdict"] for check in json.loads(done.stdout)["checks"]}


def test_verify_passes_until_the_tier_serves_wrong_state(pair):
    assert verify(pair.a, pair.b) == (0, {"exact"})
    (pair.folder / "spoil").touch()
    try:
        status, verdicts = verify(pair.b)
    finally:
        (pair.folder / "spoil").unlink()
    assert (status, "DIFFERENT" in verdicts) == (1, True)


def test_a_reload_from_disk_after_a_restart_answers_the_same(pair):
    saved(pair.a, prompt := text(3 * pair.block + 9, seed=3))
    own = ask(pair.a, prompt)
    stop(pair.shard)
    pair.start_shard("--listen", pair.shard.address)
    # A request that missed would store the prompt again, so B first shows that it is connected.
    fresh = (text(pair.block + 1, seed) for seed in range(100, 200))
    wait_until(lambda: ask(pair.b, next(fresh)) and status(pair.shard).pool.written_bytes)
    answer = reloaded(pair.b, prompt)
    assert (answer.cached_tokens, answer.top_logprobs) == (3 * pair.block, own.top_logprobs)


def test_a_branch_without_a_checkpoint_and_the_own_cache_are_accounted_for(pair):
    def account(prompt):
        asked = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"kvstore_explain": True}}
        answer = json.loads(pair.b.post("/v1/completions", model=MODEL_NAME, **asked))
        return answer["kv_transfer_params"]["kvstore_account"]

    block = pair.block
    saved(pair.a, first := text(3 * block + 9, seed="account"))
    branch = first[:block] + text(block + 9, seed="branch")
    assert account(branch) == {"no_checkpoint": block, "new": block + 9}
    assert account(branch) == {"engine": 2 * block, "new": 9}

"""`kvstore bench sessions`: agent sessions on an engine that prefills as fast as a GPU does.

The model is a tiny Llama with random weights, so a connector's costs weigh as much beside its
prefill on a CPU as they do beside a real model's on a GPU.
"""

import json
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvstore.local import local_shard
from kvstore_loadtest.bench import lmcache
from kvstore_loadtest.bench.peers import peer_server
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.ratios import Report, require, row_of
from kvstore_loadtest.redis_server import free_address
from kvstore_loadtest.vllm.launcher import settle
from kvstore_loadtest.vllm.server import Server, connector_flags, vllm_server

_MODEL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1000,
    "max_position_embeddings": 4096,
}
_FIRST_TOKENS, _TURN_TOKENS, _LATER_TURNS, _ANSWER_TOKENS = 1500, 300, 5, 4
_CLIENTS = 4
_SMALL_CACHE_BYTES, _UNLIMITED_CACHE_BYTES = 32 << 20, 1 << 30
_TIER_BYTES = 1 << 30
_OURS, _UNLIMITED, _PLAIN, _LMCACHE = "kvstore", "unlimited own cache", "no connector", "LMCache"


@dataclass(frozen=True)
class _Figures:
    """One round on one server."""

    later_turns_s: float
    reused_fraction: float
    new_tokens_per_s: float


def run_bench(
    sessions: int, rounds: int, peers: Path | None, step: Callable[[str], None], shards: int = 1
) -> Report:
    """The servers take turns, in alternating order, and play the same prompts."""
    step("Starting the servers")
    figures: dict[str, list[_Figures]] = defaultdict(list)
    with _servers(peers, shards) as servers:
        for server in servers.values():
            server.wait_until_ready()
        # The first round warms each server up.
        for seed in range(1 + rounds):
            for name in list(servers)[:: 1 if seed % 2 else -1]:
                step(f"Round {seed} of {rounds}: {name}")
                settle()
                played = _play(servers[name], sessions, random.Random(seed))
                figures[name] += [played] * bool(seed)
        hit_tokens = servers[_OURS].metric("vllm:kvstore_hit_tokens_total")
    require(hit_tokens > 0, "the sessions fit the engine's own cache, so play more of them")
    rows = [
        row_of(what, unit, [*map(read, figures[_OURS])], name, [*map(read, figures[name])])
        for what, unit, read in _ROWS
        for name in figures
        if name != _OURS and min(map(read, figures[name])) > 0
    ]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    model = "{} layers in {}".format(*_layers_and_dtype())
    return Report(
        f"{sessions} sessions in vLLM on {device}, with {model}, on {shards} shard(s)", rows
    )


_ROWS: list[tuple[str, str, Callable[[_Figures], float]]] = [
    ("Later turns", "s", lambda played: played.later_turns_s),
    ("Reused in those", "%", lambda played: 100 * played.reused_fraction),
    ("With no reuse", "tokens/s", lambda played: played.new_tokens_per_s),
]


def _layers_and_dtype() -> tuple[int, str]:
    """Both have 2 KiB of KV for each token. Without AVX-512, a CPU is slow in bfloat16."""
    is_fast = torch.cuda.is_available() or torch.backends.cpu.get_cpu_capability() == "AVX512"
    return (4, "bfloat16") if is_fast else (2, "float32")


@contextmanager
def _servers(peers: Path | None, shards: int) -> Iterator[dict[str, Server]]:
    with ExitStack() as stack:
        model = stack.enter_context(TemporaryDirectory(prefix="kvstore-bench-"))
        torch.manual_seed(0)
        layers, dtype = _layers_and_dtype()
        config = AutoConfig.for_model("llama", num_hidden_layers=layers, **_MODEL)
        AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).save_pretrained(model)

        def start(cache_bytes: int, *flags: str, **environment: str) -> Server:
            common = ["--skip-tokenizer-init", "--enforce-eager", "--enable-prefix-caching"]
            common += ["--dtype", dtype, "--kv-cache-memory-bytes", str(cache_bytes)]
            common += ["--gpu-memory-utilization", "0.1"]
            return stack.enter_context(vllm_server(model, [*common, *flags], **environment))

        if shards == 1:
            shard = stack.enter_context(local_shard(_TIER_BYTES))
        else:
            cluster = stack.enter_context(LocalCluster())
            cluster.settle(
                *(members := [cluster.add(_TIER_BYTES // shards) for _ in range(shards)])
            )
            shard = members[0]
        servers = {
            _OURS: start(_SMALL_CACHE_BYTES, *connector_flags(shard.address, own_cache=True)),
            _UNLIMITED: start(_UNLIMITED_CACHE_BYTES),
            _PLAIN: start(_SMALL_CACHE_BYTES),
        }
        if peers:
            address = free_address()
            command = lmcache.command(address, _TIER_BYTES, shares_memory=True, chunk_tokens=128)
            stack.enter_context(peer_server(peers, command, address))
            settings = {"lmcache.mp.host": f"tcp://{address.host}", "lmcache.mp.port": address.port}
            connector = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
            transfer = json.dumps(connector | {"kv_connector_extra_config": settings})
            servers[_LMCACHE] = start(
                _SMALL_CACHE_BYTES, "--kv-transfer-config", transfer, PYTHONPATH=os.fspath(peers)
            )
        yield servers


def _play(server: Server, sessions: int, chance: random.Random) -> _Figures:
    def text(tokens: int) -> list[int]:
        return chance.choices(range(_MODEL["vocab_size"]), k=tokens)

    ask = partial(server.complete, max_tokens=_ANSWER_TOKENS, ignore_eos=True)
    ends = [_FIRST_TOKENS + turn * _TURN_TOKENS for turn in range(1 + _LATER_TURNS)]
    transcripts = [text(ends[-1]) for _ in range(sessions)]
    first, *turns = ([transcript[:end] for transcript in transcripts] for end in ends)
    new = [text(_FIRST_TOKENS) for _ in range(2 * sessions)]
    with ThreadPoolExecutor(_CLIENTS) as clients:
        list(clients.map(ask, first))
        started = time.perf_counter()
        answers = [answer for turn in turns for answer in clients.map(ask, turn)]
        turns_ended = time.perf_counter()
        require(not any(answer.cached_tokens for answer in clients.map(ask, new)), "a false hit")
        new_s = time.perf_counter() - turns_ended
    prompt_tokens = sum(len(prompt) for turn in turns for prompt in turn)
    return _Figures(
        turns_ended - started,
        sum(answer.cached_tokens for answer in answers) / prompt_tokens,
        len(new) * (_FIRST_TOKENS + _ANSWER_TOKENS) / new_s,
    )

"""vLLM's real scheduler, page allocation and connector calls, around workers that check KV."""

import itertools
import json
import time
from collections import Counter, deque
from copy import copy
from unittest.mock import patch

import numpy as np
import torch
from checking_worker import Worker
from releases import (
    WITH_STATS,
    attention,
    block_hasher,
    end_step,
    latent,
    plan_caches,
    runner_output,
)
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvstore_vllm import KVStoreConnector

BLOCK = 128
LAYERS, HEADS, VOCABULARY = 4, 4, 1000
BLOCK_BYTES = BLOCK * LAYERS * HEADS * 32
HITS = ("engine", "memory", "disk", "backing")
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32768,
}
kv_cache_utils.init_none_hash(sha256)


def write_model(folder, weight=0.0, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    save_file({"weight": torch.tensor([weight]).bfloat16()}, folder / "model.safetensors")
    return folder


def prompt(tokens, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=tokens).tolist()


def full(page_tokens, tp, layer, **more):
    return attention(page_tokens, HEADS, tp, **more)


def mla(page_tokens, tp, layer, head_size=24, dtype=torch.bfloat16):
    return latent(page_tokens, head_size, dtype)


def _states(tokens):
    weights = np.random.default_rng(1).integers(1 << 62, size=len(tokens), dtype=np.uint64)
    sums = np.cumsum((np.array(tokens, np.uint64) + np.uint64(1)) * weights)
    return (sums >> np.uint64(32)).astype(np.uint32)


def layers_of(spec, page_tokens, tp, numbers):
    """`spec` gives the cache of one of the model's layers, or a list of its caches."""
    named = {}
    for number in numbers:
        caches = spec(page_tokens, tp, number)
        for kind, cache in enumerate(caches if isinstance(caches, list) else [caches]):
            named[f"model.layers.{number}.{kind}"] = cache
    return named


def ours(connector):
    """Ours, also where it is one of a `MultiConnector`'s children."""
    children = getattr(connector, "_connectors", [connector])
    return next(child for child in children if isinstance(child, KVStoreConnector))


def engine_config(
    address,
    model,
    *,
    layout="LBHNC",
    page_tokens=16,
    pages=400,
    run_ahead=False,
    role="kv_both",
    settings=None,
    wrap=lambda transfer: transfer,
    **arguments,
):
    transfer = {
        "kv_connector": "KVStoreConnector",
        "kv_connector_module_path": "kvstore_vllm",
        "kv_role": role,
        # This model computes faster than any tier loads.
        "kv_connector_extra_config": {"address": address, "always_load": True} | (settings or {}),
    }
    defaults = {"enable_prefix_caching": False, "max_num_batched_tokens": 4096, "max_num_seqs": 16}
    defaults["max_model_len"] = pages and min(4096, (pages - 1) * page_tokens)
    engine_arguments = EngineArgs(
        model=str(model),
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=page_tokens,
        num_gpu_blocks_override=pages,
        kv_transfer_config=wrap(transfer),
        **defaults | arguments,
    )
    with patch("vllm.triton_utils.HAS_TRITON", True):  # 0.36 asks for it, but no kernel runs.
        config = engine_arguments.create_engine_config()
    config.scheduler_config.async_scheduling = run_ahead  # A CPU would turn it off.
    config.cache_config.kv_cache_layout = layout
    return config


class Engine:
    def __init__(
        self,
        address,
        model,
        *,
        tp=1,
        pp=1,
        dcp=1,
        spec=full,
        backend="FlashAttentionBackend",
        kernel_page_tokens=None,
        adjust=lambda config: None,
        outruns_tier=False,
        **arguments,
    ):
        """A real step outlasts the tier's answer to a report, and the copy of what is given back.
        These steps take no time, so they wait for both, unless `outruns_tier`.
        """
        self._outruns_tier = outruns_tier
        config = engine_config(address, model, **arguments)
        page_tokens, layout = arguments.get("page_tokens", 16), config.cache_config.kv_cache_layout
        parallel = config.parallel_config
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size = tp, pp
        parallel.world_size, parallel.decode_context_parallel_size = tp * pp, dcp
        adjust(config)

        ranks = list(itertools.product(range(pp), range(tp)))
        stages = [range(n * LAYERS // pp, (n + 1) * LAYERS // pp) for n in range(pp)]
        layers = [layers_of(spec, page_tokens, tp, stages[stage]) for stage, _ in ranks]
        if any(layer.kv_heads is None for own in layers for layer in own.values()):
            config.cache_config.mamba_block_size = page_tokens
            config.cache_config.mamba_cache_mode = "align"
        self.cache, caches, block_sizes = plan_caches(config, layers)
        self.workers = [
            Worker(config, cache, own, rank, KVCacheLayout[layout], backend, kernel_page_tokens)
            for cache, own, (_, rank) in zip(caches, layers, ranks, strict=True)
        ]
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=self.cache,
            structured_output_manager=StructuredOutputManager(config),
            **block_sizes | WITH_STATS,
        )
        self.connector = ours(outer := self.scheduler.connector)
        handshakes = [worker.connector.get_handshake_metadata() for worker in self.workers]
        if any(handshakes):
            outer.set_xfer_handshake_metadata_pp_aware(dict(zip(ranks, handshakes, strict=True)))
        self._aggregator = KVOutputAggregator.from_connector(outer, len(ranks))
        self._hasher = block_hasher(config, block_sizes["hash_block_size"], sha256)
        self._in_flight, self._depth = deque(), config.max_concurrent_batches
        self._tokens, self._numbers = {}, itertools.count()
        self.counts, self.computed, self.handed_on = Counter(), Counter(), {}
        # The prompt tokens of finished requests, by cause.
        self.account = Counter()
        self.run()

    def add(self, tokens, max_tokens=1, kv_transfer_params=None, sampling=None, **more):
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling or {})
        sampling.extra_args = {"kv_transfer_params": kv_transfer_params}
        name = str(next(self._numbers))
        request = Request(name, list(tokens), sampling, None, block_hasher=self._hasher, **more)
        self._tokens[name] = list(tokens)
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        # The count of queued tokens decides which blocks are offered to the tier. The connector
        # refreshes that count on a timer, so it is refreshed at every step here, to be repeatable.
        with patch("kvstore_vllm.scheduler._PACE_S", 0):
            step = self.scheduler.schedule()
        for worker in self.workers:
            worker.prepare_pages(step)
            worker.hooks.pre_forward(step)
        names = list(step.num_scheduled_tokens)
        sampled = [self._forward(name, step.num_scheduled_tokens[name]) for name in names]
        if not self._outruns_tier:
            self._await_tier()
        output = runner_output(names, sampled)
        outputs = [copy(output) for _ in self.workers]
        for each, worker in zip(outputs, self.workers, strict=True):
            end_step(worker.hooks, step, each)
        self._in_flight.append((step, self._aggregator.aggregate(outputs)))
        if len(self._in_flight) == self._depth:
            self._settle()
        if not names:
            time.sleep(0.001)  # as vLLM does

    def run(self, until=lambda: False, timeout_s=30):
        """Until `until`, or until vLLM would go idle."""
        give_up_at = time.monotonic() + timeout_s
        while (self.scheduler.has_requests() or self._in_flight) and not until():
            assert time.monotonic() < give_up_at, "the engine never came to rest"
            self.step() if self.scheduler.has_requests() else self._settle()

    def reused(self, tokens, max_tokens=1, **more):
        """Serves one request, and says how many of its prompt's tokens were not computed."""
        before, is_alone = self.account.copy(), not self.scheduler.requests
        request = self.add(tokens, max_tokens, **more)
        self.run()
        reused, self.last_account = self.reused_by(request), self.account - before
        if is_alone and self.connector is self.scheduler.connector:
            assert self.last_account.total() == len(tokens)
            assert sum(self.last_account[cause] for cause in HITS) == reused
        return reused

    def reused_by(self, request):
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        assert list(request.all_token_ids) == self._tokens[request.request_id][: request.num_tokens]
        return request.num_tokens - 1 - self.computed[request.request_id]

    def found_for(self, request):
        """The result of the request's last lookup, or None before that has ended."""
        return self.connector._scheduler._requests[request.request_id].load.prefix.found

    def assert_nothing_is_held(self):
        self.run()
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        assert not self.scheduler.requests
        side = self.connector._scheduler
        assert not any((side._requests, side._waiting, side.busy))
        for side in (ours(worker.connector)._worker for worker in self.workers):
            assert not any((side._loads, side._holding, side._sending))

    def close(self):
        self.scheduler.shutdown()
        for worker in self.workers:
            worker.connector.shutdown()

    def _await_tier(self):
        planners = self.connector._scheduler._planners
        if planners and planners.saves.tracker is not None:
            planners.replica.flush()
            for worker in self.workers:
                for _, savings in ours(worker.connector)._worker._holding:
                    assert all(saving.released.wait(30) for saving in savings)

    def _forward(self, name, count):
        stop, tokens = self.scheduler.requests[name].num_computed_tokens, self._tokens[name]
        sampled = []
        if not self.scheduler.requests[name].is_prefill_chunk:
            tokens[stop:] = sampled = [int(_states(tokens[:stop])[-1]) % VOCABULARY]
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for worker in self.workers:
            worker.forward(_states(tokens[: stop + 1]), tables, stop - count, stop)
        self.computed[name] += count
        return sampled

    def _settle(self):
        for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
            for each in filter(lambda each: each.kv_transfer_params, outputs.outputs):
                each.kv_transfer_params.pop("remote_prefill_cached_tokens", None)  # vLLM's own.
                self.handed_on[each.request_id] = each.kv_transfer_params
            if outputs.scheduler_stats and (counts := outputs.scheduler_stats.kv_connector_stats):
                for name, amount in counts.get("KVStoreConnector", counts).items():
                    kind, _, cause = name.partition(":")
                    if kind == "prompt_tokens":
                        self.account[cause] += amount
                    else:
                        self.counts[name] += amount

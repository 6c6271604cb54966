"""The caches of real models, as vLLM's specs, at their published widths but only four layers deep.

Each family is a function from the tensor-parallel size to the arguments of an `Engine`.
"""

import math
from dataclasses import replace

import torch
from releases import attention, latent, recurrent
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator as Shapes

BF16, FP32, BYTES = torch.bfloat16, torch.float32, torch.uint8


def _engine(tp, page_tokens, layer_of, **more):
    def spec(_page_tokens, _tp, number):
        return layer_of(number)

    defaults = {"enable_prefix_caching": True, "pages": 200, "max_model_len": 2048}
    return {"tp": tp, "page_tokens": page_tokens, "spec": spec} | defaults | more


def _with_state(tp, shapes, dtypes, attention_of, alignment=16, **more):
    """vLLM grows the attention layers' pages until one state fits into a page."""
    state_bytes = sum(math.prod(s) * d.itemsize for s, d in zip(shapes, dtypes, strict=True))
    page_tokens = alignment * math.ceil(state_bytes / attention_of(alignment).spec.page_size_bytes)
    full = attention_of(page_tokens)
    state = recurrent(page_tokens, shapes, dtypes, full.spec.page_size_bytes)
    more = {"pages": 40, "max_model_len": 8 * page_tokens} | more
    return _engine(tp, page_tokens, lambda number: full if number % 2 else state, **more)


def qwen3_5(tp):
    shapes = Shapes.gated_delta_net_state_shape(tp, 16, 64, 128, 128, 4)
    return _with_state(tp, shapes, (BF16, FP32), lambda n: attention(n, 2, tp, head_size=256))


def kimi_k3(tp):
    """With MLA, vLLM makes such pages a multiple of 128 tokens."""
    shapes = Shapes.kda_state_shape(tp, 96, 128)
    return _with_state(tp, shapes, (BF16, FP32), lambda n: latent(n, 576, BF16), alignment=128)


def nemotron_3(tp):
    shapes = Shapes.mamba2_state_shape(tp, 8192, 8, 128, 64, 128, 4)
    return _with_state(tp, shapes, (BF16, FP32), lambda n: attention(n, 2, tp, head_size=128))


def gpt_oss(tp):
    def layer(number):
        return attention(16, 8, tp, window=None if number % 2 else 128, head_size=64)

    return _engine(tp, 16, layer, pages=400)


def gemma_4(tp):
    def layer(number):
        if number % 2:
            return attention(16, 2, tp, head_size=512)
        return attention(16, 8, tp, window=1024, head_size=256)

    return _engine(tp, 16, layer, pages=400)


def llama_4(tp):
    """Its chunks are cut from 8,192 tokens to 384, so that short prompts cross them."""

    def layer(number):
        return attention(16, 8, tp, chunk=None if number % 2 else 384, head_size=128)

    return _engine(tp, 16, layer, pages=400, disable_hybrid_kv_cache_manager=False)


def deepseek_v3_2(tp):
    """GLM-5 has the same caches, with an indexer in only some layers."""

    def layer(number):
        return [latent(64, 576, BF16), *[latent(64, 132, BYTES)] * (number != 2)]

    return _engine(tp, 64, layer, layout="BLHNC")


def deepseek_v4(tp):
    def cache(*arguments, **more):
        return latent(*arguments, alignment=512, **more)

    def layer(number):
        named = {"model_version": "deepseek_v4"}
        window = cache(64, 512, BF16, window=128, **named)
        if number % 2:
            compressed = cache(256, 512, BF16, tokens_per_state=128, **named)
            return [window, compressed, cache(8, 1024, FP32, window=128)]
        compressed = cache(256, 512, BF16, tokens_per_state=4, **named)
        indexer = cache(256, 132, BYTES, tokens_per_state=4)
        compressors = [cache(4, width, FP32, window=8) for width in (2048, 512)]
        return [window, compressed, indexer, *compressors]

    sizes = {"pages": 900, "max_model_len": 2048, "max_num_batched_tokens": 512}
    return _engine(tp, 256, layer, layout="BLHNC", **sizes)


# These are narrow, for tests that start many engines or serve many requests.


def small_recurrent(tp=1, **more):
    shapes = ((2048 // tp,), (4, 1536 // tp))
    return _with_state(tp, shapes, (BF16, BF16), lambda n: attention(n, 4, tp), **more)


def small_window(tp=1, **more):
    def layer(number):
        return attention(16, 4, tp, window=None if number % 2 else 200)

    return _engine(tp, 16, layer, **{"pages": 400} | more)


def only_recurrent(tp=1, **more):
    state = recurrent(128, ((64 // tp,),), (BF16,), None)
    return _engine(tp, 128, lambda number: state, **more)


def only_window(tp=1, **more):
    return _engine(tp, 16, lambda number: attention(16, 4, tp, window=200), **more)


def with_draft(arguments):
    """The last layer becomes an EAGLE draft's, whose KV depends on the next token."""

    def spec(page_tokens, tp, number):
        return replace(arguments["spec"](page_tokens, tp, number), is_draft=number == 3)

    return arguments | {"spec": spec}

"""The weights and caches of one layer's attention, with the shapes that vLLM gives them."""

from dataclasses import replace
from typing import NamedTuple

from kvstore.analysis.plan.caches import Layers
from kvstore.analysis.plan.config import Config

# DeepSeek V4's compressors, by their tokens for one entry: the overlap, and the tokens of a page.
_COMPRESSORS = {4: (2, 4), 128: (1, 8)}
_FLOAT32_BYTES = 4


class Part(NamedTuple):
    """One part of one layer, such as its attention or its MLP. `read_model` adds the parts up."""

    # The names that checkpoints give the part, and the parameters of each matrix in it.
    modules: tuple[str, ...]
    matrices: dict[str, int]
    caches: tuple[Layers, ...] = ()
    # The share of it that one token uses, which is under 1 only for routed experts.
    share: float = 1.0


class ValueBytes(NamedTuple):
    """The bytes of one number in the model's own dtype, and in its KV if that is said to differ."""

    plain: int
    asked_kv: float | None

    @property
    def kv(self) -> float:
        return self.asked_kv or self.plain


_MODULES = ("self_attn", "attn", "mixer")


def attention(config: Config, kind: str, sizes: ValueBytes, shares_kv: bool) -> Part:
    """`kind` is `full`, `sliding`, `chunked`, or `indexed` for full attention with an indexer."""
    part = _latent(config, sizes) if config.get("kv_lora_rank") else _grouped(config, sizes)
    [cache] = part.caches
    if shares_kv:
        part.matrices.update(k_proj=0, v_proj=0)
        cache = replace(cache, kv_bytes=0)
    if kind in ("sliding", "chunked"):
        window = config.number("sliding_window" if kind == "sliding" else "attention_chunk_size")
        cache = replace(cache, attention=kind, window_tokens=window)
    part = part._replace(caches=(cache,))
    if kind != "indexed":
        return part
    return (_with_indexer if cache.name == "MLA" else _with_block_indexer)(config, part, sizes)


def _grouped(config: Config, sizes: ValueBytes) -> Part:
    hidden, heads = config.hidden, config.heads
    names = ("num_key_value_heads", "num_kv_heads", "num_attention_groups")
    kv_heads = config.number(*names, default=heads)
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        kv_heads = 1
    if heads % kv_heads or heads > hidden:
        raise ValueError(f"{heads} heads do not fit {kv_heads} KV heads and a width of {hidden}")
    key = config.number("head_dim", "kv_channels", default=hidden // heads)
    value = config.number("v_head_dim", default=key)
    gated = config.flag("attn_output_gate") or config.flag("attention_output_gate")
    matrices = {
        "q_proj": hidden * heads * (key + value * gated),
        "k_proj": hidden * kv_heads * key,
        # Where one matrix gives both keys and values, vLLM still caches both.
        "v_proj": 0 if config.flag("attention_k_eq_v") else hidden * kv_heads * value,
        "o_proj": hidden * heads * value,
    }
    kv_bytes = round(kv_heads * (key + value) * sizes.kv)
    cache = _cache("MHA" if kv_heads == heads else "GQA", kv_bytes, 2 * heads * (key + value))
    return Part(_MODULES, matrices, (replace(cache, kv_heads=kv_heads),))


def _latent(config: Config, sizes: ValueBytes) -> Part:
    """Engines keep only the latent. They expand it for a prefill, and decode on it as it is."""
    hidden, heads = config.hidden, config.heads
    latent, rope = config.number("kv_lora_rank"), config.number("qk_rope_head_dim")
    plain, value = config.number("qk_nope_head_dim"), config.number("v_head_dim")
    queries, query_rank = heads * (plain + rope), config.number("q_lora_rank", default=0)
    if sizes.kv < 1:
        raise ValueError("plan cannot count MLA with 4-bit KV: give --kv-dtype")
    matrices = {
        "q_proj": 0 if query_rank else hidden * queries,
        "q_a_proj": hidden * query_rank,
        "q_b_proj": query_rank * queries,
        "kv_a_proj_with_mqa": hidden * (latent + rope),
        "kv_b_proj": latent * heads * (plain + value),
        "g_proj": hidden * heads * value * config.flag("mla_use_output_gate"),
        "o_proj": hidden * heads * value,
    }
    cache = _cache("MLA", round((latent + rope) * sizes.kv), 2 * heads * (plain + rope + value))
    cache = replace(cache, decode_pair_flops=2 * heads * (2 * latent + rope))
    return Part(_MODULES, matrices, (cache,))


def _with_indexer(config: Config, part: Part, sizes: ValueBytes) -> Part:
    """This is DeepSeek V3.2's sparse attention. A layer may reuse an earlier layer's choice."""
    [cache] = part.caches
    # The chosen entries are never expanded, not even in a prefill.
    cache = replace(cache, prefill_pair_flops=cache.decode_pair_flops)
    cache = replace(cache, chosen_tokens=config.number("index_topk"))
    if sizes.kv == 1:
        # FlashMLA has a scale for every 128 values, and leaves the rotary part in 16 bits.
        kv_bytes = _scaled_fp8_bytes(config.number("kv_lora_rank"))
        cache = replace(cache, kv_bytes=kv_bytes + 2 * config.number("qk_rope_head_dim"))
    if config.flag("reuses_index"):
        return part._replace(caches=(cache,))
    matrices, index = _indexer(config)
    matrices["indexer.wk"] = config.hidden * config.number("index_head_dim")
    return Part(_MODULES, part.matrices | matrices, (cache, index))


def _with_block_indexer(config: Config, part: Part, sizes: ValueBytes) -> Part:
    """This is MiniMax-M3's sparse attention, whose index is not quantised with the other KV."""
    size = config.number("index_head_dim", "sparse_index_dim")
    heads = config.number("index_n_heads", "sparse_num_index_heads", default=1)
    chosen_tokens = config.number("index_topk_blocks", "sparse_topk_blocks", default=0)
    chosen_tokens *= config.number("index_block_size", "sparse_block_size", default=0)
    matrices = {"index_q_proj": config.hidden * heads * size, "index_k_proj": config.hidden * size}
    cache = replace(part.caches[0], chosen_tokens=chosen_tokens)
    index = _cache("indexer", size * sizes.plain, 2 * heads * size)
    return Part(_MODULES, part.matrices | matrices, (cache, index))


def compressed_attention(config: Config, sizes: ValueBytes) -> Part:
    """This is DeepSeek V4's: a window, and in most layers one entry for every few tokens."""
    hidden, heads, size = config.hidden, config.heads, config.number("head_dim")
    query_rank, output_rank = config.number("q_lora_rank"), config.number("o_lora_rank")
    matrices = {
        "wq_a": hidden * query_rank,
        "wq_b": query_rank * heads * size,
        "wkv": hidden * size,
        "wo_a": heads * size * output_rank,
        "wo_b": config.number("o_groups") * output_rank * hidden,
    }
    # Unless 16 bits are asked for, vLLM packs an entry as FP8, the rotary part, and the scales.
    kv_bytes = size + config.number("qk_rope_head_dim") + 8
    if (sizes.asked_kv or 1) > 1:
        kv_bytes = 2 * size
    entries = _cache("MLA", kv_bytes, 4 * heads * size)
    window = config.number("sliding_window")
    caches = [replace(entries, attention="sliding", window_tokens=window, page_tokens=64)]
    if not (ratio := config.number("compress_ratio", default=0)):
        return Part(_MODULES, matrices, tuple(caches))
    if ratio not in _COMPRESSORS:
        raise ValueError(f"it compresses {ratio} tokens into one entry, and vLLM takes 4 or 128")

    overlap, page_tokens = _COMPRESSORS[ratio]
    compressed = {"compressor": (entries, size)}
    if ratio == 4:
        indexer_matrices, index = _indexer(config)
        matrices |= indexer_matrices
        chosen = replace(entries, chosen_tokens=ratio * config.number("index_topk"))
        compressed = {"compressor": (chosen, size)}
        compressed["indexer.compressor"] = index, config.number("index_head_dim")
    for name, (cache, width) in compressed.items():
        # A compressor keeps a value and a score of each token that it has yet to merge.
        values = 2 * overlap * width
        matrices[name] = hidden * values
        state = Layers("sliding", overlap * ratio, 1, values * _FLOAT32_BYTES, "compressor")
        caches.append(replace(cache, entry_tokens=ratio, page_tokens=256))
        caches.append(replace(state, page_tokens=page_tokens))
    return Part(_MODULES, matrices, tuple(caches))


def _indexer(config: Config) -> tuple[dict[str, int], Layers]:
    heads, size = config.number("index_n_heads"), config.number("index_head_dim")
    matrices = {
        "indexer.wq_b": config.number("q_lora_rank") * heads * size,
        "indexer.weights_proj": config.hidden * heads,
    }
    return matrices, _cache("indexer", _scaled_fp8_bytes(size), 2 * heads * size)


def _scaled_fp8_bytes(values: int) -> int:
    return values + values // 128 * _FLOAT32_BYTES


def _cache(name: str, kv_bytes: int, pair_flops: int) -> Layers:
    return Layers(
        "full", 0, 1, kv_bytes, name, prefill_pair_flops=pair_flops, decode_pair_flops=pair_flops
    )

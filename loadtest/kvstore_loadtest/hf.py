"""What FP8 storage does to a model's output, and what computing a head beside a load gains."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from statistics import fmean, median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvstore
from kvstore.local import LocalError, local_shard
from kvstore_hf import PrefixCache
from kvstore_hf.layout import CACHE_ARGUMENT
from kvstore_loadtest.slow_link import SlowLink

_BLOCK_TOKENS = 16
_TEXTS = 8
_ROUNDS = 3
_SHARD_BYTES = 2 << 30


@dataclass(frozen=True)
class Drift:
    """Of the predictions that follow a prefix, from those that follow its exact KV."""

    divergence_nats: float
    same_top_token: float
    perplexity: float


@dataclass(frozen=True)
class Report:
    prefix_tokens: int
    predicted_tokens: int
    fp8_size_ratio: float
    drifts: dict[str, Drift]
    first_token_s: dict[str, float]


def run_bench(model_name: str, prefix_tokens: int, step: Callable[[str], None]) -> Report:
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    prefix_tokens -= prefix_tokens % _BLOCK_TOKENS
    length = prefix_tokens + prefix_tokens // 4
    # The longest chapters of the language reference that Python ships.
    longest = sorted(set(topics.values()), key=len, reverse=True)[:_TEXTS]
    encoded = (tokenizer.encode(text, verbose=False)[:length] for text in longest)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    texts = [torch.tensor([ids], device=device) for ids in encoded if len(ids) == length]
    if not texts:
        raise LocalError(f"no sample text has {length} tokens: ask for fewer")
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    model.to(device)
    with local_shard(_SHARD_BYTES) as shard, kvstore.connect(shard.address) as cache:
        step("Predicting behind exact and FP8 prefixes")
        size_ratio, drifts = _drifts(model, cache, texts, prefix_tokens)
        step("Loading over a link as fast as prefill")
        times = _first_tokens(model, cache, shard.address, texts[0][:, : prefix_tokens + 1])
    return Report(
        prefix_tokens, len(texts) * (length - prefix_tokens - 1), size_ratio, drifts, times
    )


@torch.no_grad()
def _drifts(
    model: Any, cache: kvstore.Client, texts: list[torch.Tensor], prefix_tokens: int
) -> tuple[float, dict[str, Drift]]:
    connectors = {
        name: PrefixCache(model, cache, _BLOCK_TOKENS, always_load=True, fp8=name == "fp8")
        for name in ("exact", "fp8")
    }
    samples: dict[str, list[tuple[float, float, float]]] = {}
    for text in texts:
        computed = DynamicCache(config=model.config)
        # One pass over the whole text rounds differently, which gives the noise to compare with.
        whole = model(text, **{CACHE_ARGUMENT: computed}).logits[0, prefix_tokens:]
        logits = {"recomputed": whole}
        for name, connector in connectors.items():
            connector.save(text[:, :prefix_tokens], computed)
            loaded = connector.load(text[:, : prefix_tokens + 1])
            if loaded.get_seq_length() != prefix_tokens:
                raise LocalError(f"the {name} prefix was not reloaded")
            logits[name] = model(text[:, prefix_tokens:], **{CACHE_ARGUMENT: loaded}).logits[0]
        exact = logits["exact"][:-1].float().log_softmax(-1)
        for name, scores in logits.items():
            ours = scores[:-1].float().log_softmax(-1)
            figures = (
                (exact.exp() * (exact - ours)).sum(-1),
                (ours.argmax(-1) == exact.argmax(-1)).float(),
                -ours.gather(1, text[0, prefix_tokens + 1 :, None]),
            )
            divergence, same, loss = (each.mean().item() for each in figures)
            samples.setdefault(name, []).append((divergence, same, loss))

    def summed_up(rows: list[tuple[float, float, float]]) -> Drift:
        divergence, same, loss = map(fmean, zip(*rows, strict=True))
        return Drift(divergence, same, torch.e**loss)

    for connector in connectors.values():
        connector.generate(texts[0][:, : prefix_tokens + 1], max_new_tokens=1, do_sample=False)
    size_ratio = connectors["fp8"].last.loaded_bytes / connectors["exact"].last.loaded_bytes
    return size_ratio, {name: summed_up(rows) for name, rows in samples.items()}


def _first_tokens(
    model: Any, direct: kvstore.Client, address: str, prompt: torch.Tensor
) -> dict[str, float]:
    def timed(generate: Callable[..., object]) -> float:
        started = time.perf_counter()
        generate(prompt, max_new_tokens=1, do_sample=False)
        return time.perf_counter() - started

    timed((quick := PrefixCache(model, direct, _BLOCK_TOKENS, always_load=True)).generate)
    rate = quick.last.loaded_bytes / timed(model.generate)
    with SlowLink(address, rate) as link, kvstore.connect(link.address, "tcp") as slow:
        loading = PrefixCache(model, slow, _BLOCK_TOKENS, always_load=True)
        both = PrefixCache(model, slow, _BLOCK_TOKENS)
        for _ in range(2):  # it learns the engine's speed, and then the link's
            timed(both.generate)
        ways = {"recompute": model.generate, "load": loading.generate, "both": both.generate}
        rounds = [{name: timed(way) for name, way in ways.items()} for _ in range(_ROUNDS)]
    return {name: median(each[name] for each in rounds) for name in ways}


def print_report(report: Report) -> None:
    print(f"{report.predicted_tokens:,} predictions behind prefixes of {report.prefix_tokens:,}:")
    for name, drift in report.drifts.items():
        print(
            f"  {name:<11}{drift.divergence_nats:.4f} nats from exact, the same top token in "
            f"{drift.same_top_token:.1%}, perplexity {drift.perplexity:.3f}"
        )
    print(f"FP8 takes {report.fp8_size_ratio:.1%} of the bytes.")
    print("First token, over a link as fast as prefill:")
    for name, seconds in report.first_token_s.items():
        print(f"  {name:<11}{seconds:.2f} s")

"""`kvstore demo-vllm`: server A computes a long prefix, and server B reloads it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

import torch
from rich.console import Console
from rich.table import Column, Table
from transformers import AutoConfig, AutoModelForCausalLM

from kvstore.base.units import format_size
from kvstore.engine import probes
from kvstore.local import local_shard
from kvstore_hf.demo.prompts import QUESTIONS
from kvstore_loadtest.vllm.launcher import Launcher, load_tokenizer, settle
from kvstore_loadtest.vllm.server import connector_flags

_ANSWER_TOKENS = 32
_RELOADS = 5
# With these salts every request to server B misses its own prefix cache, and loads from the tier.
_SALT = probes.SALT_PREFIX + "demo"
# Room for checkpoints, whose size does not follow from the number of tokens.
_SPARE_BYTES = 512 << 20
_HYBRID_NAME = "a small gated-delta model with random weights"
_HYBRID_SIZES = {
    **dict.fromkeys(("hidden_size", "linear_key_head_dim", "linear_value_head_dim"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "head_dim"), 64),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_experts"), 4),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_key_value_heads"), 2),
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}


@dataclass(frozen=True)
class Report:
    """What the demo measured. `answers` is empty for a model with random weights."""

    model: str
    device: str
    answers: list[str]
    # The rest are of server B.
    prompt_tokens: int
    reused_tokens: int
    reload_bytes: int
    recompute_first_token_s: float
    reload_first_token_s: float
    speedup: float
    answer_matches_recompute: bool


def run_demo(model: str, step: Callable[[str], None], name: str | None = None) -> Report:
    step(f"Starting a shard and two vLLM servers of {name or model} (this takes a minute or two)")
    launcher = Launcher(model)
    prompt_a, prompt_b = launcher.prompts
    with local_shard(_SPARE_BYTES + 3 * len(prompt_a) * launcher.most_bytes_per_token) as shard:
        flags = connector_flags(shard.address, own_cache=True)
        with launcher.servers(flags, flags) as (a, b):
            step(f"Server A computes {len(prompt_a):,} tokens and saves them")
            answer_a = a.complete(prompt_a, _ANSWER_TOKENS, cache_salt=_SALT)
            step("Server B reloads them, for another question")
            settle()
            answer_b = b.complete(prompt_b, _ANSWER_TOKENS, cache_salt=f"{_SALT}.first")
            reload_bytes = int(b.metric("vllm:kvstore_loaded_bytes_total"))
            reloads = [b.complete(prompt_b, cache_salt=f"{_SALT}.{n}") for n in range(_RELOADS)]
            reload_s = median(reload.first_token_s for reload in reloads)
            step("Server B recomputes its prompt under another cache salt, to compare")
            recomputed = b.complete(prompt_b, _ANSWER_TOKENS, cache_salt="recompute")
    return Report(
        model=name or model,
        device=launcher.device,
        answers=[answer_a.text, answer_b.text],
        prompt_tokens=len(prompt_b),
        reused_tokens=answer_b.cached_tokens,
        reload_bytes=reload_bytes,
        recompute_first_token_s=recomputed.first_token_s,
        reload_first_token_s=reload_s,
        speedup=recomputed.first_token_s / reload_s,
        answer_matches_recompute=answer_b.tokens == recomputed.tokens,
    )


def run_hybrid_demo(tokenizer_name: str, step: Callable[[str], None]) -> Report:
    """Uses Qwen3-Next's architecture with seeded random weights, so that no download is large."""
    tokenizer = load_tokenizer(tokenizer_name)
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_next", vocab_size=len(tokenizer), **_HYBRID_SIZES)
    with tempfile.TemporaryDirectory(prefix="kvstore-demo-") as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return replace(run_demo(folder, step, _HYBRID_NAME), answers=[])


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"\nvLLM on {report.device}, serving {report.model}\n")
    for name, question, answer in zip("AB", QUESTIONS, report.answers, strict=False):
        console.print(f"{name}: {question}\n   {' '.join(answer.split())} ...")
    table = Table("", Column("Server B", justify="right"))
    table.add_row("Prompt tokens", f"{report.prompt_tokens:,}")
    table.add_row("Tokens reused", f"{report.reused_tokens:,}")
    table.add_row("Loaded from the tier", format_size(report.reload_bytes))
    table.add_row("First token by recompute", f"{report.recompute_first_token_s:.3f} s")
    table.add_row("First token by reload", f"{report.reload_first_token_s:.3f} s")
    table.add_row("Recompute / reload", f"{report.speedup:.1f}x", style="bold")
    table.add_row("Answer matches recompute's", "yes" if report.answer_matches_recompute else "NO")
    console.print()
    console.print(table)

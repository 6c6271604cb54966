"""`kvstore demo-vllm`: server A computes a long prefix, and server B reloads it."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from rich.console import Console
from rich.table import Column, Table

from kvstore.base.units import format_size
from kvstore.local import local_shard
from kvstore_hf.demo.prompts import QUESTIONS
from kvstore_loadtest.vllm.fleet import Fleet, settle
from kvstore_loadtest.vllm.server import connector_flags

_ANSWER_TOKENS = 32
_RELOADS = 5


@dataclass(frozen=True)
class Report:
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


def run_demo(model: str, step: Callable[[str], None]) -> Report:
    step(f"Starting a shard and two vLLM servers of {model} (this takes a minute or two)")
    fleet = Fleet(model)
    prompt_a, prompt_b = fleet.prompts
    with local_shard(3 * len(prompt_a) * fleet.most_bytes_per_token) as shard:
        flags = connector_flags(shard.address, always_load=True)
        with fleet.servers(flags, flags) as (a, b):
            step(f"Server A computes {len(prompt_a):,} tokens and saves them")
            answer_a = a.complete(prompt_a, _ANSWER_TOKENS)
            step("Server B reloads them, for another question")
            settle()
            answer_b = b.complete(prompt_b, _ANSWER_TOKENS)
            reload_bytes = int(b.metric("vllm:kvstore_loaded_bytes_total"))
            reload_s = median(b.complete(prompt_b).first_token_s for _ in range(_RELOADS))
            step("Server B recomputes its prompt under another cache salt, to compare")
            recomputed = b.complete(prompt_b, _ANSWER_TOKENS, cache_salt="recompute")
    return Report(
        model=model,
        device=fleet.device,
        answers=[answer_a.text, answer_b.text],
        prompt_tokens=len(prompt_b),
        reused_tokens=answer_b.cached_tokens,
        reload_bytes=reload_bytes,
        recompute_first_token_s=recomputed.first_token_s,
        reload_first_token_s=reload_s,
        speedup=recomputed.first_token_s / reload_s,
        answer_matches_recompute=answer_b.tokens == recomputed.tokens,
    )


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"\n{report.model} in vLLM on {report.device}, with its own prefix cache off\n")
    for name, question, answer in zip("AB", QUESTIONS, report.answers, strict=True):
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

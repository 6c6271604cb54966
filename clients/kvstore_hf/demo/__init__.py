"""`kvstore demo`: replica A computes a long prefix, and replica B reloads it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.table import Column, Table
from transformers import AutoConfig, AutoTokenizer

from kvstore.base.limits import MIN_DRIVE_BYTES
from kvstore.base.units import format_size
from kvstore.local import LocalError, Worker, await_written, local_shard
from kvstore_hf.demo.prompts import QUESTIONS, build_prompts
from kvstore_hf.demo.replica import Replica


@dataclass(frozen=True)
class ReplicaResult:
    """One replica's question and answer, and what it reused and saved."""

    question: str
    answer: str
    prompt_tokens: int
    recompute_first_token_s: float
    reused_tokens: int
    saved_tokens: int


@dataclass(frozen=True)
class Report:
    """What the demo measured, which it prints as a table or as JSON."""

    model: str
    device: str
    transport: str | None
    replica_a: ReplicaResult
    replica_b: ReplicaResult
    # The rest are of replica B.
    reload_first_token_s: float
    speedup: float
    reload_bytes: int
    reload_gb_per_s: float
    # After a restart of the shard.
    disk_first_token_s: float
    disk_gb_per_s: float
    kv_identical: bool
    answer_matches_own_cache: bool
    answer_matches_recompute: bool


def run_demo(model: str, step: Callable[[str], None]) -> Report:
    step(f"Loading {model} into two replicas (a first run downloads it)")
    try:
        config = AutoConfig.from_pretrained(model).get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise LocalError(f"cannot load the model {model!r}: {error}") from None
    prompts = build_prompts(tokenizer, getattr(config, "max_position_embeddings", None))
    prompt_a, prompt_b = prompts

    with ExitStack() as last_to_stop, Worker(Replica, model) as a, Worker(Replica, model) as b:
        arena_bytes = a.call(Replica.kv_bytes_per_token) * len(prompt_a) * 5 // 4
        step(f"Starting a shard of {format_size(arena_bytes)}")
        folder = last_to_stop.enter_context(TemporaryDirectory(prefix="kvstore-", dir="/var/tmp"))
        disk = ["--disk", f"{folder}:{max(4 * arena_bytes, MIN_DRIVE_BYTES)}"]
        shard = last_to_stop.enter_context(local_shard(arena_bytes, *disk))
        a.call(Replica.join, shard.address, len(prompt_a))
        device, transport = b.call(Replica.join, shard.address, len(prompt_b))

        step(f"Replica A computes {len(prompt_a):,} tokens and saves them")
        answer_a, reuse_a = a.call(Replica.ask_through_tier, prompt_a)
        await_written(shard)
        step("Replica B reloads them, for another question")
        reload_s, load_s = b.call(Replica.time_reload, prompt_b)

        step("The shard is killed and restarted, and replica B reloads from its disk")
        shard.process.kill()
        shard.process.wait()
        again = local_shard(arena_bytes, *disk, "--listen", shard.address)
        shard = last_to_stop.enter_context(again)
        b.call(Replica.await_shard)
        disk_reload_s, disk_load_s = b.call(Replica.time_reload, prompt_b, 1)
        disk_bytes = await_written(shard).read_bytes
        answer_b, reuse_b = b.call(Replica.ask_through_tier, prompt_b)
        if not (reused := reuse_b.loaded_tokens):
            raise LocalError("replica B found nothing to reload")
        kv_identical = a.call(Replica.kv_digest, reused) == b.call(Replica.kv_digest, reused)

        step("Replica B recomputes its prompt with no tier, to compare")
        recomputed = b.call(Replica.ask_alone, prompt_b)
        step("Replica B answers once more from its own cache, to compare")
        from_own_cache = b.call(Replica.ask_from_own_cache, prompt_b, reused)

    turn_a, turn_b = (
        ReplicaResult(
            question,
            str(tokenizer.decode(answer.tokens, skip_special_tokens=True)),
            len(prompt),
            cold.first_token_s,
            reuse.loaded_tokens,
            reuse.saved_tokens,
        )
        for question, prompt, answer, cold, reuse in (
            (QUESTIONS[0], prompt_a, answer_a, answer_a, reuse_a),
            (QUESTIONS[1], prompt_b, answer_b, recomputed, reuse_b),
        )
    )
    return Report(
        model=model,
        device=device,
        transport=transport,
        replica_a=turn_a,
        replica_b=turn_b,
        reload_first_token_s=reload_s,
        speedup=recomputed.first_token_s / reload_s,
        reload_bytes=reuse_b.loaded_bytes,
        reload_gb_per_s=reuse_b.loaded_bytes / load_s / 1e9,
        disk_first_token_s=disk_reload_s,
        disk_gb_per_s=disk_bytes / disk_load_s / 1e9,
        kv_identical=kv_identical,
        answer_matches_own_cache=answer_b.tokens == from_own_cache.tokens,
        answer_matches_recompute=answer_b.tokens == recomputed.tokens,
    )


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    a, b = report.replica_a, report.replica_b
    console.print(f"\n{report.model} on {report.device}, over {report.transport}\n")
    for name, turn in (("A", a), ("B", b)):
        console.print(f"{name}: {turn.question}\n   {' '.join(turn.answer.split())} ...")

    table = Table("", Column("Replica A", justify="right"), Column("Replica B", justify="right"))
    for label, of_a, of_b in (
        ("Prompt tokens", a.prompt_tokens, b.prompt_tokens),
        ("Tokens reused", a.reused_tokens, b.reused_tokens),
        ("Tokens saved", a.saved_tokens, b.saved_tokens),
    ):
        table.add_row(label, f"{of_a:,}", f"{of_b:,}")
    table.add_row(
        "First token by recompute", *(f"{turn.recompute_first_token_s:.3f} s" for turn in (a, b))
    )
    table.add_row("First token by reload", "", f"{report.reload_first_token_s:.3f} s")
    table.add_row("Recompute / reload", "", f"{report.speedup:.1f}x", style="bold")
    table.add_row(
        f"Reload of {format_size(report.reload_bytes)}", "", f"{report.reload_gb_per_s:.1f} GB/s"
    )
    table.add_row(
        "First token from disk, after a restart", "", f"{report.disk_first_token_s:.3f} s"
    )
    table.add_row("Reload from disk", "", f"{report.disk_gb_per_s:.1f} GB/s")
    for label, holds in (
        ("KV is bit for bit A's", report.kv_identical),
        ("Answer matches B's from its own cache", report.answer_matches_own_cache),
        ("Answer matches B's by recompute", report.answer_matches_recompute),
    ):
        table.add_row(label, "", "yes" if holds else "NO")
    console.print()
    console.print(table)

"""`kvstore bench-route`: the same conversations through `kvstore route` and by round robin."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import cycle
from statistics import mean, median, quantiles

from rich import box
from rich.console import Console
from rich.table import Table

from kvstore.local import listening, local_shard
from kvstore_loadtest.vllm.launcher import Launcher, settle
from kvstore_loadtest.vllm.server import Api, Server, connector_flags

_USERS, _CONVERSATIONS, _TURNS = 3, 6, 5
_SYSTEM_TOKENS, _ANSWER_TOKENS = 256, 8
_DOCUMENT_TOKENS, _QUESTION_TOKENS = (300, 1200), (20, 120)
_THINK_S = (0.0, 1.0)
_ROUTERS = ("kvstore route", "round robin")


@dataclass(frozen=True)
class Turn:
    think_s: float
    prompt: list[int]


@dataclass(frozen=True)
class Run:
    mean_first_token_s: float
    median_first_token_s: float
    p90_first_token_s: float
    seconds: float
    local_tokens: float
    loaded_tokens: float
    computed_tokens: float


@dataclass(frozen=True)
class Report:
    model: str
    device: str
    runs: dict[str, list[Run]]


@contextmanager
def _local_route(tier: str, *flags: str) -> Iterator[Api]:
    with listening(["route", "--tier", tier], flags) as router:
        yield Api(int(router.address.rpartition(":")[2]))


def run_bench(model: str, rounds: int, step: Callable[[str], None]) -> Report:
    """Both routers have the same servers, with their own caches and the tier behind them.

    Round robin is the client's own, so only ours pays for a proxy.
    """
    step(f"Starting a shard and two vLLM servers of {model}")
    launcher = Launcher(model)
    text = launcher.prompts[0]
    runs: dict[str, list[Run]] = {router: [] for router in _ROUTERS}
    most_tokens = _CONVERSATIONS * (_DOCUMENT_TOKENS[1] + _TURNS * _QUESTION_TOKENS[1])
    with local_shard(2 * most_tokens * launcher.most_bytes_per_token) as shard:
        flags = [*connector_flags(shard.address), "--enable-prefix-caching"]
        with (
            launcher.servers(flags, flags, own_cores=True) as servers,
            _local_route(shard.address, *(f"--replica={one.url}" for one in servers)) as proxy,
        ):
            for index, server in enumerate(servers):  # so that each has measured its prefill
                server.complete(text[:1024], cache_salt=f"warm-up-{index}")
            for number in range(rounds):
                conversations = _conversations(random.Random(number), text)
                for router in _ROUTERS[:: -1 if number % 2 else 1]:
                    step(f"Round {number + 1} of {rounds}: {router}")
                    doors = [proxy] if router == _ROUTERS[0] else servers
                    runs[router].append(_run(conversations, doors, servers, f"{router} {number}"))
    return Report(model, launcher.device, runs)


def _conversations(chance: random.Random, text: list[int]) -> list[list[Turn]]:
    """Each opens with a document under one system prompt.

    A turn's prompt is the last one's and more, and not the model's answer, so that both routers
    are asked exactly the same.
    """
    conversations = []
    for _ in range(_CONVERSATIONS):
        prompt = text[:_SYSTEM_TOKENS] + chance.choices(text, k=chance.randint(*_DOCUMENT_TOKENS))
        turns = []
        for _ in range(_TURNS):
            prompt = prompt + chance.choices(text, k=chance.randint(*_QUESTION_TOKENS))
            turns.append(Turn(chance.uniform(*_THINK_S), prompt))
        conversations.append(turns)
    return conversations


def _run(
    conversations: list[list[Turn]], doors: Sequence[Api], servers: Sequence[Server], salt: str
) -> Run:
    next_door = cycle(doors)

    def converse(turns: list[Turn]) -> list[tuple[float, int]]:
        figures = []
        for turn in turns:
            time.sleep(turn.think_s)
            answer = next(next_door).complete(
                turn.prompt, _ANSWER_TOKENS, ignore_eos=True, cache_salt=salt
            )
            figures.append((answer.first_token_s, answer.cached_tokens))
        return figures

    def hit_tokens() -> float:
        settle()
        return sum(server.metric("vllm:kvstore_hit_tokens_total") for server in servers)

    before, started = hit_tokens(), time.perf_counter()
    with ThreadPoolExecutor(_USERS) as users:
        figures = [figure for some in users.map(converse, conversations) for figure in some]
    seconds = time.perf_counter() - started
    waits_s, cached = zip(*figures, strict=True)
    loaded_tokens = hit_tokens() - before
    prompt_tokens = sum(len(turn.prompt) for turns in conversations for turn in turns)
    return Run(
        mean_first_token_s=mean(waits_s),
        median_first_token_s=median(waits_s),
        p90_first_token_s=quantiles(waits_s, n=10)[-1],
        seconds=seconds,
        local_tokens=sum(cached) - loaded_tokens,
        loaded_tokens=loaded_tokens,
        computed_tokens=prompt_tokens - sum(cached),
    )


def print_report(report: Report) -> None:
    names = ["First token, mean (s)", "First token, median (s)", "First token, p90 (s)"]
    names += ["Whole run (s)", "Tokens local", "Tokens loaded", "Tokens computed"]
    table = Table("", *report.runs, "Ratio", "Range", box=box.SIMPLE)
    for name, field in zip(names, fields(Run), strict=True):
        ours, theirs = ([getattr(run, field.name) for run in runs] for runs in report.runs.values())
        ratios = [one / other for one, other in zip(ours, theirs, strict=True) if other] or [1.0]
        middles = (f"{m:,.0f}" if m >= 100 else f"{m:.3g}" for m in map(median, (ours, theirs)))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        table.add_row(name, *middles, f"{median(ratios):.2f}", spread)
    console = Console(markup=False)
    console.print(f"Two vLLM servers of {report.model} on {report.device}. Medians over rounds.")
    console.print(table)

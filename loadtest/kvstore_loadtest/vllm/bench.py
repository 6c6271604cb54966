"""`kvstore bench vllm`: vLLM with the connector beside vLLM without it, taking turns."""

import random
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from kvstore.local import LocalShard, local_shard
from kvstore_loadtest import ratios
from kvstore_loadtest.ratios import Row, require, row_of
from kvstore_loadtest.slow_link import SlowLink
from kvstore_loadtest.vllm.launcher import Launcher, settle
from kvstore_loadtest.vllm.server import Server, connector_flags

_ANSWER_TOKENS = 16
_HIT_TOKENS = 4001
_FAULT_TOKENS = 1057
_TRAFFIC_TOKENS, _TRAFFIC_CLIENTS = 400, 4
_LINK_TO_PREFILL = 0.5


@dataclass(frozen=True)
class Report:
    model: str
    device: str
    rounds: int
    rows: list[Row]


def run_bench(model: str, rounds: int, step: Callable[[str], None]) -> Report:
    """Fails if an answer differs, or a hit did not come from where it is said to."""
    step(f"Starting a shard and four vLLM servers of {model}")
    launcher = Launcher(model)
    arena_bytes = 3 * len(launcher.prompts[0]) * launcher.most_bytes_per_token
    with (
        local_shard(arena_bytes) as shard,
        SlowLink(shard.address) as link,
        launcher.servers(
            connector_flags(link.address, transport="tcp"),
            connector_flags(shard.address),
            ["--enable-prefix-caching"],
            ["--no-enable-prefix-caching"],
        ) as (a, b, own, plain),
    ):
        bench = _Bench(plain, rounds, step)
        bench.hits(a, b, own, launcher.prompts[0])
        bench.no_reuse(b, launcher.prompts[0])
        bench.faults(a, shard, link, launcher.prompts[0])
    return Report(model, launcher.device, rounds, bench.rows)


class _Bench:
    def __init__(self, plain: Server, rounds: int, step: Callable[[str], None]) -> None:
        self.rows: list[Row] = []
        self._plain = plain
        self._rounds = rounds
        self._step = step
        self._chance = random.Random(0)

    def hits(self, a: Server, b: Server, own: Server, text: list[int]) -> None:
        self._step("Computing the long prompt on A, and into vLLM's own prefix cache")
        for server in (a, own):
            server.complete(text, _ANSWER_TOKENS)
        for prompt in (text[:_HIT_TOKENS], text):
            settle()
            expected = own.complete(prompt, _ANSWER_TOKENS)
            before = b.metric("vllm:kvstore_hit_tokens_total")
            reloaded = b.complete(prompt, _ANSWER_TOKENS)
            from_tier = b.metric("vllm:kvstore_hit_tokens_total") - before
            require(reloaded.tokens == expected.tokens, "B's answer is not the prefix cache's")
            require(0 < from_tier == reloaded.cached_tokens, "B's hit was not the tier's")
            what = f"First token of {len(prompt):,}, reloaded"
            self._first_tokens(what, b, "own prefix cache", own, prompt.copy, self._rounds)
        prompt, rounds = text[:_HIT_TOKENS], min(self._rounds, 3)
        what = f"First token of {len(prompt):,}, reloaded"
        self._first_tokens(what, b, "recompute", self._plain, prompt.copy, rounds)

    def no_reuse(self, ours: Server, text: list[int]) -> None:
        def tokens_per_s(server: Server, prompts: list[list[int]]) -> float:
            ask = partial(server.complete, max_tokens=_ANSWER_TOKENS, ignore_eos=True)
            started = time.perf_counter()
            with ThreadPoolExecutor(_TRAFFIC_CLIENTS) as clients:
                require(not any(a.cached_tokens for a in clients.map(ask, prompts)), "a hit")
            seconds = time.perf_counter() - started
            return len(prompts) * (_TRAFFIC_TOKENS + _ANSWER_TOKENS) / seconds

        def traffic() -> Callable[[Server], float]:
            prompts = [
                self._chance.choices(text, k=_TRAFFIC_TOKENS) for _ in range(_TRAFFIC_CLIENTS)
            ]
            return partial(tokens_per_s, prompts=prompts)

        before = ours.metric("vllm:kvstore_saved_tokens_total")
        what, rounds = "Throughput with no reuse", 3 * self._rounds
        self._compare(what, "tokens/s", ours, "no connector", self._plain, traffic, rounds)
        require(ours.metric("vllm:kvstore_saved_tokens_total") > before, "nothing was saved")

    def faults(self, ours: Server, shard: LocalShard, link: SlowLink, text: list[int]) -> None:
        stored = text[:_FAULT_TOKENS]
        before = ours.metric("vllm:kvstore_saved_bytes_total")
        prefill_s = ours.complete(stored, _ANSWER_TOKENS, cache_salt="rate").first_token_s
        settle()
        stored_bytes = ours.metric("vllm:kvstore_saved_bytes_total") - before
        ours.complete(stored, _ANSWER_TOKENS)
        expected = self._plain.complete(stored, _ANSWER_TOKENS).tokens

        def measure(fault: str, next_prompt: Callable[[], list[int]] = stored.copy) -> None:
            what = f"First token of {len(stored):,}, tier {fault}"
            self._first_tokens(what, ours, "recompute", self._plain, next_prompt, self._rounds)
            right = ours.complete(stored, _ANSWER_TOKENS).tokens == expected
            require(right, f"a wrong answer with the tier {fault}")

        settle()
        link.bytes_per_s, full_speed = stored_bytes / prefill_s * _LINK_TO_PREFILL, link.bytes_per_s
        measure("throttled")
        link.bytes_per_s = full_speed
        shard.process.send_signal(signal.SIGSTOP)
        measure("frozen")
        shard.process.kill()
        shard.process.wait()
        measure("dead")
        ports = ["--listen", shard.address, "--frames-port", str(link.frames_port)]
        with local_shard(int(stored_bytes) // 4, *ports):
            measure("full", lambda: self._chance.choices(text, k=len(stored)))
        require(ours.metric("vllm:kvstore_dropped_saves_total", cause="full") > 0, "never full")

    def _first_tokens(
        self,
        what: str,
        ours: Server,
        beside: str,
        theirs: Server,
        next_prompt: Callable[[], list[int]],
        rounds: int,
    ) -> None:
        def task() -> Callable[[Server], float]:
            prompt = next_prompt()
            return lambda server: server.complete(prompt).first_token_s

        self._compare(what, "s", ours, beside, theirs, task, rounds)

    def _compare(
        self,
        what: str,
        unit: str,
        ours: Server,
        beside: str,
        theirs: Server,
        next_task: Callable[[], Callable[[Server], float]],
        rounds: int,
    ) -> None:
        self._step(f"{what}, beside {beside}")
        figures: dict[Server, list[float]] = {ours: [], theirs: []}
        for turn in range(rounds):
            task = next_task()
            for server in (ours, theirs) if turn % 2 else (theirs, ours):
                settle()
                figures[server].append(task(server))
        self.rows.append(row_of(what, unit, figures[ours], beside, figures[theirs]))


def print_report(report: Report) -> None:
    ratios.print_report(ratios.Report(f"{report.model} in vLLM on {report.device}", report.rows))

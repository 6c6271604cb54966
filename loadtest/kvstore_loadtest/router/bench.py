"""`kvstore bench proxy`: what the router adds to a first token, and what relaying costs it.

The router and the shard are real processes. The engines and the callers share this one.
"""

import asyncio
import json
import os
import random
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

from aiohttp import ClientSession, ClientTimeout, TCPConnector
from rich import box
from rich.console import Console
from rich.table import Table

import kvstore
from kvstore.keys import part_keys
from kvstore.local import LocalError, listening, local_shard
from kvstore_loadtest.router.engine import MODEL, instant_engine, sent_at

PROMPT_TOKENS = 32_000
TOKENS_PER_S = 50
_VOCABULARY = 150_000
_TURNS = 40
_HEADS = [f"head {number}" for number in range(8)]
_WARM_UP_REQUESTS = 5
_JSON = {"Content-Type": "application/json"}


@dataclass(frozen=True)
class FirstToken:
    """One kind of request. `added_s` is its time through the router, less the other two."""

    request: str
    direct_s: float
    tokenize_s: float
    added_s: float
    p90_added_s: float
    router_cpu_s: float


@dataclass(frozen=True)
class Streams:
    """Many streams at once. A token's delay is from the engine's write to the caller's read."""

    streams: int
    tokens_per_s: float
    router_cores: float
    median_delay_s: float
    p99_delay_s: float


@dataclass(frozen=True)
class Report:
    block_tokens: int
    first_tokens: list[FirstToken]
    streams: Streams


@dataclass(frozen=True)
class _Rig:
    """The URLs of the router and of one engine, and a session to call them with."""

    session: ClientSession
    engine: str
    router: str
    router_pid: int

    def router_cpu_s(self) -> float:
        fields = Path(f"/proc/{self.router_pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def run_bench(
    requests: int, streams: int, stream_s: float, block_tokens: int, step: Callable[[str], None]
) -> Report:
    chance = random.Random(0)
    token_ids = [chance.randrange(_VOCABULARY) for _ in range(PROMPT_TOKENS)]

    async def measure() -> Report:
        async with AsyncExitStack() as stack:
            step("Starting a shard and the router")
            rig = await _start(stack, token_ids, block_tokens)
            step(f"Timing prompts of {PROMPT_TOKENS:,} tokens")
            first_tokens = [
                await _first_token(rig, requests, *kind) for kind in _kinds(chance, token_ids)
            ]
            step(f"Relaying {streams} streams")
            return Report(block_tokens, first_tokens, await _streams(rig, streams, stream_s))

    return asyncio.run(measure())


async def _start(stack: AsyncExitStack, token_ids: list[int], block_tokens: int) -> _Rig:
    """The tier holds the whole prompt, and each of two replicas has reported a part of it."""
    shard = stack.enter_context(local_shard(64 << 20))
    cache = stack.enter_context(kvstore.connect(shard.address, timeout_s=20))
    space = kvstore.Namespace(MODEL, "bench", "bench", block_tokens)
    pieces = part_keys(keys := space.keys(token_ids), _HEADS)
    cache.put(pieces, [bytes(64)] * len(pieces))
    engines = []
    for name, held in (("a", keys), ("b", keys[: len(keys) // 2])):
        reports = stack.enter_context(closing(cache.replica(name, space, _HEADS)))
        reports.use(held)
        reports.flush()
        engines.append(await stack.enter_async_context(instant_engine(name, token_ids)))
    # The router probes the engines before it is ready, and they need this thread to answer.
    starting = listening(
        ["route", "--tier", shard.address], [f"--replica={url}" for url in engines]
    )
    router = await asyncio.to_thread(stack.enter_context, starting)
    session = ClientSession(connector=TCPConnector(limit=0), timeout=ClientTimeout(sock_read=60))
    await stack.enter_async_context(session)
    return _Rig(session, engines[0], f"http://{router.address}", router.process.pid)


def _kinds(chance: random.Random, token_ids: list[int]) -> list[tuple[str, str, str | None, bytes]]:
    """Returns each request's name, path, the path that tokenizes it, and its body."""
    words = ["the", "a", "cache", "of", "is", "token", "to", "in", "it\n"]
    messages = [
        {"role": role, "content": " ".join(chance.choices(words, k=PROMPT_TOKENS // _TURNS))}
        for role in ["user", "assistant"] * (_TURNS // 2)
    ]
    chat, ids = (
        json.dumps({"model": MODEL, "stream": True} | fields).encode()
        for fields in ({"messages": messages}, {"prompt": token_ids})
    )
    return [
        ("Chat", "/v1/chat/completions", "/tokenize", chat),
        ("Messages", "/v1/messages", "/v1/messages/render", chat),
        ("Token ids", "/v1/completions", None, ids),
    ]


async def _first_token(
    rig: _Rig, requests: int, name: str, path: str, tokenize_path: str | None, body: bytes
) -> FirstToken:
    async def seconds(url: str) -> float:
        started = time.perf_counter()
        async with rig.session.post(url, data=body, headers=_JSON, raise_for_status=True) as reply:
            await (reply.content.readany() if url.endswith(path) else reply.read())
            elapsed_s = time.perf_counter() - started
            await reply.read()
        # A request that the router could not score would be quicker, and would flatter it.
        if url.startswith(rig.router + "/") and "X-Kvstore-Estimate" not in reply.headers:
            unscored.append(elapsed_s)
        return elapsed_s

    unscored: list[float] = []
    for _ in range(_WARM_UP_REQUESTS):
        await seconds(rig.router + path)
    direct, tokenize, added = [], [], []
    unscored.clear()
    cpu_before_s = rig.router_cpu_s()
    for _ in range(requests):
        direct.append(await seconds(rig.engine + path))
        tokenize.append(await seconds(rig.engine + tokenize_path) if tokenize_path else 0.0)
        added.append(await seconds(rig.router + path) - direct[-1] - tokenize[-1])
    if len(unscored) > requests // 2:
        raise LocalError(f"the router scored only {requests - len(unscored)} of {requests} prompts")
    return FirstToken(
        request=name,
        direct_s=median(direct),
        tokenize_s=median(tokenize),
        added_s=median(added),
        p90_added_s=quantiles(added, n=10)[-1],
        router_cpu_s=(rig.router_cpu_s() - cpu_before_s) / requests,
    )


async def _streams(rig: _Rig, streams: int, stream_s: float) -> Streams:
    """The streams begin over one second, and only the time in which all of them run is counted."""
    ramp_s = 1.0
    query = {"tokens": int((stream_s + 2 * ramp_s) * TOKENS_PER_S), "gap_s": 1 / TOKENS_PER_S}
    delays_s: list[float] = []

    async def stream(number: int) -> None:
        await asyncio.sleep(ramp_s * number / streams)
        body = {"model": MODEL, "stream": True, "prompt": [number]}
        url, tokens = f"{rig.router}/v1/completions", 0
        async with rig.session.post(url, json=body, params=query, raise_for_status=True) as reply:
            async for line in reply.content:
                if line.startswith(b"data:"):
                    delays_s.append(time.monotonic() - sent_at(line))
                    tokens += 1
        if tokens != query["tokens"]:
            raise LocalError(f"a stream had {tokens} of its {query['tokens']} tokens")

    running = asyncio.gather(*map(stream, range(streams)))
    await asyncio.sleep(1.5 * ramp_s)
    first, cpu_before_s, started = len(delays_s), rig.router_cpu_s(), time.monotonic()
    await asyncio.sleep(stream_s)
    counted, elapsed_s = delays_s[first:], time.monotonic() - started
    cpu_s = rig.router_cpu_s() - cpu_before_s
    await running
    return Streams(
        streams=streams,
        tokens_per_s=len(counted) / elapsed_s,
        router_cores=cpu_s / elapsed_s,
        median_delay_s=median(counted),
        p99_delay_s=quantiles(counted, n=100)[-1],
    )


def print_report(report: Report) -> None:
    columns = ("Direct", "Tokenizing", "Added", "Added, p90", "Router's CPU")
    table = Table("Request", *(f"{column} (ms)" for column in columns), box=box.SIMPLE)
    for row in report.first_tokens:
        times_s = (row.direct_s, row.tokenize_s, row.added_s, row.p90_added_s, row.router_cpu_s)
        table.add_row(row.request, *(f"{time_s * 1e3:.2f}" for time_s in times_s))
    console, streams = Console(markup=False), report.streams
    console.print(
        f"The first token of a prompt of {PROMPT_TOKENS:,} tokens, in blocks of "
        f"{report.block_tokens} with {len(_HEADS)} KV heads, from an engine that takes no time."
    )
    console.print(table)
    console.print(
        f"{streams.streams} streams at {TOKENS_PER_S} tokens/s: the router relayed "
        f"{streams.tokens_per_s:,.0f} tokens/s with {streams.router_cores:.2f} cores. A token took "
        f"{streams.median_delay_s * 1e3:.1f} ms to arrive, and {streams.p99_delay_s * 1e3:.1f} ms "
        "at the 99th percentile."
    )

"""`kvstore bench cluster`: what scaling keeps, how evenly load spreads, and what calls cost."""

import shutil
import signal
import subprocess
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import mean, median
from tempfile import TemporaryDirectory

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

import kvstore
from kvstore.analysis.shard_model import keys_of, runs_of_blocks, shard_ids
from kvstore.analysis.trace import BLOCK_TOKENS
from kvstore.base.rendezvous import RendezvousHash
from kvstore.keys import Key
from kvstore.local import LocalError, LocalShard, local_shard
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, call
from kvstore.wire.packed import runs_of
from kvstore_loadtest.bench import machine
from kvstore_loadtest.bench.stores import random_keys, require_all
from kvstore_loadtest.cluster import survival
from kvstore_loadtest.cluster.costs import measure_costs
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.cluster.prompts import Figures, pieces, prompt_keys
from kvstore_loadtest.cluster.stalls import measure_stalls
from kvstore_loadtest.cluster.traffic import Traffic
from kvstore_loadtest.redis_server import free_address
from kvstore_loadtest.slow_link import SlowLink, relay_address

_MEMORY_BYTES = 64 << 20
_LINK_BYTES_PER_S = 20e6
_TRACE_SHARDS = 16


@dataclass(frozen=True)
class Report:
    machine: str
    figures: Figures


def run_bench(requests: list[list[int]], step: Callable[[str], None]) -> Report:
    figures: Figures = {}
    for title, measure in (
        ("Placing keys", measure_placement),
        ("Scaling from 3 to 4 to 2 shards", measure_scaling),
        ("A rolling restart and a kill", measure_restarts),
        ("One shard of eight is lost", survival.measure_loss),
        ("The same without disks", survival.measure_loss_without_disks),
        ("A rolling restart with full disks", survival.measure_full_restart),
        ("One shard is late", survival.measure_late_shard),
        ("Maintenance with 4 million blocks", measure_stalls),
        ("One prefix over slow links", measure_links),
        ("The cost of a prompt", measure_costs),
        ("TLS", measure_tls),
    ):
        step(title)
        figures |= measure()
    if requests:
        step(f"{len(requests):,} requests of the trace over {_TRACE_SHARDS} shards")
        figures |= measure_balance(requests, _TRACE_SHARDS) | survival.measure_parity(requests)
    return Report(machine(), figures)


def print_report(report: Report) -> None:
    table = Table("", Column("", justify="right"), box=box.SIMPLE, show_header=False)
    for name, figure in report.figures.items():
        table.add_row(name, f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}")
    Console(markup=False).print(report.machine, table)


def measure_placement() -> Figures:
    placement = RendezvousHash([pb.Member(id=f"shard-{n}", weight=1 + n % 3) for n in range(64)], 1)
    prompt = prompt_keys(8192, 0)
    tasks: dict[str, Callable[[], object]] = {
        "Placing 512 keys over 64 shards, µs": lambda: placement.rank(b"", 2, runs_of(prompt))
    }
    for block_tokens in (16, 256):
        keys = kvstore.Namespace("model", "revision", "layout", block_tokens).keys
        name = f"Deriving them from blocks of {block_tokens} tokens, µs"
        tasks[name] = partial(keys, list(range(512 * block_tokens)))
    rounds = [{n: timeit.timeit(task, number=5) for n, task in tasks.items()} for _ in range(50)]
    return {name: median(each[name] for each in rounds) / 5 * 1e6 for name in tasks}


def measure_scaling() -> Figures:
    with LocalCluster() as cluster:
        cluster.settle(*(shards := [cluster.add(_MEMORY_BYTES) for _ in range(3)]))
        with kvstore.connect(shards[0].address) as cache, Traffic(cache, 500) as traffic:
            held = sum(cluster.status(shard).pool.blocks for shard in shards)
            shards.append(cluster.add(_MEMORY_BYTES))
            cluster.settle(*shards)
            moved = sum(cluster.status(shard).cluster.handoff_sent_blocks for shard in shards)
            for shard in shards[:2]:
                drain(shard)
            cluster.settle(*shards[2:])
            return {
                "Blocks moved by a join, over the ideal share": moved / (held / 4),
                "Hit rate while scaling 3 to 4 to 2": traffic.take_tally().hit_rate,
            }


def measure_restarts() -> Figures:
    figures = {}
    for copies, name in ((1, "in a rolling restart"), (2, "through a SIGKILL, with two copies")):
        with LocalCluster("--copies", str(copies)) as cluster:
            shards = [cluster.add(_MEMORY_BYTES, "--id", f"shard-{n}") for n in range(3)]
            cluster.settle(*shards)
            with kvstore.connect(shards[0].address) as cache, Traffic(cache, 500) as traffic:
                if copies == 1:
                    restart_in_turn(cluster, shards, _MEMORY_BYTES)
                else:
                    shards[0].process.kill()
                    cluster.settle(*shards[1:])
                figures[f"Hit rate {name}"] = traffic.take_tally().hit_rate
    return figures


def measure_links() -> Figures:
    """Both clusters are up at once, and take turns."""
    prompts = [prompt_keys(100_000, seed) for seed in range(9)]
    blocks = pieces(prompts[0], 8192)
    with ExitStack() as stack:
        loads = {}
        for count in (1, 4):
            cluster, shards, links = stack.enter_context(LocalCluster()), [], []
            for name in shard_ids(count):
                at = free_address()
                flags = ["--id", name, "--listen", str(at), "--advertise", str(relay_address(at))]
                shards.append(cluster.add(16 * blocks.nbytes // count, *flags))
                links.append(stack.enter_context(SlowLink(shards[-1].address)))
            cluster.settle(*shards)
            cache = stack.enter_context(kvstore.connect(links[0].address, "tcp", timeout_s=30))
            for keys in prompts:
                require_all(cache.put(keys, blocks), keys)
            loads[count] = [partial(_load_s, cache, keys, blocks) for keys in prompts]
            for link in links:
                link.bytes_per_s = _LINK_BYTES_PER_S
        rounds = [(one(), four()) for one, four in zip(loads[1], loads[4], strict=True)]
    return {
        "100,000 tokens from 1 shard, MB/s": blocks.nbytes / median(one for one, _ in rounds) / 1e6,
        "From 4 shards, over that": median(one / four for one, four in rounds),
    }


def measure_tls() -> Figures:
    if not shutil.which("openssl"):
        return {}
    blocks = np.ones((128, 2 << 20), np.uint8)
    with ExitStack() as stack:
        pem = f"{stack.enter_context(TemporaryDirectory())}/pem"
        request = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=bench"]
        request += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
        subprocess.run(request, check=True, capture_output=True, timeout=60)
        loads = {}
        for name, tls in (("without", None), ("with", kvstore.Tls(pem))):
            flags = ["--tls-cert", pem] if tls else []
            shard = stack.enter_context(local_shard(blocks.nbytes, *flags))
            cache = stack.enter_context(
                kvstore.connect(shard.address, "tcp", timeout_s=30, tls=tls)
            )
            loads[name] = partial(_load_s, cache, _put(cache, blocks), blocks)
        rounds = [{name: load() for name, load in loads.items()} for _ in range(5)]
    return {
        f"A get over TCP {name} TLS, GB/s": blocks.nbytes / median(r[name] for r in rounds) / 1e9
        for name in loads
    }


def measure_balance(requests: list[list[int]], shard_count: int) -> Figures:
    """Each request gets what the tier has of it and puts the rest. Nothing is evicted."""
    runs = runs_of_blocks(requests, BLOCK_TOKENS)

    def key_of(block: int) -> bytes:
        key = Key(keys_of([block]))
        key.run = runs[block]
        return key

    with LocalCluster() as cluster:
        shards = [cluster.add(_MEMORY_BYTES // 4, "--id", f"shard-{n}") for n in range(shard_count)]
        cluster.settle(*shards)
        with kvstore.connect(shards[0].address, timeout_s=30) as cache:
            for ids in requests:
                keys = list(map(key_of, ids))
                count = cache.get(keys, [bytearray(16) for _ in keys])
                if rest := keys[count:]:
                    require_all(cache.put(rest, rest, keys[count - 1] if count else None), rest)
        pools = [cluster.status(shard).pool for shard in shards]
    held, served = [pool.blocks for pool in pools], [pool.get_hit_blocks for pool in pools]
    return {
        "Blocks held by the busiest shard, over the mean": max(held) / mean(held),
        "Blocks served by the busiest shard, over the mean": max(served) / max(mean(served), 1),
    }


def drain(shard: LocalShard, admin: Credentials | None = None) -> None:
    admin = admin or Credentials()
    address, request = Address.parse(shard.address), pb.DrainRequest(token=admin.token)
    for _ in range(600):
        if call(address, admin.tls, "Drain", request, pb.ClusterStatus, 30).state == pb.GONE:
            return
    raise LocalError(f"{shard.address} did not drain")


def restart_in_turn(cluster: LocalCluster, shards: list[LocalShard], memory_bytes: int) -> None:
    """Each comes back empty at another address, and the next is stopped once it listens."""
    for index, shard in enumerate(shards):
        own_id = cluster.status(shard).cluster.id
        shard.process.send_signal(signal.SIGTERM)
        shard.process.wait(60)
        shards[index] = cluster.add(memory_bytes, "--id", own_id)
    cluster.settle(*shards)


def _put(cache: kvstore.Client, blocks: np.ndarray) -> list[bytes]:
    keys = random_keys(len(blocks))
    require_all(cache.put(keys, blocks), keys)
    return keys


def _load_s(cache: kvstore.Client, keys: list[bytes], blocks: np.ndarray) -> float:
    into = np.ones_like(blocks)
    started = time.monotonic()
    require_all(cache.get(keys, into), keys)
    return time.monotonic() - started

"""Gets and loads into device memory, beside one copy from pinned host memory."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

import kvstore
from kvstore.local import local_shard
from kvstore_loadtest.paths import turns
from kvstore_loadtest.paths.pages import BLOCK_BYTES, RankPages
from kvstore_loadtest.paths.turns import BLOCK_SIZES, CONNECT_S, PASSES, Chain, in_turns, rate_of

# The model's width and its layers for each forward pass.
_MODEL_SIZES = {"cuda": (8192, 256), "cpu": (256, 8)}


@dataclass(frozen=True)
class Report(turns.Report):
    # The time of a forward pass while loads run without a pause, over its time alone.
    model_slowdown_by_transport: dict[str, float]


def run_bench(
    total_bytes: int, device: torch.device, transports: Sequence[str], step: Callable[[str], None]
) -> Report:
    on_gpu = device.type == "cuda"
    pinned = torch.ones(total_bytes, dtype=torch.uint8, pin_memory=on_gpu)
    target = pinned.to(device, copy=True)
    # Unless it is told not to block, the copy waits for its end.
    bare = partial(rate_of, total_bytes, partial(target.copy_, pinned))
    rows, slowdowns = [], {}
    with local_shard(max(total_bytes, BLOCK_BYTES)) as shard:
        for transport in transports:
            step(f"Over {transport}")
            with kvstore.connect(shard.address, transport, timeout_s=CONNECT_S) as cache:
                for size in (size for size in BLOCK_SIZES if size <= total_bytes):
                    shape = total_bytes // size, size
                    blocks = torch.randint(256, shape, dtype=torch.uint8, device=device)
                    get = partial(Chain(cache, blocks).get, torch.empty_like(blocks))
                    rows.append(in_turns(f"get, {transport}", size, get, "pinned copy", bare))
                count = max(total_bytes // BLOCK_BYTES, 1)
                with closing(RankPages(cache, device, count)) as pages:
                    pages.check()
                    load = partial(rate_of, pages.size_bytes, pages.load)
                    what = f"load into pages, {transport}"
                    rows.append(in_turns(what, BLOCK_BYTES, load, "pinned copy", bare))
                    slowdowns[transport] = _model_slowdown(pages, device)
                    pages.check()
    return Report(torch.cuda.get_device_name(device) if on_gpu else "CPU", rows, slowdowns)


def _model_slowdown(pages: RankPages, device: torch.device) -> float:
    width, layers = _MODEL_SIZES[device.type]
    weights = torch.eye(width, dtype=torch.bfloat16, device=device)
    inputs = torch.randn_like(weights)

    def forward_s() -> float:
        started, hidden = time.perf_counter(), inputs
        for _ in range(layers):
            hidden = hidden @ weights
        hidden[0, 0].item()  # This waits for the pass.
        return time.perf_counter() - started

    def beside_loads_s() -> float:
        done = threading.Event()

        def keep_loading() -> None:
            while not done.is_set():
                pages.load(after_engine=False)

        with ThreadPoolExecutor(1) as thread:
            loading = thread.submit(keep_loading)
            try:
                seconds = forward_s()
            finally:
                done.set()
            loading.result()
        return seconds

    forward_s()
    return median(beside_loads_s() / forward_s() for _ in range(PASSES))


def print_report(report: Report) -> None:
    turns.print_report(report)
    for transport, slowdown in report.model_slowdown_by_transport.items():
        print(f"Beside loads over {transport}, a model takes {slowdown:.3f}x its time alone.")

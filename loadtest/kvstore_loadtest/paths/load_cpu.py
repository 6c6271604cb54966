"""The CPU time that a load costs beside its copies, in the client and the shard together."""

import os
import time
from contextlib import closing
from typing import Any
from unittest.mock import patch

import torch

import kvstore
from kvstore.local import local_shard
from kvstore.transport import _copy
from kvstore_loadtest.bench.throughput import cpu_s
from kvstore_loadtest.paths.pages import BLOCK_BYTES, RankPages
from kvstore_loadtest.paths.turns import CONNECT_S
from kvstore_loadtest.ratios import Row, row_of

_BLOCKS = 64  # 8,192 tokens
_LOADS = 21
_GPU_BYTES_PER_S = 50e9


def measure() -> Row:
    copy, copying_s, figures_ms = _copy.copy, 0.0, []

    def timed_copy(*arguments: Any) -> int:
        nonlocal copying_s
        started = time.process_time()
        copied = copy(*arguments)
        copying_s += time.process_time() - started
        return copied

    with (
        local_shard(_BLOCKS * BLOCK_BYTES) as shard,
        kvstore.connect(shard.address, "shm", timeout_s=CONNECT_S) as cache,
        closing(RankPages(cache, torch.device("cpu"), _BLOCKS)) as pages,
        patch.object(_copy, "copy", timed_copy),
    ):
        pages.check()
        pids = os.getpid(), shard.process.pid
        for _ in range(_LOADS):
            before_s = cpu_s(pids) - copying_s
            pages.load()
            figures_ms.append((cpu_s(pids) - copying_s - before_s) * 1000)
    wire_ms = [pages.size_bytes / _GPU_BYTES_PER_S * 1000] * _LOADS
    what = "CPU beside the copy, 8,192 tokens of Qwen3-32B, one rank of 8"
    return row_of(what, "ms", figures_ms, "its bytes at 50 GB/s", wire_ms)

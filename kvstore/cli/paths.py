"""kvstore bench-ucx, bench-gpu and bench-hf"""

import os
import shutil
from contextlib import suppress

import click

from kvstore.base.units import parse_size
from kvstore.cli.options import json_option, model_option, need, option, show
from kvstore.transport.ucx.agent import UcxError, find_library
from kvstore.transport.ucx.hardware import has_rdma, rdma_variables

_LEAST_BYTES = 2 << 20


def _working_set(text: str) -> int:
    if (size_bytes := parse_size(text)) < _LEAST_BYTES:
        raise ValueError(f"{text} is less than one block of 2MiB")
    return size_bytes


_size_option = option(
    "--size", type=_working_set, metavar="SIZE", default="512MiB", help="What a pass moves."
)


@click.command()
@_size_option
@option("--rdma", is_flag=True, help="Go through this host's RDMA device, and out and back.")
@option("--perftest", is_flag=True, help="Run ucx_perftest too. It listens on every interface.")
@json_option
def bench_ucx(size: int, rdma: bool, perftest: bool, as_json: bool) -> None:
    """Measure the ucx transport beside the bare binding. UCX_TLS says what both run over."""
    from kvstore.cli.progress import steps
    from kvstore_loadtest.paths import turns, ucx

    if rdma and not has_rdma():
        raise click.ClickException("this host has no active RDMA device: see `kvstore doctor`")
    if perftest and not shutil.which("ucx_perftest"):
        raise click.ClickException("ucx_perftest is missing: it comes with UCX, or in ucx-utils")
    if rdma:
        os.environ.update(rdma_variables())
    try:
        find_library()
        with steps() as step:
            report = ucx.run_bench(size, perftest, step)
    except UcxError as error:
        raise click.ClickException(str(error)) from None
    show(report, as_json, turns.print_report)


@click.command()
@_size_option
@json_option
def bench_gpu(size: int, as_json: bool) -> None:
    """Measure gets into GPU memory beside a copy from pinned host memory."""
    need("hf", "torch")
    import torch

    from kvstore.cli.progress import steps
    from kvstore_loadtest.paths import gpu, turns

    if not torch.cuda.is_available():
        raise click.ClickException("torch sees no CUDA device: see `kvstore doctor`")
    transports = ["shm", "tcp"]
    with suppress(UcxError):
        find_library()
        transports.append("ucx")
    with steps() as step:
        report = gpu.run_bench(size, torch.device("cuda"), transports, step)
    show(report, as_json, turns.print_report)


@click.command()
@model_option
@option("--tokens", type=click.IntRange(16), default=1024, help="The length of each prefix.")
@json_option
def bench_hf(model: str, tokens: int, as_json: bool) -> None:
    """Measure what FP8 storage does to a model's output, and computing beside a load."""
    need("hf", "torch", "transformers")
    from kvstore.cli.progress import steps
    from kvstore_loadtest import hf

    with steps() as step:
        report = hf.run_bench(model, tokens, step)
    show(report, as_json, hf.print_report)

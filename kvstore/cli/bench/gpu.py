"""kvstore bench gpu"""

from contextlib import suppress

import click

from kvstore.cli.options import json_option, need, show, size_option
from kvstore.transport.ucx.agent import UcxError, find_library


@click.command("gpu")
@size_option
@json_option
def bench_gpu(size: int, as_json: bool) -> None:
    """Measure gets and loads into GPU memory beside a copy from pinned host memory."""
    need("hf", "torch")
    import torch

    from kvstore.cli.progress import steps
    from kvstore_loadtest.paths import gpu

    if not torch.cuda.is_available():
        raise click.ClickException("torch sees no CUDA device: see `kvstore doctor`")
    transports = ["shm", "tcp"]
    with suppress(UcxError):
        find_library()
        transports.append("ucx")
    with steps() as step:
        report = gpu.run_bench(size, torch.device("cuda"), transports, step)
    show(report, as_json, gpu.print_report)

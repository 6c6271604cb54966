"""kvstore bench ucx"""

import os
import shutil

import click

from kvstore.cli.options import json_option, option, show, size_option
from kvstore.transport.ucx.agent import UcxError, find_library
from kvstore.transport.ucx.hardware import has_rdma, rdma_variables


@click.command("ucx")
@size_option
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

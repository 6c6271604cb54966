"""kvstore bench [NAME]"""

from typing import Any

import click

from kvstore.cli.bench.cluster import bench_cluster
from kvstore.cli.bench.eviction import bench_eviction
from kvstore.cli.bench.forecast import bench_forecast
from kvstore.cli.bench.gpu import bench_gpu
from kvstore.cli.bench.hf import bench_hf
from kvstore.cli.bench.load import bench_load
from kvstore.cli.bench.route import bench_proxy, bench_route
from kvstore.cli.bench.sessions import bench_sessions
from kvstore.cli.bench.shard import bench_shard
from kvstore.cli.bench.ucx import bench_ucx
from kvstore.cli.bench.vllm import bench_vllm


class _Benchmarks(click.Group):
    """A group whose own options belong to the benchmark that runs when none is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A named benchmark must not fail on another's defaults, such as a read-only /var/tmp.
        if args and args[0] in self.commands:
            return click.Group().parse_args(ctx, args)
        return super().parse_args(ctx, args)


@click.group(
    cls=_Benchmarks,
    commands=[
        bench_cluster,
        bench_eviction,
        bench_forecast,
        bench_gpu,
        bench_hf,
        bench_load,
        bench_proxy,
        bench_route,
        bench_sessions,
        bench_ucx,
        bench_vllm,
    ],
    params=bench_shard.params,
    invoke_without_command=True,
    subcommand_metavar="[NAME [ARGS]...]",
)
@click.pass_context
def bench(context: click.Context, /, **flags: Any) -> None:
    """Run a benchmark on this machine.

    With no NAME, it measures the throughput and latency of one local shard's memory, disk and
    backing store, next to this machine's limits. The options below are for that benchmark. For
    another benchmark's options, run `kvstore bench NAME --help`.
    """
    if not (name := context.invoked_subcommand):
        context.invoke(bench_shard, **flags)
    elif flags:
        raise click.UsageError(f"options go after the name: kvstore bench {name} [OPTIONS]")

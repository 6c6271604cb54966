"""kvstore bench route"""

import click

from kvstore.cli.options import json_option, model_option, option, show
from kvstore.cli.vllm import need_vllm


@click.command("route")
@model_option
@option("--rounds", type=click.IntRange(1, 1000), default=4, help="Runs of each router.")
@json_option
def bench_route(model: str, rounds: int, as_json: bool) -> None:
    """Measure two vLLM servers behind `kvstore route`, against round robin."""
    need_vllm()
    from kvstore.cli.progress import steps
    from kvstore_loadtest.vllm.routing import print_report, run_bench

    with steps() as step:
        report = run_bench(model, rounds, step)
    show(report, as_json, print_report)

"""kvstore bench vllm"""

import click

from kvstore.cli.options import json_option, model_option, option, show
from kvstore.cli.vllm import need_vllm


@click.command("vllm")
@model_option
@option("--rounds", type=click.IntRange(1, 1000), default=7, help="Turns of each comparison.")
@json_option
def bench_vllm(model: str, rounds: int, as_json: bool) -> None:
    """Measure vLLM with the connector: on hits, with no reuse, and with the tier in trouble."""
    need_vllm()
    from kvstore.cli.progress import steps
    from kvstore_loadtest.vllm.bench import print_report, run_bench

    with steps() as step:
        report = run_bench(model, rounds, step)
    show(report, as_json, print_report)

"""kvstore bench hf"""

import click

from kvstore.cli.options import json_option, model_option, need, option, show


@click.command("hf")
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

"""kvstore bench route and kvstore bench proxy"""

import click

from kvstore.cli.options import json_option, model_option, need, option, show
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


@click.command("proxy")
@option("--requests", type=click.IntRange(2, 100_000), default=300, help="Prompts of each kind.")
@option("--streams", type=click.IntRange(1, 4000), default=300, help="Streams at once.")
@option("--seconds", type=click.IntRange(1, 600), default=10, help="How long they are measured.")
@option("--block-tokens", type=click.IntRange(16, 8192), default=128, help="The tier's block.")
@json_option
def bench_proxy(
    requests: int, streams: int, seconds: int, block_tokens: int, as_json: bool
) -> None:
    """Measure what `kvstore route` adds to a first token, and what relaying streams costs it."""
    need("router", "aiohttp", "msgspec")
    from kvstore.cli.progress import steps
    from kvstore_loadtest.router.bench import print_report, run_bench

    with steps() as step:
        report = run_bench(requests, streams, seconds, block_tokens, step)
    show(report, as_json, print_report)

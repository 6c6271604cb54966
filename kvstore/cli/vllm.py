"""kvstore demo-vllm"""

from importlib.util import find_spec

import click

from kvstore.cli.options import json_option, model_option, option, show


@click.command("demo-vllm")
@model_option
@option(
    "--hybrid",
    is_flag=True,
    help="Serve a small gated-delta model with random weights and the tokenizer of --model.",
)
@json_option
def demo_vllm(model: str, hybrid: bool, as_json: bool) -> None:
    """Two vLLM servers share a long prefix through a shard."""
    need_vllm()
    from kvstore.cli.progress import steps
    from kvstore_loadtest.vllm.demo import print_report, run_demo, run_hybrid_demo

    with steps() as step:
        report = run_hybrid_demo(model, step) if hybrid else run_demo(model, step)
    show(report, as_json, print_report)
    if not report.reused_tokens:
        raise click.ClickException("server B found nothing to reload")


def need_vllm() -> None:
    if not find_spec("vllm"):
        raise click.ClickException(
            "this needs vLLM: install kvstore into vLLM's environment, "
            "or run `make demo-vllm` in the checkout"
        )

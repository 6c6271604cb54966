"""kvstore plan"""

import math
from typing import Any

import click

from kvstore.analysis.plan.figures import ACCELERATORS, MEASURED, parse_rate
from kvstore.base.limits import MAX_REPLICAS
from kvstore.base.units import parse_duration
from kvstore.cli.options import FILE, json_option, need, option, show

_KV_VALUE_BYTES = {"auto": None, "fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


@click.command()
@click.argument("model")
@option(
    "--accelerator",
    type=lambda text: text.strip().lower(),
    default="h100",
    metavar="NAME",
    help=f"{', '.join(ACCELERATORS)}; a MIG slice like h100:3g.40gb; own, whose figures you "
    "--assume; or measured, which runs the model on this machine.",
)
@option(
    "--devices",
    type=click.IntRange(1, 1024),
    help="Of one replica, in tensor parallelism.  [default: the fewest that fit]",
)
@option(
    "--kv-dtype",
    type=click.Choice(list(_KV_VALUE_BYTES), case_sensitive=False),
    default="auto",
    help="auto is what the checkpoint declares, or else its dtype.",
)
@option(
    "--link",
    "link_bytes_per_s",
    type=parse_rate,
    metavar="RATE",
    help="From a replica to the tier, like 400Gb/s or 6GB/s.  [default: 100Gb/s]",
)
@option("--rdma", is_flag=True, help="Plan for RDMA, which can fill the link, instead of TCP.")
@option(
    "--tokens",
    type=click.IntRange(2, 1 << 26),
    help="Of a prompt.  [default: 8192 or two blocks, the trace's mean, or 2048 if measured]",
)
@option(
    "--rate",
    "requests_per_s",
    type=click.FloatRange(1e-6, 1e6),
    help="Requests a second.  [default: 10, or the trace's]",
)
@option(
    "--hit-rate",
    type=click.FloatRange(0, 1),
    help="The share of prompt tokens not recomputed.  [default: 0.5, or most of the trace's]",
)
@option(
    "--keep",
    "keep_s",
    type=parse_duration,
    default="5m",
    metavar="DURATION",
    help="How long new KV must stay, without a trace.",
)
@option("--trace", type=FILE, help="Size the tier for the requests of this trace.")
@option(
    "--replicas",
    type=click.IntRange(0, MAX_REPLICAS),
    default=0,
    help="That serve the trace, each with a prefix cache of its own.",
)
@option("--block-tokens", type=click.IntRange(1), help="Of one id, if the lengths do not show it.")
@option("--copies", type=click.IntRange(1, 4), default=1, help="Of each block.")
@option(
    "--assume",
    "assumed",
    multiple=True,
    metavar="NAME=VALUE",
    help="Replaces a figure, price or assumption. The report lists them. May be repeated.",
)
@option("--check", is_flag=True, help="If measured, also time other lengths against the plan.")
@option("--helm", is_flag=True, help="Print only the Helm values.")
@json_option
def plan(kv_dtype: str, helm: bool, as_json: bool, **options: Any) -> None:
    """Estimate reload against recompute for MODEL, and size a tier.

    MODEL is a name on Hugging Face, a folder or a config.json.
    """
    from kvstore.analysis.plan.report import Question, make_plan
    from kvstore.analysis.plan.tables import helm_yaml, print_plan

    asked = Question(kv_value_bytes=_KV_VALUE_BYTES[kv_dtype], **options)
    measured, several = asked.accelerator == MEASURED, (asked.devices or 1) > 1
    mistakes = {
        "--check needs --accelerator measured": asked.check and not measured,
        "this machine is measured as one device, with the model's own KV dtype": (
            measured and (several or asked.kv_value_bytes)
        ),
        "a replica runs on one MIG slice": several and ":" in asked.accelerator,
        "--helm prints YAML, and --json has the same values under `helm`": helm and as_json,
        "--replicas needs --trace": asked.replicas and not asked.trace,
        "nan is not a rate": math.isnan((asked.requests_per_s or 0) + (asked.hit_rate or 0)),
    }
    for mistake, made in mistakes.items():
        if made:
            raise click.UsageError(mistake)
    if measured:
        need("hf", "torch", "transformers")
    try:
        if measured:
            from kvstore.cli.progress import steps

            with steps() as step:
                step("Importing torch and transformers")
                from kvstore_loadtest.calibration import ThisMachine

                report = make_plan(asked, ThisMachine(step))
        else:
            report = make_plan(asked)
        if helm:
            click.echo(helm_yaml(report), nl=False)
            for note in report.notes:
                click.echo(note, err=True)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if not helm:
        show(report, as_json, print_plan)

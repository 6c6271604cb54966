"""kvstore simulate"""

import json
from itertools import product
from pathlib import Path
from typing import Any

import click

from kvstore.analysis import POLICIES, ROUTERS, SHARD_POLICIES
from kvstore.base.limits import MAX_BLOCKS, MAX_REPLICAS, MAX_SHARDS
from kvstore.base.units import format_size, parse_size
from kvstore.cli.options import FILE, json_option, option

_BLOCKS = click.IntRange(0, MAX_BLOCKS)
_MAX_CHECKPOINT_BLOCKS = 4096


@click.command()
@click.argument("trace", type=FILE)
@option("--tier-blocks", type=_BLOCKS, required=True, help="What the tier holds.")
@option("--replicas", type=click.IntRange(1, MAX_REPLICAS), default=1, help="In front of it.")
@option("--replica-blocks", type=_BLOCKS, default=0, help="What each holds in a cache of its own.")
@option(
    "--router",
    type=click.Choice(ROUTERS, case_sensitive=False),
    default="kv",
    help="kv sends a prompt where its longest prefix is, unless that replica is overloaded.",
)
@click.option(  # no variable: KVSTORE_POLICY is the shard's
    "--policy",
    type=click.Choice(POLICIES, case_sensitive=False),
    help="Run this one alone.  [default: placement, with the others beside it]",
)
@option(
    "--shards", type=click.IntRange(1, MAX_SHARDS), default=1, help="For placement, lru and arc."
)
@option(
    "--checkpoint-blocks",
    type=click.IntRange(0, _MAX_CHECKPOINT_BLOCKS),
    default=0,
    help="Simulate a hybrid model, whose checkpoint takes the room of this many blocks.",
)
@option(
    "--checkpoint-every-block",
    is_flag=True,
    help="Store a checkpoint after every block, not only where a prompt ends or branches.",
)
@option("--block-tokens", type=click.IntRange(1), help="Of one id, if the trace does not show it.")
@option(
    "--token-size",
    "token_bytes",
    type=parse_size,
    default="256KiB",
    metavar="SIZE",
    help="A token's KV, for sizes in bytes.",
)
@option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw hit rate against tier size into this .svg, .png or .pdf file.",
)
@json_option
def simulate(
    trace: Path,
    tier_blocks: int,
    replicas: int,
    replica_blocks: int,
    router: str,
    policy: str | None,
    shards: int,
    checkpoint_blocks: int,
    checkpoint_every_block: bool,
    block_tokens: int | None,
    token_bytes: int,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Run the shard's eviction policy over TRACE, in Mooncake's, Qwen's or Dynamo's format."""
    from kvstore.analysis.hybrid import Checkpoints
    from kvstore.analysis.plot import check_target, draw, sizes_to_try
    from kvstore.analysis.replicas import Fleet
    from kvstore.analysis.simulate import Simulation
    from kvstore.analysis.trace import find_block_tokens, read_trace

    if checkpoint_blocks:
        _check_hybrid_options(policy, replica_blocks)
    elif checkpoint_every_block:
        raise click.UsageError("--checkpoint-every-block needs --checkpoint-blocks.")
    if replicas > 1 and not replica_blocks:
        click.echo("Without --replica-blocks the replicas keep nothing themselves.", err=True)
    try:
        if plot:
            check_target(plot)
        fleet = Fleet(replicas, replica_blocks, router)
        checkpoints = Checkpoints(checkpoint_blocks, checkpoint_every_block)
        requests = read_trace(trace)
        block_tokens = find_block_tokens(requests, block_tokens)
        simulation = Simulation(requests, fleet, block_tokens, shards, checkpoints)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if untimed := sum(request.at_s is None for request in requests):
        click.echo(
            f"{untimed:,} of {len(requests):,} requests have no timestamp that is a number, "
            "so all are taken to come a second apart.",
            err=True,
        )
    all_policies = SHARD_POLICIES if checkpoint_blocks else POLICIES
    names = [policy] if policy else list(all_policies)
    block_bytes = block_tokens * token_bytes
    sizes = sizes_to_try(simulation.distinct_blocks, tier_blocks) if plot else []
    if plot:
        click.echo(f"Trying {len(sizes)} sizes for the plot", err=True)
    runs = simulation.run_each(list(product(names, {tier_blocks, *sizes})))
    outcomes = {
        name: outcome._asdict() | {"written_bytes": outcome.written_blocks * block_bytes}
        for (name, size), outcome in runs.items()
        if size == tier_blocks
    }
    report = {
        "policy": names[0],
        **outcomes[names[0]],
        "requests": len(simulation.steps),
        "distinct_blocks": simulation.distinct_blocks,
        "block_tokens": block_tokens,
        "tier_blocks": tier_blocks,
        "tier_bytes": tier_blocks * block_bytes,
        "checkpoint_blocks": checkpoint_blocks,
        "policies": outcomes,
    }
    if plot:
        curves = {name: {size: runs[name, size].token_hit_rate for size in sizes} for name in names}
        report["curves"] = curves
        try:
            draw(curves, tier_blocks, block_bytes, plot)
        except OSError as error:
            raise click.ClickException(str(error)) from None
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print_table(report)


def _check_hybrid_options(policy: str | None, replica_blocks: int) -> None:
    if policy and policy not in SHARD_POLICIES:
        raise click.UsageError(
            f"--policy {policy} knows no checkpoints. Use {' or '.join(SHARD_POLICIES)}."
        )
    if replica_blocks:
        raise click.UsageError(
            "A hybrid engine's own cache is not simulated. "
            "Leave out --replica-blocks or --checkpoint-blocks."
        )


def _print_table(report: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    click.echo(
        f"{report['requests']:,} requests use {report['distinct_blocks']:,} blocks. The tier holds "
        f"{report['tier_blocks']:,}, which is {format_size(report['tier_bytes'])}."
    )
    figures = (Column(name, justify="right") for name in ("Token hit rate", "Written"))
    table = Table("Policy", *figures, box=box.SIMPLE)
    for name, each in report["policies"].items():
        table.add_row(name, f"{each['token_hit_rate']:.2%}", format_size(each["written_bytes"]))
    Console().print(table)

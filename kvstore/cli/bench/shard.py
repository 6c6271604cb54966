"""kvstore bench, with no name"""

from pathlib import Path

import click

from kvstore.base.limits import MAX_BLOCK_BYTES
from kvstore.base.units import format_size, parse_size
from kvstore.cli.options import FILE, json_option, need, option, show

_MAX_CLIENTS = 64


def _sizes(text: str) -> list[int]:
    sizes = [parse_size(each) for each in text.split(",")]
    if max(sizes) > MAX_BLOCK_BYTES:
        raise ValueError(f"{text!r} is over the limit of {format_size(MAX_BLOCK_BYTES)} a block")
    return sizes


def _counts(text: str) -> list[int]:
    return [click.IntRange(1, _MAX_CLIENTS)(each) for each in text.split(",")]


def _tiers(text: str) -> list[str]:
    choice = click.Choice(["disk", "s3", "none"], case_sensitive=False)
    return [choice(each.strip()) for each in text.split(",")]


@click.command()
@option(
    "--block-sizes",
    type=_sizes,
    default="64KiB,2MiB,32MiB",
    metavar="SIZE,...",
    help="Sizes of a block.",
)
@option("--clients", type=_counts, default="1,8", metavar="N,...", help="Client processes at once.")
@option(
    "--working-set",
    type=parse_size,
    default="1GiB",
    metavar="SIZE",
    help="Bytes moved in a pass. Keep it well above the CPU's cache.",
)
@option(
    "--index-blocks",
    type=click.IntRange(10_240, 8_000_000),
    default=1_000_000,
    help="Compare a shard of this many blocks with one of a tenth as many.",
)
@option(
    "--tiers",
    type=_tiers,
    default="disk,s3",
    metavar="TIER,...",
    help="What to measure besides memory: disk, s3 (a local SeaweedFS) or none.",
)
@option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    default="/var/tmp",
    help="On the drive to measure. It needs room for six working sets.",
)
@option(
    "--peers",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Also measure Mooncake and LMCache, which are installed in this folder.",
)
@option(
    "--page", type=FILE, help="Write the comparison into this Markdown file, between its marks."
)
@json_option
def bench_shard(
    block_sizes: list[int],
    clients: list[int],
    working_set: int,
    index_blocks: int,
    tiers: list[str],
    folder: Path,
    peers: Path | None,
    page: Path | None,
    as_json: bool,
) -> None:
    """Measure a local shard and its tiers beside this machine's limits and its peers."""
    from kvstore.cli.progress import steps
    from kvstore.local import LocalError
    from kvstore_loadtest.bench import run_bench
    from kvstore_loadtest.bench.page import around_marks, write_page
    from kvstore_loadtest.bench.peers import enter_sandbox, peer_versions
    from kvstore_loadtest.bench.tables import print_tables

    if working_set < max(block_sizes) * max(clients):
        raise click.UsageError(
            f"a working set of {format_size(working_set)} does not hold a block of "
            f"{format_size(max(block_sizes))} for each of {max(clients)} clients"
        )
    try:
        if page:
            need("plot", "matplotlib")
            around_marks(page)
        if peers:
            peer_versions(peers)
            enter_sandbox(peers)
    except (LocalError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    with steps() as step:
        report = run_bench(
            block_sizes, clients, working_set, index_blocks, step, tiers, folder.absolute(), peers
        )
    show(report, as_json, print_tables)
    if page:
        write_page(report, page)

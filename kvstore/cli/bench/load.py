"""kvstore bench load"""

from pathlib import Path

import click

from kvstore.cli.options import json_option, need, option, show, size_option


@click.command("load")
@size_option
@option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    default="/var/tmp",
    help="A folder on the drive to measure.",
)
@json_option
def bench_load(size: int, folder: Path, as_json: bool) -> None:
    """Measure what loads cost: CPU beside the copy, and many readers on one disk."""
    need("hf", "torch")
    from kvstore.cli.progress import steps
    from kvstore_loadtest.paths import disk_readers, load_cpu
    from kvstore_loadtest.ratios import Report, print_report

    with steps() as step:
        step("A load from memory")
        rows = [load_cpu.measure()]
        step("Many readers on disk")
        rows += disk_readers.measure_crowd(folder, size)
        step("A short get beside long ones")
        rows += disk_readers.measure_short_get(folder, size)
    show(Report("Loads over shm", rows), as_json, print_report)

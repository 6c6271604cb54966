"""kvstore bench sessions"""

from pathlib import Path

import click

from kvstore.cli.options import json_option, option, show
from kvstore.cli.vllm import need_vllm


@click.command("sessions")
@option("--sessions", type=click.IntRange(1, 64), default=16, help="Agent sessions in a round.")
@option("--rounds", type=click.IntRange(1, 100), default=5, help="Rounds on each server.")
@option("--shards", type=click.IntRange(1, 64), default=1, help="More than one need redis-server.")
@option(
    "--peers",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Compare with LMCache too, from a folder with the packages of loadtest/peers.txt.",
)
@json_option
def bench_sessions(
    sessions: int, rounds: int, shards: int, peers: Path | None, as_json: bool
) -> None:
    """Play agent sessions on a vLLM server whose tiny model prefills as fast as a GPU."""
    need_vllm()
    from kvstore.cli.progress import steps
    from kvstore_loadtest.bench.peers import enter_sandbox, peer_versions
    from kvstore_loadtest.ratios import print_report

    if peers:
        peer_versions(peers)
        enter_sandbox(peers)
    from kvstore_loadtest.vllm.sessions import run_bench

    with steps() as step:
        report = run_bench(sessions, rounds, peers, step, shards)
    show(report, as_json, print_report)

"""The benchmarks run to their end and measure every case. No speed is asserted."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kvstore_loadtest.bench import Report, comparison
from kvstore_loadtest.bench.page import END, START
from kvstore_loadtest.bench.scale import measure_scale
from kvstore_loadtest.bench.throughput import ThroughputRow
from kvstore_loadtest.seaweed import weed_program
from support import DEVICES, KVSTORE, MIB, command, need

PEERS = Path(__file__).parents[2] / ".venv/peers"


@pytest.mark.timeout(900)
def test_bench_measures_every_case_and_writes_the_peers_into_a_page(tmp_path):
    need(shutil.which("redis-server") and shutil.which("fio"), "redis-server and fio")
    need(weed_program(), "SeaweedFS")
    need((PEERS / "installed").exists(), "the peers: run `make test-tools`")
    (page := tmp_path / "page.md").write_text(f"Before\n{START}\nstale\n{END}\nAfter\n")
    flags = ["--working-set", "16MiB", "--index-blocks", "20000", "--block-sizes", "1Mi"]
    flags += ["--clients", "2", "--tiers", "Disk,s3", "--peers", PEERS, "--page", page]
    tables = subprocess.check_output([*KVSTORE, "bench", *flags], text=True)
    text = page.read_text()
    assert re.fullmatch(r"Before\n.*\nAfter\n", text, re.DOTALL)
    assert "stale" not in text
    drawn = set(ElementTree.parse(tmp_path / "peers.svg").getroot().itertext())
    for name in comparison.NAMES.values():
        assert re.search(rf"\| {name} \| [\d.]+, [\d.]+ \|", text)
        assert name in drawn
    assert re.search(r"1 MiB +tcp( +[\d.]+){3}( +[\d.]+x){4}", tables)
    assert re.search(r"disk +1 MiB +shm( +[\d.]+ +[\d.]+x){3}", tables)
    assert re.search(r"s3 +1 MiB +tcp +[\d.]+", tables)
    assert len(re.findall(r"\| (shm|tcp) \| (get|put) \| [\d.]+ \|", text)) == 4


def test_a_million_blocks_cost_at_most_400_bytes_each():
    _, million = measure_scale(1_000_000)
    assert million.blocks >= 1_000_000
    assert 16 < million.overhead_bytes_per_block <= 400


def test_a_page_without_marks_or_a_folder_without_peers_is_refused_before_the_run(tmp_path):
    (page := tmp_path / "page.md").write_text("mine")
    assert "needs a line <!--" in command("bench", "--page", page).stderr
    assert page.read_text() == "mine"
    assert "lacks mooncake" in command("bench", "--peers", tmp_path).stderr


def test_a_lead_is_over_the_peer_that_is_best_at_each_figure():
    figures = {"shm": (12, 12, 1), "tcp": (3, 3, 1), "redis": (1, 2, 4), "lmcache-tcp": (4, 1, 2)}
    figures |= {"lmcache-shm": (6, 1, 1), "mooncake-own": (8, 24, 1)}
    rows = [
        ThroughputRow(store, MIB, 1, put, get, 1, cpu, cpu)
        for store, (put, get, cpu) in figures.items()
    ]
    leads = comparison.leads(Report("", MIB, True, rows, [], [], [], [], [], {})).rows
    assert [row[1] for row in leads] == ["2.00, 6.00", "1.50, 0.50", "0.75, 1.50", "2.00, 2.00"]


def test_bench_ucx(nixl):
    rows = json.loads(command("bench", "ucx", "--size", "4MiB", "--json").stdout)["rows"]
    assert [(row["what"], row["limit"]) for row in rows] == [
        (what, "bare NIXL") for what in ("put", "get", "connector's put", "connector's get")
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_bench_gpu(device):
    import torch

    from kvstore_loadtest.paths.gpu import run_bench

    report = run_bench(4 * MIB, torch.device(device), ["shm", "tcp"], lambda step: None)
    assert [row.what for row in report.rows] == [
        f"{what}, {transport}"
        for transport in ("shm", "tcp")
        for what in ("get", "load into pages")
    ]
    assert list(report.model_slowdown_by_transport) == ["shm", "tcp"]


def test_bench_load(tmp_path):
    done = command("bench", "load", "--size", "24MiB", "--folder", str(tmp_path), "--json")
    load, crowd, delivered, short, _ = json.loads(done.stdout)["rows"]
    assert min(row["ours"] for row in (load, crowd, short)) > 0
    assert delivered["ours"] == delivered["theirs"] == 24 * MIB // (16 << 10)

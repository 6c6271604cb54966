"""The reload report, from real shards with all their tiers, and in a real browser."""

import json
import re
import shlex
import sys
from base64 import b64decode
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily

from browser import browser_page
from kvstore.cli import main
from kvstore.local import LocalError
from kvstore.wire.address import Address
from kvstore.wire.deadline import Deadline
from kvstore_loadtest.endpoint import Answer, Endpoint, EndpointError
from kvstore_loadtest.redis_server import free_address
from kvstore_loadtest.reload import energy
from kvstore_loadtest.reload.conclusion import Assumptions, Deployment, conclude
from kvstore_loadtest.reload.evidence import Evidence
from kvstore_loadtest.reload.page import write_report
from kvstore_loadtest.reload.rig import Rig, Settings
from kvstore_loadtest.reload.run import run_loadtest
from kvstore_loadtest.reload.shards import Shards
from kvstore_loadtest.reload.summary import BreakEven, break_even_of, cells_of
from kvstore_loadtest.reload.sweep import Burst
from stand_in_engine import BLOCK_BYTES, BLOCK_TOKENS, stand_in_engine
from support import MIB, command, wait_until

HOSTILE = "</title></text><script>alert(1)</script><img src=x onerror=alert(2)>{{7*7}}$\\x$\"'&"
SMALL = ["--lengths", "128", "--concurrency", "2", "--rounds", "1", "--answer-tokens", "3"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    with ExitStack() as stack:
        shards = Shards(stack, tmp_path_factory.mktemp("tiers"), MIB)
        tier = shards.running[0].address
        engines = [
            stack.enter_context(stand_in_engine(tier, model=HOSTILE, own_cache=True)) for _ in "ab"
        ]

        def restart(wipe_disk=False):
            shards.restart(wipe_disk)
            for view in (each.cache._view for each in engines):
                wait_until(lambda v=view: len(v.live_shards(Deadline.allowing(9)).clients) == 2, 60)

        uncover = {"disk": restart, "backing": partial(restart, wipe_disk=True)}
        rig = Rig(
            [each.url for each in engines], Address.parse(tier), uncover=uncover, hardware=HOSTILE
        )
        settings = Settings([128, 512], [1, 2], rounds=1, answer_tokens=3, target_s=600, seed=0)
        return run_loadtest(rig, settings, lambda step: None, watts=300)


def test_the_shards_counters_prove_each_tier(report):
    assert report.warnings == []
    sources = ["recompute", "engine cache", "memory", "disk", "backing"]
    assert [cell.source for cell in report.cells] == sources * 4
    for cell in report.cells:
        hit_tokens = cell.requests * cell.document_tokens * (cell.source in sources[2:])
        hit_bytes, seen = hit_tokens // BLOCK_TOKENS * BLOCK_BYTES, cell.evidence
        assert (seen.external_tokens, seen.delivered_bytes) == (hit_tokens, hit_bytes)
        assert seen.disk_bytes == hit_bytes * (cell.source == "disk")
        assert seen.backing_bytes == hit_bytes * (cell.source == "backing")
    by_role = {(burst.source in sources[:2], burst.endpoint) for burst in report.bursts}
    assert len(by_role) == len({endpoint for _, endpoint in by_role}) == 2


def test_the_page_stands_alone_and_a_hostile_name_stays_text(report, tmp_path):
    write_report(report, path := tmp_path / "report.html")
    assert json.loads(path.with_suffix(".json").read_text())["model"] == HOSTILE
    with browser_page() as page:
        fetched, complaints = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]
        assert complaints == []
        assert page.title().endswith(HOSTILE)
        assert page.inner_text("#model") == HOSTILE
        assert f"stand-in for {HOSTILE}" in page.inner_text("#facts")
        assert page.locator("script").count() == 0
        assert page.locator("#headline strong").count() == 5
        opening, _, rest = page.inner_text("body").partition("Time to the first token")
        assert report.conclusion.verdict in opening
        headings = page.locator("#conclusion dt").all_inner_texts()
        assert headings == ["Gain", "Baseline", "Hardware", "Requests", "Cost"]
        assert HOSTILE in page.inner_text("#conclusion")
        assert "--" not in opening
        assert rest.endswith(report.advice[-1])
        assert "a stated 300 W" in page.inner_text("#energy")
        for table in ("latency", "savings", "evidence"):
            named = page.locator(f"#{table} tbody th").all_inner_texts()
            assert named == [cell.source for cell in report.cells]
        shown_s = float(page.inner_text("#latency tbody tr:last-child td:nth-child(5)"))
        assert shown_s == pytest.approx(report.cells[-1].first_token_s.p50, rel=0.01)
        images = page.evaluate("[...document.images].map(each => [each.naturalWidth, each.src])")
    assert len(images) == 4
    for width, source in images:
        assert width > 0
        texts = set(ElementTree.fromstring(b64decode(source.partition(",")[2])).itertext())
        assert {HOSTILE[:70], "recompute", "engine cache", "memory", "disk", "backing"} <= texts


def test_the_command_on_a_users_endpoints_believes_counters_and_not_intentions(shard, tmp_path):
    """This --empty-memory empties nothing."""
    empty_memory = shlex.join([sys.executable, "-c", "print('emptied')"])
    flags = [*SMALL, "--tier", shard.address, "--output", tmp_path / "out.html", "--json"]
    flags += ["--empty-memory", empty_memory, "--note", "<b>two hosts</b>"]
    flags += ["--hardware", "8 H100", "--engine-hit-share", 0, "--tier-usd-per-hour", 3]
    with ExitStack() as stack:
        for _ in "ab":
            engine = stack.enter_context(stand_in_engine(shard.address, key="hush"))
            flags += ["--endpoint", f"{engine.url}/v1/"]
        done = command("loadtest", *flags, OPENAI_API_KEY="hush\n")
    assert done.returncode == 0, done.stderr
    assert "emptied" in done.stderr
    report, page = json.loads(done.stdout), (tmp_path / "out.html").read_text()
    assert report == json.loads((tmp_path / "out.json").read_text())
    assert [(c["source"], c["requests"]) for c in report["cells"]] == [
        ("recompute", 2),
        ("memory", 4),
    ]
    assert "1 of 1 bursts meant for disk count as memory" in page
    assert "Reload from backing was not tried" in page
    assert "&lt;b&gt;two hosts" in page
    conclusion = report["conclusion"]
    assert conclusion["gain"]["today_s"] == report["cells"][0]["first_token_s"]["p50"]
    assert conclusion["points"]["Hardware"].startswith("8 H100.")
    assert "at $3.00 an hour" in conclusion["points"]["Cost"]
    assert "That cache was not measured" in conclusion["points"]["Baseline"]
    assert "hush" not in page + done.stdout


def invoke(*flags):
    done = CliRunner().invoke(main, ["loadtest", *map(str, flags)])
    assert isinstance(done.exception, SystemExit), done.exception
    assert done.exit_code
    return done.output


def test_hits_in_the_engines_own_cache_are_not_credited_to_the_tier(shard, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    with stand_in_engine(shard.address, own_cache=True) as engine:
        flags = [*SMALL, "--endpoint", engine.url, "--output", tmp_path / "out.html"]
        said = invoke(*flags, "--tier", shard.address)
        assert "meant for memory count as engine cache" in said
        assert "the counters prove no reload" in said
        assert "This run shows no gain or loss" in said
        flags += ["--tier", shard.address]
        assert "and not 'other'" in invoke(*flags, "--model", "other")
        assert "takes 4,096 tokens" in invoke(*flags, "--lengths", "4096")
        assert "cannot read the shards" in invoke(*flags, "--tier", free_address())
        monkeypatch.setattr(engine, "metrics", lambda: "")
        assert "hits cannot be proven" in invoke(*flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lengths", "100,200"], "100 is not in the range"),
        (["--lengths", "200"], "not a multiple of the 128"),
        (["--concurrency", ",".join(map(str, range(1, 14)))], "over the limit of 12"),
        (["--output", "report.txt"], "ends in .html"),
        (["--output", "no/such/report.html"], "no folder"),
        (["--endpoint", "127.0.0.1"], "is not a URL"),
        (["--endpoint", "http://me:secret@127.0.0.1"], "OPENAI_API_KEY"),
        (["--engine-hit-share", "50"], "not from 0 to 1"),
        (["--server-usd-per-hour", "nan"], "not a price"),
        (["--empty-disk", "true"], "go with --endpoint"),
    ],
)
def test_bad_flags(flags, cause):
    assert cause in invoke(*flags)


FROM_MEMORY = Evidence(16, 0, 256, tier_tokens=256, loaded_bytes=1000, delivered_bytes=1000)
NO_LOAD = {"external_tokens": 0, "tier_tokens": 0, "loaded_bytes": 0, "delivered_bytes": 0}


@pytest.mark.parametrize(
    ("change", "source"),
    [
        ({}, "memory"),
        ({"disk_bytes": 1000}, "disk"),
        ({"backing_bytes": 1000}, "backing"),
        (NO_LOAD | {"computed_tokens": 272}, "recompute"),
        (NO_LOAD | {"engine_cache_tokens": 256}, "engine cache"),
        ({"disk_bytes": 500}, "mixed"),
        ({"disk_bytes": 500, "backing_bytes": 500}, "mixed"),
        ({"computed_tokens": 144, "external_tokens": 128, "tier_tokens": 128}, "mixed"),
        ({"computed_tokens": 17}, "unproven"),
        ({"tier_tokens": 0}, "unproven"),
        ({"delivered_bytes": 0}, "unproven"),
        ({"disk_bytes": -1}, "unproven"),
    ],
)
def test_what_counters_prove(change, source):
    assert replace(FROM_MEMORY, **change).source(272, 256) == source


def burst(source, tokens, *first_tokens_s):
    """Busy for a second after its last first token, at 100 W."""
    answers = [Answer("", each, [0.25], each + 1, 5, tokens + 16, 0) for each in first_tokens_s]
    busy_s = max(first_tokens_s) + 1
    what = 1, "", tokens, len(answers), source, source
    return Burst(*what, FROM_MEMORY, busy_s, 100 * busy_s, answers)


def test_the_figures():
    bursts = [burst("recompute", 256, 3, 9), burst("disk", 256, 1, 3), burst("mixed", 256, 1, 1)]
    recompute, disk, mixed = cells_of(bursts, target_s=2)
    assert vars(disk.first_token_s) == pytest.approx({"p50": 2, "p90": 2.8, "p99": 2.98})
    assert (disk.speedup, disk.busy_saved_s, disk.joules_saved) == (3, 3, 300)
    assert (disk.good_share, disk.goodput_per_s, recompute.goodput_per_s) == (0.5, 0.25, 0)
    assert (disk.prompt_tokens_per_s, disk.answer_tokens_per_s) == (2 * 272 / 4, 2.5)
    assert (disk.hit_rate, disk.inter_token_s.p50) == (256 / 272, 0.25)
    assert mixed.speedup is mixed.joules_saved is None


DEPLOYMENT = Deployment(servers=4, shards=2, memory_bytes=64 * MIB, disk_bytes=0, hardware="H100")


def test_the_gain_is_over_an_engine_with_its_own_cache():
    seconds = {"recompute": 9, "engine cache": 1, "memory": 2, "disk": 3, "unproven": 0.1}
    bursts = [burst(source, 256, each) for source, each in seconds.items()]
    cells = cells_of([*bursts, burst("recompute", 128, 2), burst("memory", 128, 1)], 1)
    conclusion = conclude(cells, DEPLOYMENT, Assumptions(None, 3.6, 10.5))
    assert conclusion.verdict.endswith(
        "4.00 times as fast as today: on average in 1.75 s instead of 7.00 s."
    )
    said = " ".join(conclusion.points.values())
    assert "least gain over today was 1.75x, for 128 tokens" in said
    assert "serve 25% of the prompts that come back, as it would on 4 servers" in said
    assert "rests on 3 requests, of 7 that were measured. That is few" in said
    assert "For 1 the source is not proven" in said
    assert "save 87.5 minutes of server time, or $5.25 at $3.60 an hour" in said
    assert "pays for itself from 2,000 of them an hour" in said


@pytest.mark.parametrize(("reload_s", "engine_hit_share"), [(12, 0.5), (2, 1)])
def test_a_slow_tier_or_an_engine_that_always_hits_would_not_pay(reload_s, engine_hit_share):
    cells = cells_of([burst("recompute", 256, 9), burst("memory", 256, reload_s)], 1)
    conclusion = conclude(cells, DEPLOYMENT, Assumptions(engine_hit_share, 3.6, 10.5))
    assert conclusion.verdict.startswith("kvstore would not pay here")
    assert "pays for itself" not in conclusion.points["Cost"]


def test_the_break_even_length():
    seconds = {"recompute": (1, 4, 16), "memory": (0.5, 1, 2), "disk": (2, 2, 4)}
    seconds["backing"] = (0.5, 3, 17)
    bursts = [
        burst(source, tokens, each)
        for source, row in seconds.items()
        for tokens, each in zip((128, 512, 2048), row, strict=True)
    ]
    assert break_even_of(cells_of(bursts, 1)) == [
        BreakEven("memory", 1, 128, interpolated=False),
        BreakEven("disk", 1, 256, interpolated=True),
        BreakEven("backing", 1, None, interpolated=False),
    ]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ([], "ended before the answer did"),
        (['{"error": {"message": "out of memory"}}'], "out of memory"),
        (["<html>"], "JSONDecodeError"),
    ],
)
def test_a_broken_stream_is_no_answer(shard, ending, cause):
    with stand_in_engine(shard.address) as engine:
        engine.ending = ending
        with pytest.raises(EndpointError, match=cause):
            Endpoint(engine.url).generate(prompt=[1], max_tokens=3)


def test_energy_is_dcgms_counter_less_idling(monkeypatch):
    """A GPU in two MIG slices that idles at 50 W, on a clock that moves a second at each scrape."""

    class Gpu:
        now_s, work_joules, idle_watts = 0, 0, 50

        def monotonic(self):
            return self.now_s

        def sleep(self, seconds):
            pass

        def collect(self):
            self.now_s += 1
            name, labels = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", ["UUID", "GPU_I_ID", "modelName"]
            family = CounterMetricFamily(name, "", labels=labels)
            for part in "12":
                joules = self.idle_watts * self.now_s + self.work_joules
                family.add_metric(["GPU-1", part, "H100"], 1000 * joules)
            yield family

    monkeypatch.setattr(energy, "time", gpu := Gpu())
    (registry := CollectorRegistry()).register(gpu)
    server, _ = start_http_server(0, "127.0.0.1", registry)
    try:
        meter = energy.Dcgm([f"http://127.0.0.1:{server.server_port}/metrics"])
        assert re.search(r"1 GPU\(s\) \(H100\), less their idle 50 W", meter.method)
        meter.start()
        gpu.work_joules += 700
        assert meter.joules(1) == 700
        gpu.idle_watts = 0
        with pytest.raises(LocalError, match="stood still"):
            meter.start()
    finally:
        server.shutdown()
        server.server_close()

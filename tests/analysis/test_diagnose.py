"""The rules on made-up metrics, and the sources. tests/vllm_servers provokes the real causes."""

import json
from base64 import b64encode
from dataclasses import replace

import pytest
from click.testing import CliRunner

from exporters import GIB, card, dcgm_4_8, dcgm_4_9, page, serving
from kvstore.analysis.diagnose import names as m
from kvstore.analysis.diagnose import sources
from kvstore.analysis.diagnose.remedies import KINDS
from kvstore.analysis.diagnose.report import diagnose, print_report
from kvstore.analysis.diagnose.series import Series, Target, Window
from kvstore.analysis.diagnose.sources import Scraper
from kvstore.cli import main
from kvstore_loadtest.redis_server import free_address

TIMES = range(0, 101, 10)


def series(target, name, values, **labels):
    """A number is a gauge's level."""
    values = values if isinstance(values, list) else [values] * len(TIMES)
    points = {at: value for at, value in zip(TIMES, values, strict=True) if value is not None}
    return Series(Target(target, f"{target}:80"), name, labels, points)


def rising(by):
    return [1000 + by * at / 100 for at in TIMES]


def replica(name="a", *, running=4, queue=0, usage=0.3, requests=100, request_s=None, **counts):
    """By default it is busy, and has most of its prompts in its own cache."""
    counts = {"computed": 10_000, "own": 90_000, "generated": 1000, "preemptions": 0} | counts
    if request_s is None:
        request_s = 100 * (running + queue)
    gauges = {m.RUNNING: running, m.WAITING: queue, m.KV_USAGE: usage}
    counters = {m.REQUESTS: requests, m.REQUEST_S: request_s, m.DECODE_S: request_s}
    counters |= {m.PREEMPTIONS: counts["preemptions"], m.GENERATED_TOKENS: counts["generated"]}
    model = {"model_name": counts.get("model", "qwen")}
    return [
        *(series(name, metric, level, **model) for metric, level in gauges.items()),
        *(series(name, metric, rising(by)) for metric, by in counters.items()),
        series(name, m.PROMPT_TOKENS, rising(counts["computed"]), source="local_compute"),
        series(name, m.PROMPT_TOKENS, rising(counts["own"]), source="local_cache_hit"),
    ]


def connector(lost_s=0, **fallbacks):
    return [
        series("a", m.HIT_TOKENS, 0),
        series("a", m.TIME_LOST, rising(lost_s)),
        *(series("a", m.FALLBACKS, rising(n), cause=cause) for cause, n in fallbacks.items()),
    ]


def account(target="a", **tokens):
    causes = ({"new": 500, "engine": 300} | tokens).items()
    by_cause = (series(target, m.TOKENS_BY_CAUSE, rising(n), cause=cause) for cause, n in causes)
    return [series(target, m.HIT_TOKENS, 0), *by_cause]


def shard(written_gib=0, evicted=0, disk_gib=0):
    disk = [series("shard", m.LOWER_CAPACITY, disk_gib * GIB, tier="disk")]
    return [
        series("shard", m.CAPACITY, GIB),
        series("shard", m.WRITTEN, rising(written_gib * GIB)),
        series("shard", m.EVICTED, rising(evicted)),
        *(disk if disk_gib else []),
    ]


def gpu(index=0, pod=None, names=dcgm_4_9, at="exporter", labels=(), **readings):
    labels = card(index, **dict(labels)) | ({"pod": pod} if pod else {})
    return [series(at, name, value, **labels) for name, value in names(**readings).items()]


def report_on(*groups):
    return diagnose(Window([each for group in groups for each in group], []))


def kinds(report):
    return [finding.kind for check in report.checks for finding in check.findings]


WORKING = {"active": 0.9, "tensor": 0.5, "dram": 0.4}
IDLE = replica(running=0, requests=0, computed=0, own=0)
COLD = replica(own=0)
MIG = {"GPU_I_ID": "3", "GPU_I_PROFILE": "1g.10gb"}
CASES = {
    "idle_replicas": [IDLE],
    "idle_gpus": [gpu(used_gib=70, active=0.05)],
    "idle_mig": [gpu(pod="notebook", labels=MIG)],
    "kv_pressure": [replica(preemptions=5)],
    "kv_pressure with no preemption": [replica(queue=9, usage=0.8)],
    "uneven_load": [replica(queue=9), replica("b", running=1)],
    "stranded_gpus": [replica(queue=9), gpu()],
    "pcie_between_gpus": [gpu(index, "a", pcie_gb=8, **WORKING) for index in (0, 1)],
    "tier_unreachable": [COLD, connector(unavailable=90)],
    "slow_tier": [COLD, connector(recompute_faster=40), shard()],
    "slow_tier by lost time": [replica(), connector(lost_s=30)],
    "slow_tier by waiting": [
        replica(running=0, queue=1, usage=0),
        [series("a", m.FETCHING, 1, stage="in_progress")],
        gpu(pod="a"),  # which is not idle, then
    ],
    "tier_too_small": [COLD, connector(), shard(written_gib=5, evicted=99)],
    "tier_too_small by the account": [COLD, account(evicted=200), shard()],
    "tier_unreachable by the account": [COLD, account(lost_shard=200), shard()],
    "slow_tier by the account": [COLD, account(late=50, cheaper=50), shard()],
    "blocks_removed": [COLD, account(expired=50, purged=50), shard()],
    "no_checkpoint": [COLD, account(no_checkpoint=200), shard()],
    "without_tier": [COLD, connector(unshared=100)],
    "own_cache_off": [COLD, [series("a", m.CACHE_CONFIG, 1, enable_prefix_caching="False")]],
    "no_tier": [COLD],
    "low_reuse": [COLD, connector()],
    "no_sharing": [COLD, connector(), shard(written_gib=0.5)],
    "no_sharing with a disk": [COLD, connector(), shard(written_gib=5, evicted=99, disk_gib=900)],
    "memory_bound": [replica(), gpu(pod="a", active=0.98, tensor=0.05, dram=0.7)],
}
HEALTHY = {
    "busy": [replica(), replica("b"), gpu(0, "a", **WORKING), gpu(1, "b", **WORKING)],
    "requests that end between samples": [replica(running=0, request_s=60)],
    "a queue with room to spare": [replica(queue=9)],
    "another model has less to do": [replica(queue=9), replica("b", running=1, model="llama")],
    "short prompts with long answers": [replica(own=0, generated=50_000)],
    "a few fallbacks": [replica(), connector(slow=3), shard()],
    "a few evictions": [replica(), account(evicted=50), shard()],
    "NVLink in use": [gpu(index, "a", pcie_gb=8, nvlink_gb=90, **WORKING) for index in (0, 1)],
    "a free GPU": [gpu()],
    "held up on bare metal": [replica(), gpu(at="a", used_gib=70)],
}


@pytest.mark.parametrize("case", CASES)
def test_each_cause_is_named_alone(case, capsys):
    report = report_on(*CASES[case])
    assert kinds(report) == case.split()[:1]
    print_report(report)
    said = " ".join(capsys.readouterr().out.split())
    assert all(text in said for text in KINDS[kinds(report)[0]])


def test_the_cases_cover_every_finding():
    assert {case.split()[0] for case in CASES} == set(KINDS)


@pytest.mark.parametrize("case", HEALTHY)
def test_no_cause_is_made_up(case):
    report = report_on(*HEALTHY[case])
    assert (kinds(report), report.cause) == ([], None)


def test_the_account_of_prompt_tokens_is_summed_over_the_replicas(capsys):
    accounts = account(disk=350, purged=0), account("b", lost_shard=50)
    print_report(report_on(replica(), replica("b"), *accounts))
    said = " ".join(capsys.readouterr().out.split())
    assert "Prompt tokens that hit, by where: 30.0% engine, 17.5% disk." in said
    assert "Prompt tokens that missed, by why: 50.0% new, 2.5% lost shard." in said


def test_what_lacks_metrics_is_not_ruled_out():
    assert {check.verdict for check in report_on(*HEALTHY["busy"]).checks} == {"not found"}
    verdicts = [check.verdict for check in report_on(replica()).checks]
    assert verdicts == ["not found", "not found", "cannot tell", "not found", "cannot tell"]


def test_causes_come_in_order_and_idleness_stays_apart_from_waste():
    wasteful = replica("b", own=0, queue=9, preemptions=9), gpu(pod="b", active=1, dram=0.8)
    alone, report = report_on(*wasteful), report_on(IDLE, *wasteful)
    expected = ["idle_replicas", "kv_pressure", "uneven_load", "no_tier", "memory_bound"]
    assert (kinds(report), report.cause, alone.cause) == (expected, "idle", "kv_memory")
    assert (alone.fleet.replica_idle_share, report.fleet.replica_idle_share) == (0, 0.5)
    assert report.workload == alone.workload


def test_a_burst_is_not_taken_for_steady_work():
    burst = replica(running=[0] * 10 + [50], request_s=450)
    assert report_on(burst).fleet.replica_idle_share == pytest.approx(0.91, abs=0.01)


def test_both_generations_of_dcgm_names_read_alike():
    readings = WORKING | {"used_gib": 70, "pcie_gb": 2, "nvlink_gb": 90}
    old, new = (gpu(names=names, **readings) for names in (dcgm_4_8, dcgm_4_9))
    [seen] = report_on(old).figures.gpus
    assert [seen] == report_on(new).figures.gpus
    assert (seen.memory_used_bytes, seen.nvlink_bytes_per_s) == (70 * GIB, 90e9)
    for every in old, new:
        unprofiled = report_on([each for each in every if "_PROF_" not in each.name])
        assert unprofiled.fleet.gpu_inactive_share == pytest.approx(0.1)
        assert unprofiled.checks[-1].verdict == "cannot tell"


def test_a_card_that_pods_share_counts_once():
    parts = {None: 60, "one": 60, "two": 0, "three": 0, "four": 0}
    shared = [
        series("exporter", "DCGM_FI_DEV_GPU_UTIL", percent, **card(0, pod=pod or ""))
        for pod, percent in parts.items()
    ]
    [seen] = report_on(shared).figures.gpus
    assert (seen.active_share, len(seen.owners)) == (pytest.approx(0.6), 4)


def test_a_gpu_is_judged_only_while_it_is_allocated():
    name = "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO"
    free = series("exporter", name, [0] * 10 + [None], **card(0))
    taken = series("exporter", name, [None] * 10 + [0.9], **card(0, pod="job"))
    report = report_on([free, taken])
    assert (kinds(report), report.fleet.gpu_inactive_share) == ([], pytest.approx(0.1))


def test_a_restart_is_noted_and_its_counts_stay_right():
    others = [each for each in replica() if each.name != m.PREEMPTIONS]
    figures = report_on(others, [series("a", m.PREEMPTIONS, [50] * 5 + [1] * 6)]).figures
    assert figures.replicas[0].preemptions == 1
    assert "restarted" in figures.notes[0]


def test_a_replica_that_lacks_a_metric_does_not_pass_for_idle():
    report = report_on([each for each in IDLE if each.name != m.RUNNING])
    assert (report.cause, report.figures.notes) == (None, [f"a is left out: it has no {m.RUNNING}"])


def run(*arguments):
    return CliRunner().invoke(main, ["diagnose", *arguments], catch_exceptions=False)


def test_endpoints_as_people_write_them_and_one_that_is_down():
    text = page(dcgm_4_8(used_gib=70), card(0))
    untidy = "\ufeff" + page(dcgm_4_9(), card(1)).replace("\n", "\r\n\r\n")
    with serving({"/metrics": text, "/other": untidy}) as server:
        at, down = server.address, str(free_address())
        same = [at, f" HTTP://{at}/ ", f"http://{at}/v1", f"{at}/metrics"]
        done = run(*same, f"{at}/other", down, "--window", "0.01", "--json")
    report = json.loads(done.stdout)
    assert report["cause"] == "idle"
    assert (report["fleet"]["allocated_gpus"], report["fleet"]["unallocated_gpus"]) == (1, 1)
    [note] = report["figures"]["notes"]
    assert down in note
    assert "refused" in note


def test_a_hostile_label_stays_text():
    with serving({"/metrics": page(dcgm_4_9(), card(0, pod="[/b]:fire:\x1b]0;x\x07"))}) as server:
        said = run(server.address, "--window", "0.01").stdout
    assert r"[/b]:fire:\x1b]0;x\x07" in said
    assert "\x1b" not in said


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "either endpoints"),
        (["{}", "--prometheus", "{}"], "either endpoints"),
        (["ftp://{}"], "is not HOST:PORT"),
        (["{}/none"], "answers 404"),
        (["{}/html"], "name it with --prometheus"),
        (["{}/broken"], "not in Prometheus's format"),
        (["{}", "--window", "2h"], "over the 3600 s"),
        (["{}"] * 257, "over the limit of 256"),
        (["--prometheus", "{}/html"], "does not answer as Prometheus's API does"),
        (["--prometheus", "{}", "--window", "32d"], "over the 2678400 s"),
        (["--prometheus", "{}", "--prometheus-token", "a\nb"], "one line of ASCII"),
    ],
)
def test_mistakes_are_named(arguments, said):
    pages = {"/html": "<p>", "/html/api/v1/query": "<p>", "/broken": m.RUNNING + "{a=1} x"}
    with serving(pages) as server:
        done = run(*(each.format(server.address) for each in arguments))
    assert done.exit_code
    assert said in done.output


def test_an_answer_has_a_bound(monkeypatch):
    monkeypatch.setitem(sources._SCRAPE, "most_bytes", 1 << 20)
    with serving({"/metrics": "#" * (1 << 20) + "\n"}) as server:
        assert "over the limit of 1 MiB" in run(server.address).output


def test_secrets_are_sent_and_never_shown():
    with serving({}) as server:
        said = run(f"http://me:s%40cret@{server.address}").output
        said += run("--prometheus", server.address, "--prometheus-token", "s@cret\n").output
    assert server.sent == [f"Basic {b64encode(b'me:s@cret').decode()}", "Bearer s@cret"]
    assert "cret" not in said


def test_an_impossible_sample_is_left_out():
    spiking = [
        replace(each, points=each.points | {TIMES[1]: 500.0}) if "UTIL" in each.name else each
        for each in gpu(used_gib=70, active=0.05)
    ]
    assert kinds(report_on(spiking)) == ["idle_gpus"]


def test_a_negative_sample_is_left_out(monkeypatch):
    pages = iter(f"{m.RUNNING} {count}\n".encode() for count in (2, -2, 3))
    monkeypatch.setattr("kvstore.analysis.diagnose.sources._get", lambda *_, **__: next(pages))
    scraper = Scraper(["127.0.0.1:1"])
    for _ in range(3):
        scraper.scrape()
    assert [list(each.points.values()) for each in scraper.window().series] == [[2, 3]]


def test_an_older_vllms_name_for_its_cache_usage_is_read():
    older = [
        replace(each, name="vllm:gpu_cache_usage_perc") if each.name == m.KV_USAGE else each
        for each in replica(queue=9, usage=0.8)
    ]
    assert kinds(report_on(older)) == ["kv_pressure"]

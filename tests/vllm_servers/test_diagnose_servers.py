"""Each cause provoked in a real server with a real shard, and named from their real metrics."""

import itertools
import json
import random
import re
import shutil
import time
from contextlib import closing, contextmanager
from math import inf
from pathlib import Path
from types import SimpleNamespace

import pytest
import urllib3

from exporters import card, dcgm_4_8, dcgm_4_9, page, serving
from kvstore.analysis.diagnose import names
from kvstore.analysis.diagnose.report import diagnose
from kvstore.analysis.diagnose.sources import Scraper, query_prometheus
from kvstore.cli.top_sample import Sampler
from kvstore.local import child_process
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore_loadtest.redis_server import free_address
from support import command, need, wait_until

PAGE_TOKENS = 128
TOOLS = Path(__file__).parents[2] / ".venv/operations/bin"
PROMETHEUS = shutil.which("prometheus", path=TOOLS) or shutil.which("prometheus")
pytestmark = pytest.mark.timeout(900)
seeds = itertools.count()


def endpoints(site):
    site.server.wait_until_ready()
    return [site.server.url, re.search(r"http://\S+/metrics", site.shard.banner)[0]]


@pytest.fixture(scope="module")
def prometheus(site, tmp_path_factory):
    """It labels its targets as in Kubernetes. One exporter's own labels are kept, and one's not."""
    need(PROMETHEUS, "prometheus")
    folder, address = tmp_path_factory.mktemp("prometheus"), free_address()
    owner = {"namespace": "serving", "pod": "vllm-0"}
    working = dcgm_4_9(active=0.9, tensor=0.5, dram=0.4)
    pages = {
        "/a": page(working, card(0, "a", **owner)) + page(dcgm_4_9(), card(1, "a")),
        "/b": page(dcgm_4_8(), card(0, "b", namespace="lab", pod="notebook")),
    }
    pages["/b"] += page(dcgm_4_8(), card(1, "b"))

    def job(name, url, labels, **more):
        url = urllib3.util.parse_url(url)
        targets = [{"targets": [url.netloc], "labels": labels}]
        path = url.path or "/metrics"
        return {"job_name": name, "metrics_path": path, "static_configs": targets, **more}

    with serving(pages) as dcgm:
        jobs = [
            job("vllm", site.server.url, owner),
            job("kvstore", re.search(r"http://\S+/metrics", site.shard.banner)[0], {}),
        ]
        for node, honour in ("a", False), ("b", True):
            labels = {"namespace": "gpu-operator", "pod": f"dcgm-{node}"}
            jobs.append(job(node, f"http://{dcgm.address}/{node}", labels, honor_labels=honour))
        # A scrape may take no longer than its interval.
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with child_process([PROMETHEUS, *flags, f"--web.listen-address={address}"], cwd=folder):
            yield f"http://{address}"


@pytest.fixture(scope="module")
def stored(site):
    before = site.server.metric(names.SAVED_TOKENS)
    for prompt in (stored := prompts(3, 7 * PAGE_TOKENS + 1)):
        site.server.complete(prompt)
    wait_until(lambda: site.server.metric(names.SAVED_TOKENS) >= before + 3 * 7 * PAGE_TOKENS)
    return stored


def prompts(count, tokens):
    return [random.Random(next(seeds)).choices(range(3, 200), k=tokens) for _ in range(count)]


@contextmanager
def watching(site, requests):
    """The window holds just the block's requests, however long they take."""
    scraper, seen = Scraper(endpoints(site)), SimpleNamespace()
    wait_until(lambda: not site.server.metric(names.RUNNING))
    before = site.server.metric(names.REQUESTS)
    scraper.scrape()
    yield seen
    wait_until(lambda: site.server.metric(names.REQUESTS) == before + requests)
    scraper.scrape()
    seen.report = diagnose(scraper.window())
    assert not seen.report.figures.notes
    [seen.replica] = seen.report.figures.replicas
    seen.verdicts = {check.cause: check.verdict for check in seen.report.checks}
    waste = [check for check in seen.report.checks if check.scope == "workload"]
    seen.waste = {finding.kind: finding for check in waste for finding in check.findings}


def test_no_sharing_and_an_idle_gpu_through_prometheus(site, prometheus):
    """It comes first, so that Prometheus starts beside the server and has seen nothing else."""

    def scraped_since(since_s):
        fields = {"query": f"count(timestamp(up) > {since_s} and up == 1)"}
        reply = urllib3.request("GET", f"{prometheus}/api/v1/query", fields=fields).json()
        return [each["value"][1] for each in reply["data"]["result"]] == ["4"]

    site.server.wait_until_ready()
    started_s = time.time()
    wait_until(lambda: scraped_since(started_s + 1), 120)
    for prompt in prompts(12, 3 * PAGE_TOKENS + 1):
        site.server.complete(prompt)
    wait_until(lambda: site.server.metric(names.REQUESTS) == 12)
    ended_s = time.time()
    wait_until(lambda: scraped_since(ended_s + 0.5), 120)

    report = diagnose(query_prometheus(prometheus, time.time() - started_s + 1))
    [replica] = report.figures.replicas
    assert (replica.name, report.figures.notes) == ("serving/vllm-0", [])
    assert (replica.requests, replica.computed_tokens) == (12, 12 * (3 * PAGE_TOKENS + 1))
    assert [finding.kind for finding in report.checks[3].findings] == ["no_sharing"]
    assert [gpu.owners for gpu in report.figures.gpus] == [[replica.name], [], ["lab/notebook"], []]

    said = command("diagnose", "--prometheus", prometheus, "--window", "1m").stdout
    assert "First cause: allocated but idle" in said
    assert "allocated to lab/notebook" in " ".join(said.split())


def test_idle(site):
    with watching(site, 0) as seen:
        pass
    assert (seen.report.cause, seen.report.fleet.replica_idle_share) == ("idle", 1)
    assert set(seen.verdicts.values()) == {"found", "cannot tell"}
    assert not seen.waste


def test_every_name_that_it_reads_is_one_that_vllm_or_a_shard_has(site):
    scraper = Scraper(endpoints(site))
    scraper.scrape()
    lacking = set(names.METRICS) - {each.name for each in scraper.window().series}
    # The shard has no lower tier, and vLLM has since renamed one gauge.
    elsewhere = ("kvstore_tier_", "vllm:gpu_cache_usage_perc")
    assert [name for name in lacking if not name.startswith(elsewhere)] == []


def test_no_sharing(site):
    with watching(site, 12) as seen:
        for prompt in prompts(12, 3 * PAGE_TOKENS + 1):
            site.server.complete(prompt)
    assert list(seen.waste) == ["no_sharing"]
    assert "A cache will not help here" in seen.waste["no_sharing"].remedy
    assert seen.replica.computed_tokens == 12 * (3 * PAGE_TOKENS + 1)


def test_kv_pressure(site):
    """Eight prompts of a page fit, and each then needs a second."""
    with watching(site, 8) as seen:
        batch = prompts(8, PAGE_TOKENS - 28)
        site.server.post(
            "/v1/completions", model="model", prompt=batch, max_tokens=100, ignore_eos=True
        )
    # What was preempted reloads, which for this model is slower than recompute.
    assert list(seen.waste) in (["kv_pressure"], ["kv_pressure", "slow_tier"])
    assert seen.replica.preemptions


def test_a_tier_that_hits_is_not_blamed_for_recompute_and_top_values_its_hits(site, stored):
    with watching(site, 6) as seen:
        for prompt in stored * 2:
            site.server.complete(prompt)
    # This model may compute faster than any tier loads.
    assert set(seen.waste) <= {"slow_tier"}
    assert seen.report.workload.prompt_token_shares["loaded"] > 0.5
    assert seen.report.workload.prompt_token_shares_by_cause["memory"] > 0.5
    with closing(Sampler(Address.parse(site.shard.address), Credentials())) as sampler:
        assert all(wait_until(lambda: sampler.sample().time_saved).since_start_s)


def test_a_slow_tier(site, stored):
    site.link.bytes_per_s = 100_000  # a block takes 2.6 s
    try:
        with watching(site, 2) as seen:
            for prompt in stored[:2]:
                site.server.complete(prompt)
    finally:
        site.link.bytes_per_s = inf
    assert "slow_tier" in seen.waste
    assert set(seen.waste) <= {"slow_tier", "tier_unreachable"}
    assert seen.replica.loaded_tokens == 0

    def loads_again():
        before = site.server.metric(names.HIT_TOKENS)
        site.server.complete(stored[2])
        return site.server.metric(names.HIT_TOKENS) > before

    wait_until(loads_again, 120)

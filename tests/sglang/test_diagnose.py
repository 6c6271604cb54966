"""`kvstore diagnose` on what SGLang's own collectors export. The test stands in for the model."""

from types import SimpleNamespace

import pytest
from sglang_rank import publish_options  # first: it makes the rest importable

# isort: split
from prometheus_client import REGISTRY, generate_latest
from sglang.srt.observability import metrics_collector as theirs
from sglang.srt.observability.req_time_stats import RequestStage

from exporters import serving
from kvstore.analysis.diagnose import sglang
from kvstore.analysis.diagnose.report import diagnose
from kvstore.analysis.diagnose.sources import Scraper


@pytest.fixture
def server(model):
    """Two data-parallel groups of two ranks each, with priorities, which all export metrics."""
    options = {"enable_metrics": True, "enable_priority_scheduling": True}
    arguments = publish_options(0, model_path=str(model), served_model_name="qwen", **options)
    before = set(REGISTRY._collector_to_names)
    places = dict.fromkeys(("tp_rank", "pp_rank", "moe_ep_rank", "dp_rank"), 0)
    labels = theirs.tokenizer_metric_labels() | places
    scheduler = theirs.SchedulerMetricsCollector(labels, arguments)
    tokenizer = theirs.TokenizerMetricsCollector(arguments, theirs.tokenizer_metric_labels())
    storage = theirs.StorageMetricsCollector({"storage_backend": "", "tp_rank": 0, "dp_rank": 0})

    def ranks():
        for rank in range(4):
            place = {"tp_rank": rank, "dp_rank": rank // 2}
            scheduler.labels = scheduler.labels | place
            storage.labels = storage.labels | place
            yield scheduler

    with serving(pages := {}) as http:
        scraper = Scraper([http.address])

        def scrape(running=0, queued=0, usage=0.0):
            stats = theirs.SchedulerStats(token_usage=usage)
            stats.num_running_reqs = theirs.QueueCount(running, {1: running})
            stats.num_queue_reqs = theirs.QueueCount(queued, {1: queued})
            for rank in ranks():
                rank.log_stats(stats)
            pages["/metrics"] = generate_latest().decode()
            scraper.scrape()
            return scraper.window()

        yield SimpleNamespace(ranks=ranks, tokenizer=tokenizer, storage=storage, scrape=scrape)
    for collector in set(REGISTRY._collector_to_names) - before:
        REGISTRY.unregister(collector)


def finish(server, requests, **cached):
    """Each has 1,000 prompt tokens and 10 of answer, and takes 8 s."""
    for number in range(requests):
        labels = server.tokenizer.labels | {"priority": "1"}
        server.tokenizer.observe_one_finished_request(
            labels, 1000, 10, sum(cached.values()), 8, False, cached, is_streaming=number % 2
        )


def kinds(report):
    return {finding.kind: finding for check in report.checks for finding in check.findings}


def test_each_figure_counts_once_although_its_series_appears_late_and_on_every_rank(server):
    server.scrape(running=3, queued=1, usage=0.5)
    finish(server, 10, device=100, host=200, storage=400)
    server.storage.labels["storage_backend"] = "dynamic"
    for rank in server.ranks():
        rank.increment_retracted_reqs(2, 0, 0)
        rank.observe_queue_time(5)
        server.storage.log_backuped_tokens(1500)
    rank.observe_per_stage_req_latency(RequestStage.PREFILL_FORWARD.stage_name, 30)
    rank.observe_per_stage_req_latency(RequestStage.REQUEST_PROCESS.stage_name, 1)
    window = server.scrape(running=3, queued=1, usage=0.5)
    assert {each.name for each in window.series} == set(sglang.METRICS)

    report = diagnose(window)
    [replica] = report.figures.replicas
    assert (replica.engine, replica.model, report.figures.notes) == ("sglang", "qwen", [])
    assert (replica.requests, replica.generated_tokens, replica.preemptions) == (10, 100, 4)
    assert (replica.queue, replica.peak_kv_usage, replica.kvstore.saved_tokens) == (2, 0.5, 3000)
    assert report.workload.prompt_token_shares == {"computed": 0.3, "own_cache": 0.3, "loaded": 0.4}
    assert report.workload.time_shares == {"waiting": 1 / 8, "prefill": 3 / 8, "decode": 4 / 8}
    assert "--mem-fraction-static" in kinds(report)["kv_pressure"].remedy


def test_a_server_that_has_had_no_request_is_idle(server):
    server.scrape()
    assert list(kinds(diagnose(server.scrape()))) == ["idle_replicas"]


@pytest.mark.parametrize(("backend", "kind"), [(None, "no_tier"), ("mooncake", "low_reuse")])
def test_recompute_with_and_without_a_storage_backend(server, backend, kind):
    server.scrape(running=1)
    finish(server, 10)
    if backend:
        server.storage.labels["storage_backend"] = backend
        server.storage.log_backuped_tokens(1000)
    assert list(kinds(diagnose(server.scrape(running=1)))) == [kind]

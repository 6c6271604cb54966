"""Each cause provoked in a real server. test_hybrid_models.py has `engine` and `no_checkpoint`."""

import itertools
import json
import random
import signal
import threading
from collections import Counter
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from math import inf
from types import SimpleNamespace

import pytest
import urllib3
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import kvstore
from kvstore.local import await_written, local_shard
from kvstore_loadtest.slow_link import SlowLink
from kvstore_loadtest.vllm.server import MODEL_NAME, connector_flags, vllm_server
from small_models import small_model
from support import KIB, MIB, chain, command, put, status, stop, wait_until

pytestmark = pytest.mark.timeout(900)
STORED, TAIL = 768, 9
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
numbers = itertools.count(1)


def collect_spans(stack, spans):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    http = stack.enter_context(HTTPServer(("127.0.0.1", 0), Collector))
    threading.Thread(target=http.serve_forever, daemon=True).start()
    stack.callback(http.shutdown)
    return f"http://127.0.0.1:{http.server_port}/v1/traces"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server that weighs its loads and traces, and a shard that each test replaces."""
    folder = tmp_path_factory.mktemp("model")
    small_model(hidden_size=64, head_dim=64, max_position_embeddings=1024).save_pretrained(folder)
    with ExitStack() as stack:
        site = SimpleNamespace(spans=[], account=Counter(), stack=stack)
        site.shard = stack.enter_context(local_shard(8 * MIB))
        site.link = stack.enter_context(SlowLink(site.shard.address))
        flags = ["--dtype", "float32", "--enforce-eager", "--skip-tokenizer-init"]
        flags += ["--kv-cache-memory-bytes", str(32 * MIB)]
        flags += ["--otlp-traces-endpoint", collect_spans(stack, site.spans)]
        flags += connector_flags(site.link.address, transport="tcp")
        variables = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
        variables |= {"OTEL_BSP_SCHEDULE_DELAY": "200", "TORCHDYNAMO_DISABLE": "1"}
        site.server = stack.enter_context(vllm_server(str(folder), flags, **variables))
        site.server.wait_until_ready()
        yield site


def restart_shard(site, *flags, recovers=False):
    if site.shard.process.poll() is None:
        stop(site.shard)
    ports = ("--listen", site.shard.address, "--frames-port", str(site.link.frames_port))
    site.shard = site.stack.enter_context(local_shard(8 * MIB, *ports, *flags))
    wait_until(lambda: not recovers or status(site.shard).tiers[0].blocks, 60)
    wait_until(lambda: status(site.shard).pool.replicas, 60)
    # That was the scheduler's client. The worker has another, which a save shows to be back.
    stored(site)


def account(site, seed, salt=None, headers=None, **hints):
    body = {"model": MODEL_NAME, "max_tokens": 1, "cache_salt": salt}
    body["prompt"] = random.Random(seed).choices(range(3, 200), k=STORED + TAIL)
    body["kv_transfer_params"] = {"kvstore_explain": True, **hints}
    url = f"{site.server.url}/v1/completions"
    answer = urllib3.request("POST", url, json=body, headers=headers, timeout=600).json()
    told = answer["kv_transfer_params"]["kvstore_account"]
    assert sum(told.values()) == answer["usage"]["prompt_tokens"]
    site.account.update(told)
    return told


def stored(site, is_probe=True, **hints):
    """Returns the seed of a prompt that was saved whole. A dropped save is tried with another."""

    def counts():
        names = ("saved_tokens", "dropped_saves")
        return [site.server.metric(f"vllm:kvstore_{name}_total") for name in names]

    def try_one():
        seed, (saved, dropped) = next(numbers), counts()
        account(site, seed, f"kvstore-verify.{seed}" if is_probe else None, **hints)
        wait_until(lambda: (now := counts())[0] >= saved + STORED or now[1] > dropped, 60)
        return counts()[1] == dropped and seed

    return wait_until(try_one, 120)


def reloaded(site, seed, **more):
    """A probe loads whatever the speeds are, and saves nothing. A busy host may make it late."""

    def in_time():
        told = account(site, seed, f"kvstore-verify.{seed}.{next(numbers)}", **more)
        return "late" not in told and told

    return wait_until(in_time, 60)


def test_new_memory_expired_evicted_purged_and_lost(site):
    restart_shard(site, "--policy", "lru")
    assert reloaded(site, -1) == {"new": STORED + TAIL}
    first = stored(site)
    assert reloaded(site, first) == {"memory": STORED, "new": TAIL}
    brief = stored(site, kvstore_ttl_s=2)
    wait_until(lambda: reloaded(site, brief) == {"expired": STORED, "new": TAIL})
    with kvstore.connect(site.shard.address, timeout_s=20) as cache:
        assert put(cache, chain("scan", 32), 256 * KIB, model="scan") == 32
    assert reloaded(site, first) == {"evicted": STORED, "new": TAIL}
    last = stored(site)
    assert command("purge", site.shard.address, "--model", MODEL_NAME).returncode == 0
    assert reloaded(site, last) == {"purged": STORED, "new": TAIL}
    stop(site.shard, signal.SIGKILL)
    assert reloaded(site, last) == {"lost_shard": STORED, "new": TAIL}


def test_disk_and_backing(site, tmp_path):
    places = {"disk": f"{tmp_path}/disk:64MiB", "backing": (tmp_path / "backing").as_uri()}
    restart_shard(site, "--disk", places["disk"], "--backing", places["backing"])
    seeds = stored(site), stored(site)
    await_written(site.shard)
    for (tier, place), seed in zip(places.items(), seeds, strict=True):
        restart_shard(site, f"--{tier}", place, recovers=True)
        assert reloaded(site, seed) == {tier: STORED, "new": TAIL}


def test_over_a_slow_link_a_hit_is_cheaper_to_compute_or_is_heard_of_too_late(site):
    restart_shard(site)
    seed = stored(site, is_probe=False)

    def all_count_as(cause):
        return account(site, seed, max_offload_tokens=0) == {cause: STORED, "new": TAIL}

    try:
        site.link.bytes_per_s = 20_000
        wait_until(lambda: all_count_as("cheaper"), 120)
        site.link.bytes_per_s = 1000
        wait_until(lambda: all_count_as("late"), 120)
    finally:
        site.link.bytes_per_s = inf


def test_the_span_the_metrics_and_top_have_the_same_account(site):
    restart_shard(site)
    before, parent = site.account.copy(), {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}
    told = account(site, -2, f"kvstore-verify.{stored(site)}", parent)
    [span] = wait_until(
        lambda: [
            s for s in site.spans if (s.name, s.trace_id.hex()) == ("kvstore.account", TRACE_ID)
        ]
    )
    prefix = "kvstore.tokens."
    tokens = {a.key: a.value.int_value for a in span.attributes if a.key.startswith(prefix)}
    assert tokens == {prefix + cause: count for cause, count in told.items()}

    def counted(cause):
        return site.server.metric("vllm:kvstore_prompt_tokens_total", cause=cause.label)

    wait_until(
        lambda: all(counted(each) == site.account[each.label] for each in kvstore.TokenCause)
    )
    assert site.account.total() == site.server.metric("vllm:prompt_tokens_total")

    def in_top():
        done = command("top", site.shard.address, "--json", "--interval", "0.01")
        return Counter(json.loads(done.stdout)["tokens_by_cause"])

    # Prompts from just before the restart may have reached the new shard too.
    wait_until(lambda: site.account - before <= in_top() <= site.account)

"""`kvstore route` with a real shard, in front of stand-ins for vLLM."""

import json
import re
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from http.client import IncompleteRead

import pytest

from kvstore.local import child_process
from kvstore_router.proxy import relay, replica, scoring, server
from routing import SYSTEM, WHOLE_ANSWER, Caller, FakeVllm, Site
from support import KIB, KVSTORE, MIB, command, freeze, wait_until

pytestmark = pytest.mark.usefixtures("patient")


def test_a_prompt_goes_where_its_prefix_is_unless_the_queue_there_costs_more(site, pair):
    a, b, proxy = pair
    site.hold(b, SYSTEM, salt="s")
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Hi"}]
    assert proxy.who_answers(SYSTEM + "Hi") == proxy.who_answers(messages=chat, tools=[]) == a.name
    assert proxy.who_answers(list(SYSTEM.encode())) == proxy.who_answers([SYSTEM, "x"]) == a.name
    assert proxy.who_answers(SYSTEM, cache_salt="s") == b.name
    asked = {"model": "model", "messages": chat, "tools": []}
    assert (asked | {"add_generation_prompt": True}, "Bearer key") in a.tokenized + b.tokenized
    assert (asked | {"stream": True}, "Bearer key") in a.requests

    site.pace(a, queued_tokens=1000)
    assert proxy.who_answers(SYSTEM) == a.name
    site.save(SYSTEM)
    assert proxy.who_answers(SYSTEM) == b.name
    assert proxy.metric("unscored_total") == 0


def test_a_prompt_leaves_a_replica_that_is_much_slower_and_not_one_that_only_seems_so(site, pair):
    a, b, proxy = pair
    site.save(SYSTEM)
    for slowness, expected in ((1.5, a), (5, b)):
        site.pace(a, slowness=slowness)
        assert proxy.who_answers(SYSTEM + "why? " * 200) == expected.name


@pytest.mark.parametrize(
    ("step", "saved", "on_b"), [("queued", True, 4), ("decoding", True, 4), ("decoding", False, 2)]
)
def test_a_hot_system_prompt_spreads_before_any_report_says_that_its_holder_is_busy(
    site, pair, step, saved, on_b
):
    a, b, proxy = pair
    if saved:
        site.save(SYSTEM)
    a.holds = b.holds = {step}
    for number in range(12):
        connection = proxy.send(f"{SYSTEM}Question {number:02}: {'why? ' * 10}")
        if step == "decoding":
            connection.getresponse().readline()
        wait_until(lambda: len(a.requests + b.requests) > number)  # noqa: B023
    a.holds.clear()
    assert on_b <= len(b.requests) <= len(a.requests)


def test_an_adapter_or_an_image_is_routed_from_memory_and_not_by_the_base_models_keys(site, pair):
    a, b, proxy = pair
    a.adapters = b.adapters = ["tuned"]
    assert [proxy.who_answers(SYSTEM + end, model="tuned") for end in "12"] == [b.name] * 2
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chat = [{"role": "user", "content": [image, {"type": "text", "text": SYSTEM}]}]
    assert [proxy.who_answers(messages=chat * turns) for turns in (1, 2)] == [a.name] * 2
    assert not a.tokenized + b.tokenized
    assert proxy.metric("unscored_total", cause="untokenized") == 4


def test_conversations_keep_their_replicas_while_the_tier_is_frozen_and_dead(shard, monkeypatch):
    with ExitStack() as stack:
        site = Site(stack, shard)
        proxy = site.start_proxy(*map(site.start_vllm, "ab"))
        homes = {text: proxy.who_answers(text) for text in (SYSTEM, SYSTEM.upper())}
        assert len(set(homes.values())) == 2
        monkeypatch.setattr(scoring, "SCORE_S", 0.02)
        freeze(shard.process)
        for _ in range(2):
            for text, home in list(homes.items()) * 2:
                assert [proxy.who_answers(text + end) for end in "123"] == [home] * 3
            shard.process.kill()
            shard.process.wait()
        assert proxy.metric("unscored_total") == 24


def test_a_replica_that_dies_before_the_first_token_costs_no_request_and_may_return(site, pair):
    a, b, proxy = pair
    a.holds = {"queued"}
    waiting = proxy.send(SYSTEM)
    wait_until(lambda: a.requests)
    a.close()
    reply = waiting.getresponse()
    assert (reply.headers["X-From"], reply.read()) == (b.name, WHOLE_ANSWER)
    assert proxy.who_answers(SYSTEM) == proxy.call("GET", "/version").headers["X-From"] == b.name

    b.close()
    wait_until(lambda: proxy.get("/health")[0] == 503)
    refused = proxy.send(SYSTEM).getresponse()
    assert (refused.status, json.load(refused)["error"]["type"]) == (503, "server_error")
    with closing(FakeVllm("reborn", a.server_port)):
        wait_until(lambda: proxy.get("/health")[0] == 200)
        assert proxy.who_answers(SYSTEM) == "reborn"


def test_a_frozen_replica_loses_its_requests_to_another(pair, monkeypatch):
    a, b, proxy = pair
    a.holds = {"queued"}
    waiting = proxy.send(SYSTEM)
    wait_until(lambda: a.requests)
    monkeypatch.setattr(replica, "PROBE_S", 0.5)
    monkeypatch.setattr(replica, "SILENT_PROBES", 2)
    a.holds.add("probe")
    assert waiting.getresponse().headers["X-From"] == b.name


def test_a_death_during_the_answer_is_an_error_and_not_a_short_answer(pair):
    a, b, proxy = pair
    a.holds = {"decoding"}
    reply = proxy.send(SYSTEM).getresponse()
    assert reply.readline() == b"data: first\n"
    a.close()
    with pytest.raises(IncompleteRead) as cut:
        reply.read()
    assert b'data: {"error"' in cut.value.partial
    assert not b.requests


def test_a_servers_error_is_tried_elsewhere_three_times_and_a_callers_is_not(site):
    fleet = list(map(site.start_vllm, "abcd"))
    proxy = site.start_proxy(*fleet)
    for status, attempts in ((400, 1), (500, 3)):
        for vllm in fleet:
            vllm.status, vllm.requests = status, []
        assert proxy.send(SYSTEM).getresponse().status == status
        assert Counter(len(vllm.requests) for vllm in fleet)[1] == attempts
    assert proxy.metric("up") == 4


@pytest.mark.parametrize("step", ["queued", "decoding"])
def test_a_client_that_hangs_up_frees_its_replica(pair, step):
    a, b, proxy = pair
    a.holds = {step}
    connection = proxy.send(SYSTEM)
    wait_until(lambda: a.requests)
    if step == "decoding":
        connection.getresponse().readline()
    connection.close()
    wait_until(lambda: a.hang_ups == [step])
    wait_until(lambda: proxy.metric("attempts_total", outcome="abandoned") == 1)
    assert (proxy.metric("in_flight"), proxy.metric("up"), b.requests) == (0, 2, [])


def test_a_client_that_stops_reading_frees_its_replica(pair, monkeypatch):
    a, _, proxy = pair
    monkeypatch.setattr(relay, "_STALLED_CLIENT_S", 0.1)
    a.padding = " " * 32 * MIB
    proxy.send(SYSTEM, stream=False)
    wait_until(lambda: proxy.metric("attempts_total", outcome="abandoned") == 1)
    assert (proxy.metric("in_flight"), proxy.metric("up")) == (0, 2)


def test_prefill_and_decode_apart(site):
    prefiller, decoder = map(site.start_vllm, ("prefiller", "decoder"))
    proxy = site.start_proxy(decoder, prefillers=[prefiller])
    limits = {"max_completion_tokens": 50, "min_tokens": 5, "stream_options": {}}
    assert proxy.who_answers(SYSTEM, **limits) == decoder.name
    asked = {"model": "model", "prompt": SYSTEM}
    first = {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
    second = {"stream": True, "kv_transfer_params": {"do_remote_prefill": True}}
    assert prefiller.requests == [(asked | first, "Bearer key")]
    assert decoder.requests == [(asked | limits | second, "Bearer key")]

    site.hold(decoder, SYSTEM)
    proxy.who_answers(SYSTEM + "?")  # leaves no whole block to hand over
    prefiller.holds = {"queued"}
    waiting = proxy.send(SYSTEM.upper())
    wait_until(lambda: len(prefiller.requests) == 2)
    prefiller.close()
    assert waiting.getresponse().read() == WHOLE_ANSWER
    assert ["kv_transfer_params" in body for body, _ in decoder.requests] == [True, False, False]


def test_what_is_past_a_bound_is_refused_and_leaves_nothing_behind(pair, monkeypatch):
    a, _, proxy = pair

    def status(body, **headers):
        (connection := proxy.connect()).request("POST", "/v1/completions", body, headers)
        return json.load(connection.getresponse())["error"]["code"]

    for body in (b"", b"[]", b"\xff", b'{"prompt": ' + b"[" * 100_000):
        assert status(body) == 400
    assert status(b"", **{"Content-Length": str(33 * MIB)}) == 413
    with monkeypatch.context() as patch:
        patch.setattr(server, "UPLOAD_S", 0.05)
        assert status(b"{", **{"Content-Length": "2"}) == 408
    monkeypatch.setattr(server, "MAX_BODY_BYTES", 5 * KIB)
    assert status(iter([b" " * 6 * KIB])) == 413

    for bound, value in (("MAX_REQUESTS", 1), ("MAX_HELD_BYTES", 6 * KIB)):
        with monkeypatch.context() as patch:
            patch.setattr(server, bound, value)
            a.holds = {"decoding"}
            first = proxy.send(SYSTEM).getresponse()
            assert proxy.send(SYSTEM).getresponse().status == 503
            a.holds.clear()
            assert first.read() == WHOLE_ANSWER
            assert proxy.who_answers(SYSTEM) == a.name


def test_a_body_that_routing_cannot_read_is_left_for_vllm_to_judge(pair):
    proxy = pair[-1]
    for odd in ([-1], [1 << 40], [[]], [1.5], {"a": 1}, "\ud800"):
        proxy.who_answers(odd)
    proxy.who_answers(SYSTEM, cache_salt="\ud800")
    proxy.who_answers(SYSTEM, model=["model"], cache_salt=7)
    proxy.who_answers(messages=[None, {"content": [{"type": []}, 3]}])


def test_the_command_finishes_its_answers_before_it_stops(site, shared_shard):
    vllm = site.start_vllm("a")
    flags = ["--replica", f"{vllm.url}/v1/", "--tier", shared_shard.address]
    route = [*KVSTORE, "route", *flags, "--listen", "127.0.0.1:0"]
    with child_process(route, stdout=subprocess.PIPE) as process:
        port = int(re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())[1])
        vllm.holds = {"decoding"}
        reply = Caller(port, site.stack).send(SYSTEM).getresponse()
        process.send_signal(signal.SIGTERM)

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port))

        wait_until(is_closed)
        vllm.holds.clear()
        assert (reply.read(), process.wait(60)) == (WHOLE_ANSWER, 0)

    taken = command("route", *flags, "--listen", f"127.0.0.1:{vllm.server_port}")
    assert "address already in use" in taken.stderr
    assert "not a server's URL" in command("route", "--replica", "localhost:8001").stderr


def test_the_command_line_starts_without_the_routers_libraries():
    script = "import sys, kvstore.cli; assert not {'aiohttp', 'msgspec', 'zmq'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


EPHEMERAL = {"type": "ephemeral"}


def said(text, **more):
    return [{"role": "user", "content": [{"type": "text", "text": text, **more}]}]


@pytest.mark.parametrize(
    ("fields", "params", "ignored"),
    [
        ({"prompt": "a", "prompt_cache_retention": "24h"}, {"kvstore_retain_s": 86_400}, 0),
        ({"prompt": "a", "prompt_cache_retention": "in_memory"}, None, 0),
        ({"prompt": "a", "prompt_cache_retention": ["24h"], "prompt_cache_key": 5}, None, 2),
        ({"messages": said("a", cache_control=EPHEMERAL)}, {"kvstore_retain_s": 300}, 0),
        (
            {"messages": said("a"), "tools": [{"cache_control": EPHEMERAL | {"ttl": "1h"}}]},
            {"kvstore_retain_s": 3600},
            0,
        ),
        ({"messages": said("a", cache_control=EPHEMERAL | {"ttl": "1y"})}, None, 1),
        (
            {"prompt": "a", "cache_control": EPHEMERAL, "kv_transfer_params": {"kvstore_ttl_s": 9}},
            {"kvstore_retain_s": 300, "kvstore_ttl_s": 9},
            0,
        ),
    ],
)
def test_the_caching_fields_of_other_apis_are_translated(site, fields, params, ignored):
    proxy = site.start_proxy(vllm := site.start_vllm("a"))
    proxy.who_answers(path="/v1/messages" if "messages" in fields else None, **fields)
    assert vllm.requests[0][0].get("kv_transfer_params") == params
    assert proxy.metric("ignored_hints_total") == ignored


def test_a_prompt_cache_key_names_the_session_whatever_its_text(site):
    proxy = site.start_proxy(vllm := site.start_vllm("a"))
    for key in ("é\r\nX-Evil: 1", "other", "é\r\nX-Evil: 1", None):
        proxy.who_answers("a", prompt_cache_key=key)
    first, other, again, none = vllm.sessions
    assert (first == again != other, first.isalnum(), none) == (True, True, None)


def test_a_callers_retention_reaches_both_sides_of_a_hand_over(site):
    prefiller, decoder = site.start_vllm("prefill"), site.start_vllm("decode")
    proxy = site.start_proxy(decoder, prefillers=[prefiller])
    proxy.who_answers(SYSTEM, kv_transfer_params={"max_offload_tokens": 0})
    assert [each.requests[0][0]["kv_transfer_params"] for each in (prefiller, decoder)] == [
        {"max_offload_tokens": 0, "do_remote_decode": True},
        {"max_offload_tokens": 0, "do_remote_prefill": True},
    ]

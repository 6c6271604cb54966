"""`kvstore route` as its replicas come, go, sleep and wake, and serve different models."""

import json
import socket
from http.client import IncompleteRead

import pytest

from kvstore_router.proxy import catalog, discovery, replica, server
from routing import EARLY_EVENTS, FIRST_EVENT, SYSTEM, WHOLE_ANSWER
from support import command, wait_until

pytestmark = pytest.mark.usefixtures("patient")


@pytest.fixture
def records(monkeypatch):
    """The addresses of each name that ends in .test, or the resolver's error number."""
    records, resolve = {}, socket.getaddrinfo

    def getaddrinfo(host, *arguments):
        if not host.endswith(".test"):
            return resolve(host, *arguments)
        if isinstance(found := records[host], int):
            raise socket.gaierror(found, "from the test's resolver")
        return [record for ip in found for record in resolve(ip, *arguments)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return records


def test_replicas_follow_a_name_and_one_that_leaves_finishes_its_answers(site, records):
    a = site.start_vllm("a")
    b = site.start_vllm("b", host="127.0.0.2", port=a.server_port)
    records["vllm.test"] = socket.EAI_NONAME
    proxy = site.start_proxy(f"dns://vllm.test:{a.server_port}")
    assert proxy.get("/health")[0] == proxy.send(SYSTEM).getresponse().status == 503

    records["vllm.test"] = ["127.0.0.1", "::1"]
    wait_until(lambda: proxy.metric("up") == 1)
    a.holds = {"decoding"}
    begun = proxy.send(SYSTEM).getresponse()
    records["vllm.test"] = ["127.0.0.2"]
    wait_until(lambda: proxy.metric("up", replica=b.url) == 1)
    assert proxy.who_answers(SYSTEM) == b.name
    assert proxy.metric("in_flight", replica=a.url) == 1
    a.holds.clear()
    assert begun.read() == WHOLE_ANSWER
    wait_until(lambda: a.url not in proxy.get("/metrics")[1])

    records["vllm.test"] = socket.EAI_AGAIN
    wait_until(lambda: proxy.metric("discovery_failures_total") >= 2)
    assert proxy.who_answers(SYSTEM) == b.name


def test_a_request_on_a_pod_that_vanished_goes_to_one_that_came_later(site, records, monkeypatch):
    a = site.start_vllm("a")
    b = site.start_vllm("b", host="127.0.0.2", port=a.server_port)
    records["vllm.test"] = ["127.0.0.1"]
    proxy = site.start_proxy(f"dns://vllm.test:{a.server_port}")
    a.holds = {"queued"}
    waiting = proxy.send(SYSTEM)
    wait_until(lambda: a.requests)
    records["vllm.test"] = ["127.0.0.2"]
    wait_until(lambda: proxy.metric("up", replica=b.url) == 1)
    monkeypatch.setattr(replica, "PROBE_S", 0.5)
    monkeypatch.setattr(replica, "SILENT_PROBES", 4)
    a.holds.add("probe")
    assert waiting.getresponse().headers["X-From"] == b.name


def test_a_request_outlasts_many_replicas_that_stopped_since_their_last_probe(site, monkeypatch):
    monkeypatch.setattr(replica, "PROBE_EVERY_S", 3600)
    monkeypatch.setattr(server, "_REUSE_CONNECTION_S", 0)
    *stopped, last = fleet = list(map(site.start_vllm, "abcde"))
    for vllm in stopped:
        site.hold(vllm, SYSTEM)
    proxy = site.start_proxy(*fleet)
    proxy.who_answers(SYSTEM)
    for vllm in stopped:
        vllm.close()
    assert proxy.who_answers(list(SYSTEM.encode())) == last.name
    assert proxy.metric("attempts_total", outcome="failed") == 4


def test_a_server_that_two_sources_name_counts_once_and_prefillers_are_found_too(site, records):
    decoder, prefiller = map(site.start_vllm, "ab")
    records["vllm.test"] = ["127.0.0.1"]
    sources = [f"dns://vllm.test:{each.server_port}" for each in (decoder, prefiller)]
    proxy = site.start_proxy(decoder, sources[0], prefillers=[sources[1]])
    assert json.loads(proxy.get("/health")[1]) == {"replicas_up": 1}
    assert (proxy.who_answers(SYSTEM), len(prefiller.requests)) == (decoder.name, 1)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "--replica, or find them with --discover"),
        (["--discover", "http://vllm:8000"], "is not dns://HOST:PORT or kubernetes://"),
    ],
)
def test_the_command_says_what_a_source_is(flags, complaint):
    assert complaint in command("route", *flags).stderr


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("dns://vllm", "is not HOST:PORT"),
        ("dns://a..b:80", "is not HOST:PORT"),
        ("dns://vllm:0", "from 1 to 65535"),
        ("kubernetes://vllm", "is neither"),
        ("kubernetes://tier/../secrets", "is neither"),
        ("kubernetes://tier/vllm,a=b", "is neither"),
        ("kubernetes://tier/vllm:70000", "from 1 to 65535"),
        ("kubernetes://tier/vllm", "works only in a pod"),
    ],
)
def test_a_bad_source_is_refused(source, complaint, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ValueError, match=complaint):
        discovery.source_of(source)


def test_a_sleeping_replica_gets_no_request_until_it_wakes(pair):
    a, b, proxy = pair
    a.asleep = True
    wait_until(lambda: proxy.metric("asleep") == 1)
    assert (proxy.who_answers(SYSTEM), a.requests) == (b.name, [])
    b.asleep = True
    wait_until(lambda: proxy.metric("asleep") == 2)
    assert proxy.get("/health")[0] == proxy.send(SYSTEM).getresponse().status == 503
    a.asleep = False
    wait_until(lambda: proxy.metric("up") == 1)
    assert proxy.who_answers(SYSTEM) == a.name


@pytest.mark.parametrize(
    ("path", "fields", "answer"),
    [
        ("/v1/completions", {"prompt": SYSTEM}, WHOLE_ANSWER),
        ("/v1/responses", {"input": SYSTEM}, EARLY_EVENTS + FIRST_EVENT + WHOLE_ANSWER),
    ],
    ids=["completions", "responses"],
)
def test_a_request_that_reached_a_replica_as_it_fell_asleep_moves(pair, path, fields, answer):
    a, b, proxy = pair
    a.holds = {"queued"}
    waiting = proxy.send(path=path, **fields)
    wait_until(lambda: a.requests)
    a.asleep = True
    reply = waiting.getresponse()
    assert (reply.headers["X-Kvstore-Replica"], reply.read()) == (b.url, answer)
    wait_until(lambda: a.hang_ups == ["queued"])


def test_a_begun_answer_may_end_on_a_sleeping_replica_but_may_not_hang(pair, monkeypatch):
    a, _, proxy = pair
    a.holds = {"decoding"}
    ending = proxy.send(SYSTEM).getresponse()
    a.asleep = True
    wait_until(lambda: proxy.metric("asleep") == 1)
    a.holds.clear()
    assert ending.read() == WHOLE_ANSWER

    a.asleep, a.holds = False, {"decoding"}
    wait_until(lambda: proxy.metric("up") == 2)
    frozen = proxy.send(path="/v1/messages", messages=[{"content": SYSTEM}]).getresponse()
    monkeypatch.setattr(replica, "ASLEEP_SILENCE_S", 0.0)
    a.asleep = True
    with pytest.raises(IncompleteRead) as cut:
        frozen.read()
    assert b'event: error\ndata: {"error"' in cut.value.partial


def test_an_answer_that_a_sleep_aborted_is_asked_for_elsewhere(pair):
    a, b, proxy = pair
    a.answer = {"choices": [{"text": "half", "finish_reason": "abort"}]}
    assert proxy.send(SYSTEM, stream=False).getresponse().headers["X-From"] == b.name
    assert len(a.requests) == 1


@pytest.fixture
def mixed(site):
    """Two replicas of one model, of which one has an adapter, and one of another model."""
    fleet = a, b, c = list(map(site.start_vllm, "abc"))
    b.adapters, c.model, c.aliases = ["tuned"], "other", ["latest"]
    for vllm in fleet:
        vllm.key = "key"
    return a, b, c, site.start_proxy(*fleet)


def test_each_request_goes_to_a_replica_of_its_model(mixed):
    a, b, c, proxy = mixed
    for model, expected in (("model", [a, b]), ("tuned", [b]), ("other", [c]), ("latest", [c])):
        answered = {proxy.who_answers(f"question {n}", model=model) for n in range(4)}
        assert answered == {vllm.name for vllm in expected}
    assert sum(len(vllm.requests) for vllm in (a, b, c)) == 16
    assert proxy.metric("unscored_total") == 4  # A second name is scored, and an adapter is not.

    form = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nother\r\n--x--\r\n'
    bodies = {"application/json": b'{"model": "other"}', "multipart/form-data; boundary=x": form}
    for kind, body in list(bodies.items()) * 3:
        reply = proxy.call("POST", "/v1/audio/transcriptions", body, **{"Content-Type": kind})
        assert (reply.headers["X-From"], c.passed_on[-1][2]) == (c.name, body)

    unknown = proxy.send(SYSTEM, model="unknown").getresponse()
    assert (unknown.status, unknown.read()) == (404, b"{}")
    c.close()
    assert proxy.send(SYSTEM, model="other").getresponse().status == 503


def test_adapters_are_followed_as_they_are_loaded_and_unloaded(mixed, monkeypatch):
    a, b, _, proxy = mixed
    monkeypatch.setattr(catalog, "LISTING_LIFE_S", 3600)
    assert proxy.who_answers("a", model="tuned") == b.name
    a.adapters = ["new"]
    assert proxy.who_answers("a", model="new") == a.name

    a.adapters = ["tuned"]
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "LISTING_LIFE_S", 0)
        wait_until(lambda: proxy.who_answers("a", model="tuned") == a.name)
    b.adapters = []
    assert {proxy.who_answers("a", model="tuned") for _ in range(4)} == {a.name}


def test_the_list_of_models_is_merged_and_needs_the_replicas_key(mixed):
    proxy = mixed[-1]
    status, text = proxy.get("/v1/models", Authorization="Bearer key")
    listed = [card["id"] for card in json.loads(text)["data"]]
    assert (status, listed) == (200, ["latest", "model", "other", "tuned"])
    assert proxy.get("/v1/models", Authorization="Bearer wrong")[0] == 401
    assert proxy.who_answers("a", model="tuned") == mixed[1].name


def test_a_prompt_is_prefilled_by_a_replica_of_its_own_model(site):
    decoder, right, wrong = map(site.start_vllm, "abc")
    wrong.model = "other"
    proxy = site.start_proxy(decoder, prefillers=[wrong, right])
    for text in (SYSTEM, SYSTEM.upper()):
        proxy.who_answers(text)
    assert (len(right.requests), wrong.requests) == (2, [])

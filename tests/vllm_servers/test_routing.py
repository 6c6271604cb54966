"""Two real servers of a small model, behind `kvstore route` and followed by `kvstore dynamo`."""

import json
import os
import signal
import tempfile
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import msgspec
import openai
import pytest
import urllib3
import zmq
from transformers import AutoTokenizer

import agents
import kvstore
from kvstore.local import child_process, local_shard
from kvstore_loadtest.vllm.server import MODEL_NAME, Api, connector_flags, vllm_server
from kvstore_router.proxy import balancer
from kvstore_router.proxy.paths import is_administrative
from routing import be_patient, proxy_on_a_thread
from small_models import small_model
from support import KVSTORE, MIB, status, wait_until

REUSED = 7 * 128
FLAGS = ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", str(32 * MIB)]
FLAGS += ["--enable-scale-out", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
FLAGS += ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
ENVIRONMENT = dict.fromkeys(
    ("TORCHDYNAMO_DISABLE", "VLLM_SERVER_DEV_MODE", "VLLM_ENABLE_RESPONSES_API_STORE"), "1"
)
# A forced call is then plain JSON, and needs no special tokens for the parser to find.
ENVIRONMENT["VLLM_ENFORCE_STRICT_TOOL_CALLING"] = "0"
# The tokenizer's own template knows no tools.
TOOLS_TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}"
CONTENT_OR_CALLS = (
    "(message.content or message.tool_calls | map(attribute='function') | list | tojson)"
)
FOR_CALLERS = (
    *("/v1/chat/", "/v1/completions", "/v1/messages", "/v1/responses", "/v1/models"),
    *("/tokenize", "/detokenize", "/health", "/ping", "/version"),
    *("/generative_scoring", "/inference/v1/generate", "/v1/systemone"),
)
pytestmark = pytest.mark.timeout(900)


def chat(word):
    """One token more than REUSED, with the template's 30. So no scatter in the servers' measured
    speeds can outweigh where it is.
    """
    return [{"role": "user", "content": f" {word}" * (REUSED - 29)}]


def ask(door, word):
    """Returns the tokens that were not computed."""
    answer = door.post("/v1/chat/completions", model=MODEL_NAME, messages=chat(word), max_tokens=2)
    usage = json.loads(answer)["usage"]
    assert usage["prompt_tokens"] == REUSED + 1
    return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def counts(header):
    return {name: int(count) for name, count in (each.split("=") for each in header.split(", "))}


def counted(servers, name):
    return [server.metric(f"vllm:{name}_total") for server in servers]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Its tests follow one life, in their order. Only B also serves the model as "second"."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = TOOLS_TEMPLATE + tokenizer.chat_template.replace(
        "message['content']", CONTENT_OR_CALLS
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "head_dim": 64, "max_position_embeddings": 1024}
    small_model(**sizes, vocab_size=len(tokenizer)).save_pretrained(folder)
    with ExitStack() as stack:
        shard = stack.enter_context(local_shard(64 * MIB))
        at = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}"

        def start(name, *more):
            events = {"enable_kv_cache_events": True, "endpoint": f"{at}/{name}-*"}
            events["replay_endpoint"] = f"{at}/{name}-replay"
            flags = [*FLAGS, *connector_flags(shard.address, always_load=True, name=name), *more]
            flags += ["--enable-prefix-caching", "--kv-events-config", json.dumps(events)]
            return stack.enter_context(vllm_server(str(folder), flags, **ENVIRONMENT))

        servers = [start("a"), start("b", "--served-model-name", MODEL_NAME, "second")]
        for server in servers:
            server.complete([5] * 8)
        cache = stack.enter_context(kvstore.connect(shard.address, timeout_s=20))
        yield SimpleNamespace(shard=shard, at=at, servers=servers, cache=cache)


@pytest.fixture
def proxies(fleet, monkeypatch):
    """Two, side by side."""
    be_patient(monkeypatch)
    # On a busy machine, equal servers can measure any speeds.
    monkeypatch.setattr(balancer, "_SCATTER", 1e9)
    with (
        proxy_on_a_thread(fleet.cache, fleet.servers) as first,
        proxy_on_a_thread(fleet.cache, fleet.servers) as second,
    ):
        yield Api(first), Api(second)


def test_routing(fleet, proxies):
    shard, at, cache, proxy = fleet.shard, fleet.at, fleet.cache, proxies[0]
    a, b = servers = fleet.servers
    with ExitStack() as stack:

        def tokens(word):
            return json.loads(a.post("/tokenize", messages=chat(word)))["tokens"]

        def local_tokens(word):
            return [score.local_tokens for score in cache.score(tokens(word), ["a", "b"])]

        # The proxy has not seen these, so only the tier can tell it where they are.
        assert ask(a, "apple") == ask(b, "pear") == 0
        wait_until(lambda: local_tokens("apple")[0] == local_tokens("pear")[1] == REUSED)
        wait_until(lambda: counted(servers, "kvstore_saved_tokens") == [REUSED] * 2)
        for word in ("pear", "pear", "apple", "apple"):
            wait_until(lambda: not any(one.queued_tokens for one in cache.replicas()))
            assert ask(proxy, word) == REUSED
        assert counted(servers, "kvstore_hit_tokens") == [0, 0]

        # It starts late, so it learns from vLLM's replay. B is credited with what A computed.
        bridge = [*KVSTORE, "dynamo", "--tier", shard.address]
        bridge += ["--worker", f"name=a,events={at}/a-*,replay={at}/a-replay"]
        bridge += ["--worker", f"name=b,events={at}/b-*,publish={at}/b-127.0.0.1"]
        stack.enter_context(child_process(bridge))
        reader = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.SUB))
        reader.rcvtimeo = 60_000
        reader.subscribe(b"")
        reader.connect(f"{at}/b-127.0.0.1")
        in_tier = []
        while len(in_tier) < REUSED:
            for event in msgspec.msgpack.decode(reader.recv_multipart()[2])[1]:
                in_tier += event["token_ids"] if event.get("medium") == "CPU" else []
        assert in_tier == tokens("apple")[:REUSED]

        with proxy_on_a_thread(cache, [b], prefillers=[a]) as port:
            ask(Api(port), "plum")
        wait_until(lambda: counted(servers, "kvstore_hit_tokens") == [0, REUSED])

        # What only A holds goes back to the tier before A overwrites it, and B loads that.
        own = a.complete(fig := tokens("fig"), 4, ignore_eos=True)
        wait_until(lambda: cache.score(fig, ["b"])[0].tier_tokens == REUSED)
        for filler in (bytes(status(shard).pool.capacity_bytes), b"small"):
            wait_until(partial(cache.put, [os.urandom(16)], [filler]))
        assert cache.score(fig, ["b"])[0].tier_tokens == 0
        for token in range(100, 200):
            a.complete([token] * (REUSED + 1))
            if not local_tokens("fig")[0]:
                break
        wait_until(lambda: cache.score(fig, ["b"])[0].tier_tokens == REUSED)
        loaded = b.complete(fig, 4, ignore_eos=True)
        assert (loaded.cached_tokens, loaded.tokens) == (REUSED, own.tokens)
        assert a.metric("vllm:kvstore_returned_tokens_total") >= REUSED


@pytest.mark.parametrize("turn", [agents.chat_turn, agents.responses_turn, agents.messages_turn])
def test_an_agent_stays_where_its_prefix_is(fleet, proxies, turn, monkeypatch):
    """It begins behind a proxy of one server, so the others can learn only from the tier."""
    score, original, scored = fleet.cache.score, fleet.cache.score_with_profiles, []

    def record(token_ids, *arguments, **settings):
        scored.append(token_ids)
        return original(token_ids, *arguments, **settings)

    monkeypatch.setattr(fleet.cache, "score_with_profiles", record)
    for name, home in zip("ab", fleet.servers, strict=True):
        history = [{"role": "user", "content": f"{turn.__name__} {name}" + " rain" * 140}]
        with proxy_on_a_thread(fleet.cache, [home]) as port:
            last = turn(Api(port).url, history, call=True)
        for proxy, call in zip([*proxies, proxies[0]], (False, True, False), strict=True):
            assert len(scored[-1]) == last.prompt_tokens
            # The last token may merge with the answer's first when they are tokenized again.
            held_tokens = (last.prompt_tokens - 1) // 128 * 128
            wait_until(lambda: score(scored[-1], [name])[0].local_tokens >= held_tokens)  # noqa: B023
            wait_until(lambda: not any(one.queued_tokens for one in fleet.cache.replicas()))
            last = turn(proxy.url, history, call)
            assert last.headers["X-Kvstore-Replica"] == home.url
            assert last.cached_tokens >= held_tokens > 0
            estimate = counts(last.headers["X-Kvstore-Estimate"])
            assert estimate["engine"] >= held_tokens
            assert sum(estimate.values()) == last.prompt_tokens


def test_an_answer_carries_the_engines_account(fleet, proxies):
    ask(fleet.servers[1], "date")
    tokens = json.loads(fleet.servers[1].post("/tokenize", messages=chat("date")))["tokens"]
    wait_until(lambda: fleet.cache.score(tokens, ["b"])[0].local_tokens == REUSED)
    expected = {"engine": REUSED, "new": 1}
    asked = {"model": "second", "messages": chat("date"), "max_tokens": 1}
    for path in ("/v1/chat/completions", "/v1/messages"):
        reply = urllib3.request("POST", proxies[0].url + path, json=asked, timeout=300)
        assert counts(reply.headers["X-Kvstore-Account"]) == expected
        assert reply.json()["kv_transfer_params"]["kvstore_account"] == expected
    with agents.openai_client(proxies[0].url) as client:
        *_, last = client.responses.create(
            model="second", input=chat("date"), max_output_tokens=16, stream=True
        )
    assert last.response.kv_transfer_params["kvstore_account"] == expected


def test_models_and_stored_responses_are_found_through_either_proxy(fleet, proxies):
    with agents.openai_client(proxies[0].url) as one, agents.openai_client(proxies[1].url) as other:
        assert [model.id for model in one.models.list()] == [MODEL_NAME, "second"]
        create = partial(one.responses.with_raw_response.create, max_output_tokens=16)
        for _ in range(2):
            answer = create(model="second", input="Hello")
            assert answer.headers["X-Kvstore-Replica"] == fleet.servers[1].url
            first = answer.parse()
            assert other.responses.retrieve(first.id).output_text == first.output_text
            later = create(model=MODEL_NAME, input="And?", previous_response_id=first.id).parse()
            assert later.usage.input_tokens > first.usage.input_tokens
        with pytest.raises(openai.NotFoundError, match="`third` does not exist"):
            create(model="third", input="Hello")


def test_each_of_vllms_paths_is_known_to_be_for_callers_or_refused(fleet):
    """A release that adds a path fails here, until someone has decided which it is."""
    paths = urllib3.request("GET", f"{fleet.servers[0].url}/openapi.json", timeout=60).json()[
        "paths"
    ]
    assert "/collective_rpc" in paths
    passed = {path for path in paths if not is_administrative(path)}
    assert {path for path in passed if not path.startswith(FOR_CALLERS)} == set()
    assert not [path for path in paths if path.startswith(FOR_CALLERS) and path not in passed]


def test_a_sleeping_server_gets_no_request(fleet, proxies):
    (a, b), proxy = fleet.servers, proxies[0]
    ask(a, "lime")
    tokens = json.loads(a.post("/tokenize", messages=chat("lime")))["tokens"]
    wait_until(lambda: fleet.cache.score(tokens, ["a"])[0].local_tokens == REUSED)
    # Level 0 keeps the prefix, so A stays the first choice until a probe finds it asleep.
    a.post("/sleep?level=0")
    assert urllib3.request("GET", f"{a.url}/health", timeout=60).status == 200
    with agents.openai_client(proxy.url) as client:
        create = partial(client.responses.create, model=MODEL_NAME, max_output_tokens=16)
        stream = create(input=chat("lime"), stream=True)
        assert stream.response.headers["X-Kvstore-Replica"] == b.url
        assert list(stream)[-1].response.output_text
    wait_until(lambda: proxy.metric("kvstore_route_asleep", replica=a.url) == 1)
    a.post("/wake_up")
    wait_until(lambda: proxy.metric("kvstore_route_up") == 2)


def test_a_server_that_stops_is_left_out(fleet, proxies):
    a, proxy = fleet.servers[0], proxies[0]
    ask(a, "kiwi")
    tokens = json.loads(a.post("/tokenize", messages=chat("kiwi")))["tokens"]
    wait_until(lambda: fleet.cache.score(tokens, ["b"])[0].tier_tokens == REUSED)
    os.killpg(a.process.pid, signal.SIGTERM)
    wait_until(lambda: proxy.metric("kvstore_route_up") == 1)
    assert ask(proxy, "kiwi") == REUSED
    assert len(proxy.complete([5] * 8, 4, ignore_eos=True).tokens) == 4

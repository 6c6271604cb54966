"""`kvstore route` on each of vLLM's APIs, and what it adds to their answers."""

import json
from contextlib import closing

import numpy as np
import pytest

import kvstore
from kvstore.keys import part_keys
from kvstore_router.proxy.prompt import Prompt
from routing import SYSTEM
from support import KIB, command, put

pytestmark = pytest.mark.usefixtures("patient")
SAID = [{"role": "user", "content": SYSTEM}]
ASKS = {
    "/v1/completions": {"prompt": SYSTEM},
    "/v1/chat/completions": {"messages": SAID},
    "/v1/messages": {"messages": SAID},
    "/v1/responses": {"input": SYSTEM},
    "/v1/embeddings": {"input": [SYSTEM, "more"]},
}


@pytest.mark.parametrize("path", ASKS)
def test_each_api_is_scored_and_its_answer_names_the_replica_and_the_estimate(site, pair, path):
    a, b, proxy = pair
    second_proxy = site.start_proxy(b, a)
    for door, stream in ((proxy, True), (second_proxy, False)):
        headers = door.send(path=path, stream=stream, **ASKS[path]).getresponse().headers
        assert headers["X-Kvstore-Replica"] == a.url
        assert headers["X-Kvstore-Estimate"] == "engine=4048, tier=0, compute=12"
        assert door.metric("unscored_total") == 0
    explained = ["kv_transfer_params" in body for body, _ in a.requests]
    assert explained == [path == "/v1/responses", path != "/v1/embeddings"]


def test_the_engines_account_is_in_the_body_and_in_a_header(pair):
    a, _, proxy = pair
    a.answer = {"kv_transfer_params": {"kvstore_account": {"engine": 4048, "evicted": 12}}}
    reply = proxy.send(SYSTEM, stream=False).getresponse()
    assert reply.headers["X-Kvstore-Account"] == "engine=4048, evicted=12"
    assert json.load(reply) == a.answer
    proxy.send(SYSTEM, stream=False, kv_transfer_params={"kvstore_explain": False}).getresponse()
    asked = [body["kv_transfer_params"] for body, _ in a.requests]
    assert asked == [{"kvstore_explain": True}, {"kvstore_explain": False}]

    a.answer = {"kv_transfer_params": {"kvstore_account": {"new\r\nX-Other: a": 1}}}
    reply = proxy.send(SYSTEM, stream=False).getresponse()
    assert (reply.status, reply.headers["X-Kvstore-Account"]) == (200, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["{}", '{"prompt": "é"}', ' {"prompt": "a", "seed": NaN}\r\n'])
def test_asking_for_the_account_changes_nothing_else_in_a_body(text, encoding):
    sent = Prompt.parse("/v1/completions", text.encode(encoding)).for_answer({}, explain=True)
    expected = json.loads(text) | {"kv_transfer_params": {"kvstore_explain": True}}
    assert json.dumps(json.loads(sent)) == json.dumps(expected)


def test_an_agent_keeps_its_replica_where_vllm_will_not_render_its_messages(site):
    fleet = list(map(site.start_vllm, "ab"))
    for vllm in fleet:
        vllm.renders = False
    proxy = site.start_proxy(*fleet)

    def turn(number):
        """The note changes and the cache mark moves with every turn, as Claude Code's do."""
        note = {"type": "text", "text": f"x-anthropic-billing-header: {number}"}
        texts = [{"type": "text", "text": SYSTEM} for _ in range(number)]
        texts[-1]["cache_control"] = {"type": "ephemeral"}
        messages = [{"role": "user", "content": [text]} for text in texts]
        reply = proxy.send(path="/v1/messages", system=[note], messages=messages).getresponse()
        assert reply.read()
        assert "X-Kvstore-Estimate" not in reply.headers
        return reply.headers["X-From"]

    assert len({turn(number) for number in range(1, 6)}) == 1
    assert [len(vllm.tokenized) for vllm in fleet] == [1, 1]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/messages", {"messages": [{"content": [{"type": "image"}]}]}),
        (
            "/v1/messages",
            {"messages": [{"content": [{"type": "tool_result", "content": [{"type": "image"}]}]}]},
        ),
        ("/v1/responses", {"input": [{"content": [{"type": "input_image"}]}]}),
        ("/v1/responses", {"input": [{"output": [{"type": "input_file"}]}]}),
    ],
)
def test_media_is_not_sent_to_be_downloaded_twice(path, fields):
    assert Prompt.parse(path, json.dumps(fields).encode()).to_tokenize() is None


def test_any_proxy_finds_the_replica_that_stores_a_response(pair):
    _, b, proxy = pair
    b.responses = ["resp_1"]
    for _ in range(3):
        follow_up = {"input": SYSTEM, "previous_response_id": "resp_1"}
        assert proxy.who_answers(path="/v1/responses", **follow_up) == b.name
        assert proxy.get("/v1/responses/resp_1")[0] == 200
        assert proxy.call("POST", "/v1/responses/resp_1/cancel").headers["X-From"] == b.name
    assert proxy.get("/v1/responses/resp_2")[0] == 404


def test_a_response_is_stored_by_its_decoder_and_not_by_its_prefiller(site):
    prefiller, decoder = map(site.start_vllm, "ab")
    proxy = site.start_proxy(decoder, prefillers=[prefiller])
    proxy.who_answers(path="/v1/responses", input=SYSTEM, max_output_tokens=50, store=True)
    proxy.send(path="/v1/embeddings", input=SYSTEM, stream=False).getresponse()
    [(first, _)], (second, _) = prefiller.requests, decoder.requests[0]
    assert (first["max_output_tokens"], first["store"]) == (1, False)
    assert (second["max_output_tokens"], second["store"]) == (50, True)
    assert second["kv_transfer_params"] == {"kvstore_explain": True, "do_remote_prefill": True}


def test_other_paths_are_passed_on_as_they_came_but_not_those_that_administer_a_server(site):
    proxy = site.start_proxy(vllm := site.start_vllm("a"))
    calls = [
        ("POST", "/v1/messages/count_tokens?beta=true", b'{"model": "model"}'),
        ("POST", "/a/plugins/path", b"\xff not JSON"),
        ("GET", "/%2573leep?a=%2F&a=b+c", b""),
    ]
    for method, path, body in calls:
        assert proxy.call(method, path, body).headers["X-Kvstore-Replica"] == vllm.url
    for path in (
        *("/sleep?level=2", "/collective_rpc", "/v1/load_lora_adapter", "/reset_prefix_cache"),
        *("/update_weights", "/invocations", "/sleep/", "/%73leep", "/v1/../sleep", "/./sleep"),
    ):
        assert proxy.call("POST", path).status == 403, path
    assert vllm.passed_on == calls


def test_a_block_is_scored_by_one_of_its_parts_and_a_part_that_nobody_saves_is_noticed(site):
    space, parts = kvstore.Namespace("in parts", "r", "l", 16), ["head 0", "head 1", "head 2"]
    whole, lacking = list(range(160)), list(range(1, 161))
    with closing(site.cache.replica("in parts", space, parts)) as reports:
        reports.use(space.keys(whole)[:4])
        reports.flush()
        assert put(site.cache, part_keys(space.keys(whole)[:8], parts), KIB)
        assert put(site.cache, part_keys(space.keys(lacking), parts[:2]), KIB)

        def score(tokens, every_part):
            return site.cache.score_with_profiles(tokens, ["in parts"], every_part=every_part)[0][0]

        assert score(whole, False)[2:5] == score(whole, True)[2:5] == (64, 64, 32)
        assert score(lacking, False).tier_tokens == 32
        assert score(lacking, True).tier_tokens == 0


def test_tokens_give_the_same_keys_in_the_array_that_the_proxy_reads_them_into():
    space, tokens = kvstore.Namespace("m", "r", "l", 2), [0, 1, 70_000, 2**32 - 1]
    for array in (
        np.array(tokens, "<u4"),
        np.array(tokens, ">u4"),
        np.repeat(tokens, 2).astype("<u4")[::2],
    ):
        assert space.keys(array) == space.keys(tokens)
    with pytest.raises(ValueError, match="one flat sequence"):
        space.keys(np.array([tokens], "<u4"))


def test_the_benchmark_of_the_proxy_scores_its_prompts_and_relays_every_token():
    done = command("bench", "proxy", "--requests=9", "--streams=5", "--seconds=1", "--json")
    report = json.loads(done.stdout)
    assert [row["request"] for row in report["first_tokens"]] == ["Chat", "Messages", "Token ids"]
    assert report["streams"]["tokens_per_s"] > 0

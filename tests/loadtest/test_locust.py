"""Real Locust processes: headless, with workers and from the web page, against real shards."""

import gzip
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

import kvstore
from browser import browser_page
from kvstore.local import child_process
from kvstore_loadtest.endpoint import token_ids
from kvstore_loadtest.redis_server import free_address
from kvstore_loadtest.users.schedule import read_schedule
from stand_in_engine import stand_in_engine
from support import KVSTORE, command, freeze, status, wait_until

TRACE = [
    {"timestamp": 5000, "input_length": 1100, "output_length": 8, "hash_ids": [7, 8, 9]},
    {"timestamp": 9000, "input_length": 1200, "output_length": 12, "hash_ids": [7, 8, 3]},
    {"timestamp": 7000, "input_length": 1024, "output_length": 0, "hash_ids": [7, 4]},
    {"timestamp": 9000, "input_length": 1040, "hash_ids": [5, 8]},
]


@pytest.fixture
def engines(shard):
    with ExitStack() as stack:
        yield [stack.enter_context(stand_in_engine(shard.address)) for _ in "ab"]


def host(engines):
    return ",".join(each.url for each in engines)


def seen(engines):
    return sorted((body for each in engines for body in each.seen), key=lambda body: body["at"])


def write_trace(path, requests=TRACE):
    path.write_text("".join(json.dumps(each) + "\n" for each in requests))
    return path


@contextmanager
def locust(*flags):
    arguments = [*KVSTORE, "loadtest", "users", "--only-summary", *map(str, flags)]
    with child_process(arguments, stdout=subprocess.PIPE, env=os.environ) as process:
        yield process


def rows_at_the_end(process):
    process.terminate()
    rows = json.loads(process.communicate(timeout=60)[0])
    return {(row["method"], row["name"]): row for row in rows}


def test_documents_chats_and_agents_reuse_their_prefixes_across_servers(engines):
    flags = ["--prompt-tokens", 512, "--turns", 3, "--documents", 2, "--answer-tokens", 4]
    flags += ["--think-s", 0.01, "--host", host(engines), "-u", 3, "-r", 100]

    def last_turns(system_tokens, messages):
        return [
            body
            for body in seen(engines)
            if len(body["messages"]) == messages
            and len(body["messages"][0]["content"].split()) == system_tokens
            and (messages > 2 or len(body["messages"][1]["content"].split()) == 24)
        ]

    shapes = (512, 2), (128, 6), (512, 6)
    with locust("--headless", "--json", *flags) as process:
        wait_until(lambda: all(len(last_turns(*shape)) > 4 for shape in shapes), 90)
        rows = rows_at_the_end(process)
    assert process.returncode == 0
    names = "first token, mostly cached", "whole answer", "between tokens"
    assert rows.keys() >= {(user, row) for user in ("Documents", "Chat", "Agent") for row in names}
    assert not any(row["num_failures"] for row in rows.values())
    whole = rows["Chat", "whole answer"]
    assert whole["total_content_length"] == 4 * whole["num_requests"]
    assert rows["Chat", "between tokens"]["num_requests"] == 3 * whole["num_requests"]

    questions, chats, loops = (last_turns(*shape) for shape in shapes)
    assert len({body["messages"][0]["content"] for body in questions}) <= 2
    assert len({body["messages"][1]["content"] for body in questions}) == len(questions)
    assert sum(body["cached"] != 512 for body in questions) <= 2
    for body in chats + loops:
        # The turn before was the other server's, and this one quotes it and reloads it.
        [other] = [each for each in engines if body not in each.seen]
        [before] = [each for each in other.seen if each["messages"] == body["messages"][:4]]
        assert body["messages"][4] == {"role": "assistant", "content": before["answer"]}
        tokens = sum(len(message["content"].split()) for message in before["messages"])
        assert body["cached"] == tokens // 128 * 128


def test_workers_replay_a_trace_with_its_prefixes(engines, tmp_path):
    port = free_address().port
    flags = ["--master", "--master-bind-port", port, "--expect-workers", 2, "--headless"]
    flags += ["--trace", write_trace(tmp_path / "trace"), "--trace-speed", 9, "--trace-scale", 0.25]
    flags += ["--answer-tokens", 5, "--host", host(engines), "-u", 2, "-r", 100]
    worker = "--worker", "--master-port", port
    with locust(*flags) as master, locust(*worker) as one, locust(*worker) as two:
        assert [each.wait(120) for each in (master, one, two)] == [0, 0, 0]
    sent = {len(body["prompt"]): body for body in seen(engines)}
    assert len(seen(engines)) == 4
    assert {tokens: body["max_tokens"] for tokens, body in sent.items()} == {
        275: 2,
        300: 3,
        256: 1,
        260: 5,
    }
    first, longer, fork, apart = (sent[tokens]["prompt"] for tokens in (275, 300, 256, 260))
    for other, shared in (longer, 256), (fork, 128):
        assert first[:shared] == other[:shared]
        assert first[shared] != other[shared]
    assert first[:128] != apart[:128]
    assert first[128:256] != apart[128:256]
    assert sum(body["cached"] for body in sent.values()) == 256 + 128


def test_a_replay_sends_nothing_early_and_ends_by_itself(engines, tmp_path):
    """Its second request is due in an hour, unless the replay is sped up."""
    trace = write_trace(tmp_path / "trace", [TRACE[0], TRACE[1] | {"timestamp": 3_605_000}])
    flags = ["--trace", trace, "--host", host(engines), "-u", 2, "-r", 100, "--headless", "--json"]
    with locust(*flags) as process:
        wait_until(lambda: seen(engines), 90)
        time.sleep(0.3)
        assert rows_at_the_end(process)["TraceReplay", "sent late by"]["num_requests"] == 1
    assert [len(body["prompt"]) for body in seen(engines)] == [1100]
    done = command("loadtest", "users", *flags, "--trace-speed", 1e6)
    assert (done.returncode, len(seen(engines))) == (0, 3)
    assert "The trace has ended, after 2 requests" in done.stderr


def test_the_tier_user_from_the_web_page_notices_wrong_bytes_and_a_frozen_shard(shard):
    web = free_address()
    flags = ["--tier", shard.address, "--transport", "tcp", "--web-port", web.port]
    flags += ["--prompt-tokens", 512, "--block-size", "64KiB", "--documents", 1, "--think-s", 0.1]

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", web.port)):
            return True

    with locust(*flags, "--seed", 1) as process, browser_page() as page:

        def figures():
            return page.request.get(f"http://{web}/stats/requests").json()

        def errors():
            return " ".join(each["error"] for each in figures()["errors"])

        wait_until(listens, 90)
        page.goto(f"http://{web}")
        page.get_by_text("Custom parameters").click()
        page.get_by_label("Block Size").fill("32KiB")
        page.get_by_role("button", name="Start").click()
        page.get_by_role("cell", name="lookup, hit").wait_for()
        wait_until(lambda: status(shard).pool.read_bytes)
        assert status(shard).pool.written_bytes == 4 * (32 << 10)
        assert not errors()

        keys = kvstore.Namespace("kvstore-loadtest", "1", "32768", 128).keys(token_ids(512, 2, 0))
        with kvstore.connect(shard.address, timeout_s=20) as cache:
            assert cache.put(keys, [bytes(32 << 10)] * 4) == 4
        page.request.post(f"http://{web}/stop")
        page.request.post(f"http://{web}/swarm", form={"user_count": 1, "spawn_rate": 9, "seed": 2})
        wait_until(lambda: "WRONG BYTES" in errors(), 60)

        freeze(shard.process)
        wait_until(lambda: "no shard answers" in errors(), 60)
        shard.process.send_signal(signal.SIGCONT)
        process.terminate()
        assert process.wait(60) == 1


def test_a_dead_server_is_a_failure(tmp_path):
    flags = ["--trace", write_trace(tmp_path / "trace", TRACE[:1]), "--headless"]
    done = command("loadtest", "users", "--host", f"http://{free_address()}", *flags)
    assert done.returncode == 1
    assert "Connection refused" in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["Chat"], "give --host"),
        (["Tier"], "needs --tier"),
        (["--turns", "0"], "--turns must be from 1 to 1000, not 0"),
    ],
)
def test_bad_flags(flags, cause):
    done = command("loadtest", "users", "--headless", *flags)
    assert done.returncode == 1
    assert cause in done.stderr


def test_a_trace_as_people_save_it(tmp_path):
    clean = read_schedule(write_trace(tmp_path / "clean"))
    assert [(each.at_s, each.tokens, each.answer_tokens) for each in clean] == [
        (0, 1100, 8),
        (2, 1024, 0),
        (4, 1200, 12),
        (4, 1040, None),
    ]
    text = (tmp_path / "clean").read_text().upper().replace(": 12,", ': "12",')
    saved = ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode()
    for content in (saved, gzip.compress(saved)):
        (tmp_path / "saved").write_bytes(content)
        assert read_schedule(tmp_path / "saved") == clean


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"timestamp": "noon"}, "needs a timestamp"),
        ({"output_length": -1}, "output_length must be"),
        ({"input_length": 1 << 30}, "over the limit"),
    ],
)
def test_a_bad_trace(tmp_path, change, cause):
    with pytest.raises(ValueError, match=f"line 2: .*{cause}"):
        read_schedule(write_trace(tmp_path / "trace", [TRACE[0], TRACE[1] | change]))

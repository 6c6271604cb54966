"""Traces as Mooncake, Qwen-Bailian and Dynamo publish them, and as `kvstore trace` writes them."""

import gzip
import json

import pytest
from click.testing import CliRunner

from kvstore.analysis.trace import find_block_tokens, read_trace
from kvstore.cli import main
from kvstore_loadtest.users.schedule import read_schedule

EPOCH_MS = 1_790_000_000_000
HASH = 2**63 + 11


def saved(tmp_path, *records):
    (path := tmp_path / "trace").write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def simulated(path, *flags):
    done = run("simulate", path, "--tier-blocks", 999, "--policy", "lru", "--json", *flags)
    return json.loads(done.stdout) if not done.exit_code else done.stderr


def dynamo(received_ms, tokens, hashes, took_ms=100, **changes):
    replay = {"trace_block_size": 48, "input_length": tokens, "input_sequence_hashes": hashes}
    request = {"request_id": f"r{received_ms}", "model": "m", "output_tokens": 7, "replay": replay}
    request |= {"request_received_ms": EPOCH_MS + received_ms, "total_time_ms": took_ms} | changes
    event = {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request}
    return {
        "timestamp": 1,
        "event": event | {"event_time_unix_ms": EPOCH_MS + received_ms + took_ms},
    }


# The first request ends last. Its hashes differ from the second's only beyond a float's digits.
DYNAMO = [
    dynamo(2000, 100, [HASH, HASH + 2, HASH + 3]),
    {"event": {"schema": "dynamo.request.trace.v1", "event_type": "tool_end", "tool": {}}},
    dynamo(0, 60, [HASH, HASH + 1], took_ms=9000),
]


def test_dynamos_trace_is_read_in_order_of_arrival_by_all_three_commands(tmp_path):
    path = saved(tmp_path, *DYNAMO)
    first, second = read_schedule(path)
    assert [(each.at_s, each.tokens, each.answer_tokens) for each in (first, second)] == [
        (0, 60, 7),
        (2, 100, 7),
    ]
    assert first.prompt(0, 1)[:48] == second.prompt(0, 1)[:48]
    assert first.prompt(0, 1)[48:60] != second.prompt(0, 1)[48:60]
    report = simulated(path)
    assert (report["block_tokens"], report["token_hit_rate"]) == (48, 48 / 160)
    planned = json.loads(run("plan", "Qwen/Qwen3-32B", "--trace", path, "--json").stdout)
    assert planned["demand"]["requests_per_s"] == 1


def test_dynamos_segments_may_be_joined_and_its_records_unwrapped(tmp_path):
    clean = read_trace(saved(tmp_path, *DYNAMO))
    segments = [gzip.compress(json.dumps(each["event"]).encode() + b"\n") for each in DYNAMO]
    (path := tmp_path / "joined").write_bytes(b"".join(segments))
    assert read_trace(path) == clean


def test_a_dynamo_request_without_its_arrival_is_timed_from_its_end(tmp_path):
    [request] = read_trace(saved(tmp_path, dynamo(0, 9, [1], 5000, request_received_ms=None)))
    assert request.at_s == EPOCH_MS / 1000


def test_two_models_of_a_dynamo_trace_share_nothing(tmp_path):
    path = saved(tmp_path, dynamo(0, 48, [1]), dynamo(1, 48, [1], model="n"), dynamo(2, 48, [1]))
    assert [each.chain for each in read_trace(path)] == [[1], [2], [1]]


def test_dynamos_names_and_delays_in_mooncakes_format(tmp_path):
    turn = {"session_id": "a", "input_tokens": 600, "output_tokens": 5, "hash_ids": [1, 2]}
    other = turn | {"session_id": "b", "timestamp": 2000}
    path = saved(tmp_path, turn | {"created_time": 1000}, turn | {"delay": 1500}, other)
    assert [each[2:4] for each in read_trace(path)] == [(1, 5), (2, 5), (2.5, 5)]


def test_qwen_bailians_ids_name_a_blocks_content_and_not_its_prefix(tmp_path):
    record = {"chat_id": 0, "parent_chat_id": -1, "input_length": 30, "type": "text", "turn": 1}
    chains = [[1, 2], [3, 2], [1, 4]]
    lines = [record | {"timestamp": at, "hash_ids": ids} for at, ids in enumerate(chains)]
    lines.append(record | {"timestamp": 3.0, "input_length": 70, "hash_ids": [5, 6, 7, 8, 9]})
    report = simulated(path := saved(tmp_path, *lines))
    assert (report["block_tokens"], report["token_hit_rate"]) == (16, 16 / 160)
    assert [each.at_s for each in read_schedule(path)] == [0, 1, 2, 3]


@pytest.mark.parametrize("size", [1, 100, 528, 100_000])
def test_a_stated_size_of_block_is_used(tmp_path, size):
    record = {"input_length": 2 * size, "block_tokens": size, "timestamp": 0}
    path = saved(tmp_path, record | {"hash_ids": [1, 2]}, record | {"hash_ids": [1, 3]})
    report = simulated(path)
    assert (report["block_tokens"], report["token_hit_rate"]) == (size, 0.25)
    assert read_schedule(path)[0].block_tokens == size
    assert f"stands for {size:,} tokens, not 512" in simulated(path, "--block-tokens", 512)


def test_blocks_of_two_sizes_are_split_into_one_and_keep_their_hits(tmp_path):
    small = {"input_length": 256, "block_tokens": 128, "hash_ids": [1, 2]}
    large = {"input_length": 400, "block_tokens": 192, "hash_ids": [1, 2]}
    path = saved(tmp_path, small, large, small | {"hash_ids": [1, 3]}, large)
    assert find_block_tokens(read_trace(path)) == 64
    assert simulated(path)["token_hit_rate"] == (128 + 384) / 1312


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (dynamo(1, 9, [1], replay=None), "line 2: replay missing"),
        (dynamo(1, 9, [1, 2]), "line 2: 2 ids are too many for 9 tokens"),
        (dynamo(1, 9, [float(HASH)]), "line 2: input_sequence_hashes must be"),
        (dynamo(1, 9, [1])["event"] | {"schema": "dynamo.request.trace.v2"}, "the schema must be"),
        ({"event_type": "request_start"}, "line 2: 'request_start' is not an event_type"),
        ({"input_length": 9, "hash_ids": [1], "block_tokens": 0}, "must be a positive whole"),
        ({"input_length": 9, "hash_ids": [1]}, "line 2 has no block_tokens"),
    ],
)
def test_a_record_that_cannot_be_understood_is_refused(tmp_path, record, cause):
    with pytest.raises(ValueError, match=cause):
        read_trace(saved(tmp_path, DYNAMO[0], record))


@pytest.mark.parametrize(
    "timing", [{"timestamp": "n/a"}, {"timestamp": None}, {"session_id": "A", "delay": 5}]
)
def test_simulate_says_when_one_line_costs_it_the_times_of_all(tmp_path, timing):
    record = {"input_length": 600, "hash_ids": [1, 2], "session_id": "a"}
    path = saved(tmp_path, record | {"timestamp": 0}, record | timing)
    said = run("simulate", path, "--tier-blocks", 9, "--policy", "lru").stderr
    assert "1 of 2 requests have no timestamp" in said


@pytest.mark.parametrize(
    ("times", "gaps_s"),
    [
        ([EPOCH_MS / 1000, EPOCH_MS / 1000 + 2.5], [0, 2.5]),
        ([EPOCH_MS, EPOCH_MS + 2500], [0, 2.5]),
        # A trace in milliseconds that lasts for three weeks.
        ([0, EPOCH_MS // 1000], [0, 1_790_000]),
    ],
)
def test_unix_times_in_seconds_are_not_taken_for_milliseconds(tmp_path, times, gaps_s):
    lines = [{"timestamp": each, "input_length": 512, "hash_ids": [1]} for each in times]
    trace = read_trace(saved(tmp_path, *lines))
    assert [each.at_s - trace[0].at_s for each in trace] == pytest.approx(gaps_s, abs=1e-3)

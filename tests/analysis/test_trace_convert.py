"""`kvstore trace convert`, with a tokenizer that makes one token of each word."""

import gzip
import json

import pytest
from click.testing import CliRunner
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from kvstore.analysis.trace import read_trace
from kvstore.cli import main

WORDS = ["unknown", "start", "system", "user", "assistant", "tool"]
WORDS += ["red", "green", "blue", "one", "two", "three"]
TEMPLATE = """
{%- for each in tools or [] %}{{ each.function.name }} {% endfor %}
{%- for message in messages %}
{%- if message.role not in ("system", "user", "assistant", "tool") %}
{{- raise_exception("no such role") }}{% endif %}
{{- message.role }} {{ message.content }} {% for call in message.tool_calls or [] %}
{{- call.function.arguments.colour }} {% endfor %}{% endfor %}
{%- if add_generation_prompt %}assistant{% endif %}{% if isDeep %} one{% endif %}"""
NOON_S = 1_790_000_000


def chat(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"model": "m", "messages": messages} | fields


FIRST, SECOND = chat("red green blue"), chat("red green blue", "one", "two")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "unknown"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("start $A", special_tokens=[("start", 1)])
    folder = tmp_path_factory.mktemp("model")
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def convert(model, tmp_path):
    """Returns the trace's records, or None, and what the command printed."""

    def run(*lines, flags=()):
        texts = [each if isinstance(each, str) else json.dumps(each) for each in lines]
        (log := tmp_path / "log").write_bytes("\n".join(texts).encode(errors="surrogateescape"))
        (output := tmp_path / "trace").unlink(missing_ok=True)
        arguments = [log, "--model", model, "--output", output, "--block-tokens", 2, *flags]
        arguments = ["trace", "convert", *map(str, arguments)]
        done = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert output.exists() != bool(done.exit_code)
        written = output.read_text().splitlines() if output.exists() else ()
        return [json.loads(each) for each in written] or None, done.output

    return run


def chains(records):
    return [each["hash_ids"] for each in records]


def test_a_trace_has_only_lengths_times_and_numbers_that_count_up(convert):
    answer = {"response": {"usage": {"completion_tokens": 4}}}
    records, _ = convert(
        {"request": FIRST, "timestamp": NOON_S} | answer,
        {"request": SECOND | {"max_tokens": 99}, "timestamp": NOON_S + 1.5},
    )
    assert records == [
        {"timestamp": 0, "input_length": 5, "output_length": 4, "hash_ids": [1, 2, 3]}
        | {"block_tokens": 2},
        {"timestamp": 1500, "input_length": 9, "hash_ids": [1, 2, 4, 5, 6], "block_tokens": 2},
    ]
    other_words = convert(chat("one two three"), chat("one two three", "red", "blue"))[0]
    assert chains(other_words) == chains(records)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body, time: body | {"created": NOON_S + time},
        lambda body, time: {
            "url": "/v1/chat/completions",
            "body": body,
            "ts": (NOON_S + time) * 1e9,
        },
        lambda body, time: {"request_body": json.dumps(body), "time": f"2026-03-01 10:00:0{time}"},
        lambda body, time: {
            "Request": {"Body": body},
            "@timestamp": f"2026-03-01T1{time}:00:0{time}+0{time}:00",
        },
        lambda body, time: (
            f"[2026-03-01 10:00:0{time},250] INFO {{main}} got {json.dumps(body)} in 3 ms"
        ),
        lambda body, time: {
            "log": f"INFO {json.dumps(body)}\n",
            "time": str((NOON_S + time) * 1000),
        },
        lambda body, time: {
            "timestamp": 5,
            "event": {"event_time_unix_ms": (NOON_S + time) * 1000, "payload": {"request": body}},
        },
        lambda body, time: "\ufeff" + json.dumps(body | {"TIMESTAMP": NOON_S + time}) + "\r\n\r",
    ],
    ids=["body", "batch", "string", "zones", "logger", "docker", "dynamo", "windows"],
)
def test_a_request_and_its_time_are_found_however_they_are_wrapped(convert, wrap):
    records, _ = convert(wrap(SECOND, 3), wrap(FIRST, 1))
    assert [(each["timestamp"], each["input_length"]) for each in records] == [(0, 5), (2000, 9)]
    assert chains(records) == [[1, 2, 6], [1, 2, 3, 4, 5]]


def test_another_salt_or_model_shares_nothing(convert):
    salted = FIRST | {"cache_salt": "a"}
    records, printed = convert(FIRST, salted, FIRST | {"model": "lora"}, salted)
    assert chains(records) == [[1, 2, 3], [4, 5, 6], [7, 8, 9], [4, 5, 6]]
    assert "name 2 models" in printed
    assert "Requests without a time: 4." in printed


def test_a_completion_has_the_special_tokens_and_may_be_several_prompts_or_ids(convert):
    records, _ = convert({"prompt": "red"}, {"prompt": ["red", "red blue"]}, {"prompt": [1, 6]})
    assert chains(records) == [[1], [1], [1, 2], [1]]


def test_tools_their_calls_and_template_settings_reach_the_template(convert):
    call = {"id": "1", "function": {"name": "one", "arguments": '{"colour": "red"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": w} for w in ("red", "blue")]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "green"},
    ]
    body = {"messages": messages, "tools": [{"type": "function", "function": {"name": "two"}}]}
    words = "two system red blue assistant red tool green assistant one"
    records, _ = convert(
        body | {"chat_template_kwargs": {"isDeep": True}},
        {"prompt": words, "add_special_tokens": False},
    )
    assert chains(records) == [[1, 2, 3, 4, 5]] * 2


def test_a_template_that_loops_over_parts_gets_parts(convert, tmp_path):
    loop = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }} {% endfor %}{% endfor %}"
    )
    (template := tmp_path / "template").write_text(loop)
    assert convert(FIRST, flags=["--chat-template", template])[0][0]["input_length"] == 3


def test_what_is_left_out_is_counted(convert):
    image = chat([{"type": "image_url", "image_url": {"url": "data:,"}}])
    lines = ["Started with {'port': 1}", {"body": {"input": "red"}}, image, json.dumps(FIRST)[:-9]]
    records, printed = convert(*lines, flags=["--skip-invalid"])
    assert len(records) == 1
    assert "tokens are not counted: 1." in printed
    assert "without a chat or completion request: 2." in printed
    assert "Invalid lines: 1. The first: " in printed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(FIRST)[:-9], "not one JSON object"),
        ({"body": json.dumps(FIRST)[:-9]}, "not one JSON object"),
        (f"INFO {FIRST}", "not one JSON object"),
        ('{"prompt": "caf\udce9"}', "not one JSON object in UTF-8"),
        (json.dumps(FIRST).encode("utf-16-le").decode(), "not UTF-8 text"),
        ([FIRST], "expected an object: write one object a line"),
        (FIRST | {"timestamp": 61.5}, "timestamp is 61.5, which is no Unix time"),
        (FIRST | {"time": "01/02/2026"}, "time must be a Unix time or a date"),
        ({"messages": "red"}, "messages must be a list of objects"),
        ({"messages": [{"role": "cat"}]}, "the chat template refuses the request: no such role"),
        ({"prompt": [1.5]}, "prompt must be text"),
    ],
)
def test_a_broken_line_is_named_and_nothing_is_written(convert, line, cause):
    records, printed = convert(FIRST, line)
    assert records is None
    assert f"line 2: {cause}" in printed


def test_times_that_are_not_unix_times_need_their_unit(convert):
    records, _ = convert(FIRST | {"ts": 1}, FIRST | {"ts": 2.5}, flags=["--time-unit", "S"])
    assert [each["timestamp"] for each in records] == [0, 1500]


def test_the_output_may_be_gzipped_and_may_not_be_the_log(model, tmp_path):
    (log := tmp_path / "log.gz").write_bytes(content := gzip.compress(json.dumps(FIRST).encode()))
    arguments = ["trace", "convert", str(log), "--model", str(model), "--output"]
    assert "would overwrite the log" in CliRunner().invoke(main, [*arguments, str(log)]).output
    assert log.read_bytes() == content
    CliRunner().invoke(main, [*arguments, str(output := tmp_path / "trace.gz")])
    assert json.loads(gzip.decompress(output.read_bytes()))["block_tokens"] == 128
    assert read_trace(output)[0].tokens == 5

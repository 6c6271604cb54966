"""One streamed turn of an agent with one tool, through each API of the vendors' own clients.

A turn calls the tool if told to, and otherwise answers in text. It appends to `history` what the
model said and what comes next, and returns the response's headers and its usage.
"""

import json
from typing import NamedTuple

import anthropic
import openai

from kvstore_loadtest.vllm.server import MODEL_NAME

CITIES = ["Oslo", "Lima"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}
RESULT = "It is" + " very" * 130 + " cold."
QUESTION = {"role": "user", "content": "And" + " then" * 130 + "?"}
# Even a model with random weights follows a schema, but its text must be cut off.
_CALL_TOKENS, _TEXT_TOKENS = 100, 16


class Turn(NamedTuple):
    headers: object
    prompt_tokens: int
    cached_tokens: int


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=300)


def chat_turn(url, history, call):
    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    with openai_client(url) as client:
        stream = client.chat.completions.create(
            model=MODEL_NAME,
            messages=history,
            tools=[tool],
            tool_choice={"type": "function", "function": {"name": "weather"}} if call else "auto",
            max_completion_tokens=_CALL_TOKENS if call else _TEXT_TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        *chunks, last = stream
    deltas = [chunk.choices[0].delta for chunk in chunks]
    if call:
        parts = [part for delta in deltas for part in delta.tool_calls or ()]
        arguments = "".join(part.function.arguments or "" for part in parts)
        assert json.loads(arguments)["city"] in CITIES
        function = {"name": parts[0].function.name, "arguments": arguments}
        made = {"id": parts[0].id, "type": "function", "function": function}
        history.append({"role": "assistant", "tool_calls": [made]})
        history.append({"role": "tool", "tool_call_id": made["id"], "content": RESULT})
    else:
        text = "".join(delta.content or "" for delta in deltas)
        assert text
        history += [{"role": "assistant", "content": text}, QUESTION]
    cached = last.usage.prompt_tokens_details
    return Turn(
        stream.response.headers, last.usage.prompt_tokens, cached.cached_tokens if cached else 0
    )


def responses_turn(url, history, call):
    with openai_client(url) as client:
        stream = client.responses.create(
            model=MODEL_NAME,
            input=history,
            tools=[{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}],
            tool_choice={"type": "function", "name": "weather"} if call else "auto",
            max_output_tokens=_CALL_TOKENS if call else _TEXT_TOKENS,
            temperature=0,
            store=False,
            stream=True,
        )
        first, *_, last = stream
    assert first.type == "response.created"
    if call:
        [made] = [item for item in last.response.output if item.type == "function_call"]
        assert json.loads(made.arguments)["city"] in CITIES
        history.append(made.model_dump(exclude_none=True))
        history.append({"type": "function_call_output", "call_id": made.call_id, "output": RESULT})
    else:
        assert last.response.output_text
        history += [{"role": "assistant", "content": last.response.output_text}, QUESTION]
    usage = last.response.usage
    return Turn(
        stream.response.headers, usage.input_tokens, usage.input_tokens_details.cached_tokens
    )


def messages_turn(url, history, call):
    with (
        anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=300) as client,
        client.messages.stream(
            model=MODEL_NAME,
            messages=history,
            tools=[{"name": "weather", "input_schema": SCHEMA}],
            tool_choice={"type": "tool", "name": "weather"} if call else {"type": "auto"},
            max_tokens=_CALL_TOKENS if call else _TEXT_TOKENS,
            extra_body={"temperature": 0},
        ) as stream,
    ):
        message = stream.get_final_message()
    if call:
        [made] = [block for block in message.content if block.type == "tool_use"]
        assert made.input["city"] in CITIES
        result = {"type": "tool_result", "tool_use_id": made.id, "content": RESULT}
        history.append({"role": "assistant", "content": [made.model_dump(exclude_none=True)]})
        history.append({"role": "user", "content": [result]})
    else:
        assert message.content[0].text
        history += [{"role": "assistant", "content": message.content[0].text}, QUESTION]
    cached_tokens = message.usage.cache_read_input_tokens or 0
    uncached_tokens = message.usage.input_tokens + (message.usage.cache_creation_input_tokens or 0)
    return Turn(stream.response.headers, uncached_tokens + cached_tokens, cached_tokens)

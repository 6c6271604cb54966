"""Turns a request in OpenAI's format into the tokens that vLLM would compute for it."""

import json
from contextlib import suppress
from hashlib import sha256
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from kvstore.analysis.trace.lines import fields_of

# vLLM passes these fields of a request on to the chat template.
_TEMPLATE_FIELDS = ("documents", "reasoning_effort", "continue_final_message")
# These would change what `apply_chat_template` returns, rather than the prompt.
_NOT_FOR_TEMPLATES = ("tokenize", "chat_template", "conversation", "tools")
_PROBE = "kvstore-probe"


class PromptTokenizer:
    """A model's tokenizer and chat template, as `convert` applies them to each request."""

    def __init__(self, model: str, chat_template: str | None = None) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the tokenizer of {model!r}: {error}") from None
        if chat_template:
            self._tokenizer.chat_template = chat_template
        self._knows_developers = "developer" in str(self._tokenizer.chat_template)
        self._needs_parts = self._drops_plain_text()
        self.media_parts = 0

    def prompts(self, body: dict[str, Any]) -> list[list[int]]:
        """Returns the tokens of each prompt. Only a completion may have more than one."""
        if body.get("messages"):
            return [self._encode(self._render(body), _flag(body, "add_special_tokens", False))]
        prompt = body["prompt"]
        prompts = prompt if isinstance(prompt, list) and not _is_tokens(prompt) else [prompt]
        if not all(isinstance(each, str) or _is_tokens(each) for each in prompts):
            raise ValueError("prompt must be text, token ids, or a list of either")
        special = _flag(body, "add_special_tokens", True)
        return [each if _is_tokens(each) else self._encode(each, special) for each in prompts]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # JSON can spell half of a surrogate pair, which the tokenizer does not take.
        text = text.encode(errors="replace").decode()
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return tokens

    def _drops_plain_text(self) -> bool:
        """Some templates loop over a message's parts, and print nothing for a string."""
        with suppress(TemplateError, TypeError, ValueError):
            messages = [{"role": "user", "content": _PROBE}]
            return _PROBE not in self._tokenizer.apply_chat_template(messages, tokenize=False)
        return False

    def _render(self, body: dict[str, Any]) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError("the model has no chat template: give --chat-template")
        messages = [self._message(each) for each in _objects(body, "messages")]
        tools = [_tool(each) for each in _objects(body, "tools")] or None
        settings = {name: body[name] for name in _TEMPLATE_FIELDS if name in body}
        settings["add_generation_prompt"] = _flag(body, "add_generation_prompt", True)
        given = body.get("chat_template_kwargs")
        # A template's variables may have capitals, so their names also go in as they are.
        own = fields_of(given) | given if isinstance(given, dict) else {}
        if "reasoning_effort" in body:
            own.setdefault("enable_thinking", body["reasoning_effort"] != "none")
        settings |= {name: each for name, each in own.items() if name not in _NOT_FOR_TEMPLATES}
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, **settings
            )
        # A template is a program, and may fail in any way on a request that it does not expect.
        except Exception as error:
            raise ValueError(f"the chat template refuses the request: {error}") from None
        return str(text)

    def _message(self, fields: dict[str, Any]) -> dict[str, Any]:
        if not (role := str(fields.get("role", "")).strip().lower()):
            raise ValueError("a message has no role")
        if role == "developer" and not self._knows_developers:
            role = "system"
        content = fields.get("content", [])
        texts = [self._text(each) for each in (content if isinstance(content, list) else [content])]
        message: dict[str, Any] = {"role": role, "content": "\n".join(filter(None, texts))}
        if self._needs_parts and role != "tool":
            message["content"] = [{"type": "text", "text": each} for each in texts]
        message |= {name: fields[name] for name in ("name", "tool_call_id") if name in fields}
        if calls := _objects(fields, "tool_calls"):
            message["tool_calls"] = [_tool_call(each) for each in calls]
        if reasoning := fields.get("reasoning") or fields.get("reasoning_content"):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return message

    def _text(self, part: object) -> str:
        if isinstance(part, str):
            return part
        if not (fields := fields_of(part)):
            raise ValueError("a message's content must be text or a list of parts")
        for name in ("text", "refusal", "thinking"):
            if name in fields:
                return str(fields[name])
        # Only the model's processor knows an image's tokens. This keeps different images apart.
        self.media_parts += 1
        return sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


def _flag(body: dict[str, Any], name: str, default: bool) -> bool:
    text = str(body.get(name, default)).strip().lower()
    if text not in ("true", "false", "1", "0"):
        raise ValueError(f"{name} must be true or false, not {body[name]!r:.40}")
    return text in ("true", "1")


def _objects(fields: dict[str, Any], name: str) -> list[dict[str, Any]]:
    values = fields.get(name, [])
    if not isinstance(values, list) or not all(isinstance(each, dict) for each in values):
        raise ValueError(f"{name} must be a list of objects")
    return [fields_of(each) for each in values]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Templates print a tool as JSON, so its fields are those that vLLM keeps, in its order."""
    function = fields_of(tool.get("function"))
    if "name" not in function:
        raise ValueError("a tool has no function with a name")
    kept = {name: function.get(name) for name in ("name", "description", "parameters")}
    if "strict" in function:
        kept["strict"] = function["strict"]
    return {"type": "function", "function": kept}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates expect the arguments as an object, where OpenAI's format has JSON in a string."""
    function = fields_of(call.get("function"))
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function["arguments"] = arguments if isinstance(arguments, dict) else {}
    return call | {"function": function}

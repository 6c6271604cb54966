"""What routing needs of a request's body. Whether the rest is valid is for vLLM to say."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import msgspec
from xxhash import xxh3_128_hexdigest

from kvstore_router.nesting import MAX_NESTING, check_nesting
from kvstore_router.proxy.cache_hints import CacheHints, read_hints
from kvstore_router.proxy.memory import pieces_of
from kvstore_router.proxy.paths import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES

TOKENIZE = "/tokenize"
_PARAMS = "kv_transfer_params"
_TEMPLATE_FIELDS = (
    *("add_generation_prompt", "chat_template", "chat_template_kwargs"),
    *("continue_final_message", "tools", "messages"),
)
_TEXT_PARTS = (
    *("text", "input_text", "output_text", "refusal", "thinking", "redacted_thinking"),
    *("reasoning_text", "tool_use", "tool_result", "tool_reference"),
)
# Claude Code sends this with a new hash in every request, and vLLM leaves it out of the prompt.
_BILLING_NOTE = "x-anthropic-billing-header"
_DECODE_FIELDS = ("max_completion_tokens", "min_tokens", "stream_options", "background")
_RETENTION_PARAMS = ("max_offload_tokens", "kvstore_retain_s", "kvstore_ttl_s")
_MODEL_IN_FORM = re.compile(rb'; name="model"\r\n(?:[^\r\n]{1,256}\r\n){0,4}\r\n([^\r\n]{1,1024})')


def model_in(raw: bytes, content_type: str) -> str | None:
    """Returns the model that the body of a request for any other path names."""
    if content_type == "multipart/form-data":
        return found[1].decode(errors="replace") if (found := _MODEL_IN_FORM.search(raw)) else None
    try:
        return Prompt.parse("", raw).model
    except ValueError:
        return None


@dataclass
class Prompt:
    """A request's path, and its JSON body as it came and parsed."""

    path: str
    raw: bytes
    body: dict[str, Any]

    @classmethod
    def parse(cls, path: str, raw: bytes) -> Self:
        """Raises ValueError."""
        try:
            if not isinstance(body := _decode(raw), dict):
                raise ValueError(f"it is of type {type(body).__name__}")
            # Counting brackets is far quicker than visiting every token id, but not every message.
            is_flat = path in (COMPLETIONS, EMBEDDINGS)
            if not is_flat or raw.count(b"[") + raw.count(b"{") > MAX_NESTING:
                check_nesting(body)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the body must be a JSON object: {error}") from None
        return cls(path, raw, body)

    @property
    def model(self) -> str | None:
        return self._string("model")

    @property
    def salt(self) -> str | None:
        return self._string("cache_salt")

    @property
    def previous_response_id(self) -> str | None:
        return self._string("previous_response_id") if self.path == RESPONSES else None

    @property
    def generates(self) -> bool:
        return self.path != EMBEDDINGS

    @cached_property
    def token_ids(self) -> list[int] | None:
        """If the caller gave them. Deriving their keys checks the ones after the first."""
        given = None if self._is_conversation else self._plain_prompt
        return given if isinstance(given, list) and given and type(given[0]) is int else None

    def to_tokenize(self) -> tuple[str, bytes] | None:
        """Returns the path and body with which vLLM gives the tokens.

        There is none for media, which vLLM would download once more, or for a stored conversation.
        """
        fields = self._fields("model", "add_special_tokens")
        if not self._is_conversation:
            text = self._plain_prompt
            return (TOKENIZE, _encode(fields | {"prompt": text})) if isinstance(text, str) else None
        if self._conversation.has_media or self.previous_response_id:
            return None
        if self.path in (MESSAGES, RESPONSES):
            return f"{self.path}/render", self.raw
        fields["add_generation_prompt"] = self.path == CHAT
        return TOKENIZE, _encode(fields | self._fields(*_TEMPLATE_FIELDS))

    @cached_property
    def text(self) -> bytes:
        """A stand-in for the tokens: prompts that begin alike do so here too."""
        content = self._conversation.content if self._is_conversation else self._plain_prompt
        return _encode([self.model, self.salt, content], sort_keys=True)

    @cached_property
    def pieces(self) -> list[int]:
        return pieces_of(self.text)

    @cached_property
    def hints(self) -> CacheHints:
        return read_hints(self.body)

    def for_answer(self, handed_on: dict[str, Any], explain: bool) -> bytes:
        """Returns the body as it came, with what the connector must be told added."""
        params = self._params(handed_on, explain)
        if not self.generates or params == self._given_params:
            return self.raw
        if self.body and _PARAMS not in self.body and self.raw[:1] + self.raw[-1:] == b"{}":
            return b'%s,"%s":%s}' % (self.raw[:-1], _PARAMS.encode(), _encode(params))
        return json.dumps(self.body | {_PARAMS: params}).encode()

    def for_prefill(self) -> bytes:
        body = {name: value for name, value in self.body.items() if name not in _DECODE_FIELDS}
        if self.path == RESPONSES:
            body |= {"max_output_tokens": 1, "store": False}
        else:
            body |= {"max_tokens": 1}
        params = self._params({"do_remote_decode": True}, explain=False)
        return json.dumps(body | {"stream": False, _PARAMS: params}).encode()

    def _params(self, hand_over: dict[str, Any], explain: bool) -> dict[str, Any]:
        """The caller's own retention holds on every replica, and outranks a translation."""
        given = self._given_params
        if hand_over:
            kept = (*_RETENTION_PARAMS, "kvstore_explain")
            given = {name: given[name] for name in kept if name in given}
        ours: dict[str, Any] = {}
        if self.hints.retain_s:
            ours["kvstore_retain_s"] = self.hints.retain_s
        # Of vLLM's streams, only that of a response ends with the connector's parameters.
        if explain and (self.path == RESPONSES or not self.body.get("stream")):
            ours["kvstore_explain"] = True
        return ours | given | hand_over

    @property
    def _given_params(self) -> dict[str, Any]:
        return given if isinstance(given := self.body.get(_PARAMS), dict) else {}

    @property
    def _is_conversation(self) -> bool:
        return "messages" in self.body if self.path == EMBEDDINGS else self.path != COMPLETIONS

    @property
    def _plain_prompt(self) -> Any:
        """A batch goes where its first prompt would."""
        given = self.body.get("prompt" if self.path == COMPLETIONS else "input")
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        return given[0] if given and is_batch else given

    @cached_property
    def _conversation(self) -> "_Conversation":
        return _Conversation(self.body, self.path == RESPONSES)

    def _string(self, name: str) -> str | None:
        value = self.body.get(name)
        return value if value and isinstance(value, str) else None

    def _fields(self, *names: str) -> dict[str, Any]:
        return {name: self.body[name] for name in names if name in self.body}


class _Conversation:
    """Tools, system prompt and messages, less what changes from turn to turn but is no token.

    A digest takes the place of each image or other media.
    """

    def __init__(self, body: dict[str, Any], is_response: bool) -> None:
        self.has_media = False
        system = self._parts(body.get("instructions" if is_response else "system"))
        messages = self._items(body.get("input" if is_response else "messages"))
        self.content = [self._items(body.get("tools")), system, messages]

    def _items(self, items: object) -> object:
        return list(map(self._item, items)) if isinstance(items, list) else items

    def _item(self, item: object) -> object:
        if not isinstance(item, dict):
            return item
        return {
            name: self._parts(value) if name in ("content", "output") else value
            for name, value in item.items()
            if name != "cache_control"
        }

    def _parts(self, parts: object) -> object:
        if not isinstance(parts, list):
            return parts
        kept: list[object] = []
        for part in parts:
            if isinstance(part, dict) and part.get("type") not in _TEXT_PARTS:
                self.has_media = True
                kept.append(xxh3_128_hexdigest(_encode(self._item(part))))
            elif not (isinstance(part, dict) and _is_billing_note(part.get("text"))):
                kept.append(self._item(part))
        return kept


def _is_billing_note(text: object) -> bool:
    return isinstance(text, str) and text.startswith(_BILLING_NOTE)


def _decode(raw: bytes) -> object:
    """vLLM also takes what only Python's slower parser does: a BOM, NaN or half a surrogate."""
    try:
        return msgspec.json.decode(raw)
    except ValueError:
        return json.loads(raw)


def _encode(value: object, sort_keys: bool = False) -> bytes:
    try:
        return msgspec.json.encode(value, order="sorted" if sort_keys else None)
    except UnicodeEncodeError:
        return json.dumps(value, sort_keys=sort_keys).encode()

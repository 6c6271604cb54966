"""What routing needs of a request's body. Whether the rest is valid is for vLLM to say."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from xxhash import xxh3_128_hexdigest

from kvstore_router.nesting import check_nesting
from kvstore_router.proxy.cache_hints import CacheHints, read_hints

COMPLETIONS, CHAT, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/messages"
_TEMPLATE_FIELDS = (
    *("add_generation_prompt", "chat_template", "chat_template_kwargs"),
    *("continue_final_message", "tools", "messages"),
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
_DECODE_FIELDS = ("max_completion_tokens", "min_tokens", "stream_options")
_RETENTION_PARAMS = ("max_offload_tokens", "kvstore_retain_s", "kvstore_ttl_s")


@dataclass
class Prompt:
    """A request's path and parsed JSON body."""

    path: str
    body: dict[str, Any]

    @classmethod
    def parse(cls, path: str, raw: bytes) -> Self:
        """Raises ValueError."""
        try:
            if not isinstance(body := json.loads(raw), dict):
                raise ValueError(f"it is of type {type(body).__name__}")
            check_nesting(body)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the body must be a JSON object: {error}") from None
        return cls(path, body)

    @property
    def model(self) -> object:
        return self.body.get("model")

    @property
    def salt(self) -> str | None:
        salt = self.body.get("cache_salt")
        return salt if salt and isinstance(salt, str) else None

    @cached_property
    def token_ids(self) -> list[int] | None:
        """If the caller gave them."""
        given = self._completion_prompt if self.path == COMPLETIONS else None
        return given if isinstance(given, list) and set(map(type, given)) == {int} else None

    @cached_property
    def to_tokenize(self) -> dict[str, Any] | None:
        """The body for vLLM's /tokenize. Not for media, which that would download once more."""
        common = self._fields("model", "add_special_tokens")
        if self.path == MESSAGES:
            return None
        if self.path == COMPLETIONS:
            text = self._completion_prompt
            return common | {"prompt": text} if isinstance(text, str) else None
        if self._messages != self.body.get("messages"):
            return None
        return common | self._fields(*_TEMPLATE_FIELDS)

    @cached_property
    def text(self) -> bytes:
        """A stand-in for the tokens: prompts that begin alike do so here too."""
        if self.path != COMPLETIONS:
            content = [self.body.get("tools"), self.body.get("system"), self._messages]
        else:
            content = self._completion_prompt
        return json.dumps([self.model, self.salt, content], sort_keys=True).encode()

    @cached_property
    def hints(self) -> CacheHints:
        return read_hints(self.body)

    def for_answer(self, raw: bytes) -> bytes:
        """Returns the body as it came, unless a hint must be added."""
        return self._with_params(self.body, {}) if self.hints.retain_s else raw

    def for_prefill(self) -> bytes:
        body = {name: value for name, value in self.body.items() if name not in _DECODE_FIELDS}
        body |= {"max_tokens": 1, "stream": False}
        return self._with_params(body, {"do_remote_decode": True})

    def for_decode(self, handed_on: dict[str, Any]) -> bytes:
        """Raises ValueError."""
        check_nesting(handed_on)
        return self._with_params(self.body, handed_on)

    def _with_params(self, body: dict[str, Any], ours: dict[str, Any]) -> bytes:
        """The caller's own retention holds on every replica, and outranks a translation."""
        given = body.get("kv_transfer_params")
        given = given if isinstance(given, dict) else {}
        if ours:
            given = {name: given[name] for name in _RETENTION_PARAMS if name in given}
        translated = {"kvstore_retain_s": self.hints.retain_s} if self.hints.retain_s else {}
        return json.dumps(body | {"kv_transfer_params": translated | given | ours}).encode()

    @property
    def _completion_prompt(self) -> Any:
        """A batch goes where its first prompt would."""
        given = self.body.get("prompt")
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        return given[0] if given and is_batch else given

    @cached_property
    def _messages(self) -> object:
        """With a digest in place of each image or other media."""
        messages = self.body.get("messages")
        return list(map(_without_media, messages)) if isinstance(messages, list) else messages

    def _fields(self, *names: str) -> dict[str, Any]:
        return {name: self.body[name] for name in names if name in self.body}


def _without_media(message: object) -> object:
    if not (isinstance(message, dict) and isinstance(parts := message.get("content"), list)):
        return message
    content = [
        xxh3_128_hexdigest(json.dumps(part).encode())
        if isinstance(part, dict) and part.get("type") not in _TEXT_PARTS
        else part
        for part in parts
    ]
    return message | {"content": content}

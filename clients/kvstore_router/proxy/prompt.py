"""What routing needs of a request's body. Whether the rest is valid is for vLLM to say."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from xxhash import xxh3_128_hexdigest

from kvstore_router.nesting import check_nesting

CHAT = "/v1/chat/completions"
_TEMPLATE_FIELDS = (
    *("add_generation_prompt", "chat_template", "chat_template_kwargs"),
    *("continue_final_message", "tools", "messages"),
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
_DECODE_FIELDS = ("max_completion_tokens", "min_tokens", "stream_options")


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
        given = None if self.path == CHAT else self._completion_prompt
        return given if isinstance(given, list) and set(map(type, given)) == {int} else None

    @cached_property
    def to_tokenize(self) -> dict[str, Any] | None:
        """The body for vLLM's /tokenize. Not for media, which that would download once more."""
        common = self._fields("model", "add_special_tokens")
        if self.path != CHAT:
            text = self._completion_prompt
            return common | {"prompt": text} if isinstance(text, str) else None
        if self._messages != self.body.get("messages"):
            return None
        return common | self._fields(*_TEMPLATE_FIELDS)

    @cached_property
    def text(self) -> bytes:
        """A stand-in for the tokens: prompts that begin alike do so here too."""
        if self.path == CHAT:
            content = [self.body.get("tools"), self._messages]
        else:
            content = self._completion_prompt
        return json.dumps([self.model, self.salt, content], sort_keys=True).encode()

    def for_prefill(self) -> bytes:
        body = {name: value for name, value in self.body.items() if name not in _DECODE_FIELDS}
        body |= {"max_tokens": 1, "stream": False}
        return json.dumps(body | {"kv_transfer_params": {"do_remote_decode": True}}).encode()

    def for_decode(self, handed_on: object) -> bytes:
        """Raises ValueError."""
        check_nesting(handed_on)
        return json.dumps(self.body | {"kv_transfer_params": handed_on}).encode()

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

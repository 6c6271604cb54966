"""Derives prefix keys from tokens. docs/client.md gives the byte format, which never changes."""

import operator
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import repeat
from typing import Any, NamedTuple, Protocol

KEY_BYTES = 16
_TOKEN_BYTES = 4
_DOMAIN = b"kvstore keys v1"
_PART_DOMAIN = b"kvstore part v1"
_REMEMBERED_KEYS = 1 << 16
_model_by_key: list[dict[bytes, str]] = [{}, {}]  # the newer first


class Media(NamedTuple):
    """An image or other input for which the prompt has only placeholder tokens."""

    start_token: int
    digest: bytes | str


class _Array(Protocol):
    """A NumPy array or a tensor of token ids."""

    def tolist(self) -> Any: ...


@dataclass(frozen=True)
class Namespace:
    """Everything about an engine that changes the bytes of a block.

    A connector builds one and calls `keys` for each prompt. Engines with equal namespaces derive
    equal keys, and so can load each other's blocks.
    """

    model: str
    revision: str
    layout: str
    block_tokens: int

    def __post_init__(self) -> None:
        for name in ("model", "revision", "layout"):
            if not isinstance(value := getattr(self, name), str):
                raise TypeError(f"{name} must be a string, not {value!r}")
        if not 1 <= operator.index(self.block_tokens) < 1 << 32:
            raise ValueError(f"block_tokens must be from 1 to 2**32 - 1, not {self.block_tokens}")

    def keys(
        self,
        token_ids: Sequence[int] | _Array,
        salt: str | bytes | None = None,
        adapter: str | bytes | None = None,
        media: Iterable[tuple[int, bytes | str]] = (),
        *,
        after: Sequence[bytes] = (),
    ) -> list[bytes]:
        """One key for each full block. A key stands for its block and all before it.

        `adapter` must identify the adapter's weights, not only its name. To extend a chain
        without hashing it again, give its keys as `after` and only the tokens that follow them.
        """
        tokens = _pack_tokens(token_ids)
        media_by_block = self._pack_media(media)
        names = (self.model, self.revision, self.layout, adapter, salt)
        root = _DOMAIN + struct.pack("<I", self.block_tokens) + b"".join(map(_pack_field, names))

        key = after[-1] if after else sha256(root).digest()[:KEY_BYTES]
        keys = list(after)
        step = self.block_tokens * _TOKEN_BYTES
        for start in range(0, len(tokens) - step + 1, step):
            content = tokens[start : start + step] + media_by_block.get(len(keys), b"")
            key = sha256(key + content).digest()[:KEY_BYTES]
            keys.append(key)
        _remember(keys[len(after) :], self.model)
        return keys

    def _pack_media(self, media: Iterable[tuple[int, bytes | str]]) -> dict[int, bytes]:
        by_block: dict[int, bytes] = {}
        for start_token, digest in sorted(media, key=operator.itemgetter(0)):
            if start_token < 0 or not digest:
                raise ValueError(
                    "media needs a start token of 0 or more and a digest, "
                    f"not ({start_token!r}, {digest!r})"
                )
            block = start_token // self.block_tokens
            record = struct.pack("<Q", start_token) + _pack_field(digest)
            by_block[block] = by_block.get(block, b"") + record
        return by_block


def model_of(key: bytes) -> str | None:
    """Returns the model's name if this process derived the key recently, and None otherwise.

    `Client.put` is given only keys, and uses this to label its blocks for `kvstore purge`.
    """
    return next(filter(None, (models.get(key) for models in _model_by_key)), None)


def _remember(keys: list[bytes], model: str) -> None:
    if len(_model_by_key[0]) > _REMEMBERED_KEYS:
        _model_by_key[:] = {}, _model_by_key[0]
    _model_by_key[0].update(zip(keys, repeat(model)))


def part_keys(keys: Sequence[bytes], parts: Sequence[str]) -> list[bytes]:
    """Returns the keys of blocks that are stored in named parts, such as one for each KV head.

    The parts of the first block come first. Without parts, a block is stored under its own key.
    """
    if not parts:
        return list(keys)
    names = [_pack_field(part) for part in parts]
    return [
        sha256(_PART_DOMAIN + key + name).digest()[:KEY_BYTES] for key in keys for name in names
    ]


def _pack_tokens(token_ids: Sequence[int] | _Array) -> bytes:
    tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    try:
        return struct.pack(f"<{len(tokens)}I", *tokens)
    except struct.error as error:
        raise ValueError(
            f"token_ids must be one flat sequence of integers from 0 to 2**32 - 1: {error}"
        ) from None


def _pack_field(value: str | bytes | None) -> bytes:
    """Puts the length first, so that no two lists of fields give the same bytes."""
    if value is None:
        return b"\0"
    if not isinstance(value, str | bytes):
        raise TypeError(f"a salt, adapter or digest must be str or bytes, not {value!r}")
    data = value.encode() if isinstance(value, str) else value
    return b"\1" + struct.pack("<Q", len(data)) + data

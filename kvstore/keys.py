"""Derives prefix keys from tokens. docs/client.md gives the byte format, which never changes."""

import operator
import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

KEY_BYTES = 16
_TOKEN_BYTES = 4
_DOMAIN = b"kvstore keys v1"
_PART_DOMAIN = b"kvstore part v1"
_SALT_DOMAIN = b"kvstore salt v1"
# A prompt is cut into runs, and a cluster keeps each run on one shard. The first runs are short, so
# that prompts with the same opening do not fill one shard. The next are longer, so that a common
# prompt needs few shards. The rest are short again, so that a long prefix spreads evenly.
_FIRST_RUN_STARTS = (0, 512, 1024, 2048, 4096, 6144, 8192)
_LATER_RUN_TOKENS = 1024


class Key(bytes):
    """A key that knows where it came from, which tells a cluster where to keep its block.

    It equals the plain bytes, and those still find the block, with more round trips.
    """

    run: int
    end_token: int
    block_tokens: int
    model: str
    salt: int


def salt_tag(salt: str | bytes | None) -> int:
    """Returns the 64-bit hash by which a purge finds a salt's blocks, or 0 for no salt."""
    if salt is None:
        return 0
    return int.from_bytes(sha256(_SALT_DOMAIN + _pack_field(salt)).digest()[:8], "little") or 1


def next_run_start(token: int) -> int:
    """Returns the first token from this one on at which a run starts."""
    if token > _FIRST_RUN_STARTS[-1]:
        return token + -token % _LATER_RUN_TOKENS
    return _FIRST_RUN_STARTS[bisect_left(_FIRST_RUN_STARTS, token)]


def starts_a_run(start_token: int, block_tokens: int) -> bool:
    """Returns whether the block that begins at this token is the first of a run."""
    return next_run_start(start_token - block_tokens + 1) <= start_token


def run_named_by(first_key: bytes) -> int:
    """Returns a 32-bit number for a run. It is never 0, which stands for no run."""
    return xxh3_64_intdigest(first_key) & 0xFFFFFFFF or 1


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
        run, end_token = self._end_of(after)
        run_start = next_run_start(end_token - self.block_tokens + 1)
        step, tag = self.block_tokens * _TOKEN_BYTES, salt_tag(salt)
        for start in range(0, len(tokens) - step + 1, step):
            content = tokens[start : start + step] + media_by_block.get(len(keys), b"")
            key = Key(sha256(key + content).digest()[:KEY_BYTES])
            if end_token >= run_start:
                run, run_start = run_named_by(key), next_run_start(end_token + 1)
            end_token += self.block_tokens
            key.__dict__ = {
                "run": run,
                "end_token": end_token,
                "block_tokens": self.block_tokens,
                "model": self.model,
                "salt": tag,
            }
            keys.append(key)
        return keys

    def _end_of(self, chain: Sequence[bytes]) -> tuple[int, int]:
        """Returns the run of the chain's last block, and the number of tokens in the chain."""
        if chain and isinstance(last := chain[-1], Key):
            return last.run, last.end_token
        for index in reversed(range(len(chain))):
            if starts_a_run(index * self.block_tokens, self.block_tokens):
                return run_named_by(chain[index]), len(chain) * self.block_tokens
        return 0, 0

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


def part_keys(keys: Sequence[bytes], parts: Sequence[str]) -> list[bytes]:
    """Returns the keys of blocks that are stored in named parts, such as one for each KV head.

    The parts of the first block come first. Without parts, a block is stored under its own key.
    """
    if not parts:
        return list(keys)
    names = [_pack_field(part) for part in parts]
    pieces: list[bytes] = []
    for key in keys:
        origin = vars(key) if isinstance(key, Key) else None
        for name in names:
            piece = sha256(_PART_DOMAIN + key + name).digest()[:KEY_BYTES]
            if origin:
                piece = Key(piece)
                piece.__dict__ = origin  # Sharing it halves the time and the memory.
            pieces.append(piece)
    return pieces


def _pack_tokens(token_ids: Sequence[int] | _Array) -> bytes:
    array: Any = token_ids
    if getattr(array, "dtype", None) == "<u4" and array.ndim == 1:
        return bytes(array.tobytes())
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

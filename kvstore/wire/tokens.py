"""Tokens, and the files that hold one on each line."""

import os
from collections.abc import Callable, Iterable

from kvstore.base.limits import MAX_TOKEN_BYTES, MAX_VALID_TOKENS
from kvstore.base.watched_files import WatchedFiles

# A token, or a function that returns the one to send now.
TokenSource = str | Callable[[], str]
# A ticket begins with this many bytes that name its arena. The rest depends on the token.
ARENA_ID_BYTES = 16
_MAX_FILE_CHARACTERS = 2 * MAX_VALID_TOKENS * MAX_TOKEN_BYTES


def check_tokens(given: Iterable[str]) -> tuple[str, ...]:
    """Raises ValueError with a message that never quotes a token."""
    tokens = tuple(token.strip() for token in given)
    if not 1 <= len(tokens) <= MAX_VALID_TOKENS:
        raise ValueError(f"it must have from 1 to {MAX_VALID_TOKENS} tokens, not {len(tokens)}")
    if not all(0 < len(token.encode()) <= MAX_TOKEN_BYTES for token in tokens):
        raise ValueError(f"a token must have from 1 to {MAX_TOKEN_BYTES} bytes")
    return tokens


def read_tokens(path: str | os.PathLike[str]) -> tuple[str, ...]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
        if len(text) > _MAX_FILE_CHARACTERS:
            raise ValueError(f"it is over the limit of {_MAX_FILE_CHARACTERS:,} characters")
        lines = [line.strip() for line in text.splitlines()]
        # A comment is easy to guess, so it must never count as a token.
        tokens = [line for line in lines if line and not line.startswith("#")]
        if not all(token.isprintable() for token in tokens):
            raise ValueError("a token has a character that cannot be printed")
        return check_tokens(tokens)
    except UnicodeDecodeError:
        raise ValueError(f"cannot use {path} for tokens: it is not UTF-8 text") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot use {path} for tokens: {error}") from None


def token_variables() -> tuple[str | None, str | None]:
    """Returns a client's token and its token file from the environment. The file wins."""
    path = os.environ.get("KVSTORE_TOKEN_FILE")
    return None if path else os.environ.get("KVSTORE_TOKEN"), path


def follow_tokens(
    token: str | None, path: str | os.PathLike[str] | None
) -> Callable[[], tuple[str, ...]]:
    """Returns a function that gives the token, or those that the file has at the time."""
    if not path:
        fixed = check_tokens([token]) if token and token.strip() else ()
        return lambda: fixed
    if token:
        raise ValueError(f"give either a token or the token file {path}, and not both")
    return WatchedFiles([path], lambda: read_tokens(path)).refresh


def token_source(token: str | None, path: str | os.PathLike[str] | None) -> TokenSource:
    """Returns a function that gives the token to send, or "" if there is none."""
    tokens = follow_tokens(token, path)
    return (lambda: tokens()[0]) if tokens() else ""

"""The cache salts by which `kvstore verify` chooses where a server takes a prompt's KV from.

A request salted `kvstore-verify.ID` never loads, and saves at once. Sent again, it hits the
engine's own cache. A request salted `kvstore-verify.ID.NONCE` is new to the engine's own cache, but
loads what the first kind saved, and saves nothing. The answer to either says what was loaded.
"""

from dataclasses import dataclass
from typing import Self

SALT_PREFIX = "kvstore-verify."
# Fields of the answer's `kv_transfer_params`.
LOADED_TOKENS = "kvstore_loaded_tokens"
BLOCK_TOKENS = "kvstore_block_tokens"


@dataclass(frozen=True)
class Probe:
    """`salt` is the one that goes into the tier's keys."""

    salt: str
    reloads: bool

    @classmethod
    def of(cls, cache_salt: str | None) -> Self | None:
        if not cache_salt or not cache_salt.startswith(SALT_PREFIX):
            return None
        name, _, nonce = cache_salt.removeprefix(SALT_PREFIX).partition(".")
        return cls(SALT_PREFIX + name, reloads=bool(nonce))

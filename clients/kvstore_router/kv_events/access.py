"""Only a client of the tier may report to the event service, whose answers contain prompts."""

import hmac
from collections.abc import Mapping

from kvstore.wire.tokens import follow_tokens, token_variables

_HEADER = "Authorization"


class Access:
    """The tier's tokens as the KVSTORE_TOKEN variables give them, for a connector or the service.

    Reports travel without TLS. So they carry a digest of the token, which no shard accepts.
    """

    def __init__(self) -> None:
        self._tokens = follow_tokens(*token_variables())

    def headers(self) -> dict[str, str]:
        return {_HEADER: _bearer(tokens[0])} if (tokens := self._tokens()) else {}

    def admits(self, headers: Mapping[str, str]) -> bool:
        """As a shard does, it accepts every token of its file, and anyone if it has none."""
        shown, tokens = headers.get(_HEADER, "").encode(errors="replace"), self._tokens()
        return not tokens or any(hmac.compare_digest(shown, _bearer(t).encode()) for t in tokens)


def _bearer(token: str) -> str:
    return "Bearer " + hmac.digest(token.encode(), b"kvstore events", "sha256").hex()

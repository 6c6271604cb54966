"""A shared KV cache tier for LLM inference."""

from kvstore.base.token_causes import TokenCause
from kvstore.client import Client, connect
from kvstore.client.replica import Replica
from kvstore.client.scoring import Profile, Score
from kvstore.keys import Media, Namespace
from kvstore.wire.tls import Tls

__all__ = [
    "Client",
    "Media",
    "Namespace",
    "Profile",
    "Replica",
    "Score",
    "Tls",
    "TokenCause",
    "connect",
]

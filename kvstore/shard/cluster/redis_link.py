"""Reaches the Redis server that has a cluster's keys: directly, by Sentinel or in cluster mode."""

from contextlib import closing
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from kvstore.wire.address import Address

_TIMEOUT_S = 1.0
_SENTINEL = "+sentinel"
# The error quotes no part of the URL, because a mistyped password can end up anywhere in it.
_FORMS = (
    "--redis must be like redis://HOST:6379/0, rediss://…, unix://… or "
    "redis+sentinel://HOST:26379,HOST:26379/SERVICE/0. The database is a number, so use "
    "--redis-prefix to name a cluster. In a password, write # / ? as %23 %2F %3F"
)


class RedisLink:
    """The connection of `Membership`, which calls it under its own lock.

    After any failure the caller calls `reset`, and the next `client` finds the server anew. That
    covers a failover of any kind: a name that points elsewhere, a new primary, or a moved slot.
    """

    def __init__(self, url: str, prefix: str | None = None) -> None:
        self._prefix = prefix
        self._client: redis.Redis | None = None
        try:
            self._parse(url.strip())
            for address in self._addresses:
                # This checks the options, and does not connect.
                self._open(address).connection_pool.make_connection()
        except (ValueError, TypeError):
            raise ValueError(_FORMS) from None

    def key(self, name: str) -> str:
        """In cluster mode, the braces keep all of a cluster's keys on one server."""
        if self._prefix:
            return f"{{kvstore:{self._prefix}}}:{name}"
        return f"{{kvstore}}:{name}" if self._cluster_mode else f"kvstore:{name}"

    def client(self) -> redis.Redis:
        if not self._client:
            self._client = self._find_primary() if self._service else self._find_slot()
        return self._client

    def reset(self) -> None:
        if self._client:
            self._client.close()
        self._client = None
        self._addresses.append(self._addresses.pop(0))

    def _parse(self, url: str) -> None:
        parts, self._cluster_mode, self._service = urlsplit(url), False, ""
        self._credentials, at, self.location = parts.netloc.rpartition("@")
        self._credentials += at
        self._scheme, self._path = parts.scheme.removesuffix(_SENTINEL), parts.path.rstrip("/")
        self._query = parts.query
        self._addresses = [each for each in self.location.split(",") if each.strip()] or [""]
        is_cut_password = "@" in parts.path + parts.query and not at and self._scheme != "unix"
        if parts.fragment or is_cut_password:
            raise ValueError
        if parts.scheme.endswith(_SENTINEL):
            self._service, slash, database = self._path.removeprefix("/").partition("/")
            self._path = slash + database
            if not self._service:
                raise ValueError
        if self._scheme == "unix":
            self.location = parts.path
        elif self._path and not self._path[1:].isdecimal():
            raise ValueError
        self.host = urlsplit(f"//{self._addresses[0]}").hostname

    def _open(self, address: str, is_sentinel: bool = False) -> redis.Redis:
        options = parse_qs(self._query)
        password = options.pop("sentinel_password", [None])[0]
        more: dict[str, Any] = {"password": password} if is_sentinel else {}
        place = address if is_sentinel else self._credentials + address + self._path
        return redis.Redis.from_url(
            f"{self._scheme}://{place}?{urlencode(options, doseq=True)}",
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            **more,
        )

    def _find_primary(self) -> redis.Redis:
        with closing(self._open(self._addresses[0], is_sentinel=True)) as sentinel:
            found = sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)  # type: ignore[no-untyped-call]
        if not found:
            raise redis.ResponseError(f"Sentinel knows no service {self._service!r}")
        return self._open(str(Address(found[0].decode(), int(found[1]))))

    def _find_slot(self) -> redis.Redis:
        """Returns the named server, or in cluster mode the one that it says has our keys."""
        client = self._open(self._addresses[0])
        try:
            slots = client.execute_command("CLUSTER", "SLOTS")  # type: ignore[no-untyped-call]
        except redis.ResponseError:
            return client
        client.close()
        self._cluster_mode = True
        slot = key_slot(self.key("shards").encode())
        for first, last, (host, port, *_), *_ in slots:
            if first <= slot <= last:
                return self._open(str(Address(host.decode() if host else self.host or "", port)))
        raise redis.ConnectionError("no server of the Redis cluster has our keys")

"""The tokens and certificates that admit callers to a shard, which may change while it runs."""

import hmac
import logging
import secrets
import ssl
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import grpc

from kvstore.base.watched_files import WatchedFiles
from kvstore.shard.quotas import Quota, read_quotas
from kvstore.shard.settings import Settings
from kvstore.wire.control import Credentials
from kvstore.wire.tokens import ARENA_ID_BYTES, read_tokens

_POLL_S = 0.25
_log = logging.getLogger("kvstore.shard")


class _Tokens(NamedTuple):
    by_tenant: dict[str, tuple[str, ...]]
    admin: tuple[str, ...]
    tenant_by_ticket: dict[bytes, str]


class _Certificates(NamedTuple):
    frames: ssl.SSLContext
    control: grpc.ServerCertificateConfiguration


class Access:
    """Says whose a token or a ticket is, and gives both ports their certificates.

    Each token has its own ticket, which is withdrawn with it. Only `follow_files` reads the files
    again. It replaces whole values, so there is no lock.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._key = secrets.token_bytes(32)
        # These stay as they were first read. Without --tenants, the only one has an empty name.
        self.quotas: list[Quota] = []
        paths = [settings.tenants, settings.token_file, settings.admin_token_file]
        self._tokens = WatchedFiles(paths, self._read_tokens)
        self.has_admin_token = bool(self._tokens.value.admin)
        self._tls = tls = settings.tls
        self._certificates = tls and WatchedFiles(tls.paths, self._read_certificates)

    @property
    def needs_token(self) -> bool:
        return bool(self.quotas[0].tokens)

    def follow_files(self) -> None:
        while True:
            time.sleep(_POLL_S)
            self._tokens.refresh()
            if self._certificates:
                self._certificates.refresh()

    def tenant_of(self, token: str) -> str | None:
        by_tenant = self._tokens.value.by_tenant
        return next((name for name, own in by_tenant.items() if not own or _has(own, token)), None)

    def is_admin(self, token: str) -> bool:
        return _has(self._tokens.value.admin, token)

    def ticket(self, tenant: str, token: str) -> bytes:
        arena_id = hmac.digest(self._key, tenant.encode(), "sha256")[:ARENA_ID_BYTES]
        shown = token if self.needs_token else ""
        return arena_id + hmac.digest(self._key, arena_id + shown.encode(), "sha256")[:16]

    def tenant_of_ticket(self, ticket: bytes) -> str | None:
        return self._tokens.value.tenant_by_ticket.get(ticket)

    def credentials(self) -> dict[str, Credentials]:
        """Returns what this shard shows other shards, for each tenant."""
        names = [quota.name for quota in self.quotas]
        return {name: Credentials(partial(self._first_token, name), self._tls) for name in names}

    def frames_context(self) -> ssl.SSLContext | None:
        return self._certificates.value.frames if self._certificates else None

    def bind(self, server: grpc.Server, address: str) -> int:
        if not (certificates := self._certificates):
            return server.add_insecure_port(address)
        in_use = certificates.value.control

        def fetch_if_new() -> grpc.ServerCertificateConfiguration | None:
            nonlocal in_use
            before, in_use = in_use, certificates.value.control
            return None if in_use is before else in_use

        credentials = grpc.dynamic_ssl_server_credentials(
            in_use,
            fetch_if_new,  # type: ignore[arg-type]  # gRPC documents None, and its stubs lack it.
            self._settings.mutual_tls,
        )
        return server.add_secure_port(address, credentials)

    def _first_token(self, tenant: str) -> str:
        return next(iter(self._tokens.value.by_tenant[tenant]), "")

    def _read_quotas(self) -> list[Quota]:
        settings = self._settings
        if settings.tenants:
            return read_quotas(settings.tenants)
        if settings.token_file:
            return [Quota("", read_tokens(settings.token_file))]
        return [Quota("", (settings.token,) if settings.token else ())]

    def _read_tokens(self) -> _Tokens:
        settings = self._settings
        now = {quota.name: quota for quota in self._read_quotas()}
        self.quotas = self.quotas or list(now.values())
        # A file that was cut off between two tenants is still valid TOML.
        if missing := [quota.name for quota in self.quotas if quota.name not in now]:
            raise ValueError(f"{settings.tenants} lacks [{missing[0]}]: restart to remove a tenant")
        by_tenant = {quota.name: now[quota.name].tokens for quota in self.quotas}
        admin: tuple[str, ...] = (settings.admin_token,) if settings.admin_token else ()
        if settings.admin_token_file:
            admin = read_tokens(settings.admin_token_file)
        if any(set(admin) & set(tokens) for tokens in by_tenant.values()):
            raise ValueError("--admin-token must differ from every tenant's token")
        if {replace(each, tokens=by_tenant[each.name]) for each in self.quotas} != {*now.values()}:
            _log.warning("%s has changes beyond tokens, which need a restart", settings.tenants)
        tenant_by_ticket = {
            self.ticket(name, token): name
            for name, tokens in by_tenant.items()
            for token in tokens or [""]
        }
        return _Tokens(by_tenant, admin, tenant_by_ticket)

    def _read_certificates(self) -> _Certificates:
        settings, cert = self._settings, self._settings.tls_cert
        assert self._tls
        assert cert
        # This also checks the files, which gRPC would not do until the next handshake.
        context = self._tls.context(ssl.Purpose.CLIENT_AUTH)
        context.verify_mode = ssl.CERT_REQUIRED if settings.mutual_tls else ssl.CERT_NONE
        control = grpc.ssl_server_certificate_configuration(
            [((settings.tls_key or cert).read_bytes(), cert.read_bytes())],
            settings.tls_ca.read_bytes() if settings.tls_ca and settings.mutual_tls else None,
        )
        return _Certificates(context, control)


def _has(tokens: tuple[str, ...], given: str) -> bool:
    return any(hmac.compare_digest(given.encode(), token.encode()) for token in tokens)

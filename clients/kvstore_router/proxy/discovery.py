"""Where replicas are: at a fixed URL, behind a DNS name, or in a Kubernetes Service."""

import asyncio
import json
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from aiohttp import ClientResponse, ClientSession, ClientTimeout

from kvstore.wire.address import Address

LOOK_EVERY_S = 2.0
LOOKUP_S = 10.0
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# The API server ends a watch after this long, so one whose connection was lost is noticed too.
_WATCH_S = 60
# An event is one line, and a slice has up to 1,000 endpoints.
_EVENT_BYTES = 4 << 20
_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_KUBERNETES = re.compile(rf"kubernetes://({_LABEL})/({_LABEL})(?::({_LABEL}))?/?")


class Source(Protocol):
    """Tells the fleet which replicas exist. Whether they answer is for the probes to find."""

    @property
    def name(self) -> str: ...

    def follow(self) -> AsyncIterator[set[str]]:
        """Yields all of its URLs at once, and again whenever they may have changed.

        If it raises OSError, ClientError or ValueError, the caller keeps the last URLs. Whether it
        raises or ends, the caller follows it again after LOOK_EVERY_S.
        """


def source_of(text: str) -> Source:
    """Raises ValueError."""
    if text.startswith(("http://", "https://")):
        return _Fixed(text)
    name = text.strip().lower()
    if name.startswith("dns://"):
        host, number = Address.parse(name.removeprefix("dns://").removesuffix("/"))
        return _DnsName(name, host, _port_number(str(number)))
    if found := _KUBERNETES.fullmatch(name):
        namespace, service, port = found.groups("")
        path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        wanted_port = _port_number(port) if port.isdigit() else port
        return _KubernetesService(name, _api_server() + path, service, wanted_port)
    raise ValueError(
        f"{text!r} is neither dns://HOST:PORT nor kubernetes://NAMESPACE/SERVICE[:PORT]"
    )


@dataclass(frozen=True)
class _Fixed:
    """One server, whose URL is the name."""

    name: str

    async def follow(self) -> AsyncIterator[set[str]]:
        yield {self.name}


@dataclass(frozen=True)
class _DnsName:
    """Every address of a name, such as that of a headless Service."""

    name: str
    host: str
    port: int

    async def follow(self) -> AsyncIterator[set[str]]:
        try:
            async with asyncio.timeout(LOOKUP_S):
                records = await asyncio.get_running_loop().getaddrinfo(
                    self.host, self.port, type=socket.SOCK_STREAM
                )
        except socket.gaierror as error:
            # A headless Service without ready pods has no name. Other errors are the resolver's.
            if error.errno not in (socket.EAI_NONAME, socket.EAI_NODATA):
                raise
            records = []
        yield _urls([Address(str(record[4][0]), self.port) for record in records])


@dataclass(frozen=True)
class _KubernetesService:
    """The ready endpoints of a Service, read with the pod's service account."""

    name: str
    slices_url: str
    service: str
    # The pods' port, or the name of one of the Service's ports, or "" for the usual one.
    port: int | str

    async def follow(self) -> AsyncIterator[set[str]]:
        # The kubelet replaces both files while the pod runs.
        token = (SERVICE_ACCOUNT / "token").read_text().strip()
        trust = ssl.create_default_context(cafile=SERVICE_ACCOUNT / "ca.crt")
        query = {"labelSelector": f"kubernetes.io/service-name={self.service}"}
        async with ClientSession(
            headers={"Authorization": f"Bearer {token}"},
            raise_for_status=_raise_with_reason,
            read_bufsize=_EVENT_BYTES,
        ) as api:
            timeout = ClientTimeout(total=LOOKUP_S)
            async with api.get(self.slices_url, params=query, ssl=trust, timeout=timeout) as reply:
                listed = await reply.json()
            slices = {each["metadata"]["name"]: each for each in listed["items"] or ()}
            yield self._ready_urls(slices.values())

            query["watch"] = "true"
            query["resourceVersion"] = listed["metadata"]["resourceVersion"]
            query["timeoutSeconds"] = str(_WATCH_S)
            timeout = ClientTimeout(total=_WATCH_S + LOOKUP_S)
            async with api.get(self.slices_url, params=query, ssl=trust, timeout=timeout) as reply:
                async for line in reply.content:
                    match json.loads(line):
                        case {"type": "ADDED" | "MODIFIED", "object": changed}:
                            slices[changed["metadata"]["name"]] = changed
                        case {"type": "DELETED", "object": deleted}:
                            slices.pop(deleted["metadata"]["name"], None)
                        case _:  # Our version has expired, so the slices must be listed again.
                            return
                    yield self._ready_urls(slices.values())

    def _ready_urls(self, slices: Iterable[dict[str, Any]]) -> set[str]:
        addresses = []
        for each in slices:
            for endpoint in each.get("endpoints") or ():
                conditions = endpoint.get("conditions", {})
                # A Service that publishes unready addresses calls even a terminating pod ready.
                if conditions.get("ready", True) and not conditions.get("terminating"):
                    port = self._port_among(each.get("ports") or [])
                    addresses.append(Address(endpoint["addresses"][0], port))
        return _urls(addresses)

    def _port_among(self, ports: list[dict[str, Any]]) -> int:
        if isinstance(self.port, int):
            return self.port
        by_name: dict[str, int] = {
            each.get("name", ""): each["port"] for each in ports if "port" in each
        }
        if not self.port and len(by_name) == 1:
            return next(iter(by_name.values()))
        if (wanted := self.port or "http") not in by_name:
            raise ValueError(f"no port is named {wanted!r}: add one of {by_name} as :PORT")
        return by_name[wanted]


async def _raise_with_reason(reply: ClientResponse) -> None:
    """The body of a refusal names the permission that is missing."""
    if not reply.ok:
        reason = await reply.text(errors="replace")
        raise OSError(f"the API server answered {reply.status}: {reason.strip():.500}")


def _api_server() -> str:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port):
        raise ValueError(
            "kubernetes:// works only in a pod: KUBERNETES_SERVICE_HOST and "
            "KUBERNETES_SERVICE_PORT are not both set"
        )
    return f"https://{Address(host, _port_number(port))}"


def _port_number(text: str) -> int:
    if not 0 < int(text) < 1 << 16:
        raise ValueError(f"a port is from 1 to 65535, not {text}")
    return int(text)


def _urls(addresses: list[Address]) -> set[str]:
    """A server with an address of each family must count once, and vLLM listens on IPv4."""
    ipv4 = [address for address in addresses if ":" not in address.host]
    return {f"http://{address}" for address in ipv4 or addresses}

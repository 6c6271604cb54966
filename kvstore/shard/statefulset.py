"""What a shard asks Kubernetes: where its pod runs, and whether it will be started again."""

import json
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from kvstore.base.malformed import MALFORMED

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_S = 2.0
_MAX_REPLY_BYTES = 1 << 20


class Pod(NamedTuple):
    """This shard's pod in a Kubernetes StatefulSet, from --pod.

    `ClusterAgent` asks it on a stop.
    """

    statefulset: str
    ordinal: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"([a-z0-9][a-z0-9-]{0,62})-([0-9]{1,9})", text.strip())):
            raise ValueError(f"{text[:80]!r} is not the name of a StatefulSet's pod, like shard-0")
        return cls(match[1], int(match[2]))

    def __str__(self) -> str:
        return f"{self.statefulset}-{self.ordinal}"

    def is_wanted(self) -> bool:
        """Returns whether the StatefulSet's scale still includes this pod, or raises OSError.

        It asks the API server, because a mounted file would lag behind a scale-down.
        """
        namespace = (_ACCOUNT / "namespace").read_text()
        path = f"/apis/apps/v1/namespaces/{namespace}/statefulsets/{self.statefulset}/scale"
        with _answer(path) as scale:
            return self.ordinal < int(scale["spec"].get("replicas", 0))  # 0 is left out


def node_topology(node: str) -> dict[str, str]:
    """Returns the node's "zone" and "region", if it has those labels, or raises OSError."""
    # A whole node can be large, since it lists its images.
    only_metadata = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
    with _answer(f"/api/v1/nodes/{quote(node, safe='')}", only_metadata) as found:
        labels = found["metadata"].get("labels", {})
        keys = {name: f"topology.kubernetes.io/{name}" for name in ("zone", "region")}
        return {name: labels[key].lower() for name, key in keys.items() if key in labels}


@contextmanager
def _answer(path: str, accept: str = "application/json") -> Iterator[Any]:
    """Yields the object at `path`. One that lacks what the caller reads raises OSError too."""
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        raise OSError("KUBERNETES_SERVICE_HOST is not set")
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(_ACCOUNT / "ca.crt")
    headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}", "Accept": accept}
    try:
        port = int(os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
        with closing(HTTPSConnection(host, port, timeout=_TIMEOUT_S, context=trust)) as api:
            api.request("GET", path, headers=headers)
            if (reply := api.getresponse()).status != 200:
                raise OSError(f"{reply.status} {reply.reason} for {path}")
            yield json.loads(reply.read(_MAX_REPLY_BYTES))
    except (HTTPException, *MALFORMED) as error:
        raise OSError(f"{host} does not answer as Kubernetes does: {error!r}") from None

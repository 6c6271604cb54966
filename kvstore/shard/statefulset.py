"""Whether a pod that is stopping will be started again."""

import json
import os
import re
import ssl
from contextlib import closing
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import NamedTuple, Self

from kvstore.base.malformed import MALFORMED

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_S = 2.0
_MAX_REPLY_BYTES = 1 << 16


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
        if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            raise OSError("KUBERNETES_SERVICE_HOST is not set")
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_verify_locations(_ACCOUNT / "ca.crt")
        namespace, token = ((_ACCOUNT / name).read_text() for name in ("namespace", "token"))
        path = f"/apis/apps/v1/namespaces/{namespace}/statefulsets/{self.statefulset}/scale"
        try:
            port = int(os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
            with closing(HTTPSConnection(host, port, timeout=_TIMEOUT_S, context=trust)) as api:
                api.request("GET", path, headers={"Authorization": f"Bearer {token}"})
                if (reply := api.getresponse()).status != 200:
                    raise OSError(f"{reply.status} {reply.reason} for {path}")
                scale = json.loads(reply.read(_MAX_REPLY_BYTES))
            return self.ordinal < int(scale["spec"].get("replicas", 0))  # 0 is left out
        except (HTTPException, *MALFORMED) as error:
            raise OSError(f"{host} does not answer as Kubernetes does: {error!r}") from None

"""Before an install or upgrade: makes those of the release's secrets that the cluster lacks.

Its argument is a JSON list of their metadata. It runs in the image of any release.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import urllib3

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TLS_NAME = "kvstore/tls-name"
# No manifest lists these secrets, and that must not make Helm or Argo CD delete them.
KEEP = {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false"}

api = urllib3.HTTPSConnectionPool(
    os.environ["KUBERNETES_SERVICE_HOST"],
    int(os.environ["KUBERNETES_SERVICE_PORT"]),
    ca_certs=str(ACCOUNT / "ca.crt"),
    headers={"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}"},
    timeout=30,
)


def call(method, path, body=None):
    """Returns None if there is nothing to get."""
    reply = api.request(method, path, json=body)
    if (method, reply.status) == ("GET", 404):
        return None
    if reply.status >= 300:
        sys.exit(f"{method} {path} failed with {reply.status}: {reply.data.decode()}")
    return reply.json()


def certificates(tls_name):
    """The authority's key is thrown away, so it can sign nothing else."""
    new = "openssl req -x509 -config /dev/null -days 3650 -noenc -newkey rsa:2048"
    authority = (
        "-subj /CN=kvstore-authority -keyout ca.key -out ca.crt "
        "-addext basicConstraints=critical,CA:true -addext keyUsage=critical,keyCertSign"
    )
    own = (
        "-subj /CN=kvstore-shard -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt "
        f"-addext subjectAltName=DNS:{tls_name} -addext extendedKeyUsage=serverAuth,clientAuth"
    )
    with tempfile.TemporaryDirectory() as folder:
        for flags in (authority, own):
            subprocess.run(f"{new} {flags}".split(), cwd=folder, check=True)
        return {name: Path(folder, name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")}


for metadata in json.loads(sys.argv[1]):
    name, annotations = metadata["name"], metadata.get("annotations", {})
    collection = f"/api/v1/namespaces/{metadata['namespace']}/secrets"
    tls_name = annotations.get(TLS_NAME)
    found = call("GET", f"{collection}/{name}")
    marks = found["metadata"].setdefault("annotations", {}) if found else {}
    if found and marks.get(TLS_NAME) == tls_name:
        # It may be from a manifest of release 0.1.0.
        if not KEEP.items() <= marks.items():
            marks |= KEEP
            call("PUT", f"{collection}/{name}", found)
        print(f"kept {name}")
        continue
    # A secret that someone else has made under this name is not ours to replace.
    if found and TLS_NAME not in marks:
        sys.exit(f"the secret {name} exists: delete it, or name it in tls.existingSecret")
    secret = {"metadata": metadata | {"annotations": annotations | KEEP}}
    if tls_name:
        secret |= {"type": "kubernetes.io/tls", "stringData": certificates(tls_name)}
    else:
        keys = ("token", "admin-token", "redis-password")
        secret["stringData"] = {key: secrets.token_hex(20) for key in keys}
    if found:
        call("PUT", f"{collection}/{name}", secret)
    else:
        call("POST", collection, secret)
    print(f"made {name}")

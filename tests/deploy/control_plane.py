"""A real etcd, API server, controller manager and scheduler, with nodes and volumes to use."""

import json
import os
import secrets
from contextlib import suppress

import trustme
import urllib3
from containers import CHART, GATEWAY, run, running, tool

from support import wait_until

PORT = 6443
ZONES = {"node-0": "a", "node-1": "a", "node-2": "a", "node-3": "b", "node-4": "b", "node-5": "c"}
REGION = "north"
GPU_NODES = {"node-0", "node-3"}
_VOLUMES = 16
_CONTROLLERS = (
    "statefulset,deployment,replicaset,serviceaccount,garbagecollector,disruption,"
    "horizontalpodautoscaling,persistentvolume-binder,root-ca-cert-publisher,endpointslice"
)


class ControlPlane:
    def __init__(self, stack, folder):
        self.folder = folder
        ca, cert, key, tokens = (folder / name for name in ("ca", "cert", "key", "tokens"))
        (authority := trustme.CA()).cert_pem.write_to_path(ca)
        (own := authority.issue_cert(GATEWAY)).cert_chain_pems[0].write_to_path(cert)
        own.private_key_pem.write_to_path(key)
        tokens.write_text(f"{(token := secrets.token_hex())},admin,1,system:masters\n")
        self._headers = {"Authorization": f"Bearer {token}"}
        self._api = urllib3.HTTPSConnectionPool(GATEWAY, PORT, ca_certs=ca, maxsize=16, timeout=60)
        stack.callback(self._api.close)
        server = {"server": f"https://{GATEWAY}:{PORT}", "certificate-authority": str(ca)}
        config = {
            "current-context": "it",
            "clusters": [{"name": "it", "cluster": server}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        (kubeconfig := folder / "kubeconfig").write_text(json.dumps(config))
        self._env = os.environ | {"KUBECONFIG": str(kubeconfig), "HOME": str(folder)}

        def start(name, *flags):
            stack.enter_context(running([tool(name), *flags], folder / f"{name}.log"))

        start("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        start(
            "kube-apiserver",
            *(f"--bind-address={GATEWAY}", f"--advertise-address={GATEWAY}"),
            *("--etcd-servers=http://127.0.0.1:2379", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={cert}", f"--tls-private-key-file={key}"),
            *(f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            "--service-account-issuer=https://kubernetes.default.svc",
            "--disable-admission-plugins=TaintNodesByCondition",
            # As before Kubernetes 1.35, pods do not get their nodes' topology labels.
            "--feature-gates=PodTopologyLabelsAdmission=false",
        )
        wait_until(self._is_ready, 180)
        common = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        controllers = f"--controllers={_CONTROLLERS}", f"--root-ca-file={ca}"
        start("kube-controller-manager", *common, *controllers)
        start("kube-scheduler", *common)
        self._add_hardware()
        for kind in ("ServiceMonitor", "PrometheusRule"):
            self._define(kind)

    def call(self, method, path, body=None):
        """None if it is not there."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = self._headers | {"Content-Type": kind}
        reply = self._api.request(method, path, json=body, headers=headers)
        assert reply.status < 300 or reply.status == 404, reply.data
        return None if reply.status == 404 else reply.json()

    def helm(self, namespace, command, *arguments, chart=CHART):
        """On the release `kv`."""
        chart = [chart] if command in ("install", "upgrade") else []
        return run(tool("helm"), "-n", namespace, command, "kv", *chart, *arguments, env=self._env)

    def add_namespace(self, name, security):
        labels = {"pod-security.kubernetes.io/enforce": security}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def _is_ready(self):
        with suppress(urllib3.exceptions.HTTPError):
            return self._api.request("GET", "/readyz", headers=self._headers).status == 200

    def _add_hardware(self):
        room = {"cpu": 64, "memory": "1Ti", "pods": 100}
        for name, zone in ZONES.items():
            labels = {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": zone}
            labels["topology.kubernetes.io/region"] = REGION
            node = {"metadata": {"name": name, "labels": labels}, "status": {"capacity": room}}
            if name in GPU_NODES:
                labels["nvidia.com/gpu.present"] = "true"
                node["spec"] = {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}
                node["status"] = {"capacity": room | {"nvidia.com/gpu": 8}}
            self.call("POST", "/api/v1/nodes", node)
        for name in (f"nvme-{number}" for number in range(_VOLUMES)):
            (path := self.folder / name).mkdir()
            spec = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(path)}}
            spec |= {"accessModes": ["ReadWriteOnce"], "storageClassName": "nvme"}
            self.call(
                "POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec}
            )

    def _define(self, kind):
        """One of the Prometheus operator's, without its schema."""
        group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [version | {"schema": {"openAPIV3Schema": schema}}]
        body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
        wait_until(lambda: self.call("GET", f"/apis/{group}/v1/{plural}"), 60)

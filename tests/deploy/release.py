"""One Helm release on the control plane, as a test sees it."""

import base64
import subprocess
import time

import pytest
from containers import CHART, REPOSITORY

import kvstore
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, read_status
from support import KIB, chain, checked_get, wait_until

NAME = "kvstore-kv"
KEYS, BLOCK_BYTES = chain("kept", 240), 16 * KIB
_RELEASED = "2889189"


def check_out_released(folder, *paths):
    """Puts the source of release 0.1.0 there."""
    command = ["git", "archive", _RELEASED, *paths]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the source lacks the repository's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)


class Release:
    def __init__(self, kubelet, namespace, security, name=NAME):
        self.kubelet, self.namespace, self.name = kubelet, namespace, name
        self.call = kubelet.plane.call
        kubelet.plane.add_namespace(namespace, security)

    def helm(self, *arguments, chart=CHART):
        return self.kubelet.plane.helm(self.namespace, *arguments, chart=chart)

    def upgrade(self, values, *flags):
        self.helm("upgrade", "--reuse-values", f"--set={values}", *flags)

    def get(self, group, path):
        return self.call("GET", f"/{group}/namespaces/{self.namespace}/{path}")

    def pod(self, suffix):
        return self.kubelet.pod(self.namespace, f"{self.name}-{suffix}")

    def pods(self, component):
        """Those that have not been deleted."""
        wanted = self.namespace, component
        return [
            pod
            for pod in self.kubelet.pods.copy().values()
            if (pod.id[0], pod.metadata["labels"].get("app.kubernetes.io/component")) == wanted
            and not pod.deleted.is_set()
        ]

    def ready_pod(self, component):
        [pod] = self.wait(lambda: [pod for pod in self.pods(component) if pod.ready])
        return pod

    def secrets(self):
        return [self.get("api/v1", f"secrets/{self.name}{end}")["data"] for end in ("", "-tls")]

    def wait(self, condition):
        def met():
            self.kubelet.check()
            return condition() or time.sleep(0.1)

        return wait_until(met, 120)

    def await_shards(self, count):
        def rolled_out():
            found = self.get("apis/apps/v1", f"statefulsets/{self.name}")
            now = found["status"]
            counts = {now.get(each) for each in ("replicas", "readyReplicas", "updatedReplicas")}
            current = now.get("observedGeneration") == found["metadata"]["generation"]
            return current and counts == {count}

        self.wait(rolled_out)
        return [self.pod(number) for number in range(count)]

    def credentials(self):
        shard = self.pod(0)
        files = [shard.log.parent / "tls" / name for name in ("ca.crt", "tls.crt", "tls.key")]
        name = shard.env.get("KVSTORE_TLS_NAME")
        tls = kvstore.Tls(*files, name) if name else None
        token = self.get("api/v1", f"secrets/{self.name}")["data"]["token"]
        return Credentials(base64.b64decode(token).decode().split()[0], tls)

    def status(self, pod, credentials=None):
        return read_status(Address(pod.host.ip, 7400), 20, credentials or self.credentials())

    def connect(self):
        given, address = self.credentials(), f"{self.pod(0).host.ip}:7400"
        return kvstore.connect(address, token=given.token, tls=given.tls, timeout_s=20)

    def assert_keeps_every_block(self):
        with self.connect() as cache:
            assert checked_get(cache, KEYS, BLOCK_BYTES) == len(KEYS)

    def assert_handed_off(self, pod, stayed):
        assert self.await_shards(len(stayed)) == stayed
        [event] = pod.events()
        assert (pod.exit_status, event["event"], event["complete"]) == (0, "handoff", True)
        # A shard that stays alone has a spare copy of every block already.
        assert event["sent_blocks"] > 0 or len(stayed) == 1
        assert "cannot tell" not in pod.log.read_text()
        self.assert_keeps_every_block()

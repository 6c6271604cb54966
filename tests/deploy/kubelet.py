"""Stands in for the kubelets: runs each scheduled pod as the API server describes it."""

import base64
import json
import re
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import urllib3
from containers import GATEWAY, Image, running, terminate
from control_plane import PORT, ZONES

from support import wait_until

_POLL_S = 0.2


class Kubelet:
    def __init__(self, stack, plane, network, images):
        """`images` are by their names without a tag."""
        self.plane, self.network, self.images = plane, network, images
        self.nodes = {name: stack.enter_context(network.host()) for name in ZONES}
        self.stopped = threading.Event()
        self.pods = {}
        self.users_by_volume = {}
        self._tasks = []
        self._threads = stack.enter_context(ThreadPoolExecutor(64))
        self._tasks.append(self._threads.submit(self._follow))
        stack.callback(self.stopped.set)

    def check(self):
        for task in self._tasks:
            assert not task.done() or task.result() is None

    def pod(self, namespace, name):
        """Its latest run."""
        return [pod for pod in self.pods.copy().values() if pod.id == (namespace, name)][-1]

    def _follow(self):
        while not self.stopped.wait(_POLL_S):
            for found in self.plane.call("GET", "/api/v1/pods")["items"]:
                if (uid := found["metadata"]["uid"]) not in self.pods and found["spec"].get(
                    "nodeName"
                ):
                    self.pods[uid] = Pod(self, found)
                    self._tasks.append(self._threads.submit(self.pods[uid].live))
                if uid in self.pods and "deletionTimestamp" in found["metadata"]:
                    self.pods[uid].deleted.set()
            ready = [pod for pod in self.pods.values() if pod.ready and not pod.deleted.is_set()]
            for service in self.plane.call("GET", "/api/v1/services")["items"]:
                name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
                wanted = service["spec"].get("selector", {"": ""}).items()
                ips = [
                    pod.host.ip
                    for pod in ready
                    if pod.id[0] == namespace and wanted <= pod.metadata["labels"].items()
                ]
                self.network.publish({f"{name}.{namespace}.svc": ips})


class Pod:
    """Of one container, which is not restarted."""

    def __init__(self, kubelet, found):
        self.metadata, self.spec = found["metadata"], found["spec"]
        [self.container] = self.spec["containers"]
        self.id = self.metadata["namespace"], self.metadata["name"]
        self.ready, self.exit_status, self.deleted = False, None, threading.Event()
        self._kubelet, self._call = kubelet, kubelet.plane.call
        self._api = f"/api/v1/namespaces/{self.id[0]}"
        self._folder = kubelet.plane.folder / f"{self.id[1]}.{self.metadata['uid']}"
        self._folder.mkdir()
        self.log = self._folder / "log"

    def events(self):
        """Every line of a shard's log must be JSON."""
        lines = map(json.loads, self.log.read_text().splitlines())
        return [line for line in lines if "event" in line]

    def expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda match: self.env.get(match[1], match[0]), text)

    def sync_secrets(self):
        """A kubelet does this about once a minute."""
        for volume in self.spec.get("volumes", []):
            if "secret" in volume:
                self._volume(volume)

    def live(self):
        with ExitStack() as stack:
            self.host = self._kubelet.nodes[self.spec["nodeName"]]
            if not self.spec.get("hostNetwork"):
                self.host = stack.enter_context(self._kubelet.network.host())
            process = stack.enter_context(running(self._command(), self.log))
            self._report("Running")
            self.ready = self._passes_probes(process)
            self._report("Running")
            while process.poll() is None and self._stays(_POLL_S):
                pass
            if self._kubelet.stopped.is_set():
                return
            self.ready = False
            if (hook := self.container.get("lifecycle", {}).get("preStop")) and not process.poll():
                subprocess.run([*self.within, *hook["exec"]["command"]], check=True)
            self.exit_status = terminate(process, self.spec["terminationGracePeriodSeconds"])
        if self.spec["restartPolicy"] != "Always":
            self._report("Failed" if self.exit_status else "Succeeded")
        else:
            assert self.deleted.is_set(), self.log.read_text()
        if self.deleted.is_set():
            self._call("DELETE", f"{self._api}/pods/{self.id[1]}", {"gracePeriodSeconds": 0})

    def _stays(self, for_s):
        return not (self.deleted.wait(for_s) or self._kubelet.stopped.is_set())

    def _command(self):
        container = self.container
        image: Image = self._kubelet.images[container["image"].partition(":")[0]]
        self.env = {"KUBERNETES_SERVICE_HOST": GATEWAY, "KUBERNETES_SERVICE_PORT": str(PORT)}
        for variable in container.get("env", []):
            self.env[variable["name"]] = self._value(variable)
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        mounts = {"/etc/hosts": self._kubelet.network.hosts_file}
        security = container.get("securityContext", {})
        user, read_only = security.get("runAsUser"), security.get("readOnlyRootFilesystem")
        for mount in container.get("volumeMounts", []):
            mounts[mount["mountPath"]] = folder = self._volume(volumes[mount["name"]])
            if self._kubelet.users_by_volume.setdefault(folder, user) != user:
                _disown(folder)
        added = security.get("capabilities", {}).get("add", []) if user == 0 else []
        sandbox = image.sandbox(self.env, mounts, user, read_only, capabilities=added)
        self.within = [*self.host.within, *sandbox]
        args = container.get("args", [] if "command" in container else image.cmd)
        return [*self.within, *map(self.expand, container.get("command", image.entrypoint) + args)]

    def _secret(self, name):
        data = self._call("GET", f"{self._api}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _value(self, variable):
        match variable.get("valueFrom"):
            case None:
                return self.expand(variable.get("value", ""))
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self._secret(name)[key]
            case {"fieldRef": {"fieldPath": path}}:
                if label := re.fullmatch(r"metadata\.labels\['(.*)'\]", path):
                    return self.metadata["labels"].get(label[1], "")
                fields = {"status.podIP": self.host.ip, "metadata.name": self.id[1]}
                return (fields | {"spec.nodeName": self.spec["nodeName"]})[path]
        raise NotImplementedError(variable)

    def _volume(self, volume):
        match volume:
            case {"persistentVolumeClaim": {"claimName": name}}:
                claim = self._call("GET", f"{self._api}/persistentvolumeclaims/{name}")
                bound = self._call(
                    "GET", f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}"
                )
                return Path(bound["spec"]["hostPath"]["path"])
            case {"hostPath": {"path": path}}:
                return Path(path)
            case {"secret": {"secretName": name, "items": items}}:
                files = {item["path"]: self._secret(name)[item["key"]] for item in items}
            case {"secret": {"secretName": name}}:
                files = self._secret(name)
            case {"projected": _}:
                account = f"{self._api}/serviceaccounts/{self.spec['serviceAccountName']}"
                token = self._call("POST", f"{account}/token", {"spec": {}})["status"]["token"]
                root = f"{self._api}/configmaps/kube-root-ca.crt"
                files = wait_until(lambda: self._call("GET", root))["data"]
                files |= {"token": token, "namespace": self.id[0]}
            case _:
                files = volume["emptyDir"] and {}
        (folder := self._folder / volume["name"]).mkdir(exist_ok=True)
        if files:
            _write_at_once(folder, files)
        return folder

    def _passes_probes(self, process):
        for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
            if probe := self.container.get(kind):
                pause_s = probe.get("initialDelaySeconds", 0)
                while self._stays(pause_s) and process.poll() is None and not self._probe(probe):
                    pause_s = probe["periodSeconds"] if "exec" in probe else _POLL_S
        return self._stays(0) and process.poll() is None

    def _probe(self, probe):
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        timeout_s = probe["timeoutSeconds"]
        try:
            match probe:
                case {"exec": {"command": command}}:
                    subprocess.run([*self.within, *command], timeout=timeout_s, check=True)
                case {"tcpSocket": {"port": port}}:
                    socket.create_connection((self.host.ip, ports[port]), timeout_s).close()
                case {"httpGet": {"port": port, "path": path}}:
                    url = f"http://{self.host.ip}:{ports[port]}{path}"
                    return urllib3.request("GET", url, timeout=timeout_s).status == 200
                case _:
                    raise NotImplementedError(probe)
        except (OSError, subprocess.SubprocessError, urllib3.exceptions.HTTPError):
            return False
        return True

    def _report(self, phase):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        ready = {"type": "Ready", "status": str(self.ready), "lastTransitionTime": now}
        status = {"phase": phase, "podIP": self.host.ip, "conditions": [ready]}
        status["podIPs"] = [{"ip": self.host.ip}]
        self._call("PATCH", f"{self._api}/pods/{self.id[1]}/status", {"status": status})


def _write_at_once(folder, files):
    """As a kubelet does: each file is a link through `..data`, and only that link is replaced."""
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, content in files.items():
        (version / name).write_text(content)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")


def _disown(folder):
    """All users here are really one, so a new user's files get the mode that others had."""
    for path in folder.rglob("*"):
        mode = path.stat().st_mode
        path.chmod(mode & 0o077 | (mode & 0o007) << 6)

"""Two routers from the image follow a Deployment on a real control plane, under load.

One reads EndpointSlices with its service account. The other resolves the Service's name.
"""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import sleepy_engine
import urllib3
from containers import Image
from control_plane import ControlPlane
from kubelet import Kubelet
from prometheus_client.parser import text_string_to_metric_families

from support import wait_until

NAMESPACE = "fleet"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
DEPLOYMENTS = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"
RBAC = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}"
SOURCES = {
    "by-api": f"kubernetes://{NAMESPACE}/vllm",
    "by-name": f"dns://vllm.{NAMESPACE}.svc:8000",
}
WHOLE_ANSWER = b"data: token\n\n" * sleepy_engine.TOKENS + b"data: [DONE]\n\n"
USERS_PER_ROUTER = 4


def deploy(plane, name, replicas, **container):
    labels = {"app": name}
    container |= {"name": name, "ports": [{"name": "http", "containerPort": 8000}]}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": pod}
    plane.call("POST", DEPLOYMENTS, {"metadata": {"name": name}, "spec": spec})


def allow_reading_slices(plane):
    named = {"metadata": {"name": "router"}}
    rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"]}
    plane.call("POST", f"{RBAC}/roles", named | {"rules": [rule | {"verbs": ["list", "watch"]}]})
    account = {"kind": "ServiceAccount", "name": "default", "namespace": NAMESPACE}
    binding = {"roleRef": {"kind": "Role", "name": "router"}, "subjects": [account]}
    plane.call("POST", f"{RBAC}/rolebindings", named | binding)


def url_of(pod):
    return f"http://{pod.host.ip}:8000"


def replicas_up(router):
    with suppress(urllib3.exceptions.HTTPError):
        text = urllib3.request("GET", f"{url_of(router)}/metrics", timeout=30).data.decode()
        [up] = [
            one for one in text_string_to_metric_families(text) if one.name == "kvstore_route_up"
        ]
        return {sample.labels["replica"] for sample in up.samples if sample.value}


@contextmanager
def load(routers):
    """Yields the replicas that have answered, by router. Any other outcome fails the test."""
    answered, stop = {router: [] for router in routers}, threading.Event()

    def user(router):
        with urllib3.PoolManager(retries=False, timeout=60) as http:
            while not stop.is_set():
                body = {"model": "model", "prompt": "Hello", "stream": True}
                reply = http.request("POST", f"{url_of(router)}/v1/completions", json=body)
                assert (reply.status, reply.data) == (200, WHOLE_ANSWER)
                answered[router].append(reply.headers["X-Kvstore-Replica"])

    with ThreadPoolExecutor(USERS_PER_ROUTER * len(routers)) as threads:
        users = [threads.submit(user, router) for router in routers * USERS_PER_ROUTER]
        try:
            yield answered
        finally:
            stop.set()
            for each in users:
                each.result()


def test_replicas_scale_and_sleep_under_load_with_no_failed_request(network, images, tmp_path):
    (root := tmp_path / "engine").mkdir()
    shutil.copy(sleepy_engine.__file__, root / "engine.py")
    engine = Image(str(root), entrypoint=["python3", "/engine.py"])
    with ExitStack() as stack:
        plane = ControlPlane(stack, tmp_path)
        kubelet = Kubelet(stack, plane, network, images | {"engine": engine})

        def wait(condition):
            return wait_until(lambda: kubelet.check() or condition() or time.sleep(0.1), 120)

        def pods(app, count):
            def ready():
                ours = [
                    p for p in kubelet.pods.copy().values() if p.metadata["labels"]["app"] == app
                ]
                ours = [pod for pod in ours if pod.ready and not pod.deleted.is_set()]
                return len(ours) == count and ours

            return wait(ready)

        def scale(count):
            plane.call("PATCH", f"{DEPLOYMENTS}/vllm", {"spec": {"replicas": count}})
            return pods("vllm", count)

        def assert_served_by(engines):
            urls = set(map(url_of, engines))
            for router in routers:
                wait(lambda router=router: replicas_up(router) == urls)
                # Each user may have one answer under way from before.
                wait(lambda router=router: set(answered[router][-8 * USERS_PER_ROUTER :]) == urls)

        plane.add_namespace(NAMESPACE, "privileged")
        ports = [
            {"name": "metrics", "port": 9090},
            {"name": "http", "port": 80, "targetPort": 8000},
        ]
        service = {"clusterIP": "None", "selector": {"app": "vllm"}, "ports": ports}
        plane.call("POST", f"{CORE}/services", {"metadata": {"name": "vllm"}, "spec": service})
        probe = {"httpGet": {"path": "/health", "port": "http"}}
        deploy(plane, "vllm", 2, image="engine", readinessProbe=probe)
        for name, source in SOURCES.items():
            arguments = ["route", "--listen=0.0.0.0:8000", f"--discover={source}"]
            # The rig's DNS is a hosts file, of which the resolver would read only one line.
            env = [{"name": "RESOLV_MULTI", "value": "on"}]
            deploy(plane, name, 1, image="kvstore", args=arguments, env=env)
        routers = [pods(name, 1)[0] for name in SOURCES]

        wait(lambda: "cannot list resource" in routers[0].log.read_text())
        allow_reading_slices(plane)
        two = pods("vllm", 2)
        wait(lambda: all(map(replicas_up, routers)))
        with load(routers) as answered:
            assert_served_by(two)
            sleeper, *awake = four = scale(4)
            assert_served_by(four)
            urllib3.request("POST", f"{url_of(sleeper)}/sleep", timeout=30)
            assert_served_by(awake)
            urllib3.request("POST", f"{url_of(sleeper)}/wake_up", timeout=30)
            assert_served_by(four)
            assert_served_by(scale(1))
            wait(lambda: [pod.exit_status for pod in four].count(0) == 3)

"""Helm against a real control plane, whose pods are real shards from the image's own install."""

import json
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
import urllib3
from containers import CHART, GATEWAY, run
from control_plane import GPU_NODES, ZONES, ControlPlane
from kubelet import Kubelet

import kvstore
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, read_status
from kvstore_loadtest.redis_server import redis_server
from support import KIB, chain, checked_get, put, wait_until

NAME = "kvstore-kv"
KEYS, BLOCK_BYTES = chain("kept", 240), 16 * KIB
SMALL = "--set=memory=32Mi,disk.size=64Mi,disk.storageClass=nvme"
# vLLM is not in the image, so this takes its arguments and connects as the connector does.
VLLM = """#!/usr/bin/env python3
import http.server, json, sys, kvstore
config = json.loads(sys.argv[sys.argv.index("--kv-transfer-config") + 1])
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with kvstore.connect(config["kv_connector_extra_config"]["address"]) as cache:
            self.send_response(200 if cache.transport else 503)
        self.end_headers()
http.server.HTTPServer(("", 8000), Health).serve_forever()
"""


class Release:
    def __init__(self, kubelet, namespace, security):
        self.kubelet, self.namespace = kubelet, namespace
        self.call = kubelet.plane.call
        kubelet.plane.add_namespace(namespace, security)

    def helm(self, *arguments):
        return self.kubelet.plane.helm(self.namespace, *arguments)

    def upgrade(self, values, *flags):
        self.helm("upgrade", "--reuse-values", f"--set={values}", *flags)

    def get(self, group, path):
        return self.call("GET", f"/{group}/namespaces/{self.namespace}/{path}")

    def pod(self, suffix):
        return self.kubelet.pod(self.namespace, f"{NAME}-{suffix}")

    def wait(self, condition):
        def met():
            self.kubelet.check()
            return condition() or time.sleep(0.1)

        return wait_until(met, 120)

    def await_shards(self, count):
        def rolled_out():
            found = self.get("apis/apps/v1", f"statefulsets/{NAME}")
            now = found["status"]
            counts = {now.get(each) for each in ("replicas", "readyReplicas", "updatedReplicas")}
            current = now.get("observedGeneration") == found["metadata"]["generation"]
            return current and counts == {count}

        self.wait(rolled_out)
        return [self.pod(number) for number in range(count)]

    def credentials(self):
        shard = self.pod(0)
        files = [shard.log.parent / "tls" / name for name in ("ca.crt", "tls.crt", "tls.key")]
        tls = kvstore.Tls(*files, shard.env["KVSTORE_TLS_NAME"])
        return Credentials(shard.env["KVSTORE_TOKEN"], tls)

    def status(self, pod):
        return read_status(Address(pod.host.ip, 7400), 20, self.credentials())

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


@pytest.fixture(scope="module")
def kubelet(network, images, tmp_path_factory):
    engine = replace(images["kvstore"], env={"PATH": images["kvstore"].env["PATH"]})
    with open(f"{engine.root}/opt/kvstore/bin/vllm", "w") as program:
        program.write(VLLM)
    run("chmod", "+x", program.name)
    with ExitStack() as stack:
        plane = ControlPlane(stack, tmp_path_factory.mktemp("kubernetes"))
        yield Kubelet(stack, plane, network, images | {"kvstore-vllm": engine})


@pytest.fixture(scope="module")
def release(kubelet):
    """Its tests follow one life, in their order."""
    release = Release(kubelet, "tier", "restricted")
    monitored = "monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboard=true"
    release.helm("install", SMALL, f"--set=tls.enabled=true,tls.mutual=true,{monitored}")
    release.await_shards(3)
    with release.connect() as cache:
        assert put(cache, KEYS, BLOCK_BYTES) == len(KEYS)
    return release


def test_an_install_is_a_cluster_with_a_shard_in_each_zone(release):
    shards = release.await_shards(3)
    zones = {pod.id[1]: ZONES[pod.spec["nodeName"]] for pod in shards}
    assert sorted(zones.values()) == ["a", "b", "c"]
    cluster = release.wait(
        lambda: len(live := release.status(shards[0]).cluster.live) == 3 and live
    )
    assert {each.id: each.zone for each in cluster} == zones
    release.assert_keeps_every_block()

    def budget():
        return release.get("apis/policy/v1", f"poddisruptionbudgets/{NAME}")["status"]

    release.wait(lambda: (budget()["expectedPods"], budget()["disruptionsAllowed"]) == (3, 1))


def test_scaling_up_restarts_nothing_and_a_rollback_hands_off(release):
    def secrets():
        return [release.get("api/v1", f"secrets/{name}")["data"] for name in (NAME, f"{NAME}-tls")]

    before, kept = release.await_shards(3), secrets()
    release.upgrade("shards=4")
    *stayed, added = release.await_shards(4)
    assert (stayed, secrets()) == (before, kept)
    release.assert_keeps_every_block()
    # Until the others let go, the new shard has nothing that they lack.
    release.wait(lambda: sum(release.status(pod).pool.blocks for pod in stayed) < len(KEYS))
    release.helm("rollback", "1")
    release.assert_handed_off(added, stayed)
    assert secrets() == kept


def test_a_removed_shard_hands_off(release):
    *stayed, removed = release.await_shards(3)
    release.upgrade("shards=2")
    release.assert_handed_off(removed, stayed)


def test_a_restarted_shard_keeps_its_blocks_on_disk_and_sends_none(release):
    old = release.await_shards(2)
    # With its spare copies, each of two disks has every block.
    release.wait(lambda: all(release.status(pod).tiers[0].blocks == len(KEYS) for pod in old))
    release.upgrade("podAnnotations.run=second")
    for pod, stopped in zip(release.await_shards(2), old, strict=True):
        assert (stopped.exit_status, [each["event"] for each in stopped.events()]) == (
            0,
            ["restart"],
        )
        now = release.status(pod)
        assert (now.tiers[0].blocks, now.pool.stored_blocks) == (len(KEYS), 0)
    release.assert_keeps_every_block()


def test_helm_test_stores_and_reads(release):
    release.await_shards(2)
    assert "Succeeded" in release.helm("test")
    tester = release.pod("test")
    assert tester.log.read_text() == "2 shards stored and served 32 blocks\n"


def test_the_autoscaler_takes_over_and_its_removal_hands_off(release):
    *stayed, removed = before = release.await_shards(2)
    release.upgrade("autoscaling.enabled=true,shards=1")
    assert release.await_shards(2) == before
    release.upgrade("autoscaling.maxShards=1")
    release.assert_handed_off(removed, stayed)
    release.upgrade("autoscaling.maxShards=2")
    assert release.await_shards(1) == stayed


def test_an_uninstall_does_not_wait_out_the_grace(release):
    [shard] = release.await_shards(1)
    release.helm("uninstall")
    release.wait(lambda: shard.exit_status is not None)
    assert shard.exit_status == 0


def test_engines_share_memory_with_their_nodes_shard(kubelet):
    """Also an external Redis, an existing secret, tenants, and no disk."""
    release = Release(kubelet, "gpus", "privileged")
    given = {"token": "s3", "admin-token": "admin", "tenants.toml": '[search]\ntoken = "s3"'}
    secret = {"metadata": {"name": "ours"}, "stringData": given | {"url": f"redis://{GATEWAY}"}}
    release.call("POST", "/api/v1/namespaces/gpus/secrets", secret)
    with redis_server(Address(GATEWAY, 6379)):
        release.helm(
            "install",
            *(f"--values={CHART}/examples/{name}.yaml" for name in ("gpu-nodes", "vllm")),
            "--set=shards=2,memory=32Mi,disk.enabled=false,vllm.replicas=1,tls.enabled=true",
            "--set=auth.existingSecret=ours,auth.tenants=true,redis.existingSecret=ours",
        )
        shards = release.await_shards(2)
        assert {pod.spec["nodeName"] for pod in shards} == GPU_NODES
        [engine] = [pod for pod in kubelet.pods.copy().values() if "-vllm-" in pod.id[1]]
        release.wait(lambda: engine.ready)
        config = json.loads(engine.expand(engine.container["args"][3]))["kv_connector_extra_config"]
        assert config["name"] == engine.id[1]
        smoke = (CHART / "files/smoke.py").read_text().replace('"tcp"', '"auto"')
        run(*engine.within, "python3", "-c", smoke, config["address"], 2)
        for pod in shards:
            metrics = urllib3.request("GET", f"http://{pod.host.ip}:9400/metrics").data.decode()
            shared = 'kvstore_request_seconds_count{operation="put",transport="shm"} 1' in metrics
            assert shared == (pod.host == engine.host)
            assert 'tenant="search"' in metrics
        with pytest.raises(AssertionError, match="3 shards should answer"):
            run(*engine.within, "python3", "-c", smoke, config["address"], 3)


def test_the_rdma_values_make_pods_that_wait_for_a_device(kubelet):
    release = Release(kubelet, "rdma", "privileged")
    examples = (f"--values={CHART}/examples/{name}.yaml" for name in ("rdma", "vllm"))
    release.helm("install", *examples, SMALL, "--set=shards=1,vllm.replicas=1,redis.url=redis://r")

    def waiting():
        pods = release.get("api/v1", "pods")["items"]
        return sum("Insufficient rdma/" in json.dumps(pod["status"]) for pod in pods)

    release.wait(lambda: waiting() == 2)

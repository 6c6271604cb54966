"""Helm against a real control plane, whose pods are real shards from the image's own install."""

import base64
import json
import shutil
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest
import trustme
import urllib3
import wired_engine
import yaml
from containers import CHART, GATEWAY, REPOSITORY, run
from control_plane import GPU_NODES, REGION, ZONES, ControlPlane
from kubelet import Kubelet
from release import BLOCK_BYTES, KEYS, NAME, Release, check_out_released

import kvstore
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore_loadtest.redis_server import redis_server
from support import checked_get, put

SMALL = "--set=memory=32Mi,disk.size=64Mi,disk.storageClass=nvme"


@pytest.fixture(scope="module")
def kubelet(network, images, tmp_path_factory):
    engine = replace(images["kvstore"], env={"PATH": images["kvstore"].env["PATH"]})
    run("install", wired_engine.__file__, f"{engine.root}/opt/kvstore/bin/vllm")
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
    assert {each.region for each in cluster} == {REGION}
    release.assert_keeps_every_block()

    def budget():
        return release.get("apis/policy/v1", f"poddisruptionbudgets/{NAME}")["status"]

    release.wait(lambda: (budget()["expectedPods"], budget()["disruptionsAllowed"]) == (3, 1))


def test_a_forwarded_port_reaches_a_shard(release):
    """`kubectl port-forward` dials loopback inside the pod's network."""
    shard = release.await_shards(3)[0]
    status = json.loads(run(*shard.within, "kvstore", "status", "127.0.0.1:7400", "--json"))
    assert status["transport"]
    assert f"{shard.host.ip}:7400" in [each["address"] for each in status["shards"]]
    scrape = "import urllib3; print(urllib3.request('GET', 'http://127.0.0.1:9400/metrics').status)"
    assert run(*shard.within, "python3", "-c", scrape) == "200\n"


def test_scaling_up_restarts_nothing_and_a_rollback_hands_off(release):
    before, kept = release.await_shards(3), release.secrets()

    def blocks_in_their_memory():
        return sum(release.status(pod).pool.blocks for pod in before)

    held = blocks_in_their_memory()
    release.upgrade("shards=4")
    *stayed, added = release.await_shards(4)
    assert (stayed, release.secrets()) == (before, kept)
    # Until the others let go, the new shard has nothing that they lack. This comes before the
    # read, which may bring spare copies into their memory.
    release.wait(lambda: blocks_in_their_memory() < held)
    release.assert_keeps_every_block()
    release.helm("rollback", "1")
    release.assert_handed_off(added, stayed)
    assert release.secrets() == kept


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


def test_a_token_and_a_certificate_rotate_in_running_pods(release, tmp_path):
    shards, old = release.await_shards(2), release.credentials()

    def change(suffix, files):
        path = f"/api/v1/namespaces/tier/secrets/{NAME}{suffix}"
        release.call("PATCH", path, {"stringData": files})
        for pod in shards:
            pod.sync_secrets()

    def all_accept(credentials):
        try:
            return all(release.status(pod, credentials) for pod in shards)
        except OSError:
            return False

    issued = (authority := trustme.CA()).issue_cert(old.tls.name)
    pems = authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem
    files = dict(
        zip(("ca.crt", "tls.crt", "tls.key"), (pem.bytes().decode() for pem in pems), strict=True)
    )
    both = base64.b64decode(release.secrets()[1]["ca.crt"]).decode() + files["ca.crt"]
    for name, content in (files | {"both.crt": both}).items():
        (tmp_path / name).write_text(content)
    ca, cert, key = (tmp_path / name for name in files)
    new = Credentials("new", kvstore.Tls(ca, cert, key, old.tls.name))

    change("", {"token": f"{old.token}\nnew"})
    change("-tls", {"ca.crt": both})
    trusting_both = kvstore.Tls(tmp_path / "both.crt", cert, key, old.tls.name)
    release.wait(lambda: all_accept(Credentials("new", trusting_both)))
    release.assert_keeps_every_block()
    change("", {"token": "new"})
    change("-tls", files)
    release.wait(lambda: all_accept(new) and not all_accept(Credentials(old.token, new.tls)))
    release.upgrade("shards=2")
    assert release.await_shards(2) == shards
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
            "--set=router.enabled=false",
            "--set=auth.existingSecret=ours,auth.tenants=true,redis.existingSecret=ours",
        )
        shards = release.await_shards(2)
        assert {pod.spec["nodeName"] for pod in shards} == GPU_NODES
        engine = release.ready_pod("vllm")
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
    values = "shards=1,vllm.replicas=1,router.replicas=0,redis.url=redis://r"
    release.helm("install", *examples, SMALL, f"--set={values}")

    def waiting():
        pods = release.get("api/v1", "pods")["items"]
        return sum("Insufficient rdma/" in json.dumps(pod["status"]) for pod in pods)

    release.wait(lambda: waiting() == 2)


def test_secrets_are_made_once_and_a_new_name_gets_a_new_certificate(kubelet):
    release = Release(kubelet, "secrets", "restricted")
    unplaced = "--set=nodeSelector.none=such,redis.url=redis://r,tls.enabled=true"
    release.helm("install", SMALL, unplaced)
    tokens, certificate = release.secrets()
    assert len(set(tokens.values())) == 3

    # Argo CD renders the chart without the cluster, so there the hook runs at every sync.
    path = f"/api/v1/namespaces/secrets/secrets/{NAME}"
    release.call("PATCH", path, {"metadata": {"annotations": None}})
    only = "--show-only=templates/secrets.yaml"
    hook = list(yaml.safe_load_all(release.helm("template", CHART, unplaced, only)))
    collections = [
        f"/{'apis' if '/' in each['apiVersion'] else 'api'}/{each['apiVersion']}"
        f"/namespaces/secrets/{each['kind'].lower()}s"
        for each in hook
    ]
    for collection, each in zip(collections, hook, strict=True):
        release.call("POST", collection, each)
    release.wait(
        lambda: release.get("api/v1", f"pods/{NAME}-secrets")["status"]["phase"] == "Succeeded"
    )
    assert release.secrets() == [tokens, certificate]
    assert "Prune=false" in release.call("GET", path)["metadata"]["annotations"].values()

    release.upgrade("tls.name=other.example")
    assert release.secrets()[0] == tokens
    assert release.secrets()[1]["tls.key"] != certificate["tls.key"]


@pytest.fixture
def released_chart(kubelet, tmp_path):
    """Also adds the image `released`, which has that release's code."""
    check_out_released(tmp_path)
    run(sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", cwd=tmp_path)
    image = kubelet.images["kvstore"]
    shutil.copytree(tmp_path / "kvstore", f"{image.root}/released/kvstore", dirs_exist_ok=True)
    kubelet.images["released"] = replace(image, env=image.env | {"PYTHONPATH": "/released"})
    return tmp_path / CHART.relative_to(REPOSITORY)


def test_an_upgrade_from_the_released_chart_keeps_the_cache(kubelet, released_chart):
    release = Release(kubelet, "old", "privileged")
    values = "--set=shards=2,image.repository=released,tls.enabled=true"
    release.helm("install", SMALL, values, chart=released_chart)
    old, secrets = release.await_shards(2), release.secrets()
    release.wait(lambda: all(len(release.status(pod).cluster.live) == 2 for pod in old))
    with release.connect() as cache:
        assert put(cache, KEYS, BLOCK_BYTES) == len(KEYS)

    def assert_restarted_warm(before):
        shards = release.await_shards(2)
        assert [pod.exit_status for pod in before] == [0, 0]
        assert release.secrets() == secrets
        release.assert_keeps_every_block()
        return shards

    # The chart alone changes first, with the values and the image of the release.
    release.helm("upgrade", "--reuse-values")
    shards = assert_restarted_warm(old)
    assert [release.status(pod).cluster.live[0].zone for pod in shards] == ["", ""]

    # That release's RDMA example makes the shards root, which meets the usual user's files.
    no_device = "ucx=false,resources.limits.rdma/hca_shared_devices_a=0"
    rdma = f"--values={released_chart}/examples/rdma.yaml"
    release.upgrade(f"image.repository=kvstore,{no_device}", rdma)
    shards = assert_restarted_warm(shards)
    assert {pod.container["securityContext"]["runAsUser"] for pod in shards} == {0}
    assert all(each.zone for each in release.status(shards[0]).cluster.live)
    assert all(release.status(pod).tiers[0].io_errors == 0 for pod in shards)


def test_one_install_is_a_routed_fleet(kubelet, tmp_path):
    """Also two drives, a shared folder, a name of our own, and every optional component."""
    release = Release(kubelet, "fleet", "privileged", name="llm")
    for name in ("weights", "shared"):
        (tmp_path / name).mkdir()
    (tmp_path / "weights/mark").write_text("ours")
    claim = {"accessModes": ["ReadWriteMany"], "storageClassName": "weights"}
    volume = claim | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": f"{tmp_path}/weights"}}
    claim |= {"resources": {"requests": {"storage": "1Gi"}}}
    named = {"metadata": {"name": "weights"}}
    release.call("POST", "/api/v1/persistentvolumes", named | {"spec": volume})
    release.call("POST", "/api/v1/namespaces/fleet/persistentvolumeclaims", named | {"spec": claim})
    values = {
        "fullnameOverride": "llm",
        "commonLabels": {"team": "search"},
        "shards": 1,
        "disk": {"drives": 2},
        "sharedFolder": {"volume": {"hostPath": {"path": f"{tmp_path}/shared"}}, "size": "1Gi"},
        "tls": {"enabled": True, "mutual": True},
        "vllm": {"replicas": 1, "tolerations": [{"operator": "Exists"}]},
        "models": {"large": {"replicas": 1}},
        "router": {"replicas": 1},
        "events": {"enabled": True},
        "forecast": {"enabled": True},
        "bridge": {"enabled": True, "workers": [{"name": "a", "events": "tcp://127.0.0.1:5557"}]},
    }
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    files = (CHART / "examples/models.yaml", tmp_path / "values.yaml")
    release.helm("install", SMALL, *(f"--values={path}" for path in files))

    router = release.ready_pod("router")
    for name, model in (("large", "Qwen/Qwen3-32B"), ("small", "Qwen/Qwen3-8B")):
        engine = release.ready_pod(f"vllm-{name}")
        assert run(*engine.within, "sh", "-c", "cat $HF_HOME/mark") == "ours"

        def answer(model=model):
            url, body = f"http://{router.host.ip}:8000/v1/completions", {"prompt": "Hello"}
            reply = urllib3.request("POST", url, json=body | {"model": model}, timeout=60)
            return reply.status == 200 and reply.json()

        assert release.wait(answer) == {"pod": engine.id[1]}

    [shard] = release.await_shards(1)
    for component in ("router", "events", "bridge", "forecast"):
        pod = release.ready_pod(component)
        assert "llm-0" in run(*pod.within, "kvstore", "status", "llm.fleet.svc:7400")
    connector = json.loads(engine.container["args"][3])["kv_connector_extra_config"]
    assert connector["events"] == "llm-events.fleet.svc:7500"
    health = f"http://{release.ready_pod('events').host.ip}:7500/health"
    assert urllib3.request("GET", health, timeout=60).status == 200

    with release.connect() as cache:
        assert put(cache, KEYS, BLOCK_BYTES) == checked_get(cache, KEYS, BLOCK_BYTES) == len(KEYS)
    release.wait(lambda: [tier.blocks for tier in release.status(shard).tiers] == [len(KEYS)] * 2)
    used = run(*shard.within, "du", "-sk", "/data", "/data-1", "/shared").split()[::2]
    assert min(map(int, used)) > 256

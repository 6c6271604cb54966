"""What the chart refuses, and what follows from its values."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from containers import CHART, REPOSITORY, run, tool
from release import check_out_released

import manual

WORKERS = "bridge.workers[0].name=a,bridge.workers[0].events=tcp://a:5557"
EVERYTHING = (
    "tls.enabled=true,vllm.enabled=true,vllm.model=m,models.other.model=o,router.enabled=true,"
    f"events.enabled=true,forecast.enabled=true,bridge.enabled=true,{WORKERS},"
    "monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboard=true"
)


def render(values, *flags, chart=CHART):
    text = run(tool("helm"), "template", "kv", chart, f"--set={values}", *flags)
    objects = [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]
    found = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    assert len(found) == len(objects)
    return found


def pods(objects):
    """By their components."""
    owners = [each for each in objects.values() if "template" in each.get("spec", ())]
    found = [each["spec"]["template"] for each in owners]
    found += [each for (kind, _), each in objects.items() if kind == "Pod"]
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in found}


def variables_of(pod):
    env = pod["spec"]["containers"][0]["env"]
    found = {each["name"]: each.get("value", each.get("valueFrom")) for each in env}
    assert len(found) == len(env)
    return found


def shard_pod(values):
    return render(values)["StatefulSet", "kvstore-kv"]["spec"]["template"]


@pytest.mark.parametrize("example", sorted(CHART.glob("examples/*")), ids=lambda path: path.stem)
def test_the_examples_pass_lint(example):
    assert "0 chart(s) failed" in run(tool("helm"), "lint", "--strict", CHART, "--values", example)


@pytest.mark.parametrize("start", ["helm install", "helm upgrade --install"])
def test_the_manuals_examples_render(start, tmp_path):
    [example] = manual.examples(manual.ROOT / "docs/production.md")
    values = re.search(r"<<'END'\n(.*?)^END", example.commands, re.M | re.S)[1]
    (tmp_path / "production.yaml").write_text(values)
    (tmp_path / "deploy").symlink_to(manual.ROOT / "deploy")
    for arguments in manual.arguments_of(start):
        text = subprocess.check_output([tool("helm"), "template", *arguments], cwd=tmp_path)
        assert b"image: registry.example.com/kvstore:0.2.0" in text.replace(b'"', b"")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("shards=0", "shards"),
        ("shard=3", "shard"),
        ("memory=lots", "memory"),
        ("tls.mutual=true", "need tls.enabled"),
        ("auth.tenants=true", "needs auth.existingSecret"),
        ("hostNetwork=true", "networkPolicy.enabled=false"),
        ("redis.url=redis://r,redis.existingSecret=s", "not both"),
        ("autoscaling.enabled=true,shards=17", "must not be over"),
        ("vllm.enabled=true", "needs vllm.model"),
        ("vllm.model=m,models.a.replicas=1", "models.a needs a model"),
        ("models.a_b.model=m", "a_b"),
        ("models.a.model=m,models.a.replica=1", "replica"),
        (f"models.{'a' * 50}.model=m", "over 63 characters"),
        ("models.a.model=m,models.a.prefill=true", "need router.enabled"),
        ("router.enabled=true", "needs replicas"),
        ("router.afinity.a=b", "afinity"),
        ("redis.priorityClassName=7", "priorityClassName"),
        ("bridge.enabled=true", "needs bridge.workers"),
        ("sharedFolder.size=1Ti", "needs sharedFolder.volume"),
        ("sharedFolder.volume.claimName=kv", "claimName"),
        ("sharedFolder.volume.nfs.path=/,env.KVSTORE_BACKING=s3://kv", "not both"),
    ],
)
def test_bad_values_are_refused(values, cause):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{cause}"):
        render(values)


@pytest.mark.parametrize(
    ("values", "limit_mib"),
    [
        ("memory=8Gi", 8192 + 128 + 50 + 1024),
        ("env.KVSTORE_BACKING=s3://kv", 8192 + 128 + 50 + 2048),
        ("disk.drives=4,sharedFolder.volume.nfs.path=/", 8192 + 128 + 200 + 2048),
        ("memory=64G,disk.enabled=false", 61036 + 953 + 1024),
    ],
)
def test_the_memory_limit_follows_the_arena(values, limit_mib):
    [shard] = shard_pod(values)["spec"]["containers"]
    assert shard["resources"]["limits"]["memory"] == f"{limit_mib}Mi"


def test_a_variable_stays_text():
    [shard] = shard_pod("env.KVSTORE_ZONE=a\nb: c")["spec"]["containers"]
    assert {"name": "KVSTORE_ZONE", "value": "a\nb: c"} in shard["env"]


def test_spare_copies_are_the_default_and_redis_may_be_shared():
    def variables(values):
        return variables_of(shard_pod(values))

    assert "KVSTORE_SPARE" not in variables("shards=3")
    given = variables("disk.spare=false,redis.url=redis+sentinel://s:26379/kv,redis.prefix=prod")
    assert (given["KVSTORE_SPARE"], given["KVSTORE_REDIS_PREFIX"]) == ("false", "prod")


def test_the_output_is_the_same_every_time():
    command = [tool("helm"), "template", "kv", CHART, f"--set={EVERYTHING}"]
    assert run(*command) == run(*command)


def test_what_the_released_chart_saved_renders_as_todays_defaults_do(tmp_path):
    """`--reuse-values` takes the defaults from the chart that was installed."""
    check_out_released(tmp_path, "deploy")
    released = tmp_path / CHART.relative_to(REPOSITORY)
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(released / "values.yaml", chart)
    values = f"{EVERYTHING},vllm.image=engine"  # The default names the release.
    assert render(values, chart=chart) == render(values)

    # Kubernetes refuses an upgrade that changes any of these.
    fixed = ("selector", "serviceName", "podManagementPolicy", "volumeClaimTemplates", "clusterIP")
    examples = [f"--values={path}" for path in released.glob("examples/*")]
    now = render("tls.enabled=true", *examples)
    for (kind, name), before in render("tls.enabled=true", *examples, chart=released).items():
        for field in fixed if kind != "Secret" else ():
            assert now[kind, name].get("spec", {}).get(field) == before.get("spec", {}).get(field)


def test_every_pod_takes_the_same_values(tmp_path):
    def given(name):
        in_spec = {
            "affinity": {"podAffinity": {"for": name}},
            "initContainers": [{"name": name}],
            "nodeSelector": {"for": name},
            "priorityClassName": name,
            "runtimeClassName": name,
            "tolerations": [{"key": name}],
            "topologySpreadConstraints": [{"topologyKey": name}],
        }
        return in_spec, in_spec | {
            "env": {"PLAIN": name},
            "envFrom": [{"secretRef": {"name": name}}],
            "extraContainers": [{"name": name}],
            "extraEnv": [{"name": "FETCHED", "valueFrom": {"for": name}}],
            "extraVolumeMounts": [{"name": name}],
            "extraVolumes": [{"name": name}],
            "podAnnotations": {"for": name},
            "podLabels": {"for": name},
            "podSecurityContext": {"fsGroup": 1000660000},
            "resources": {"limits": {"memory": "7Gi"}},
            "securityContext": {"runAsUser": 1000660000},
        }

    sections = ("redis", "vllm", "router", "events", "bridge", "forecast", "hooks")
    values = {name: given(name)[1] for name in sections} | given("shard")[1]
    values["models"] = {"other": given("vllm-other")[1]}
    values |= {"commonLabels": {"team": "a"}, "commonAnnotations": {"owner": "b: c"}}
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    objects = render(EVERYTHING, f"--values={tmp_path}/values.yaml")
    found = pods(objects)
    assert len(found) == 10
    for each in (*objects.values(), *found.values()):
        metadata = each["metadata"]
        assert (metadata["labels"]["team"], metadata["annotations"]["owner"]) == ("a", "b: c")
    for component, pod in found.items():
        name = "hooks" if component in ("secrets", "test") else component
        spec, (container, extra) = pod["spec"], pod["spec"]["containers"]
        assert given(name)[0].items() <= spec.items()
        assert extra == spec["volumes"][-1] == container["volumeMounts"][-1] == {"name": name}
        assert pod["metadata"]["labels"]["for"] == pod["metadata"]["annotations"]["for"] == name
        assert variables_of(pod).items() >= {"PLAIN": name, "FETCHED": {"for": name}}.items()
        assert container["envFrom"] == [{"secretRef": {"name": name}}]
        assert container["resources"]["limits"]["memory"] == "7Gi"
        assert container["securityContext"]["runAsUser"] == spec["securityContext"]["fsGroup"]
        assert repr(spec["securityContext"]["fsGroup"]) == "1000660000"


@pytest.mark.parametrize(
    ("values", "name"), [("nameOverride=cache", "cache-kv"), ("fullnameOverride=ours", "ours")]
)
def test_a_name_can_be_replaced_everywhere(values, name):
    objects = render(f"{EVERYTHING},{values}")
    assert all(each.startswith(name) for _, each in objects)
    assert "kvstore-kv" not in json.dumps(list(objects.values()))


def test_a_model_inherits_what_it_does_not_set():
    common = "vllm.weights.nfs.path=/,vllm.args={--a},vllm.env.A=1x,vllm.servedName=base"
    own = "models.b.weights.hostPath.path=/,models.b.replicas=0,models.b.env.B=2x"
    objects = render(f"{common},models.a.model=a,models.b.model=b,{own},models.c.enabled=false")
    replicas = {
        name: each["spec"].get("replicas")
        for (_, name), each in objects.items()
        if "-vllm" in name and "template" in each["spec"]
    }
    assert replicas == {"kvstore-kv-vllm-a": 2, "kvstore-kv-vllm-b": 0}
    a, b = pods(objects)["vllm-a"], pods(objects)["vllm-b"]
    assert {"name": "weights", "nfs": {"path": "/"}} in a["spec"]["volumes"]
    assert {"name": "weights", "hostPath": {"path": "/"}} in b["spec"]["volumes"]
    assert b["spec"]["containers"][0]["args"][-2:] == ["--shutdown-timeout=120", "--a"]
    assert (variables_of(b)["A"], variables_of(b)["B"], variables_of(a).get("B")) == (
        "1x",
        "2x",
        None,
    )


def test_adding_a_model_restarts_no_pod_and_prefill_replicas_are_found_apart():
    before, after = pods(render(EVERYTHING)), pods(render(f"{EVERYTHING},models.new.model=n"))
    assert before.items() < after.items()
    objects = render(f"{EVERYTHING},models.other.prefill=true")
    found = pods(objects)
    for role, component in (("replicas", "vllm"), ("prefill", "vllm-other")):
        wanted = objects["Service", f"kvstore-kv-{role}"]["spec"]["selector"].items()
        assert [name for name in found if wanted <= found[name]["metadata"]["labels"].items()] == [
            component
        ]
    flag = "--discover-prefill=kubernetes://default/kvstore-kv-prefill:8000"
    assert flag in found["router"]["spec"]["containers"][0]["args"]


def test_a_replica_with_a_token_of_its_own_gets_no_token_file():
    found = pods(render(f"{EVERYTHING},models.other.env.KVSTORE_TOKEN=legal"))
    assert "KVSTORE_TOKEN_FILE" in variables_of(found["vllm"])
    assert "KVSTORE_TOKEN_FILE" not in variables_of(found["vllm-other"])
    assert variables_of(found["vllm-other"])["KVSTORE_TOKEN"] == "legal"


def test_only_the_shards_and_the_forecast_get_the_admin_token():
    found = pods(render(EVERYTHING))
    assert {
        name
        for name, pod in found.items()
        if '"admin-token"' in json.dumps(pod["spec"].get("volumes"))
    } == {"shard", "forecast"}


def test_each_monitor_finds_one_service_with_its_port():
    objects, monitored = render(EVERYTHING), set()
    services = [each for (kind, _), each in objects.items() if kind == "Service"]
    for (kind, name), monitor in objects.items():
        if kind == "ServiceMonitor":
            wanted = monitor["spec"]["selector"]["matchLabels"].items()
            [service] = [each for each in services if wanted <= each["metadata"]["labels"].items()]
            ports = [port["name"] for port in service["spec"]["ports"]]
            assert monitor["spec"]["endpoints"][0]["port"] in ports
            monitored.add(name.removeprefix("kvstore-kv"))
    assert monitored == {"", "-vllm", "-vllm-other", "-router", "-bridge", "-forecast"}


def test_a_mesh_sees_plain_tcp_wherever_pods_are_dialled_by_address():
    """Istio finds the pods of an HTTP or gRPC port by the request's host, which is then unknown."""
    services = [each["spec"] for (kind, _), each in render(EVERYTHING).items() if kind == "Service"]
    ports = [port for each in services if each.get("clusterIP") == "None" for port in each["ports"]]
    assert {port["port"]: port["appProtocol"] for port in ports} == dict.fromkeys(
        (7400, 7401, 8000, 9400), "tcp"
    )


@pytest.mark.parametrize(("pod_ip", "host"), [("192.0.2.7", "0.0.0.0"), ("2001:db8::7", "[::]")])
def test_a_shard_listens_on_every_address_of_its_family(pod_ip, host, tmp_path):
    [shard] = shard_pod("env.KVSTORE_METRICS=ours:1")["spec"]["containers"]
    (tmp_path / "kvstore").symlink_to(shutil.which("echo"))
    env = {"POD_IP": pod_ip, "PATH": f"{tmp_path}:{os.defpath}"}
    assert run(*shard["command"], *shard["args"], env=env) == f"serve --listen={host}:7400\n"


def test_without_the_nodes_topology_everything_is_in_the_namespace():
    objects = render(f"{EVERYTHING},topologyFromNode=false")
    assert {each["metadata"].get("namespace") for each in objects.values()} == {"default"}
    assert "KVSTORE_NODE" not in variables_of(pods(objects)["shard"])


def test_a_packaged_chart_names_the_published_images(tmp_path):
    script = [sys.executable, REPOSITORY / "deploy/package_chart.py"]
    env = os.environ | {"PATH": f"{Path(tool('helm')).parent}:{os.defpath}"}
    version = run(*script, "registry.example.com/team", tmp_path, env=env).strip()
    found = pods(render(EVERYTHING, chart=tmp_path / f"kvstore-{version}.tgz"))
    assert {pod["spec"]["containers"][0]["image"] for pod in found.values()} == {
        f"registry.example.com/team/kvstore:{version}",
        f"registry.example.com/team/kvstore-vllm:{version}",
        "redis:7.2",
    }
    # That is what the workflow passes when its variables are not set.
    with pytest.raises(AssertionError, match="is not REGISTRY/PATH"):
        run(*script, "/", tmp_path, env=env)

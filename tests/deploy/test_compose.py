"""The compose file's shards, Redis and Prometheus, and the dashboard's queries against them."""

import json
import os
import re
from contextlib import ExitStack, suppress

import pytest
import urllib3
from containers import CHART, REPOSITORY, run, running, tool

import kvstore
from support import KIB, chain, checked_get, put, wait_until

TOKEN = "secret"
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
VARIABLES = {"$job": "kvstore", "$namespace": ".*", "$__rate_interval": "1m"}


def resolve(**variables):
    command = [tool("docker-compose"), "--file", REPOSITORY / "deploy/compose.yaml", "config"]
    return json.loads(run(*command, "--format=json", env={"PATH": os.environ["PATH"]} | variables))


@pytest.fixture(scope="module")
def hosts(network, images, tmp_path_factory):
    """By service. There is no Grafana here."""
    folder = tmp_path_factory.mktemp("compose")
    project = resolve(KVSTORE_TOKEN=TOKEN, KVSTORE_MEMORY="32MiB", DISK_SIZE="64MiB")
    services = {name: each for name, each in project["services"].items() if name != "grafana"}
    health_checks = []
    with ExitStack() as stack:
        hosts = {name: stack.enter_context(network.host()) for name in services}
        network.publish({name: [host.ip] for name, host in hosts.items()})
        for name, service in services.items():
            image = images[service.get("image", "kvstore").partition(":")[0]]
            mounts = {"/etc/hosts": network.hosts_file}
            for volume in service.get("volumes", []):
                mounts[volume["target"]] = folder / volume["source"]
                mounts[volume["target"]].mkdir()
            for used in service.get("configs", []):
                config = project["configs"][used["source"]]
                (written := folder / f"{used['source']}.txt").write_text(config.get("content", ""))
                mounts[used["target"]] = config.get("file", written)
            env, read_only = service.get("environment", {}), service.get("read_only")
            within = [*hosts[name].within, *image.sandbox(env, mounts, read_only=read_only)]
            command = [*within, *image.entrypoint, *(service.get("command") or image.cmd)]
            stack.enter_context(running(command, folder / f"{name}.log"))
            if check := service.get("healthcheck"):
                health_checks.append([*within, *check["test"][1:]])
        wait_until(lambda: all(map(passes, health_checks)), 60)
        yield hosts


def passes(command):
    with suppress(AssertionError):
        return run(*command)


def ask(hosts, path, **fields):
    with suppress(urllib3.exceptions.HTTPError):
        url = f"http://{hosts['prometheus'].ip}:9090/api/v1/{path}"
        reply = urllib3.request("GET", url, fields=fields)
        assert reply.status in (200, 503), reply.data
        return reply.status == 200 and reply.json()["data"]


def has_data(hosts, query):
    for name, value in VARIABLES.items():
        query = query.replace(name, value)
    found = ask(hosts, "query", query=query)
    return found and any(each["value"][1] != "NaN" for each in found["result"])


def test_the_image_passes_the_release_workflows_check(network, images):
    script = (REPOSITORY / "tests/deploy/check_install.py").read_text()
    within = images["kvstore"].sandbox({}, {})
    assert "served them" in run(*within, "python3", "-", input=script)


def test_it_does_not_start_without_a_token():
    with pytest.raises(AssertionError, match="a secret of your choice"):
        resolve()


def test_every_query_of_the_dashboard_has_data(hosts):
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    rounds = iter(range(10**6))
    with (
        kvstore.connect(f"{hosts['shard-1'].ip}:7400", token=TOKEN, timeout_s=20) as cache,
        cache.replica("engine", kvstore.Namespace("model", "r", "l", 16)) as replica,
    ):

        def all_have():
            keys = chain(next(rounds), 32)
            put(cache, keys, 16 * KIB), cache.lookup(keys), checked_get(cache, keys, 16 * KIB)
            replica.account(keys, {kvstore.TokenCause.MEMORY: 512})
            queries[:] = [query for query in queries if not has_data(hosts, query)]
            return not queries

        with suppress(AssertionError):
            wait_until(all_have, 120)
    assert queries == []
    wait_until(lambda: has_data(hosts, "count(kvstore_cluster_shards == 3) == 3"))


def test_the_alerts_are_loaded_and_read_only_metrics_that_shards_have(hosts):
    rules = wait_until(lambda: ask(hosts, "rules"))["groups"][0]["rules"]
    names = {
        name for rule in rules for name in re.findall(r"(?<!vllm:)\b(\w+_\w+)\{", rule["query"])
    }
    assert len(names) > 12
    for name in names:
        wait_until(lambda name=name: has_data(hosts, name))

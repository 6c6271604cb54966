"""What the chart refuses, and what follows from its values."""

import re
import subprocess

import pytest
import yaml
from containers import CHART, run, tool

import manual


def render(values):
    text = run(tool("helm"), "template", "kv", CHART, f"--set={values}")
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}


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
        assert b"image: registry.example.com/kvstore:0.1.0" in text.replace(b'"', b"")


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
        [shard] = shard_pod(values)["spec"]["containers"]
        return {each["name"]: each.get("value") for each in shard["env"]}

    assert "KVSTORE_SPARE" not in variables("shards=3")
    given = variables("disk.spare=false,redis.url=redis+sentinel://s:26379/kv,redis.prefix=prod")
    assert (given["KVSTORE_SPARE"], given["KVSTORE_REDIS_PREFIX"]) == ("false", "prod")

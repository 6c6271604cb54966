"""What a shard does for its supervisor: the JSON log, and `--pod` outside Kubernetes."""

import json
import os
import subprocess
import sys

import pytest

import kvstore
from kvstore.local import local_shard
from support import KIB, MIB, chain, checked_get, command, put, refusal, stop


def records(log):
    return [json.loads(line) for line in log.splitlines()]


def test_a_failed_start_is_one_record_and_users_text_stays_text(tmp_path):
    (tenants := tmp_path / 'a"\n\x1b[2J').write_text("[x]\n")
    done = command("serve", "--memory=1MiB", "--tenants", tenants, KVSTORE_LOG_FORMAT="JSON")
    [record] = records(done.stderr)
    assert (done.returncode, record["level"], record["logger"]) == (1, "error", "kvstore.shard")
    assert tenants.name in record["message"]
    assert "\x1b" not in done.stderr


def test_warnings_and_crashes_are_records():
    program = """
import threading, warnings
from kvstore.cli.daemon import prepare_to_serve
prepare_to_serve("json")
warnings.warn("careful")
(thread := threading.Thread(target=lambda: 1 / 0, name="sums")).start()
thread.join()
[][0]
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    warning, in_thread, in_main = records(done.stderr)
    assert "careful" in warning["message"]
    assert "sums" in in_thread["message"]
    assert "ZeroDivisionError" in in_thread["traceback"]
    assert (in_main["level"], done.returncode) == ("critical", 1)


@pytest.mark.parametrize(
    ("pod", "cause"), [("shard-0", "--pod needs --redis"), ("../x-0", "a StatefulSet's pod")]
)
def test_a_bad_pod(pod, cause):
    assert cause in refusal("--pod", pod)


def test_a_token_file_wins_over_the_variable_that_the_chart_sets_too(tmp_path, monkeypatch):
    for name, token in (("KVSTORE_TOKEN", "ours"), ("KVSTORE_ADMIN_TOKEN", "admin")):
        (tmp_path / name).write_text(token)
        monkeypatch.setenv(f"{name}_FILE", str(tmp_path / name))
        monkeypatch.setenv(name, f"stale {token}")
    files = ("--token-file", tmp_path / "KVSTORE_TOKEN")
    admin_files = ("--admin-token-file", tmp_path / "KVSTORE_ADMIN_TOKEN")
    with local_shard(MIB, *files, *admin_files) as shard:
        with kvstore.connect(shard.address, timeout_s=20) as cache:
            assert put(cache, chain("file", 1), KIB) == 1
        given = {name: value for name, value in os.environ.items() if "_TOKEN" in name}
        assert command("purge", shard.address, "--all", **given).returncode == 0
        assert "not both" in command("status", shard.address, "--token=other", **given).stderr


def test_a_shard_that_cannot_read_its_node_says_so_and_serves(start_cluster, capfd):
    cluster = start_cluster()
    cluster.settle(cluster.add(MIB, "--node=a", variables={"KUBERNETES_SERVICE_HOST": ""}))
    assert "cannot read the zone and region of the node 'a'" in capfd.readouterr().err


def test_a_shard_that_cannot_ask_kubernetes_hands_off(start_cluster, tmp_path, capfd):
    cluster, keys = start_cluster(), chain("doubt", 64)
    flags = ["--pod=shard-0", f"--disk={tmp_path}:64MiB"]
    leaving = cluster.add(32 * MIB, *flags, variables={"KUBERNETES_SERVICE_HOST": ""})
    cluster.settle(leaving, staying := cluster.add(32 * MIB))
    with kvstore.connect(staying.address, timeout_s=20) as cache:
        assert put(cache, keys, KIB) == len(keys)
    stop(leaving)
    assert "cannot tell whether shard-0 will be back" in capfd.readouterr().err
    with kvstore.connect(staying.address, timeout_s=20) as cache:
        assert checked_get(cache, keys, KIB) == len(keys)

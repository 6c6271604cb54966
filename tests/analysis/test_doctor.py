"""`kvstore doctor`, on hosts that are made of files and on this one."""

import json
import resource

import pytest

from kvstore.analysis.doctor import check_host
from kvstore.wire.control import Credentials
from kvstore_loadtest.redis_server import free_address
from support import MIB, command

PORT, VERBS = "sys/class/infiniband/mlx5_0/ports/1/state", "dev/infiniband/uverbs0"
DRIVER, PEERMEM = "proc/driver/nvidia/version", "sys/module/nvidia_peermem/version"
PAGES, STATUS = "sys/kernel/mm/transparent_hugepage/shmem_enabled", "proc/self/status"
HEALTHY = {
    PORT: "4: ACTIVE",
    VERBS: "",
    DRIVER: "NVRM version: NVIDIA UNIX x86_64 Kernel Module",
    PEERMEM: "",
    PAGES: "always [within_size] advise never",
    STATUS: "CapEff:\t0000000000004000\n",
}


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({}, {}),
        ({PEERMEM: None, DRIVER: "NVIDIA UNIX Open Kernel Module"}, {}),
        ({PEERMEM: None}, {"GPUDirect RDMA": "modprobe nvidia_peermem"}),
        ({PORT: "1: DOWN"}, {"RDMA devices": "subnet manager"}),
        ({VERBS: None}, {"RDMA devices": "device plugin"}),
        ({STATUS: "CapEff:\t0\n"}, {"memlock": "ulimit -l unlimited"}),
        ({STATUS: "CapEff:\t0\n", PORT: None}, {}),
        ({PAGES: "always advise [never]"}, {"Huge pages": "echo within_size"}),
    ],
)
def test_each_fault_of_a_host_has_its_remedy(tmp_path, monkeypatch, nixl, change, faults):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (8 * MIB, 8 * MIB))
    for name, content in (HEALTHY | change).items():
        if content is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
    checks = check_host(64 * MIB, tmp_path)
    found = {check.name: check.remedy for check in checks if check.state in ("slow", "broken")}
    assert found.keys() == faults.keys()
    assert all(faults[name] in remedy for name, remedy in found.items())


def checks(*arguments, **variables):
    done = command("doctor", *arguments, "--json", **variables)
    found = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == any(check["state"] == "broken" for check in found.values())
    return found


def test_it_tries_the_way_to_each_shard_of_a_cluster(start_cluster, tmp_path):
    cluster = start_cluster("--token", "secret", admin=Credentials("secret"))
    cluster.settle(*(shards := [cluster.add(MIB) for _ in "ab"]))
    found = checks(shards[0].address, "--disk", f"{tmp_path}/new:1GiB", KVSTORE_TOKEN="secret")
    assert all("by shm" in found[f"Shard {shard.address}"]["found"] for shard in shards)
    assert found[f"Direct I/O in {tmp_path}/new"]["state"] in ("ok", "slow")
    assert not any(tmp_path.iterdir())
    assert "KVSTORE_TOKEN" in checks(shards[0].address)[f"Shard {shards[0].address}"]["remedy"]


def test_a_shard_that_is_not_there_and_a_folder_that_is_a_file_are_broken(tmp_path):
    (file := tmp_path / "[bold]file").touch()
    found = checks(address := free_address(), "--disk", file)
    assert found[f"Shard {address}"]["state"] == found[f"Direct I/O in {file}"]["state"] == "broken"
    assert "kvstore serve" in command("doctor", address, COLUMNS="500").stdout

"""The released shard and client, built from the repository's history, beside today's."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import kvstore
from kvstore_loadtest.cluster.prompts import await_protected, loaded_share, prompt_keys, store
from support import MIB, status, stop, wait_until

RELEASE = "2889189"
# For each line of input, it stores and loads those prompts, and prints how many came back right.
OLD_CLIENT = """if True:
    import json, sys, kvstore
    from kvstore.keys import part_keys
    assert not hasattr(kvstore.keys, "Key")
    space = kvstore.Namespace("model", "revision", "layout", 128)
    cache = kvstore.connect(sys.argv[1], timeout_s=10)
    def keys_of(seed):
        heads = [f"head {n} of 8" for n in range(8)]
        return part_keys(space.keys(range(8000), salt=str(seed)), heads)
    def loads(keys):
        into = [bytearray(256) for _ in keys]
        return cache.lookup(keys) == cache.get(keys, into) and into == [key * 16 for key in keys]
    for stored, loaded in map(json.loads, sys.stdin):
        for keys in map(keys_of, stored):
            assert cache.put(keys, [key * 16 for key in keys]) == len(keys)
        print(sum(loads(keys_of(seed)) for seed in loaded), flush=True)
"""


@pytest.fixture
def released(tmp_path):
    """The variables that make Python import the release."""
    (tree := tmp_path / "release").mkdir()
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this copy of the source lacks the repository's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=tree, check=True, capture_output=True)
    return {"PYTHONPATH": str(tree)}


def test_a_released_cluster_is_upgraded_one_shard_at_a_time(start_cluster, released, tmp_path):
    cluster = start_cluster()
    flags = [("--disk", f"{tmp_path}/{name}:64MiB") for name in "abc"]
    cluster.settle(*(shards := [cluster.add(8 * MIB, *f, variables=released) for f in flags]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | released}
    program = [sys.executable, "-Pc", OLD_CLIENT, shards[0].address]
    with (
        subprocess.Popen(program, text=True, **pipes) as old,
        kvstore.connect(shards[0].address, timeout_s=10) as new,
    ):

        def both_store_and_load_all(turn):
            seeds.extend(added := [f"old {turn} {n}" for n in range(4)])
            for seed in (f"new {turn} {n}" for n in range(4)):
                store(new, prompt_keys(8000, seed))
                seeds.append(seed)
            print(json.dumps([added, seeds]), file=old.stdin, flush=True)
            assert int(old.stdout.readline()) == len(seeds)
            assert loaded_share(new, [prompt_keys(8000, seed) for seed in seeds]) == 1

        seeds = []
        both_store_and_load_all("before")
        for index in range(3):
            shards[index].process.terminate()
            both_store_and_load_all(f"leaving {index}")
            stop(shards[index])
            shards[index] = cluster.add(8 * MIB, *flags[index])
            both_store_and_load_all(f"joining {index}")
            cluster.settle(*shards)
        wait_until(lambda: new._view.topology.spare)
        both_store_and_load_all("after")
        await_protected(cluster, shards)
        assert sum(status(shard).tiers[0].evicted_blocks for shard in shards) == 0
        stop(shards[1], signal.SIGKILL)
        both_store_and_load_all("lost")

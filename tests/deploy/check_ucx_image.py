"""Checks the image with EXTRAS=ucx from inside, as root. The release workflow runs it.

docker run --rm -i --user 0 --entrypoint python3 IMAGE - < tests/deploy/check_ucx_image.py
"""

import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

import kvstore

assert not importlib.util.find_spec("torch")
libraries = Path(importlib.util.find_spec("nixl_cu12").origin).parents[1] / "nixl_cu12.libs"

serve = ["kvstore", "serve", "--listen=127.0.0.1:7400", "--memory=8MiB", "--ucx"]
with subprocess.Popen(serve, stdout=subprocess.PIPE) as shard:
    try:
        assert b"listening" in shard.stdout.readline()
        with kvstore.connect("127.0.0.1:7400", "ucx", timeout_s=30) as cache:
            keys, blocks, into = [os.urandom(16)], [os.urandom(4096)], [bytearray(4096)]
            assert (cache.put(keys, blocks), cache.get(keys, into), into) == (1, 1, blocks)
    finally:
        shard.terminate()

for module in ("ib", "ib_mlx5", "ib_efa"):
    path = libraries / f"ucx/libuct_{module}.so.0.0.0"
    links = subprocess.run(["ldd", "-r", path], capture_output=True, text=True)
    assert "undefined symbol: ibv" not in links.stdout + links.stderr, links
    assert "undefined symbol: mlx5" not in links.stdout + links.stderr, links
    assert "not found" not in links.stdout + links.stderr, links

# A made-up card that is not Mellanox's. The libibverbs that NIXL loads must find its driver.
os.environ["SYSFS_PATH"] = sysfs = tempfile.mkdtemp()
for name, content in {
    f"{sysfs}/class/infiniband/rxe0/node_type": "1: CA",
    f"{sysfs}/class/infiniband_verbs/abi_version": "6",
    f"{sysfs}/class/infiniband_verbs/uverbs0/abi_version": "2",
    f"{sysfs}/class/infiniband_verbs/uverbs0/dev": "231:192",
    f"{sysfs}/class/infiniband_verbs/uverbs0/ibdev": "rxe0",
    "/dev/infiniband/uverbs0": "",
}.items():
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content + "\n")
[verbs] = libraries.glob("libibverbs-*")
# In a process of its own, since UCX has already listed the devices in this one.
listing = (
    "import ctypes, sys; count = ctypes.c_int(); "
    "ctypes.CDLL(sys.argv[1]).ibv_get_device_list(ctypes.byref(count)); print(count.value)"
)
assert subprocess.check_output(["python3", "-c", listing, verbs]).strip() == b"1"
print("The image has no torch, moves blocks by UCX, and finds a card that is not Mellanox's.")

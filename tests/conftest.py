import gc
from contextlib import ExitStack
from importlib.util import find_spec
from unittest.mock import patch

import pytest

import kvstore
from kvstore.local import local_shard
from kvstore.transport.ucx.hardware import has_rdma
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.redis_server import redis_program

pytest.register_assert_rewrite("support")

from support import MIB, assert_no_leak, need  # noqa: E402


def pytest_collection_finish():
    """With an engine imported, a full collection would stop every thread for most of a second."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings would report their objects as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("rdma") and not has_rdma():
        pytest.skip("needs an active RDMA device")


@pytest.fixture(scope="module", autouse=True)
def patient_clients(request):
    """On a busy host a healthy shard can seem late, and another would then serve its blocks."""
    with ExitStack() as stack:
        if not request.node.get_closest_marker("late_shards"):
            stack.enter_context(patch("kvstore.client.cluster_view._MIN_WAIT_S", 1.0))
        yield


@pytest.fixture
def start_shard():
    """Real shard processes. Each that is still running at the end must hold no lease."""
    shards = []
    with ExitStack() as stack:

        def start(capacity_bytes=64 * MIB, *flags, **settings):
            shards.append(stack.enter_context(local_shard(capacity_bytes, *flags, **settings)))
            return shards[-1]

        yield start
        for shard in shards:
            if shard.process.poll() is None:
                assert_no_leak(shard)


@pytest.fixture
def start_cluster():
    """Each with a real Redis of its own."""
    need(redis_program(), "redis-server")
    with ExitStack() as stack:
        yield lambda *flags, **more: stack.enter_context(LocalCluster(*flags, **more))


@pytest.fixture
def shard(start_shard):
    return start_shard()


@pytest.fixture
def nixl():
    need(find_spec("nixl_cu12") or find_spec("nixl_cu13"), "NIXL")


@pytest.fixture(params=["shm", "tcp", "ucx"])
def transport(request):
    if request.param == "ucx":
        request.getfixturevalue("nixl")
    return request.param


@pytest.fixture(params=["shm", "tcp"])
def port(request):
    """The two ways in for frames. Those of `ucx` take the second."""
    return request.param


@pytest.fixture
def cache(shard, transport):
    with kvstore.connect(shard.address, transport, timeout_s=10) as client:
        assert client.transport == transport
        yield client

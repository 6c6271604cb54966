import shutil
import socket
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("containers", "control_plane", "kubelet", "release")

from containers import BUILT, Image, Network, tool  # noqa: E402

from support import need  # noqa: E402

_TOOLS = "bwrap docker-compose etcd helm kube-apiserver prometheus promtool redis-server"


def pytest_runtest_setup(item):
    for name in _TOOLS.split():
        need(tool(name), f"{name}: run `make test-deploy`")


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("these need a network of their own: run them with `make test-deploy`")
    with ExitStack() as stack:
        yield Network(stack, tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Redis and Prometheus are this machine's."""
    need((BUILT / "image.json").exists(), "the image: run `make test-deploy`")
    shutil.copy(tool("prometheus"), prometheus := tmp_path_factory.mktemp("prometheus") / "program")
    return {
        "kvstore": Image.built(),
        "redis": Image(str(tmp_path_factory.mktemp("redis"))),
        "prom/prometheus": Image(str(prometheus.parent), entrypoint=["/program"]),
    }

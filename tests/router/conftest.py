from contextlib import ExitStack

import pytest

from kvstore.local import local_shard
from kvstore_router.proxy import discovery, replica
from routing import SYSTEM, Site, be_patient
from support import MIB


@pytest.fixture(scope="module")
def shared_shard():
    with local_shard(16 * MIB) as shard:
        yield shard


@pytest.fixture
def patient(monkeypatch, caplog):
    be_patient(monkeypatch)
    monkeypatch.setattr(replica, "PROBE_EVERY_S", 0.05)
    monkeypatch.setattr(discovery, "LOOK_EVERY_S", 0.05)
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def site(shared_shard):
    with ExitStack() as stack:
        yield Site(stack, shared_shard)


@pytest.fixture
def pair(site):
    """A holds the system prompt, so it is the first choice."""
    a, b = map(site.start_vllm, "ab")
    site.hold(a, SYSTEM)
    return a, b, site.start_proxy(b, a)

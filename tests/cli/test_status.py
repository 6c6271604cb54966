"""How `kvstore status` fits a terminal."""

import re
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from kvstore.cli import main
from kvstore.wire import shard_pb2 as pb

ADDRESSES = {
    "short": "10.0.0.{}:7400",
    "ipv6": "[fd00:1234:5678:9abc:def0:1234:5678:{}]:7400",
    "dns": "kvstore-{}.kvstore-shards.inference-production-eu-west.svc.cluster.local:7400",
}
FULL = {"used_bytes": (1023 << 30) + (1 << 29), "capacity_bytes": (1023 << 30) + (1 << 29)}
FOLDER = "/var/lib/kubelet/pods/0b8f1c9e-6d1a-4c3e-9d57-3f0a7c2b5e11/volumes/kv"


def status(addresses, columns, **cluster):
    """The output for a cluster at addresses that a test cannot listen on. The last is down."""
    *live, down = (
        pb.Registration(id=f"kvstore-{index}", address=address, zone="eu-west-1a")
        for index, address in enumerate(addresses)
    )
    reply = pb.StatusReply(
        pool=FULL | {"read_bytes": 999 << 40, "stored_blocks": 10**12, "dropped_blocks": 10**9},
        tiers=[FULL | {"name": "disk", "writable": True, "drives": [{"folder": FOLDER}]}],
        tenants=[{"name": "a-tenant-whose-name-is-rather-long", "pool": FULL}],
        cluster={"id": addresses[0], "live": live, "down": [down], **cluster},
    )
    with (
        patch("kvstore.cli.status.read_status", return_value=reply),
        patch("kvstore.client.inspection.read_status", return_value=reply),
        patch("kvstore.cli.status.check_transport", return_value=SimpleNamespace(transport="tcp")),
    ):
        done = CliRunner().invoke(main, ["status", addresses[0]], env={"COLUMNS": str(columns)})
    assert done.exit_code == 0, done.exception
    return done.output


@pytest.mark.parametrize("pattern", ADDRESSES.values(), ids=ADDRESSES)
def test_status_fits_80_columns_with_every_address_whole(pattern):
    addresses = [pattern.format(index) for index in range(3)]
    output = status(addresses, 80, handing_off=True)
    assert max(map(len, output.splitlines())) <= 80
    assert [output.count(address) for address in addresses] == [3, 1, 1]
    assert FOLDER in output
    assert len(re.findall(r"handing off +tcp +100% of .* 100% of .* 999 TiB", output)) == 2
    assert re.search(rf"{re.escape(addresses[2])}\s+in\s+zone\s+eu-west-1a\s+down$", output)


def test_a_wide_terminal_has_one_row_for_each_shard():
    output = status(["10.0.0.1:7400", "10.0.0.2:7400"], 120)
    assert re.search(r"^kvstore-0 +10.0.0.1:7400 +eu-west-1a +up +tcp +100% of", output, re.M)


def test_an_address_is_whole_in_a_terminal_that_is_narrower_than_it():
    addresses = [ADDRESSES["dns"].format(index) for index in range(2)]
    output = status(addresses, 10)
    assert all(address in output for address in addresses)

import json
import os
import re
import signal
import socket
import subprocess
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvstore
from kvstore.local import child_process
from support import KIB, KVSTORE, MIB, RawClient, chain, checked_get, put, status, wait_until


def run(*arguments):
    return subprocess.run([*KVSTORE, *arguments], capture_output=True, text=True, timeout=200)


def assert_clear_error(result, pattern):
    assert result.returncode != 0
    assert re.search(pattern, result.stderr), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_serve_stops_cleanly_with_clients_in_mid_call(start_shard, capfd, port, number):
    shard = start_shard(1024 * MIB)
    with RawClient(shard, port) as raw:
        raw.reserve(chain("a", 1), KIB)
        shard.process.send_signal(number)
        assert shard.process.wait(10) == 0
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_serve_takes_its_flags_from_variables(host):
    settings = {"KVSTORE_MEMORY": "1.5 MiB", "KVSTORE_LISTEN": f"{host}:0", "KVSTORE_METRICS": ""}
    with child_process(
        [*KVSTORE, "serve"], env=os.environ | settings, stdout=subprocess.PIPE
    ) as process:
        banner = process.stdout.readline()
        port = re.match(r"kvstore listening on \S+:(\d+) \(1.5 MiB of memory", banner)[1]
        with kvstore.connect(f"{host}:{port}", "tcp", token="any") as cache:
            assert put(cache, chain("a", 4), 512 * KIB) == 3


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["serve", "--memory", "2GB!"], "--memory.*'2GB!' is not a size"),
        (["serve", "--memory", "2"], "2 bytes is under the minimum"),
        (["serve", "--memory", "900TiB"], r"900 TiB .* do not fit .* of [\d.]+ [GT]iB"),
        (["serve", "--listen", "7400"], "'7400' is not HOST:PORT"),
        (["bench", "--clients", "1,x"], "'x' is not a valid integer"),
        (["bench", "--working-set", "1MiB"], "does not hold a block of 32 MiB"),
    ],
)
def test_bad_settings(arguments, pattern):
    assert_clear_error(run(*arguments), pattern)


@pytest.mark.parametrize("flag", ["--listen", "--frames-port", "--metrics"])
def test_a_busy_port_is_named_and_its_shard_goes_on(shard, flag):
    value = shard.address.split(":")[1] if flag == "--frames-port" else shard.address
    result = run("serve", "--memory", "1MiB", "--listen", "127.0.0.1:0", flag, value)
    assert_clear_error(result, f"cannot listen on {shard.address}: .*already in use.*{flag}")
    with kvstore.connect(shard.address) as cache:
        assert put(cache, chain("a", 1), 10) == 1


def test_status_and_metrics_count_what_happened(start_shard):
    shard = start_shard(MIB, "--metrics", "127.0.0.1:0")
    with kvstore.connect(shard.address) as cache:
        put(cache, chain("a", 3), 256 * KIB)
        put(cache, chain("b", 2), 256 * KIB)
        assert cache.lookup(chain("a", 3)) == checked_get(cache, chain("a", 8), 256 * KIB) == 2
    wait_until(lambda: status(shard).connections == 0)
    counters = {
        "lookup_hit_blocks": 2,
        "lookup_miss_blocks": 1,
        "get_hit_blocks": 2,
        "get_miss_blocks": 6,
        "stored_blocks": 5,
        "evicted_blocks": 1,
        "read_bytes": 512 * KIB,
        "written_bytes": 1280 * KIB,
    }
    gauges = {"blocks": 4, "capacity_bytes": MIB, "payload_bytes": MIB, "free_bytes": 0}

    pool = json.loads(run("status", shard.address, "--json").stdout)["pool"]
    assert (counters | gauges).items() <= pool.items()
    table = run("status", shard.address).stdout
    assert "1 MiB of 1 MiB used (100%) by 4 blocks" in table
    assert "2 of 8 blocks hit (25%)" in table

    with urlopen(re.search(r"http://\S+/metrics", shard.banner)[0]) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    samples = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    for field, value in pool.items():
        assert samples.get((f"kvstore_{field}",), samples.get((f"kvstore_{field}_total",))) == value
    assert samples["kvstore_request_seconds_count", "put", "shm"] == 2
    assert samples["kvstore_request_seconds_count", "lookup", "shm"] == 1


def test_status_without_a_shard():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        assert_clear_error(run("status", address), f"no shard answers at {address}.*refused")

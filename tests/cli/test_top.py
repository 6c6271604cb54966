"""`kvstore top` against real shards."""

import json
import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import closing

import pytest
from click.testing import CliRunner

import kvstore
from kvstore.cli import main
from kvstore.cli.top_sample import Sampler
from kvstore.local import local_shard
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials
from kvstore_loadtest.redis_server import free_address
from support import KIB, KVSTORE, MIB, chain, checked_get, command, put, wait_until

KEYS = chain("top", 32)


def sampling(shard, token=""):
    return closing(Sampler(Address.parse(shard.address), Credentials(token)))


def top(*arguments):
    arguments = ["top", "--interval", "0.01", *arguments]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_a_cluster_is_summed_and_followed_past_the_death_of_the_shard_named(
    start_cluster, tmp_path
):
    cluster = start_cluster()
    first, second = cluster.add(8 * MIB), cluster.add(8 * MIB, "--disk", f"{tmp_path}:64MiB")
    cluster.settle(first, second)
    with sampling(first) as sampler, kvstore.connect(first.address, timeout_s=20) as cache:
        assert put(cache, KEYS, KIB) == checked_get(cache, KEYS, KIB) == cache.lookup(KEYS) == 32
        sample = sampler.sample()
        memory = sample.tiers["memory"]
        assert (memory.blocks, memory.used_bytes, memory.capacity_bytes) == (32, 32 * KIB, 16 * MIB)
        assert memory.read_bytes_per_s == memory.written_bytes_per_s > 0
        assert (sample.hit_rate, list(sample.tiers)) == (1, ["memory", "disk"])

        cache.lookup(chain("absent", 96))
        sample = sampler.sample()
        assert (sample.hit_rate, sample.hit_rate_since_start) == (0, 0.25)
        assert sample.tiers["memory"].read_bytes_per_s == 0
        assert sampler.sample().hit_rate is None

        first.process.kill()
        first.process.wait()
        dead, alive = sampler.sample().shards
        assert (dead.address, dead.tiers, alive.address) == (first.address, {}, second.address)
        second.process.kill()
        second.process.wait()
        sample = sampler.sample()
        assert [shard.state for shard in sample.shards] == ["no answer"] * 2
        assert (sample.tiers, sample.time_saved) == ({}, None)


def test_time_saved_is_what_was_read_at_the_replicas_own_speeds(shard):
    space = kvstore.Namespace(model="m", revision="r", layout="l", block_tokens=100)
    with sampling(shard) as sampler, kvstore.connect(shard.address, timeout_s=20) as cache:
        assert put(cache, KEYS, KIB) == checked_get(cache, KEYS, KIB) == 32
        assert "replicas that have timed" in sampler.sample().time_saved_needs
        with cache.replica("a", space, block_bytes=KIB) as replica:
            replica.pace(0.03, 0.005, queued_tokens=7)
            replica.flush()
            wait_until(lambda: sampler.sample().time_saved)
            said = top(shard.address).output
            sample = json.loads(top(shard.address, "--json").stdout)
    assert sample["time_saved"]["since_start_s"] == pytest.approx([3200 * 0.025] * 2)
    assert "0:01:20 since the start" in said
    assert "1, 7 tokens queued" in said


def test_tokens_and_mistakes(tmp_path):
    tenants = tmp_path / "tenants.toml"
    tenants.write_text('[red]\ntoken = "secret-of-red"\n[blue]\ntoken = "secret-of-blue"\n')
    with local_shard(8 * MIB, "--tenants", tenants, "--admin-token", "secret-of-admin") as shard:
        assert "refuses" in top(shard.address).output
        assert "of 4 MiB" in top(shard.address, "--token", "secret-of-red").output
        whole = top(shard.address, "--admin-token", "secret-of-admin").output
    assert "of 8 MiB" in whole
    assert "a tenant's --token" in whole
    assert "no shard answers" in top(str(free_address())).output
    assert "over the limit" in top(shard.address, "--interval", "2h").output


def test_in_a_terminal_it_follows_the_shard_and_leaves_all_as_it_was(shard):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    modes = termios.tcgetattr(theirs)

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 65536)

    command = [*KVSTORE, "top", shard.address, "--interval", "0.05"]
    terminal = {"stdin": theirs, "stdout": theirs, "env": os.environ | {"TERM": "xterm"}}
    with kvstore.connect(shard.address, timeout_s=20) as cache:
        for count, end in enumerate((None, signal.SIGTERM), 1):
            process = subprocess.Popen(command, **terminal)
            try:
                read_until(b"1 of 1 answer")
                put(cache, KEYS[:count], 3 * KIB)
                read_until(b"%d KiB of 64 MiB" % (3 * count))
                process.send_signal(end) if end else os.write(ours, b"q")
                read_until(b"\x1b[?1049l")  # back to the shell's screen
                assert process.wait(60) == 0
            finally:
                process.kill()
            assert termios.tcgetattr(theirs) == modes
    os.close(ours)
    os.close(theirs)


def test_figures_since_the_start_keep_what_a_shard_counted_before_it_restarted():
    with local_shard(MIB) as shard, sampling(shard) as sampler:
        with kvstore.connect(shard.address, timeout_s=20) as cache:
            assert put(cache, KEYS, KIB) == cache.lookup(KEYS) == 32
        assert sampler.sample().hit_rate_since_start == 1
        shard.process.kill()
        shard.process.wait()
        assert sampler.sample().hit_rate_since_start == 1
        with (
            local_shard(MIB, "--listen", shard.address),
            kvstore.connect(shard.address, timeout_s=20) as cache,
        ):
            assert cache.lookup(KEYS) == 0
            assert sampler.sample().hit_rate_since_start == 0.5


def test_both_tokens_may_be_set_as_in_the_charts_pods():
    tokens = {"KVSTORE_TOKEN": "for-clients", "KVSTORE_ADMIN_TOKEN": "for-admins"}
    with local_shard(MIB, "--token", "for-clients", "--admin-token", "for-admins") as shard:
        doctor, status = (
            command(name, shard.address, "--json", **tokens) for name in ("doctor", "status")
        )
    assert json.loads(doctor.stdout)["checks"][-1]["state"] == "ok"
    assert json.loads(status.stdout)["transport"] == "shm"

"""Tenants, tokens and TLS, on real shards."""

import re
import resource
import socket
import ssl
import urllib.request
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import trustme

import kvstore
from kvstore.local import local_shard
from kvstore.shard.quotas import Quota, divide_capacity, read_quotas
from kvstore.transport.shm import ShmClientEnd
from kvstore.transport.tcp import TcpClientEnd
from kvstore.wire import control
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, RefusedError
from kvstore.wire.deadline import Deadline
from kvstore.wire.tls import open_channel
from kvstore_loadtest.cluster import bench
from kvstore_loadtest.slow_link import Relay
from lower_tiers import folder_bytes, segments
from support import (
    KIB,
    MIB,
    RawClient,
    chain,
    checked_get,
    command,
    freeze,
    payload,
    put,
    refusal,
    status,
    troubles,
    wait_until,
)

ADMIN = "secret-of-admin"
FILE = """
[red]
token = "secret-of-red"
memory = "1MiB"
disk = "8MiB"

[blue]
token = "secret-of-blue"
regions = ["eu", "uk"]

[brief]
token = "secret-of-brief"
ttl = "5s"
"""
KEYS = chain("same", 8)


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "tenants.toml").write_text(FILE)
    return ["--tenants", f"{tmp_path}/tenants.toml", "--admin-token", ADMIN]


@pytest.fixture
def shard(flags, tmp_path, request):
    more = ["--region", "EU", "--disk", f"{tmp_path}/d:40MiB", "--metrics", "127.0.0.1:0"]
    more += ["--backing", (tmp_path / "shared").as_uri()]
    more += ["--ucx"] * request.node.name.endswith("[ucx]")
    with local_shard(9 * MIB, *flags, *more) as shard:
        yield shard


def connect(shard, tenant, transport="auto"):
    return kvstore.connect(shard.address, transport, f"secret-of-{tenant}", timeout_s=10)


def written(shard):
    wait_until(lambda: not any(tier.backlog_blocks for tier in status(shard, ADMIN).tiers))
    return {tenant.name: tenant for tenant in status(shard, ADMIN).tenants}


def test_a_tenant_cannot_read_probe_or_evict_anothers_blocks(shard, transport, tmp_path):
    with connect(shard, "blue", transport) as blue, connect(shard, "red", transport) as red:
        assert put(blue, KEYS, KIB) == 8
        assert red.lookup(KEYS) == checked_get(red, KEYS, 5) == 0
        assert red.put(KEYS, [bytes(KIB)] * 8) == 8
        for name in range(24):
            put(red, chain(name, 8), 64 * KIB)
            tenants = written(shard)
        assert checked_get(blue, KEYS, KIB) == tenants["blue"].pool.blocks == 8
    assert [tenant.pool.capacity_bytes for tenant in tenants.values()] == [MIB, 4 * MIB, 4 * MIB]
    assert tenants["red"].tiers[0].evicted_blocks > 0
    assert folder_bytes(tmp_path / "d/tenant-red") <= 8 * MIB


def test_a_tenant_maps_its_own_arena_alone_and_looks_up_its_own_keys_over_grpc(shard):
    address = Address.parse(shard.address)
    with connect(shard, "blue") as blue:
        put(blue, KEYS, KIB)
    for tenant, sees in (("blue", True), ("red", False)):
        token = f"secret-of-{tenant}"
        offer = control.sign_in(address, token, Deadline.allowing(10))[1]
        with RawClient(shard, "shm", offer=offer) as raw:
            assert isinstance(raw.end, ShmClientEnd)
            assert (payload(KEYS[0], KIB) in bytes(raw.end._mapping.view)) == sees
        request = pb.LookupRequest(keys=b"".join(KEYS), token=token)
        assert control.call(address, None, "Lookup", request, pb.LookupReply, 10).count == 8 * sees
        assert [each.name for each in status(shard, token).tenants] == [tenant]


@pytest.mark.parametrize("token", [None, "secret-of-nobody", ADMIN])
def test_without_a_tenants_token_every_call_is_a_miss_that_says_why(shard, token, caplog):
    with kvstore.connect(shard.address, token=token) as cache:
        assert put(cache, KEYS, KIB) == cache.lookup(KEYS) == 0
    assert troubles(shard.address, "denied") == 1
    assert "token" in caplog.text
    assert "secret" not in caplog.text


def test_admin_calls_need_the_admin_token_and_no_output_shows_a_secret(flags, capfd):
    with local_shard(3 * MIB, *flags, "--region", "eu", "--metrics", "127.0.0.1:0") as shard:
        shown = shard.banner
        for arguments in (["purge", "--all"], ["drain"]):
            done = command(*arguments, shard.address, KVSTORE_TOKEN="secret-of-red")
            assert (done.returncode, "admin token is wrong" in done.stderr) == (1, True)
            shown += done.stderr
        with pytest.raises(RefusedError, match="token is needed"):
            status(shard)
        for more in ([], ["--json"]):
            shown += command(
                "status", shard.address, *more, KVSTORE_ADMIN_TOKEN=ADMIN + "\n"
            ).stdout
        with urllib.request.urlopen(re.search(r"http://[^)]+", shard.banner)[0]) as response:
            shown += response.read().decode()
    shown += command("serve", "--help", KVSTORE_TOKEN="secret-of-red").stdout
    assert "[blue]" in shown
    assert 'kvstore_capacity_bytes{tenant="red"} 1.048576e+06' in shown
    assert "secret" not in shown + capfd.readouterr().err


def test_one_token_needs_no_file(monkeypatch):
    with local_shard(MIB, variables={"KVSTORE_TOKEN": "only"}) as shard:
        with kvstore.connect(shard.address) as stranger:
            assert put(stranger, KEYS, KIB) == 0
        monkeypatch.setenv("KVSTORE_TOKEN", "only")
        with kvstore.connect(shard.address, timeout_s=10) as cache:
            assert put(cache, KEYS, KIB) == 8
        assert "start it with --admin-token" in command("purge", shard.address, "--all").stderr


def test_listening_beyond_loopback_needs_a_token_or_a_flag():
    assert "or else --allow-anonymous" in refusal("--listen", "0.0.0.0:0")


def test_blocks_expire_from_every_tier_however_often_they_are_read(shard, tmp_path):
    with connect(shard, "brief") as brief, connect(shard, "red") as red:
        assert put(brief, KEYS, KIB) == put(red, KEYS, KIB) == 8
        assert [tier.written_blocks for tier in written(shard)["brief"].tiers] == [8, 8]
        wait_until(lambda: checked_get(brief, KEYS, KIB) == 0)
        assert checked_get(red, KEYS, KIB) == 8
    wait_until(lambda: not [path for path in segments(tmp_path) if "tenant-brief" in str(path)])


def test_residency_holds_for_copies_hand_off_and_the_backing_store(start_cluster, flags, tmp_path):
    backing = ["--backing", (tmp_path / "shared").as_uri(), "--backing-region", "us"]
    cluster = start_cluster(*flags, *backing, "--copies", "2", admin=Credentials(ADMIN))
    eu, uk, us = (cluster.add(9 * MIB, "--region", region) for region in ("eu", "uk", "us"))
    cluster.settle(eu, uk, us)
    keys = chain("a", 60)
    with connect(us, "blue") as blue, connect(us, "red") as red:
        assert put(blue, keys, KIB) == put(red, keys, KIB) == 60
        assert [written(shard)["blue"].pool.blocks for shard in (eu, uk)] == [60, 60]
        bench.drain(eu, Credentials(ADMIN))
        with pytest.raises(RefusedError, match=r"those of \[blue\]"):
            bench.drain(uk, Credentials(ADMIN))
        assert checked_get(blue, keys, KIB) == checked_get(red, keys, KIB) == 60
    assert "blue" not in written(us)
    assert {path.parts[-3] for path in segments(tmp_path)} == {"tenant-red"}
    assert all(set(each.weights) <= {"red"} for each in status(uk, "secret-of-red").cluster.live)


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    path = tmp_path / "tenants.toml"
    path.write_text(FILE)
    clean = read_quotas(path)
    assert clean[0] == Quota("red", ("secret-of-red",), MIB, 8 * MIB)
    assert (clean[1].regions, clean[2].ttl_s) == ({"eu", "uk"}, 5)
    typed = FILE.replace("[red]", "[Red]").replace("memory", "Memory").replace('"eu"', '" EU"')
    path.write_bytes(b"\xef\xbb\xbf" + typed.replace("\n", "\r\n\r\n").encode())
    assert read_quotas(path) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "from 1 to 64 tenants"),
        ('token = "secret"', "before the first"),
        ('[a]\ntoken = "secret', "end of document"),
        ("[a]\ntoken = secret\n", "line 2"),
        ("[a]\ntoken = 12345", "needs a line token"),
        ('[a]\ntoken = ["secret", 5]', "needs a line token"),
        ("[a]\ntoken = []", "from 1 to 16 tokens"),
        ('[a]\ntoken = ["x", "secret"]\n[b]\ntoken = "secret"', "same token"),
        ('["../x"]\ntoken = "secret"', "letters, digits"),
        ('[a]\ntoken = "secret"\n[A]\ntoken = "x"', "stands twice"),
        ('[a]\ntoken = "secret"\n[b]\ntoken = "secret"', "same token"),
        ('[a]\ntoken = "secret"\nregion = "eu"', "has 'region', and may have"),
        ('[a]\ntoken = "secret"\nregions = []', r"regions of \[a\]"),
        ('[a]\ntoken = "secret"\nmemory = "lots"', r"memory of \[a\]: 'lots' is not a size"),
        ('[a]\ntoken = "secret"\nttl = -1', "not a duration"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("#" * (MIB + 1), "over the limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_without_its_tokens(tmp_path, text, cause):
    (path := tmp_path / "t").write_text(text)
    with pytest.raises(ValueError, match=cause) as error:
        read_quotas(path)
    assert "secret" not in str(error.value).removeprefix(f"--tenants {path}")


def test_quotas_must_fit_the_shard():
    with pytest.raises(ValueError, match="add up to 3 MiB, and --memory is 2 MiB"):
        divide_capacity(
            [Quota("a", memory_bytes=MIB), Quota("b", memory_bytes=2 * MIB)], 2 * MIB, 0
        )


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Certificates with their keys, of our authority and of another."""
    folder = tmp_path_factory.mktemp("pem")
    for name, authority in (("ours", trustme.CA()), ("theirs", trustme.CA())):
        authority.cert_pem.write_to_path(folder / f"{name}-ca")
        issued = authority.issue_cert("127.0.0.1", "kv.test")
        issued.private_key_and_cert_chain_pem.write_to_path(folder / name)
    return folder


def tls_flags(pem):
    return ["--tls-cert", str(pem / "ours"), "--tls-ca", str(pem / "ours-ca")]


@pytest.mark.parametrize("size", [1, 70_000, 5 * MIB])
def test_tls_carries_payload_of_any_size_and_none_in_the_clear(pem, size, monkeypatch):
    monkeypatch.setenv("KVSTORE_TLS_CA", str(pem / "ours-ca"))
    seen = bytearray()
    sendall = socket.socket.sendall

    def tapped(connection, data):
        seen.extend(data)
        sendall(connection, data)

    with (
        local_shard(64 * MIB, *tls_flags(pem), "--token", "secret") as shard,
        monkeypatch.context() as patch,
    ):
        address, credentials = (
            Address.parse(shard.address),
            Credentials("secret", kvstore.Tls(pem / "ours-ca")),
        )
        frames_port = control.sign_in(address, credentials, Deadline.allowing(10))[1].frames_port
        patch.setattr(socket.socket, "sendall", tapped)  # which the relay uses
        with (
            Relay(address, frames_port) as relay,
            kvstore.connect(
                relay.address,
                "tcp",
                "secret",
                timeout_s=10,
                tls=kvstore.Tls(pem / "ours-ca", name="kv.test"),
            ) as cache,
        ):
            assert put(cache, KEYS, size) == checked_get(cache, KEYS, size) == 8
        assert " 8 blocks" in command("status", shard.address, KVSTORE_TOKEN="secret").stdout
    assert len(seen) > 16 * size
    assert not [each for each in (b"secret", KEYS[0], payload(KEYS[0], 32)) if each in seen]


def test_mutual_tls_admits_only_our_certificates_on_either_port(pem):
    good = kvstore.Tls(pem / "ours-ca", pem / "ours")
    bad = [None, kvstore.Tls(pem / "ours-ca"), kvstore.Tls(pem / "ours-ca", pem / "theirs")]
    bad += [kvstore.Tls(pem / "theirs-ca", pem / "ours"), replace(good, name="other.test")]
    with local_shard(MIB, *tls_flags(pem), "--mutual-tls") as shard:
        address = Address.parse(shard.address)
        offer = control.sign_in(address, Credentials(tls=good), Deadline.allowing(10))[1]

        def greet(tls):
            end = TcpClientEnd(Address(address.host, offer.frames_port), tls, address.host)
            with closing(
                open_channel(end.dial(deadline := Deadline.allowing(10)), deadline)
            ) as channel:
                channel.ask(pb.Request(hello=pb.Hello(ticket=offer.ticket)), "welcome")

        for tls in bad:
            with kvstore.connect(shard.address, tls=tls) as cache:
                assert put(cache, KEYS, KIB) == 0
            with pytest.raises((ssl.SSLError, ConnectionError)):
                greet(tls)
        greet(good)
        with kvstore.connect(shard.address, tls=good, timeout_s=10) as cache:
            assert (put(cache, KEYS, KIB), cache.transport) == (8, "shm")


def test_shards_hand_off_over_mutual_tls_and_a_frozen_one_costs_a_miss(start_cluster, pem):
    tls = kvstore.Tls(pem / "ours-ca", pem / "ours")
    cluster = start_cluster(*tls_flags(pem), "--mutual-tls", admin=Credentials(tls=tls))
    first = cluster.add(8 * MIB)
    with kvstore.connect(first.address, "tcp", tls=tls) as cache:
        wait_until(lambda: put(cache, chain("a", 50), 50 * KIB) == 50)
        second = cluster.add(8 * MIB)
        cluster.settle(first, second)
        bench.drain(first, Credentials(tls=tls))
        assert (
            checked_get(cache, chain("a", 50), 50 * KIB) == cluster.status(second).pool.blocks == 50
        )
        freeze(second.process)
        assert checked_get(cache, chain("a", 50), 50 * KIB) == 0


def test_bad_tls_files_are_named(pem):
    assert f"cannot use {pem}/ours-ca" in refusal("--tls-cert", pem / "ours-ca")
    assert "needs --tls-ca" in refusal("--tls-cert", pem / "ours", "--mutual-tls")
    with pytest.raises(ValueError, match=r"cannot use .*missing for TLS"):
        kvstore.connect("127.0.0.1:1", tls=kvstore.Tls(pem / "missing"))


def test_one_tenant_cannot_take_all_connections(start_shard, tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    (tenants := tmp_path / "tenants").write_text('[a]\ntoken = "a"\n[b]\ntoken = "b"\n')
    shard = start_shard(MIB, "--tenants", str(tenants), "--admin-token", ADMIN)
    offer = control.sign_in(Address.parse(shard.address), Credentials("a"), Deadline.allowing(10))[
        1
    ]
    with ExitStack() as crowd:
        for _ in range(3584):
            crowd.enter_context(RawClient(shard, "tcp", offer=offer))
        crowd.enter_context(raw := RawClient(shard, "tcp", greet=False, offer=offer))
        with pytest.raises(OSError, match="limit of 3584 connections"):
            raw.ask("welcome", hello={"ticket": offer.ticket})
        for _ in range(1000):  # These never say whose they are.
            crowd.enter_context(RawClient(shard, "tcp", greet=False, offer=offer))
        with kvstore.connect(shard.address, token="b", timeout_s=10) as cache:
            assert put(cache, KEYS, KIB) == 8
    shard.process.kill()
    shard.process.wait()

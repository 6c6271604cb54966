"""Tokens and certificates that change while real shards and clients run."""

import json
import logging
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import trustme

import kvstore
from kvstore.base import watched_files
from kvstore.base.watched_files import WatchedFiles
from kvstore.local import LocalShard, child_process, local_shard
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, read_status
from kvstore.wire.tokens import read_tokens
from kvstore_loadtest.cluster import bench
from support import (
    KIB,
    KVSTORE,
    MIB,
    chain,
    checked_get,
    command,
    put,
    refusal,
    stop,
    troubles,
    wait_until,
)

KEYS = chain("kept", 16)


def save(path, *parts):
    (draft := path.with_suffix(".draft")).write_text("\n".join(parts))
    draft.replace(path)
    return str(path)


def accepts(shard, token, tls=None):
    try:
        return bool(read_status(Address.parse(shard.address), 20, Credentials(token, tls)))
    except OSError:
        return False


class Authority:
    """A CA and one certificate of it, as text and as files that never change."""

    def __init__(self, folder):
        folder.mkdir()
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        self.ca = authority.cert_pem.bytes().decode()
        self.cert = issued.cert_chain_pems[0].bytes().decode()
        self.key = issued.private_key_pem.bytes().decode()
        self.files = [save(folder / part, getattr(self, part)) for part in ("ca", "cert", "key")]


def tls_flags(ca, cert, key):
    return ["--tls-ca", ca, "--tls-cert", cert, "--tls-key", key, "--mutual-tls"]


@contextmanager
def hitting(clients):
    """Reads on two threads for each client, and fails if any read was short."""
    done = threading.Event()

    def read(cache):
        counts = []
        while not done.wait(0.005):
            counts += [cache.lookup(KEYS), checked_get(cache, KEYS, 16 * KIB)]
        return set(counts)

    with ThreadPoolExecutor(2 * len(clients)) as threads:
        readers = [threads.submit(read, cache) for cache in clients * 2]
        try:
            yield
        finally:
            done.set()
    assert [reader.result() for reader in readers] == [{len(KEYS)}] * len(readers)


def pools(cache):
    shards = [shard for _, shard in cache._view._members] or cache._view._seeds
    return [shard._pool for shard in shards]


def tickets(cache):
    """Returns the tickets of all the client's open connections."""
    return {ticket for pool in pools(cache) for ticket in list(pool._open.values())}


def test_a_token_and_an_authority_are_replaced_under_load_with_no_miss(start_cluster, tmp_path):
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    tokens, ca, cert, key = (tmp_path / name for name in ("tokens", "ca", "cert", "key"))
    files = [save(ca, old.ca), save(cert, old.cert), save(key, old.key)]
    admin = Credentials("admin", kvstore.Tls(*files))
    flags = [*tls_flags(*files), "--token-file", save(tokens, "old"), "--admin-token", "admin"]
    cluster = start_cluster(*flags, admin=admin)
    shards = [cluster.add(8 * MIB), cluster.add(8 * MIB)]
    cluster.settle(*shards)

    def await_shards(token, trusted, shown, accepted=True):
        tls = kvstore.Tls(trusted.files[0], *shown.files[1:])
        wait_until(lambda: all(accepts(shard, token, tls) == accepted for shard in shards))

    with ExitStack() as stack:

        def connect(transport):
            settings = {"timeout_s": 30, "tls": kvstore.Tls(*files), "token_file": tokens}
            return stack.enter_context(kvstore.connect(shards[0].address, transport, **settings))

        def contexts():
            return {cache._view._settings[1].tls.client_context.value for cache in clients}

        def await_trust(count):
            wait_until(lambda: all(len(each.get_ca_certs()) == count for each in contexts()))

        clients = [connect("shm"), connect("tcp")]
        assert put(clients[0], KEYS, 16 * KIB) == clients[1].lookup(KEYS) == len(KEYS)
        with hitting(clients):
            save(tokens, "old", "new")
            save(ca, old.ca, new.ca)
            await_shards("new", trusted=old, shown=new)
            await_trust(2)
            before = tickets(clients[0]) | tickets(clients[1]) | contexts()
            ends = [pool.end for pool in pools(clients[0])]

            save(tokens, "new", "old")
            save(cert, new.cert)
            save(key, new.key)
            await_shards("old", trusted=new, shown=old)
            wait_until(lambda: not before & contexts().union(*map(tickets, clients)))

            save(tokens, "new")
            save(ca, new.ca)
            await_shards("old", trusted=new, shown=new, accepted=False)
            await_shards("new", trusted=new, shown=old, accepted=False)
            await_trust(1)
        # The arenas were not mapped again.
        assert ends == [pool.end for pool in pools(clients[0])]
        assert checked_get(connect("tcp"), KEYS, 16 * KIB) == len(KEYS)

        # The shards call each other with the new token and certificate too.
        cluster.settle(*shards)
        full, other = sorted(shards, key=lambda shard: -cluster.status(shard).pool.blocks)
        bench.drain(full, admin)
        assert cluster.status(other).pool.blocks == len(KEYS)


def test_a_withdrawn_token_stops_working_on_open_connections(tmp_path, port):
    def tenants(red):
        return save(tmp_path / "tenants", "[red]", f"token = {red}", "[blue]", 'token = "blue"')

    admin = tmp_path / "admin"
    flags = ["--tenants", tenants(["old", "new"]), "--admin-token-file", save(admin, "first")]
    with ExitStack() as stack:
        shard = stack.enter_context(local_shard(4 * MIB, *flags))
        old, new, blue = (
            stack.enter_context(kvstore.connect(shard.address, port, token, timeout_s=30))
            for token in ("old", "new", "blue")
        )
        assert put(old, KEYS, 16 * KIB) == put(blue, KEYS, 16 * KIB) == len(KEYS)
        with hitting([new, blue]):
            tenants(["new"])
            save(admin, "second")
            wait_until(lambda: not accepts(shard, "old") and not accepts(shard, "first"))
            assert checked_get(old, KEYS, 16 * KIB) == put(old, chain("more", 1), KIB) == 0
        assert not command("purge", shard.address, "--all", "--admin-token-file", admin).returncode
        assert new.lookup(KEYS) == 0


def test_a_client_that_gets_the_new_token_first_keeps_its_hits(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.WARNING, "kvstore.client")
    ours, theirs = tmp_path / "client", tmp_path / "shard"
    monkeypatch.setenv("KVSTORE_TOKEN_FILE", save(ours, "old"))
    with (
        local_shard(MIB, "--token-file", save(theirs, "old")) as shard,
        kvstore.connect(shard.address, timeout_s=30) as cache,
    ):
        assert put(cache, KEYS, 16 * KIB) == len(KEYS)
        before = tickets(cache)
        with hitting([cache]):
            save(ours, "new")
            wait_until(lambda: "cannot sign in with the new token" in caplog.text)
            save(theirs, "old", "new")
            wait_until(lambda: not tickets(cache) & before)
        assert not troubles(shard.address, "denied")


def test_bad_files_leave_a_shard_as_it_was_and_are_logged_once(tmp_path, capfd):
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    tenants, ca, cert, key = (tmp_path / name for name in ("tenants", "ca", "cert", "key"))
    files = [save(ca, old.ca), save(cert, old.cert), save(key, old.key)]
    whole = '[red]\ntoken = "secret-red"\n[blue]\ntoken = "secret-blue"'
    log = ""

    def await_logged(text):
        def is_logged():
            nonlocal log
            log += capfd.readouterr().err
            return text in log

        wait_until(is_logged)

    with local_shard(4 * MIB, *tls_flags(*files), "--tenants", save(tenants, whole)) as shard:
        for text, complaint, pem, broken, pem_complaint in [
            (whole[:-4], "not TOML", cert, new.cert, "key values mismatch"),
            (whole.partition("[blue]")[0], "lacks [blue]", ca, new.ca[:300], f"{ca} for TLS"),
        ]:
            save(tenants, text)
            save(pem, broken)
            await_logged(complaint)
            await_logged(pem_complaint)
            tls = kvstore.Tls(*old.files)
            with kvstore.connect(shard.address, "tcp", "secret-blue", timeout_s=30, tls=tls) as ok:
                assert put(ok, KEYS, KIB) == len(KEYS)
        save(tenants, whole.replace("secret-blue", "secret-next"), 'ttl = "1h"')
        wait_until(lambda: accepts(shard, "secret-next", tls))
        await_logged("need a restart")
    assert log.count("stays in use") == 4
    assert "secret" not in log


def test_a_file_is_read_once_it_has_settled_and_a_bad_one_is_logged_once(
    tmp_path, monkeypatch, caplog
):
    path = tmp_path / "tokens"
    watched = WatchedFiles([save(path, "old")], lambda: read_tokens(path))
    monkeypatch.setattr(watched_files, "_SETTLE_NS", 10**12)
    save(path, "ne")
    assert watched.refresh() == ("old",)
    monkeypatch.setattr(watched_files, "_SETTLE_NS", 0)
    path.unlink()
    assert watched.refresh() == watched.refresh() == ("old",)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    # Kubernetes updates a secret by pointing a link at another file.
    path.symlink_to(save(tmp_path / "next", "new"))
    assert watched.refresh() == ("new",)


def test_a_pipe_is_read_only_once():
    reader, writer = os.pipe()
    path = f"/dev/fd/{reader}"

    def read():
        with open(writer, "w") as pipe:
            pipe.write("only")
        return read_tokens(path)

    with open(reader):
        assert WatchedFiles([path], read).refresh() == ("only",)


def test_a_token_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    (path := tmp_path / "t").write_bytes(b"\xef\xbb\xbf# in use\r\n\r\n new \r\nold")
    assert read_tokens(path) == ("new", "old")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n# secret\n", "from 1 to 16 tokens, not 0"),
        (b"secret\n" * 17, "not 17"),
        (b"secret" * 1000, "from 1 to 4096 bytes"),
        (b"secret" * 100_000, "over the limit"),
        ("secret".encode("utf-16"), "not UTF-8"),
        (b"secret\0\0\0", "cannot be printed"),
    ],
    ids=range(6),
)
def test_a_bad_token_file_is_refused_with_its_cause_and_without_its_tokens(
    tmp_path, content, cause
):
    (path := tmp_path / "t").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as error:
        kvstore.connect("127.0.0.1:1", token_file=path)
    assert "secret" not in str(error.value)


def test_tokens_that_are_given_twice_are_refused(tmp_path):
    path = save(tmp_path / "t", "a", "b")
    assert "not both" in refusal("--token", "a", "--token-file", path)
    assert "must differ" in refusal("--admin-token", "b", "--token-file", path)
    with pytest.raises(ValueError, match="not both"):
        kvstore.connect("127.0.0.1:1", token="a", token_file=path)


def test_a_refused_handshake_leaves_a_json_log_all_json(tmp_path):
    ours, other = Authority(tmp_path / "ours"), Authority(tmp_path / "other")
    serve = [*KVSTORE, "serve", "--memory", "1MiB", "--listen", "127.0.0.1:0"]
    serve += ["--log-format", "json", *tls_flags(*ours.files)]
    with child_process(serve, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        banner = next(line for line in process.stdout if "listening on" in line)
        shard = LocalShard(re.search(r"listening on (\S+:\d+)", banner)[1], banner, process)
        assert not accepts(shard, "", kvstore.Tls(*other.files))
        assert accepts(shard, "", kvstore.Tls(*ours.files))
        stop(shard)
        assert all(map(json.loads, process.stdout))

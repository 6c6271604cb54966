"""Managed Redis, on real servers: a failover by name, Sentinel, and cluster mode."""

from contextlib import ExitStack

import pytest
import redis

from kvstore.local import child_process
from kvstore.shard.cluster.redis_link import RedisLink
from kvstore_loadtest.redis_server import free_address, redis_program, redis_server
from kvstore_loadtest.slow_link import Relay
from support import MIB, command, need, refusal, status, wait_until


@pytest.fixture
def start_redis(tmp_path):
    need(redis_program(), "redis-server")
    with ExitStack() as stack:

        def start(*flags):
            (folder := tmp_path / str((address := free_address()).port)).mkdir()
            stack.enter_context(redis_server(address, "--dir", str(folder), *flags))
            return address, stack.enter_context(redis.Redis(*address))

        yield start


def sees(shard, *others):
    cluster = status(shard).cluster
    addresses = {each.address for each in cluster.live}
    return cluster.redis_in_touch and addresses == {each.address for each in (shard, *others)}


def test_a_demoted_primary_is_left_for_the_one_that_its_name_now_means(start_redis, start_shard):
    (old_at, old), (new_at, new) = start_redis(), start_redis()
    with Relay(old_at) as name:
        shard = start_shard(MIB, "--redis", f"redis://{name.address}")
        assert old.hlen("kvstore:shards") == 1
        name.leads_to = new_at  # Connections that are open stay with the old one.
        old.replicaof(*new_at)
        wait_until(lambda: new.hlen("kvstore:shards") == 1 and sees(shard))


def test_shards_follow_a_failover_by_sentinel(start_redis, start_shard, tmp_path):
    primary_at, primary = start_redis("--repl-diskless-sync-delay", "0")
    replica_at, replica = start_redis("--replicaof", *map(str, primary_at))
    wait_until(lambda: replica.info()["master_link_status"] == "up")
    at, settings = free_address(), tmp_path / "sentinel.conf"
    settings.write_text(
        f"bind {at.host}\nport {at.port}\nrequirepass watch\n"
        f"sentinel monitor kv {primary_at.host} {primary_at.port} 1\n"
        "sentinel down-after-milliseconds kv 1000\nsentinel failover-timeout kv 3000\n"
    )
    with (
        child_process([redis_program(), str(settings), "--sentinel", "--loglevel", "warning"]),
        redis.Redis(*at, password="watch") as sentinel,
    ):
        url = f"redis+sentinel://{free_address()},{at}/kv/3?sentinel_password=watch"
        a, b = (start_shard(MIB, "--redis", url) for _ in "ab")
        wait_until(lambda: sees(a, b) and sentinel.sentinel_slaves("kv"))
        assert "knows no service 'other'" in refusal(
            "--redis", f"redis+sentinel://{at}/other?sentinel_password=watch"
        )
        primary.shutdown(nosave=True)
        wait_until(lambda: replica.info()["role"] == "master", 60)
        c = start_shard(MIB, "--redis", url)
        wait_until(lambda: sees(a, b, c) and sees(c, a, b))
        assert redis.Redis(*replica_at, db=3).hlen("kvstore:shards") == 3


def test_two_clusters_share_a_redis_in_cluster_mode_and_follow_their_slot(start_redis, start_shard):
    buses = [free_address().port for _ in "ab"]
    servers = [start_redis("--cluster-enabled", "yes", "--cluster-port", str(p)) for p in buses]
    (first_at, first), (second_at, second) = servers
    first.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    first.execute_command("CLUSTER", "MEET", *second_at, buses[1])
    for _, server in servers:
        wait_until(lambda server=server: server.cluster("info")["cluster_state"] == "ok")
    url = f"redis://{second_at}"  # It has none of the keys.
    a, b = (start_shard(MIB, "--redis", url) for _ in "ab")
    apart = start_shard(MIB, "--redis", url, "--redis-prefix", "staging")
    wait_until(lambda: sees(a, b) and sees(apart))
    assert command("purge", a.address, "--all").returncode == 0

    slot = first.execute_command("CLUSTER", "KEYSLOT", "{kvstore}:shards")
    first_id, second_id = (each.execute_command("CLUSTER", "MYID") for _, each in servers)
    second.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", first_id)
    first.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", second_id)
    keys = first.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 10)
    first.migrate(*second_at, keys, 0, 5000)
    for server in (second, first):
        server.execute_command("CLUSTER", "SETSLOT", slot, "NODE", second_id)
    c = start_shard(MIB, "--redis", f"redis://{first_at}")
    wait_until(lambda: sees(a, b, c) and sees(apart))


@pytest.mark.parametrize(
    "url",
    [
        "redis://host/prod",
        "redis://:1234#hunter@host:6379/0",
        "redis://:1234/hunter@host",
        "redis://:1234?hunter@host",
        "redis://:hunter@host:hunter",
        "redis://:hunter[@host",
        "redis+sentinel://:hunter@host:26379",
    ],
)
def test_a_url_that_would_be_misread_is_refused_and_not_shown(url):
    with pytest.raises(ValueError, match="--redis must be like") as error:
        RedisLink(url)
    assert not any(part in str(error.value) for part in ("1234", "hunter"))

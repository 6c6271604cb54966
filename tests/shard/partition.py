"""Run in a network namespace of its own: three shards in three more, and one is cut off."""

from contextlib import ExitStack

import kvstore
from kvstore_loadtest.cluster.local import LocalCluster
from kvstore_loadtest.cluster.traffic import Traffic
from kvstore_loadtest.network import SWITCH_IP, Network
from support import MIB, wait_until

with ExitStack() as stack:
    network = Network(stack)
    flags = ["--copies", "2", "--allow-anonymous", "--listen", "0.0.0.0:7400"]
    cluster = stack.enter_context(LocalCluster(*flags, redis_host=SWITCH_IP))
    hosts, shards = [network.add_host() for _ in range(3)], []
    for host in hosts:
        shard = cluster.add(32 * MIB, within=host.within)
        shards.append(type(shard)(f"{host.ip}:7400", shard.banner, shard.process))
    cluster.settle(*shards)
    cache = stack.enter_context(kvstore.connect(shards[0].address))
    assert cache.transport == "tcp"

    with Traffic(cache, 100) as traffic:
        hosts[0].cut_off()
        cluster.settle(*shards[1:])
        tally = traffic.take_tally(100)
        hosts[0].plug_in()
        cluster.settle(*shards)
    assert tally.hit_rate > 0.95, tally
    assert tally.stored_blocks > 0.8 * tally.offered_blocks, tally
    assert tally.most_late_s < 1.5, tally

    # It has caught up: with either of the others gone, every block is still there.
    shards[1].process.kill()
    wait_until(lambda: traffic.kept_share() == 1)

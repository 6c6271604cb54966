"""What is read about a cluster: from Redis, from Kubernetes, and by `kvstore status`."""

import json
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
from click.testing import CliRunner

from fuzz.draw import DEEP, as_file, as_json
from kvstore.base.labels import MARKS, Clock, Retention
from kvstore.base.rendezvous import RendezvousHash
from kvstore.cli.status import status
from kvstore.shard import statefulset
from kvstore.shard.cluster.membership import Membership
from kvstore.shard.cluster.redis_link import RedisLink
from kvstore.shard.known_models import KnownModels
from kvstore.shard.metadata import ShardMetadata
from kvstore.shard.purge_log import PurgeLog
from kvstore.wire import shard_pb2 as pb

NOW_MS = 1_800_000_000_000


def registration(name):
    facts = {"address": f"{name}.invalid:7400", "weights": {"": 1}, "copies": 2}
    return pb.Registration(id=name, seen_at_ms=NOW_MS, **facts)


def fuzz_redis_entries(draw):
    def entry():
        varied = draw.vary_message(registration(draw.pick("own", "b", "c")), 8)
        return draw.blob(), draw.mangle(varied.SerializeToString(), 8)

    def purge():
        return draw.mangle(draw.pick(b"0:*", b"0:*:00000000000000ff")), draw.pick(
            float(NOW_MS), float(draw.number()), draw.real()
        )

    clock = Clock()
    retention, own = Retention(clock=clock), registration("own")
    purges = PurgeLog({"": retention}, clock, {}, json.dumps)
    link = RedisLink("redis://redis.invalid")
    tenants = SimpleNamespace(is_erasing=bool, purged_blocks=lambda: (0, 0))
    tenants.models = KnownModels(ShardMetadata([]), [])
    membership = Membership(link, own, clock, purges, len, tenants)
    pipeline = SimpleNamespace(time=tuple, hgetall=str, hset=slice, zadd=lambda *_, gt: None)
    pipeline.zrange = lambda *_, withscores: None
    link._client = SimpleNamespace(pipeline=lambda: pipeline, hdel=slice)
    for _ in range(2):
        answers = [(NOW_MS // 1000, 0), dict(draw.some(entry, 3)), draw.some(purge, 2)]
        pipeline.execute = lambda answers=answers: answers
        membership._shared_purges = purges.until_ms  # so that there is no answer to a ZADD
        assert membership.heartbeat() == NOW_MS
        topology = membership.view.topology("")
        RendezvousHash(topology.members, topology.copies).rank(draw.key(), topology.copies)
        assert not retention.is_dead(np.array([(retention.label(5), 0, 0, 0)], MARKS))[0]
    return len(topology.members) > 1


def fuzz_kubernetes_scale(draw):
    scale = {"spec": {"replicas": draw.pick(3, 3, draw.value(), DEEP)}}
    connection = MagicMock()
    connection.getresponse.return_value = SimpleNamespace(
        status=200, read=lambda _: as_json(draw, scale)
    )
    as_file(b"default", "namespace")
    fakes = {"HTTPSConnection": lambda *_, **__: connection, "ssl": MagicMock()}
    with (
        patch.multiple(statefulset, _ACCOUNT=as_file(b"t", "token").parent, **fakes),
        patch.dict("os.environ", KUBERNETES_SERVICE_HOST="api.invalid"),
    ):
        try:
            return statefulset.Pod("shard", 1).is_wanted()
        except OSError:
            return False


def fuzz_status_reply(draw):
    cluster = {"id": "a", "live": [registration("a")], "down": [registration("b")]}
    tiers = [{"name": "disk", "drives": [{}]}, {"name": "backing"}]
    reply = pb.StatusReply(pool={}, tiers=tiers, tenants=[{"name": "t"}], cluster=cluster)
    draw.vary_message(reply, 16)
    with (
        patch("kvstore.cli.status.read_status", lambda *_, **__: reply),
        patch("kvstore.client.inspection.read_status", lambda *_: reply),
        patch("kvstore.cli.status.check_transport", side_effect=OSError),
    ):
        done = CliRunner().invoke(status, draw.pick([], ["--json"]), catch_exceptions=False)
    assert "\x1b" not in done.output
    return not done.exit_code

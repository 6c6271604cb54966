"""Redis and shards as child processes."""

import time
from contextlib import ExitStack, suppress
from typing import Any, Self

from kvstore.local import LocalError, LocalShard, local_shard
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, read_status
from kvstore_loadtest.redis_server import free_address, redis_server

_SETTLE_S = 90.0


class LocalCluster:
    def __init__(
        self, *flags: str, redis_host: str = "127.0.0.1", admin: Credentials | None = None
    ) -> None:
        """`flags` are for every shard."""
        self._flags = flags
        self._admin = admin
        self._redis_at = free_address(redis_host)
        self.redis_url = f"redis://{self._redis_at}"
        self._shards, self._redis = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        self.start_redis()
        return self

    def __exit__(self, *exception: object) -> None:
        self._shards.close()
        self.stop_redis()

    def start_redis(self) -> None:
        self._redis.enter_context(redis_server(self._redis_at))

    def stop_redis(self) -> None:
        self._redis.close()

    def add(self, memory_bytes: int, *flags: str, **settings: Any) -> LocalShard:
        flags = ("--redis", self.redis_url, *self._flags, *flags)
        return self._shards.enter_context(local_shard(memory_bytes, *flags, **settings))

    def status(self, shard: LocalShard) -> pb.StatusReply:
        return read_status(Address.parse(shard.address), credentials=self._admin)

    def settle(self, *shards: LocalShard, timeout_s: float = _SETTLE_S) -> None:
        """Waits until they see just each other, and all know that every hand-off has ended."""
        give_up_at = time.monotonic() + timeout_s
        while time.monotonic() < give_up_at:
            with suppress(OSError):
                views = [self.status(shard).cluster for shard in shards]
                digests = {each.settled_digest for view in views for each in view.live}
                if len(digests) == 1 and all(
                    view.redis_in_touch
                    and not view.handing_off
                    and {each.id for each in view.live} == {each.id for each in views}
                    for view in views
                ):
                    return
            time.sleep(0.1)
        raise LocalError(f"the cluster did not settle in {timeout_s:g} s")

"""A shard, `kvstore events`, engines that publish on real sockets, and a router like llm-d's."""

import subprocess
import tempfile
from contextlib import closing, suppress
from unittest.mock import patch

from llm_d_router import Router
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import KVEventBatch

from kvstore.local import child_process
from support import KVSTORE, command, wait_until


class Site:
    def __init__(self, stack, shard, start_engine):
        self._stack, self._shard, self._start_engine = stack, shard, start_engine
        # A socket's path must be short, and tmp_path is not.
        self._folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.address, self.engines = "127.0.0.1:0", {}

    def start_service(self, *flags):
        events = [*KVSTORE, "events", "--tier", self._shard.address, "--listen", self.address]
        process = child_process([*events, *flags], stdout=subprocess.PIPE)
        self.service = self._stack.enter_context(process)
        self.address = self.service.stdout.readline().split()[-1]

    def start_router(self, page_tokens=16):
        self.router = self._stack.enter_context(closing(Router(page_tokens)))
        for name in self.engines:
            self._follow(name)

    def start_engine(self, name, **arguments):
        """The router has subscribed before the engine reports to the service."""
        events = KVEventsConfig(
            enable_kv_cache_events=True, endpoint=self.endpoint(name), topic=f"kv@{name}@model"
        )
        arguments = {"enable_prefix_caching": True} | arguments
        with patch("engine.Engine.run"):
            engine = self.engines[name] = self._start_engine(
                kv_events_config=events, settings={"events": self.address}, **arguments
            )
        self._follow(name)
        engine.run()
        return engine

    def sees(self, tokens, expected, **more):
        with suppress(AssertionError):
            wait_until(lambda: self.router.scores(tokens, **more) == expected)
        assert self.router.scores(tokens, **more) == expected

    def purge(self, *flags):
        assert command("purge", self._shard.address, *flags).returncode == 0

    def endpoint(self, name):
        return f"ipc://{self._folder}/{name}"

    def _follow(self, name):
        def is_heard():
            nothing = {"type": "BlockRemoved", "block_hashes": [], "medium": "GPU"}
            self.engines[name].scheduler.kv_event_publisher.publish(KVEventBatch(0.0, [nothing]))
            self.router.read()
            return any(topic == f"kv@{name}@model" for topic, _ in self.router.events)

        self.router.follow(self.endpoint(name))
        wait_until(is_heard)

"""Adds the tier's blocks to the engine's own KV events, with the help of `kvstore events`."""

import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

import msgspec
import urllib3
from vllm.config import VllmConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVCacheEvent, KVEventBatch
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.interface import SchedulerInterface

from kvstore.base.throttled_log import ThrottledLog
from kvstore.wire.address import Address
from kvstore_router.kv_events.access import Access
from kvstore_router.kv_events.messages import (
    MAX_PAGES_PER_BATCH,
    MEDIUM,
    PATH,
    Changes,
    Hash,
    Prompt,
    Report,
)
from kvstore_vllm.checkpoints import Checkpoints
from kvstore_vllm.event_prompts import PromptWriter, Served
from kvstore_vllm.groups import CacheGroups
from kvstore_vllm.internals import calling_instance
from kvstore_vllm.lookups import Prefix
from kvstore_vllm.sharing import KeySpace

_REPORT_S = 0.1
# Between the batches of a long listing, which must leave the GIL to the scheduler.
_PAUSE_S = 0.01
_RETRY_S = 1.0
_TIMEOUT_S = 10.0
_STOP_S = 1.0
_MAX_QUEUED_REQUESTS = 1024
_PAGES_PER_REPORT = 16_384


@dataclass
class _Session:
    """What lasts until an exchange fails or the key space changes."""

    space: KeySpace
    writer: PromptWriter
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    is_first: bool = True


class TierEvents:
    """Reports finished requests to the service, and publishes its answers on vLLM's socket.

    vLLM calls a connector's `take_events` only in a step, and an idle replica must announce blocks
    too. So a thread hands events to vLLM's publisher, whose queue is thread-safe. The scheduler's
    thread only sets `space` and calls the `note_` methods, and never waits.
    """

    def __init__(
        self,
        address: str,
        config: VllmConfig,
        groups: CacheGroups,
        manager: KVCacheManager,
        checkpoints: Checkpoints,
    ) -> None:
        """With an empty `address` it does nothing. vLLM's scheduler must be on the call stack."""
        self.space: KeySpace | None = None
        self._groups = groups
        self._checkpoints = checkpoints
        self._hash_tokens = manager.block_pool.hash_block_size
        self._loads = config.kv_transfer_config.is_kv_consumer
        self._served: deque[Served] = deque(maxlen=_MAX_QUEUED_REQUESTS)
        self._session: _Session | None = None
        # Unlike a set, a dict of numbers costs the garbage collector nothing.
        self._published: dict[Hash, None] = {}
        self._log = ThrottledLog("kvstore.vllm")
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        if not address:
            return
        self._address = Address.parse(address)
        self._access = Access()
        if not (config.kv_events_config and config.kv_events_config.enable_kv_cache_events):
            raise ValueError(
                "events in kv_connector_extra_config needs vLLM's KV events: add "
                """--kv-events-config '{"enable_kv_cache_events": true}'"""
            )
        if not groups.chained:
            self._log.warn("events", "kvstore: no KV events, as the model has no full attention")
            return
        self._publisher = calling_instance(SchedulerInterface).kv_event_publisher
        self._thread = threading.Thread(target=self._run, name="kvstore-events", daemon=True)
        self._thread.start()

    def note_finished(self, prefix: Prefix) -> None:
        if self._thread and prefix.state.may_save:
            keys = prefix.storable_keys()
            if self._groups.checkpointed:
                keys = keys[: prefix.found.blocks if prefix.found else 0]
            self.note_saved(prefix, keys)

    def note_saved(self, prefix: Prefix, keys: list[bytes]) -> None:
        """For a model with checkpoints, `keys` must end at one."""
        if self._thread and keys:
            self._served.append(Served(prefix.space, prefix.state.request, keys))

    def close(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join(_STOP_S)

    def _run(self) -> None:
        host, port = self._address
        with urllib3.HTTPConnectionPool(host, port, timeout=_TIMEOUT_S, retries=False) as service:
            wait_s = 0.0
            while not self._stop.wait(wait_s):
                try:
                    wait_s = _PAUSE_S if self._exchange(service) else _REPORT_S
                except Exception as error:
                    self._session, wait_s = None, _RETRY_S
                    self._log.warn(
                        "events",
                        "kvstore: routers get no credit for the tier's blocks, because the event "
                        f"service at {self._address} failed: {error}",
                    )

    def _exchange(self, service: urllib3.HTTPConnectionPool) -> bool:
        """Returns whether there is more to do at once."""
        space = self.space
        if not self._session or self._session.space is not space:
            self._session = None
            if self._published:
                self._publish(list(islice(reversed(self._published), MAX_PAGES_PER_BATCH)), [])
                return True
            if not space:
                return False
            writer = PromptWriter(space, self._groups, self._checkpoints, self._hash_tokens)
            self._session = _Session(space, writer)
        session = self._session
        served, prompts = self._take_prompts(session)
        report = Report(session.name, session.is_first, session.writer.space, self._loads, prompts)
        body, headers = msgspec.msgpack.encode(report), self._access.headers()
        reply = service.request("POST", PATH, body=body, headers=headers, redirect=False)
        if reply.status != 200:
            raise OSError(f"{reply.status} {reply.data[:200]!r}")
        changes = msgspec.msgpack.decode(reply.data, type=Changes)
        session.is_first = False
        if changes.orphans:
            session.writer.forget_sent()
            self._served.extend(served[position] for position in changes.orphans)
        stored = [
            BlockStored(**msgspec.structs.asdict(run), lora_id=None, medium=MEDIUM)
            for run in changes.stored
        ]
        self._publish(changes.removed, stored)
        return changes.has_more or bool(self._served)

    def _take_prompts(self, session: _Session) -> tuple[list[Served], list[Prompt]]:
        served: list[Served] = []
        prompts: list[Prompt] = []
        pages = 0
        while self._served and pages < _PAGES_PER_REPORT:
            each = self._served.popleft()
            if each.space is session.space and (prompt := session.writer.write(each)):
                served.append(each)
                prompts.append(prompt)
                pages += len(prompt.hashes)
        return served, prompts

    def _publish(self, removed: list[Hash], stored: list[BlockStored]) -> None:
        """Some routers count how often a page was stored, so one that comes again first goes."""
        coming = [page_hash for run in stored for page_hash in run.block_hashes]
        going = [each for each in dict.fromkeys(removed + coming) if each in self._published]
        for page_hash in going:
            del self._published[page_hash]
        self._published.update(dict.fromkeys(coming))
        events: list[KVCacheEvent] = [BlockRemoved(going, MEDIUM)] if going else []
        if events := events + stored:
            self._publisher.publish(KVEventBatch(time.time(), events))

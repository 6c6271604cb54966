"""Joins the workers' streams, the tier and the routers' streams, all on one event loop."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import zmq
from prometheus_client import CollectorRegistry, Counter, Gauge
from zmq.asyncio import Context

import kvstore
from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.base.throttled_log import ThrottledLog
from kvstore_router.dynamo import events, state_file
from kvstore_router.dynamo.agenda import Agenda
from kvstore_router.dynamo.events import Event
from kvstore_router.dynamo.holdings import Holdings
from kvstore_router.dynamo.pages import Page, Pages
from kvstore_router.dynamo.publisher import Publisher
from kvstore_router.dynamo.relay import Relay
from kvstore_router.dynamo.subscriber import Subscriber
from kvstore_router.dynamo.worker import Worker
from kvstore_router.lifetime import catch_stop_signals, run_until

_POLL_S = 0.1
# Of the time between polls. The rest is for relaying, and leaves the shards to their clients.
_POLLING_SHARE = 0.25
# A page that nobody holds is kept this long: it may be on its way to the tier, or between shards.
_GRACE_S = 60.0
_SAVE_EVERY_S = 60.0


class Bridge:
    """Relays each worker's KV events to routers, and adds events for what the tier holds.

    `kvstore dynamo` runs it. All of its state belongs to one event loop, so it has no lock.
    """

    def __init__(
        self, cache: kvstore.Client, workers: Sequence[Worker], state_path: Path | None
    ) -> None:
        self.registry = CollectorRegistry()
        self._cache = cache
        self._workers = workers
        self._state_path = state_path
        self._log = ThrottledLog("kvstore.dynamo")
        self._pages = Pages(self._on_forget)
        self._agenda = Agenda(self._pages)
        self._relays = {worker: Relay(self._pages, self._on_touch) for worker in workers}
        self._publishers: dict[Worker, Publisher] = {}
        self._tiers: dict[tuple[kvstore.Namespace, tuple[str, ...]], Holdings] = {}
        self._missed_at = time.monotonic()
        self._register_metrics()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Until a signal. Raises OSError or ValueError if it cannot start."""
        stop, context = catch_stop_signals(), Context()
        try:
            if self._state_path:
                if self._state_path.exists():
                    state_file.load(self._state_path, self._pages)
                state_file.save(self._state_path, list(self._pages.by_hash.values()))
            loops = [loop for worker in self._workers for loop in self._open(context, worker)]
            on_ready()
            await run_until(self._keep_saving(stop), self._keep_polling(), *(go() for go in loops))
        finally:
            context.destroy()

    def _open(
        self, context: Context, worker: Worker
    ) -> list[Callable[[], Coroutine[Any, Any, None]]]:
        try:
            on_batch, on_loss = partial(self._on_batch, worker), partial(self._on_loss, worker)
            subscriber = Subscriber(context, worker, on_batch, on_loss)
            if not worker.publish:
                return [subscriber.follow]
            state = partial(self._state, worker)
            publisher = Publisher(context, worker.publish, worker.publish_replay, state)
        except zmq.ZMQError as error:
            raise OSError(f"cannot open an endpoint of {worker.name!r}: {error}") from None
        self._publishers[worker] = publisher
        return [subscriber.follow, publisher.greet_readers, publisher.answer_replays]

    def _on_batch(self, worker: Worker, payload: bytes) -> None:
        relay, translated = self._relays[worker], []
        orphan_pages = relay.orphan_pages
        try:
            batch = events.decode(payload)
            if publisher := self._publishers.get(worker):
                publisher.rank = batch.rank
            for event in batch.events:
                translated += relay.translate(event)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            self._trouble(worker, "malformed", f"sent a batch that is not vLLM's: {error}")
            translated += relay.clear()
        if relay.orphan_pages > orphan_pages:
            self._trouble(worker, "orphan", "built on a prefix that this bridge never saw")
        self._publish(worker, translated)

    def _on_loss(self, worker: Worker, cause: str) -> None:
        self._trouble(worker, cause, f"lost events ({cause}), so its pages no longer count")
        self._publish(worker, self._relays[worker].clear())

    def _on_touch(self, page: Page) -> None:
        self._agenda.touch(page, time.monotonic())

    def _on_forget(self, page: Page) -> None:
        for tier in self._tiers.values():
            if gone := tier.forget(page):
                self._announce(tier, events.removed([one.hash for one in gone], events.TIER))

    def _state(self, worker: Worker, cause: str) -> list[Event]:
        self._restatements.labels(worker.name, cause).inc()
        return self._relays[worker].state()

    def _publish(self, worker: Worker, batch: list[Event]) -> None:
        if publisher := self._publishers.get(worker):
            publisher.publish(batch)

    def _announce(self, tier: Holdings, batch: list[Event]) -> None:
        """Dynamo credits only the worker that sent an event, and any of these can load a block."""
        for worker, relay in self._relays.items():
            if relay.tier is tier:
                self._publish(worker, batch)

    async def _keep_polling(self) -> None:
        while True:
            self._match_workers(await asyncio.to_thread(self._cache.replicas))
            started = time.monotonic()
            due = self._agenda.take(started)
            answered = [await self._poll(tier, due) for tier in self._tiers.values()]
            if not (answered and all(answered)):
                self._missed_at = started
            for page in due:
                idle_s = started - max(page.touched_at, self._missed_at)
                if not page.users and idle_s > _GRACE_S and self._is_nowhere(page):
                    self._pages.forget(page)
            await asyncio.sleep(max(_POLL_S, min(time.monotonic() - started, 1) / _POLLING_SHARE))

    def _is_nowhere(self, page: Page) -> bool:
        return self._pages.knows(page) and not any(page in tier for tier in self._tiers.values())

    def _match_workers(self, profiles: Sequence[kvstore.Profile]) -> None:
        """One that the tier does not list keeps its namespace: a shard may just have restarted."""
        by_name = {profile.name: profile for profile in profiles}
        for worker, relay in self._relays.items():
            if not (profile := by_name.get(worker.name)):
                if not relay.tier:
                    self._log.warn(
                        f"unknown {worker.name}",
                        f"the tier lists no replica {worker.name!r}, only {list(by_name)[:16]}",
                    )
                continue
            tier = None
            if profile.space:
                identity = profile.space, tuple(profile.parts)
                tier = self._tiers.setdefault(identity, Holdings(*identity))
            if tier is not relay.tier:
                relay.tier = tier
                self._publish(worker, self._state(worker, "namespace"))
        used = {relay.tier for relay in self._relays.values()}
        self._tiers = {identity: tier for identity, tier in self._tiers.items() if tier in used}

    async def _poll(self, tier: Holdings, due: list[Page]) -> bool:
        """Whether the tier answered. What we cannot reach, the workers cannot load either."""
        blocks = [page for page in due if self._pages.knows(page) and tier.ends_a_block(page)]
        blocks.sort(key=attrgetter("end_token"))
        keys = tier.keys_to_ask(blocks)
        answers: list[bool | None] = []
        for start in range(0, len(keys), MAX_KEYS_PER_CALL):
            some = keys[start : start + MAX_KEYS_PER_CALL]
            present = await asyncio.to_thread(self._cache.present, some)
            answers += [None] * len(some) if present is None else present
        came, gone = [], []
        parts = len(keys) // max(len(blocks), 1)
        for index, last in enumerate(blocks):
            if self._pages.knows(last):
                if all(answers[index * parts : (index + 1) * parts]):
                    came += tier.add(last)
                else:
                    gone += tier.remove(last)
        for page in gone:
            self._on_touch(page)
        # Removals first: a page may leave with one block and come back with another.
        removed = events.removed([page.hash for page in gone], events.TIER)
        self._announce(tier, removed + events.stored(came, events.TIER))
        return None not in answers

    async def _keep_saving(self, stop: asyncio.Event) -> None:
        stopping = asyncio.create_task(stop.wait())
        while not stopping.done():
            await asyncio.wait([stopping], timeout=_SAVE_EVERY_S)
            if self._state_path:
                pages = list(self._pages.by_hash.values())
                try:
                    await asyncio.to_thread(state_file.save, self._state_path, pages)
                except OSError as error:
                    self._log.warn("save", f"cannot save {self._state_path}: {error}")

    def _trouble(self, worker: Worker, cause: str, what: str) -> None:
        self._troubles.labels(worker.name, cause).inc()
        self._log.warn(f"{cause} {worker.name}", f"worker {worker.name!r} {what}")

    def _register_metrics(self) -> None:
        ours: dict[str, Any] = {"namespace": "kvstore_dynamo", "registry": self.registry}
        labels = ["worker", "cause"]
        self._troubles = Counter("troubles", "Faults in a worker's stream.", labels, **ours)
        self._restatements = Counter("restatements", "Whole states sent.", labels, **ours)
        Gauge("pages", "Pages whose tokens are known.", **ours).set_function(
            lambda: len(self._pages.by_hash)
        )
        Gauge("overflowed_pages", "Pages forgotten so far for lack of room.", **ours).set_function(
            lambda: self._pages.overflowed_pages
        )

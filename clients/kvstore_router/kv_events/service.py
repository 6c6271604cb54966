"""Serves the connectors' reports and polls the tier, all on one event loop."""

import asyncio
import time
from collections.abc import Callable
from itertools import compress

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

import kvstore
from kvstore.base.limits import MAX_REPLICAS
from kvstore.wire.address import Address
from kvstore_router.kv_events.access import Access
from kvstore_router.kv_events.audience import Audience
from kvstore_router.kv_events.catalog import Catalog
from kvstore_router.kv_events.messages import MAX_REPORT_BYTES, PATH, Report, Space
from kvstore_router.lifetime import catch_stop_signals, run_until

MAX_SPACES = 64
# The prompts outlast a restart of all of a model's replicas.
_KEEP_SPACE_S = 3600.0
_POLL_S = 0.1
# Of the time between polls. The rest is for reports, and leaves the shards to their clients.
_POLLING_SHARE = 0.25
_PIECES_PER_CALL = 32_768
_STOP_S = 1.0


class EventService:
    """`kvstore events` runs it. All of its state belongs to one event loop, so it has no lock."""

    def __init__(self, cache: kvstore.Client, repeat_s: float) -> None:
        self._cache = cache
        self._repeat_s = repeat_s
        self._access = Access()
        self._audiences: dict[Space, Audience] = {}
        self._registry = CollectorRegistry()
        self._gauge("replicas", "Replicas that are reporting.", lambda each: len(each.sessions))
        self._gauge(
            "pages", "Pages whose tokens are known.", lambda each: len(each.catalog.pages.by_hash)
        )
        self._gauge(
            "loadable_pages", "Pages that are announced.", lambda each: len(each.catalog.loadable)
        )
        self._gauge(
            "overflowed_pages",
            "Pages forgotten so far for lack of room.",
            lambda each: each.catalog.pages.overflowed_pages,
        )

    async def run(self, listen: Address, on_ready: Callable[[Address], None]) -> None:
        """Until a signal. Raises OSError if it cannot listen."""
        stop = catch_stop_signals()
        application = web.Application(client_max_size=MAX_REPORT_BYTES)
        application.add_routes(
            [
                web.post(PATH, self._answer),
                web.get("/health", self._health),
                web.get("/metrics", self._show_metrics),
            ]
        )
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=_STOP_S)
        await runner.setup()
        try:
            await web.TCPSite(runner, listen.host, listen.port).start()
            on_ready(Address(listen.host, runner.addresses[0][1]))
            await run_until(stop.wait(), self._keep_polling())
        finally:
            await runner.cleanup()

    async def _answer(self, request: web.Request) -> web.Response:
        if not self._access.admits(request.headers):
            raise web.HTTPForbidden(text="give the replica the service's KVSTORE_TOKEN")
        try:
            report = msgspec.msgpack.decode(await request.read(), type=Report)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"this is not a connector's report: {error}") from None
        now = time.monotonic()
        if report.is_first:
            self._admit(report.space, now)
        audience = self._audiences.get(report.space)
        if not audience or not (report.is_first or report.session in audience.sessions):
            raise web.HTTPGone(text="the service has restarted, or this replica was silent")
        return web.Response(body=msgspec.msgpack.encode(audience.answer(report, now)))

    def _admit(self, space: Space, now: float) -> None:
        audiences = self._audiences
        if sum(len(each.sessions) for each in audiences.values()) >= MAX_REPLICAS:
            raise web.HTTPServiceUnavailable(text=f"the limit is {MAX_REPLICAS} replicas")
        if space in audiences:
            return
        if len(audiences) >= MAX_SPACES:
            oldest = min(audiences, key=lambda each: audiences[each].heard_at)
            if audiences[oldest].sessions:
                raise web.HTTPServiceUnavailable(text=f"the limit is {MAX_SPACES} models")
            del audiences[oldest]
        audiences[space] = Audience(space, self._repeat_s, now)

    async def _keep_polling(self) -> None:
        while True:
            started = time.monotonic()
            self._audiences = {
                space: audience
                for space, audience in self._audiences.items()
                if started - audience.heard_at < _KEEP_SPACE_S
            }
            for audience in list(self._audiences.values()):
                if audience.sessions:
                    await self._poll(audience.catalog)
                audience.end_round(time.monotonic())
            await asyncio.sleep(max(_POLL_S, min(time.monotonic() - started, 1) / _POLLING_SHARE))

    async def _poll(self, catalog: Catalog) -> None:
        questions = catalog.questions(catalog.take_due(time.monotonic()))
        present = await self._present(questions.pieces())
        about_parents = catalog.questions(catalog.parents_to_ask(questions, present))
        present |= await self._present(about_parents.pieces())
        questions.extend(about_parents)
        catalog.settle(questions, present, time.monotonic())

    async def _present(self, pieces: list[bytes]) -> set[bytes]:
        """What this service cannot reach, the replicas cannot load either."""
        present: set[bytes] = set()
        for start in range(0, len(pieces), _PIECES_PER_CALL):
            some = pieces[start : start + _PIECES_PER_CALL]
            answers = await asyncio.to_thread(self._cache.present, some, by_key_too=False)
            present.update(compress(some, answers or ()))
        return present

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _show_metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(self._registry), headers=headers)

    def _gauge(self, name: str, meaning: str, count: Callable[[Audience], int]) -> None:
        gauge = Gauge(name, meaning, namespace="kvstore_events", registry=self._registry)
        gauge.set_function(lambda: sum(map(count, self._audiences.values())))

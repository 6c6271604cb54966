"""The proxy's HTTP endpoints, and the bounds on what it takes in."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing

from aiohttp import ClientSession, ClientTimeout, DummyCookieJar, TCPConnector, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import kvstore
from kvstore.base.units import format_size
from kvstore.wire.address import Address
from kvstore_router.lifetime import catch_stop_signals, run_until
from kvstore_router.proxy.catalog import Catalog
from kvstore_router.proxy.discovery import Source, source_of
from kvstore_router.proxy.fleet import Fleet
from kvstore_router.proxy.forward import Forward, NoReplicaError
from kvstore_router.proxy.metrics import Metrics
from kvstore_router.proxy.paths import MODELS, SCORED, is_administrative, stored_response_id
from kvstore_router.proxy.prompt import Prompt, model_in
from kvstore_router.proxy.relay import error_body
from kvstore_router.proxy.replica import PROBE_S, Replica
from kvstore_router.proxy.scoring import Scored, Scoring

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 512 << 20
MAX_REQUESTS = 4096
UPLOAD_S = 60.0
# Under uvicorn's 5 s, or a request could be sent on a connection that vLLM is closing.
_REUSE_CONNECTION_S = 2.0
_IDLE_CLIENT_S = 75.0
_STOP_S = 25.0
_NO_REPLICA = "no replica of this model is up and awake: see the proxy's log"


class _RefusedError(Exception):
    """The proxy answers this request itself, with an error status."""

    def __init__(self, status: int, cause: str, message: str) -> None:
        super().__init__(message)
        self.status, self.cause = status, cause


class _Proxy:
    """The handlers of the proxy's HTTP endpoints."""

    def __init__(
        self,
        cache: kvstore.Client,
        session: ClientSession,
        decode_sources: Sequence[Source],
        prefill_sources: Sequence[Source],
    ) -> None:
        self._session = session
        self._metrics = Metrics()
        self._requests = self._held_bytes = 0
        self.fleet = Fleet(decode_sources, prefill_sources, session, self._metrics)
        self.catalog = Catalog(session)
        self.scoring = Scoring(cache, session, self._metrics)

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._refusing])
        application.add_routes(
            [
                *(web.post(path, self._complete) for path in SCORED),
                web.get(MODELS, self._list_models),
                web.get("/health", self._health),
                web.get("/metrics", self._show_metrics),
                web.route("*", "/{path:.*}", self._pass_on),
            ]
        )
        return application

    @web.middleware
    async def _refusing(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except NoReplicaError:
            refusal = _RefusedError(503, "no_replica", _NO_REPLICA)
        except _RefusedError as error:
            refusal = error
        self._metrics.refusals.labels(refusal.cause).inc()
        return web.json_response(
            text=error_body(str(refusal), refusal.status),
            status=refusal.status,
            headers={"Retry-After": "1"} if refusal.status == 503 else None,
        )

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        async with self._admit(request) as body:
            try:
                prompt = Prompt.parse(request.path, body)
            except ValueError as error:
                raise _RefusedError(400, "malformed", str(error)) from None
            self._metrics.ignored_hints.inc(prompt.hints.ignored)
            model = prompt.model
            candidates = await self._candidates(request, model, prompt.previous_response_id)
            decoders = candidates()
            prefillers = self._prefillers_for(prompt)
            serving = self.catalog.serving(model, decoders)
            is_base_model = not model or any(
                not self.catalog.is_adapter(model, one) for one in serving
            )
            scored = await self.scoring.score(
                prompt, decoders + prefillers, request.headers, is_base_model
            )
            forward = Forward(request, self._session, self._metrics, candidates, scored, prompt)
            await forward.hand_over(prefillers)
            return await forward.answer(body, model_is_listed=bool(serving))

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        if is_administrative(request.path):
            message = "this path administers one vLLM server: send it to that server, not the proxy"
            raise _RefusedError(403, "administrative", message)
        async with self._admit(request) as body:
            model = model_in(body, request.content_type)
            candidates = await self._candidates(request, model, stored_response_id(request.path))
            forward = Forward(request, self._session, self._metrics, candidates, Scored())
            return await forward.answer(body)

    async def _list_models(self, request: web.Request) -> web.StreamResponse:
        async with self._admit(request):
            if cards := await self.catalog.merged(self.fleet.decoders, request.headers):
                return web.json_response({"object": "list", "data": cards})
        return await self._pass_on(request)  # A replica will say what is wrong, such as the key.

    async def _candidates(
        self, request: web.Request, model: str | None, response_id: str | None
    ) -> Callable[[], list[Replica]]:
        """If no replica has the model or the response, any of them can say so in vLLM's words."""
        fleet, catalog = self.fleet, self.catalog
        if model:
            await catalog.learn(model, fleet.decoders + fleet.prefillers, request.headers)
        # A request whose model loses its last replica must not go on to another model's.
        is_served = bool(catalog.serving(model, fleet.decoders))

        def of_model() -> list[Replica]:
            return catalog.serving(model, fleet.decoders) if is_served else fleet.decoders

        if not response_id:
            return of_model
        try:
            holder = await catalog.holder(response_id, of_model(), request.headers)
        except TimeoutError:
            raise NoReplicaError from None
        return (lambda: [holder]) if holder else of_model

    def _prefillers_for(self, prompt: Prompt) -> list[Replica]:
        if not prompt.generates or prompt.previous_response_id:
            return []
        if not prompt.model:
            return self.fleet.prefillers
        return self.catalog.serving(prompt.model, self.fleet.prefillers)

    async def _health(self, request: web.Request) -> web.Response:
        up = sum(replica.up for replica in self.fleet.decoders)
        return web.json_response({"replicas_up": up}, status=200 if up else 503)

    async def _show_metrics(self, request: web.Request) -> web.Response:
        body = generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    @asynccontextmanager
    async def _admit(self, request: web.Request) -> AsyncIterator[bytes]:
        """Yields the body. There is no queue here: vLLM has one, and past our bounds we refuse."""
        if self._requests >= MAX_REQUESTS:
            raise _RefusedError(503, "busy", f"{MAX_REQUESTS} requests are in flight: try again")
        chunks: list[bytes] = []
        held_bytes = 0
        self._requests += 1
        try:
            try:
                async with asyncio.timeout(UPLOAD_S):
                    self._check_size(request.content_length or 0)
                    async for chunk in request.content.iter_any():
                        chunks.append(chunk)
                        held_bytes += len(chunk)
                        self._held_bytes += len(chunk)
                        self._check_size(held_bytes)
            except TimeoutError:
                raise _RefusedError(408, "slow", f"the body took over {UPLOAD_S:g} s") from None
            except (web.RequestPayloadError, HttpProcessingError) as error:
                raise _RefusedError(400, "malformed", f"cannot read the body: {error}") from None
            chunks = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self._requests -= 1
            self._held_bytes -= held_bytes

    def _check_size(self, body_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            limit = format_size(MAX_BODY_BYTES)
            raise _RefusedError(413, "too_large", f"the body is over the limit of {limit}")
        if self._held_bytes > MAX_HELD_BYTES:
            limit = format_size(MAX_HELD_BYTES)
            raise _RefusedError(503, "busy", f"{limit} of requests are in flight: try again")


async def serve(
    cache: kvstore.Client,
    replicas: Sequence[str],
    prefillers: Sequence[str],
    listen: Address,
    on_ready: Callable[[Address], None],
    stop: asyncio.Event | None = None,
) -> None:
    """Until `stop`, or by default a signal. Answers under way then get time to end.

    Each of `replicas` and `prefillers` is a server's URL, or a dns:// or kubernetes:// source.
    """
    stop = stop or catch_stop_signals()
    async with ClientSession(
        connector=TCPConnector(limit=0, keepalive_timeout=_REUSE_CONNECTION_S),
        timeout=ClientTimeout(sock_connect=PROBE_S),
        cookie_jar=DummyCookieJar(),  # one client's cookies are not the next one's
    ) as session:
        proxy = _Proxy(
            cache, session, list(map(source_of, replicas)), list(map(source_of, prefillers))
        )
        runner = web.AppRunner(
            proxy.application(),
            handler_cancellation=True,  # so that a client who hangs up frees its replica
            access_log=None,
            keepalive_timeout=_IDLE_CLIENT_S,
            shutdown_timeout=_STOP_S / 2,  # aiohttp waits for it twice
        )

        async def listen_until_stopped() -> None:
            await proxy.fleet.settle()
            on_ready(Address(listen.host, runner.addresses[0][1]))
            await stop.wait()
            await runner.cleanup()
            await proxy.catalog.close()

        with closing(proxy.scoring):
            await runner.setup()
            await web.TCPSite(runner, listen.host, listen.port, backlog=MAX_REQUESTS).start()
            await run_until(listen_until_stopped(), proxy.fleet.run())

"""Takes one request to a replica and its answer back, or to the next replica if that one fails."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from aiohttp import ClientError, ClientResponse, ClientSession, web

from kvstore_router.proxy.balancer import Fit, choose
from kvstore_router.proxy.metrics import Metrics
from kvstore_router.proxy.prompt import Prompt
from kvstore_router.proxy.replica import Flight, Replica
from kvstore_router.proxy.scoring import Scored

# A request that kills its replica must not go on to kill them all.
_ATTEMPTS = 3
_SESSION_HEADER = "X-Session-ID"
_STALLED_CLIENT_S = 60.0
_HOP_HEADERS = {
    *("connection", "content-length", "date", "expect", "host", "keep-alive", "server", "te"),
    *("proxy-authenticate", "proxy-authorization", "trailer", "transfer-encoding", "upgrade"),
    # aiohttp has decoded the body.
    *("accept-encoding", "content-encoding"),
}


class NoReplicaError(Exception):
    """No replica is left that could take the request."""


class _ClientGoneError(Exception):
    """The client closed its connection before the answer was complete."""


def error_body(message: str, status: int) -> str:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return json.dumps({"error": {"message": message, "type": kind, "code": status}})


def usable(replicas: Sequence[Replica]) -> list[Replica]:
    """With none up, one may have come back since its last probe."""
    return [one for one in replicas if one.up] or [one for one in replicas if one.worth_trying]


class Forward:
    """One request on its way through the proxy, including retries on other replicas."""

    def __init__(
        self,
        request: web.Request,
        session: ClientSession,
        metrics: Metrics,
        scored: Scored,
        session_id: str | None = None,
    ) -> None:
        self._headers = _end_to_end(request.headers)
        if session_id and _SESSION_HEADER not in request.headers:
            self._headers.append((_SESSION_HEADER, session_id))
        self._request = request
        self._session = session
        self._metrics = metrics
        self._scored = scored
        self._fits = dict(scored.fits)

    async def hand_over(
        self, prompt: Prompt, prefillers: Sequence[Replica], decoders: Sequence[Replica]
    ) -> bytes | None:
        """Has a prefill replica compute the prompt, and returns the body for the decoder.

        None leaves the prefill to the decoder.
        """
        block_tokens = self._scored.block_tokens
        least_tokens = min(self._fits[one].recompute_tokens for one in decoders)
        if not block_tokens or least_tokens <= block_tokens:  # only whole blocks are handed over
            return None
        left = list(prefillers)
        for _ in range(_ATTEMPTS):
            if not (among := [one for one in left if one.up]):
                break
            replica, flight = choose(among, self._fits, time.monotonic())
            left.remove(replica)
            with suppress(ClientError, TimeoutError, ValueError, RecursionError):
                async with self._attempt(replica, flight, prompt.for_prefill()) as reply:
                    if 400 <= reply.status < 500:  # the decoder will say what is wrong
                        return None
                    reply.raise_for_status()
                    match await reply.json():
                        case {"kv_transfer_params": dict(handed_on)}:
                            self._fits = {
                                one: _loading(fit, block_tokens) for one, fit in self._fits.items()
                            }
                            return prompt.for_decode(handed_on)
                    return None
        return None

    async def answer(self, body: bytes, replicas: Sequence[Replica]) -> web.StreamResponse:
        """Nothing goes to the client before the first byte of an answer, so a retry is unseen."""
        left = list(replicas)
        for attempt in range(1, _ATTEMPTS + 1):
            if not (among := usable(left)):
                break
            replica, flight = choose(among, self._fits, time.monotonic())
            left.remove(replica)
            response = web.StreamResponse()
            try:
                async with self._attempt(replica, flight, body) as reply:
                    if reply.status >= 500 and attempt < _ATTEMPTS and any(o.up for o in left):
                        reply.raise_for_status()
                    await self._relay(reply, response, flight)
                return response
            except _ClientGoneError:
                return self._break_off(response)
            except (ClientError, TimeoutError):
                if response.prepared:
                    if response.content_type == "text/event-stream":
                        event = error_body("the replica failed during its answer", 502)
                        with suppress(_ClientGoneError):
                            await self._write(response, f"\n\ndata: {event}\n\n".encode())
                    return self._break_off(response)
        raise NoReplicaError

    @asynccontextmanager
    async def _attempt(
        self, replica: Replica, flight: Flight, body: bytes
    ) -> AsyncIterator[ClientResponse]:
        """Leaving it early closes the connection, at which vLLM aborts the request."""
        outcome = "failed"
        replica.memory.note(self._scored.pieces)
        try:
            async with (
                replica.carrying(flight),
                self._session.request(
                    self._request.method,
                    replica.url + self._request.path,
                    params=self._request.query,
                    data=body or None,
                    headers=self._headers,
                    allow_redirects=False,
                ) as reply,
            ):
                yield reply
                outcome = "answered"
        except (asyncio.CancelledError, _ClientGoneError):
            outcome = "abandoned"
            raise
        except (ClientError, TimeoutError) as error:
            if not hasattr(error, "status"):  # an answer, however bad, shows that it lives
                replica.fail(str(error))
            raise
        finally:
            self._metrics.attempts.labels(replica.url, outcome).inc()

    async def _relay(
        self, reply: ClientResponse, response: web.StreamResponse, flight: Flight
    ) -> None:
        chunk = await reply.content.readany()
        flight.prefill_tokens, flight.answering = 0, True
        response.set_status(reply.status)
        response.headers.extend(_end_to_end(reply.headers))
        await self._write(response, chunk)
        async for chunk in reply.content.iter_any():
            flight.heard_at = time.monotonic()
            await self._write(response, chunk)

    async def _write(self, response: web.StreamResponse, chunk: bytes) -> None:
        try:
            async with asyncio.timeout(_STALLED_CLIENT_S):
                await response.prepare(self._request)
                await response.write(chunk)
        except (ConnectionError, TimeoutError):
            raise _ClientGoneError from None

    def _break_off(self, response: web.StreamResponse) -> web.StreamResponse:
        """A clean end would pass half an answer off as whole."""
        if transport := self._request.transport:
            transport.abort()
        return response


def _loading(fit: Fit, block_tokens: int) -> Fit:
    blocks, tail_tokens = divmod(fit.recompute_tokens - 1, block_tokens)
    tier_tokens = fit.tier_tokens + blocks * block_tokens
    return replace(fit, recompute_tokens=tail_tokens + 1, tier_tokens=tier_tokens)


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_HEADERS]

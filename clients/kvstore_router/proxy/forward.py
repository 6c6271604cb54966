"""Takes one request to a replica, or to the next replica if that one fails."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from aiohttp import (
    ClientConnectorError,
    ClientError,
    ClientResponse,
    ClientSession,
    ConnectionTimeoutError,
    web,
)
from yarl import URL

from kvstore_router.nesting import check_nesting
from kvstore_router.proxy.account import REPLICA_HEADER, estimate_header
from kvstore_router.proxy.balancer import Fit, choose
from kvstore_router.proxy.metrics import Metrics
from kvstore_router.proxy.prompt import Prompt
from kvstore_router.proxy.relay import ClientGoneError, Relay, end_to_end, read_opening
from kvstore_router.proxy.replica import Flight, Replica
from kvstore_router.proxy.scoring import Scored

# A request that kills its replica must not go on to kill them all.
_ATTEMPTS = 3
_SESSION_HEADER = "X-Session-ID"
# By default, /sleep and /pause end the running requests so, with a status of 200.
_ABORTED = b'"finish_reason":"abort"'


class NoReplicaError(Exception):
    """No replica is left that could take the request."""


class _TryElsewhereError(Exception):
    """The replica lives, but another one may give a better answer."""


class Forward:
    """One request on its way through the proxy, including retries on other replicas.

    `candidates` is called for each attempt, because replicas come and go meanwhile. A request for
    a path that is only passed on has no `prompt`.
    """

    def __init__(
        self,
        request: web.Request,
        session: ClientSession,
        metrics: Metrics,
        candidates: Callable[[], Sequence[Replica]],
        scored: Scored,
        prompt: Prompt | None = None,
    ) -> None:
        self._headers = end_to_end(request.headers)
        if prompt and prompt.hints.session and _SESSION_HEADER not in request.headers:
            self._headers.append((_SESSION_HEADER, prompt.hints.session))
        self._request = request
        self._session = session
        self._metrics = metrics
        self._candidates = candidates
        self._scored = scored
        self._prompt = prompt
        self._fits = dict(scored.fits)
        self._handed_on: dict[str, object] = {}

    async def hand_over(self, prefillers: Sequence[Replica]) -> None:
        """Has a prefill replica compute the prompt, unless that is better left to the decoder."""
        block_tokens = self._scored.block_tokens
        least_tokens = min(
            (self._fit(one).recompute_tokens for one in self._candidates() if one.up), default=0
        )
        # Only whole blocks are handed over.
        if not self._prompt or not block_tokens or least_tokens <= block_tokens:
            return
        left = list(prefillers)
        for _ in range(_ATTEMPTS):
            if not (among := [one for one in left if one.up]):
                break
            replica, flight = self._choose(among)
            left.remove(replica)
            with suppress(ClientError, TimeoutError, ValueError, RecursionError):
                async with self._attempt(replica, flight, self._prompt.for_prefill()) as reply:
                    if 400 <= reply.status < 500:  # the decoder will say what is wrong
                        return
                    reply.raise_for_status()
                    match await reply.json():
                        case {"kv_transfer_params": dict(handed_on)}:
                            check_nesting(handed_on)
                            self._handed_on = handed_on
                            self._fits = {
                                one: _loading(fit, block_tokens) for one, fit in self._fits.items()
                            }
                    return

    async def answer(self, raw: bytes, model_is_listed: bool = False) -> web.StreamResponse:
        """Nothing goes to the client before the first byte of an answer, so a retry is unseen."""
        tried: list[Replica] = []
        attempts = 0

        def untried() -> list[Replica]:
            left = self._candidates() if attempts < _ATTEMPTS else ()
            return [one for one in left if one not in tried and one.worth_trying]

        while among := [one for one in untried() if one.up] or untried():
            replica, flight = self._choose(among)
            tried.append(replica)
            attempts += 1
            relay = Relay(self._request)
            try:
                async with self._attempt(replica, flight, self._body_for(replica, raw)) as reply:
                    opening = await read_opening(reply, self._prompt)
                    # An adapter may have been unloaded since the replica listed it.
                    has_lost_model = reply.status == 404 and model_is_listed
                    has_failed = reply.status >= 500 or has_lost_model or _ABORTED in opening
                    if has_failed and any(one.up for one in untried()):
                        raise _TryElsewhereError
                    await relay.copy(reply, opening, flight, self._headers_about(replica))
                return relay.response
            except ClientGoneError:
                return relay.break_off()
            except (ClientConnectorError, ConnectionTimeoutError):
                # It never saw the request. In a scale-down, most replicas may be gone at once.
                attempts -= 1
            except (ClientError, TimeoutError, _TryElsewhereError):
                if relay.response.prepared:
                    await relay.report_failure()
                    return relay.break_off()
        raise NoReplicaError

    def _fit(self, replica: Replica) -> Fit:
        return self._fits.get(replica) or Fit(self._scored.prompt_tokens)

    def _choose(self, among: Sequence[Replica]) -> tuple[Replica, Flight]:
        fits = {one: self._fit(one) for one in among} | self._fits
        return choose(among, fits, time.monotonic())

    def _body_for(self, replica: Replica, raw: bytes) -> bytes:
        if not self._prompt:
            return raw
        # Without a connector, vLLM logs a warning for each request that has parameters for one.
        return self._prompt.for_answer(self._handed_on, explain=replica.has_connector)

    def _headers_about(self, replica: Replica) -> dict[str, str]:
        headers = {REPLICA_HEADER: replica.url}
        if replica in self._scored.by_tier:
            headers |= estimate_header(self._fits[replica], self._scored.prompt_tokens)
        return headers

    @asynccontextmanager
    async def _attempt(
        self, replica: Replica, flight: Flight, body: bytes
    ) -> AsyncIterator[ClientResponse]:
        """Leaving it early closes the connection, at which vLLM aborts the request."""
        outcome = "failed"
        # While the tier scores, memory is only a reserve, and must not delay a first token.
        is_guessed = replica not in self._scored.by_tier
        if self._prompt and is_guessed:
            replica.memory.note(self._prompt.pieces)
        # The path goes as it came. Decoded twice, it could become one that we would have refused.
        url = URL(f"{URL(replica.url)}{self._request.rel_url.raw_path_qs}", encoded=True)
        try:
            async with (
                replica.carrying(flight),
                self._session.request(
                    self._request.method,
                    url,
                    data=body or None,
                    headers=self._headers,
                    allow_redirects=False,
                ) as reply,
            ):
                yield reply
                outcome = "answered"
        except (asyncio.CancelledError, ClientGoneError):
            outcome = "abandoned"
            raise
        except (ClientError, TimeoutError) as error:
            # An answer, however bad, shows that it lives. So does being found asleep.
            if not hasattr(error, "status") and not replica.asleep:
                replica.fail(str(error))
            raise
        finally:
            self._metrics.attempts.labels(replica.url, outcome).inc()
            if self._prompt and not is_guessed:
                replica.memory.note(self._prompt.pieces)


def _loading(fit: Fit, block_tokens: int) -> Fit:
    blocks, tail_tokens = divmod(fit.recompute_tokens - 1, block_tokens)
    tier_tokens = fit.tier_tokens + blocks * block_tokens
    return replace(fit, recompute_tokens=tail_tokens + 1, tier_tokens=tier_tokens)

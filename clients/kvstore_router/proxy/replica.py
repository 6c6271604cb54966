"""One vLLM server: whether it lives and is awake, what it is called, and our requests on it."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count

from aiohttp import ClientError, ClientSession, ClientTimeout
from prometheus_client.parser import text_string_to_metric_families

from kvstore.client.scoring import MAX_NAME_BYTES
from kvstore_router.proxy.memory import Memory

PROBE_EVERY_S = 1.0
# A probe that takes this long takes the replica out of the choice.
PROBE_S = 2.0
# After this many in a row, its requests are taken from it.
SILENT_PROBES = 5
# A replica that is falling asleep may finish the answers that it has begun, or freeze them.
ASLEEP_SILENCE_S = 30.0
# An answer that is not streamed is silent to its end. Probes find a frozen replica much sooner.
_AWAKE_SILENCE_S = 3600.0
_PROBES_PER_NAMING = 5
_INFO = "vllm:kvstore_replica_info"
_log = logging.getLogger("kvstore.route")


@dataclass(eq=False)
class Flight:
    """One request on one replica.

    Its prefill counts until its first token, or until that is overdue: only a stream shows it.
    """

    prefill_tokens: int
    overdue_at: float
    heard_at: float = math.inf
    # Until then, another replica can take it over unseen.
    answering: bool = False


class Replica:
    """The proxy's view of one vLLM server. Only the event loop uses it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.name: str | None = None
        self.base_model: str | None = None
        self.has_connector = False
        self.listed = True
        self.asleep = False
        self.probed = asyncio.Event()
        # What was learnt about the server holds only while this stays the same.
        self.outages = 0
        self.chosen_at = 0.0
        self.memory = Memory()
        self._healthy = False
        self._can_sleep = True
        self._flights: dict[Flight, asyncio.Timeout] = {}
        self._silent_probes = 0

    @property
    def up(self) -> bool:
        return self._healthy and self.listed and not self.asleep

    @property
    def worth_trying(self) -> bool:
        """One that is down may have come back since its last probe."""
        return self.listed and not self.asleep and self._silent_probes < SILENT_PROBES

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def backlog_tokens(self, now: float) -> int:
        return sum(flight.prefill_tokens for flight in self._flights if now < flight.overdue_at)

    @asynccontextmanager
    async def carrying(self, flight: Flight) -> AsyncIterator[None]:
        """Raises TimeoutError if the replica falls silent or asleep meanwhile."""
        self.chosen_at = flight.heard_at = time.monotonic()
        async with asyncio.timeout(None) as self._flights[flight]:
            try:
                yield
            finally:
                del self._flights[flight]

    def fail(self, why: object) -> None:
        """Until its next good probe."""
        if self._healthy:
            _log.warning("%s is down: %r", self.url, why)
            self.outages += 1
        self._healthy = False

    async def watch(self, session: ClientSession) -> None:
        """Returns once it is no longer listed and has no request of ours."""
        for probes in count():
            # It may have restarted under another name between two probes.
            await self._probe(session, rename=probes % _PROBES_PER_NAMING == 0)
            self.probed.set()
            self._recall_stuck_flights()
            await asyncio.sleep(PROBE_EVERY_S)
            if not self.listed and not self._flights:
                return

    async def _probe(self, session: ClientSession, rename: bool) -> None:
        timeout = ClientTimeout(total=PROBE_S)
        rename = rename or not self._healthy
        try:
            async with session.get(f"{self.url}/health", timeout=timeout) as reply:
                self._silent_probes = 0
                reply.raise_for_status()
            if rename or not self.has_connector:
                async with session.get(f"{self.url}/metrics", timeout=timeout) as reply:
                    self._read_name(await reply.text(errors="replace") if reply.ok else "")
            if rename or self._can_sleep:
                await self._probe_sleep(session, timeout)
        except TimeoutError:
            self.fail(f"no answer in {PROBE_S:g} s")
            self._silent_probes += 1
        except ClientError as error:
            # One that is shutting down refuses probes, and still finishes its requests.
            self.fail(str(error))
        else:
            if not self._healthy:
                _log.info("%s is up, as %r", self.url, self.name)
            self._healthy = True

    async def _probe_sleep(self, session: ClientSession, timeout: ClientTimeout) -> None:
        """A sleeping or paused vLLM passes /health, and queues requests until it is woken."""
        # The engine answers between two steps, so a late answer may only mean a long prefill.
        with suppress(TimeoutError):
            async with session.get(f"{self.url}/is_sleeping", timeout=timeout) as reply:
                # vLLM has this path exactly when it has /sleep.
                self._can_sleep = reply.status != 404
                asleep = b'"is_sleeping":true' in (await reply.read()).replace(b" ", b"")
            if asleep != self.asleep:
                _log.info("%s is %s", self.url, "asleep" if asleep else "awake")
            self.asleep = asleep

    def _recall_stuck_flights(self) -> None:
        now = time.monotonic()
        most_silence_s = ASLEEP_SILENCE_S if self.asleep else _AWAKE_SILENCE_S
        for flight, scope in self._flights.items():
            is_stuck = (
                self._silent_probes >= SILENT_PROBES
                or (self.asleep and not flight.answering)
                or now - flight.heard_at > most_silence_s
            )
            if is_stuck and not scope.expired():
                scope.reschedule(0)

    def _read_name(self, metrics: str) -> None:
        lines = [line for line in metrics.split("\n") if line.startswith(_INFO + "{")]
        try:
            families = list(text_string_to_metric_families("\n".join(lines)))
        except (ValueError, LookupError, OverflowError):
            families = []
        found = [sample.labels for family in families for sample in family.samples]
        self.has_connector = bool(found)
        self.base_model = found[0].get("model_name") if found else None
        # Of several engines behind one URL, it is vLLM that picks.
        name = found[0].get("replica", "") if len(found) == 1 else ""
        # The tier would refuse to score any replica beside one whose name is too long.
        self.name = name if 0 < len(name.encode()) <= MAX_NAME_BYTES else None

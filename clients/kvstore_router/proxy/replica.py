"""One vLLM server: whether it lives, what the tier calls it, and our requests on it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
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
_PROBES_PER_NAMING = 5
_INFO = "vllm:kvstore_replica_info"
_log = logging.getLogger("kvstore.route")


@dataclass(eq=False)
class Flight:
    """Until its first token, or the time when that is overdue: only a stream shows it."""

    prefill_tokens: int
    overdue_at: float


class Replica:
    """The proxy's view of one vLLM server. Only the event loop uses it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.name: str | None = None
        self.base_model: str | None = None
        self.up = False
        self.chosen_at = 0.0
        self.memory = Memory()
        self._flights: dict[Flight, asyncio.Timeout] = {}
        self._silent_probes = 0

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    @property
    def silent(self) -> bool:
        return self._silent_probes >= SILENT_PROBES

    def backlog_tokens(self, now: float) -> int:
        return sum(flight.prefill_tokens for flight in self._flights if now < flight.overdue_at)

    @asynccontextmanager
    async def carrying(self, flight: Flight) -> AsyncIterator[None]:
        """Raises TimeoutError if the replica falls silent meanwhile."""
        self.chosen_at = time.monotonic()
        async with asyncio.timeout(None) as self._flights[flight]:
            try:
                yield
            finally:
                del self._flights[flight]

    def fail(self, why: object) -> None:
        """Until its next good probe."""
        if self.up:
            _log.warning("%s is down: %r", self.url, why)
        self.up = False

    async def watch(self, session: ClientSession) -> None:
        for probes in count(1):
            await asyncio.sleep(PROBE_EVERY_S)
            # It may have restarted under another name between two probes.
            await self.probe(session, rename=probes % _PROBES_PER_NAMING == 0)

    async def probe(self, session: ClientSession, rename: bool = False) -> None:
        timeout = ClientTimeout(total=PROBE_S)
        try:
            async with session.get(f"{self.url}/health", timeout=timeout) as reply:
                self._silent_probes = 0
                reply.raise_for_status()
            if rename or not self.up or not self.name:
                async with session.get(f"{self.url}/metrics", timeout=timeout) as reply:
                    self._read_name(await reply.text(errors="replace") if reply.ok else "")
        except TimeoutError:
            self.fail(f"no answer in {PROBE_S:g} s")
            self._silent_probes += 1
            for scope in self._flights.values():
                if self.silent and not scope.expired():
                    scope.reschedule(0)
        except ClientError as error:
            # One that is shutting down refuses probes, and still finishes its requests.
            self.fail(str(error))
        else:
            if not self.up:
                _log.info("%s is up, as %r", self.url, self.name)
            self.up = True

    def _read_name(self, metrics: str) -> None:
        lines = [line for line in metrics.split("\n") if line.startswith(_INFO + "{")]
        try:
            families = list(text_string_to_metric_families("\n".join(lines)))
        except (ValueError, LookupError, OverflowError):
            families = []
        found = [sample.labels for family in families for sample in family.samples]
        # Of several engines behind one URL, it is vLLM that picks.
        labels = found[0] if len(found) == 1 else {}
        # The tier would refuse to score any replica beside this one.
        if len(labels.get("replica", "").encode()) > MAX_NAME_BYTES:
            labels = {}
        self.name, self.base_model = labels.get("replica"), labels.get("model_name")

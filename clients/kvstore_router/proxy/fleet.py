"""The replicas that the sources name now, each probed for as long as it matters."""

import asyncio
import logging
from collections.abc import Sequence

from aiohttp import ClientError, ClientSession

from kvstore_router.proxy import discovery
from kvstore_router.proxy.discovery import Source
from kvstore_router.proxy.metrics import Metrics
from kvstore_router.proxy.replica import Replica

_log = logging.getLogger("kvstore.route")


class Fleet:
    """Follows the sources, and keeps `decoders` and `prefillers` current.

    A replica that its source drops gets no new request. It is probed until its last request has
    ended, so that no request waits for a pod that has vanished.
    """

    def __init__(
        self,
        decode_sources: Sequence[Source],
        prefill_sources: Sequence[Source],
        session: ClientSession,
        metrics: Metrics,
    ) -> None:
        self.decoders: list[Replica] = []
        self.prefillers: list[Replica] = []
        self._decode_sources = decode_sources
        self._prefill_sources = prefill_sources
        self._session = session
        self._metrics = metrics
        self._urls: dict[Source, set[str]] = {
            source: set() for source in (*decode_sources, *prefill_sources)
        }
        self._asked = {source: asyncio.Event() for source in self._urls}
        self._replicas: dict[str, Replica] = {}
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        async with self._tasks:
            for source in self._urls:
                self._tasks.create_task(self._follow(source))

    async def settle(self) -> None:
        """Waits until each source has been asked once, and each of its replicas probed once."""
        for asked in self._asked.values():
            await asked.wait()
        for replica in list(self._replicas.values()):
            await replica.probed.wait()

    async def _follow(self, source: Source) -> None:
        last_failure = None
        while True:
            try:
                async for urls in source.follow():
                    if urls != self._urls[source]:
                        self._urls[source] = urls
                        self._reconcile()
                    elif not urls and not self._asked[source].is_set():
                        _log.warning("%s names no replica yet", source.name)
                    self._asked[source].set()
                last_failure = None
            except (OSError, ClientError, ValueError) as error:
                self._metrics.discovery_failures.labels(source.name).inc()
                if (failure := str(error) or type(error).__name__) != last_failure:
                    _log.warning("cannot follow %s, so its replicas stay: %s", source.name, failure)
                last_failure = failure
                self._asked[source].set()
            await asyncio.sleep(discovery.LOOK_EVERY_S)

    def _reconcile(self) -> None:
        decode_urls = self._urls_of(self._decode_sources)
        prefill_urls = self._urls_of(self._prefill_sources)
        for url in decode_urls + prefill_urls:
            if url not in self._replicas:
                self._replicas[url] = Replica(url)
                self._tasks.create_task(self._watch(self._replicas[url]))
        for url, replica in self._replicas.items():
            replica.listed = url in decode_urls or url in prefill_urls
        self.decoders = [self._replicas[url] for url in decode_urls]
        self.prefillers = [self._replicas[url] for url in prefill_urls if url not in decode_urls]

    def _urls_of(self, sources: Sequence[Source]) -> list[str]:
        return list(dict.fromkeys(url for source in sources for url in sorted(self._urls[source])))

    async def _watch(self, replica: Replica) -> None:
        self._metrics.follow(replica)
        await replica.watch(self._session)
        _log.info("%s has left", replica.url)
        self._metrics.forget(replica)
        del self._replicas[replica.url]

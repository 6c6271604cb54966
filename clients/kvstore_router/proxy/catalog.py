"""Which replicas serve a model or adapter, and which one stores a response.

Both are behind vLLM's API key, which the proxy does not have. So it asks with its callers' keys.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary

from aiohttp import ClientError, ClientSession, ClientTimeout

from kvstore_router.nesting import check_nesting
from kvstore_router.proxy.paths import MODELS, RESPONSES
from kvstore_router.proxy.replica import Replica

ASK_S = 2.0
# Adapters are loaded and unloaded while a replica runs.
LISTING_LIFE_S = 5.0

Card = dict[str, Any]


@dataclass(frozen=True)
class _Listing:
    """One replica's answer to /v1/models."""

    cards: dict[str, Card]
    made_at: float
    outages: int


def credentials(headers: Mapping[str, str]) -> dict[str, str]:
    """Returns the headers that let the proxy ask a replica something on its caller's behalf."""
    return {"Authorization": key} if (key := headers.get("Authorization")) else {}


class Catalog:
    """Keeps each replica's list of models, and renews it as requests come."""

    def __init__(self, session: ClientSession) -> None:
        self._session = session
        self._listings: WeakKeyDictionary[Replica, _Listing] = WeakKeyDictionary()
        self._asking: dict[tuple[Replica, str | None], asyncio.Task[dict[str, Card] | None]] = {}

    async def close(self) -> None:
        for task in (tasks := list(self._asking.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def serving(self, model: str | None, replicas: Sequence[Replica]) -> list[Replica]:
        return [
            one for one in replicas if model and (model == one.base_model or self._card(one, model))
        ]

    def is_adapter(self, model: str | None, replica: Replica) -> bool:
        return bool(model and self._card(replica, model).get("parent"))

    async def learn(
        self, model: str, replicas: Sequence[Replica], headers: Mapping[str, str]
    ) -> None:
        """Waits for lists only if a replica is new, or if none that is up has the model."""
        up = [one for one in replicas if one.up]
        is_served = bool(self.serving(model, up))
        awaited = []
        for replica in up:
            listing = self._listings.get(replica)
            if not is_served or not listing or listing.outages != replica.outages:
                awaited.append(self._ask(replica, headers))
            elif time.monotonic() - listing.made_at > LISTING_LIFE_S:
                self._ask(replica, headers)
        if awaited:
            await asyncio.wait(awaited)

    async def merged(self, replicas: Sequence[Replica], headers: Mapping[str, str]) -> list[Card]:
        """Returns each model once. A caller sees only the replicas that accept its key."""
        asked = [self._ask(one, headers) for one in replicas if one.up]
        merged: dict[str, Card] = {}
        for cards in await asyncio.gather(*map(asyncio.shield, asked)):
            merged |= cards or {}
        return [merged[model] for model in sorted(merged)]

    async def holder(
        self, response_id: str, replicas: Sequence[Replica], headers: Mapping[str, str]
    ) -> Replica | None:
        """A stored response is in one server's memory. Asking them all lets any proxy find it.

        Raises TimeoutError if a replica that may have it gave no answer.
        """
        unanswered = []

        async def if_holding(replica: Replica) -> Replica | None:
            url = f"{replica.url}{RESPONSES}/{quote(response_id, safe='', errors='replace')}"
            try:
                async with self._get(url, headers) as reply:
                    return replica if reply.status == 200 else None
            except (ClientError, TimeoutError):
                unanswered.append(replica)
                return None

        asked = [asyncio.create_task(if_holding(one)) for one in replicas if one.up]
        try:
            for answer in asyncio.as_completed(asked):
                if replica := await answer:
                    return replica
            if unanswered:
                raise TimeoutError
            return None
        finally:
            for task in asked:
                task.cancel()

    def _card(self, replica: Replica, model: str) -> Card:
        listing = self._listings.get(replica)
        return listing.cards.get(model, {}) if listing else {}

    def _ask(
        self, replica: Replica, headers: Mapping[str, str]
    ) -> asyncio.Task[dict[str, Card] | None]:
        """Callers with the same key share one call."""
        if (key := (replica, headers.get("Authorization"))) not in self._asking:
            self._asking[key] = asyncio.create_task(self._list(replica, headers))
            self._asking[key].add_done_callback(lambda _: self._asking.pop(key))
        return self._asking[key]

    async def _list(self, replica: Replica, headers: Mapping[str, str]) -> dict[str, Card] | None:
        outages, cards = replica.outages, None
        try:
            async with self._get(replica.url + MODELS, headers) as reply:
                if reply.status in (401, 403):  # This says nothing about what others may use.
                    return None
                reply.raise_for_status()
                check_nesting(listed := await reply.json())
                cards = {card["id"]: card for card in listed["data"] if isinstance(card["id"], str)}
        except (ClientError, TimeoutError, ValueError, KeyError, TypeError, RecursionError):
            # The last list stays, and the next request need not wait for another failure.
            last = self._listings.get(replica)
            kept = last.cards if last and last.outages == outages else {}
        else:
            kept = cards
        self._listings[replica] = _Listing(kept, time.monotonic(), outages)
        return cards

    def _get(self, url: str, headers: Mapping[str, str]) -> Any:
        timeout = ClientTimeout(total=ASK_S)
        return self._session.get(
            url, headers=credentials(headers), timeout=timeout, allow_redirects=False
        )

"""What one worker holds, from its events, and the events that tell a router so. No I/O."""

from collections import Counter
from collections.abc import Callable
from itertools import takewhile

import msgspec

from kvstore_router.dynamo import events
from kvstore_router.dynamo.events import Event
from kvstore_router.dynamo.holdings import Holdings
from kvstore_router.dynamo.pages import Page, Pages, in_chains

_CALLER_FIELDS = ("lora_id", "session_id")


class Relay:
    """vLLM may hold a page twice. Some of Dynamo's readers count and some do not, so each page is
    passed on when its first copy comes and when its last goes.
    """

    def __init__(self, pages: Pages, on_touch: Callable[[Page], None]) -> None:
        self.tier: Holdings | None = None
        self.orphan_pages = 0
        self._pages = pages
        self._on_touch = on_touch
        self._copies: Counter[Page] = Counter()

    def translate(self, event: Event) -> list[Event]:
        """Raises msgspec.ValidationError. What is not about the engine's own pages passes as is."""
        if event.get("type") == events.CLEARED:
            return self.clear()
        if event.get("medium") in (None, events.ENGINE) and not event.get("group_idx"):
            if event.get("type") == events.STORED:
                kept = {name: event[name] for name in _CALLER_FIELDS if name in event}
                pages = self._store(msgspec.convert(event, events.Stored))
                return [run | kept for run in events.stored(pages, events.ENGINE)]
            if event.get("type") == events.REMOVED:
                pages = self._remove(msgspec.convert(event, events.Removed))
                return events.removed([page.hash for page in pages], events.ENGINE)
        return [event]

    def clear(self) -> list[Event]:
        """As removals, since Dynamo would clear the tier's pages with the worker's."""
        tails_first = in_chains(self._copies)[::-1]
        self._copies.clear()
        for page in tails_first:
            self._release(page)
        return events.removed([page.hash for page in tails_first], events.ENGINE)

    def state(self) -> list[Event]:
        return [
            {"type": events.CLEARED},
            *events.stored(in_chains(self._copies), events.ENGINE),
            *events.stored(in_chains(self.tier.pages() if self.tier else ()), events.TIER),
        ]

    def _store(self, event: events.Stored) -> list[Page]:
        page, new = None, []
        if event.parent_block_hash is not None:
            if not (page := self._pages.by_hash.get(event.parent_block_hash)):
                self.orphan_pages += len(event.block_hashes)
                return []
            # It holds what it builds on, even if we missed that.
            new = list(takewhile(lambda one: one not in self._copies, page.lineage()))[::-1]
            for ancestor in new:
                self._hold(ancestor)
        for page_hash, tokens, extra in event.pages():
            if not (page := self._pages.learn(page_hash, page, tokens, extra, event.lora_name)):
                break
            if self._hold(page):
                new.append(page)
        return new

    def _remove(self, event: events.Removed) -> list[Page]:
        gone = []
        for page_hash in event.block_hashes:
            if (page := self._pages.by_hash.get(page_hash)) and page in self._copies:
                self._copies[page] -= 1
                if not self._copies[page]:
                    del self._copies[page]
                    self._release(page)
                    gone.append(page)
        return gone

    def _hold(self, page: Page) -> bool:
        self._copies[page] += 1
        if is_first := self._copies[page] == 1:
            self._pages.use(page)
            self._on_touch(page)
        return is_first

    def _release(self, page: Page) -> None:
        self._pages.release(page)
        self._on_touch(page)

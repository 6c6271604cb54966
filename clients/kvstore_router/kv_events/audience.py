"""The replicas of one key space, and the changes that each has yet to publish. No I/O."""

from collections import OrderedDict
from dataclasses import dataclass, field

import msgspec

from kvstore_router.dynamo import events
from kvstore_router.dynamo.pages import Page, in_chains
from kvstore_router.kv_events.catalog import Catalog
from kvstore_router.kv_events.messages import (
    MAX_PAGES_PER_BATCH,
    MEDIUM,
    Changes,
    Report,
    Space,
    Stored,
)

_SILENCE_S = 30.0
# A router subscribes only once a replica is ready, and so has missed its first listing.
_LIST_AGAIN_AFTER_S = (15.0, 60.0)
_TOKENS_PER_BATCH = 65_536
# A repetition goes in small steps, so that it does not hold up what is new.
_REPEATED_TOKENS_PER_ROUND = 16_384


@dataclass
class _Session:
    """One connector, from its first report until it falls silent."""

    loads: bool
    heard_at: float
    # The times at which everything that is known is listed, and what is left of such a listing.
    list_at: list[float]
    listing: list[Page] = field(default_factory=list)
    # Whether each of these is stored or removed is decided when it is sent.
    unsent: OrderedDict[Page, None] = field(default_factory=OrderedDict)


class Audience:
    """Answers the reports of one key space from its `Catalog`."""

    def __init__(self, space: Space, repeat_s: float, now: float) -> None:
        self.catalog = Catalog(space, self._tell_all)
        self.sessions: dict[str, _Session] = {}
        self.heard_at = now
        self._batch_pages = min(max(_TOKENS_PER_BATCH // space.page_tokens, 1), MAX_PAGES_PER_BATCH)
        self._repeated_pages = max(_REPEATED_TOKENS_PER_ROUND // space.page_tokens, 1)
        self._repeat_s = repeat_s
        self._repeated_at = now
        self._to_repeat: list[Page] = []

    def answer(self, report: Report, now: float) -> Changes:
        """The report must be a session's first, or of one in `sessions`."""
        if report.is_first:
            list_at = [now + delay_s for delay_s in (0, *_LIST_AGAIN_AFTER_S) if report.loads]
            self.sessions[report.session] = _Session(report.loads, now, list_at)
        session = self.sessions[report.session]
        session.heard_at = self.heard_at = now
        orphans = [
            position
            for position, prompt in enumerate(report.prompts)
            if not self.catalog.learn(prompt, now)
        ]
        if session.list_at and session.list_at[0] <= now and not session.listing:
            del session.list_at[0]
            session.listing = self._listing()
        if session.listing:
            pages = self._take_loadable(session.listing, self._batch_pages)
        else:
            count = min(len(session.unsent), self._batch_pages)
            pages = [session.unsent.popitem(last=False)[0] for _ in range(count)]
        loadable = self.catalog.loadable
        stored = events.stored(in_chains(page for page in pages if page in loadable), MEDIUM)
        return Changes(
            removed=[page.hash for page in pages if page not in loadable],
            stored=msgspec.convert(stored, list[Stored]),
            has_more=bool(session.listing or session.unsent),
            orphans=orphans,
        )

    def end_round(self, now: float) -> None:
        """Drops silent replicas, and goes on repeating everything for routers that came late."""
        self.sessions = {
            name: each for name, each in self.sessions.items() if now - each.heard_at < _SILENCE_S
        }
        if not self._to_repeat and now - self._repeated_at > self._repeat_s:
            self._to_repeat, self._repeated_at = self._listing(), now
        self._tell_all(self._take_loadable(self._to_repeat, self._repeated_pages))

    def _listing(self) -> list[Page]:
        """Parents last. It is a plain copy, because many replicas may start at once."""
        return list(reversed(self.catalog.pages.by_hash.values()))

    def _take_loadable(self, listing: list[Page], most_pages: int) -> list[Page]:
        pages = [listing.pop() for _ in range(min(len(listing), most_pages))]
        return [page for page in pages if page in self.catalog.loadable]

    def _tell_all(self, pages: list[Page]) -> None:
        for session in self.sessions.values():
            if session.loads:
                for page in pages:
                    session.unsent[page] = None

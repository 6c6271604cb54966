"""The token chains that workers have computed: a bounded tree of vLLM's pages, by vLLM's hashes.

The tier knows only keys and Dynamo only tokens, so this is where the two meet.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter
from typing import Any

Hash = int | bytes
MAX_PAGES = 1 << 20
_TOKEN_BYTES = 4


@dataclass(eq=False, slots=True)
class Page:
    """One of vLLM's pages, with the tokens that the bridge needs to derive the tier's keys."""

    hash: Hash
    parent: "Page | None"
    packed_tokens: bytes
    # vLLM's extra keys: the adapter's name, (media, offset) pairs, and on a first page the salt.
    extra: list[Any] | None
    adapter: str | None
    salt: str | None
    end_token: int
    # Its chain has pages of several sizes, which may straddle the tier's blocks.
    uneven: bool
    # Its children, and the workers that hold it.
    users: int = 0
    touched_at: float = 0.0

    @property
    def tokens(self) -> int:
        return len(self.packed_tokens) // _TOKEN_BYTES

    def lineage(self) -> Iterator["Page"]:
        """Itself, and on to the start of its prompt."""
        page: Page | None = self
        while page:
            yield page
            page = page.parent


class Pages:
    """A bounded tree of pages, which the bridge's relays share.

    A page is kept while it has users. `on_forget` is called for each page that is dropped.
    """

    def __init__(self, on_forget: Callable[[Page], None], most_pages: int = MAX_PAGES) -> None:
        self.by_hash: dict[Hash, Page] = {}  # parents before their children
        self.overflowed_pages = 0
        self._unused: OrderedDict[Hash, Page] = OrderedDict()  # the next to go first
        self._on_forget = on_forget
        self._most_pages = most_pages

    def learn(
        self,
        page_hash: Hash,
        parent: Page | None,
        packed_tokens: bytes,
        extra: list[Any] | None,
        adapter: str | None,
    ) -> Page | None:
        """None if there is no room."""
        if page := self.by_hash.get(page_hash):
            return page
        if parent:
            self.use(parent)
        if len(self.by_hash) >= self._most_pages:
            self.overflowed_pages += 1
            if not self._unused:
                if parent:
                    self.release(parent)
                return None
            self.forget(next(iter(self._unused.values())))
        salt = parent.salt if parent else _salt(extra or [], adapter)
        end_token = (parent.end_token if parent else 0) + len(packed_tokens) // _TOKEN_BYTES
        uneven = bool(parent and (parent.uneven or len(parent.packed_tokens) != len(packed_tokens)))
        page = Page(page_hash, parent, packed_tokens, extra, adapter, salt, end_token, uneven)
        self.by_hash[page_hash] = self._unused[page_hash] = page
        return page

    def knows(self, page: Page) -> bool:
        return self.by_hash.get(page.hash) is page

    def use(self, page: Page) -> None:
        page.users += 1
        self._unused.pop(page.hash, None)

    def release(self, page: Page) -> None:
        page.users -= 1
        if not page.users:
            self._unused[page.hash] = page

    def forget(self, page: Page) -> None:
        self._on_forget(page)
        del self._unused[page.hash], self.by_hash[page.hash]
        if parent := page.parent:
            self.release(parent)
            if not parent.users:  # an old chain goes on shrinking before a newer one starts to
                self._unused.move_to_end(parent.hash, last=False)


def in_chains(pages: Iterable[Page]) -> list[Page]:
    """Parents first, and in long runs."""
    deepest_first = sorted(pages, key=attrgetter("end_token"), reverse=True)
    left = set(deepest_first)
    ordered: list[Page] = []
    for tail in deepest_first:
        run = list(takewhile(left.__contains__, tail.lineage()))
        left.difference_update(run)
        ordered += reversed(run)
    return ordered


def _salt(extra: list[Any], adapter: str | None) -> str | None:
    return next((key for key in extra[bool(adapter) :] if isinstance(key, str)), None)

"""Which pages the tier holds for one namespace. A block of the tier is one or more whole pages."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile

import kvstore
from kvstore.keys import part_keys
from kvstore_router.dynamo.pages import Hash, Page


class Holdings:
    """The blocks of one namespace that the tier has, each known by the hash of its last page."""

    def __init__(self, space: kvstore.Namespace, parts: Sequence[str]) -> None:
        self._space = space
        self._parts = parts
        self._keys: dict[Hash, bytes] = {}
        self._blocks: set[Hash] = set()
        # Prompts that part within a block share its first pages.
        self._blocks_by_page: Counter[Page] = Counter()

    def __contains__(self, page: Page) -> bool:
        return page in self._blocks_by_page

    def pages(self) -> Iterable[Page]:
        return self._blocks_by_page.keys()

    def ends_a_block(self, page: Page) -> bool:
        """An adapter's keys come from its files, which only the worker has."""
        tokens = self._space.block_tokens
        return not (page.end_token % tokens or tokens % page.tokens or page.adapter or page.uneven)

    def keys_to_ask(self, blocks: Iterable[Page]) -> list[bytes]:
        """As many for each block."""
        return part_keys([self._key(last) for last in blocks], self._parts)

    def add(self, last: Page) -> list[Page]:
        """Returns the pages that are new to the tier."""
        if last.hash in self._blocks:
            return []
        self._blocks.add(last.hash)
        self._blocks_by_page.update(pages := self._block(last))
        return [page for page in pages if self._blocks_by_page[page] == 1]

    def remove(self, last: Page) -> list[Page]:
        """Returns the pages that have left the tier."""
        if last.hash not in self._blocks:
            return []
        self._blocks.remove(last.hash)
        self._blocks_by_page.subtract(pages := self._block(last))
        gone = [page for page in pages if not self._blocks_by_page[page]]
        for page in gone:
            del self._blocks_by_page[page]
        return gone

    def forget(self, page: Page) -> list[Page]:
        self._keys.pop(page.hash, None)
        return self.remove(page)

    def _block(self, last: Page) -> list[Page]:
        start_token = last.end_token - self._space.block_tokens
        return list(takewhile(lambda page: page.end_token > start_token, last.lineage()))[::-1]

    def _key(self, last: Page) -> bytes:
        unkeyed: list[list[Page]] = []
        end: Page | None = last
        while end and end.hash not in self._keys:
            unkeyed.append(self._block(end))
            end = unkeyed[-1][0].parent
        after = [self._keys[end.hash]] if end else []
        for pages in reversed(unkeyed):
            tokens = array("I", b"".join(page.packed_tokens for page in pages))
            if media := _media(pages):  # is placed by the length of the chain so far
                after *= pages[-1].end_token // self._space.block_tokens - 1
            after = self._space.keys(tokens, last.salt, None, media, after=after)[-1:]
            self._keys[pages[-1].hash] = after[0]
        return self._keys[last.hash]


def _media(pages: list[Page]) -> list[kvstore.Media]:
    """What starts in these pages. vLLM repeats it in later ones, at a negative offset."""
    media = []
    for page in pages:
        for key in page.extra or ():
            match key:
                case [str(digest), int(offset)] if digest and 0 <= offset < page.tokens:
                    media.append(kvstore.Media(page.end_token - page.tokens + offset, digest))
    return media

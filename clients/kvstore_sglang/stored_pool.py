"""One pool's pages in the tier: their keys, and the client calls that find, load and save them."""

from collections.abc import Sequence
from typing import Any

import kvstore
from kvstore.base.limits import MAX_KEYS_PER_CALL


class StoredPool:
    """The pages of one host pool in kvstore, which callers name by SGLang's page hashes.

    A page is `parts_per_page` blocks, and counts only if all of them do. A pool whose pages have
    no bytes has no parts, and then every page counts.
    """

    def __init__(
        self, client: kvstore.Client, namespace: kvstore.Namespace, parts_per_page: int, model: str
    ) -> None:
        self._client = client
        self._namespace = namespace
        self._model = model
        self.parts_per_page = parts_per_page

    def keys(self, page_hashes: Sequence[str]) -> list[bytes]:
        """The namespace's "tokens" number the parts of a page, and its salt is the page's hash."""
        parts = range(self.parts_per_page)
        return [key for salt in page_hashes for key in self._namespace.keys(parts, salt=salt)]

    def lookup(self, page_hashes: Sequence[str]) -> int:
        """How many leading pages are stored. The tier starts to bring them up from disk."""
        if not self.parts_per_page:
            return len(page_hashes)
        hit_pages = 0
        for batch in self._batches(page_hashes):
            # SGLang asks only about what follows its own cache, which is no whole prompt.
            pages = self._client.lookup(self.keys(batch), is_prompt=False) // self.parts_per_page
            hit_pages += pages
            if pages < len(batch):
                break
        return hit_pages

    def present(self, page_hashes: Sequence[str]) -> list[bool]:
        """Whether each page is stored, for a pool that has only some pages of a prefix."""
        if not (step := self.parts_per_page):
            return [True] * len(page_hashes)
        blocks: list[bool] = []
        for batch in self._batches(page_hashes):
            keys = self.keys(batch)
            blocks += self._client.present(keys) or [False] * len(keys)
        return [all(blocks[start : start + step]) for start in range(0, len(blocks), step)]

    def load(self, page_hashes: Sequence[str], parts: Any) -> int:
        """Fills the parts of the leading pages, and says how many pages are whole."""
        if not (keys := self.keys(page_hashes)):
            return len(page_hashes)
        return self._client.get(keys, parts) // self.parts_per_page

    def save(
        self, page_hashes: Sequence[str], parts: Any, parent: bytes | None, checkpoint: bool = False
    ) -> int:
        """Says how many leading pages are now stored whole."""
        if not (keys := self.keys(page_hashes)):
            return len(page_hashes)
        stored = self._client.put(
            keys, parts, parent, model=self._model, checkpoint=checkpoint, required=True
        )
        return stored // self.parts_per_page

    def last_key(self, page_hashes: Sequence[str] | None) -> bytes | None:
        """The block that ends these pages, which is the parent of whatever follows them."""
        keys = self.keys(page_hashes[-1:]) if page_hashes else []
        return keys[-1] if keys else None

    def _batches(self, page_hashes: Sequence[str]) -> list[Sequence[str]]:
        # SGLang loads and saves in small batches, but a lookup spans the whole prompt.
        step = MAX_KEYS_PER_CALL // self.parts_per_page
        return [page_hashes[start : start + step] for start in range(0, len(page_hashes), step)]

"""Which pages to ask the tier about next. It sends no events, so it is polled."""

from collections import deque

from kvstore_router.dynamo.pages import MAX_PAGES, Page, Pages

# A block is saved soon after an engine computes it, or as the engine drops it.
_LOOK_AFTER_S = (0.1, 2.0)
_SWEPT_PAGES = 8192


class Agenda:
    """Schedules the bridge's questions to the tier: recently used pages first, then all in turn."""

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._touched: list[deque[tuple[float, Page]]] = [
            deque(maxlen=MAX_PAGES) for _ in _LOOK_AFTER_S
        ]
        self._sweep: list[Page] = []

    def touch(self, page: Page, now: float) -> None:
        page.touched_at = now
        for queue in self._touched:
            queue.append((now, page))

    def take(self, now: float) -> list[Page]:
        """The next part of a sweep over all pages, tails first, and those lately touched."""
        self._sweep = self._sweep or list(self._pages.by_hash.values())
        due = self._sweep[: -_SWEPT_PAGES - 1 : -1]
        del self._sweep[-_SWEPT_PAGES:]
        for queue, delay_s in zip(self._touched, _LOOK_AFTER_S, strict=True):
            while queue and queue[0][0] + delay_s <= now:
                due.append(queue.popleft()[1])
        return list(filter(self._pages.knows, dict.fromkeys(due)))

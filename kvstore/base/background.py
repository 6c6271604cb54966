"""How a shard does background work: on threads that are restarted, and in short steps."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

_ITEMS_PER_STEP = 1024
_WORK_S, _PAUSE_S = 0.001, 0.0003
_RESTART_S = 0.1
# A process is unhealthy while it has had this many crashes within this time.
_MAX_CRASHES, _CRASH_WINDOW_S = 5, 60.0

_crashed_at: deque[float] = deque(maxlen=_MAX_CRASHES)
_log = logging.getLogger("kvstore.shard")


def keep_running(name: str, loop: Callable[[], object]) -> threading.Thread:
    """Runs `loop` on a thread until it returns, and starts it again whenever it raises."""

    def supervise() -> None:
        while True:
            try:
                loop()
                return
            except Exception:
                _crashed_at.append(time.monotonic())
                _log.exception("the %s thread failed, and is started again", name)
                time.sleep(_RESTART_S if is_healthy() else 10 * _RESTART_S)

    thread = threading.Thread(target=supervise, name=f"kvstore-{name}", daemon=True)
    thread.start()
    return thread


def is_healthy() -> bool:
    """Returns False while background threads keep failing, so that restarts do not help."""
    return len(_crashed_at) < _MAX_CRASHES or time.monotonic() - _crashed_at[0] > _CRASH_WINDOW_S


def with_pauses() -> Iterator[None]:
    """Yields for ever, and lets other threads run between the steps of the caller's loop.

    The caller takes its lock for each step. Without the pauses it would keep the GIL, and would
    take the lock again before a waiting lookup had woken.
    """
    while True:
        pause_at = time.monotonic() + _WORK_S
        while time.monotonic() < pause_at:
            yield
        time.sleep(_PAUSE_S)


def in_steps(count: int) -> Iterator[slice]:
    """Cuts a job of `count` items into slices, with pauses between them."""
    for first, _ in zip(range(0, count, _ITEMS_PER_STEP), with_pauses(), strict=False):
        yield slice(first, min(first + _ITEMS_PER_STEP, count))

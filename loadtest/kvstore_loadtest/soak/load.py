"""The soak's clients: prompts as engines make them, with every byte and every deadline checked."""

import logging
import os
import random
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import shake_128
from pathlib import Path
from typing import Any

import kvstore
from kvstore.keys import KEY_BYTES, Key, run_named_by
from kvstore.local import LocalError
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import split_keys
from kvstore_loadtest.cluster.traffic import content

TIMEOUT_S = 1.0
# A call may end this long after its deadline, as it needs a turn on the CPU to end.
SLACK_S = 1.0
_BLOCK_BYTES = (100, 4096, 20_000, 64 << 10, 200_000)
_MOST_BLOCKS = 16
# New prompts keep coming, so that what is kept for each key shows as growth.
_NEW_PROMPTS_PER_S = 20
# Far enough back to reach memory, disk, the backing store and what all have let go.
_OLDEST_PROMPT = 2000
_HELD_PROMPTS = 8
_PAUSE_S = 0.04
_TICK_S = 0.05


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    # By how much the slowest call passed its deadline. Below 0, it kept it.
    most_late_s: float = -TIMEOUT_S
    failures: list[str] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.most_late_s = max(self.most_late_s, other.most_late_s)
        self.failures += other.failures


class Load:
    """A client and a thread for each transport. Loads of one seed and start share prompts."""

    def __init__(
        self,
        addresses: list[str],
        token: str,
        seed: int,
        began_at: float,
        number: int,
        log: Path | None = None,
    ) -> None:
        if log:
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
            logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
        self._seed, self._began_at, self._number = seed, began_at, number
        self._lock = threading.Lock()
        self._tally = Tally()
        self._stopped = threading.Event()
        self._running_s = 0.0
        # The calls under way, and their deadlines by `_running_s`.
        self._calls: dict[kvstore.Client, tuple[str, float]] = {}
        self.clients = {
            transport: kvstore.connect(addresses, transport, token, timeout_s=TIMEOUT_S)
            for transport in ("auto", "tcp")
        }
        self._threads = [
            threading.Thread(target=self._work, args=(name,), daemon=True) for name in self.clients
        ]
        for thread in (threading.Thread(target=self._keep_time, daemon=True), *self._threads):
            thread.start()

    def pid(self) -> int:
        return os.getpid()

    def take_tally(self) -> Tally:
        """Since the last call."""
        with self._lock:
            for cache in self._calls:  # one that hangs would never tell
                self._judge_time(cache)
            tally, self._tally = self._tally, Tally()
        return tally

    def stop(self) -> bool:
        """Whether it has. The clients stay connected, so a hang-up hides no leaked lease."""
        self._stopped.set()
        return not any(thread.is_alive() for thread in self._threads)

    def _keep_time(self) -> None:
        """A clock that stands while this process is frozen or starved."""
        while not self._stopped.is_set() or self._calls:
            before = time.monotonic()
            time.sleep(_TICK_S)
            self._running_s += min(time.monotonic() - before, 2 * _TICK_S)

    def _work(self, transport: str) -> None:
        cache, name = self.clients[transport], f"{transport}-{self._number}"
        rng, held = random.Random(f"{self._seed} {name}"), deque[list[bytes]]()
        try:
            with cache.replica(name) as replica:
                while not self._stopped.wait(_PAUSE_S):
                    keys, size_bytes = self._prompt(rng)
                    reported = rng.random() < 0.5
                    loaded = self._serve(cache, keys, size_bytes, reported, rng)
                    if reported:
                        replica.use(keys, 0, loaded)
                        held.append(keys)
                    if len(held) > _HELD_PROMPTS:
                        replica.drop(held.popleft())
        except Exception as error:
            cause = str(error) if isinstance(error, LocalError) else traceback.format_exc()
            with self._lock:
                self._tally.failures.append(f"the {transport} client: {cause}")

    def _prompt(self, rng: random.Random) -> tuple[list[bytes], int]:
        """Its first block is that of all prompts of its size, and so a hot one."""
        newest = int((time.monotonic() - self._began_at) * _NEW_PROMPTS_PER_S)
        number = newest - int(_OLDEST_PROMPT ** rng.random() ** 2)
        size_bytes = _BLOCK_BYTES[number % len(_BLOCK_BYTES)]
        head = shake_128(f"{self._seed} head {size_bytes}".encode()).digest(KEY_BYTES)
        tail = shake_128(f"{self._seed} {number}".encode())
        keys = split_keys(head + tail.digest(rng.randrange(_MOST_BLOCKS) * KEY_BYTES))
        # Most clients know the keys' runs, and the others must find the same blocks.
        if rng.random() < 0.8:
            placed = list(map(Key, keys))
            for position, key in enumerate(placed):
                key.run = run_named_by(keys[position and 1 + (position - 1) // 4 * 4])
            return list(placed), size_bytes
        return keys, size_bytes

    def _serve(
        self,
        cache: kvstore.Client,
        keys: list[bytes],
        size_bytes: int,
        reported: bool,
        rng: random.Random,
    ) -> int:
        """Loads what the tier has of a prompt, and stores the rest. Says how much it loaded."""
        if rng.random() < 0.5:
            self._timed(cache, cache.lookup, keys)
        into = [bytearray(size_bytes) for _ in keys]
        count = self._timed(cache, cache.get, keys, into, reported=reported)
        for key, block in zip(keys[:count], into, strict=False):
            if block != content(key, size_bytes):
                raise LocalError(f"wrong bytes for {key.hex()}, a block of {size_bytes}")
        stored = 0
        if rest := keys[count:]:
            blocks, parent = [content(key, size_bytes) for key in rest], keys[count - 1]
            parents = (parent,) if count else ()
            stored = self._timed(cache, cache.put, rest, blocks, *parents, reported=reported)
        with self._lock:
            self._tally.counts.update(
                asked_blocks=len(keys),
                checked_blocks=count,
                checked_bytes=count * size_bytes,
                offered_blocks=len(rest),
                stored_blocks=stored,
                shm_prompts=int(count > 0 and cache.transport == "shm"),
            )
        return count

    def _timed(
        self, cache: kvstore.Client, call: Callable[..., int], *arguments: Any, **named: bool
    ) -> int:
        payload_bytes = sum(map(len, arguments[1])) if arguments[1:] else 0
        allowed_s = Deadline.allowing(TIMEOUT_S, payload_bytes).left_s()
        with self._lock:
            self._calls[cache] = call.__name__, self._running_s + allowed_s
            self._tally.counts["calls"] += 1
        try:
            return call(*arguments, **named)
        finally:
            with self._lock:
                self._judge_time(cache)
                del self._calls[cache]

    def _judge_time(self, cache: kvstore.Client) -> None:
        name, due_s = self._calls[cache]
        late_s = self._running_s - due_s
        self._tally.most_late_s = max(self._tally.most_late_s, late_s)
        if late_s > SLACK_S:
            self._tally.failures.append(f"a {name} is {late_s:.2f} s past its deadline")

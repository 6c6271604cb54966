"""The stream that a router reads in place of one worker's own.

A reader that is new or has missed something gets the whole state, in one batch that begins by
clearing. So there is no history to keep, and none that could be too short.
"""

import asyncio
import time
from collections.abc import Callable

import zmq
from zmq.asyncio import Context

from kvstore_router.dynamo import events
from kvstore_router.dynamo.events import Event
from kvstore_router.dynamo.sockets import open_socket, write_sequence

_SUBSCRIBE = b"\1"
_END_OF_REPLAY = -1
_QUEUED_REPLIES = 4
_BETWEEN_STATES_S = 0.1


class Publisher:
    """Sends one worker's events to routers.

    `state` returns the events for everything that the worker holds. Its argument is the reason for
    asking, which goes into a metric.
    """

    def __init__(
        self, context: Context, live: str, replay: str | None, state: Callable[[str], list[Event]]
    ) -> None:
        self.rank: int | None = None
        self._state = state
        # Dynamo ignores numbers that it has seen, so a new bridge starts above the last one's.
        self._sequence = time.time_ns() // 1000
        self._live = open_socket(context, zmq.XPUB)
        self._live.setsockopt(zmq.XPUB_VERBOSE, 1)
        self._live.bind(live)
        self._replay = open_socket(context, zmq.ROUTER)
        self._replay.sndhwm = _QUEUED_REPLIES
        if replay:
            self._replay.bind(replay)

    def publish(self, batch: list[Event]) -> None:
        if batch:
            self._sequence += 1
            # There is nothing to await: it drops for a reader whose queue is full.
            self._live.send_multipart(self._message(batch))

    async def greet_readers(self) -> None:
        """The reader in Dynamo's worker never asks for a replay, so none has to."""
        while True:
            notes = [await self._live.recv()]
            while len(notes) < 1024 and await self._live.poll(0):
                notes.append(await self._live.recv())
            if any(note.startswith(_SUBSCRIBE) for note in notes):
                self.publish(self._state("subscribed"))
            await asyncio.sleep(_BETWEEN_STATES_S)

    async def answer_replays(self) -> None:
        """Under the last number used: a new one would be a gap to every other reader."""
        while True:
            reader, *_ = await self._replay.recv_multipart()
            await self._replay.send_multipart([reader, b"", *self._message(self._state("replay"))])
            await self._replay.send_multipart(
                [reader, b"", b"", write_sequence(_END_OF_REPLAY), b""]
            )
            await asyncio.sleep(_BETWEEN_STATES_S)

    def _message(self, batch: list[Event]) -> list[bytes]:
        return [b"", write_sequence(self._sequence), events.encode(batch, self.rank)]

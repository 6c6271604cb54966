"""Follows one worker's event stream, in order, and fills its gaps from the worker's replay."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import zmq
from zmq.asyncio import Context, Poller, Socket
from zmq.utils.monitor import parse_monitor_message

from kvstore_router.dynamo.sockets import open_socket, read_sequence, write_sequence
from kvstore_router.dynamo.worker import Worker

_REPLAY_SILENCE_S = 2.0
_log = logging.getLogger("kvstore.dynamo")


class Subscriber:
    """Receives one worker's events for the bridge, and passes each batch to `on_batch`.

    It calls `on_loss` with a cause when events were missed, so that what the worker holds is no
    longer known.
    """

    def __init__(
        self,
        context: Context,
        worker: Worker,
        on_batch: Callable[[bytes], None],
        on_loss: Callable[[str], None],
    ) -> None:
        self._context = context
        self._worker = worker
        self._on_batch = on_batch
        self._on_loss = on_loss
        self._next = 0
        for endpoint in filter(None, (worker.events, worker.replay)):
            with open_socket(context, zmq.SUB) as trial:  # a typing error stops the start
                trial.connect(endpoint)

    async def follow(self) -> None:
        while True:
            # A worker that restarts counts from 0 again, so each connection stands alone.
            with open_socket(self._context, zmq.SUB) as live:
                watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
                with live.get_monitor_socket(watched) as monitor:
                    live.subscribe(b"")
                    live.connect(self._worker.events)
                    while await _event(monitor) != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                        pass
                    _log.info("following %r at %s", self._worker.name, self._worker.events)
                    await self._follow_connection(live, monitor)
            self._on_loss("disconnected")

    async def _follow_connection(self, live: Socket, monitor: Socket) -> None:
        self._next = 0
        await self._catch_up()
        poller = Poller()
        poller.register(live, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        while monitor not in dict(await poller.poll()):
            if (message := _numbered(await live.recv_multipart())) is not None:
                if message[0] > self._next:
                    await self._catch_up()
                self._take(*message)
            await asyncio.sleep(0)  # a poll that is ready at once lets no other task run

    async def _catch_up(self) -> None:
        """vLLM drops what a reader is too slow for, so a replay with a hole is asked for again."""
        while self._worker.replay:
            asked_from = self._next
            with open_socket(self._context, zmq.DEALER) as replay, suppress(TimeoutError):
                replay.connect(self._worker.replay)
                await replay.send_multipart([b"", write_sequence(asked_from)])
                while True:
                    frames = await asyncio.wait_for(replay.recv_multipart(), _REPLAY_SILENCE_S)
                    if (message := _numbered(frames)) is None:
                        return
                    if asked_from < self._next < message[0]:
                        break
                    self._take(*message)
            if self._next == asked_from:
                return

    def _take(self, sequence: int, payload: bytes) -> None:
        if sequence > self._next:
            self._on_loss("gap")
        if sequence >= self._next:
            self._next = sequence + 1
            self._on_batch(payload)


def _numbered(frames: list[bytes]) -> tuple[int, bytes] | None:
    """None for the end of a replay, or for what is no batch."""
    if len(frames) < 3 or not frames[-1] or (sequence := read_sequence(frames[-2])) is None:
        return None
    return sequence, frames[-1]


async def _event(monitor: Socket) -> int:
    return parse_monitor_message(await monitor.recv_multipart())["event"]

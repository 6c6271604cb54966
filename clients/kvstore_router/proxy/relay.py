"""Copies one replica's answer to the client, from the moment when a retry can no longer help."""

import asyncio
import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from aiohttp import ClientResponse, web

from kvstore_router.proxy.account import account_header
from kvstore_router.proxy.paths import MESSAGES, RESPONSES
from kvstore_router.proxy.prompt import Prompt
from kvstore_router.proxy.replica import Flight

_STALLED_CLIENT_S = 60.0
_MOST_OPENING_BYTES = 1 << 20
# asyncio never makes a writer wait while less than this is unsent.
_LOW_WATER_BYTES = 16 << 10
_STREAM = "text/event-stream"
_EVENT_NAME = re.compile(rb"event: ([\w.]+)\n")
# vLLM sends these before its engine has seen the request.
_EARLY_EVENTS = {b"response.created", b"response.in_progress"}
_HOP_HEADERS = {
    *("connection", "content-length", "date", "expect", "host", "keep-alive", "server", "te"),
    *("proxy-authenticate", "proxy-authorization", "trailer", "transfer-encoding", "upgrade"),
    # aiohttp has decoded the body.
    *("accept-encoding", "content-encoding"),
}


class ClientGoneError(Exception):
    """The client closed its connection before the answer was complete."""


def error_body(message: str, status: int) -> str:
    """In a form that both OpenAI's and Anthropic's clients read."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {"message": message, "type": kind, "code": status}
    return json.dumps({"error": error, "type": "error"})


def end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_HEADERS]


async def read_opening(reply: ClientResponse, prompt: Prompt | None) -> bytes:
    """Reads up to a stream's first token, or the whole of an answer to a prompt."""
    opening = chunk = await reply.content.readany()
    while prompt and chunk and len(opening) < _MOST_OPENING_BYTES:
        if reply.content_type == _STREAM:
            # The caller of a background response needs its id at once.
            has_early_events = prompt.path == RESPONSES and not prompt.body.get("background")
            if not has_early_events or not _EARLY_EVENTS.issuperset(_EVENT_NAME.findall(opening)):
                break
        opening += (chunk := await reply.content.readany())
    return opening


class Relay:
    """The response to one client."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse()
        self._request = request

    async def copy(
        self, reply: ClientResponse, opening: bytes, flight: Flight, headers: Mapping[str, str]
    ) -> None:
        flight.prefill_tokens, flight.answering = 0, True
        self.response.set_status(reply.status)
        self.response.headers.extend(end_to_end(reply.headers))
        self.response.headers.update(headers)
        if reply.content_type != _STREAM:
            self.response.headers.update(account_header(opening))
        await self._write(opening)
        # This loop runs for every token of every stream, and a timer would double its cost.
        transport, read, write = self._request.transport, reply.content.readany, self.response.write
        while chunk := await read():
            flight.heard_at = time.monotonic()
            if not transport or transport.get_write_buffer_size() + len(chunk) > _LOW_WATER_BYTES:
                await self._write(chunk)
                continue
            try:
                await write(chunk)
            except ConnectionError:
                raise ClientGoneError from None

    async def report_failure(self) -> None:
        if self.response.content_type == _STREAM:
            # Anthropic's client skips an event that has no name.
            name = "event: error\n" if self._request.path == MESSAGES else ""
            event = error_body("the replica failed during its answer", 502)
            with suppress(ClientGoneError):
                await self._write(f"\n\n{name}data: {event}\n\n".encode())

    def break_off(self) -> web.StreamResponse:
        """A clean end would pass half an answer off as whole."""
        if transport := self._request.transport:
            transport.abort()
        return self.response

    async def _write(self, chunk: bytes) -> None:
        try:
            async with asyncio.timeout(_STALLED_CLIENT_S):
                await self.response.prepare(self._request)
                await self.response.write(chunk)
        except (ConnectionError, TimeoutError):
            raise ClientGoneError from None

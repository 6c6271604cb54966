"""A server with vLLM's paths and no model. It tokenizes at once and streams at a set pace."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

MODEL = "model"
# As long as one of vLLM's, with the time of its sending in place of the text.
_CHUNK = (
    b'data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk",'
    b'"created":1700000000,"model":"model","choices":[{"index":0,"delta":{"content":"<%.6f>"},'
    b'"logprobs":null,"finish_reason":null}]}\n\n'
)


@asynccontextmanager
async def instant_engine(name: str, token_ids: list[int]) -> AsyncIterator[str]:
    """Yields its URL. Every prompt has these tokens, and the query says how to stream."""
    pages = {
        "/health": "",
        "/metrics": f'vllm:kvstore_replica_info{{model_name="{MODEL}",replica="{name}"}} 1.0\n',
        "/v1/models": json.dumps({"data": [{"id": MODEL}]}),
        "/tokenize": json.dumps({"tokens": token_ids}, separators=(",", ":")),
        "/v1/messages/render": json.dumps({"token_ids": token_ids}, separators=(",", ":")),
    }

    async def show(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response(text=pages[request.path])

    application = web.Application()
    application.add_routes([web.route("*", path, show) for path in pages])
    application.add_routes([web.post("/v1/{path:.*}", _stream)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def _stream(request: web.Request) -> web.StreamResponse:
    await request.read()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    started, gap_s = time.monotonic(), float(request.query.get("gap_s", 0))
    for number in range(int(request.query.get("tokens", 1))):
        if number:
            await asyncio.sleep(started + number * gap_s - time.monotonic())
        await response.write(_CHUNK % time.monotonic())
    return response


def sent_at(line: bytes) -> float:
    """Returns when the token in this line of a stream was sent."""
    return float(line[line.index(b"<") + 1 : line.index(b">")])

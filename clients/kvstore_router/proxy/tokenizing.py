"""Gets a prompt's tokens from a replica, so that they are exactly those that it will compute."""

import logging
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import msgspec
from aiohttp import ClientError, ClientSession, ClientTimeout

from kvstore_router.proxy.catalog import credentials
from kvstore_router.proxy.prompt import TOKENIZE, Prompt
from kvstore_router.proxy.replica import Replica

TOKENIZE_S = 2.0
_log = logging.getLogger("kvstore.route")


class _Tokens(msgspec.Struct):
    """/tokenize answers with the first field, and the render endpoints with the second."""

    tokens: list[int] = []
    token_ids: list[int] = []


class Tokenizer:
    """Asks the idlest replica that can tokenize a request."""

    def __init__(self, session: ClientSession) -> None:
        self._session = session
        # The replica's count of outages when it refused. After a restart it may have the flag.
        self._refused_to_render: WeakKeyDictionary[Replica, int] = WeakKeyDictionary()

    async def tokenize(
        self, prompt: Prompt, replicas: Sequence[Replica], headers: Mapping[str, str]
    ) -> list[int] | None:
        if prompt.token_ids or not (call := prompt.to_tokenize()):
            return prompt.token_ids
        path, body = call
        if path != TOKENIZE:
            replicas = [one for one in replicas if self._refused_to_render.get(one) != one.outages]
        if not replicas:
            return None
        replica = min(replicas, key=lambda one: one.in_flight)
        try:
            async with self._session.post(
                replica.url + path,
                data=body,
                headers={"Content-Type": "application/json", **credentials(headers)},
                timeout=ClientTimeout(total=TOKENIZE_S),
                allow_redirects=False,
            ) as reply:
                answer = await reply.read()
            # A release without the endpoint gives 405, or a 404 that is not about the model.
            if path != TOKENIZE and (reply.status in (403, 405) or b'"Not Found"' in answer[:32]):
                self._refused_to_render[replica] = replica.outages
                _log.warning("%s needs --enable-scale-out to score %s", replica.url, prompt.path)
            reply.raise_for_status()
            found = msgspec.json.decode(answer, type=_Tokens)
        except (ClientError, TimeoutError, ValueError, RecursionError):
            return None
        return found.tokens or found.token_ids

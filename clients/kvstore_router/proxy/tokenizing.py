"""Gets a prompt's tokens from a replica, so that they are exactly those that it will compute."""

import logging
import re
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from aiohttp import ClientError, ClientSession, ClientTimeout
from numpy.typing import NDArray

from kvstore_router.proxy.catalog import credentials
from kvstore_router.proxy.prompt import TOKENIZE, Prompt
from kvstore_router.proxy.replica import Replica

TOKENIZE_S = 2.0
# /tokenize answers with the first name, and the render endpoints with the second.
_TOKENS_FIELD = re.compile(rb'"(?:tokens|token_ids)": ?\[')
_log = logging.getLogger("kvstore.route")

TokenIds = list[int] | NDArray[np.uint32]


class Tokenizer:
    """Asks the idlest replica that can tokenize a request."""

    def __init__(self, session: ClientSession) -> None:
        self._session = session
        # The replica's count of outages when it refused. After a restart it may have the flag.
        self._refused_to_render: WeakKeyDictionary[Replica, int] = WeakKeyDictionary()

    async def tokenize(
        self, prompt: Prompt, replicas: Sequence[Replica], headers: Mapping[str, str]
    ) -> TokenIds:
        """Returns no tokens if they cannot be had."""
        if prompt.token_ids or not (call := prompt.to_tokenize()):
            return prompt.token_ids or []
        path, body = call
        if path != TOKENIZE:
            replicas = [one for one in replicas if self._refused_to_render.get(one) != one.outages]
        if not replicas:
            return []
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
            return _token_ids_in(answer)
        except (ClientError, TimeoutError, ValueError):
            return []


def _token_ids_in(answer: bytes) -> NDArray[np.uint32]:
    """A Python int for each token of a long prompt would cost a third of the time to route it."""
    if not (found := _TOKENS_FIELD.search(answer)):
        raise ValueError("the answer has no tokens")
    numbers = answer[found.end() : answer.index(b"]", found.end())]
    return np.fromstring(numbers, np.uint32, sep=",")

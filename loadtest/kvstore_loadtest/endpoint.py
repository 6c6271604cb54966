"""Calls to an OpenAI-compatible server, for Locust's users, the reload report and `verify`."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import requests
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kvstore.base.malformed import MALFORMED

MAX_PROMPT_TOKENS = 1 << 20
_CONNECT_S, _SILENCE_S = 10.0, 600.0
_SHOWN_BYTES = 300
_TOP_LOGPROBS = 5
# Past the special tokens, and within any real vocabulary.
_TOKEN_IDS = (1000, 20_000)


class EndpointError(Exception):
    pass


@dataclass(frozen=True)
class Answer:
    text: str
    first_token_s: float
    # Between the stream's events, which carry one token each unless the server speculates.
    gaps_s: list[float]
    seconds: float
    tokens: int
    # Both are 0 if the server does not say.
    prompt_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Greedy:
    """An answer at temperature 0, as the likeliest tokens at each of its positions."""

    top_logprobs: list[dict[str, float]]
    kv_transfer_params: dict[str, Any]
    cached_tokens: int


def token_ids(count: int, *seed: int) -> list[int]:
    tokens: list[int] = np.random.default_rng(seed).integers(*_TOKEN_IDS, count).tolist()
    return tokens


def parse_url(text: str) -> str:
    parts = urlsplit(url := text.strip())
    if "@" in parts.netloc:
        raise ValueError("a URL is shown in reports, so put its secret in OPENAI_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{text!r} is not a URL like http://127.0.0.1:8000")
    return url.rstrip("/").removesuffix("/v1").removesuffix("/metrics")


class Endpoint:
    """For one caller at a time."""

    def __init__(self, url: str, sends_key: bool = True) -> None:
        self.url = parse_url(url)
        self._session = requests.Session()
        # A proxy from the environment would not find our own servers.
        self._session.trust_env = urlsplit(self.url).hostname != "127.0.0.1"
        self._session.headers["Accept-Encoding"] = "identity"
        if sends_key and (key := os.environ.get("OPENAI_API_KEY", "").strip()):
            self._session.headers["Authorization"] = f"Bearer {key}"

    def close(self) -> None:
        self._session.close()

    def models(self) -> list[dict[str, Any]]:
        with self._call("/v1/models") as response:
            if not (models := [each for each in response.json()["data"] if each["id"]]):
                raise ValueError("it lists no model")
            return models

    def version(self) -> str:
        with self._call("/version") as response:
            return str(response.json()["version"])

    def metrics(self) -> list[Sample]:
        with self._call("/metrics") as response:
            families = text_string_to_metric_families(response.content.decode(errors="replace"))
            return [sample for family in families for sample in family.samples]

    def generate(self, **body: object) -> Answer:
        """Of `messages` or of a `prompt`."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        texts: list[str] = []
        times: list[float] = []
        usage: dict[str, Any] = {}
        finished = False
        started = time.perf_counter()
        with self._call(path, body) as response:
            for event in _events(response):
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    finished |= bool(choice.get("finish_reason"))
                    if (text := _text_of(choice)) is not None:
                        texts.append(text)
                        times.append(time.perf_counter())
            if not finished:
                raise ValueError("the stream ended before the answer did")
            ended = time.perf_counter()
            return Answer(
                text="".join(texts),
                first_token_s=(times[0] if times else ended) - started,
                gaps_s=np.diff(times).tolist(),
                seconds=ended - started,
                tokens=int(usage.get("completion_tokens") or len(times)),
                prompt_tokens=int(usage.get("prompt_tokens") or 0),
                cached_tokens=_cached_tokens(usage),
            )

    def greedy(self, model: str, prompt: list[int], tokens: int, salt: str | None) -> Greedy:
        body = {"model": model, "prompt": prompt, "max_tokens": tokens, "cache_salt": salt}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": _TOP_LOGPROBS}
        with self._call("/v1/completions", body | {"return_tokens_as_token_ids": True}) as response:
            answer = response.json()
            tops = answer["choices"][0]["logprobs"]["top_logprobs"]
            if len(tops) != tokens or not all(tops):
                raise ValueError("it lacks log probabilities")
            return Greedy(
                [{token: float(value) for token, value in top.items()} for top in tops],
                dict(answer.get("kv_transfer_params") or {}),
                _cached_tokens(answer["usage"]),
            )

    @contextmanager
    def _call(self, path: str, body: Any = None) -> Iterator[requests.Response]:
        """Also answers for what the caller makes of the response."""
        url, timeout = self.url + path, (_CONNECT_S, _SILENCE_S)
        try:
            with self._session.request(
                "POST" if body else "GET", url, json=body, stream=True, timeout=timeout
            ) as response:
                if response.status_code != 200:
                    said = next(response.iter_content(_SHOWN_BYTES), b"")
                    raise EndpointError(f"{url} answered {response.status_code}: {said!r}")
                yield response
        except MALFORMED as error:
            raise EndpointError(f"{url} gave no proper answer: {error!r:.300}") from None
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__:  # the outer ones name objects, so no two would read alike
                cause = cause.__context__
            raise EndpointError(f"{url} failed: {cause}") from None


def _cached_tokens(usage: dict[str, Any]) -> int:
    return int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def _events(response: requests.Response) -> Iterator[dict[str, Any]]:
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            if error := (event := json.loads(data)).get("error"):
                raise ValueError(error)
            yield event


def _text_of(choice: dict[str, Any]) -> str | None:
    """None for an event without a token, like the one that opens a chat with its role."""
    if (delta := choice.get("delta")) is None:
        return str(choice["text"]) if choice["text"] or not choice.get("finish_reason") else None
    return delta.get("content") or delta.get("reasoning") or delta.get("reasoning_content") or None

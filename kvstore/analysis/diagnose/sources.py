"""Reads a window of metrics from the exporters' endpoints, or from a Prometheus server."""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote, urlencode

import urllib3
from prometheus_client.parser import text_string_to_metric_families
from urllib3.util import Url

from kvstore.analysis.diagnose import names, sglang
from kvstore.analysis.diagnose.gpu import GPU_METRICS
from kvstore.analysis.diagnose.series import Series, Target, Window
from kvstore.base.malformed import MALFORMED

METRICS = [*names.METRICS, *sglang.METRICS, *GPU_METRICS]
MAX_ENDPOINTS = 256
MAX_SCRAPED_S = 3600
MAX_QUERIED_S = 31 * 86_400
_EXPORTERS = "vLLM, SGLang, DCGM or a shard"
_STEPS = 60
_LEAST_STEP_S = 0.25
_SCRAPE = {"timeout_s": 10, "most_bytes": 32 << 20}
_QUERY = {"timeout_s": 120, "most_bytes": 256 << 20}
# The parser is slow, and most of a page is buckets that nothing here reads.
_WANTED_LINE = re.compile(rf"^[ \t]*(?:{'|'.join(METRICS)})[{{ \t].*", re.MULTILINE)
_RETRIES = urllib3.Retry(total=None, connect=0, read=0, other=0, redirect=2)


class SourceError(Exception):
    """Tells `kvstore diagnose` that a source gave no metrics. Its message holds no password."""


class Scraper:
    """Builds a `Window` by polling metrics endpoints, for `kvstore diagnose` without Prometheus."""

    def __init__(self, urls: Sequence[str]) -> None:
        if len(urls) > MAX_ENDPOINTS:
            raise SourceError(
                f"{len(urls)} endpoints are over the limit of {MAX_ENDPOINTS}: use --prometheus"
            )
        self._urls = {_target_of(url): url for url in map(_metrics_url, urls)}
        self._series: dict[object, Series] = {}
        self._scrapes = 0
        self._failures: Counter[Target] = Counter()
        self._last_failure: dict[Target, str] = {}

    def watch(self, window_s: float) -> Window:
        _check_window(window_s, MAX_SCRAPED_S, "endpoints")
        self.scrape()
        if not self._series:
            raise SourceError("\n".join(self._last_failure.values()))
        ends_at = time.monotonic() + window_s
        while (left_s := ends_at - time.monotonic()) > 0:
            time.sleep(min(left_s, _step_s(window_s)))
            self.scrape()
        return self.window()

    def scrape(self) -> None:
        self._scrapes += 1
        with ThreadPoolExecutor(MAX_ENDPOINTS) as threads:
            list(threads.map(self._scrape, self._urls))

    def window(self) -> Window:
        notes = [
            f"{self._last_failure[target]} ({count} of {self._scrapes} scrapes)"
            for target, count in self._failures.items()
        ]
        return Window(list(self._series.values()), notes)

    def _scrape(self, target: Target) -> None:
        try:
            samples = _read_page(self._urls[target])
        except SourceError as error:
            self._failures[target] += 1
            self._last_failure[target] = str(error)
            return
        now = time.monotonic()
        for name, labels, value, *_ in samples:
            if _is_possible(value):
                key = target, name, frozenset(labels.items())
                self._series.setdefault(key, Series(target, name, labels, {})).points[now] = value


def query_prometheus(text: str, window_s: float, token: str | None = None) -> Window:
    _check_window(window_s, MAX_QUERIED_S, "Prometheus")
    url = _parse_url(text)
    step_ms = math.ceil(_step_s(window_s) * 1000)
    window_ms = math.ceil(window_s * 1000 / step_ms) * step_ms  # so that the last step is now

    def ask(call: str, **fields: object) -> Any:
        path = f"{(url.path or '').rstrip('/').removesuffix('/api/v1')}/api/v1/{call}"
        reply = json.loads(_get(url._replace(path=path, query=urlencode(fields)), token, **_QUERY))
        notes.extend(f"Prometheus warns: {warning}" for warning in reply.get("warnings", ()))
        return reply["data"]["result"]

    notes: list[str] = []
    try:
        now = float(ask("query", query="time()")[0])  # its clock, which may not be ours
        # `up` has just the labels that Prometheus adds to a target's series.
        ups = ask("query", query=f"last_over_time(up[{window_ms + step_ms}ms])", time=now)
        added = {_job_and_instance(labels): labels for labels in map(_labels, ups)}
        # A bare selector would repeat an old sample at each step, which reads as idleness.
        query = f'last_over_time({{__name__=~"{"|".join(METRICS)}"}}[{step_ms}ms])'
        start = now - window_ms / 1000
        found = ask("query_range", query=query, start=start, end=now, step=step_ms / 1000)
        series = [
            _as_exported(_labels(each), added.get(_job_and_instance(_labels(each))), points)
            for each in found
            if (points := _possible_points(each["values"]))
        ]
    except MALFORMED:
        raise SourceError(f"{_shown(url)} does not answer as Prometheus's API does") from None
    if not series:
        raise SourceError(
            f"{_shown(url)} has no metric of {_EXPORTERS} from the last {window_s:g} s"
        )
    return Window(series, notes)


def _labels(found: Any) -> dict[str, str]:
    return {name: str(value) for name, value in found["metric"].items()}


def _job_and_instance(labels: dict[str, str]) -> tuple[str, str]:
    return labels.get("job", ""), labels.get("instance", "")


def _possible_points(values: Iterable[tuple[float, str]]) -> dict[float, float]:
    return {float(at): float(value) for at, value in values if _is_possible(float(value))}


def _is_possible(value: float) -> bool:
    """No metric that we read can be negative, and such a sample could cancel out the real ones."""
    return 0 <= value < math.inf


def _as_exported(
    labels: dict[str, str], added: dict[str, str] | None, points: dict[float, float]
) -> Series:
    """Or the pod of DCGM's exporter would pass for the owner of each free GPU."""
    own = {name: value for name, value in labels.items() if value != (added or {}).get(name)}
    own |= {name: labels[name] for name in ("namespace", "model_name") if name in labels}
    own |= {n.removeprefix("exported_"): v for n, v in labels.items() if n.startswith("exported_")}
    job, instance = _job_and_instance(labels)
    namespace, pod = ((added or labels).get(name, "") for name in ("namespace", "pod"))
    name = f"{namespace}/{pod}".lstrip("/") if pod else instance
    return Series(Target(name, instance, f"{namespace}/{job}"), labels["__name__"], own, points)


def _read_page(url: Url) -> list[Any]:
    page = _get(url, None, **_SCRAPE).decode("utf-8-sig", errors="replace")
    try:
        families = text_string_to_metric_families("\n".join(_WANTED_LINE.findall(page)))
        samples = [sample for family in families for sample in family.samples]
    except MALFORMED as error:
        raise SourceError(f"{_shown(url)} is not in Prometheus's format: {error!r:.200}") from None
    if not samples:
        raise SourceError(
            f"{_shown(url)} has no metric of {_EXPORTERS}. "
            "If it is a Prometheus server, name it with --prometheus"
        )
    return samples


def _get(url: Url, token: str | None, timeout_s: int, most_bytes: int) -> bytes:
    headers = urllib3.make_headers(basic_auth=url.auth and unquote(url.auth))
    if token:
        if not (token.isascii() and token.isprintable()):
            raise SourceError("the bearer token must be one line of ASCII")
        headers["authorization"] = f"Bearer {token}"
    give_up_at, body = time.monotonic() + timeout_s, bytearray()
    try:
        with (
            urllib3.PoolManager(timeout=timeout_s, retries=_RETRIES, headers=headers) as http,
            http.request("GET", url._replace(auth=None).url, preload_content=False) as response,
        ):
            while chunk := response.read1(1 << 20):
                body += chunk
                if len(body) > most_bytes or time.monotonic() > give_up_at:
                    raise SourceError(
                        f"{_shown(url)} is over the limit of {most_bytes >> 20} MiB "
                        f"or {timeout_s} s for an answer"
                    )
    except urllib3.exceptions.HTTPError as error:
        cause = getattr(error, "reason", error)
        raise SourceError(
            f"{_shown(url)} gives no answer in HTTP: {cause.__cause__ or cause!r:.200}"
        ) from None
    if response.status != 200:
        said = body[:200].decode(errors="replace").strip()
        raise SourceError(f"{_shown(url)} answers {response.status}: {said!r}")
    return bytes(body)


def _parse_url(text: str) -> Url:
    text = text.strip()
    try:
        url = urllib3.util.parse_url(text if "://" in text else f"http://{text}")
    except ValueError:
        url = Url()
    if url.scheme not in ("http", "https") or not url.host:
        shown = text.rpartition("@")[2]
        raise SourceError(f"{shown!r} is not HOST:PORT or a URL such as http://127.0.0.1:8000")
    return url


def _metrics_url(text: str) -> Url:
    url = _parse_url(text)
    # OpenAI's clients are given the URL with /v1, so that is what people have at hand.
    return url._replace(path="/metrics") if (url.path or "").strip("/") in ("", "v1") else url


def _target_of(url: Url) -> Target:
    name = f"{url.netloc}{url.request_uri.removesuffix('/metrics')}"
    return Target(name, url.netloc or "")


def _shown(url: Url) -> str:
    return url._replace(auth=None, query=None).url


def _step_s(window_s: float) -> float:
    return max(window_s / _STEPS, _LEAST_STEP_S)


def _check_window(window_s: float, most_s: int, source: str) -> None:
    if window_s > most_s:
        raise SourceError(f"a window of {window_s:g} s is over the {most_s} s allowed for {source}")

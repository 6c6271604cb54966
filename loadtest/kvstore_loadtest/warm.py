"""`kvstore warm`: has vLLM servers compute documents, which their connectors then store."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from kvstore.analysis.trace.lines import MAX_LINE_BYTES, numbered_lines, parse_object
from kvstore.base.printable import printable
from kvstore_loadtest.endpoint import Endpoint, EndpointError

_REQUESTS_PER_SERVER = 4
# Without --pin, a pin this short still makes a replica store what its own cache would keep.
_BRIEF_PIN_S = 1.0
_CONFIRM_S, _POLL_S = 30.0, 0.2
_PIN_COUNTERS = ("pins", "pinned_tokens", "unpinned_tokens")
_PROMPT_FIELDS = ("prompt", "messages", "tools", "chat_template_kwargs", "model", "cache_salt")


class Document(NamedTuple):
    source: str
    body: dict[str, Any]


class Terms(NamedTuple):
    model: str | None
    salt: str | None
    pin_s: float | None


@dataclass(frozen=True)
class Report:
    documents: int
    prompt_tokens: int
    # Both are None without a pin, or if a server's metrics do not show the connector.
    pinned_tokens: int | None
    unpinned_tokens: int | None
    failures: list[str]


def read_documents(path: Path, as_chat: bool) -> list[Document]:
    if path.name.lower().removesuffix(".gz").endswith(".jsonl"):
        documents = [_request(f"{path}, line {n}", line) for n, line in numbered_lines(path)]
    else:
        if path.stat().st_size > MAX_LINE_BYTES:
            raise ValueError(f"{path} is over the limit of {MAX_LINE_BYTES >> 20} MiB")
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text") from None
        # Many chat templates refuse a conversation without a user.
        messages = [{"role": "system", "content": text}, {"role": "user", "content": "."}]
        body = {"messages": messages} if as_chat else {"prompt": text}
        documents = [Document(str(path), body)] if text.strip() else []
    if not documents:
        raise ValueError(f"{path} is empty")
    return documents


def warm(
    documents: Sequence[Document], urls: Sequence[str], terms: Terms, step: Callable[[str], None]
) -> Report:
    with closing(Endpoint(urls[0])) as endpoint:
        model = terms.model or endpoint.models()[0]["id"]
    before = _pin_counts(urls)

    def compute(number: int) -> int | str:
        source, body = documents[number]
        step(f"Computing {printable(source)}")
        body = {"model": model, "cache_salt": terms.salt} | body
        hints = {"kvstore_retain_s": terms.pin_s or _BRIEF_PIN_S}
        try:
            with closing(Endpoint(urls[number % len(urls)])) as endpoint:
                return endpoint.generate(
                    **body, max_tokens=1, kv_transfer_params=hints
                ).prompt_tokens
        except EndpointError as error:
            return f"{source}: {error}"

    with ThreadPoolExecutor(_REQUESTS_PER_SERVER * len(urls)) as threads:
        results = list(threads.map(compute, range(len(documents))))
    tokens = [each for each in results if isinstance(each, int)]
    step("Waiting for the tier to have them")
    pinned, unpinned = _await_pins(urls, before, len(tokens))
    if not terms.pin_s:
        pinned = unpinned = None
    failures = [each for each in results if isinstance(each, str)]
    return Report(len(tokens), sum(tokens), pinned, unpinned, failures)


def print_report(report: Report) -> None:
    lines = [
        *report.failures,
        f"Computed {report.documents:,} documents of {report.prompt_tokens:,} tokens.",
    ]
    if report.pinned_tokens is not None:
        lines.append(f"Pinned {report.pinned_tokens:,} tokens, and not {report.unpinned_tokens:,}.")
    Console(markup=False, soft_wrap=True).print(*map(printable, lines), sep="\n")


def _request(source: str, line: str) -> Document:
    try:
        fields = parse_object(line)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if not (fields.get("prompt") or fields.get("messages")):
        raise ValueError(f"{source}: expected an object with a prompt or messages")
    return Document(source, {name: fields[name] for name in _PROMPT_FIELDS if name in fields})


def _pin_counts(urls: Sequence[str]) -> list[int] | None:
    """Returns the sums of `_PIN_COUNTERS`, or None if a server has none, as a router has not."""
    totals = dict.fromkeys((f"vllm:kvstore_{name}_total" for name in _PIN_COUNTERS), 0)
    for url in set(urls):
        samples = []
        with suppress(EndpointError), closing(Endpoint(url)) as endpoint:
            samples = [sample for sample in endpoint.metrics() if sample.name in totals]
        if not samples:
            return None
        for sample in samples:
            totals[sample.name] += int(sample.value)
    return list(totals.values())


def _await_pins(
    urls: Sequence[str], before: list[int] | None, documents: int
) -> tuple[int | None, int | None]:
    """A connector pins a prefix just after it has answered."""
    give_up_at = time.monotonic() + _CONFIRM_S
    while before and (after := _pin_counts(urls)):
        pins, pinned, unpinned = (late - early for late, early in zip(after, before, strict=True))
        if pins >= documents:
            return pinned, unpinned
        if time.monotonic() > give_up_at:
            raise EndpointError(f"only {pins} of {documents} documents were stored: see vLLM's log")
        time.sleep(_POLL_S)
    return None, None

"""What `diagnose` and `loadtest` read from other programs. Nothing here is dialled."""

import io
from contextlib import nullcontext, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

from fuzz.draw import DEEP, as_json
from kvstore.analysis.diagnose import report, sources
from kvstore.analysis.diagnose.sources import METRICS
from kvstore_loadtest.endpoint import Endpoint, EndpointError

NOWHERE = "http://nowhere.invalid"
LABELS = {"model_name": "m", "engine": "0", "gpu": "0", "source": "local_compute", "pod": "p"}


def diagnoses(read_window, get):
    with patch.object(sources, "_get", get), redirect_stdout(io.StringIO()) as shown:
        try:
            window = read_window()
        except sources.SourceError:
            return False
        report.print_report(report.diagnose(window))
    assert "\x1b" not in shown.getvalue()
    return bool(window.series)


def fuzz_scraped_metrics(draw):
    def page(*_, **__):
        inside = ",".join(f'{name}="{value}"' for name, value in LABELS.items())
        odd = draw.some(lambda: f'{draw.pick(*METRICS)}{{pod="{draw.text()}"}} {draw.real()}', 2)
        values = (draw.pick(*[draw.below(3)] * 14, draw.number(), draw.real()) for _ in METRICS)
        lines = [f"{name}{{{inside}}} {value}" for name, value in zip(METRICS, values, strict=True)]
        return draw.mangle("\n".join(lines + odd).encode())

    def scrape_twice():
        (scraper := sources.Scraper([NOWHERE])).scrape()
        scraper.scrape()
        return scraper.window()

    return diagnoses(scrape_twice, page)


def fuzz_prometheus_reply(draw):
    target = {"job": "j", "instance": "i"}
    series = [
        {"metric": {"__name__": draw.pick(*METRICS), **target, **LABELS}}
        | {"values": [[1, "1"], [draw.pick(*[2] * 7, DEEP), str(draw.real())]]}
        for _ in range(1 + draw.below(2))
    ]
    results = iter([[9, "9"], [{"metric": target}], series])
    return diagnoses(
        lambda: sources.query_prometheus(NOWHERE, 60),
        lambda *_, **__: as_json(draw, {"data": {"result": next(results)}}),
    )


def fuzz_completion_stream(draw):
    usage = {"completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": draw.pick(1, DEEP)}}
    events = [
        {"choices": [draw.pick({"text": "a"}, {"delta": {"content": "a"}})]},
        {"choices": [{"text": "", "finish_reason": "length"}], "usage": usage},
    ]
    lines = [b"data: " + as_json(draw, event) for event in events]
    response = SimpleNamespace(status_code=200, iter_lines=lambda chunk_size: lines)
    endpoint = Endpoint(NOWHERE)
    with patch.object(endpoint._session, "request", lambda *_, **__: nullcontext(response)):
        try:
            return isinstance(endpoint.generate(prompt="a").text, str)
        except EndpointError:
            return False

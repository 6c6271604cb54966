"""A `vllm serve` process on loopback, and the calls that the demo, benchmark and tests make."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import IO, Any

from prometheus_client.parser import text_string_to_metric_families

from kvstore.local import LocalError, child_process

MODEL_NAME = "model"
_VLLM = ("-m", "vllm.entrypoints.cli.main")
_START_S = 900.0
_REQUEST_S = 600.0
_LOG_BYTES = 4000
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # vLLM's default without a connector. With one, it would compute on another number of cores.
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "1",
}


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    text: str
    first_token_s: float
    # From vLLM's own prefix cache and from the tier together.
    cached_tokens: int


def connector_flags(address: str, *, own_cache: bool = False, **settings: object) -> list[str]:
    config = {
        "kv_connector": "KVStoreConnector",
        "kv_connector_module_path": "kvstore_vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"address": address, **settings},
    }
    caching = "--enable-prefix-caching" if own_cache else "--no-enable-prefix-caching"
    return [caching, "--kv-transfer-config", json.dumps(config)]


@contextmanager
def vllm_server(model: str, flags: Sequence[str], **environment: str) -> Iterator["Server"]:
    """Yields at once, so that several start side by side. The first call waits for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", *_VLLM, "serve", model]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", MODEL_NAME]
    command += ["--enable-prompt-tokens-details", *flags]
    with (
        tempfile.TemporaryFile("a+b") as log,
        child_process(
            command,
            orphan_signal=signal.SIGTERM,  # which lets it stop its own children
            env=_ENVIRONMENT | os.environ | environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Server(port, process, log)
        finally:
            process.terminate()  # vLLM removes its shared memory on the way out
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Api:
    """The calls that vLLM answers, and so does a proxy in front of it."""

    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self._port = port

    def wait_until_ready(self) -> None:
        pass

    def post(self, path: str, **body: object) -> bytes:
        self.wait_until_ready()
        with self._request(path, body) as response:
            return response.read()

    def complete(self, prompt: list[int], max_tokens: int = 1, **more: object) -> Completion:
        """Greedy."""
        self.wait_until_ready()
        body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"return_token_ids": True, **more}
        started = time.perf_counter()
        with self._request("/v1/completions", body) as response:
            events = [
                (time.perf_counter(), json.loads(line.removeprefix(b"data: ")))
                for line in response
                if line.startswith(b"data: {")
            ]
        if not events or not (usage := events[-1][1].get("usage")):
            raise self._failure(f"a request to vLLM failed: {events[-1:]}")
        choices = [choice for _, event in events for choice in event["choices"]]
        return Completion(
            tokens=[token for choice in choices for token in choice["token_ids"]],
            text="".join(choice["text"] for choice in choices),
            first_token_s=events[0][0] - started,
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        )

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series of `name` that have these labels."""
        self.wait_until_ready()
        with self._request("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        if not values:
            raise self._failure(f"vLLM has no metric {name} with {labels}")
        return sum(values)

    @contextmanager
    def _request(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=_REQUEST_S)) as connection:
            if body is None:
                connection.request("GET", path)
            else:
                headers = {"Content-Type": "application/json"}
                connection.request("POST", path, json.dumps(body), headers)
            if (response := connection.getresponse()).status != 200:
                raise self._failure(f"vLLM answered {response.status}: {response.read()!r}")
            yield response

    def _failure(self, what: str) -> LocalError:
        return LocalError(what)


class Server(Api):
    def __init__(self, port: int, process: "subprocess.Popen[str]", log: IO[bytes]) -> None:
        super().__init__(port)
        self.process = process
        self._log = log
        self._ready = False

    def log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def wait_until_ready(self) -> None:
        give_up_at = time.monotonic() + _START_S
        while not self._ready:
            if self.process.poll() is not None or time.monotonic() > give_up_at:
                raise self._failure("vLLM did not start")
            try:
                with self._request("/health"):
                    self._ready = True
            except OSError:
                time.sleep(0.25)

    def _failure(self, what: str) -> LocalError:
        # The first error is the cause, and each of vLLM's processes adds a traceback after it.
        log = self.log()
        cause = re.search(r"ERROR .*\w(Error|Exception)(: .*|\n)", log)
        shown = log[: cause.end() if cause else None][-_LOG_BYTES:]
        return LocalError(f"{what}. From its log:\n{shown}")

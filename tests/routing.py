"""Stand-ins for vLLM servers that stop where a test says, and the proxy on a thread."""

import asyncio
import json
import queue
import select
import socket
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from socketserver import TCPServer

from prometheus_client.parser import text_string_to_metric_families

import kvstore
from kvstore.wire.address import Address
from kvstore_router.proxy import catalog, paths, replica, scoring, tokenizing
from kvstore_router.proxy.server import serve
from support import KIB, put

WHOLE_ANSWER = b"data: first\n\ndata: [DONE]\n\n"
EARLY_EVENTS = b"event: response.created\ndata: {}\n\nevent: response.in_progress\ndata: {}\n\n"
FIRST_EVENT = b"event: response.output_text.delta\n"
SYSTEM = "You are a careful assistant. " * 140
_models = count()


def tokenize(body):
    text = body.get("prompt") or body.get("input")
    text = text or "".join(str(message["content"]) for message in body["messages"])
    return list(text.encode(errors="replace"))


class FakeVllm(ThreadingHTTPServer):
    """An answer waits at each step in `holds`: "queued", and "decoding" after its first token."""

    request_queue_size = 128

    def __init__(self, name, port=0, host="127.0.0.1"):
        super().__init__((host, port), _Handler)
        self.name, self.url = name, f"http://{host}:{self.server_port}"
        self.model, self.aliases, self.adapters, self.responses = "model", [], [], []
        self.key, self.asleep, self.renders, self.passed_on = None, False, True, []
        self.answer = {"kv_transfer_params": {"do_remote_prefill": True}}
        self.holds, self.status, self.padding = set(), 200, ""
        self.requests, self.tokenized, self.hang_ups = [], [], []
        self.connections, self.sessions = [], []
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def close(self):
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def server_bind(self):
        """HTTPServer's would ask DNS for the name of the address."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    def get_request(self):
        connection, peer = super().get_request()
        self.connections.append(connection)
        return connection, peer

    def handle_error(self, *_):
        """A connection was cut, as it is meant to be."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        vllm = self.server
        self._pass("probe")
        if self.path == "/metrics":
            labels = f'engine="0",model_name="{vllm.model}",replica={json.dumps(vllm.name)}'
            self._reply(f"vllm:kvstore_replica_info{{{labels}}} 1.0\n")
        elif self.path in ("/health", "/is_sleeping"):
            self._reply(json.dumps({"is_sleeping": vllm.asleep}))
        elif vllm.key and self.headers["Authorization"] != f"Bearer {vllm.key}":
            self._reply("{}", 401)
        elif self.path == "/v1/models":
            cards = [{"id": name, "parent": None} for name in (vllm.model, *vllm.aliases)]
            cards += [{"id": name, "parent": vllm.model} for name in vllm.adapters]
            self._reply(json.dumps({"data": cards}))
        elif self.path.startswith("/v1/responses/"):
            self._reply("{}", 200 if self.path.split("/")[3] in vllm.responses else 404)
        else:
            self._echo(b"")

    def do_POST(self):
        vllm, raw = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/tokenize" or self.path.endswith("/render"):
            self._tokenize(json.loads(raw))
            return
        if self.path not in paths.SCORED:
            self._echo(raw)
            return
        body = json.loads(raw)
        vllm.requests.append((body, self.headers["Authorization"]))
        vllm.sessions.append(self.headers["X-Session-ID"])
        served = (vllm.model, *vllm.aliases, *vllm.adapters)
        if isinstance(body.get("model"), str) and body["model"] not in served:
            self._reply("{}", 404)
        elif vllm.status != 200 or not body.get("stream"):
            self._pass("queued")
            self._reply(json.dumps(vllm.answer, separators=",:") + vllm.padding, vllm.status)
        else:
            self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
            if self.path == paths.RESPONSES:
                self._chunk(EARLY_EVENTS)
            self._pass("queued")
            self._chunk(FIRST_EVENT * (self.path == paths.RESPONSES) + b"data: first\n\n")
            self._pass("decoding")
            self._chunk(b"data: [DONE]\n\n")
            self._chunk(b"")

    def _tokenize(self, body):
        self.server.tokenized.append((body, self.headers["Authorization"]))
        field = "tokens" if self.path == "/tokenize" else "token_ids"
        allowed = self.path == "/tokenize" or self.server.renders
        self._reply(json.dumps({field: tokenize(body)} if allowed else {}), 200 if allowed else 403)

    def _echo(self, raw):
        self.server.passed_on.append((self.command, self.path, raw))
        self._reply("{}")

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _pass(self, step):
        while step in self.server.holds or (step == "queued" and self.server.asleep):
            if select.select([self.connection], [], [], 0.005)[0]:
                self.server.hang_ups.append(step)
                raise ConnectionError

    def _reply(self, text, status=200):
        self._head(status, {"Content-Type": "application/json", "Content-Length": len(text)})
        self.wfile.write(text.encode())

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"X-From": self.server.name}).items():
            self.send_header(name, value)
        self.end_headers()


class Caller:
    def __init__(self, port, stack):
        self.port, self._stack = port, stack

    def connect(self):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        return self._stack.enter_context(closing(connection))

    def send(self, prompt=None, path=None, **more):
        """Returns the connection, without waiting for an answer."""
        path = path or ("/v1/chat/completions" if "messages" in more else "/v1/completions")
        body = {"model": "model", "stream": True} | ({"prompt": prompt} if prompt else {}) | more
        headers = {"Content-Type": "application/json", "Authorization": "Bearer key"}
        (connection := self.connect()).request("POST", path, json.dumps(body), headers)
        return connection

    def who_answers(self, prompt=None, **more):
        reply = self.send(prompt, **more).getresponse()
        assert (reply.status, reply.read().removeprefix(EARLY_EVENTS + FIRST_EVENT)) == (
            200,
            WHOLE_ANSWER,
        )
        return reply.headers["X-From"]

    def call(self, method, path, body=None, **headers):
        with closing(self.connect()) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            reply.text = reply.read().decode()
            return reply

    def get(self, path, **headers):
        reply = self.call("GET", path, **headers)
        return reply.status, reply.text

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"kvstore_route_{name}" and labels.items() <= sample.labels.items()
        )


class Site:
    def __init__(self, stack, shard):
        self.stack = stack
        self.cache = stack.enter_context(kvstore.connect(shard.address, timeout_s=10))
        self._model = f"model {next(_models)}"
        self._space = kvstore.Namespace(self._model, "revision", "layout", block_tokens=16)

    def start_vllm(self, name, **where):
        vllm = self.stack.enter_context(closing(FakeVllm(f'{name} of "{self._model}"', **where)))
        vllm.reports = self.stack.enter_context(closing(self.cache.replica(vllm.name, self._space)))
        self.pace(vllm)
        return vllm

    def pace(self, vllm, queued_tokens=0, slowness=1):
        speeds = {"prefill_s_per_token": 0.01 * slowness, "load_s_per_token": 0.0002}
        vllm.reports.pace(**speeds, queued_tokens=queued_tokens)
        vllm.reports.flush()

    def hold(self, vllm, text, salt=None):
        vllm.reports.use(self._space.keys(list(text.encode()), salt))
        vllm.reports.flush()

    def save(self, text):
        assert put(self.cache, self._space.keys(list(text.encode())), KIB)

    def start_proxy(self, *replicas, prefillers=()):
        port = self.stack.enter_context(proxy_on_a_thread(self.cache, replicas, prefillers))
        return Caller(port, self.stack)


def be_patient(monkeypatch):
    """Only a test of a deadline is to reach it, however busy the machine."""
    monkeypatch.setattr(scoring, "SCORE_S", 20)
    monkeypatch.setattr(tokenizing, "TOKENIZE_S", 20)
    monkeypatch.setattr(catalog, "ASK_S", 20)
    monkeypatch.setattr(replica, "PROBE_S", 20)


@contextmanager
def proxy_on_a_thread(cache, replicas, prefillers=()):
    """Takes servers, or sources as text. Yields its port."""
    ready, stop = queue.Queue(), asyncio.Event()
    urls = [[getattr(one, "url", one) for one in servers] for servers in (replicas, prefillers)]
    serving = serve(cache, *urls, Address("127.0.0.1", 0), ready.put, stop)
    with closing(asyncio.new_event_loop()) as loop:
        (thread := threading.Thread(target=loop.run_until_complete, args=[serving])).start()
        try:
            yield ready.get(timeout=30).port
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()

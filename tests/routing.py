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

from prometheus_client.parser import text_string_to_metric_families

from kvstore.wire.address import Address
from kvstore_router.proxy import replica, scoring
from kvstore_router.proxy.server import serve

WHOLE_ANSWER = b"data: first\n\ndata: [DONE]\n\n"


def tokenize(body):
    text = body.get("prompt") or "".join(message["content"] for message in body["messages"])
    return list(text.encode(errors="replace"))


class FakeVllm(ThreadingHTTPServer):
    """An answer waits at each step in `holds`: "queued", and "decoding" after its first token."""

    request_queue_size = 128

    def __init__(self, name, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.name, self.url = name, f"http://127.0.0.1:{self.server_port}"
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
        self._pass("probe")
        name = json.dumps(self.server.name)
        info = f'vllm:kvstore_replica_info{{engine="0",model_name="model",replica={name}}} 1.0\n'
        self._reply(info if self.path == "/metrics" else json.dumps({"from": self.server.name}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.server.tokenized.append((body, self.headers["Authorization"]))
            self._reply(json.dumps({"tokens": tokenize(body)}))
            return
        self.server.requests.append((body, self.headers["Authorization"]))
        self.server.sessions.append(self.headers["X-Session-ID"])
        if self.server.status != 200 or not body.get("stream"):
            self._pass("queued")
            handed_on = {"kv_transfer_params": {"do_remote_prefill": True}}
            self._reply(json.dumps(handed_on) + self.server.padding, self.server.status)
            return
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for step, data in {"queued": b"data: first\n\n", "decoding": b"data: [DONE]\n\n"}.items():
            self._pass(step)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _pass(self, step):
        while step in self.server.holds:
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
        assert (reply.status, reply.read()) == (200, WHOLE_ANSWER)
        return reply.headers["X-From"]

    def get(self, path):
        with closing(self.connect()) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"kvstore_route_{name}" and labels.items() <= sample.labels.items()
        )


def be_patient(monkeypatch):
    """Only a test of a deadline is to reach it, however busy the machine."""
    monkeypatch.setattr(scoring, "SCORE_S", 20)
    monkeypatch.setattr(scoring, "TOKENIZE_S", 20)
    monkeypatch.setattr(replica, "PROBE_S", 20)


@contextmanager
def proxy_on_a_thread(cache, replicas, prefillers=()):
    """Yields its port."""
    ready, stop = queue.Queue(), asyncio.Event()
    urls = [[server.url for server in servers] for servers in (replicas, prefillers)]
    serving = serve(cache, *urls, Address("127.0.0.1", 0), ready.put, stop)
    with closing(asyncio.new_event_loop()) as loop:
        (thread := threading.Thread(target=loop.run_until_complete, args=[serving])).start()
        try:
            yield ready.get(timeout=30).port
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()

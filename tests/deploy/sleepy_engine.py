"""A pod in place of vLLM, which is not in the image. It needs only Python.

It sleeps as vLLM does with `mode=wait`: /health stays 200, begun answers end, and new requests
wait. On SIGTERM it stops listening and finishes its answers, as with `--shutdown-timeout`.
"""

import json
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKENS = 10
awake = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"is_sleeping": not awake.is_set(), "data": [{"id": "model"}]})

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if switch := {"/sleep": awake.clear, "/wake_up": awake.set}.get(self.path):
            switch()
            self.reply({})
            return
        self.start("text/event-stream")
        awake.wait()
        for _ in range(TOKENS):
            self.wfile.write(b"data: token\n\n")
            time.sleep(0.02)
        self.wfile.write(b"data: [DONE]\n\n")

    def reply(self, body):
        self.start("application/json")
        self.wfile.write(json.dumps(body).encode())

    def start(self, kind):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()


class Server(ThreadingHTTPServer):
    daemon_threads = False
    request_queue_size = 128


if __name__ == "__main__":
    awake.set()
    with Server(("", 8000), Handler) as server:
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
        server.serve_forever(0.05)
        awake.set()

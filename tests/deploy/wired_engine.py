#!/usr/bin/env python3
"""vLLM is not in the image, so this takes its arguments and connects as the connector does."""

import json
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kvstore


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if cache.transport else 503, {"data": [{"id": model}]})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(200 if asked.get("model") == model else 404, {"pod": settings["name"]})

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    model = sys.argv[2]
    transfer = json.loads(sys.argv[sys.argv.index("--kv-transfer-config") + 1])
    settings = transfer["kv_connector_extra_config"]
    with kvstore.connect(settings["address"]) as cache:
        ThreadingHTTPServer(("", 8000), Handler).serve_forever()

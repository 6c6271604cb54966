"""An OpenAI-compatible server with vLLM's counters and no model, whose KV goes to real shards."""

import json
import threading
import time
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kvstore
from support import KIB, checked_get, put

BLOCK_TOKENS, BLOCK_BYTES = 128, 16 * KIB
SPACE = kvstore.Namespace("stand-in", "1", "bytes", BLOCK_TOKENS)


@contextmanager
def stand_in_engine(shard, **settings):
    with kvstore.connect(shard, timeout_s=20) as cache, Engine(cache, **settings) as engine:
        threading.Thread(target=engine.serve_forever, args=(0.02,)).start()
        try:
            yield engine
        finally:
            engine.shutdown()


class Engine(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, cache, model="model", own_cache=False, key=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache, self.model, self.own_cache, self.key = cache, model, own_cache, key
        # Each request's body, with when it came, its answer and its cached tokens.
        self.seen = []
        # Sent in place of a stream's last events.
        self.ending = None
        self.counts, self.held, self.lock = Counter(), set(), threading.Lock()

    def prefill(self, tokens, salt):
        keys = SPACE.keys(tokens, salt=salt)
        with self.lock:
            own = len(keys) if self.own_cache and self.held.issuperset(keys) else 0
            loaded = 0 if own else checked_get(self.cache, keys, BLOCK_BYTES)
            cached = own + loaded
            saved = put(self.cache, keys, BLOCK_BYTES) - cached if cached < len(keys) else 0
            self.held.update(keys)
            by_source = 'prompt_tokens_by_source_total{{source="{}"}}'.format
            self.counts[by_source("local_compute")] += len(tokens) - cached * BLOCK_TOKENS
            self.counts[by_source("local_cache_hit")] += own * BLOCK_TOKENS
            self.counts[by_source("external_kv_transfer")] += loaded * BLOCK_TOKENS
            self.counts["kvstore_loaded_bytes_total"] += loaded * BLOCK_BYTES
            self.counts["kvstore_hit_tokens_total"] += loaded * BLOCK_TOKENS
            self.counts["kvstore_saved_tokens_total"] += saved * BLOCK_TOKENS
        return cached * BLOCK_TOKENS

    def metrics(self):
        names = [
            'prompt_tokens_by_source_total{source="local_compute"}',
            "kvstore_hit_tokens_total",
        ]
        with self.lock:
            counts = dict.fromkeys(names, 0) | self.counts
        counts[f'cache_config_info{{enable_prefix_caching="{self.own_cache}"}}'] = 1
        return "".join(f"vllm:{name} {count}\n" for name, count in counts.items())


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a load test ends in the middle of its requests
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        engine = self.server
        pages = {
            "/v1/models": json.dumps({"data": [{"id": engine.model, "max_model_len": 4096}]}),
            "/version": json.dumps({"version": f"stand-in for {engine.model}"}),
            "/metrics": engine.metrics(),
        }
        self.reply([pages.get(self.path, "")], 200 if self.path in pages else 404)

    def do_POST(self):
        engine, at = self.server, time.monotonic()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if engine.key and self.headers["Authorization"] != f"Bearer {engine.key}":
            return self.reply(["wrong key"], 401)
        words = [f" w{len(engine.seen)}"] * body["max_tokens"]
        if self.path == "/v1/chat/completions":
            text = " ".join(message["content"] for message in body["messages"])
            tokens = [zlib.crc32(word.encode()) % 50_000 for word in text.split()]
            choices = [{"delta": {"role": "assistant", "content": ""}}]
            choices += [{"delta": {"content": word}} for word in words]
        else:
            tokens, choices = body["prompt"], [{"text": word} for word in words]
        cached = engine.prefill(tokens, body.get("cache_salt"))
        engine.seen.append(body | {"at": at, "answer": "".join(words), "cached": cached})
        choices[-1]["finish_reason"] = "length"
        usage = {"prompt_tokens": len(tokens), "completion_tokens": len(words)}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        events = [json.dumps({"choices": [choice]}) for choice in choices]
        events += [json.dumps({"choices": [], "usage": usage}), "[DONE]"]
        if engine.ending is not None:
            events[1:] = engine.ending
        return self.reply(f"data: {event}\n\n" for event in events)

    def reply(self, chunks, status=200):
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in [*filter(None, map(str.encode, chunks)), b""]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

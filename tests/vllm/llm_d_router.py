"""A router that reads vLLM's sockets as llm-d's does.

With LLM_D_INDEXER it scores with llm-d's own code (see llm_d/main.go). Otherwise it follows the
rules of llm-d-router 0.10, and also refuses what that would only log or miscount.
"""

import base64
import json
import os
import subprocess
from collections import Counter, defaultdict

import msgspec
import zmq

WEIGHTS = {"GPU": 1.0, "CPU": 0.8}


def _keys(parent, tokens, page_tokens, extra_keys):
    """llm-d hashes an event's tokens and the strings among its extra keys onto its parent's key."""
    for page in range(len(tokens) // page_tokens):
        strings = [key for key in extra_keys.get(page) or () if isinstance(key, str)]
        own = tokens[page * page_tokens : (page + 1) * page_tokens]
        yield (parent := hash((parent, tuple(own), tuple(strings))))


class Rules:
    def __init__(self, page_tokens):
        self._page_tokens = page_tokens
        self._key_by_hash = {}
        self._holders = defaultdict(Counter)
        self._full_groups = {None}

    def close(self):
        self._holders.clear()

    def read(self, topic, payload):
        _, pod, model = topic.split("@")
        for event in msgspec.msgpack.decode(payload)[1]:
            if event.get("kv_cache_spec_kind") in ("full_attention", "mla_attention"):
                self._full_groups.add(event["group_idx"])
            if event["type"] == "AllBlocksCleared":
                for holders in self._holders.values():
                    del holders[pod, "GPU"], holders[pod, "CPU"]
            elif event.get("group_idx") in self._full_groups:
                if event["type"] == "BlockStored":
                    self._store(event, (pod, event["medium"]), event["lora_name"] or model)
                else:
                    self._remove(event, (pod, event["medium"]))

    def score(self, tokens, model, salt):
        scores, pods = Counter(), None
        for key in _keys(model, tokens, self._page_tokens, {0: [salt]}):
            weights = Counter()
            for pod, medium in self._holders[key]:
                weights[pod] = max(weights[pod], WEIGHTS[medium])
            pods = set(weights) if pods is None else pods & set(weights)
            scores.update({pod: weights[pod] for pod in pods})
        return scores

    def _store(self, event, holder, model):
        parent = event["parent_block_hash"]
        if parent is not None and parent not in self._key_by_hash:
            return
        extra_keys = dict(enumerate(event.get("extra_keys") or ()))
        start = model if parent is None else self._key_by_hash[parent]
        keys = _keys(start, event["token_ids"], self._page_tokens, extra_keys)
        for page_hash, key in zip(event["block_hashes"], keys, strict=True):
            self._key_by_hash[page_hash] = key
            self._holders[key][holder] += 1
            assert holder[1] == "GPU" or self._holders[key][holder] == 1, "it was stored twice"

    def _remove(self, event, holder):
        for page_hash in event["block_hashes"]:
            if key := self._key_by_hash.get(page_hash):
                self._holders[key] -= Counter([holder])
                if not self._holders[key]:
                    del self._key_by_hash[page_hash]


class Indexer:
    def __init__(self, page_tokens):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([os.environ["LLM_D_INDEXER"]], text=True, **pipes)
        self._send(blockSizeTokens=page_tokens)

    def close(self):
        self._process.communicate(timeout=20)

    def read(self, topic, payload):
        self._send(topic=topic, payload=base64.b64encode(payload).decode())

    def score(self, tokens, model, salt):
        self._send(tokens=tokens, model=model, salt=salt)
        return json.loads(self._process.stdout.readline())

    def _send(self, **line):
        print(json.dumps(line), file=self._process.stdin, flush=True)


class Router:
    def __init__(self, page_tokens):
        self.events = []
        self._index = (Indexer if "LLM_D_INDEXER" in os.environ else Rules)(page_tokens)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.SUB)
        self._socket.subscribe(b"kv@")

    def close(self):
        self._context.destroy(linger=0)
        self._index.close()

    def follow(self, endpoint):
        self._socket.connect(endpoint)

    def read(self):
        while self._socket.poll(0):
            topic, _, payload = self._socket.recv_multipart()
            self.events += [(topic.decode(), each) for each in msgspec.msgpack.decode(payload)[1]]
            self._index.read(topic.decode(), payload)

    def scores(self, tokens, model="model", salt=None):
        """By pod, in pages: one in a replica's own cache counts 1, and one in the tier 0.8."""
        self.read()
        scores = self._index.score(tokens, model, salt)
        return {pod: round(score, 3) for pod, score in scores.items()}

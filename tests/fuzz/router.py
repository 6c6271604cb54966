"""What the routers read: requests, their replicas' answers, KV events and the state file."""

import asyncio
import json
import sys
from contextlib import closing, nullcontext
from types import SimpleNamespace

import msgspec

import kvstore
from fuzz.draw import DEEP, as_file, as_json
from kvstore_router.dynamo import events, state_file
from kvstore_router.dynamo.bridge import Bridge
from kvstore_router.dynamo.worker import Worker
from kvstore_router.kv_events.audience import Audience
from kvstore_router.kv_events.messages import Changes, Report, Space
from kvstore_router.proxy.account import account_header
from kvstore_router.proxy.metrics import Metrics
from kvstore_router.proxy.paths import SCORED
from kvstore_router.proxy.prompt import Prompt
from kvstore_router.proxy.replica import Replica
from kvstore_router.proxy.scoring import Scoring

SPACE = kvstore.Namespace("m", "r", "l", 4)
PROFILE = kvstore.Profile("w", SPACE, (), 1e-4, 1e-5, 0)
WORKER = Worker("w", "ipc://unused")


def fuzz_request_body(draw):
    parts = [{"type": "text", "text": "hi"}, {"type": draw.pick("text", "image_url"), "url": "x"}]
    body = {"model": "m", "cache_salt": "s", "prompt": draw.pick("hi", [1, 2, 3, 4], [[1], [2]])}
    body["messages"] = body["input"] = [{"role": "user", "content": parts}]
    if draw.one_in(4):
        body[draw.pick("user", "chat_template_kwargs", "tools", "model", "messages")] = DEEP
    try:
        prompt = Prompt.parse(draw.pick(*SCORED), as_json(draw, body))
    except ValueError:
        return False
    tokenized = as_json(draw, {"tokens": draw.pick([1, 2, 3, 4], [1, 2, 3, 4], DEEP)})

    async def read():
        return tokenized

    def post(url, **request):
        json.loads(request["data"])
        return nullcontext(SimpleNamespace(read=read, status=200, raise_for_status=lambda: None))

    def score(token_ids, names, salt, **_):
        SPACE.keys(token_ids, salt)
        return [(kvstore.Score("w", True, 0, 0, len(token_ids), 0), PROFILE)]

    replica = Replica("http://replica.invalid")
    replica.name, replica.base_model, replica._healthy = "w", "m", True
    cache = SimpleNamespace(score_with_profiles=score)

    async def route():
        with closing(Scoring(cache, SimpleNamespace(post=post), Metrics())) as scoring:
            assert replica in (await scoring.score(prompt, [replica], {}, True)).fits
        assert isinstance(json.loads(prompt.for_answer({}, explain=True)), dict)
        return prompt.for_prefill(), prompt.for_answer({"do_remote_prefill": True}, explain=True)

    return asyncio.run(route())


def fuzz_answer_account(draw):
    account = {"engine": 3, draw.pick("new", "new", draw.text()): draw.pick(5, 5, DEEP)}
    header = account_header(as_json(draw, {"kv_transfer_params": {"kvstore_account": account}}))
    assert all(value.isascii() and value.isprintable() for value in header.values())
    return header


def fuzz_replica_metrics(draw):
    line = 'vllm:kvstore_replica_info{model_name="m",replica="w"} 1.0'
    while draw.one_in(2):
        at = draw.below(len(line) + 1)
        line = line[:at] + draw.pick(*'{}",= \\#\t', draw.text()) + line[at + draw.below(12) :]
    replica = Replica("http://replica.invalid")
    replica._read_name(f"# HELP other\n{line}\n")
    # One name that the tier refuses would fail the score of every replica.
    assert not replica.name or len(replica.name.encode()) <= 256
    return replica.name


def _bridge(draw):
    def present(keys):
        return [not draw.one_in(4) for _ in keys]

    bridge = Bridge(SimpleNamespace(present=present), [WORKER], None)
    bridge._pages._most_pages = 8
    bridge._publishers[WORKER] = SimpleNamespace(publish=lambda batch: events.encode(batch, 0))
    bridge._match_workers([PROFILE])
    return bridge


def _poll_and_restate(bridge):
    for tier in bridge._tiers.values():
        asyncio.run(bridge._poll(tier, list(bridge._pages.by_hash.values())))
    for event in msgspec.msgpack.decode(events.encode(bridge._state(WORKER, "replay"), 0))[1][1:]:
        msgspec.convert(event, events.Stored)


def as_msgpack(draw, document):
    try:
        packed = msgspec.msgpack.encode(draw.vary(document, 64))
    except (OverflowError, UnicodeEncodeError):
        packed = msgspec.msgpack.encode(document)
    # In place of a string: a time, another extension, a map with a map for a key, deep nesting.
    odd = draw.pick(b"\xc7\x0c\xff" + draw.take(12), b"\xd4\1\0", b"\x81\x80\0", b"\x81\x90\0")
    odd = draw.pick(odd, b"\x91" * (sys.getrecursionlimit() - draw.below(256)) + b"\0")
    return draw.mangle(packed.replace(b"\xa6" + DEEP.encode(), odd), 8)


def extra_keys(draw):
    return draw.pick(None, None, None, ["salt"], [["digest", draw.below(3)]], [DEEP])


def fuzz_kv_events(draw):
    def event():
        hashes, size = draw.some(lambda: draw.below(12), 3), draw.pick(2, 2, 2, 1, 3, 4)
        return {
            "type": draw.pick(*[events.STORED] * 4, events.REMOVED, events.CLEARED),
            "block_hashes": hashes,
            "parent_block_hash": draw.pick(None, draw.below(12)),
            "token_ids": [7] * size * len(hashes),
            "block_size": size,
            "medium": draw.pick("GPU", None, "CPU"),
            "lora_name": draw.pick(None, None, "adapter"),
            "extra_keys": [extra_keys(draw) for _ in hashes],
        }

    bridge = _bridge(draw)
    for _ in range(1 + draw.below(3)):
        bridge._on_batch(WORKER, as_msgpack(draw, [1.0, draw.some(event, 3), 0]))
        _poll_and_restate(bridge)
    pages = list(bridge._pages.by_hash.values())
    state_file.save(path := as_file(b""), pages)
    state_file.load(path, (again := _bridge(draw))._pages)
    assert list(again._pages.by_hash) == [page.hash for page in pages]
    return pages


def fuzz_state_file(draw):
    records = [
        [n, n - 1 if n else None, bytes(draw.pick(8, 8, 8, draw.below(20))), extra_keys(draw), None]
        for n in range(draw.below(5))
    ]
    chunk = as_msgpack(draw, records)
    content = b"kvstore chains 1\n" + len(chunk).to_bytes(4, "little") + chunk
    bridge = _bridge(draw)
    try:
        state_file.load(as_file(draw.mangle(content, 8)), bridge._pages)
    except ValueError as error:
        if "is not a whole state file" not in str(error):
            raise
        return False
    _poll_and_restate(bridge)
    return True


def fuzz_event_report(draw):
    space = Space("digest", ("head",), 4, 2, draw.one_in(2))

    def prompt():
        blocks = 1 + draw.below(2)
        return {
            "parent": draw.pick(None, None, draw.below(12)),
            "keys": [[draw.take(16).ljust(16), 1] for _ in range(blocks)],
            "hashes": [draw.below(12) for _ in range(2 * blocks)],
            "extra_keys": [draw.pick(None, ["salt"], [["cat", 1]]) for _ in range(2 * blocks)],
            "packed_tokens": bytes(16 * blocks),
            "adapter": draw.pick(None, "adapter"),
            "checkpoint": draw.pick(None, [{"keys": [bytes(16)], "parts": ["state"]}]),
        }

    audience = Audience(space, repeat_s=1, now=0)
    (catalog := audience.catalog).pages._most_pages = 6
    for now in (0, 1, 2, 5000):
        sent = {"session": "s", "is_first": True, "space": msgspec.to_builtins(space)}
        sent |= {"loads": True, "prompts": draw.some(prompt, 3)}
        packed = as_msgpack(draw, sent) if draw.one_in(4) else msgspec.msgpack.encode(sent)
        try:
            report = msgspec.msgpack.decode(packed, type=Report)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            continue
        if report.space == space and report.is_first:
            msgspec.msgpack.decode(
                msgspec.msgpack.encode(audience.answer(report, now)), type=Changes
            )
        questions = catalog.questions(catalog.take_due(now))
        present = {piece for piece in questions.pieces() if not draw.one_in(4)}
        questions.extend(catalog.questions(catalog.parents_to_ask(questions, present)))
        catalog.settle(questions, present, now)
        audience.end_round(now)
    return catalog.pages.by_hash

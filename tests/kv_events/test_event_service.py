"""Which pages `kvstore events` announces, and how it answers reports."""

import random
import re
import subprocess
from array import array
from contextlib import ExitStack

import msgspec
import pytest
import urllib3

import kvstore
from kvstore.keys import part_keys
from kvstore.local import child_process
from kvstore_router.kv_events import catalog
from kvstore_router.kv_events.access import Access
from kvstore_router.kv_events.audience import Audience
from kvstore_router.kv_events.catalog import Catalog
from kvstore_router.kv_events.messages import PATH, Changes, CheckpointShare, Prompt, Report, Space
from kvstore_router.kv_events.service import MAX_SPACES
from support import KIB, KVSTORE, MIB, chain, put, wait_until

PAGE, BLOCK, HEADS = 64, 128, ("head 0", "head 1")
NAMESPACE = kvstore.Namespace("model", "revision", "layout", BLOCK)
DENSE, HYBRID = (Space("digest", HEADS, BLOCK, PAGE, each) for each in (False, True))


def tokens_of(*pages):
    return [token for token in pages for _ in range(PAGE)]


def hashes(tokens):
    return [hash(tuple(tokens[:end])) for end in range(PAGE, len(tokens) + 1, PAGE)]


def pieces(tokens):
    return part_keys(NAMESPACE.keys(tokens), HEADS)


def described(tokens, first_block=0, checkpoint=None):
    pages, first = hashes(tokens), first_block * BLOCK // PAGE
    return Prompt(
        parent=pages[first - 1] if first else None,
        keys=[(bytes(key), key.run) for key in NAMESPACE.keys(tokens)[first_block:]],
        hashes=pages[first:],
        extra_keys=[None] * len(pages[first:]),
        packed_tokens=array("I", tokens[first * PAGE :]).tobytes(),
        adapter=None,
        checkpoint=checkpoint,
    )


def poll(known, in_tier, now=0.0):
    """Twice, because a sweep that is under way leaves out what was learned since it began."""
    for _ in range(2):
        known.settle(known.questions(known.take_due(now)), set(in_tier), now)
    return {page.hash for page in known.loadable}


def test_a_hybrid_prompt_needs_its_whole_chain_and_every_piece_of_a_checkpoint():
    known = Catalog(HYBRID, lambda pages: None)
    short, long = tokens_of(1, 2), tokens_of(1, 2, 3, 4, 5, 6)
    early, late = (CheckpointShare(chain(name, 2), HEADS) for name in ("early", "late"))
    known.learn(described(short, checkpoint=[early]), 0)
    known.learn(described(long, 1, checkpoint=[late]), 0)
    of_late = part_keys(late.keys, HEADS)
    everything = {*pieces(long), *part_keys(early.keys, HEADS), *of_late}
    assert poll(known, pieces(long)) == set()
    assert poll(known, everything) == set(hashes(long))
    for lost in [*of_late, *pieces(long)[2:]]:
        assert poll(known, everything - {lost}) == set(hashes(short))
    assert poll(known, everything - {pieces(long)[1]}) == set()


def test_a_replica_that_follows_the_changes_has_the_pages_of_exactly_the_whole_blocks():
    chance, audience = random.Random(0), Audience(DENSE, repeat_s=5, now=0)
    published, prompts, in_tier = {}, [], set()
    for step in range(150):
        # So few values make prompts part both between blocks and inside them.
        prompts.append(tokens_of(*chance.choices([1, 2], k=chance.choice([2, 4, 6]))))
        audience.catalog.learn(described(prompts[-1]), step)
        in_tier ^= set(chance.sample(pieces(chance.choice(prompts)), 2))
        poll(audience.catalog, in_tier, step)
        audience.end_round(step)
        name = str(step // 50 + chance.randrange(2))
        is_first = name not in audience.sessions
        changes = audience.answer(Report(name, is_first, DENSE, True, []), step)
        before = set() if is_first else published[name]
        stored = {page for run in changes.stored for page in run.block_hashes}
        published[name] = before - set(changes.removed) | stored
        if changes.has_more:
            changes = audience.answer(Report(name, False, DENSE, True, []), step)
            published[name] -= set(changes.removed)
            published[name] |= {page for run in changes.stored for page in run.block_hashes}
        assert published[name] == {
            page
            for tokens in prompts
            for end in range(BLOCK, len(tokens) + 1, BLOCK)
            if in_tier.issuperset(pieces(tokens[:end])[-2:])
            for page in hashes(tokens[:end])[-2:]
        }
    assert "0" not in audience.sessions


def test_a_new_replica_lists_everything_again_for_a_router_that_was_not_yet_listening():
    audience, tokens = Audience(DENSE, repeat_s=300, now=0), tokens_of(1, 2)
    audience.catalog.learn(described(tokens), 0)
    poll(audience.catalog, pieces(tokens))
    reports = [Report("a", now == 0, DENSE, True, []) for now in range(100)]
    assert [now for now in range(100) if audience.answer(reports[now], now).stored] == [0, 15, 60]


def test_a_tail_that_the_sweep_finds_first_is_announced_after_its_head(monkeypatch):
    monkeypatch.setattr(catalog, "_SWEPT_PIECES", 1)
    changed, tokens = [], tokens_of(*range(8))
    known = Catalog(DENSE, changed.extend)
    known.learn(described(tokens), 0)
    known.take_due(10)
    questions = known.questions(known.take_due(10))
    questions.extend(known.questions(known.parents_to_ask(questions, pieces(tokens))))
    known.settle(questions, pieces(tokens), 10)
    assert [page.hash for page in changed] == hashes(tokens)[:6]


def test_tokens_are_forgotten_when_long_out_of_the_tier_or_for_lack_of_room():
    changed, old, new = [], tokens_of(1, 2, 3, 4), tokens_of(5, 6, 7, 8)
    known = Catalog(DENSE, changed.extend, most_tokens=2 * BLOCK)
    known.learn(described(old), 0)
    poll(known, pieces(old))
    poll(known, pieces(old)[:2])
    assert poll(known, pieces(old)[:2], catalog.KEEP_UNSTORED_S + 1) == set(hashes(old)[:2])
    assert list(known.pages.by_hash) == hashes(old)[:2]
    assert not known.learn(described(old + new, 2), 0)
    changed.clear()
    known.learn(described(new), 0)
    assert {page.hash for page in changed} == set(hashes(old)[:2])
    assert (list(known.pages.by_hash), known.loadable) == (hashes(new), {})


@pytest.fixture
def start_service():
    with ExitStack() as stack:

        def start(tier):
            events = [*KVSTORE, "events", "--tier", tier, "--listen", "127.0.0.1:0"]
            process = stack.enter_context(child_process(events, stdout=subprocess.PIPE))
            url = f"http://{process.stdout.readline().split()[-1]}"
            return stack.enter_context(urllib3.connection_from_url(url, timeout=20))

        yield start


def post(service, report, headers=None):
    return service.request("POST", PATH, body=msgspec.msgpack.encode(report), headers=headers)


def test_a_service_with_tokens_answers_only_those_who_have_one_now(
    shard, start_service, tmp_path, monkeypatch
):
    def headers_of(token):
        monkeypatch.setenv("KVSTORE_TOKEN", token)
        return Access().headers()

    def statuses():
        report = Report("a", True, DENSE, True, [])
        return [post(service, report, headers).status for headers in shown]

    shown = [*map(headers_of, ("old", "new", "other", "")), {"Authorization": "Bearer old"}]
    shown.append({"Authorization": "\xff"})
    (path := tmp_path / "tokens").write_text("old\nnew\n")
    monkeypatch.setenv("KVSTORE_TOKEN_FILE", str(path))
    service = start_service(shard.address)
    assert statuses() == [200, 200, 403, 403, 403, 403]
    path.write_text("new\n")
    wait_until(lambda: statuses()[:2] == [403, 200])
    assert service.request("GET", "/health").status == 200


def test_a_cluster_is_asked_where_it_keeps_each_run_and_eviction_is_noticed(
    start_cluster, start_service
):
    cluster = start_cluster()
    shards = [cluster.add(4 * MIB) for _ in range(2)]
    cluster.settle(*shards)
    service, tokens = start_service(shards[0].address), tokens_of(*range(128))
    assert post(service, Report("a", True, DENSE, True, [described(tokens)])).status == 200
    published = set()

    def follow():
        reply = post(service, Report("a", False, DENSE, True, []))
        changes = msgspec.msgpack.decode(reply.data, type=Changes)
        published.difference_update(changes.removed)
        published.update(page for run in changes.stored for page in run.block_hashes)
        return published

    with kvstore.connect(shards[0].address, timeout_s=10) as cache:
        assert put(cache, pieces(tokens), 4 * KIB) == len(pieces(tokens))
        wait_until(lambda: follow() == set(hashes(tokens)))
        for number in range(64):
            put(cache, chain(f"filler {number}", 16), 64 * KIB)
        present = cache.present(pieces(tokens))
        whole = {page for n, page in enumerate(hashes(tokens)) if all(present[n // 2 * 2 :][:2])}
        assert len(whole) < 128
        wait_until(lambda: follow() == whole)


def test_bad_reports_are_refused_by_cause(shard, start_service):
    service, good = start_service(shard.address), described(tokens_of(1, 2))
    report = msgspec.structs.asdict(Report("a", True, DENSE, True, [good]))
    space = msgspec.structs.asdict(DENSE)
    for bad, cause in [
        ("text", "Expected `object`"),
        (report | {"space": space | {"page_tokens": 48}}, "do not fill 128 tokens"),
        (report | {"space": space | {"parts": []}}, "parts"),
        (report | {"prompts": [msgspec.structs.replace(good, hashes=[1])]}, "do not fill its 1"),
        (report | {"prompts": [msgspec.structs.replace(good, keys=[(b"", 1)])]}, "keys"),
    ]:
        reply = post(service, bad)
        assert (reply.status, cause in reply.data.decode()) == (400, True), reply.data
    assert post(service, report | {"is_first": False}).status == 410
    orphan = described(tokens_of(7, 8, 9, 9), 1)
    reply = post(service, report | {"prompts": [good, orphan]})
    assert msgspec.msgpack.decode(reply.data, type=Changes).orphans == [1]
    assert re.search(rb"kvstore_events_pages 2\b", service.request("GET", "/metrics").data)
    assert service.request("GET", "/health").status == 200
    statuses = [
        post(service, report | {"space": space | {"namespace_digest": str(number)}}).status
        for number in range(MAX_SPACES)
    ]
    assert statuses == [200] * (MAX_SPACES - 1) + [503]

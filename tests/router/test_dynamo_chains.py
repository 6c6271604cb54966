"""The bridge's bookkeeping, with no socket: the keys that it derives, and its bound."""

import random

import pytest

import kvstore
from kvstore_router.dynamo import agenda, state_file
from kvstore_router.dynamo.holdings import Holdings
from kvstore_router.dynamo.pages import Pages
from kvstore_router.dynamo.relay import Relay

SPACE = kvstore.Namespace("model", "revision", "layout", block_tokens=4)


def hashes(tokens):
    return [bytes(tokens[:end]) for end in range(2, len(tokens) + 1, 2)]


def stored(tokens, **more):
    event = {"type": "BlockStored", "block_hashes": hashes(tokens), "token_ids": tokens}
    return event | {"block_size": 2} | more


def removed(tokens):
    return {"type": "BlockRemoved", "block_hashes": hashes(tokens)[::-1]}


def new_relay(**settings):
    pages = Pages(lambda page: None, **settings)
    return pages, Relay(pages, lambda page: None)


def test_keys_are_the_connectors_with_a_salt_and_media_also_after_a_restart(tmp_path):
    tokens, (pages, relay) = list(range(16)), new_relay()
    extra_keys = [[["cat", 1], "salt"], [["cat", -1]], *[None] * 3, [["dog", 1]], [["dog", -1]], []]
    relay.translate(stored(tokens, extra_keys=extra_keys))
    state_file.save(tmp_path / "state", list(pages.by_hash.values()))
    state_file.load(tmp_path / "state", loaded := new_relay()[0])
    expected = SPACE.keys(tokens, "salt", media=[(1, "cat"), (11, "dog")])
    for known in (pages, loaded):
        tier = Holdings(SPACE, ())
        tails_first = filter(tier.ends_a_block, reversed(known.by_hash.values()))
        assert tier.keys_to_ask(tails_first) == expected[::-1]

    (tmp_path / "state").write_bytes((tmp_path / "state").read_bytes()[:-3])
    with pytest.raises(ValueError, match="not a whole state file"):
        state_file.load(tmp_path / "state", loaded)


def test_a_page_that_two_blocks_share_stays_until_both_are_gone():
    (pages, relay), tier = new_relay(), Holdings(SPACE, ())
    relay.translate(stored([1, 2, 3, 4]))
    relay.translate(stored([1, 2, 5, 6]))
    shared, one, other = pages.by_hash.values()
    assert [tier.add(one), tier.add(other), tier.add(one)] == [[shared, one], [other], []]
    assert [tier.remove(one), tier.remove(other)] == [[one], [shared, other]]


def test_at_the_bound_the_oldest_chain_shrinks_from_its_tail_and_what_is_held_stays():
    pages, relay = new_relay(most_pages=8)
    held, old, newer, newest = [1] * 4, [2] * 6, [3] * 4, [4] * 6
    for event in (stored(held), stored(old), removed(old), stored(newer), removed(newer)):
        relay.translate(event)
    relay.translate(stored(newest))
    assert [*pages.by_hash] == hashes(held) + hashes(old[:2]) + hashes(newer) + hashes(newest)
    [cut] = relay.translate(stored([5] * 20))
    assert (cut["block_hashes"], len(pages.by_hash)) == (hashes([5] * 6), 8)


def test_a_reader_of_the_events_and_a_reader_of_the_state_agree_with_the_engine():
    chance, (pages, relay) = random.Random(0), new_relay(most_pages=40)
    running, heard = [], set()

    def apply(events, known):
        for event in events:
            if event["type"] == "BlockStored":
                assert event["parent_block_hash"] in {None, *known}
                assert known.isdisjoint(event["block_hashes"])
                known.update(event["block_hashes"])
            elif event["type"] == "BlockRemoved":
                assert known.issuperset(event["block_hashes"])
                known.difference_update(event["block_hashes"])
        return known

    for _ in range(2000):
        if len(running) < chance.randint(1, 5):
            running.append(chance.choices((0, 1), k=2 * chance.randint(1, 6)))
            apply(relay.translate(stored(running[-1])), heard)
        else:
            apply(relay.translate(removed(running.pop(chance.randrange(len(running))))), heard)
        held = {page for tokens in running for page in hashes(tokens)}
        assert heard == apply(relay.state(), set()) == held
        assert len(pages.by_hash) <= 40
    assert pages.overflowed_pages


def test_a_touched_page_does_not_wait_for_the_sweep(monkeypatch):
    monkeypatch.setattr(agenda, "_SWEPT_PAGES", 1)
    pages, relay = new_relay()
    relay.translate(stored(list(range(10))))
    head, *rest = pages.by_hash.values()
    (due := agenda.Agenda(pages)).touch(head, 0.0)
    taken = [due.take(now) for now in (0.0, 0.5, 1.0, 3.0)]
    assert taken == [[rest[3]], [rest[2], head], [rest[1]], [rest[0], head]]

"""What Dynamo's real router learns from vLLM's real scheduler, with `kvstore events`."""

import asyncio
from contextlib import ExitStack, closing

import pytest
from engine import BLOCK, Engine, prompt, write_model
from event_site import Site
from neighbours import SALT_TAG, Router, front_end

from support import wait_until

PROMPT = prompt(4 * BLOCK + 9)


@pytest.fixture
def site(shard, tmp_path):
    model = write_model(tmp_path)
    with ExitStack() as stack:

        def start_engine(**arguments):
            return stack.enter_context(closing(Engine(shard.address, model, **arguments)))

        site = Site(stack, shard, start_engine)
        site.start_service("--repeat", "1")
        site.start_router()
        for name in "ab":
            site.start_engine(name)
        yield site


def await_repetitions(site, count):
    def stores():
        site.router.read()
        return sum(
            topic == "kv@b@model" and "token_ids" in event and not event["parent_block_hash"]
            for topic, event in site.router.events
        )

    before = stores()
    wait_until(lambda: stores() >= before + count)


def test_a_late_selection_service_credits_the_tier_also_with_a_salt(site):
    a, b = site.engines.values()
    a.reused(PROMPT[: 2 * BLOCK + 1], cache_salt=SALT_TAG + "s")
    with closing(Router()) as router:

        def credit_of_b(**more):
            return router.overlap(PROMPT, **more)[0]

        router.add(0, site.endpoint("b"))
        wait_until(lambda: credit_of_b(cache_salt="s") == (0, 16))
        a.reused(PROMPT, cache_salt=SALT_TAG + "s")
        wait_until(lambda: credit_of_b(cache_salt="s") == (0, 32))
        assert credit_of_b() == credit_of_b(cache_salt="t") == (0, 0)
        assert b.reused(PROMPT[: BLOCK + 1], cache_salt=SALT_TAG + "s") == BLOCK
        wait_until(lambda: credit_of_b(cache_salt="s") == (8, 24))
        site.purge("--all")
        wait_until(lambda: credit_of_b(cache_salt="s") == (8, 0))


def test_dynamos_own_worker_counts_a_repeated_page_once(site):
    async def run():
        async with front_end(site.endpoint("b"), PROMPT) as sees:
            site.engines["a"].reused(PROMPT)
            await sees(0, 32)
            await asyncio.to_thread(await_repetitions, site, 2)
            await sees(0, 32)
            site.purge("--all")
            await sees(0, 0)

    asyncio.run(run())

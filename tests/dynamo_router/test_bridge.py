"""`kvstore dynamo` between real shards and Dynamo's real router."""

import asyncio
import re
import stat
import subprocess
import tempfile
from contextlib import ExitStack, closing
from urllib.request import urlopen

import pytest
import zmq
from neighbours import PAGE, SALT_TAG, Engine, Router, front_end

import kvstore
from kvstore.keys import part_keys
from kvstore.local import child_process
from kvstore_router.dynamo import bridge
from kvstore_router.dynamo.worker import Worker
from kvstore_router.lifetime import run_until
from support import KIB, KVSTORE, MIB, chain, command, put, wait_until

SPACE = kvstore.Namespace("model", "revision", "layout", block_tokens=4 * PAGE)
PARTS = ("head 0", "head 1")
PART_BYTES = 64 * KIB
PROMPT = list(range(16 * PAGE + 1))
OTHER = list(range(5000, 5000 + 4 * PAGE))
NOTHING = (0, 0)


class Site:
    """Two workers of one namespace, a shard, and the bridge once it is started."""

    def __init__(self, stack, shard, folder):
        self.stack, self.shard, self._folder = stack, shard, folder
        self.bridge = None
        self.cache = stack.enter_context(kvstore.connect(shard.address, timeout_s=10))
        self.replicas = [self.cache.replica(name, SPACE, PARTS) for name in "01"]
        for replica in self.replicas:
            stack.callback(replica.close)
            replica.flush()
        self.engines = [self.start_engine(worker) for worker in (0, 1)]

    def endpoint(self, kind, worker):
        return f"ipc://{self._folder}/{kind}{worker}"

    def start_engine(self, worker):
        engine = Engine(self.endpoint("events", worker), self.endpoint("replay", worker))
        return self.stack.enter_context(closing(engine))

    def start_bridge(self, *flags):
        dynamo = [*KVSTORE, "dynamo", "--tier", self.shard.address, "--metrics", "127.0.0.1:0"]
        for worker in (0, 1):
            kinds = ("events", "replay", "publish", "publish-replay")
            endpoints = ",".join(f"{kind}={self.endpoint(kind, worker)}" for kind in kinds)
            dynamo += ["--worker", f"name={worker},{endpoints}"]
        self.bridge = self.stack.enter_context(
            child_process([*dynamo, *flags], stdout=subprocess.PIPE)
        )
        self._metrics_url = re.search(r"http://\S+", self.bridge.stdout.readline())[0]
        for engine in self.engines:
            engine.await_reader()

    def start_router(self):
        """It can ask for no replay."""
        router = self.stack.enter_context(closing(Router()))
        for worker in (0, 1):
            router.add(worker, self.endpoint("publish", worker))
        return router

    def counted(self, name, cause, worker=0):
        with urlopen(self._metrics_url) as reply:
            line = rf'_{name}_total{{cause="{cause}",worker="{worker}"}} (\S+)'
            return float(found[1]) if (found := re.search(line, reply.read().decode())) else 0

    def save(self, tokens, salt=None, parts=PARTS):
        keys = part_keys(SPACE.keys(tokens, salt and SALT_TAG + salt), parts)
        assert put(self.cache, keys, PART_BYTES) == len(keys)

    def evict_everything(self):
        keys = chain("filler", 2 * MIB // PART_BYTES)
        assert put(self.cache, keys, PART_BYTES) == len(keys)


@pytest.fixture
def site(start_shard):
    with ExitStack() as stack:
        # A socket's path must be short, and tmp_path is not.
        site = Site(stack, start_shard(2 * MIB), stack.enter_context(tempfile.TemporaryDirectory()))
        yield site
        assert not site.bridge or site.bridge.poll() is None


def sees(router, tokens, *overlap, **more):
    try:
        wait_until(lambda: router.overlap(tokens, **more) == list(overlap))
    except AssertionError:
        assert router.overlap(tokens, **more) == list(overlap)


def test_the_router_changes_its_choice_for_the_tier_and_changes_back_after_eviction(site):
    site.start_bridge()
    router = site.start_router()
    site.engines[0].compute(PROMPT)
    sees(router, PROMPT, (16, 0), NOTHING)
    # To Dynamo this weighs more than loading the prompt elsewhere, and less than computing it.
    router.ask("create_reservation", selection_id="busy", worker_id=0, token_ids=[7] * 7 * PAGE)

    def choice():
        return router.ask("select", token_ids=PROMPT)["worker_id"]

    assert choice() == 0
    site.save(PROMPT)
    sees(router, PROMPT, (16, 0), (0, 16))
    assert choice() == 1
    site.evict_everything()
    sees(router, PROMPT, (16, 0), NOTHING)
    assert choice() == 0


def test_only_what_a_worker_could_load_is_credited_to_it(site):
    site.start_bridge()
    router = site.start_router()
    engine = site.engines[0]
    engine.compute(PROMPT)
    engine.compute(PROMPT, adapter="tuned")
    engine.drop(PROMPT, first=3)
    site.save(PROMPT, parts=PARTS[:1])
    site.save(PROMPT[: 8 * PAGE])
    sees(router, PROMPT, (3, 5), (0, 8))
    sees(router, PROMPT, (16, 0), NOTHING, lora_name="tuned")

    site.replicas[1].close()
    with closing(site.cache.replica("1", kvstore.Namespace("other", "", "", 64))) as other:
        other.flush()
        sees(router, PROMPT, (3, 5), NOTHING)
    engine.send({"type": "AllBlocksCleared"})
    sees(router, PROMPT, (0, 8), NOTHING)
    site.shard.process.kill()
    site.shard.process.wait()
    sees(router, PROMPT, NOTHING, NOTHING)


def test_a_salt_holds_along_its_chain_and_nowhere_else(site):
    site.start_bridge()
    router = site.start_router()
    engine, head = site.engines[0], PROMPT[: 8 * PAGE]
    engine.compute(PROMPT)
    engine.compute(head, salt="s")
    site.save(head, salt="s")
    sees(router, PROMPT, (8, 0), (0, 8), cache_salt="s")
    engine.compute(PROMPT, first=8, salt="s")
    engine.drop(PROMPT, salt="s")
    sees(router, PROMPT, (0, 8), (0, 8), cache_salt="s")
    site.save(PROMPT, salt="s")
    sees(router, PROMPT, (0, 16), (0, 16), cache_salt="s")
    sees(router, PROMPT, (16, 0), NOTHING)
    sees(router, PROMPT, NOTHING, NOTHING, cache_salt="t")


def test_a_router_that_missed_batches_recovers_by_replay(site):
    site.start_bridge()
    context = site.stack.enter_context(zmq.Context())
    tap, lossy = (site.stack.enter_context(context.socket(kind)) for kind in (zmq.SUB, zmq.XPUB))
    tap.rcvtimeo = lossy.rcvtimeo = 20_000
    tap.subscribe(b"")
    tap.connect(site.endpoint("publish", 0))
    lossy.bind(site.endpoint("lossy", 0))
    router = site.stack.enter_context(closing(Router()))
    router.add(0, site.endpoint("lossy", 0), site.endpoint("publish-replay", 0))
    lossy.recv()

    def skip_to(word):
        while word not in (message := tap.recv_multipart())[-1]:
            pass
        return message

    site.engines[0].compute(PROMPT)
    site.save(PROMPT)
    lossy.send_multipart(skip_to(b"CPU"))
    sees(router, PROMPT, (16, 0))
    site.engines[0].drop(PROMPT, first=2)
    skip_to(b"BlockRemoved")
    site.engines[0].compute(OTHER)
    lossy.send_multipart(skip_to(b"GPU"))
    sees(router, PROMPT, (2, 14))
    sees(router, OTHER, (4, 0))
    assert site.counted("restatements", "replay") == 2


def test_gaps_in_a_workers_stream_and_its_restart(site):
    engine = site.engines[0]
    for first in range(4):
        engine.compute(PROMPT[: (first + 1) * 4 * PAGE], first=4 * first, lost=True)
    engine.drops_from_next_replay = engine.buffer[1]
    site.save(PROMPT)
    site.start_bridge()
    router = site.start_router()
    sees(router, PROMPT, (16, 0), (0, 16))

    engine.drop(PROMPT, first=12, lost=True)
    engine.compute(OTHER)
    sees(router, PROMPT, (12, 4), (0, 16))
    assert not site.counted("troubles", "gap")

    # With no replay it is taken to hold nothing, and then whatever it builds on.
    engine.drop(OTHER, lost=True)
    engine.buffer.clear()
    engine.compute(PROMPT[: 14 * PAGE], first=12)
    sees(router, PROMPT, (14, 2), (0, 16))
    sees(router, OTHER, NOTHING, NOTHING)
    assert site.counted("troubles", "gap") == 1

    engine.close()
    sees(router, PROMPT, (0, 16), (0, 16))
    (engine := site.start_engine(0)).await_reader()
    engine.compute(OTHER)
    sees(router, OTHER, (4, 0), NOTHING)

    engine.send({"type": "BlockStored", "block_hashes": [1], "token_ids": [1], "block_size": 2})
    engine.compute(PROMPT)
    sees(router, PROMPT, (16, 0), (0, 16))
    assert site.counted("troubles", "malformed") == 1


def test_the_bridge_and_the_router_each_restart(site, tmp_path):
    flags = ["--state", tmp_path / "state"]
    site.start_bridge(*flags)
    router, engine = site.start_router(), site.engines[0]
    for tokens in (PROMPT, OTHER):
        engine.compute(tokens)
        engine.drop(tokens)
        site.save(tokens)
    sees(router, OTHER, (0, 4), (0, 4))
    sees(router, PROMPT, (0, 16), (0, 16))
    site.bridge.terminate()
    assert site.bridge.wait(60) == 0
    assert stat.S_IMODE(flags[1].stat().st_mode) == 0o600

    engine.buffer.clear()
    site.evict_everything()
    site.save(PROMPT[: 8 * PAGE])
    site.start_bridge(*flags)
    for reader in (router, site.start_router()):
        sees(reader, PROMPT, (0, 8), (0, 8))
        sees(reader, OTHER, NOTHING, NOTHING)


def test_tokens_are_kept_only_while_a_worker_or_the_tier_holds_them(site, monkeypatch):
    monkeypatch.setattr(bridge, "_GRACE_S", 0)
    worker = Worker("0", site.endpoint("events", 0), site.endpoint("replay", 0))
    ours, engine = bridge.Bridge(site.cache, [worker], None), site.engines[0]

    def knows(pages):
        wait_until(lambda: ours.registry.get_sample_value("kvstore_dynamo_pages") == pages)

    def scenario():
        engine.await_reader()
        site.save(PROMPT[: 8 * PAGE])
        engine.compute(OTHER)
        engine.compute(PROMPT)
        knows(20)
        engine.drop(PROMPT)
        knows(12)
        site.evict_everything()
        knows(4)

    asyncio.run(run_until(asyncio.to_thread(scenario), ours.run(lambda: None)))


def test_through_the_publisher_in_dynamos_own_worker(site):
    """That one counts how often a page was stored, and feeds the front end's router."""
    site.start_bridge()

    async def run():
        async with front_end(site.endpoint("publish", 0), PROMPT) as sees:
            site.engines[0].compute(PROMPT)
            site.engines[0].compute(PROMPT, first=8)
            site.save(PROMPT)
            site.engines[0].drop(PROMPT, first=4)
            site.engines[0].drop(PROMPT, first=8)
            await sees(4, 12)
            # A new reader has the whole state sent again, which must not count twice.
            with zmq.Context() as context, context.socket(zmq.SUB) as reader:
                reader.subscribe(b"")
                reader.connect(site.endpoint("publish", 0))
                assert reader.poll(20_000)
            site.evict_everything()
            await sees(4, 0)

    asyncio.run(run())


def test_what_stops_the_start_is_named(tmp_path):
    (foreign := tmp_path / "notes").write_text("not ours")
    worker = f"name=a,events=ipc://{tmp_path}/e"
    for flags, cause in {
        ("name=a",): "needs name=REPLICA and events=ENDPOINT",
        ("name=a,events=tcp://127.0.0.1",): "cannot open an endpoint of 'a'",
        (f"{worker},publish=ipc://{tmp_path}/no/p",): "cannot open an endpoint of 'a'",
        (worker, "--state", foreign): "is not a whole state file",
    }.items():
        done = command("dynamo", "--tier", "127.0.0.1:1", "--worker", *flags)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert foreign.read_text() == "not ours"

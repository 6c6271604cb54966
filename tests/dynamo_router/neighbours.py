"""The bridge's two sides: a worker that publishes as vLLM does, and Dynamo's real router."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress

import msgspec
import zmq
from dynamo import _core
from dynamo._core import SelectionService
from xxhash import xxh3_64_intdigest

PAGE = 16
SALT_TAG = "dynamo-cache-salt:"  # which Dynamo's worker puts before a request's salt


class Engine:
    """With `lost`, an event reaches only the replay buffer."""

    def __init__(self, events, replay):
        self.buffer = []
        self.drops_from_next_replay = None
        self._sequence = 0
        self._context = zmq.Context()
        self._live = self._context.socket(zmq.XPUB)
        self._live.setsockopt(zmq.XPUB_VERBOSE, 1)
        self._live.bind(events)
        replies = self._context.socket(zmq.ROUTER)
        replies.bind(replay)
        self._replayer = threading.Thread(target=self._replay, args=[replies])
        self._replayer.start()

    def await_reader(self):
        while self._live.poll(20_000):
            if self._live.recv() == b"\1":
                return
        raise AssertionError("nobody subscribed")

    def close(self):
        self._live.close(linger=0)
        self._context.term()
        self._replayer.join()

    def compute(self, tokens, first=0, salt=None, adapter=None, lost=False):
        hashes = page_hashes(tokens, salt, adapter)
        extra_keys = [[adapter] if adapter else None for _ in hashes]
        if salt:
            extra_keys[0] = [*(extra_keys[0] or ()), SALT_TAG + salt]
        event = {"type": "BlockStored", "block_hashes": hashes[first:], "block_size": PAGE}
        event |= {"parent_block_hash": hashes[first - 1] if first else None, "medium": "GPU"}
        event |= {"token_ids": tokens[first * PAGE : len(hashes) * PAGE], "group_idx": 0}
        event |= {"lora_id": adapter and 1, "lora_name": adapter, "extra_keys": extra_keys[first:]}
        self.send(event, lost)

    def drop(self, tokens, first=0, salt=None, lost=False):
        hashes = page_hashes(tokens, salt)[first:][::-1]
        self.send({"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"}, lost)

    def send(self, event, lost=False):
        message = [b"", self._sequence.to_bytes(8), msgspec.msgpack.encode([0.0, [event], 0])]
        self._sequence += 1
        self.buffer.append(message)
        if not lost:
            self._live.send_multipart(message)

    def _replay(self, socket):
        with suppress(zmq.ContextTerminated):
            while True:
                reader, _, start = socket.recv_multipart()
                dropped, self.drops_from_next_replay = self.drops_from_next_replay, None
                for message in [*self.buffer, [b"", b"\xff" * 8, b""]]:
                    if message[1] >= start and message is not dropped:
                        socket.send_multipart([reader, b"", *message])
        socket.close(linger=0)


def page_hashes(tokens, salt=None, adapter=None):
    ends = range(PAGE, len(tokens) + 1, PAGE)
    return [xxh3_64_intdigest(repr([salt, adapter, tokens[:end]]).encode()) for end in ends]


class Router:
    def __init__(self):
        self._runner = asyncio.Runner()
        self._service = SelectionService(indexer_threads=1)

    def close(self):
        self._service.shutdown()
        self._runner.close()

    def add(self, worker_id, events, replay=None):
        where = {"kv_events_endpoint": events, "replay_endpoint": replay}
        sizes = {"block_size": PAGE, "max_num_batched_tokens": 8192}
        self.ask("upsert_worker", worker_id=worker_id, endpoint="unused", **where, **sizes)

    def overlap(self, tokens, **more):
        """For each worker, the pages that it holds and those that the tier adds."""
        rows = self.ask("overlap_scores", token_ids=tokens, **more)["workers"]
        rows.sort(key=lambda row: row["worker_id"])
        return [(row["device_blocks"], row["host_pinned_extension_blocks"]) for row in rows]

    def ask(self, method, **request):
        async def call():
            return await getattr(self._service, method)(request)

        return self._runner.run(call())


@asynccontextmanager
async def front_end(events, tokens):
    """The publisher in Dynamo's own worker, which counts stores, and the router that it feeds."""
    loop = asyncio.get_running_loop()
    runtime = _core.DistributedRuntime(loop, "mem", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("test.worker.generate")

    async def generate(request):
        yield request

    serving = asyncio.ensure_future(endpoint.serve_endpoint(generate))
    await _core.register_model(
        *(_core.ModelInput.Tensor, _core.ModelType.TensorBased, endpoint, "model"),
        worker_type=_core.WorkerType.Aggregated,
        kv_cache_block_size=PAGE,
        tensor_model_config={"name": "model", "inputs": [], "outputs": []},
    )
    publisher = _core.KvEventPublisher(
        endpoint,
        kv_block_size=PAGE,
        enable_local_indexer=True,
        zmq_endpoint=events,
    )
    router = await asyncio.to_thread(_core.KvRouter, endpoint, PAGE, _core.KvRouterConfig())

    async def sees(*overlap):
        async with asyncio.timeout(20):
            while [overlap] != [
                (row["device_blocks"], row["host_pinned_extension_blocks"])
                for row in (await router.get_overlap_scores(tokens))["workers"]
            ]:
                await asyncio.sleep(0.01)

    try:
        yield sees
    finally:
        publisher.shutdown()
        runtime.shutdown()
        await serving

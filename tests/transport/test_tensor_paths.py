"""The copies that reach a device by themselves, here with tensors on a CPU too."""

import random
import threading
from contextlib import closing

import numpy as np
import pytest
import torch

from kvstore.client.buffers import HostBuffers
from kvstore.transport import dma
from kvstore.transport.windows import ExtentCursor, windows
from kvstore.wire.packed import ProtocolError
from support import DEVICES, KIB, chain, noise, status, wait_until


def copy_tensors(memory, cursor, parts, to_memory):
    with closing(dma.TensorCopies(memory, cursor, to_memory)) as copies:
        copies.queue(parts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(20))
def test_any_extents_meet_any_parts(monkeypatch, device, seed):
    monkeypatch.setattr(dma, "PIN_BYTES", 64)
    rng, memory = random.Random(seed), noise("cpu", 2000)
    extents = np.array([[200 * slot, rng.randint(1, 200)] for slot in rng.sample(range(10), 6)])
    expected = torch.cat([memory[offset : offset + length] for offset, length in extents])
    into, cursor = torch.zeros_like(expected, device=device), ExtentCursor(extents)
    for parts in windows(into.split(rng.randint(1, 99)), rng.randint(1, 300)):
        copy_tensors(memory, cursor, parts, to_memory=False)
    assert torch.equal(into.cpu(), expected)

    written = torch.zeros_like(memory)
    copy_tensors(written, ExtentCursor(extents), [into], to_memory=True)
    for offset, length in extents:
        assert torch.equal(written[offset : offset + length], memory[offset : offset + length])
        written[offset : offset + length] = 0
    assert not written.any()


@pytest.mark.parametrize("extents", [[[0, 9]], [[95, 10]], [[-1, 10]]])
def test_extents_that_do_not_fit_are_refused(extents):
    with pytest.raises(ProtocolError):
        copy_tensors(noise("cpu", 100), ExtentCursor(np.array(extents)), [noise("cpu", 10)], False)


@pytest.mark.parametrize("transport", ["shm"])
def test_shared_memory_moves_tensors_as_it_would_a_devices(cache, monkeypatch):
    to_send = HostBuffers.to_send

    def as_tensors(self, positions):
        [parts] = to_send(self, positions)
        tensors = [torch.frombuffer(part, dtype=torch.uint8) for part in parts]
        yield from (tensors[:2], tensors[2:])

    monkeypatch.setattr(HostBuffers, "to_send", as_tensors)
    blocks = noise("cpu", 5, 3 * KIB + 1)
    assert cache.put(keys := chain("a", 5), blocks) == 5
    assert cache.get(keys, into := torch.zeros_like(blocks)) == 5
    assert torch.equal(into, blocks)
    monkeypatch.undo()
    assert cache.get(keys, into.zero_()) == 5
    assert torch.equal(into, blocks)


@pytest.mark.parametrize("transport", ["shm"])
def test_the_arena_is_pinned_in_the_background_and_no_get_waits_for_it(shard, cache, monkeypatch):
    go, pinned = threading.Event(), []

    def pin(stretch, device):
        pinned.append(len(stretch))
        return go.wait(30)

    def as_tensors(self, positions):
        yield [torch.frombuffer(part, dtype=torch.uint8) for part in self._parts]

    monkeypatch.setattr(dma, "PIN_BYTES", 256 * KIB)
    monkeypatch.setattr(dma, "_pin", pin)
    monkeypatch.setattr(dma, "_unpin", lambda *arguments: None)
    monkeypatch.setattr(HostBuffers, "to_send", as_tensors)
    blocks = noise("cpu", 5, KIB)
    assert cache.put(keys := chain("a", 5), blocks) == 5
    wait_until(lambda: pinned)
    assert cache.get(keys, into := torch.zeros_like(blocks)) == 5
    assert torch.equal(into, blocks)
    assert len(pinned) == 1
    go.set()
    wait_until(lambda: sum(pinned) == status(shard).pool.capacity_bytes)

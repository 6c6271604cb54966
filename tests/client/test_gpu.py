"""CUDA tensors as blocks and as buffers."""

import pytest
import torch

from kvstore.client.device_buffers import WINDOW_BYTES
from support import MIB, chain, noise

pytestmark = pytest.mark.gpu


@pytest.fixture
def shard(start_shard):
    return start_shard(512 * MIB)


@pytest.mark.parametrize(("count", "size"), [(1, 2), (300, 200_002), (3, WINDOW_BYTES + 6)])
@pytest.mark.parametrize("form", [lambda blocks: blocks.view(torch.bfloat16), list])
def test_device_memory_keeps_every_bit(cache, form, count, size):
    keys, source = chain("a", count), noise("cuda", count, size)
    assert cache.put(keys[1:2], form(source[1:2])) == (count > 1)  # a gap in what is sent
    assert cache.put(keys, form(source)) == count

    on_host = torch.zeros_like(source, device="cpu")
    assert cache.get(keys, on_host) == count
    assert torch.equal(on_host, source.cpu())
    on_device = source.new_zeros((count + 1, size))
    assert cache.get([*keys, bytes(16)], form(on_device)) == count
    assert torch.equal(on_device[:count], source)
    assert not on_device[count].any()


def test_a_put_waits_for_queued_work_and_a_get_returns_finished(cache):
    keys, source = chain("a", 8), noise("cuda", 8, 16 * MIB)
    blocks, into = torch.zeros_like(source), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        blocks.copy_(source)
        assert cache.put(keys, blocks) == 8
        torch.cuda._sleep(10**9)
        assert cache.get(keys, into) == 8
        assert stream.query()
    assert torch.equal(into, source)


def test_a_read_that_fails_half_way_leaves_no_copy_in_flight(cache):
    keys, source = chain("a", 16), noise("cuda", 16, 16 * MIB)
    assert cache.put(keys, source) == 16
    torch.cuda._sleep(10**9)
    assert cache.get(keys, source, deadline_s=0.2) == 0
    assert torch.cuda.current_stream().query()


def test_host_and_device_buffers_do_not_mix(cache):
    with pytest.raises(ValueError, match="cpu and cuda:0"):
        cache.put(chain("a", 2), [b"x", noise("cuda", 1, 1)])

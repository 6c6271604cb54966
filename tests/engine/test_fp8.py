"""16-bit KV in 8 bits: how far a value moves, and that the stored bytes stay what they are."""

import pytest
import torch

from kvstore.engine.fp8 import Fp8
from support import DEVICES


def pack(values, parts=1):
    whole = values.view(torch.uint8)
    pieces = whole.view(len(whole) * parts, -1)
    codec = Fp8(values.dtype, pieces.shape[1])
    codec.pack(pieces, stored := whole.new_empty((len(pieces), codec.packed_bytes)))
    back = codec.unpack(stored).view(values.dtype).view(values.shape)
    return stored.view(len(whole), -1), back


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_value_keeps_three_bits_at_any_scale_and_a_second_trip_changes_nothing(dtype, device):
    scales = torch.tensor([0, 1e-3, 1, 1e4])[:, None]
    values = (torch.randn(4, 256, generator=torch.Generator().manual_seed(0)) * scales).to(dtype)
    values[3, 0] = torch.finfo(dtype).max
    stored, back = pack(values := values.to(device))
    assert stored.shape == (4, 256 + 4)
    groups, error = (
        each.view(4, 4, 64).abs() for each in (values.double(), back.double() - values)
    )
    assert (error <= groups / 16 + groups.amax(-1, keepdim=True) / 2**16).all()
    assert torch.equal(pack(back)[1], back)


def test_each_part_stands_alone():
    values = torch.randn(2, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(pack(values, parts=2)[0].view(4, -1), pack(values.view(4, -1))[0])


def test_the_stored_bytes():
    """128, -64, 0 and 24 as E4M3, and then the power -7."""
    stored, _ = pack(torch.tensor([[1.0, -0.5, 0.0, 0.1875]], dtype=torch.bfloat16))
    assert bytes(stored[0].tolist()).hex() == "70e8005cf9"


def test_other_dtypes_are_refused():
    with pytest.raises(ValueError, match="16-bit"):
        Fp8(torch.float32, 256)

"""16-bit KV stored in 8 bits. It is lossy, so it has a namespace of its own.

A stored piece is its values as E4M3, then a signed byte for each group of them: the power of two
to multiply by. Such a scale rounds nothing, so KV that is loaded and saved again keeps its values.
"""

import math

import torch

from kvstore.engine.copy_stream import Rearrange

# Goes into keys. It must change if the stored bytes ever do.
NAME = "fp8-e4m3-64"
_GROUP_VALUES = 64
# A group's largest value is brought to between 128 and 256. E4M3 ends at 448.
_TOP_EXPONENT = 8
_LEAST_EXPONENT = -120


class Fp8:
    """Packs and unpacks blocks of `parts` equal pieces. `block_bytes` is a block's stored size."""

    def __init__(self, dtype: torch.dtype, whole_block_bytes: int, parts: int = 1) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"fp8 stores 16-bit KV, and this is {dtype}: turn it off")
        self._dtype = dtype
        self._whole_block_bytes = whole_block_bytes
        self._parts = parts
        self._values = whole_block_bytes // parts // dtype.itemsize
        self._group_values = math.gcd(self._values, _GROUP_VALUES)
        self.block_bytes = parts * (self._values + self._values // self._group_values)

    def packing(self, gather: Rearrange) -> Rearrange:
        def pack(first: int, batch: torch.Tensor) -> None:
            gather(first, whole := batch.new_empty((len(batch), self._whole_block_bytes)))
            for block, stored in zip(whole, batch, strict=True):  # bounds the temporaries
                codes, exponents = self._split(stored)
                values = block.view(self._dtype).view(codes.shape).float()
                largest = values.abs().nan_to_num_(0, 0).amax(-1, keepdim=True)
                exponents.copy_((largest.frexp()[1] - _TOP_EXPONENT).clamp_(min=_LEAST_EXPONENT))
                codes.copy_(values.div_(_scales(exponents)))

        return pack

    def unpacking(self, scatter: Rearrange) -> Rearrange:
        def unpack(first: int, batch: torch.Tensor) -> None:
            whole = batch.new_empty((len(batch), self._whole_block_bytes))
            most = torch.finfo(self._dtype).max
            for block, stored in zip(whole, batch, strict=True):
                codes, exponents = self._split(stored)
                values = codes.float().mul_(_scales(exponents)).clamp_(-most, most)
                block.view(self._dtype).view(codes.shape).copy_(values)
            scatter(first, whole)

        return unpack

    def _split(self, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """As (parts, groups, values) and (parts, groups, 1)."""
        pieces = stored.view(self._parts, -1)
        codes = pieces[:, : self._values].view(torch.float8_e4m3fn)
        exponents = pieces[:, self._values :].view(torch.int8)
        return codes.unflatten(1, (-1, self._group_values)), exponents.unsqueeze(-1)


def _scales(exponents: torch.Tensor) -> torch.Tensor:
    """Built from their bits, which every device does exactly."""
    return ((exponents.int() + 127) << 23).view(torch.float32)

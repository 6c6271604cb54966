"""16-bit KV stored in 8 bits. It is lossy, so it has a namespace of its own.

A stored piece is its values as E4M3, then a signed byte for each group of them: the power of two
to multiply by. Such a scale rounds nothing, so KV that is loaded and saved again keeps its values.
"""

import math
from collections.abc import Iterator

import torch

# Goes into keys. It must change if the stored bytes ever do.
NAME = "fp8-e4m3-64"
_GROUP_VALUES = 64
# A group's largest value is brought to between 128 and 256. E4M3 ends at 448.
_TOP_EXPONENT = 8
_LEAST_EXPONENT = -120
# The temporaries are several times the size of the pieces that are converted at once.
_BYTES_AT_ONCE = 4 << 20


class Fp8:
    """Packs pieces of `whole_bytes` into `packed_bytes`, and back.

    Each row of a tensor is a piece.
    """

    def __init__(self, dtype: torch.dtype, whole_bytes: int) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"fp8 stores 16-bit KV, and this is {dtype}: turn it off")
        self._dtype = dtype
        self._values = whole_bytes // dtype.itemsize
        self._group_values = math.gcd(self._values, _GROUP_VALUES)
        self._rows_at_once = max(_BYTES_AT_ONCE // whole_bytes, 1)
        self.whole_bytes = whole_bytes
        self.packed_bytes = self._values + self._values // self._group_values

    def pack(self, whole: torch.Tensor, packed: torch.Tensor) -> None:
        for wide, codes, exponents in self._batches(whole, packed):
            values = wide.float()
            largest = values.abs().nan_to_num_(0, 0).amax(-1, keepdim=True)
            exponents.copy_((largest.frexp()[1] - _TOP_EXPONENT).clamp_(min=_LEAST_EXPONENT))
            codes.copy_(values.div_(_scales(exponents)))

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        whole, most = (
            packed.new_empty((len(packed), self.whole_bytes)),
            torch.finfo(self._dtype).max,
        )
        for wide, codes, exponents in self._batches(whole, packed):
            wide.copy_(codes.float().mul_(_scales(exponents)).clamp_(-most, most))
        return whole

    def _batches(
        self, whole: torch.Tensor, packed: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Views of the 16-bit values, codes and exponents, as (pieces, groups, values)."""
        groups = (-1, self._group_values)
        wide = whole.view(self._dtype).unflatten(1, groups)
        codes = packed[:, : self._values].view(torch.float8_e4m3fn).unflatten(1, groups)
        exponents = packed[:, self._values :].view(torch.int8).unsqueeze(-1)
        for first in range(0, len(whole), self._rows_at_once):
            some = slice(first, first + self._rows_at_once)
            yield wide[some], codes[some], exponents[some]


def _scales(exponents: torch.Tensor) -> torch.Tensor:
    """Built from their bits, which every device does exactly."""
    return ((exponents.int() + 127) << 23).view(torch.float32)

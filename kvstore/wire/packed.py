"""The packed fields of frames, checked as they are read."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from kvstore.base.arrays import Extents, Flags, Numbers, Runs
from kvstore.base.limits import MAX_BLOCK_BYTES, MAX_KEYS_PER_CALL
from kvstore.base.prompts import MAX_TURNS, Origin, Prompt
from kvstore.keys import KEY_BYTES
from kvstore.wire import _keys
from kvstore.wire import shard_pb2 as pb

_ARENA_BITS = 48
_MAX_LOG_GAP = 64
_PROMPT_FIELDS = attrgetter(*Prompt._fields)


class ProtocolError(ConnectionError):
    """The other side broke the contract, so the connection is of no further use."""


def pack_keys(keys: Sequence[bytes]) -> bytes:
    if len(keys) > MAX_KEYS_PER_CALL:
        raise ValueError(f"{len(keys)} keys are over the limit of {MAX_KEYS_PER_CALL} a call")
    try:
        return _keys.join(keys if isinstance(keys, list) else list(keys))
    except TypeError as error:
        raise TypeError(f"keys must be a list of bytes, as Namespace.keys gives: {error}") from None


def runs_of(keys: Sequence[bytes]) -> Runs:
    return np.array([getattr(key, "run", 0) for key in keys], np.uint32)


def unpack_runs(runs: bytes, key_count: int) -> Runs:
    if len(runs) not in (0, 4 * key_count):
        raise ProtocolError(f"{len(runs)} bytes of runs came with {key_count} keys")
    return np.frombuffer(runs, "<u4") if runs else np.zeros(key_count, np.uint32)


def count_keys(keys: bytes) -> int:
    count, odd_bytes = divmod(len(keys), KEY_BYTES)
    if odd_bytes:
        raise ProtocolError(f"{len(keys)} bytes are not a whole number of {KEY_BYTES}-byte keys")
    if count > MAX_KEYS_PER_CALL:
        raise ProtocolError(f"{count} keys are over the limit of {MAX_KEYS_PER_CALL} a call")
    return count


def split_keys(keys: bytes) -> list[bytes]:
    return [keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)]


def some_keys(keys: bytes, first: int, count: int) -> bytes:
    return keys[first * KEY_BYTES : (first + count) * KEY_BYTES]


def leading(found: Numbers | Flags) -> int:
    """Returns how many entries come before the first that is 0 or False."""
    if len(found) and not found[first_miss := int(found.argmin())]:
        return first_miss
    return len(found)


def pack_numbers(numbers: Numbers) -> bytes:
    return numbers.astype("<u4").tobytes()


def unpack_sizes(sizes: bytes, key_count: int) -> Numbers:
    numbers = _unpack_numbers(sizes, "sizes")
    if len(numbers) != key_count:
        raise ProtocolError(f"{len(numbers)} sizes came with {key_count} keys")
    if key_count and not 1 <= numbers.min() <= numbers.max() <= MAX_BLOCK_BYTES:
        raise ProtocolError(
            f"block sizes of {numbers.min()} to {numbers.max()} bytes "
            f"are outside the limits of 1 to {MAX_BLOCK_BYTES}"
        )
    return numbers


def unpack_positions(positions: bytes, key_count: int) -> Numbers:
    numbers = _unpack_numbers(positions, "positions")
    if len(numbers) and (numbers[-1] >= key_count or (numbers[1:] <= numbers[:-1]).any()):
        raise ProtocolError(f"positions are not ascending indexes into {key_count} keys")
    return numbers


def unpack_chain_positions(positions: bytes, key_count: int) -> Numbers:
    """Reads each key's position in its chain. The parts of one block have the same position."""
    numbers = _unpack_numbers(positions, "positions")
    if len(numbers) != key_count or (numbers[1:] < numbers[:-1]).any():
        raise ProtocolError(f"positions are not the places of {key_count} keys, in order")
    return numbers


def pack_prompt(prompt: Prompt | None) -> pb.Prompt | None:
    if not prompt:
        return None
    fields = prompt._asdict()
    for name in ("blocks", "matched_blocks"):
        fields[name] = min(max(fields[name], 0), MAX_KEYS_PER_CALL)
    return pb.Prompt(**fields)


def unpack_prompt(message: pb.Probed | pb.Change | pb.Lease | pb.Reserve) -> Prompt | None:
    """A prompt is only advice, so one that makes no sense is passed over."""
    if not message.HasField("prompt"):
        return None
    prompt = Prompt(*_PROMPT_FIELDS(message.prompt))
    counts_fit = max(prompt.forks, prompt.turns) <= MAX_TURNS and prompt.origin < len(Origin)
    lengths_fit = max(prompt.blocks, prompt.matched_blocks) <= MAX_KEYS_PER_CALL
    return prompt if counts_fit and lengths_fit and abs(prompt.log_gap) < _MAX_LOG_GAP else None


def pack_extents(extents: Extents) -> bytes:
    return extents.astype("<i8", copy=False).tobytes()


def unpack_extents(extents: bytes, payload_bytes: int) -> Extents:
    if len(extents) % 16:
        raise ProtocolError(f"{len(extents)} bytes are not a whole number of extents")
    pairs = np.frombuffer(extents, "<i8").astype(np.int64).reshape(-1, 2)
    if (pairs >> _ARENA_BITS).any():
        raise ProtocolError("an extent is negative, or lies beyond any arena")
    if (covered_bytes := pairs[:, 1].sum()) != payload_bytes:
        raise ProtocolError(f"extents cover {covered_bytes} bytes of {payload_bytes}")
    return pairs


def _unpack_numbers(data: bytes, field: str) -> Numbers:
    if len(data) % 4:
        raise ProtocolError(f"{len(data)} bytes are not a whole number of {field}")
    return np.frombuffer(data, "<u4").astype(np.int64)

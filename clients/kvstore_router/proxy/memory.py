"""The prompts that this proxy has sent to one replica: a guess for when the tier cannot score."""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from kvstore.base.prefix_lru import Lru, leading

_BYTES_PER_TOKEN = 4
_PIECE_BYTES = 256
_MAX_PIECES = 1 << 14  # about a million tokens, which is a large replica's own cache


def pieces_of(text: bytes) -> list[int]:
    """Each stands for the text up to its end."""
    pieces, digest = [], 0
    for end in range(_PIECE_BYTES, min(len(text), _MAX_PIECES * _PIECE_BYTES) + 1, _PIECE_BYTES):
        pieces.append(digest := xxh3_64_intdigest(text[end - _PIECE_BYTES : end], digest))
    return pieces


def guess_tokens(text: bytes) -> int:
    return len(text) // _BYTES_PER_TOKEN + 1


class Memory:
    """Remembers hashes of the prompts sent to one replica, in LRU order."""

    def __init__(self) -> None:
        self._pieces = Lru(_MAX_PIECES)

    def note(self, pieces: Sequence[int]) -> None:
        self._pieces.store(pieces)

    def known_bytes(self, pieces: Sequence[int]) -> int:
        return leading(pieces, self._pieces) * _PIECE_BYTES

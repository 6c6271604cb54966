"""Turns what shards know of single keys into a cause for each key of a chain."""

import numpy as np

from kvstore.base.arrays import Flags
from kvstore.base.token_causes import TokenCause, TokenCauses
from kvstore.wire.packed import leading


def unpack_causes(causes: bytes, key_count: int) -> TokenCauses:
    """Reads a reply's causes. An older shard sends none, and all its keys then count as NEW."""
    if len(causes) != key_count:
        return np.full(key_count, TokenCause.NEW, np.uint8)
    known = np.frombuffer(causes, np.uint8).clip(TokenCause.MEMORY, TokenCause.PURGED)
    return known.astype(np.uint8)


def explain_chain(known: TokenCauses, hit_keys: int, is_lost: Flags, alone: bool) -> TokenCauses:
    """Gives every key the tier that has it, the cause of the chain's first gap, or NEW.

    A block is useless behind a gap, so the gap's cause holds up to the last block that any shard
    has seen. `is_lost` says of each key that no shard which should have it answers.
    """
    causes = known.copy()
    hits, rest, is_lost = causes[:hit_keys], causes[hit_keys:], is_lost[hit_keys:]
    hits[hits >= TokenCause.NEW] = TokenCause.MEMORY
    seen = np.flatnonzero(rest != TokenCause.NEW)
    end = int(seen[-1]) + 1 if len(seen) else 0
    end += leading(is_lost[end:])
    rest[:end][is_lost[:end]] = TokenCause.LOST_SHARD
    if len(gone := rest[rest > TokenCause.NEW]):
        rest[:end] = gone[0]
    else:  # Nobody remembers the gap, as when the shard that had it has been replaced.
        rest[:end] = TokenCause.EVICTED if alone else TokenCause.LOST_SHARD
    return causes

"""Prompts with the keys that the vLLM connector makes for a model with eight KV heads."""

import time
from collections.abc import Sequence
from statistics import mean

import numpy as np

import kvstore
from kvstore.keys import KEY_BYTES, part_keys
from kvstore.local import LocalError, LocalShard
from kvstore_loadtest.bench.stores import require_all
from kvstore_loadtest.cluster.local import LocalCluster

SPACE = kvstore.Namespace("model", "revision", "layout", block_tokens=128)
HEADS = [f"head {number} of 8" for number in range(8)]
PIECE_BYTES = 256
Figures = dict[str, float]


def block_keys(tokens: int, seed: object) -> list[bytes]:
    return SPACE.keys(range(tokens), salt=str(seed))


def prompt_keys(tokens: int, seed: object) -> list[bytes]:
    return part_keys(block_keys(tokens, seed), HEADS)


def pieces(keys: Sequence[bytes], piece_bytes: int = PIECE_BYTES) -> np.ndarray:
    """Returns the one right content of each key."""
    rows = np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES)
    return np.tile(rows, piece_bytes // KEY_BYTES)


def store(cache: kvstore.Client, keys: list[bytes], piece_bytes: int = PIECE_BYTES) -> None:
    require_all(cache.put(keys, pieces(keys, piece_bytes)), keys)


def loaded_share(
    cache: kvstore.Client, prompts: Sequence[list[bytes]], piece_bytes: int = PIECE_BYTES
) -> float:
    """Looks up and loads each prompt as the connector does, and checks every byte."""
    shares = []
    for keys in prompts:
        found = keys[: cache.lookup(keys)]
        into = np.zeros((len(found), piece_bytes), np.uint8)
        count = cache.get(found, into) if found else 0
        if (into[:count] != pieces(keys[:count], piece_bytes)).any():
            raise LocalError("a get gave other bytes than were stored")
        shares.append(count // len(HEADS) * len(HEADS) / len(keys))
    return mean(shares)


def await_protected(cluster: LocalCluster, shards: Sequence[LocalShard]) -> None:
    """Waits until every block is on its owner's disk, and its spare copy on another."""
    give_up_at = time.monotonic() + 120
    while any(tier.backlog_blocks for each in shards for tier in cluster.status(each).tiers):
        if time.monotonic() > give_up_at:
            raise LocalError("the shards had not written their blocks after two minutes")
        time.sleep(0.02)


def cpu_s(shard: LocalShard) -> float:
    return time.clock_gettime(~shard.process.pid << 3 | 2)  # Linux's CPU clock of that process

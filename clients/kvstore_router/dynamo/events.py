"""KV events as vLLM writes them and Dynamo reads them."""

import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import msgspec

from kvstore_router.dynamo.pages import Hash, Page
from kvstore_router.nesting import check_nesting

Event = dict[str, Any]
STORED, REMOVED, CLEARED = "BlockStored", "BlockRemoved", "AllBlocksCleared"
ENGINE = "GPU"
# Dynamo has no medium for a shared pool. A load from the tier costs about as much as one from
# the worker's host memory, so that is what it should weigh.
TIER = "CPU"
# Dynamo's worker puts this before a request's salt, and its router reads no salt without it.
_DYNAMO_SALT_TAG = "dynamo-cache-salt:"


class Batch(msgspec.Struct, array_like=True):
    """One message of a worker's event stream."""

    time_s: float
    events: list[Event]
    rank: int | None = None


class Removed(msgspec.Struct):
    """The fields that the bridge reads of vLLM's BlockRemoved event."""

    block_hashes: list[Hash]


class Stored(msgspec.Struct):
    """The fields that the bridge reads of vLLM's BlockStored event."""

    block_hashes: list[Hash]
    token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]]
    block_size: Annotated[int, msgspec.Meta(gt=0)]
    parent_block_hash: Hash | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None

    def __post_init__(self) -> None:
        pages = len(self.block_hashes)
        if len(self.token_ids) != pages * self.block_size:
            raise ValueError(f"{len(self.token_ids)} tokens do not fill {pages} blocks")
        if self.extra_keys and len(self.extra_keys) != pages:
            raise ValueError(f"{len(self.extra_keys)} extra keys are not for {pages} blocks")

    def pages(self) -> Iterator[tuple[Hash, bytes, list[Any] | None]]:
        for index, page_hash in enumerate(self.block_hashes):
            tokens = self.token_ids[index * self.block_size : (index + 1) * self.block_size]
            extra = self.extra_keys[index] if self.extra_keys else None
            yield page_hash, array("I", tokens).tobytes(), extra


def decode(payload: bytes) -> Batch:
    batch = msgspec.msgpack.decode(payload, type=Batch)
    check_nesting(batch.events)
    return batch


def encode(events: list[Event], rank: int | None) -> bytes:
    return msgspec.msgpack.encode(Batch(time.time(), events, rank))


def stored(pages: Iterable[Page], medium: str) -> list[Event]:
    """One event for each run of a chain. Parents must come before their children."""
    runs: list[list[Page]] = []
    for page in pages:
        if not runs or page.parent is not runs[-1][-1] or page.tokens != runs[-1][-1].tokens:
            runs.append([])
        runs[-1].append(page)
    return [_stored_run(run, medium) for run in runs]


def removed(hashes: Sequence[Hash], medium: str) -> list[Event]:
    return [{"type": REMOVED, "block_hashes": hashes, "medium": medium}] if hashes else []


def _stored_run(run: list[Page], medium: str) -> Event:
    first = run[0]
    extra_keys = [page.extra for page in run]
    # vLLM gives the salt with a prompt's first page only. Dynamo passes it on from the parent,
    # but forgets it there as soon as either medium removes that parent. llm-d would hash a
    # repeated salt into the page, so only Dynamo's own salts are repeated.
    if first.parent and first.salt and first.salt.startswith(_DYNAMO_SALT_TAG):
        extra_keys[0] = [*(first.extra or ()), first.salt]
    tokens = array("I", b"".join(page.packed_tokens for page in run))
    return {
        "type": STORED,
        "block_hashes": [page.hash for page in run],
        "parent_block_hash": first.parent and first.parent.hash,
        # Encoded at once: as Python's integers, a whole state would take ten times the memory.
        "token_ids": msgspec.Raw(msgspec.msgpack.encode(tokens.tolist())),
        "block_size": first.tokens,
        "lora_id": None,
        "lora_name": first.adapter,
        "medium": medium,
        "extra_keys": extra_keys if any(extra_keys) else None,
    }

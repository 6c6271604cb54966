"""Describes a request to the event service, in the terms of vLLM's own KV events."""

from array import array
from dataclasses import dataclass
from hashlib import sha256

from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.request import Request

from kvstore_router.kv_events.messages import CheckpointShare, Hash, Prompt, Space
from kvstore_vllm.checkpoints import Checkpoints
from kvstore_vllm.groups import CacheGroups
from kvstore_vllm.sharing import KeySpace

_MAX_SENT_BLOCKS = 65_536


@dataclass(frozen=True)
class Served:
    """A request, and the keys of its leading blocks that the tier has or may get."""

    space: KeySpace
    request: Request
    keys: list[bytes]


class PromptWriter:
    """Leaves out the blocks that it has described before, so one lasts as long as a session."""

    def __init__(
        self, space: KeySpace, groups: CacheGroups, checkpoints: Checkpoints, hash_tokens: int
    ) -> None:
        self._key_space = space
        self._groups = groups
        self._checkpoints = checkpoints
        self._hash_tokens = hash_tokens
        # Routers index the pages of full attention only.
        self._page_tokens = groups.chained[0].page_tokens
        self._sent: set[Hash] = set()
        self.space = Space(
            namespace_digest=sha256(repr(space.namespace).encode()).hexdigest(),
            parts=tuple(sorted(space.parts(groups.chained))),
            block_tokens=groups.block_tokens,
            page_tokens=self._page_tokens,
            needs_checkpoints=bool(groups.checkpointed),
        )

    def forget_sent(self) -> None:
        self._sent.clear()

    def write(self, served: Served) -> Prompt | None:
        request, block_tokens = served.request, self._groups.block_tokens
        # With a draft model, vLLM hashes a page only when the tokens after it are known.
        keys = served.keys[: len(request.block_hashes) * self._hash_tokens // block_tokens]
        if not keys or (self._groups.checkpointed and len(keys) < len(served.keys)):
            return None
        first = len(keys) - 1
        while first and self._hash(request, first * block_tokens) not in self._sent:
            first -= 1
        start, stop = first * block_tokens, len(keys) * block_tokens
        if len(self._sent) > _MAX_SENT_BLOCKS:
            self.forget_sent()
        self._sent.update(self._hash(request, end) for end in range(stop, start, -block_tokens))

        ends = range(start + self._page_tokens, stop + 1, self._page_tokens)
        extra_keys, media_index = [], 0
        for end in ends:
            extra, media_index = generate_block_hash_extra_keys(
                request, end - self._page_tokens, end, media_index
            )
            extra_keys.append(extra)
        return Prompt(
            parent=self._hash(request, start) if start else None,
            keys=[(bytes(key), vars(key)["run"]) for key in keys[first:]],
            hashes=[self._hash(request, end) for end in ends],
            extra_keys=to_event_extra_keys(extra_keys),
            packed_tokens=array("I", request.all_token_ids[start:stop]).tobytes(),
            adapter=request.lora_request.name if request.lora_request else None,
            checkpoint=self._checkpoint(request, keys) if self._groups.checkpointed else None,
        )

    def _hash(self, request: Request, end_token: int) -> Hash:
        """Each of vLLM's hashes covers the whole prefix, so it names any page that ends there."""
        block_hash = request.block_hashes[end_token // self._hash_tokens - 1]
        page_hash: Hash = maybe_convert_block_hash(block_hash)
        return page_hash

    def _checkpoint(self, request: Request, keys: list[bytes]) -> list[CheckpointShare]:
        place = self._checkpoints.at(request, keys, len(keys))
        return [
            CheckpointShare(
                [bytes(key) for key in self._checkpoints.keys(place, group)],
                tuple(self._key_space.parts([group])),
            )
            for group in self._groups.checkpointed
        ]

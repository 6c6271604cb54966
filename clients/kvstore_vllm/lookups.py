"""Each request's keys, and how far the tier can restore it, found off the scheduler's thread."""

import logging
import time
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice, takewhile

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.request import Request

import kvstore
from kvstore import TokenCause
from kvstore.keys import part_keys
from kvstore.wire.packed import leading
from kvstore_vllm import identity
from kvstore_vllm.adapters import Adapters
from kvstore_vllm.checkpoints import Checkpoint, Checkpoints
from kvstore_vllm.groups import CacheGroups
from kvstore_vllm.request_state import RequestState
from kvstore_vllm.sharing import KeySpace

_LOOKUP_THREADS = 4
# Each try costs a round trip, and only a checkpoint that is partly evicted needs another.
_CHECKPOINT_TRIES = 4
_log = logging.getLogger("kvstore.vllm")


@dataclass
class Chain:
    """A request's keys, which grow as it generates."""

    namespace: kvstore.Namespace
    request: Request
    salt: str | None
    adapter: str | None
    media: list[kvstore.Media]
    most_tokens: int
    _keys: list[bytes] = field(default_factory=list)

    def keys(self) -> list[bytes]:
        known = self._keys
        known_tokens = len(known) * self.namespace.block_tokens
        tokens = self.request.all_token_ids[known_tokens : self.most_tokens]
        keys = self.namespace.keys(tokens, self.salt, self.adapter, self.media, after=known)
        self._keys = keys
        return keys


@dataclass(frozen=True)
class Found:
    """A request can continue after `blocks`. The tier has `chain_blocks`, which may be more."""

    blocks: int = 0
    chain_blocks: int = 0
    round_trip_s: float = 0.0
    # A `TokenCause` for each block of the chain.
    causes: bytes = b""

    def cause_of(self, block: int) -> TokenCause | None:
        """None for a block that cannot be shared."""
        return TokenCause(self.causes[block]) if block < len(self.causes) else None


@dataclass(eq=False)
class Prefix:
    """One request's lookups in one key space. Only `Lookups` changes it.

    `chain` stays None if the request's tokens do not determine its KV.
    """

    state: RequestState
    space: KeySpace
    # The keys that the engine's own cache holds.
    held: Container[bytes]
    # How many leading blocks vLLM has found in its cache. `held` may lack some of them.
    local_blocks: int = 0
    chain: Chain | None = None
    found: Found | None = None
    looked_up_at: float = 0.0
    lookup: Future[None] | None = None

    @property
    def looking(self) -> bool:
        return self.lookup is not None and not self.lookup.done()

    def keys(self) -> list[bytes]:
        return self.chain.keys() if self.chain else []

    def storable_keys(self) -> list[bytes]:
        """The tier must get no block past these, now or when the engine drops it."""
        if (max_tokens := self.state.hints.max_tokens) is None:
            return self.keys()
        return self.keys()[: max_tokens // self.space.namespace.block_tokens]


class Lookups:
    """A request has one lookup at a time, so the queue is bounded by the engine's own."""

    def __init__(
        self,
        config: VllmConfig,
        client: kvstore.Client,
        groups: CacheGroups,
        checkpoints: Checkpoints,
    ) -> None:
        self._client = client
        self._groups = groups
        self._checkpoints = checkpoints
        self._adapters = Adapters(identity.adapter_settings(config))
        self._media_is_named = identity.media_is_named_by_content(config)
        self._threads = ThreadPoolExecutor(_LOOKUP_THREADS, "kvstore-lookup")

    def look_up(self, prefix: Prefix) -> None:
        if not prefix.looking:
            prefix.looked_up_at = time.monotonic()
            prefix.lookup = self._threads.submit(self._look_up, prefix)

    def look_up_anew(self, prefix: Prefix) -> None:
        prefix.found = None
        self.look_up(prefix)

    def skip_local_hit(self, prefix: Prefix, local_tokens: int) -> None:
        """Makes lookups begin after vLLM's own hit, and repeats one that stopped inside that hit.

        A block that is being saved before vLLM overwrites it has left `held`, and is not yet in
        the tier. A lookup would stop there, although vLLM can still use the block.
        """
        if prefix.state.must_save or not self._groups.is_dense:
            return
        prefix.local_blocks = local_tokens // self._groups.block_tokens
        if (found := prefix.found) and found.blocks < prefix.local_blocks:
            tier_has_seen_more = found.cause_of(prefix.local_blocks) not in (None, TokenCause.NEW)
            if tier_has_seen_more:
                self.look_up_anew(prefix)

    def end(self, prefix: Prefix) -> None:
        """A request that waited for no lookup may have ended before one, yet needs keys to save."""
        if prefix.lookup:
            prefix.lookup.cancel()
        # Naming an adapter may read its files, which the scheduler's thread must not do.
        if not (prefix.chain or prefix.found or prefix.state.request.lora_request):
            self._derive_keys(prefix)

    def correct(self, prefix: Prefix, blocks: int) -> None:
        """A load has shown that the tier no longer has more than so many."""
        prefix.found = Found(blocks, blocks)

    def pieces_to_keep(
        self, prefix: Prefix, keys: list[bytes]
    ) -> tuple[int, list[bytes], list[bytes]]:
        """Returns how many blocks the tier could restore, their pieces and their checkpoint's.

        For a model with checkpoints it asks the tier, so the scheduler's thread must not call it.
        """
        blocks, checkpoint = len(keys), []
        if self._groups.checkpointed and (blocks := self._last_checkpoint(prefix, keys)[0]):
            place = self._checkpoints.at(prefix.state.request, keys, blocks)
            for group in self._groups.checkpointed:
                own = self._checkpoints.keys(place, group)
                checkpoint += part_keys(own, prefix.space.parts([group]))
        parts = prefix.space.parts(self._groups.chained)
        return blocks, part_keys(keys[:blocks], parts) if parts else [], checkpoint

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _look_up(self, prefix: Prefix) -> None:
        found = Found()
        try:
            if keys := self._derive_keys(prefix):
                found = self._find(prefix, keys)
        except Exception:
            _log.exception("kvstore: a lookup failed, so its request goes without the tier")
            prefix.chain = None
        prefix.found = found

    def _derive_keys(self, prefix: Prefix) -> list[bytes]:
        """The request gets its chain only once that has given keys, so none raises elsewhere."""
        try:
            chain = prefix.chain or self._chain(prefix)
            keys = chain.keys() if chain else []
        except Exception:
            _log.exception("kvstore: a request has no keys, so it goes without the tier")
            chain, keys = None, []
        prefix.chain = chain
        return keys

    def _find(self, prefix: Prefix, keys: list[bytes]) -> Found:
        # The tier may have a chain's tail and leave its head to this engine.
        held = () if prefix.state.must_save else prefix.held
        first = min(prefix.local_blocks, len(keys))
        first += len(list(takewhile(held.__contains__, keys[first:])))
        parts = prefix.space.parts(self._groups.chained)
        pieces = part_keys(keys[first:], parts)
        # If the engine lacks one of its blocks after all, it has evicted that since.
        causes = np.full(len(keys), TokenCause.EVICTED, np.uint8)
        started, chain_blocks = time.monotonic(), len(keys)
        if parts:
            causes[first:] = self._client.explain(pieces).reshape(-1, len(parts)).max(axis=1)
            chain_blocks = first + leading(causes[first:] < TokenCause.NEW)
        round_trip_s, blocks = time.monotonic() - started, chain_blocks
        if self._groups.checkpointed:
            reusable = self._groups.reusable_blocks(prefix.state.request.num_tokens)
            blocks, tier = self._last_checkpoint(prefix, keys[: min(chain_blocks, reusable)])
            if not parts:  # The checkpoint is all that such a model stores.
                chain_blocks, causes[:blocks], causes[blocks:] = blocks, tier, TokenCause.NEW
        if earlier := prefix.found:
            # The earlier lookup has fetched blocks into memory, and they count where they were.
            before = np.frombuffer(earlier.causes, np.uint8)[:chain_blocks]
            was_stored = np.flatnonzero(before < TokenCause.NEW)
            causes[was_stored] = np.maximum(causes[was_stored], before[was_stored])
        return Found(blocks, chain_blocks, round_trip_s, causes.tobytes())

    def _last_checkpoint(self, prefix: Prefix, keys: list[bytes]) -> tuple[int, int]:
        """Returns the blocks before the latest whole checkpoint, and the cause of a hit on that.

        It asks about one piece at every block, and then about all pieces of the latest found.
        """
        request = prefix.state.request
        places = {n: self._checkpoints.at(request, keys, n) for n in range(len(keys), 0, -1)}
        first_pieces = {n: self._first_piece(prefix.space, place) for n, place in places.items()}
        asked = list(filter(None, first_pieces.values()))
        if not places or (present := self._client.present(asked, by_key_too=False)) is None:
            return 0, TokenCause.NEW
        absent = {piece for piece, is_there in zip(asked, present, strict=True) if not is_there}
        candidates = (n for n, piece in first_pieces.items() if piece not in absent)
        for blocks in islice(candidates, _CHECKPOINT_TRIES):
            worst: int = TokenCause.MEMORY
            for group in self._groups.checkpointed:
                block_keys = self._checkpoints.keys(places[blocks], group)
                pieces = part_keys(block_keys, prefix.space.parts([group]))
                if pieces and worst < TokenCause.NEW:
                    worst = int(self._client.explain(pieces).max(initial=worst))
            if worst < TokenCause.NEW:
                return blocks, worst
        return 0, TokenCause.NEW

    def _first_piece(self, space: KeySpace, checkpoint: Checkpoint) -> bytes | None:
        for group in self._groups.checkpointed:
            if keys := self._checkpoints.keys(checkpoint, group, most=1):
                return part_keys(keys, space.layouts[group.index][0].parts[:1])[0]
        return None

    def _chain(self, prefix: Prefix) -> Chain | None:
        request, namespace = prefix.state.request, prefix.space.namespace
        # A streaming session's tokens may be taken back.
        if request.prompt_embeds is not None or request.resumable:
            return None
        adapter = None
        if request.lora_request and not (adapter := self._adapters.name(request.lora_request)):
            return None
        media = [
            kvstore.Media(item.mm_position.offset, item.identifier) for item in request.mm_features
        ]
        most_tokens = prefix.space.most_blocks(self._groups.chained) * namespace.block_tokens
        if media and not self._media_is_named:
            most_tokens = min(most_tokens, min(media).start_token)
        return Chain(namespace, request, prefix.state.salt, adapter, media, most_tokens)

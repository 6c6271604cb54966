"""The public client: `connect`, and the `lookup`, `get` and `put` that it leads to."""

import math
import os
import time
import weakref
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from typing import Any, Self

from kvstore.base.labels import is_valid_model_name, model_tag
from kvstore.base.limits import (
    MAX_LEASE_S,
    MAX_PIN_S,
    MAX_SHARDS,
    MAX_TTL_S,
)
from kvstore.base.token_causes import TokenCauses
from kvstore.client import calls
from kvstore.client.as_buffers import as_buffers
from kvstore.client.buffers import Buffers, StreamedBuffers
from kvstore.client.cluster_view import ClusterView
from kvstore.client.connection_pool import TRANSPORTS
from kvstore.client.recent import Recent
from kvstore.client.replica import Replica
from kvstore.client.scatter_gather import ScatterGather
from kvstore.client.scoring import Profile, Prompt, Score, describe, score
from kvstore.client.traffic import LookedUp
from kvstore.keys import KEY_BYTES, Namespace, salt_tag
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import DEFAULT_ADDRESS, Address
from kvstore.wire.control import Credentials
from kvstore.wire.deadline import Deadline
from kvstore.wire.packed import pack_keys
from kvstore.wire.tls import Tls
from kvstore.wire.tokens import token_source, token_variables

_MAX_MODEL_NAMES = 16


def connect(
    address: str | Sequence[str] = DEFAULT_ADDRESS,
    transport: str = "auto",
    token: str | None = None,
    *,
    timeout_s: float = 2.0,
    tls: Tls | None = None,
    token_file: str | os.PathLike[str] | None = None,
) -> "Client":
    """A client for the shard at `address` and the rest of its cluster, whether or not that is up.

    `address` may be several, in a list or with commas between them. `token` and `token_file`
    default to KVSTORE_TOKEN and KVSTORE_TOKEN_FILE, and `tls` to the KVSTORE_TLS_* variables. The
    files are read again when they change.

    `timeout_s` is the longest that a call waits for a silent shard. It is also a call's default
    deadline, plus a second for each 50 MB of its blocks.
    """
    if transport not in TRANSPORTS:
        raise ValueError(f"transport must be one of {', '.join(TRANSPORTS)}, not {transport!r}")
    if not isinstance(token, str | None):
        raise TypeError(f"token must be a string or None, not {type(token).__name__}")
    if not 0 < timeout_s <= MAX_LEASE_S:
        raise ValueError(f"timeout_s must be over 0 and at most {MAX_LEASE_S:g}, not {timeout_s}")
    seeds = address.split(",") if isinstance(address, str) else address
    seeds = [seed for seed in seeds if seed.strip()]
    if not 1 <= len(seeds) <= MAX_SHARDS:
        raise ValueError(f"give from 1 to {MAX_SHARDS} addresses, not {len(seeds)}")
    if token is None and token_file is None:
        token, token_file = token_variables()
    if tls := tls or Tls.from_variables():
        _ = tls.client_context  # a bad file is the caller's mistake
    addresses = list(dict.fromkeys(map(Address.parse, seeds)))
    credentials = Credentials(token_source(token, token_file), tls)
    return Client(ClusterView(addresses, transport, credentials, timeout_s))


class Client:
    """Reads and writes blocks in the tier. Engine connectors get one from `connect`.

    It checks a call's arguments and sets its deadline, and `ScatterGather` takes it to the shards.
    A slow, full or dead tier gives a short count, and only a caller's mistake raises. `deadline_s`,
    where given, bounds the whole call.

    The client has no lock of its own. Any number of threads may use it, and so may both sides of a
    fork.
    """

    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._scatter_gather = ScatterGather(view)
        self._last_profiles = Recent[Profile | None]()
        self._closer = weakref.finalize(self, view.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._closer()

    @property
    def transport(self) -> str | None:
        """The transport to the first shard that answers, or None while none does."""
        return self._view.transport

    def lookup(
        self, keys: Sequence[bytes], *, deadline_s: float | None = None, is_prompt: bool = True
    ) -> int:
        """Returns how many leading blocks are stored, and starts to fetch those below memory.

        The keys count as one prompt in `kvstore forecast` and in each model's hit rate. Pass
        `is_prompt=False` for a part of a prompt, or for one that was looked up before.
        """
        packed_keys = pack_keys(keys)
        count = self._scatter_gather.look_up(keys, packed_keys, self._deadline(deadline_s))
        if is_prompt and packed_keys:
            self._view.traffic.add(
                LookedUp(time.monotonic(), packed_keys, count, keys[0], keys[-1])
            )
        return count

    def explain(self, keys: Sequence[bytes], *, deadline_s: float | None = None) -> TokenCauses:
        """Does what `lookup` does, and returns an array with a `TokenCause` for each key.

        That is the tier which has the block, or why it is missed. The keys do not count as a
        prompt, so an engine that calls this tells of its prompts with `Replica.account`.
        """
        return self._scatter_gather.explain(keys, self._deadline(deadline_s))

    def get(
        self,
        keys: Sequence[bytes],
        into: Any,
        *,
        deadline_s: float | None = None,
        reported: bool = False,
    ) -> int:
        """Fills the leading buffers and returns how many. The others may hold anything afterwards.

        Pass `reported=True`, here and to `put`, if `Replica.use` reports this prompt. The tier then
        counts the prompt as one use and not two.
        """
        if isinstance(into, StreamedBuffers):
            buffers = into.pacing(deadline := self._deadline(deadline_s))
        else:
            buffers = as_buffers(into, len(keys), writable=True)
            deadline = self._deadline(deadline_s, buffers)
        return self._scatter_gather.read(keys, buffers, deadline, reported)

    def put(
        self,
        keys: Sequence[bytes],
        blocks: Any,
        parent: bytes | None = None,
        *,
        deadline_s: float | None = None,
        model: str | None = None,
        reported: bool = False,
        checkpoint: bool = False,
        required: bool = False,
        ttl_s: float | None = None,
        age_s: float = 0.0,
        salt: str | bytes | None = None,
    ) -> int:
        """Sends the blocks that the tier lacks, and says how many leading ones are now stored.

        `parent` is the key before the first, when a chain is stored in several calls. `model` is
        the name for `kvstore purge`. It defaults to that of the Namespace that made the keys.

        `checkpoint` says that the blocks are pieces of the state that a model needs to continue
        after `parent`, such as recurrent state or an attention window. Put them after their chain,
        in one call or several. Eviction then treats the checkpoint and its prefix as one.

        A full tier may decline a session's turn in favour of sessions that will be back sooner,
        unless it is `required`. With `ttl_s`, the blocks that this call stores are erased after so
        long. `age_s` says how long ago their last request was, so that a purge since then still
        holds. `salt` is for `kvstore purge --salt`, and defaults to the one that made the keys.
        """
        if ttl_s is not None:
            _check_seconds("ttl_s", ttl_s, MAX_TTL_S)
        if age_s:
            _check_seconds("age_s", age_s, MAX_TTL_S)
        buffers, first_key = as_buffers(blocks, len(keys), writable=False), next(iter(keys), None)
        origin = calls.PutOrigin(
            parent=b"" if parent is None else pack_keys([parent]),
            model=model or getattr(first_key, "model", ""),
            salt=salt_tag(salt) or getattr(first_key, "salt", 0),
            ttl_s=ttl_s or 0.0,
            age_s=age_s,
            may_decline=not required,
            kind=pb.REPORTED if reported else pb.NEW,
            checkpoint=checkpoint,
        )
        deadline = self._deadline(deadline_s, buffers)
        return self._scatter_gather.write(keys, buffers, origin, deadline)

    def pin(
        self,
        keys: Sequence[bytes],
        seconds: float,
        *,
        name: str | None = None,
        deadline_s: float | None = None,
    ) -> int:
        """Keeps the leading stored blocks from eviction, and returns how many are kept so long.

        That is fewer than are stored if the tenant's pins have reached their bound. A pin that has
        a `name` can be ended by that name alone.
        """
        _check_seconds("seconds", seconds, MAX_PIN_S)
        request = pb.Pin(name=_pin_name(keys, name), lasts_ms=math.ceil(seconds * 1000))
        return self._scatter_gather.pin(keys, request, self._deadline(deadline_s))

    def unpin(
        self,
        keys: Sequence[bytes] = (),
        *,
        name: str | None = None,
        deadline_s: float | None = None,
    ) -> None:
        """Ends the pins of this chain or name. Blocks that other pins cover stay pinned."""
        request = pb.Pin(keys=pack_keys(keys), name=_pin_name(keys, name))
        self._scatter_gather.unpin(request, self._deadline(deadline_s))

    def prefetch(self, keys: Sequence[bytes]) -> None:
        """Starts to bring blocks from the lower tiers into memory, and returns at once."""
        pack_keys(keys)
        self._view.run_later(
            partial(self._scatter_gather.prefetch, list(keys), self._deadline(None))
        )

    def present(
        self, keys: Sequence[bytes], *, deadline_s: float | None = None, by_key_too: bool = True
    ) -> list[bool] | None:
        """Returns whether each block is stored, or None while no shard answers.

        Unlike `lookup`, it fetches nothing into memory and is not counted in the hit rate. Pass
        `by_key_too=False` if the blocks are only ever stored under keys that know their runs, and
        a cluster then asks fewer shards about the missing ones.
        """
        deadline = self._deadline(deadline_s)
        present: list[bool] = self._scatter_gather.present(keys, deadline, by_key_too).tolist()
        return present if self.transport else None

    def replica(
        self,
        name: str,
        space: Namespace | None = None,
        parts: Sequence[str] = (),
        *,
        block_bytes: int = 0,
        model: str | None = None,
        served_names: Sequence[str] = (),
    ) -> Replica:
        """Starts to tell the tier what an engine holds in a cache of its own.

        `kvstore purge` then also knows the model by its `served_names`.
        """
        profile = describe(name, space, parts)
        profile.block_bytes = block_bytes
        model = model or (space.model if space else "")
        profile.model_tag = model_tag(model)
        for each in list(dict.fromkeys([model, *served_names]))[:_MAX_MODEL_NAMES]:
            if is_valid_model_name(each):
                profile.model_names.append(each)
        return Replica(self._view, profile)

    def replicas(self, *, deadline_s: float | None = None) -> list[Profile]:
        """Returns the profiles of the replicas that are reporting to the tier."""
        located = self._scatter_gather.locate([], [], self._deadline(deadline_s))
        return list(map(Profile.of, located.profiles))

    def score(
        self,
        token_ids: Any,
        replicas: Sequence[str] | None = None,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        deadline_s: float | None = None,
    ) -> list[Score]:
        """How soon each of the named replicas, or of all, would answer this prompt."""
        scored = self.score_with_profiles(
            token_ids, replicas, salt=salt, adapter=adapter, deadline_s=deadline_s
        )
        return [each for each, _ in scored]

    def score_with_profiles(
        self,
        token_ids: Any,
        replicas: Sequence[str] | None = None,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        deadline_s: float | None = None,
        every_part: bool = True,
    ) -> list[tuple[Score, Profile | None]]:
        """As `score`, with the profile of each replica that is known.

        Without `every_part`, a block that is stored in several parts is judged by one of them.
        """
        locate = partial(self._scatter_gather.locate, deadline=self._deadline(deadline_s))
        if replicas is not None and not replicas:
            return []
        names, prompt = replicas or (), Prompt(token_ids, salt, adapter)
        # A router with several models asks about other replicas for each.
        asked = repr(next(iter(names), None)).encode()
        scored = score(locate, prompt, names, every_part, self._last_profiles.get(asked))
        self._last_profiles.note(asked, next((each for _, each in scored if each), None))
        return scored

    def _deadline(self, deadline_s: float | None, buffers: Buffers | None = None) -> Deadline:
        timeout_s = self._view.timeout_s
        if deadline_s is None:
            return Deadline.allowing(timeout_s, int(buffers.sizes.sum()) if buffers else 0)
        if not math.isfinite(deadline_s):
            raise ValueError(f"deadline_s must be a finite number of seconds, not {deadline_s}")
        return Deadline(time.monotonic() + deadline_s, timeout_s)


def _check_seconds(argument: str, seconds: float, most_s: float) -> None:
    if not 0 < seconds <= most_s:
        raise ValueError(f"{argument} must be over 0 and at most {most_s}, not {seconds}")


def _pin_name(keys: Sequence[bytes], name: str | None) -> bytes:
    if name is None and len(keys):
        return pack_keys(keys[-1:])
    return sha256((name or "").encode(errors="surrogatepass")).digest()[:KEY_BYTES]

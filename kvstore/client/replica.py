"""Tells the tier what an engine holds, and hears which blocks the tier wants from it."""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.base.limits import MAX_CHANGES_PER_REPORT, MAX_KEYS_PER_CALL
from kvstore.base.prompts import Prompt, session_tag, whole_prompt
from kvstore.base.token_causes import TokenCause
from kvstore.client import calls
from kvstore.client.cluster_view import ClusterView, LiveShards
from kvstore.client.recent import Recent
from kvstore.client.shard_client import HEARTBEAT_S, HEARTBEATS_PER_S, RETRY_S, ShardClient
from kvstore.client.traffic import ServedPrompt
from kvstore.keys import part_keys
from kvstore.wire import packed
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.deadline import Deadline

# The queue is no longer than one report can carry.
MAX_WAITING_CHANGES = MAX_CHANGES_PER_REPORT
# A shard forgets a replica that has missed this many reports.
_MISSED_REPORTS = 5
_HELD_KEYS_PER_REPORT = 16_384


@dataclass(eq=False)
class _Change:
    """One queued call of `use`, `drop` or `flush`, and the future for the tier's answer."""

    blocks: list[bytes]
    # The keys and positions are filled in later, separately for each shard.
    message: pb.Change
    wanted: Future[list[bool]] = field(default_factory=Future)

    def resolve_unreported(self) -> None:
        """Answers without the tier: used blocks should be put, and dropped ones should not."""
        self.wanted.set_result([self.message.kind == pb.Change.USED] * len(self.blocks))


class Replica:
    """Reports what one engine holds in its own cache. Connectors get one from `Client.replica`.

    The tier uses the reports to avoid keeping blocks that an engine already has, and to score
    replicas for routers. `use` and `drop` take the keys of whole blocks, heads first. Their futures
    say which of those blocks to `put`, with `reported=True`.

    A background thread sends the reports, so only `flush` and `close` wait for the tier. The lock
    guards the queue of changes, the set of held keys and the profile.
    """

    def __init__(self, view: ClusterView, profile: pb.Profile) -> None:
        self._view = view
        self._profile = profile
        self._parts = list(profile.parts)
        self._parts_per_block = len(self._parts) or 1
        self._run_id = secrets.randbits(64)
        self._lock = threading.Lock()
        self._wake = threading.Condition(self._lock)
        self._waiting: deque[_Change] = deque()
        self._closed = False
        # The keys that the engine holds, not counting the changes that are still queued.
        self._held: set[bytes] = set()
        self._overflowed = False
        # The shards that have heard all that we hold, and the cluster in which that was so.
        self._synced: set[ShardClient] = set()
        self._clients: list[ShardClient] = []
        self._digest = 0
        self._resync_at = 0.0
        # In a cluster: each reported prompt by its last key, for when it is reported again.
        self._prompts = Recent[Prompt]()
        self._thread = threading.Thread(
            target=self._report_loop, name="kvstore-report", daemon=True
        )
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def use(
        self,
        keys: Sequence[bytes],
        local_blocks: int = 0,
        loaded_blocks: int = 0,
        *,
        told_blocks: int = 0,
        answer_tokens: int = 0,
        session: str | None = None,
    ) -> Future[list[bool]]:
        """Reports that a prompt used this chain, which the engine holds from now on.

        The engine had the first `local_blocks`, and loads the next `loaded_blocks`. When decoding
        has made the chain longer, report it again with its earlier length as `told_blocks`.
        `answer_tokens` and the engine's id for the `session` help to predict the next turn.
        """
        message = pb.Change(
            kind=pb.Change.USED,
            chain_blocks=len(keys),
            local_blocks=local_blocks,
            reused_blocks=local_blocks + loaded_blocks,
            told_blocks=told_blocks,
            answer_tokens=answer_tokens,
            session=session_tag(session),
        )
        return self._enqueue(keys, message)

    def drop(self, keys: Sequence[bytes]) -> Future[list[bool]]:
        """Reports blocks that the engine will soon overwrite."""
        return self._enqueue(keys, pb.Change(kind=pb.Change.DROPPED))

    def account(
        self,
        keys: Sequence[bytes],
        tokens_by_cause: Mapping[TokenCause, int],
        *,
        answer_tokens: int = 0,
        engine_blocks: int = 0,
        checkpoint_bytes: int = 0,
    ) -> None:
        """Tells the tier of a finished request, for `kvstore top`, `forecast` and `trace record`.

        `keys` are its whole chain, and the tokens add up to its prompt. `engine_blocks` is the size
        of the engine's own cache, and `checkpoint_bytes` that of one of the model's checkpoints.
        """
        profile = self._profile
        hit_tokens = sum(tokens for cause, tokens in tokens_by_cause.items() if cause.is_hit)
        message = pb.Served(
            tokens=sum(tokens_by_cause.values()),
            block_tokens=profile.block_tokens,
            parts=self._parts_per_block,
            hit_blocks=round(hit_tokens / profile.block_tokens) if profile.block_tokens else 0,
            replica=self._run_id,
            block_bytes=profile.block_bytes,
            checkpoint_bytes=checkpoint_bytes,
            engine_blocks=engine_blocks,
            answer_tokens=answer_tokens,
        )
        model = next(iter(profile.model_names), "")
        prompt = ServedPrompt(
            time.monotonic(), packed.pack_keys(keys), model, message, dict(tokens_by_cause)
        )
        self._view.traffic.add(prompt)

    def pace(
        self, prefill_s_per_token: float = 0, load_s_per_token: float = 0, queued_tokens: int = 0
    ) -> None:
        """Sets the speeds and queue that the next report gives, for scoring and for eviction."""
        for seconds in (prefill_s_per_token, load_s_per_token):
            if not 0 <= seconds < math.inf:
                raise ValueError(f"a token cannot take {seconds} s")
        with self._lock:
            self._profile.prefill_s_per_token = prefill_s_per_token
            self._profile.load_s_per_token = load_s_per_token
            self._profile.queued_tokens = queued_tokens

    def flush(self) -> None:
        """Waits until every shard that answers has received the changes made so far."""
        wait([self._enqueue([], pb.Change(kind=pb.Change.HELD))], 4 * self._view.timeout_s)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._wake.notify()
        self._thread.join(self._view.timeout_s)

    def _enqueue(self, keys: Sequence[bytes], message: pb.Change) -> Future[list[bool]]:
        packed.pack_keys(keys)
        if len(keys) * self._parts_per_block > MAX_KEYS_PER_CALL:
            raise ValueError(f"{len(keys)} blocks have over {MAX_KEYS_PER_CALL} parts")
        change = _Change(list(keys), message)
        change.wanted.set_running_or_notify_cancel()
        with self._lock:
            if self._closed:
                change.resolve_unreported()
                return change.wanted
            self._waiting.append(change)
            if len(self._waiting) > MAX_WAITING_CHANGES:
                self._dequeue().resolve_unreported()
                self._overflowed = True
            self._wake.notify()
        return change.wanted

    def _dequeue(self) -> _Change:
        change = self._waiting.popleft()
        if change.message.kind == pb.Change.DROPPED:
            self._held.difference_update(change.blocks)
        else:
            self._held.update(change.blocks)
        return change

    def _report_loop(self) -> None:
        due_at = 0.0
        try:
            while True:
                with self._lock:
                    self._wake.wait_for(
                        lambda: self._waiting or self._closed, due_at - time.monotonic()
                    )
                if self._closed:
                    return self._unregister()
                shards = self._view.live_shards(self._deadline())
                self._resync(shards)
                if to_all := time.monotonic() >= due_at:
                    due_at = time.monotonic() + self._report_interval_s()
                self._report_changes(shards, to_all)
                if len(self._synced) < len(shards.clients):
                    due_at = min(due_at, time.monotonic() + RETRY_S)
        except (RuntimeError, ValueError):
            if not self._view.closed and threading.main_thread().is_alive():
                raise
        finally:
            with self._lock:
                self._closed = True
                while self._waiting:
                    self._dequeue().resolve_unreported()

    def _resync(self, shards: LiveShards) -> None:
        """Sends all held keys to each shard that is new, has forgotten us or missed a change."""
        with self._lock:
            digest = self._view.topology.digest
            if self._overflowed or shards.clients != self._clients or digest != self._digest:
                self._synced, self._overflowed = set(), False
                self._clients, self._digest = shards.clients, digest
            if not (
                clients := [x for x in shards.clients if x not in self._synced and x.transport]
            ):
                return
            if time.monotonic() < self._resync_at:
                return
            held = list(self._held)
        keys, positions_by_shard = self._split(shards, held)

        def resync(shard: ShardClient) -> None:
            own = keys[positions_by_shard.get(shard, np.arange(0))]
            for first in range(0, len(own) or 1, _HELD_KEYS_PER_REPORT):
                some = own[first : first + _HELD_KEYS_PER_REPORT].tobytes()
                if not self._report(shard, [pb.Change(kind=pb.Change.HELD, keys=some)], not first):
                    return
            self._synced.add(shard)

        self._view.run_parallel(partial(resync, shard) for shard in clients)
        if not self._synced.issuperset(clients):
            self._resync_at = time.monotonic() + HEARTBEAT_S

    def _report_changes(self, shards: LiveShards, to_all: bool) -> None:
        changes = list(self._dequeue_batch())
        try:
            to_all |= any(not change.blocks for change in changes)
            sent: dict[ShardClient, list[tuple[int, Numbers, pb.Change]]] = {
                shard: [] for shard in shards.clients if to_all
            }
            for number, change in enumerate(changes):
                keys, positions_by_shard = self._split(shards, change.blocks)
                is_use = change.message.kind == pb.Change.USED and change.blocks
                if is_use and not shards.is_single:
                    self._add_prompt(change, keys, positions_by_shard)
                for shard, at in positions_by_shard.items():
                    message = pb.Change(keys=keys[at].tobytes())
                    message.MergeFrom(change.message)
                    if message.kind == pb.Change.USED:
                        message.positions = packed.pack_numbers(at // self._parts_per_block)
                    sent.setdefault(shard, []).append((number, at, message))
            wanted = [np.zeros(len(change.blocks), np.bool_) for change in changes]
            if sent:
                self._view.run_parallel(partial(self._send, *each, wanted) for each in sent.items())
            for change, flags in zip(changes, wanted, strict=True):
                change.wanted.set_result(flags.tolist())
        finally:
            for change in changes:
                if not change.wanted.done():
                    change.resolve_unreported()

    def _add_prompt(
        self, change: _Change, keys: np.ndarray, positions_by_shard: dict[ShardClient, Numbers]
    ) -> None:
        """Finds out which session a prompt continues, so that all shards are told the same."""
        message, blocks, parts = change.message, change.blocks, self._parts_per_block
        if message.told_blocks:
            prompt = self._prompts.pop(blocks[: message.told_blocks][-1], None)
        else:
            # The blocks that the engine reused are known, so the deepest is not before their last.
            first = max(message.reused_blocks - 1, 0) * parts
            asked = {s: at[at >= first] for s, at in positions_by_shard.items() if at[-1] >= first}
            requests = {
                shard: pb.Request(
                    probe=pb.Probe(
                        other_keys=keys[at].tobytes(), recognize=True, session=message.session
                    )
                )
                for shard, at in asked.items()
                if shard.retains
            }
            wait_s = self._view.usual_wait_s()
            answers = [
                answer
                for shard, reply in calls.ask_each(
                    requests, "probed", self._deadline(), wait_s
                ).items()
                for answer in calls.recognized(reply, asked[shard] // parts)
            ]
            prompt = whole_prompt(answers, len(blocks), blocks[-1])
        if prompt and (described := packed.pack_prompt(prompt)):
            self._prompts.note(blocks[-1], prompt)
            message.prompt.CopyFrom(described)

    def _dequeue_batch(self) -> Iterator[_Change]:
        room = MAX_KEYS_PER_CALL
        with self._lock:
            while (
                self._waiting
                and (room := room - len(self._waiting[0].blocks) * self._parts_per_block) >= 0
            ):
                yield self._dequeue()

    def _send(
        self, shard: ShardClient, changes: list[tuple[int, Numbers, pb.Change]], wanted: list[Flags]
    ) -> None:
        answer = shard in self._synced and self._report(shard, [message for *_, message in changes])
        answers = list(answer.wanted) if answer else []
        if not answer or [len(at) for _, at, _ in changes] != list(map(len, answers)):
            self._synced.discard(shard)
            answers = [
                bytes([message.kind == pb.Change.USED]) * len(at) for _, at, message in changes
            ]
        for (number, at, _), flags in zip(changes, answers, strict=True):
            wanted[number][at[np.frombuffer(flags, np.uint8) != 0] // self._parts_per_block] = True

    def _report(
        self, shard: ShardClient, changes: list[pb.Change], afresh: bool = False
    ) -> pb.Reported | None:
        lasts_ms = (
            0 if self._closed else math.ceil(_MISSED_REPORTS * self._report_interval_s() * 1000)
        )
        with self._lock:
            report = pb.Report(run=self._run_id, lasts_ms=lasts_ms, profile=self._profile)
        report.afresh = afresh
        report.changes.extend(changes)
        reply = calls.ask(shard, pb.Request(report=report), "reported", self._deadline())
        return reply.reported if reply and not reply.reported.unknown else None

    def _unregister(self) -> None:
        if self._synced:
            self._view.run_parallel(partial(self._report, shard, []) for shard in self._synced)

    def _split(
        self, shards: LiveShards, blocks: list[bytes]
    ) -> tuple[np.ndarray, dict[ShardClient, Numbers]]:
        """Returns the keys of the blocks' pieces, and the positions that each shard owns."""
        keys = np.frombuffer(b"".join(part_keys(blocks, self._parts)), KEY)
        return keys, shards.split_by_owner(
            keys, shards.runs_of(blocks).repeat(self._parts_per_block)
        )

    def _report_interval_s(self) -> float:
        return max(HEARTBEAT_S, len(self._clients) / HEARTBEATS_PER_S)

    def _deadline(self) -> Deadline:
        return Deadline.allowing(self._view.timeout_s)

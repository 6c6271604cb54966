"""The client's side of each exchange with one shard. shard.proto describes the frames.

`keys` are packed into one bytes object, and `positions` say which of the call's buffers they belong
to.
"""

import math
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from kvstore.base.arrays import Flags, Numbers, Runs
from kvstore.base.labels import Marks, is_valid_model_name, model_tag
from kvstore.base.limits import MAX_LEASE_S
from kvstore.base.prompts import Prompt
from kvstore.client.buffers import Buffers
from kvstore.client.shard_client import LateError, Question, ShardClient
from kvstore.keys import KEY_BYTES
from kvstore.transport.contract import ClientEnd
from kvstore.wire import packed
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import SLOWEST_BYTES_PER_S, Deadline
from kvstore.wire.packed import ProtocolError

_KEYS_PER_ROUND = 1024
# The shard may wait for a lower tier for this fraction of our timeout, so that it gives up before
# we give up on it.
_SHARD_WAIT_FRACTION = 0.75
_RELEASE = pb.Request(release=pb.Release())
_COMMIT = pb.Request(commit=pb.Commit())


class PutOrigin(NamedTuple):
    """What a put tells the shard about its blocks, besides their keys and sizes.

    A client gives the parent and what `Client.put` was told. A shard that sends blocks to another
    gives their `marks`, and may name a `destination`. The arrays have an entry for each buffer.
    """

    parent: bytes = b""
    model: str = ""
    salt: int = 0
    ttl_s: float = 0.0
    age_s: float = 0.0
    may_decline: bool = False
    # In a cluster: the whole prompt, and the position in it of the first buffer.
    prompt: Prompt | None = None
    first_position: int = 0
    marks: Marks | None = None
    kind: "pb.PutKind.ValueType" = pb.NEW
    checkpoint: bool = False
    runs: Runs | None = None
    destination: "pb.Destination.ValueType" = pb.MEMORY


def look_up(shard: ShardClient, keys: bytes, deadline: Deadline) -> int:
    """Returns how many leading blocks the shard has."""
    request = pb.Request()
    request.lookup.keys = keys

    def exchange(channel: Channel, end: ClientEnd) -> int:
        return _at_most(channel.ask(request, "lookup").lookup.count, len(keys) // KEY_BYTES)

    return shard.call(exchange, deadline)


def ask_each(
    requests: Mapping[ShardClient, pb.Request], answer: str, deadline: Deadline, wait_s: float
) -> dict[ShardClient, pb.Reply]:
    """Sends each shard its frame, and returns the replies that began to arrive within `wait_s`.

    No shard is waited for beyond the time at which it is passed over. All this happens on the
    caller's thread, because waking another thread costs more than a small exchange.
    """
    questions: dict[ShardClient, Question] = {}
    try:
        for shard, request in requests.items():
            own_wait_s = min(wait_s, shard.passed_over_at - time.monotonic())
            if own_wait_s > 0 and (question := shard.ask(request, deadline, own_wait_s)):
                questions[shard] = question
        replies = {shard: shard.hear(questions.pop(shard), answer) for shard in list(questions)}
        return {shard: reply for shard, reply in replies.items() if reply}
    finally:
        for pool, channel, _ in questions.values():
            pool.give_back(channel, reusable=False)


def probed(reply: pb.Reply | None, key_count: int) -> Flags | None:
    """Returns which keys of a Probe the shard has, or None without a fitting reply."""
    if not reply or len(reply.probed.present) != key_count:
        return None
    present: Flags = np.frombuffer(reply.probed.present, np.uint8) != 0
    return present


def recognized(reply: pb.Reply, positions: Numbers) -> list[tuple[int, Prompt]]:
    """Returns the shard's answer for `whole_prompt`, if it gave one about blocks at `positions`."""
    known = reply.probed.known_keys
    if known > len(positions) or not (prompt := packed.unpack_prompt(reply.probed)):
        return []
    return [(int(positions[known - 1]) + 1 if known else 0, prompt)]


def ask(
    shard: ShardClient, request: pb.Request, answer: str, deadline: Deadline
) -> pb.Reply | None:
    """Sends one frame and returns the reply, or None if the shard did not answer."""
    replies = []

    def exchange(channel: Channel, end: ClientEnd) -> int:
        replies.append(channel.ask(request, answer))
        return 0

    shard.call(exchange, deadline)
    return replies[0] if replies else None


def pin(shard: ShardClient, request: pb.Pin, deadline: Deadline) -> int:
    """Returns how many leading blocks the shard has pinned."""

    def exchange(channel: Channel, end: ClientEnd) -> int:
        if not shard.retains:
            shard.errors.report("outdated", "it knows no pins, so upgrade it")
            return 0
        pinned = channel.ask(pb.Request(pin=request), "pinned").pinned
        return _at_most(pinned.count, len(request.keys) // KEY_BYTES)

    return shard.call(exchange, deadline)


def read(
    shard: ShardClient,
    keys: bytes,
    buffers: Buffers,
    positions: Numbers,
    deadline: Deadline,
    reported: bool = False,
    wait_s: float | None = None,
    prompt: Prompt | None = None,
) -> int:
    """Fills the buffers at `positions`, and returns how many leading ones were filled.

    With `wait_s`, it gives up on a shard that has not begun to answer by then.
    """
    sizes = buffers.sizes[positions]
    filled = 0

    def take(channel: Channel, end: ClientEnd, leased: pb.Leased) -> bool:
        """Copies one window of leased blocks, and returns whether another window follows."""
        nonlocal filled
        rest = sizes[filled:]
        if leased.HasField("mismatch"):
            raise _size_error(leased.mismatch, buffers, positions[filled:])
        if count := _at_most(leased.count, max(len(rest) - leased.more, 0)):
            extents = packed.unpack_extents(leased.extents, int(rest[:count].sum()))
            window = positions[filled : filled + count]
            with closing(buffers.through(end).to_fill(window)) as batches:
                end.read(channel, extents, batches)
            if not channel.ask(_RELEASE, "released").released.stood:
                shard.errors.report("lease_lost", "a read outlasted its lease")
                return False
            filled += count
        return leased.more and filled < len(sizes)

    def exchange(channel: Channel, end: ClientEnd) -> int:
        lease = pb.Lease(
            reported=reported, prompt=packed.pack_prompt(prompt), **_describe(keys, sizes, deadline)
        )
        if wait_s is None:
            leased = channel.ask(pb.Request(lease=lease), "leased").leased
        else:
            channel.send(pb.Request(lease=lease))
            if not channel.has_answer(min(wait_s, deadline.wait_s())):
                raise LateError
            leased = channel.expect("leased").leased
        while take(channel, end, leased):
            fetch_s = int(sizes[filled]) / SLOWEST_BYTES_PER_S
            channel.deadline = Deadline(deadline.ends_at, deadline.silence_s + fetch_s)
            leased = channel.expect("leased").leased
            channel.deadline = deadline
            if not leased.count:
                shard.errors.report("lower_tier", "a block came too late or was damaged")
        return filled

    shard.call(exchange, deadline)
    return filled


def write(
    shard: ShardClient,
    keys: bytes,
    buffers: Buffers,
    positions: Numbers,
    origin: PutOrigin,
    deadline: Deadline,
) -> int:
    """Sends the blocks that the shard lacks, and returns how many leading ones it now has."""
    stored, declined = 0, False

    def offer(channel: Channel, end: ClientEnd, most: int) -> tuple[int, bool]:
        """Offers the next blocks. Returns how many were stored, and whether to offer more."""
        nonlocal declined
        offered = positions[stored : stored + most]
        sizes = buffers.sizes[offered]
        described = _describe(packed.some_keys(keys, stored, most), sizes, deadline)
        reserve = _reserve(origin, offered, described)
        if stored > 0 and not origin.checkpoint:
            reserve.parent = packed.some_keys(keys, stored - 1, 1)
        if (reserve.ttl_ms or reserve.expiries) and not shard.retains:
            shard.errors.report("outdated", "it would keep blocks past their expiry, so upgrade it")
            declined = True
            return 0, False
        reserved = channel.ask(pb.Request(reserve=reserve), "reserved").reserved
        declined = reserved.declined
        if reserved.HasField("mismatch"):
            raise _size_error(reserved.mismatch, buffers, offered)
        count = reserved.count
        if len(wanted := packed.unpack_positions(reserved.positions, len(sizes))):
            extents = packed.unpack_extents(reserved.extents, int(sizes[wanted].sum()))
            with closing(buffers.through(end).to_send(offered[wanted])) as batches:
                end.write(channel, extents, batches)
            count = channel.ask(_COMMIT, "committed").committed.count
        return _at_most(count, len(sizes)), count == len(sizes) or (reserved.more and count > 0)

    def exchange(channel: Channel, end: ClientEnd) -> int:
        nonlocal stored
        # A chain that is larger than the shard's memory goes in rounds.
        most, going_on = len(positions), True
        while going_on and stored < len(positions):
            count, going_on = offer(channel, end, most)
            stored, most = stored + count, max(2 * count, _KEYS_PER_ROUND)
        if stored < len(positions) and origin.destination == pb.MEMORY and not declined:
            shard.errors.report("full", f"room for only {stored} of {len(positions)} blocks")
        return stored

    shard.call(exchange, deadline)
    return stored


def _reserve(origin: PutOrigin, offered: Numbers, described: dict[str, Any]) -> pb.Reserve:
    reserve = pb.Reserve(
        parent=origin.parent,
        model=model_tag(origin.model),
        kind=origin.kind,
        checkpoint=origin.checkpoint,
        destination=origin.destination,
        salt=origin.salt,
        ttl_ms=math.ceil(origin.ttl_s * 1000),
        age_ms=math.ceil(origin.age_s * 1000),
        may_decline=origin.may_decline,
        prompt=packed.pack_prompt(origin.prompt),
        **described,
    )
    if is_valid_model_name(origin.model):
        reserve.model_name = origin.model
    if origin.prompt:
        reserve.chain_positions = packed.pack_numbers(offered + origin.first_position)
    if origin.runs is not None:
        reserve.runs = origin.runs[offered].astype("<u4").tobytes()
    if origin.marks is not None:
        marks = origin.marks[offered]
        reserve.labels, reserve.salts = marks["label"].tobytes(), marks["salt"].tobytes()
        if marks["expires_at_ms"].any():
            reserve.expiries = marks["expires_at_ms"].tobytes()
    return reserve


def _size_error(mismatch: pb.SizeMismatch, buffers: Buffers, positions: Numbers) -> ValueError:
    position = positions[_at_most(mismatch.position, len(positions) - 1)]
    return ValueError(
        f"buffer {position} has {buffers.sizes[position]} bytes, "
        f"but the stored block has {mismatch.stored_bytes}"
    )


def _describe(keys: bytes, sizes: Numbers, deadline: Deadline) -> dict[str, Any]:
    """Returns the fields that Lease and Reserve have in common."""
    return {
        "keys": keys,
        "sizes": packed.pack_numbers(sizes),
        "lease_ms": math.ceil(min(deadline.left_s() + deadline.credit_s, MAX_LEASE_S) * 1000),
        "patience_ms": math.ceil(deadline.silence_s * _SHARD_WAIT_FRACTION * 1000),
    }


def _at_most(number: int, most: int) -> int:
    if number > most:
        raise ProtocolError(f"the shard answered {number} where {most} is the most")
    return number

"""Reads the prompts that a running tier's shards have been told of."""

import heapq
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from kvstore.analysis.trace import BLOCK_TOKENS
from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.client.inspection import ask_peers
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, RefusedError, call, read_status
from kvstore.wire.packed import ProtocolError

_TIMEOUT_S = 30.0
# A client's clock is trusted to date its batches for as long as it stays this close to the shards'.
_MAX_DRIFT_US = 2_000_000
_MAX_CLIENTS = 1 << 16


class LivePrompt(NamedTuple):
    """One prompt of live traffic, dated by the shards' clock."""

    at_us: int
    # A prompt whose keys did not come from a `Namespace` counts `BLOCK_TOKENS` for each key.
    tokens: int
    block_tokens: int
    served: pb.Served

    def block_ids(self) -> NDArray[np.uint64]:
        """Joins each block's 32-bit hash to its parent's, so that two blocks hardly ever clash."""
        ids = np.frombuffer(self.served.hashes, "<u4").astype(np.uint64)
        ids[1:] |= ids[:-1] << np.uint64(32)
        return ids


@dataclass
class _ShardLog:
    """One shard's log, and how far it has been read."""

    address: Address
    next_batch: int
    started_at_us: int


class LiveTraffic:
    """One tenant's prompts on all shards of a tier. Each `read` goes on where the last one ended.

    The constructor raises what `read_status` does. Later, a shard that fails is listed in
    `silent_shards`, and is asked again by the next `read`.
    """

    def __init__(self, address: Address, credentials: Credentials, tenant: str | None) -> None:
        self._address, self._credentials = address, credentials
        self.silent_shards: set[str] = set()
        self.left_out_prompts = 0
        self._offset_us_by_client: dict[int, int] = {}
        self._answers = self._ask_statuses()
        self.tenant = tenant if tenant is not None else _only_tenant(self.tenants)
        if self.tenant not in self.tenants:
            raise ValueError(f"there is no tenant {self.tenant!r} that this token may see")
        self._logs: dict[Address, _ShardLog] = {}
        firsts = [self._ask_first(each) for each in self._answers]
        self.policy, self.now_us = firsts[0].policy, max(each.now_us for each in firsts)
        self.size_bytes = sum(each.size_bytes for each in firsts)
        # Before this time, some shard has forgotten its part of the traffic. It is 0 if none has.
        self.whole_from_us = max(
            (each.batches[0].at_us for each in firsts if each.first_batch and each.batches),
            default=0,
        )
        self._ends = dict(zip(self._answers, (each.end_batch for each in firsts), strict=True))

    @property
    def tenants(self) -> list[str]:
        return tenants_of(list(self._answers.values()))

    @property
    def shards(self) -> list[pb.TenantStatus | pb.StatusReply]:
        """The tenant's part of each shard that may hold its blocks."""
        return [
            part
            for answer in self._answers.values()
            for part in answer.tenants or [answer]
            if getattr(part, "name", "") == self.tenant
        ]

    @property
    def registrations(self) -> list[pb.Registration]:
        return list(next(iter(self._answers.values())).cluster.live)

    def skip_history(self) -> None:
        for address, log in self._logs.items():
            log.next_batch = self._ends[address]

    def find_new_shards(self) -> None:
        with suppress(OSError):
            for address in self._ask_statuses():
                self._logs.setdefault(address, _ShardLog(address, 0, 0))

    def read(self) -> Iterator[LivePrompt]:
        """Yields prompts in the order in which shards heard of them, up to a second or so late."""
        streams = [self._batches(log) for log in self._logs.values()]
        for batch in heapq.merge(*streams, key=attrgetter("at_us")):
            try:
                log = pb.ServedLog.FromString(batch.log)
            except DecodeError:
                continue
            self.left_out_prompts += log.left_out_prompts
            made_at_us = self._made_at_us(log, batch.at_us)
            for served in log.prompts:
                blocks, odd_bytes = divmod(len(served.hashes), 4)
                block_tokens = served.block_tokens or BLOCK_TOKENS
                tokens = served.tokens or blocks * block_tokens
                if 0 < tokens < 1 << 32 and not odd_bytes and blocks <= MAX_KEYS_PER_CALL:
                    yield LivePrompt(made_at_us - served.age_us, tokens, block_tokens, served)

    def _made_at_us(self, log: pb.ServedLog, arrived_at_us: int) -> int:
        offsets, offset_us = self._offset_us_by_client, arrived_at_us - log.made_at_us
        if len(offsets) >= _MAX_CLIENTS:
            offsets.clear()
        if abs(offsets.setdefault(log.client, offset_us) - offset_us) > _MAX_DRIFT_US:
            offsets[log.client] = offset_us
        return log.made_at_us + offsets[log.client]

    def _ask_statuses(self) -> dict[Address, pb.StatusReply]:
        own = read_status(self._address, _TIMEOUT_S, self._credentials)
        # The address in Redis may be one that we cannot reach, so the given one stands for it.
        answers = {self._address: own}
        for shard, state, answer in ask_peers(own.cluster, self._credentials):
            if answer and shard.id != own.cluster.id:
                answers[Address.parse(shard.address)] = answer
            elif shard.id != own.cluster.id and state == "no answer":
                self.silent_shards.add(shard.address)
        return answers

    def _ask_first(self, address: Address) -> pb.TrafficReply:
        self._logs[address] = _ShardLog(address, 0, 0)
        try:
            return self._ask(self._logs[address])
        except ProtocolError as error:
            raise RefusedError(f"{address} keeps no traffic, so upgrade it ({error})") from None

    def _ask(self, log: _ShardLog) -> pb.TrafficReply:
        request = pb.TrafficRequest(
            token=self._credentials.token, tenant=self.tenant, first_batch=log.next_batch
        )
        tls = self._credentials.tls
        reply = call(log.address, tls, "ReadTraffic", request, pb.TrafficReply, _TIMEOUT_S)
        has_restarted = log.next_batch and reply.started_at_us != log.started_at_us
        log.started_at_us = reply.started_at_us
        if has_restarted:
            log.next_batch = 0
            return self._ask(log)
        return reply

    def _batches(self, log: _ShardLog) -> Iterator[pb.TrafficBatch]:
        """Stops at the end that the log had at first, or a busy shard could be read for ever."""
        end_batch = None
        try:
            while end_batch is None or log.next_batch < end_batch:
                reply = self._ask(log)
                self.now_us = max(self.now_us, reply.now_us)
                end_batch = end_batch or reply.end_batch
                log.next_batch = reply.first_batch + len(reply.batches)
                if not reply.batches:
                    return
                yield from reply.batches
        except OSError:
            self.silent_shards.add(str(log.address))


def tenants_of(answers: list[pb.StatusReply]) -> list[str]:
    """A shard without --tenants has one tenant, whose name is empty."""
    return sorted({tenant.name for answer in answers for tenant in answer.tenants}) or [""]


def _only_tenant(names: list[str]) -> str:
    if len(names) > 1:
        raise ValueError(f"give --tenant one of {', '.join(names)}, or that tenant's --token")
    return names[0]

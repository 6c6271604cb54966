"""Moves blocks to the shards that own them, and drops them here once that is safe."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.base.rendezvous import RendezvousHash
from kvstore.shard.cluster.local_blocks import LocalBlocks
from kvstore.shard.cluster.membership import DOWN_AFTER_S, Membership, MembershipView
from kvstore.shard.cluster.migrator import BlockMigrator, RateLimiter
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.control import Credentials

# Every shard and client hears of a change in the cluster within this time.
PROPAGATION_S = 3.0
_TICK_S = 0.1
_RETRY_S = 1.0
# At most this many batches wait to be dropped here. The blocks of any more stay until evicted.
_MAX_WAITING_STEPS = 4096


class _Owners:
    """The shards that own one tenant's keys in one membership view.

    `me` is this shard's index among them, or -1 if it is leaving.
    """

    def __init__(self, view: MembershipView, tenant: str, own_id: str) -> None:
        topology = view.topology(tenant)
        self.members = [member for member in topology.members if not member.leaving]
        self.rendezvous = RendezvousHash(self.members, topology.copies)
        ids = [member.id for member in self.members]
        self.me = ids.index(own_id) if own_id in ids else -1
        self.has_others = len(ids) > (own_id in ids)

    def of(self, keys: np.ndarray) -> Numbers:
        """Returns a row for each key, with the indexes of its owners."""
        return self.rendezvous.rank(keys.tobytes(), self.rendezvous.copies)

    def others_in(self, shards: Numbers) -> list[tuple[pb.Member, Flags]]:
        """Returns each other shard that appears in `shards`, with the rows that it appears in."""
        indexes = np.unique(shards[shards != self.me]).tolist()
        return [(self.members[index], (shards == index).any(axis=1)) for index in indexes]


class HandOff:
    """Sends blocks to other shards: after a change in the cluster, on leaving, and when hot.

    `ClusterAgent` starts it and tells it to leave. One thread does all the sending, so that
    --handoff-rate bounds it all. Other threads only set the state to leaving and read counters, so
    there is no lock.

    The hand-off is settled when every block here is also on its owners. Until then, clients ask
    this shard about every key.
    """

    def __init__(
        self,
        membership: Membership,
        local_blocks: Mapping[str, LocalBlocks],
        credentials: Mapping[str, Credentials],
        bytes_per_s: int,
    ) -> None:
        self.limiter = RateLimiter(bytes_per_s)
        self.waiting_blocks = 0
        self._membership = membership
        self._migrators = {
            tenant: BlockMigrator(local_blocks[tenant], credentials[tenant], self.limiter)
            for tenant in local_blocks
        }
        self._digest = 0
        self._changed_at = self._retry_at = 0.0
        self._settled = self._keeps_blocks = False
        self._handed_off: deque[tuple[float, LocalBlocks, bytes]] = deque(maxlen=_MAX_WAITING_STEPS)
        self._left = threading.Event()

    @property
    def hot_blocks(self) -> int:
        return sum(
            len(each.local_blocks.activity.hot_blocks.copies) for each in self._migrators.values()
        )

    def start(self) -> None:
        threading.Thread(target=self._handoff_loop, name="kvstore-hand-off", daemon=True).start()

    def leave(self, keep_blocks: bool) -> None:
        """Starts to leave. Only a shard that will be back keeps its blocks."""
        self._keeps_blocks = keep_blocks
        if self._membership.own.state == pb.ACTIVE:
            self._membership.own.state = pb.LEAVING
            self._membership.wake()

    def await_left(self, timeout_s: float) -> bool:
        return self._left.wait(timeout_s)

    def leave_within(self, timeout_s: float) -> bool:
        """Leaves but keeps the blocks here. Returns whether all were handed off in time."""
        self.leave(keep_blocks=True)
        moved_at, sent_blocks = time.monotonic(), self.limiter.sent_blocks
        give_up_at = moved_at + timeout_s
        while not self.await_left(_TICK_S):
            now = time.monotonic()
            if self._membership.connected or self.limiter.sent_blocks != sent_blocks:
                moved_at, sent_blocks = now, self.limiter.sent_blocks
            # Give up early if neither Redis nor a shard answers, as when a whole cluster is
            # stopped.
            if now > min(give_up_at, moved_at + DOWN_AFTER_S):
                self.leave_now()
                return False
        return True

    def leave_now(self) -> None:
        """Leaves the cluster at once, without handing anything off."""
        self._keeps_blocks = True
        self._membership.own.state = pb.GONE
        self._membership.heartbeat()

    def orphaned_tenants(self, view: MembershipView) -> list[str]:
        """Returns the tenants whose blocks no other shard may take."""
        own_id = self._membership.own.id
        return [each for each in self._migrators if not _Owners(view, each, own_id).has_others]

    def _handoff_loop(self) -> None:
        own, owners = self._membership.own, {}
        while own.state != pb.GONE:
            time.sleep(_TICK_S)
            view = self._membership.view
            if view.digest != self._digest:
                self._digest, self._changed_at = view.digest, time.monotonic()
                self._settled, self._retry_at = False, 0
                self._handed_off.clear()
                owners = {
                    migrator: _Owners(view, tenant, own.id)
                    for tenant, migrator in self._migrators.items()
                }
            self._migrate_round(owners)
            if own.settled_digest != (settled_digest := self._digest if self._settled else 0):
                own.settled_digest = settled_digest
                self._membership.wake()
            self._drop_handed_off()
            if self._may_finish_leaving(view):
                own.state = pb.GONE
        self._membership.heartbeat()
        for migrator in self._migrators.values() if not self._keeps_blocks else ():
            migrator.local_blocks.forget(migrator.local_blocks.ranked())
        self._left.set()

    def _migrate_round(self, owners_by_migrator: dict[BlockMigrator, _Owners]) -> None:
        """Goes through every block after a change or a failure, and otherwise through new ones."""
        full_pass = not self._settled and time.monotonic() >= self._retry_at
        working_since, complete = time.thread_time(), True
        for migrator, owners in owners_by_migrator.items():
            migrator.start_round(owners.members)
            keys, are_all = migrator.local_blocks.activity.stored.take()
            if owners.has_others:
                keys = migrator.local_blocks.ranked() if full_pass else keys
                complete &= self._send_to_owners(migrator, owners, keys, full_pass) and (
                    are_all or full_pass
                )
            self._refresh_copies(migrator, owners)
            self._copy_hot_blocks(migrator, owners)
        self._settled = complete and (self._settled or full_pass)
        if full_pass and not complete:
            worked_s = time.thread_time() - working_since
            self._retry_at = time.monotonic() + max(_RETRY_S, 10 * worked_s)

    def _send_to_owners(
        self, migrator: BlockMigrator, owners: _Owners, keys: bytes, full_pass: bool
    ) -> bool:
        """Sends blocks to the owners that lack them, and returns whether all owners answered.

        Strays, which are blocks that this shard does not own, are then queued to be dropped here.
        """
        complete = True
        for some, self.waiting_blocks in migrator.steps(keys):
            if self._membership.view.digest != self._digest:
                return False
            shards = owners.of(some)
            strays = (shards != owners.me).all(axis=1)
            # By now clients write every copy of a block themselves, so only strays need sending.
            if not full_pass and time.monotonic() - self._changed_at > PROPAGATION_S:
                some, shards, strays = some[strays], shards[strays], strays[strays]
            for member, theirs in owners.others_in(shards):
                if not migrator.send(some[theirs], member):
                    complete, strays[theirs] = False, False
            if strays.any():
                due_at = time.monotonic() + PROPAGATION_S
                self._handed_off.append((due_at, migrator.local_blocks, some[strays].tobytes()))
            self._copy_hot_blocks(migrator, owners)
        return complete

    def _refresh_copies(self, migrator: BlockMigrator, owners: _Owners) -> None:
        """Tells the other owners which blocks were read here, so their copies do not age."""
        keys, _ = migrator.local_blocks.activity.read.take()
        for some, _ in migrator.steps(keys) if owners.rendezvous.copies > 1 else ():
            shards = owners.of(some)
            ours = (shards == owners.me).any(axis=1)
            for member, theirs in owners.others_in(shards[ours]):
                migrator.send(some[ours][theirs], member, were_read=True)

    def _copy_hot_blocks(self, migrator: BlockMigrator, owners: _Owners) -> None:
        tracker, copied = migrator.local_blocks.activity.hot_blocks, {}
        for key, copies in tracker.take_wanted().items():
            # Only its first owner decides, though every copy is read.
            if (
                owners.has_others
                and (shards := owners.rendezvous.rank(key, copies))[0, 0] == owners.me
            ):
                for member, _ in owners.others_in(shards):
                    migrator.send(np.frombuffer(key, KEY), member, pb.HOT_COPY)
                copied[key] = shards.shape[1]
        if copied or tracker.copies:
            tracker.note_copied(copied, time.monotonic())

    def _drop_handed_off(self) -> None:
        """Drops strays once every shard knows of the change, so that none sends them back."""
        membership = self._membership
        if not membership.connected or membership.view.digest != self._digest:
            return
        keys_by_source: dict[LocalBlocks, list[bytes]] = defaultdict(list)
        while self._handed_off and self._handed_off[0][0] < time.monotonic():
            _, local_blocks, keys = self._handed_off.popleft()
            keys_by_source[local_blocks].append(keys)
        if membership.own.state == pb.ACTIVE:
            for local_blocks, parts in keys_by_source.items():
                local_blocks.forget(b"".join(parts))  # at once, as each call takes linear time

    def _may_finish_leaving(self, view: MembershipView) -> bool:
        me = view.live.get(self._membership.own.id)
        if not (me and me.state == pb.LEAVING):
            return False
        if not any(each.state == pb.ACTIVE for each in view.live.values()):
            return self._keeps_blocks
        if not self._keeps_blocks and self.orphaned_tenants(view):
            return False
        # A client that has not yet heard that we are leaving may still put blocks here.
        return self._settled and time.monotonic() - self._changed_at > PROPAGATION_S

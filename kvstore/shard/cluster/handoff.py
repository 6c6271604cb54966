"""Moves blocks to the shards that own them, and drops them here once that is safe."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

from kvstore.base.background import keep_running, with_pauses
from kvstore.keys import KEY_BYTES
from kvstore.shard.cluster.copies import Copies, Occasion
from kvstore.shard.cluster.local_blocks import LocalBlocks
from kvstore.shard.cluster.membership import DOWN_AFTER_S, Membership, MembershipView
from kvstore.shard.cluster.migrator import BlockMigrator, RateLimiter
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.control import Credentials

# Every shard and client hears of a change in the cluster within this time.
PROPAGATION_S = 3.0
_TICK_S = 0.1
_RETRY_S = 1.0
_REFRESH_S = 1.0
# At most this many batches wait to be dropped here. The blocks of any more stay until evicted.
_MAX_WAITING_STEPS = 1 << 16


class HandOff:
    """Sends blocks to other shards: as spare copies, after a change, on leaving, and when hot.

    `ClusterAgent` starts it and tells it to leave. One thread does all the sending, so that
    --handoff-rate bounds it all. Other threads only set the state to leaving and read counters, so
    there is no lock.

    After a change it makes a *pass* over all blocks, and attends to new ones in between. It is
    settled once every holder has answered for every block. Until then, clients ask this shard
    about every key that they miss.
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
        self._copies: list[Copies] = []
        self._digest = 0
        self._changed_at = self._retry_at = 0.0
        self._pass: Iterator[None] | None = None
        self._settled = self._pass_is_whole = self._keeps_blocks = False
        self._occasion = Occasion.CHANGE
        # Each has a time, and keys to drop then: altogether, or only from memory.
        self._handed_off: deque[tuple[float, LocalBlocks, bytes, bool]] = deque(
            maxlen=_MAX_WAITING_STEPS
        )
        self._left = threading.Event()

    @property
    def hot_blocks(self) -> int:
        trackers = [each.local_blocks.activity.hot_blocks for each in self._migrators.values()]
        return sum(len(run.keys) for each in trackers for run in each.copied.values()) // KEY_BYTES

    def start(self) -> None:
        keep_running("hand-off", self._handoff_loop)

    def leave(self, keep_blocks: bool, is_removed: bool) -> None:
        """Starts to leave. A shard that may be back keeps its blocks."""
        self._keeps_blocks = keep_blocks
        self._occasion = Occasion.REMOVAL if is_removed else Occasion.RESTART
        if self._membership.own.state == pb.ACTIVE:
            self._membership.own.state = pb.LEAVING
            self._membership.wake()

    def await_left(self, timeout_s: float) -> bool:
        return self._left.wait(timeout_s)

    def leave_within(self, timeout_s: float, is_removed: bool) -> bool:
        """Leaves but keeps the blocks here. Returns whether all were handed off in time."""
        self.leave(keep_blocks=True, is_removed=is_removed)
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
        copies = zip(self._migrators, self._copies_in(view), strict=True)
        return [tenant for tenant, each in copies if not each.has_others]

    def _copies_in(self, view: MembershipView) -> list[Copies]:
        own_id = self._membership.own.id
        return [Copies(view, name, own_id, each) for name, each in self._migrators.items()]

    def _handoff_loop(self) -> None:
        own = self._membership.own
        self._digest = 0  # After a crash of this thread, everything is looked at again.
        while own.state != pb.GONE:
            if (view := self._membership.view).digest != self._digest:
                self._adopt(view)
            for copies in self._copies:
                self._follow_clients(copies)
            self._advance_pass()
            if own.settled_digest != (settled_digest := self._digest if self._settled else 0):
                own.settled_digest = settled_digest
                self._membership.wake()
            self._drop_handed_off()
            if self._may_finish_leaving(view):
                own.state = pb.GONE
        self._membership.heartbeat()
        for copies in self._copies:
            copies.blocks.activity.makes_spares = False
            for keys in () if self._keeps_blocks else copies.blocks.ranked():
                copies.blocks.forget(keys)
        self._left.set()

    def _adopt(self, view: MembershipView) -> None:
        self._digest, self._changed_at = view.digest, time.monotonic()
        self._settled, self._retry_at, self._pass = False, 0, None
        self._handed_off.clear()
        self._copies = self._copies_in(view)
        for copies in self._copies:
            copies.migrator.start_pass(copies.members)
            copies.blocks.activity.makes_spares = copies.makes_spares

    def _follow_clients(self, copies: Copies) -> None:
        """Places the blocks that clients stored, and refreshes the copies of those they use."""
        activity = copies.blocks.activity
        keys, are_all = activity.stored.take()
        # Until they have heard of a change, clients may leave out a new owner.
        is_recent = time.monotonic() - self._changed_at < PROPAGATION_S
        for some in copies.migrator.steps(keys) if copies.has_others else ():
            if self._membership.view.digest != self._digest:
                break
            are_all &= self._place(copies, some, Occasion.USE, to_other_owners=is_recent)
        activity.stored.done()
        if not are_all:
            self._settled = self._pass_is_whole = False

        if time.monotonic() - activity.refreshed_at > _REFRESH_S:
            activity.refreshed_at, (keys, _) = time.monotonic(), activity.read.take()
            for some in copies.migrator.steps(keys) if copies.has_copies else ():
                copies.refresh(some)

        tracker, copied = activity.hot_blocks, {}
        for key, run in tracker.take_wanted().items():
            if shards := copies.spread(*run):
                copied[key] = run._replace(copies=shards)
        if copied or tracker.copied:
            tracker.note_copied(copied, time.monotonic())

    def _advance_pass(self) -> None:
        """Works on the pass for one tick, or sleeps for that long if none is due."""
        until = time.monotonic() + _TICK_S
        if not (self._pass or self._settled or time.monotonic() < self._retry_at):
            self._pass = self._whole_pass()
        for _ in self._pass or ():
            if time.monotonic() >= until:
                return
        self._pass = None
        time.sleep(_TICK_S)

    def _whole_pass(self) -> Iterator[None]:
        working_since, self._pass_is_whole = time.thread_time(), True
        for copies in filter(lambda each: each.has_others, self._copies):
            copies.migrator.start_pass(copies.members)
            self.waiting_blocks = copies.blocks.count
            for keys in copies.blocks.ranked():
                for some in copies.migrator.steps(keys):
                    self._pass_is_whole &= self._place(copies, some, self._occasion)
                    self.waiting_blocks = max(self.waiting_blocks - len(some), 0)
                    yield
        self._settled, self.waiting_blocks = self._pass_is_whole, 0
        worked_s = time.thread_time() - working_since
        self._retry_at = time.monotonic() + max(_RETRY_S, 10 * worked_s) * (not self._settled)

    def _place(
        self, copies: Copies, keys: np.ndarray, occasion: Occasion, to_other_owners: bool = True
    ) -> bool:
        """Queues what this shard no longer needs to be dropped. Returns whether all answered."""
        placed, due_at = (
            copies.place(keys, occasion, to_other_owners),
            time.monotonic() + PROPAGATION_S,
        )
        for dropped, keep_on_disk in ((placed.strays, False), (placed.spares, True)):
            if len(dropped):
                self._handed_off.append((due_at, copies.blocks, dropped.tobytes(), keep_on_disk))
        return placed.all_answered

    def _drop_handed_off(self) -> None:
        """Drops strays once every shard knows of the change, so that none sends them back."""
        membership, now = self._membership, time.monotonic()
        for _ in with_pauses():
            is_current = membership.connected and membership.view.digest == self._digest
            if not (is_current and self._handed_off and self._handed_off[0][0] < now):
                return
            _, local_blocks, keys, keep_on_disk = self._handed_off.popleft()
            if membership.own.state == pb.ACTIVE:
                local_blocks.forget(keys, keep_on_disk)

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

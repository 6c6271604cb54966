"""Which blocks go to which shards, and when this one lets go of those that are not its own."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.base.rendezvous import RendezvousHash
from kvstore.shard.cluster.membership import DOWN_AFTER_S, Membership, View
from kvstore.shard.cluster.migrator import BlockMigrator, Holdings, Pace
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.control import Credentials

# Within this, every shard and client has heard of a change.
NEWS_S = 3.0
_TICK_S = 0.1
_RETRY_S = 1.0
# Past this, blocks that were handed off stay until they are evicted.
_MOST_WAITING_STEPS = 4096


class _Owners:
    """The shards that take one tenant's blocks in one view. `me` is our index there, or -1."""

    def __init__(self, view: View, tenant: str, own_id: str) -> None:
        topology = view.topology(tenant)
        self.members = [member for member in topology.members if not member.leaving]
        self.placement = RendezvousHash(self.members, topology.copies)
        ids = [member.id for member in self.members]
        self.me = ids.index(own_id) if own_id in ids else -1
        self.has_others = len(ids) > (own_id in ids)

    def of(self, keys: np.ndarray) -> Numbers:
        return self.placement.rank(keys.tobytes(), self.placement.copies)

    def others_in(self, shards: Numbers) -> list[tuple[pb.Member, Flags]]:
        """Each other shard, and the rows that it stands in."""
        indexes = np.unique(shards[shards != self.me]).tolist()
        return [(self.members[index], (shards == index).any(axis=1)) for index in indexes]


class HandOff:
    """One thread does it all, so that one rate bounds it."""

    def __init__(
        self,
        membership: Membership,
        holdings: Mapping[str, Holdings],
        credentials: Mapping[str, Credentials],
        bytes_per_s: int,
    ) -> None:
        self.pace = Pace(bytes_per_s)
        self.waiting_blocks = 0
        self._membership = membership
        self._couriers = {
            tenant: BlockMigrator(holdings[tenant], credentials[tenant], self.pace)
            for tenant in holdings
        }
        self._digest = 0
        self._changed_at = self._retry_at = 0.0
        self._settled = self._keeps_blocks = False
        self._handed_off: deque[tuple[float, Holdings, bytes]] = deque(maxlen=_MOST_WAITING_STEPS)
        self._left = threading.Event()

    @property
    def hot_blocks(self) -> int:
        return sum(len(each.holdings.activity.heat.copies) for each in self._couriers.values())

    def start(self) -> None:
        threading.Thread(target=self._work, name="kvstore-hand-off", daemon=True).start()

    def leave(self, keep_blocks: bool) -> None:
        """A shard that will be back keeps its blocks, and one that drains does not."""
        self._keeps_blocks = keep_blocks
        if self._membership.own.state == pb.ACTIVE:
            self._membership.own.state = pb.LEAVING
            self._membership.wake()

    def await_left(self, timeout_s: float) -> bool:
        return self._left.wait(timeout_s)

    def leave_within(self, timeout_s: float) -> bool:
        """Whether every block has been handed off. Those that are here stay."""
        self.leave(keep_blocks=True)
        moved_at, sent_blocks = time.monotonic(), self.pace.sent_blocks
        give_up_at = moved_at + timeout_s
        while not self.await_left(_TICK_S):
            now = time.monotonic()
            if self._membership.in_touch or self.pace.sent_blocks != sent_blocks:
                moved_at, sent_blocks = now, self.pace.sent_blocks
            # When a whole cluster is stopped, Redis may go before it has told of the others' end.
            if now > min(give_up_at, moved_at + DOWN_AFTER_S):
                self.leave_now()
                return False
        return True

    def leave_now(self) -> None:
        self._keeps_blocks = True
        self._membership.own.state = pb.GONE
        self._membership.beat()

    def orphaned_tenants(self, view: View) -> list[str]:
        """Those whose blocks no other shard may take."""
        own_id = self._membership.own.id
        return [each for each in self._couriers if not _Owners(view, each, own_id).has_others]

    def _work(self) -> None:
        own, owners = self._membership.own, {}
        while own.state != pb.GONE:
            time.sleep(_TICK_S)
            view = self._membership.view
            if view.digest != self._digest:
                self._digest, self._changed_at = view.digest, time.monotonic()
                self._settled, self._retry_at = False, 0
                self._handed_off.clear()
                owners = {
                    courier: _Owners(view, tenant, own.id)
                    for tenant, courier in self._couriers.items()
                }
            self._move(owners)
            if own.settled_digest != (settled_digest := self._digest if self._settled else 0):
                own.settled_digest = settled_digest
                self._membership.wake()
            self._let_go()
            if self._may_go(view):
                own.state = pb.GONE
        self._membership.beat()
        for courier in self._couriers.values() if not self._keeps_blocks else ():
            courier.holdings.forget(courier.holdings.ranked())
        self._left.set()

    def _move(self, owners_by_courier: dict[BlockMigrator, _Owners]) -> None:
        """After a change or a failure it goes through every block, else through the new ones."""
        sweeping = not self._settled and time.monotonic() >= self._retry_at
        working_since, whole = time.thread_time(), True
        for courier, owners in owners_by_courier.items():
            courier.start_round(owners.members)
            keys, are_all = courier.holdings.activity.stored.take()
            if owners.has_others:
                keys = courier.holdings.ranked() if sweeping else keys
                whole &= self._place(courier, owners, keys, sweeping) and (are_all or sweeping)
            self._keep_copies(courier, owners)
            self._spread_hot_blocks(courier, owners)
        self._settled = whole and (self._settled or sweeping)
        if sweeping and not whole:
            worked_s = time.thread_time() - working_since
            self._retry_at = time.monotonic() + max(_RETRY_S, 10 * worked_s)

    def _place(self, courier: BlockMigrator, owners: _Owners, keys: bytes, sweeping: bool) -> bool:
        """Whether every owner has them now."""
        whole = True
        for some, self.waiting_blocks in courier.steps(keys):
            if self._membership.view.digest != self._digest:
                return False
            shards = owners.of(some)
            strays = (shards != owners.me).all(axis=1)
            # A client that knows the shards has written all the copies of our own blocks.
            if not sweeping and time.monotonic() - self._changed_at > NEWS_S:
                some, shards, strays = some[strays], shards[strays], strays[strays]
            for member, theirs in owners.others_in(shards):
                if not courier.send(some[theirs], member):
                    whole, strays[theirs] = False, False
            if strays.any():
                due_at = time.monotonic() + NEWS_S
                self._handed_off.append((due_at, courier.holdings, some[strays].tobytes()))
            self._spread_hot_blocks(courier, owners)
        return whole

    def _keep_copies(self, courier: BlockMigrator, owners: _Owners) -> None:
        """Reads go to a block's first owner, so on the others it would age as if unused."""
        keys, _ = courier.holdings.activity.read.take()
        for some, _ in courier.steps(keys) if owners.placement.copies > 1 else ():
            shards = owners.of(some)
            ours = (shards == owners.me).any(axis=1)
            for member, theirs in owners.others_in(shards[ours]):
                courier.send(some[ours][theirs], member, were_read=True)

    def _spread_hot_blocks(self, courier: BlockMigrator, owners: _Owners) -> None:
        heat, spread = courier.holdings.activity.heat, {}
        for key, copies in heat.take_wanted().items():
            # Only its first owner decides, though every copy is read.
            if (
                owners.has_others
                and (shards := owners.placement.rank(key, copies))[0, 0] == owners.me
            ):
                for member, _ in owners.others_in(shards):
                    courier.send(np.frombuffer(key, KEY), member, pb.HOT_COPY)
                spread[key] = shards.shape[1]
        if spread or heat.copies:
            heat.note_spread(spread, time.monotonic())

    def _let_go(self) -> None:
        """Only once all agree whose they are. Until then their new owner may send them back."""
        membership = self._membership
        if not membership.in_touch or membership.view.digest != self._digest:
            return
        keys_by_holdings: dict[Holdings, list[bytes]] = defaultdict(list)
        while self._handed_off and self._handed_off[0][0] < time.monotonic():
            _, holdings, keys = self._handed_off.popleft()
            keys_by_holdings[holdings].append(keys)
        if membership.own.state == pb.ACTIVE:
            for holdings, parts in keys_by_holdings.items():
                holdings.forget(b"".join(parts))  # at once, as each call takes linear time

    def _may_go(self, view: View) -> bool:
        me = view.live.get(self._membership.own.id)
        if not (me and me.state == pb.LEAVING):
            return False
        if not any(each.state == pb.ACTIVE for each in view.live.values()):
            return self._keeps_blocks
        if not self._keeps_blocks and self.orphaned_tenants(view):
            return False
        # Until then, a client may still put here.
        return self._settled and time.monotonic() - self._changed_at > NEWS_S

"""Decides which other shards need a copy of each block, and how they should store it."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kvstore.base.arrays import KEY, Flags, Numbers
from kvstore.base.rendezvous import RendezvousHash
from kvstore.client.calls import PutOrigin
from kvstore.shard.cluster.membership import MembershipView
from kvstore.shard.cluster.migrator import BlockMigrator
from kvstore.wire import shard_pb2 as pb


class Occasion(Enum):
    """Why blocks are being placed, which decides what they may push out on another shard."""

    # A client has just put or read them, so they are worth as much as any block there.
    USE = auto()
    # The cluster has changed. Blocks in memory stay in memory, and the rest take only free room.
    CHANGE = auto()
    # This shard is leaving for good.
    REMOVAL = auto()
    # This shard will be back with its disk, so its blocks push out nothing.
    RESTART = auto()


class Placed(NamedTuple):
    """The outcome of `Copies.place`. Other shards have the blocks of both arrays."""

    all_answered: bool
    # This shard should no longer have these at all, and should have those only on its disk.
    strays: np.ndarray
    spares: np.ndarray


class Copies:
    """Keeps one tenant's blocks on the shards that should hold them in one membership view.

    A block's holders are its owners and, where the cluster keeps spare copies, the next shard in
    rank. Only the hand-off thread uses this class.
    """

    def __init__(
        self, view: MembershipView, tenant: str, own_id: str, migrator: BlockMigrator
    ) -> None:
        topology = view.topology(tenant)
        self.migrator, self.blocks = migrator, migrator.local_blocks
        self.members = [member for member in topology.members if not member.leaving]
        spares = topology.spare and self.blocks.has_disk
        self._rendezvous = RendezvousHash(self.members, topology.copies, spares)
        self.makes_spares = self._rendezvous.holders > self._rendezvous.copies
        self._is_degraded = bool(view.down) or len(self.members) < len(topology.members)
        ids = [member.id for member in self.members]
        # A shard that is leaving has no index.
        self._me = ids.index(own_id) if own_id in ids else -1
        self.has_others = len(ids) > (own_id in ids)

    def place(self, keys: np.ndarray, occasion: Occasion, to_other_owners: bool = True) -> Placed:
        """Sends blocks to the holders that lack them.

        Clients put a block on all of its owners themselves. So unless `to_other_owners`, a block
        that this shard owns goes only to the holder of its spare copy.
        """
        holders, copies = self._holders(keys), self._rendezvous.copies
        is_owned = (holders[:, :copies] == self._me).any(axis=1)
        is_spare = (holders[:, copies:] == self._me).any(axis=1)
        if not to_other_owners:
            holders[is_owned, :copies] = self._me
        in_memory = self.blocks.in_memory(keys.tobytes())
        answered, held = np.ones(len(keys), np.bool_), np.zeros(len(keys), np.bool_)
        for index in self._others_in(holders):
            member, at = self.members[index], (holders == index).any(axis=1).nonzero()[0]
            present = self.migrator.probe(keys[at], member)
            if present is not None and len(lacking := at[~present]):
                owns = (holders[lacking, :copies] == index).any(axis=1)
                destinations = self._destinations(occasion, owns, in_memory[lacking])
                if not self._send(keys[lacking], member, destinations, occasion):
                    present = None
                elif not is_owned[lacking].all():
                    present = self.migrator.probe(keys[at], member)
            if present is None:
                answered[at] = False
            else:
                held[at] |= present
                owns = (holders[at, :copies] == index).any(axis=1)
                if len(moved := at[present & owns & ~is_owned[at]]):
                    self.migrator.pin(keys[moved], member)
        safe = answered & held & ~is_owned
        return Placed(
            bool(answered.all()), keys[safe & ~is_spare], keys[safe & is_spare & in_memory]
        )

    def refresh(self, keys: np.ndarray) -> None:
        """Tells the other holders that blocks were used here, and restores their lost copies."""
        holders, copies = self._holders(keys), self._rendezvous.copies
        is_owned = (holders[:, :copies] == self._me).any(axis=1)
        for index in self._others_in(holders[is_owned]):
            member, at = self.members[index], is_owned & (holders == index).any(axis=1)
            present = self.migrator.probe(keys[at], member, were_read=True)
            if present is None or not len(lacking := at.nonzero()[0][~present]):
                continue
            # While a shard is away, or for blocks from before runs, the missing spare copies are
            # so many that they would push out other blocks. `place` has used any free room.
            has_run = self.blocks.runs(keys[lacking].tobytes()) != 0
            owns = (holders[lacking, :copies] == index).any(axis=1)
            due = owns | (has_run & (not self._is_degraded))
            destinations = self._destinations(Occasion.USE, owns[due], owns[due])
            self._send(keys[lacking[due]], member, destinations, Occasion.USE)

    def spread(self, run_keys: bytes, copies: int) -> int:
        """Copies a hot run, and returns how many shards have it. Only its first owner does so."""
        keys = np.frombuffer(run_keys, KEY)
        first = keys[:1].tobytes()
        shards = self._rendezvous.rank(first, copies, self.blocks.runs(first))
        if not self.has_others or shards[0, 0] != self._me:
            return 0
        for index in self._others_in(shards):
            if (present := self.migrator.probe(keys, member := self.members[index])) is not None:
                self.migrator.send(keys[~present], member, PutOrigin(kind=pb.HOT_COPY))
        return int(shards.shape[1])

    @property
    def has_copies(self) -> bool:
        return self._rendezvous.holders > 1

    def _holders(self, keys: np.ndarray) -> Numbers:
        runs = self.blocks.runs(keys.tobytes())
        return self._rendezvous.rank(keys.tobytes(), self._rendezvous.holders, runs)

    def _others_in(self, shards: Numbers) -> list[int]:
        others: list[int] = np.unique(shards[shards != self._me]).tolist()
        return others

    def _destinations(self, occasion: Occasion, owns: Flags, in_memory: Flags) -> Numbers:
        """Returns where another shard should store each block. `owns` is False for a spare copy."""
        if occasion is Occasion.RESTART and self.blocks.has_disk:
            return np.full(len(owns), pb.FREE_DISK_EXPENDABLE)
        on_disk = pb.FREE_DISK if occasion is Occasion.CHANGE else pb.DISK
        as_spare = pb.DISK if occasion is Occasion.USE else pb.FREE_DISK_EXPENDABLE
        return np.where(owns, np.where(in_memory, pb.MEMORY, on_disk), as_spare)

    def _send(
        self, keys: np.ndarray, to: pb.Member, destinations: Numbers, occasion: Occasion
    ) -> bool:
        for destination in np.unique(destinations).tolist():
            if destination > pb.DISK and self.migrator.is_full(to):
                continue
            origin = PutOrigin(kind=pb.HANDED_OFF, destination=destination)
            some = keys[destinations == destination]
            if not self.migrator.send(some, to, origin, in_pass=occasion is not Occasion.USE):
                return False
        return True

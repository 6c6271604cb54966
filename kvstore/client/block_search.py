"""Finds which shard of a cluster has each block of a call, asking as few shards as it can."""

import numpy as np

from kvstore.base.arrays import Flags, Numbers, Runs
from kvstore.base.prompts import Prompt
from kvstore.base.token_causes import TokenCauses
from kvstore.client import calls
from kvstore.client.cluster_view import LiveShards
from kvstore.client.explanation import unpack_causes
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.deadline import Deadline

NOT_FOUND = -1


class BlockSearch:
    """One search for some keys. `holders` has the index of a shard that has each, or NOT_FOUND.

    Each key's first owner is asked first. A block that it lacks may still be on a shard that keeps
    a copy, that stood in for the owner or that is handing off. It may also have been placed by its
    own key, by a client that knew no runs. A late shard is waited for only after all of those.
    """

    def __init__(
        self, shards: LiveShards, keys: np.ndarray, runs: Runs, deadline: Deadline, wait_s: float
    ) -> None:
        self.holders: Numbers = np.full(len(keys), NOT_FOUND)
        # What each owner remembers of the prompt, as `whole_prompt` takes it.
        self.recognized: list[tuple[int, Prompt]] = []
        # If the caller sets this, the shards' explanations are merged into it.
        self.causes: TokenCauses | None = None
        self._shards = shards
        self._keys = keys
        self._runs = runs
        self._deadline = deadline
        self._wait_s = wait_s
        self._ranks = shards.rendezvous.rank(keys.tobytes(), shards.rendezvous.copies + 1, runs)
        # The positions that each late shard should have answered for.
        self._unanswered: dict[int, list[Numbers]] = {}

    def find_leading(self, counted: bool) -> Numbers:
        """Finds the blocks up to the first that no shard has.

        If `counted`, their owners add them to the lookup metrics, and fetch them into memory.
        """
        self._ask_owners(counted)
        # Most prompts end in new blocks, so one key decides whether a wider search is worth it.
        if len(first := self._missing()[:1]):
            self._ask_others(first, by_key_too=True)
            if self.holders[first[0]] == NOT_FOUND:
                self._await_late_shards(first)
            if self.holders[first[0]] != NOT_FOUND:
                self._ask_others(self._missing(), by_key_too=True)
                # Once a late shard has answered, the next missing block may be on another late one.
                while self._await_late_shards(self._missing()[:1]):
                    pass
        return self.holders

    def find_all(self, by_key_too: bool) -> Numbers:
        self._ask_owners(counted=False)
        self._ask_others(self._missing(), by_key_too)
        self._await_late_shards(self._missing())
        return self.holders

    def _missing(self) -> Numbers:
        return np.flatnonzero(self.holders == NOT_FOUND)

    def _ask_owners(self, counted: bool) -> None:
        owners = self._ranks[:, 0]
        asked = {index: (owners == index).nonzero()[0] for index in set(owners.tolist())}
        self._ask_quick_shards(asked, counted)

    def _ask_others(self, positions: Numbers, by_key_too: bool) -> None:
        shards, ranks = self._shards, self._ranks[positions]
        if not len(positions):
            return
        if shards.places_runs and self._runs[positions].all():
            ask_about_all = set(shards.handing_off)
            if by_key_too:
                by_key = shards.rendezvous.rank(self._keys[positions].tobytes(), ranks.shape[1])
                ranks = np.hstack((ranks, by_key))
        else:  # Another client may have stored these keys with their runs.
            ask_about_all = set(range(len(shards.clients)))
        asked = {}
        for index in ask_about_all.union(ranks[:, 1:].ravel().tolist()):
            may_hold = (ranks == index).any(axis=1) | (index in ask_about_all)
            if len(theirs := positions[may_hold & (ranks[:, 0] != index)]):
                asked[index] = theirs
        self._ask_quick_shards(asked, counted=False)

    def _ask_quick_shards(self, asked: dict[int, Numbers], counted: bool) -> None:
        clients = self._shards.clients
        quick = {index: at for index, at in asked.items() if not clients[index].is_late}
        answered = self._probe(quick, counted, self._wait_s)
        for index in asked.keys() - answered:
            self._unanswered.setdefault(index, []).append(asked[index])

    def _await_late_shards(self, needed: Numbers) -> bool:
        """Asks once more each shard that did not answer about one of the `needed` blocks.

        Returns whether there was such a shard.
        """
        asked = {}
        for index, parts in list(self._unanswered.items()):
            if np.isin(needed, positions := np.concatenate(parts)).any():
                asked[index] = np.intersect1d(positions, self._missing())
                del self._unanswered[index]
        self._probe(asked, counted=False, wait_s=self._deadline.silence_s)
        return bool(asked)

    def _probe(self, asked: dict[int, Numbers], counted: bool, wait_s: float) -> set[int]:
        """Notes which blocks the shards have, and returns the shards that answered."""
        clients, requests = self._shards.clients, {}
        for index, positions in asked.items():
            keys = self._keys[positions].tobytes()
            probe = pb.Probe(keys=keys, recognize=True) if counted else pb.Probe(other_keys=keys)
            probe.explain = self.causes is not None
            requests[clients[index]] = pb.Request(probe=probe)
        replies, answered = calls.ask_each(requests, "probed", self._deadline, wait_s), set()
        for index, positions in asked.items():
            if (present := calls.probed(replies.get(clients[index]), len(positions))) is not None:
                self._note_causes(replies[clients[index]].probed, positions, present)
                self.holders[positions[present]] = index
                answered.add(index)
                self.recognized += calls.recognized(replies[clients[index]], positions)
        return answered

    def _note_causes(self, probed: pb.Probed, positions: Numbers, present: Flags) -> None:
        """Merges one shard's explanation. A missing block keeps the highest cause of any shard.

        A purge on one shard therefore outranks an eviction on another.
        """
        if self.causes is not None:
            told = unpack_causes(probed.causes, len(positions))
            self.causes[positions] = np.where(present, told, told.clip(self.causes[positions]))

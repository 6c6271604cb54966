"""Recognises the session that a prompt continues, from its chain or from the engine's id."""

import math
from itertools import islice
from typing import NamedTuple

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.base.prompts import MAX_TURNS, Origin, Prompt
from kvstore.eviction.ghost_table import GhostTable
from kvstore.eviction.traits import SHORTEST_GAP_S

# A prompt continues a session if it matches this share of the last prompt that had its prefix.
_MIN_MATCHED_SHARE = 0.8
# A block at which more prompts have left the known chain is shared, like a system prompt.
_MAX_FORKS = 16
# The newest gap has at least this weight in the running mean.
_MIN_GAP_WEIGHT = 0.3
_MAX_SESSIONS = 1 << 14
# Only this many of the latest sessions are watched for their return.
_WATCHED_SESSIONS = 2048


class _LastTurn(NamedTuple):
    """Where a session's last prompt ended on this shard, and the session's state at that time."""

    tail: int
    sequence: int
    used_at: float
    turns: int
    log_gap: float


def after_a_gap(
    turns: np.ndarray, log_gap: np.ndarray, gap_s: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the number of turns and the running mean of log2(gap), after one more use."""
    turns = np.minimum(turns, MAX_TURNS - 1) + 1
    weight = np.maximum(1 / turns, _MIN_GAP_WEIGHT)
    return turns, log_gap + weight * (np.log2(gap_s + SHORTEST_GAP_S) - log_gap)


def _after_one_gap(turns: int, log_gap: float, gap_s: float) -> tuple[int, float]:
    """Does what `after_a_gap` does, for a single block and without NumPy's overhead."""
    turns = min(turns + 1, MAX_TURNS)
    weight = max(1 / turns, _MIN_GAP_WEIGHT)
    return turns, log_gap + weight * (math.log2(gap_s + SHORTEST_GAP_S) - log_gap)


class SessionTracker:
    """Works out a `Prompt` from what the ghost table remembers. `HitDensityPolicy` owns one.

    A session's state is kept in each of its blocks, so the deepest block that a prompt matches
    says which session it continues. The most recent sessions are also listed by id.
    """

    def __init__(self, table: GhostTable) -> None:
        self._table = table
        self._last_turns: dict[int, _LastTurn] = {}

    def following(self, node: int, session: int, now: float) -> Prompt:
        """Describes a new prompt whose deepest known block is `node`, which is 0 if it has none.

        `session` is the engine's id for it, or 0. The prompt has no length yet.
        """
        table = self._table
        matched, forks = table.depth.item(node), table.forks.item(node)
        previous = table.prompt_blocks.item(node)
        # A prompt's last block is often partly filled, and then differs in the next prompt.
        is_whole = matched >= previous - 1
        if node and forks < _MAX_FORKS and (is_whole or matched >= _MIN_MATCHED_SHARE * previous):
            origin = Origin.EXTENDS if is_whole else Origin.REWRITES
            turns, log_gap = _after_one_gap(
                table.turns.item(node), table.log_gap.item(node), now - table.used_at.item(node)
            )
            session = session or table.session.item(node)
        elif last := self._last_turns.get(session):
            origin = Origin.NAMED
            turns, log_gap = _after_one_gap(last.turns, last.log_gap, now - last.used_at)
        else:
            origin, turns, log_gap = Origin.STARTS, 0, 0.0
        return Prompt(0, matched, origin, forks if node else _MAX_FORKS, turns, log_gap, session)

    def last_to_use(self, node: int) -> Prompt:
        """Describes the prompt that last used this block, for when more of that prompt arrives."""
        table = self._table
        return Prompt(
            0,
            table.matched_blocks.item(node),
            table.origin.item(node),
            table.origin_forks.item(node),
            table.prompt_turns.item(node),
            table.log_gap.item(node),
            table.session.item(node),
        )

    def note_turn(self, prompt: Prompt, tail: int, now: float) -> Numbers:
        """Notes where a session's prompt ends. Returns the blocks that it has abandoned."""
        table, abandoned = self._table, []
        last = self._last_turns.pop(prompt.session, None)
        if last and prompt.origin >= Origin.REWRITES and table.sequence[last.tail] == last.sequence:
            used_at, depth = table.used_at.data, table.depth.data
            for node in table.ancestors(last.tail):
                if used_at[node] != last.used_at or depth[node] <= prompt.matched_blocks:
                    break
                abandoned.append(node)
        self._last_turns[prompt.session] = _LastTurn(
            tail, table.sequence.item(tail), now, prompt.turns, prompt.log_gap
        )
        if len(self._last_turns) > _MAX_SESSIONS:
            self._last_turns = dict(list(self._last_turns.items())[_MAX_SESSIONS // 8 :])
        return np.array(abandoned, np.int64)

    def tails(self) -> Numbers:
        """Returns the last block of each recent session that has come back at least once."""
        recent = islice(reversed(self._last_turns.values()), _WATCHED_SESSIONS)
        returned = [(last.tail, last.sequence) for last in recent if last.turns]
        tails, sequences = np.array(returned, np.int64).reshape(-1, 2).T
        current: Numbers = tails[self._table.sequence[tails] == sequences]
        return current

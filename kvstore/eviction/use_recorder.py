"""Notes in the ghost table how each block was last used, and tells the model of its reuses."""

from collections.abc import Callable

import numpy as np

from kvstore.base.arrays import Flags, Numbers
from kvstore.base.prompts import Origin, Prompt
from kvstore.eviction.evidence import HALF_LIFE_PROMPTS
from kvstore.eviction.ghost_table import GhostTable
from kvstore.eviction.policy import Offer, Use
from kvstore.eviction.reuse_model import ReuseModel, Stays
from kvstore.eviction.sessions import SessionTracker, after_a_gap
from kvstore.eviction.traits import (
    ABANDONED,
    ABANDONED_BY_NAME,
    CHECKPOINT,
    SUPERSEDED_CHECKPOINT,
    before_prompt_end,
    history_traits,
    is_prompt_end,
    prompt_traits,
    with_kind,
)
from kvstore.keys import run_named_by

# These events tell of a use. A read shows only part of a prompt, so its blocks get their traits
# again when the put of the rest arrives.
PUT, READ, REPORT = range(1, 4)
# The model is updated after this many prompts, within these bounds on the number of blocks.
_UPDATE_PROMPTS, _MIN_UPDATE_BLOCKS, _MAX_UPDATE_BLOCKS = 16, 1024, 16_384
_MIN_HALF_LIFE_TURNOVERS = 2
_MAX_INT32 = (1 << 31) - 1


class UseRecorder:
    """Gives blocks their traits, from puts, reads and reports. `HitDensityPolicy` owns one.

    It calls `changed` with the blocks whose value it changes, besides those that it was given.
    """

    def __init__(
        self, table: GhostTable, model: ReuseModel, changed: Callable[[Numbers], None]
    ) -> None:
        self.sessions = SessionTracker(table)
        self.used_blocks = 0
        self.by_age_alone = False
        self._table = table
        self._model = model
        self._changed = changed
        # What has happened since the model's last update.
        self._updated_at, self._updated_at_blocks = 0.0, 0
        self._prompts = 0.0
        self._reuses: list[tuple[np.ndarray, ...]] = []

    def recognize(self, nodes: Numbers, session: int) -> tuple[int, Prompt]:
        known = self._table.last_event[nodes].nonzero()[0]
        count = int(known[-1]) + 1 if len(known) else 0
        deepest = nodes.item(count - 1) if count else 0
        return count, self.sessions.following(deepest, session, self._table.now)

    def record_report(self, chain: Numbers, use: Use) -> None:
        table, positions = self._table, use.positions
        # Blocks that an earlier report of the same request covered are not used a second time.
        first = int(positions.searchsorted(use.told_blocks)) if use.told_blocks else 0
        if not (prompt := use.prompt):
            if first and table.last_event.item(chain[first - 1]):
                prompt = self.sessions.last_to_use(chain.item(first - 1))
            else:
                prompt = self.recognize(chain, use.session)[1]
        matched_blocks = max(prompt.matched_blocks, 0 if first else use.reused_blocks)
        prompt = prompt._replace(blocks=use.chain_blocks, matched_blocks=matched_blocks)
        self._record_reuse(chain[first:], prompt, positions[first:] < use.local_blocks)
        table.depth[chain] = positions + 1
        parts = len(positions) - positions.searchsorted(positions[-1])
        self._stamp(chain, prompt, REPORT, len(chain) - first, use.answer_tokens, parts)

    def record_read(self, nodes: Numbers, prompt: Prompt | None) -> None:
        table = self._table
        if np.count_nonzero(is_piece := table.is_piece[nodes]):
            pieces, nodes = nodes[is_piece], nodes[~is_piece]
            self._record_checkpoint_read(pieces)
            if not len(nodes):
                return
        if not table.depth.item(nodes[-1]):
            table.depth[nodes] = np.arange(1, len(nodes) + 1) + table.depth[nodes].max()
        is_whole = prompt is not None
        if not prompt:
            prompt = self.recognize(nodes, 0)[1]._replace(blocks=table.depth.item(nodes[-1]))
        self._record_reuse(nodes, prompt)
        self._stamp(nodes, prompt, READ, len(nodes), is_whole=is_whole)

    def record_put(self, offer: Offer) -> None:
        table = self._table
        nodes = table.add_missing(offer.keys, table.find(offer.keys))
        parent = table.find(offer.parent).item() if offer.parent else 0
        prompt, depths = self._describe(offer, nodes, parent)
        self._record_reuse(nodes[offer.computed], prompt)
        table.depth[nodes] = depths
        # The blocks that the same prompt read, or put just before, get their final traits too.
        head, last_event = [], table.last_event.data
        for node in table.ancestors(parent) if parent else ():
            if last_event[node] != READ and not is_prompt_end(table.traits.item(node)):
                break
            head.append(node)
        chain = np.concatenate((head[::-1], nodes)) if head else nodes
        if parent:
            table.parent[nodes[0]] = parent
        self._stamp(chain, prompt, PUT, int(np.count_nonzero(offer.computed)))
        if head:
            self._changed(chain)

    def traits_if_declinable(self, offer: Offer) -> int:
        """Returns the traits that a put's blocks would get, or 0 if it must be stored anyway.

        Only a turn of a growing session whose history has been evicted before may be declined.
        Storing that again and again, at the cost of sessions that return sooner, is what ruins LRU.
        """
        table, nodes = self._table, self._table.find(offer.keys)
        if self.by_age_alone or not np.count_nonzero(table.last_event[nodes[offer.computed]]):
            return 0
        parent = table.find(offer.parent).item() if offer.parent else 0
        prompt, depths = self._describe(offer, nodes, parent)
        has_grown = prompt.blocks > prompt.matched_blocks or prompt.turns > prompt.forks + 1
        if prompt.origin == Origin.STARTS or not has_grown:
            return 0
        history = history_traits(np.array([prompt.turns]), np.array([prompt.log_gap]))
        first = depths[offer.computed][:1]
        return int((history + prompt_traits(prompt, 0, first, np.zeros(1, np.bool_)))[0])

    def record_checkpoint(self, pieces: Numbers, anchor: int) -> None:
        """At a chain's end, pieces are worth what that chain is. Elsewhere they have a kind."""
        table = self._table
        self.used_blocks += len(pieces)
        table.is_piece[pieces] = True
        table.used_at[pieces], table.last_event[pieces] = table.now, PUT
        table.weight[pieces] = 0
        if not anchor or table.depth.item(anchor) < table.prompt_blocks.item(anchor):
            self._give_own_traits(pieces, CHECKPOINT)
            return
        # A prompt's last block is usually the first to go, but here the chain is useless without
        # it.
        table.traits[anchor] = table.traits[pieces] = before_prompt_end(table.traits.item(anchor))

    def record_superseded(self, pieces: Numbers) -> None:
        """Notes that a later turn has grown the chain past this checkpoint."""
        self._give_own_traits(pieces, SUPERSEDED_CHECKPOINT)
        self._changed(pieces)

    def update_model_if_due(self) -> None:
        table, used_blocks = self._table, self.used_blocks - self._updated_at_blocks
        if used_blocks < (
            _MIN_UPDATE_BLOCKS if self._prompts >= _UPDATE_PROMPTS else _MAX_UPDATE_BLOCKS
        ):
            return
        nodes, step = table.sample()
        # A piece counts as evidence only while it can still be read.
        readable = ~table.is_piece[nodes] | (table.slot[nodes] != 0)
        nodes = nodes[readable & (table.weight[nodes] != 0) & (table.last_event[nodes] != 0)]
        used_at, nobody = table.used_at[nodes], np.zeros(0, np.bool_)
        waiting = (table.traits[nodes], table.weight[nodes] * step, used_at, table.now - used_at)
        traits, weights, used_at, ages_s, held, local = map(
            np.concatenate, zip(*self._reuses, (*waiting, nobody, nobody), strict=True)
        )
        stays = Stays(traits, weights, np.maximum(self._updated_at - used_at, 0), ages_s)
        # Evidence fades by prompts, but in a large tier that must take at least a few turnovers.
        half_lives = used_blocks / (_MIN_HALF_LIFE_TURNOVERS * table.stored_blocks + 1)
        self._model.learn(stays, held, local, min(self._prompts, half_lives * HALF_LIFE_PROMPTS))
        self._updated_at, self._updated_at_blocks = table.now, self.used_blocks
        self._prompts, self._reuses = 0.0, []

    def _describe(self, offer: Offer, nodes: Numbers, parent: int) -> tuple[Prompt, Numbers]:
        """Returns a put's prompt, and the depth of each of its blocks."""
        if offer.prompt and offer.positions is not None:
            return offer.prompt, offer.positions + 1
        table = self._table
        depths = np.arange(1, len(nodes) + 1) + table.depth.item(parent)
        count, prompt = self.recognize(nodes, 0)
        deepest = nodes.item(count - 1) if count else parent
        # Unless that block had to be computed again, this put belongs to the prompt that used it.
        if table.last_event.item(deepest) and not (count and offer.computed[count - 1]):
            prompt = self.sessions.last_to_use(deepest)
        return prompt._replace(blocks=depths.item(-1)), depths

    def _record_reuse(
        self, nodes: Numbers, prompt: Prompt | None, local: Flags | None = None
    ) -> None:
        """Ends the stay of each known block. The others start with the history of their session."""
        table = self._table
        known = table.last_event[nodes] != 0
        if prompt:
            table.turns[new := nodes[~known]] = prompt.turns
            table.log_gap[new] = prompt.log_gap
        if not len(nodes := nodes[known]):
            return
        used_at, held = table.used_at[nodes], table.holders[nodes] != 0
        ages_s = table.now - used_at
        local = np.zeros_like(held) if local is None else local[known]
        self._reuses.append(
            (table.traits[nodes], table.weight[nodes], used_at, ages_s, held, local)
        )
        history = after_a_gap(table.turns[nodes], table.log_gap[nodes], ages_s)
        table.turns[nodes], table.log_gap[nodes] = history
        if prompt and table.depth.item(deepest := nodes[-1]) == prompt.matched_blocks:
            table.forks[deepest] = min(table.forks.item(deepest) + 1, 255)

    def _stamp(
        self,
        chain: Numbers,
        prompt: Prompt,
        event: int,
        used_blocks: int,
        answer_tokens: int = 0,
        parts: int = 1,
        is_whole: bool = True,
    ) -> None:
        """Marks the blocks of one prompt as used now, and gives them their traits."""
        table, blocks = self._table, min(max(prompt.blocks, 1), _MAX_INT32)
        if is_whole and not prompt.session:
            prompt = prompt._replace(session=run_named_by(table.keys_of(chain[-1:])))
        self.used_blocks += used_blocks
        self._prompts += used_blocks / (blocks * parts)
        turns = table.turns[chain]
        traits = prompt_traits(prompt, answer_tokens, table.depth[chain], turns > prompt.turns)
        table.traits[chain] = traits + history_traits(turns, table.log_gap[chain])
        table.used_at[chain], table.last_event[chain] = table.now, event
        table.parent[chain[1:]] = chain[:-1]
        table.is_fetched[chain] = False
        table.weight[chain] = 1 / (blocks * parts)
        table.prompt_blocks[chain] = blocks
        table.matched_blocks[chain] = min(prompt.matched_blocks, blocks)
        table.origin[chain], table.origin_forks[chain] = prompt.origin, prompt.forks
        table.prompt_turns[chain], table.session[chain] = prompt.turns, prompt.session
        if self.by_age_alone and event != REPORT:
            table.traits[chain] = table.weight[chain] = 0
            return
        if not is_whole:
            return
        abandoned = self.sessions.note_turn(prompt, chain.item(-1), table.now)
        if len(abandoned):
            kind = ABANDONED_BY_NAME if prompt.origin == Origin.NAMED else ABANDONED
            table.traits[abandoned] = with_kind(table.traits[abandoned], kind)
            self._changed(abandoned)

    def _record_checkpoint_read(self, pieces: Numbers) -> None:
        table = self._table
        self.used_blocks += len(pieces)
        # Pieces that have their anchor's traits add no evidence, because their weight is 0.
        self._record_reuse(pieces, None)
        anchor = table.parent.item(pieces[0])
        at_end = table.depth.item(anchor) >= table.prompt_blocks.item(anchor)
        self._give_own_traits(pieces, CHECKPOINT if at_end else SUPERSEDED_CHECKPOINT)

    def _give_own_traits(self, pieces: Numbers, kind: int) -> None:
        table = self._table
        table.traits[pieces] = kind + history_traits(table.turns[pieces], table.log_gap[pieces])
        table.used_at[pieces], table.weight[pieces] = table.now, 1 / len(pieces)

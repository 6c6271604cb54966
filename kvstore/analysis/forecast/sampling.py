"""Picks whole sessions out of live traffic, because a block hits only behind its parent."""

from collections import OrderedDict
from dataclasses import dataclass

from kvstore.analysis.live_traffic import LivePrompt

# A block after which more prompts have gone on is shared by many, like a system prompt.
_MAX_FORKS = 4
_MAX_ENDS = 1 << 20
# Steps of this size around a circle stay evenly spread, however few are taken.
_GOLDEN_STEP = 0.6180339887498949


@dataclass(slots=True)
class _End:
    """A block at or near the end of a prompt, from which its session may go on."""

    is_picked: bool
    forks: int = 0


class SessionSampler:
    """Says of each prompt, in order of time, whether it is in a sample of `share` of the sessions.

    A prompt continues the session of the latest one whose end it contains.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._sessions = 0
        self._ends: OrderedDict[int, _End] = OrderedDict()

    def picks(self, prompt: LivePrompt) -> bool:
        if self._share >= 1:
            return True
        chain = prompt.block_ids()[: prompt.tokens // prompt.block_tokens].tolist()
        deepest = next(filter(self._ends.__contains__, reversed(chain)), None)
        if deepest is not None and (end := self._ends[deepest]).forks < _MAX_FORKS:
            end.forks += 1
            is_picked = end.is_picked
        else:
            self._sessions += 1
            is_picked = self._sessions * _GOLDEN_STEP % 1 < self._share
        # The next turn often rewrites the last block.
        for block in chain[-2:]:
            self._ends.setdefault(block, _End(is_picked))
            self._ends.move_to_end(block)
        while len(self._ends) > _MAX_ENDS:
            self._ends.popitem(last=False)
        return is_picked

"""The traits of a block that may predict its next use. `reuse_model` learns how well each does.

A block's traits are the bytes of one 64-bit number. Each byte is a code, no two traits share a
code, and 0 means that the trait does not apply. The last byte in use names the block's curve.
"""

import numpy as np

from kvstore.base.arrays import Flags, Numbers
from kvstore.base.prompts import Origin, Prompt

CODES = 256
# These are the bytes. ADDED is the number of new blocks in the prompt, and ANSWER that of the
# tokens that were generated after it.
KIND, TURNS, ADDED, ANSWER, CURVE = range(5)
# A trait with an order has up to this many codes, and as many again for a second sort of block.
_STEPS = 16
_FIRST_TURNS_CODE, _FIRST_ADDED_CODE, _FIRST_ANSWER_CODE = 64, 96, 128
KIND_CODES = slice(1, _FIRST_TURNS_CODE)
COMPARED_CODES = [KIND_CODES, *(slice(first, first + _STEPS) for first in range(64, 144, _STEPS))]

# These are kinds.
ABANDONED, ABANDONED_BY_NAME, CHECKPOINT, SUPERSEDED_CHECKPOINT = range(1, 5)
# The other kinds have one of these roles, and the origin and forks of their prompt. A prompt's last
# block has a role of its own, because the next prompt most often differs there.
_REUSED, _NEW, _PROMPT_END = _ROLES = range(3)
_FIRST_ROLE_KIND = 8
_CLASS_BY_FORKS = [0, 1, 2, 2] + [3] * 252
_CLASS_BY_TURNS = np.searchsorted([1, 2, 3, 4, 6, 9, 16, 32, 64, 128, 255], range(256), "right")
_TURNS_BY_NUMBER = _FIRST_TURNS_CODE + _CLASS_BY_TURNS << 8 * TURNS

# Gaps fall into classes, two for each doubling.
GAP_CLASSES, SHORTEST_GAP_S = 56, 2.0**-10
_LOG_GAP_EDGES = np.arange(1, GAP_CLASSES) / 2 + np.log2(SHORTEST_GAP_S)
# A family has a curve for blocks without a gap, and one for each gap class. Blocks that several
# sessions share are a family of their own, because they come back in another way than sessions do.
CURVES_PER_FAMILY = GAP_CLASSES + 1
CURVES = 2 * CURVES_PER_FAMILY
_SHARED = (_STEPS << 8 * TURNS) + (CURVES_PER_FAMILY << 8 * CURVE)


def codes_of(traits: Numbers) -> np.ndarray:
    """Returns a row of codes for each block."""
    return traits.view(np.uint8).reshape(-1, 8)


def with_kind(traits: Numbers, kind: int) -> Numbers:
    return traits & ~0xFF | kind


def is_prompt_end(traits: int) -> bool:
    role_kind = (traits & 0xFF) - _FIRST_ROLE_KIND
    return role_kind >= 0 and role_kind % len(_ROLES) == _PROMPT_END


def before_prompt_end(traits: int) -> int:
    """Returns the traits that a block would have if its prompt did not end there."""
    return traits - (_PROMPT_END - _NEW) * is_prompt_end(traits)


def history_traits(turns: np.ndarray, log_gap: np.ndarray) -> Numbers:
    """Returns the traits that come from the earlier uses of each block."""
    curves = _LOG_GAP_EDGES.searchsorted(log_gap) + 1 << 8 * CURVE
    traits: Numbers = _TURNS_BY_NUMBER.take(turns) + curves * (turns != 0)
    return traits


def prompt_traits(prompt: Prompt, answer_tokens: int, depths: np.ndarray, shared: Flags) -> Numbers:
    """Returns the traits that a prompt gives to its blocks, which are to be added to the others."""
    relation = len(Origin) * _CLASS_BY_FORKS[prompt.forks] + prompt.origin
    added = _doublings(prompt.blocks - prompt.matched_blocks) + _STEPS * bool(prompt.origin)
    common = _FIRST_ROLE_KIND + len(_ROLES) * relation + (_FIRST_ADDED_CODE + added << 8 * ADDED)
    if answer_tokens:
        common += _FIRST_ANSWER_CODE + _doublings(answer_tokens) << 8 * ANSWER
    traits: Numbers = (depths > prompt.matched_blocks) + np.int64(common)
    if depths[-1] == prompt.blocks > prompt.matched_blocks:
        traits[depths == prompt.blocks] += _PROMPT_END - _NEW
    traits[shared] = _SHARED
    return traits


def _doublings(number: int) -> int:
    return min(max(number, 0).bit_length(), _STEPS - 1)

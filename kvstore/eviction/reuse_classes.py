"""Sorts blocks into classes that may be reused at different rates. `reuse_model` learns the rates.

A block's class has three parts: its frequency, the number of blocks that its last prompt added, and
the length of that prompt. The frequency is the number of reuses, rounded to a power of two. The two
sizes are rounded to powers of four.
"""

import numpy as np

_FREQUENCY_BY_REUSES = np.array([reuses.bit_length() for reuses in range(256)], np.int16)
MAX_REUSES = len(_FREQUENCY_BY_REUSES) - 1
# A block that was never reused has one of two frequencies, by whether it starts a conversation.
_STARTS_CONVERSATION = 0
_CONTINUES_CONVERSATION = int(_FREQUENCY_BY_REUSES[-1]) + 1
# A parent with more reuses is shared, like a system prompt, so its child starts a conversation.
_MAX_CONVERSATION_REUSES = 8
_SIZES = 4
# This class is for a new block that ends its prompt, where the next prompt most often differs.
PROMPT_END = (_CONTINUES_CONVERSATION + 1) * _SIZES**2
# In a cluster, this class is for the blocks and checkpoints of hybrid models.
BY_AGE_ALONE = PROMPT_END + 1
# The classes from here on are for the pieces of a checkpoint, and go by frequency alone.
FIRST_CHECKPOINT_CLASS = BY_AGE_ALONE + 1
_CHECKPOINT_FREQUENCIES = int(_FREQUENCY_BY_REUSES[-1]) + 1
CLASSES = FIRST_CHECKPOINT_CLASS + 2 * _CHECKPOINT_FREQUENCIES


def classify(
    reuses: np.ndarray, parent_reuses: int, added_blocks: int, prompt_blocks: int
) -> np.ndarray:
    """Returns the classes of a prompt's blocks. The parent is the block before the new ones."""
    frequencies = _FREQUENCY_BY_REUSES.take(reuses)
    if 0 < parent_reuses <= _MAX_CONVERSATION_REUSES:
        frequencies[frequencies == _STARTS_CONVERSATION] = _CONTINUES_CONVERSATION
    sizes = _size(added_blocks) * _SIZES + _size(prompt_blocks)
    classes: np.ndarray = frequencies * _SIZES**2 + sizes
    return classes


def classify_by_frequency(reuses: np.ndarray) -> np.ndarray:
    """Returns classes on which all shards agree, although each sees only part of a prompt."""
    classes: np.ndarray = _FREQUENCY_BY_REUSES[reuses] * _SIZES**2
    return classes


def classify_checkpoint(reuses: np.ndarray, superseded: bool = False) -> np.ndarray:
    """Returns the classes of pieces. They are `superseded` if their chain has grown since."""
    classes: np.ndarray = FIRST_CHECKPOINT_CLASS + 2 * _FREQUENCY_BY_REUSES[reuses] + superseded
    return classes


def _size(blocks: int) -> int:
    return min(max(blocks.bit_length() - 1, 0) // 2, _SIZES - 1)

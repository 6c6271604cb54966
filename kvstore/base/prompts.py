"""What eviction knows about a whole prompt, which clients carry from shard to shard."""

from enum import IntEnum
from operator import itemgetter
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvstore.keys import run_named_by

MAX_TURNS = 255


class Origin(IntEnum):
    """How a prompt relates to the earlier ones. All but the first continue a session."""

    STARTS = 0
    # It has all of the session's last prompt.
    EXTENDS = 1
    # It has most of that prompt, and the rest is abandoned.
    REWRITES = 2
    # Only the engine's session id says so, as after an agent has compacted its history.
    NAMED = 3


class Prompt(NamedTuple):
    """What is known about a whole prompt and its session.

    A lone shard works this out by itself. In a cluster, the client gets it from the shard that has
    the deepest known block and passes it on, so that all shards judge the prompt alike.
    """

    blocks: int
    # The number of leading blocks that an earlier prompt had too.
    matched_blocks: int
    origin: int
    # How many earlier prompts matched up to the same block and no further.
    forks: int
    # How often the session has come back, and the running mean of log2 of its gaps in seconds.
    turns: int
    log_gap: float
    session: int


def whole_prompt(answers: list[tuple[int, Prompt]], blocks: int, last_key: bytes) -> Prompt | None:
    """Joins the shards' results of `Policy.recognize` for a chain that has this many `blocks`.

    Each answer has the number of the chain's blocks that lead up to that shard's deepest.
    """
    if not answers:
        return None
    known_blocks, prompt = max(answers, key=itemgetter(0))
    return prompt._replace(
        blocks=prompt.matched_blocks + blocks - known_blocks,
        session=prompt.session or run_named_by(last_key),
    )


def session_tag(name: str | None) -> int:
    """Returns a 32-bit hash of an engine's session id, or 0 if it has none."""
    if not name:
        return 0
    return xxh3_64_intdigest(name.encode(errors="surrogatepass")) & 0xFFFFFFFF or 1

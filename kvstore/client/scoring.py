"""For routers: where a prompt's prefix is, and how soon each replica would answer it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from kvstore.base.limits import MAX_KEYS_PER_CALL, MAX_PROFILE_BYTES, MAX_REPLICAS
from kvstore.keys import Namespace, part_keys
from kvstore.wire import shard_pb2 as pb

# It is given keys and the names of replicas, and answers as a lone shard does to a Locate.
Locator = Callable[[Sequence[bytes], Sequence[str]], pb.Located]
MAX_NAME_BYTES = 256


class Profile(NamedTuple):
    """What a replica reports about itself. A speed is 0 until the replica has measured it."""

    name: str
    space: Namespace | None
    parts: tuple[str, ...]
    prefill_s_per_token: float
    load_s_per_token: float
    queued_tokens: int

    @classmethod
    def of(cls, told: pb.Profile) -> Self:
        space = None
        if told.block_tokens:
            space = Namespace(told.model, told.revision, told.layout, told.block_tokens)
        speeds = _seconds(told.prefill_s_per_token), _seconds(told.load_s_per_token)
        return cls(told.name, space, tuple(told.parts), *speeds, told.queued_tokens)


class Score(NamedTuple):
    """How much of a prompt one replica holds, would load and would compute, and how long that
    takes.

    `ReplicaScore` in shard.proto describes each field.
    """

    replica: str
    known: bool
    local_tokens: int
    tier_tokens: int
    recompute_tokens: int
    first_token_s: float


class Prompt(NamedTuple):
    """The inputs from which `score` derives a prompt's keys in each replica's namespace."""

    token_ids: Any
    salt: str | None
    adapter: str | None


class _Answer:
    """What the tier has said of one kind of keys."""

    def __init__(self, located: pb.Located) -> None:
        self.located = located
        self._present = located.present + b"\0"
        names = (each.name for each in located.profiles)
        self._held_by_name = dict(zip(names, located.held, strict=False))

    def leading_blocks(self, name: str, parts_per_block: int) -> tuple[int, int]:
        """Returns where the replica's own blocks end, and where the tier's after those do."""
        local = self._held_by_name.get(name, 0) // parts_per_block
        return local, max(self._present.find(0, local * parts_per_block) // parts_per_block, local)


def describe(name: str, space: Namespace | None, parts: Sequence[str]) -> pb.Profile:
    _check_names([name])
    profile = pb.Profile(name=name, parts=parts)
    if space:
        profile.model, profile.revision, profile.layout = space.model, space.revision, space.layout
        profile.block_tokens = space.block_tokens
    if profile.ByteSize() > MAX_PROFILE_BYTES // 2:
        raise ValueError(f"the namespace and parts are over {MAX_PROFILE_BYTES // 2} bytes")
    return profile


def score(
    locate: Locator,
    prompt: Prompt,
    names: Sequence[str],
    every_part: bool = True,
    expected: Profile | None = None,
) -> list[tuple[Score, Profile | None]]:
    """Scores each named replica, or every live one if `names` is empty.

    Keys depend on a replica's profile. So it takes a round trip to learn the profiles and one for
    each kind of keys, or a single one if all replicas derive their keys as `expected` did.
    """
    _check_names(names)
    tokens = len(prompt.token_ids)

    def parts_per_block(profile: Profile) -> int:
        return len(profile.parts) if profile.parts and every_part else 1

    def locate_as(profile: Profile | None) -> _Answer:
        if not (profile and profile.space):
            return _Answer(locate([], names))
        keys = profile.space.keys(prompt.token_ids, prompt.salt, prompt.adapter)
        keys = keys[: MAX_KEYS_PER_CALL // parts_per_block(profile)]
        pieces = (part_keys if every_part else _one_part_each)(keys, profile.parts)
        return _Answer(locate(pieces, names))

    first = locate_as(expected)
    answers = {(expected.space, expected.parts): first} if expected else {}
    scores: dict[str, tuple[Score, Profile | None]] = {
        name: (Score(name, False, 0, 0, tokens, 0.0), None) for name in names
    }
    for message in first.located.profiles:
        profile, local_end, stored_end = Profile.of(message), 0, 0
        if space := profile.space:
            if (space, profile.parts) not in answers:
                answers[space, profile.parts] = locate_as(profile)
            answer = answers[space, profile.parts]
            local, stored = answer.leading_blocks(profile.name, parts_per_block(profile))
            local_end, stored_end = local * space.block_tokens, stored * space.block_tokens
        scores[profile.name] = _estimate(message, tokens, local_end, stored_end), profile
    return [scores[name] for name in names or sorted(scores)]


def _one_part_each(keys: Sequence[bytes], parts: Sequence[str]) -> list[bytes]:
    """The parts take turns, so a rank that saves nothing is still noticed within a few blocks."""
    pieces = list(keys)
    for turn, part in enumerate(parts):
        pieces[turn :: len(parts)] = part_keys(keys[turn :: len(parts)], [part])
    return pieces


def _estimate(message: pb.Profile, tokens: int, local_end: int, stored_end: int) -> Score:
    tier_tokens, rest = stored_end - local_end, tokens - stored_end
    prefill_s, load_s = _seconds(message.prefill_s_per_token), _seconds(message.load_s_per_token)
    queue_s = max(message.queued_tokens * prefill_s - _seconds(message.age_s), 0)
    # A replica recomputes what would load more slowly, and always computes the last token.
    own_s = tier_tokens * min(load_s, prefill_s) + max(rest, 1) * prefill_s
    return Score(message.name, True, local_end, tier_tokens, rest, queue_s + own_s)


def _seconds(reported_s: float) -> float:
    """Treats a negative or non-finite time as not measured."""
    return reported_s if 0 <= reported_s < math.inf else 0.0


def _check_names(names: Sequence[str]) -> None:
    if isinstance(names, str):
        raise TypeError("replicas must be a list of names, not one string")
    if len(names) > MAX_REPLICAS:
        raise ValueError(f"{len(names)} replicas are over the limit of {MAX_REPLICAS}")
    for name in names:
        if not 1 <= len(name.encode()) <= MAX_NAME_BYTES:
            raise ValueError(f"a replica's name has 1 to {MAX_NAME_BYTES} bytes, not {name!r:.60}")

"""`kvstore verify`: checks on running vLLM servers that a reload answers as the engine itself does.

Each prompt is answered three times by one server: by recompute, from the server's own prefix cache,
and from the tier. Cache salts keep the three apart (see `kvstore.engine.probes`).
"""

import itertools
import math
import random
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvstore.engine import probes
from kvstore_loadtest.endpoint import Endpoint, EndpointError, Greedy

Verdict = Literal["exact", "rounding", "DIFFERENT", "NO HIT"]

_ANSWER_TOKENS = 8
# These are in any vocabulary.
_TOKEN_IDS = range(100, 200)
# A server answers while its saves are still on their way to the tier.
_SAVE_WAIT_S, _SAVE_POLL_S = 5.0, 0.1
# Recompute and a cache hit round differently. A reload may differ by this many times as much.
_ROUNDING_FACTOR = 2
# An attention window of up to this size lies wholly inside the long prompt.
_LONG_PROMPT_TOKENS = 1280


@dataclass(frozen=True)
class Case:
    """After the `earlier` prompts, the tier should have `stored_tokens` of `prompt`."""

    name: str
    earlier: list[list[int]]
    prompt: list[int]
    stored_tokens: int


@dataclass(frozen=True)
class Check:
    """The outcome of one case. A difference is None if the answers have nothing in common."""

    case: str
    saved_by: str
    loaded_by: str
    prompt_tokens: int
    loaded_tokens: int
    from_own_cache: float | None
    from_recompute: float | None
    verdict: Verdict


@dataclass(frozen=True)
class Report:
    passed: bool
    checks: list[Check]


def verify(urls: Sequence[str], tolerance: float, step: Callable[[str], None]) -> Report:
    """Each server loads what the one before it saved. A single server loads its own saves."""
    servers = [_Server(url) for url in urls]
    checks = []
    for saver, loader in zip(servers, servers[1:] + servers[:1], strict=True):
        most_tokens = min(saver.context_tokens, loader.context_tokens) - _ANSWER_TOKENS
        cases = [case for case in _cases(loader.block_tokens) if len(case.prompt) <= most_tokens]
        if not cases:
            raise EndpointError(f"the context of {loader.url} is too short to hold two blocks")
        for case in cases:
            step(f"{loader.url} reloads a prompt that {case.name}")
            checks.append(_check(case, saver, loader, tolerance))
    return Report(all(check.verdict in ("exact", "rounding") for check in checks), checks)


def difference(one: Greedy, other: Greedy) -> float:
    """The largest gap between log probabilities, up to where the answers part."""
    largest = 0.0
    for own, others in zip(one.top_logprobs, other.top_logprobs, strict=False):
        chosen = {max(top, key=top.__getitem__) for top in (own, others)}
        common = own.keys() & others.keys()
        gaps = [abs(own[token] - others[token]) for token in common]
        if not chosen <= common or any(map(math.isnan, gaps)):
            return math.inf
        largest = max(largest, *gaps)
        if len(chosen) > 1:
            break
    return largest


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for pair, checks in itertools.groupby(report.checks, lambda c: (c.saved_by, c.loaded_by)):
        numbers = ("Tokens", "Loaded", "Gap to\nown cache", "Gap to\nrecompute")
        columns = (Column(name, justify="right") for name in numbers)
        table = Table("The prompt", *columns, "Verdict", box=box.SIMPLE, pad_edge=False)
        for check in checks:
            gaps = (check.from_own_cache, check.from_recompute)
            table.add_row(
                check.case,
                f"{check.prompt_tokens:,}",
                f"{check.loaded_tokens:,}",
                *("unrelated" if gap is None else f"{gap:.2g}" for gap in gaps),
                check.verdict,
            )
        console.print("Saved by {} and loaded by {}".format(*pair), table)
    console.print("A gap is the largest difference between two answers' log probabilities.")


class _Server:
    """A vLLM server that has shown that it runs kvstore's connector."""

    def __init__(self, url: str) -> None:
        self._endpoint = Endpoint(url)
        self.url = self._endpoint.url
        model = self._endpoint.models()[0]
        self._model = model["id"]
        self.context_tokens = model.get("max_model_len") or math.inf
        said = self.answer(list(_TOKEN_IDS[:2]), _new_salt()).kv_transfer_params
        if not isinstance(block_tokens := said.get(probes.BLOCK_TOKENS), int):
            raise EndpointError(
                f"{self.url} does not say what it loads: it must be vLLM itself, not a router, "
                "and run kvstore's connector from a release that has `kvstore verify`"
            )
        self.block_tokens = block_tokens

    def answer(self, prompt: list[int], salt: str, tokens: int = 1) -> Greedy:
        return self._endpoint.greedy(self._model, prompt, tokens, salt)

    def answer_earlier_prompts(self, case: Case, salt: str) -> None:
        for prompt in case.earlier:
            self.answer(prompt, salt)


def _cases(block: int) -> Iterator[Case]:
    def text(tokens: int) -> list[int]:
        return chance.choices(_TOKEN_IDS, k=tokens)

    chance = random.Random(0)
    long_blocks = max(math.ceil(_LONG_PROMPT_TOKENS / block), 4)
    for name, tokens in (
        ("ends just after a block", 2 * block + 1),
        ("ends just before a block", 3 * block - 1),
        ("ends with a block", 3 * block),
        ("is long", long_blocks * block + 3),
    ):
        prompt = text(tokens)
        yield Case(name, [prompt], prompt, (tokens - 1) // block * block)
    shared = text(2 * block + 5)
    yield Case("adds a turn", [shared], shared + text(block), 2 * block)
    branches = [shared + text(block) for _ in range(3)]
    yield Case("is a third branch", branches[:2], branches[2], 2 * block)


def _check(case: Case, saver: _Server, loader: _Server, tolerance: float) -> Check:
    saver.answer_earlier_prompts(case, tier_salt := _new_salt())
    loader.answer_earlier_prompts(case, own_salt := _new_salt())
    own = loader.answer(case.prompt, own_salt, _ANSWER_TOKENS)
    recomputed = loader.answer(case.prompt, _new_salt(), _ANSWER_TOKENS)

    give_up_at = time.monotonic() + _SAVE_WAIT_S
    for attempt in itertools.count():
        reloaded = loader.answer(case.prompt, f"{tier_salt}.{attempt}", _ANSWER_TOKENS)
        loaded_tokens = reloaded.kv_transfer_params.get(probes.LOADED_TOKENS, 0)
        # With a draft model, the end of the last block is computed again.
        is_whole = loaded_tokens > case.stored_tokens - loader.block_tokens
        if is_whole or time.monotonic() > give_up_at:
            break
        time.sleep(_SAVE_POLL_S)

    gaps = difference(reloaded, own), difference(reloaded, recomputed)
    rounding = difference(own, recomputed)
    allowed = max(_ROUNDING_FACTOR * rounding if rounding < math.inf else 0, tolerance)
    verdict: Verdict = "DIFFERENT" if min(gaps) > allowed else "rounding" if min(gaps) else "exact"
    from_own_cache, from_recompute = (gap if gap < math.inf else None for gap in gaps)
    return Check(
        case=case.name,
        saved_by=saver.url,
        loaded_by=loader.url,
        prompt_tokens=len(case.prompt),
        loaded_tokens=loaded_tokens,
        from_own_cache=from_own_cache,
        from_recompute=from_recompute,
        verdict=verdict if loaded_tokens else "NO HIT",
    )


def _new_salt() -> str:
    return probes.SALT_PREFIX + secrets.token_hex(8)

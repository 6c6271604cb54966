"""What is measured, and how: the servers and shards, and the settings of a run."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore.local import LocalError
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials

# After each document, and never stored: a real hit also has a tail to compute.
QUESTION_TOKENS = 16
_COMMAND_S = 900.0


@dataclass(frozen=True)
class Settings:
    lengths: list[int]
    concurrency: list[int]
    rounds: int
    answer_tokens: int
    target_s: float
    seed: int

    @property
    def context_tokens(self) -> int:
        return max(self.lengths) + QUESTION_TOKENS + self.answer_tokens


@dataclass(frozen=True)
class Rig:
    endpoints: list[str]
    tier: Address
    # As it is served, or None for the first that is.
    model: str | None = None
    credentials: Credentials = field(default_factory=Credentials)
    # By tier: what removes every copy above it.
    uncover: dict[str, Callable[[], None]] = field(default_factory=dict)
    # What it takes to repeat the run, and the servers do not tell.
    facts: dict[str, str] = field(default_factory=dict)
    # For servers on the same cores to wait between turns.
    settle: Callable[[], None] = lambda: None
    assumed_watts: float | None = None
    hardware: str | None = None
    # Empties the own prefix cache of the server at a URL. Without it, each tier gets new documents.
    reset_own_cache: Callable[[str], None] | None = None


def run_command(command: str) -> None:
    """The user's own, as typed."""
    try:
        subprocess.run(
            command,
            shell=True,
            check=True,
            timeout=_COMMAND_S,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
        )
    except subprocess.SubprocessError as error:
        raise LocalError(str(error)) from None

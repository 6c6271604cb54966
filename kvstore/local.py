"""Starts shards and workers on this machine for demos, benchmarks and tests.

None of these processes outlives its parent.
"""

import ctypes
import multiprocessing
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import read_status

P = ParamSpec("P")
Hosted = TypeVar("Hosted")
Result = TypeVar("Result")

_START_S = 60.0
_STOP_S = 10.0
_WRITE_S = 120.0
_POLL_S = 0.02
_TASK_S = 3600.0  # may hold a model's download
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class LocalError(RuntimeError):
    """A process that we started has failed."""


@dataclass(frozen=True)
class LocalShard:
    """A running `kvstore` command: the address it listens on, and the first line it printed."""

    address: str
    banner: str
    process: "subprocess.Popen[str]"


@contextmanager
def child_process(
    command: list[str], orphan_signal: int = signal.SIGKILL, **settings: Any
) -> Iterator["subprocess.Popen[str]"]:
    tie = partial(_die_with_parent, orphan_signal)
    with subprocess.Popen(
        command, text=True, stdin=subprocess.DEVNULL, preexec_fn=tie, **settings
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def local_shard(
    capacity_bytes: int,
    *flags: str,
    variables: Mapping[str, str] | None = None,
    within: Sequence[str] = (),
) -> Iterator[LocalShard]:
    """Runs `kvstore serve`. `within` is a command to run it under, such as nsenter."""
    with listening(["serve", "--memory", str(capacity_bytes)], flags, variables, within) as shard:
        yield shard


@contextmanager
def listening(
    command: Sequence[str],
    flags: Sequence[str],
    variables: Mapping[str, str] | None = None,
    within: Sequence[str] = (),
) -> Iterator[LocalShard]:
    """Runs a kvstore command on a free loopback port, ignoring the KVSTORE_* variables."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("KVSTORE_")}
    with child_process(
        [*within, sys.executable, "-Pm", "kvstore", *command, "--listen", "127.0.0.1:0", *flags],
        stdout=subprocess.PIPE,
        env={**clean, **(variables or {})},
    ) as process:
        assert process.stdout
        ready, _, _ = select.select([process.stdout], [], [], _START_S)
        banner = process.stdout.readline() if ready else ""
        if not (match := re.search(r"listening on (\S+)", banner)):
            raise LocalError(f"`kvstore {command[0]}` did not start")
        yield LocalShard(match[1], banner, process)


def await_written(shard: LocalShard) -> pb.TierStatus:
    """Waits until no lower tier has a backlog. Returns the status of the last."""
    give_up_at = time.monotonic() + _WRITE_S
    while time.monotonic() < give_up_at:
        tiers = read_status(Address.parse(shard.address)).tiers
        if not any(tier.backlog_blocks for tier in tiers):
            return tiers[-1]
        time.sleep(_POLL_S)
    raise LocalError(f"the shard had not written its blocks after {_WRITE_S:g} s")


class Worker(Generic[Hosted]):
    """An object that lives in a process of its own, whose methods one thread calls through a pipe.

    The pipe carries tasks and results, and never payload.
    """

    def __init__(self, make: Callable[P, Hosted], *arguments: P.args, **named: P.kwargs) -> None:
        spawning = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawning.Pipe()
        self._process = spawning.Process(target=_host, args=(theirs, make, arguments, named))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join(_STOP_S)
        self._pipe.close()

    def start(
        self,
        method: Callable[Concatenate[Hosted, P], Result],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> Callable[[], Result]:
        """Returns a function that waits for the result."""
        # If the worker has failed already, its answer says why.
        with suppress(BrokenPipeError):
            self._pipe.send((method, arguments, named))
        return self._result

    def call(
        self,
        method: Callable[Concatenate[Hosted, P], Result],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> Result:
        return self.start(method, *arguments, **named)()

    def _result(self) -> Any:
        if not self._pipe.poll(_TASK_S):
            raise LocalError(f"a worker gave no answer in {_TASK_S:g} s")
        try:
            failure, result = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join(_STOP_S)
            raise LocalError(f"a worker died with status {self._process.exitcode}") from None
        if failure:
            raise LocalError(failure)
        return result


def _host(
    pipe: Connection, make: Callable[..., object], arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    _die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    try:
        hosted = make(*arguments, **named)
        while True:
            method, arguments, named = pipe.recv()
            pipe.send((None, method(hosted, *arguments, **named)))
    except Exception as error:
        with suppress(OSError):
            pipe.send((f"{type(error).__name__}: {error}", None))


def _die_with_parent(by_signal: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, int(by_signal))

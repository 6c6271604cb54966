"""The default rig: two vLLM servers and their shards on this machine."""

import json
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvstore.local import LocalError
from kvstore.wire.address import Address
from kvstore_loadtest.bench import machine
from kvstore_loadtest.reload.rig import Rig, Settings
from kvstore_loadtest.reload.shards import Shards
from kvstore_loadtest.vllm.launcher import Launcher, settle
from kvstore_loadtest.vllm.server import Server, connector_flags

# About a server CPU's rated power over its cores.
_WATTS_PER_CORE = 5.0
_RESET_S, _POLL_S = 60.0, 0.1


@contextmanager
def embedded_rig(model: str, settings: Settings, folder: Path) -> Iterator[Rig]:
    """The tiers lie in `folder` for the run, as the system's temporary one may be memory."""
    launcher = Launcher(model, context_tokens=settings.context_tokens)
    if launcher.context_tokens < settings.context_tokens:
        raise LocalError(
            f"{model!r} takes {launcher.context_tokens:,} tokens, and the longest request has "
            f"{settings.context_tokens:,}: lower --lengths"
        )
    round_bytes = sum(settings.lengths) * sum(settings.concurrency) * launcher.most_bytes_per_token
    with ExitStack() as stack:
        own = stack.enter_context(TemporaryDirectory(prefix="kvstore-loadtest-", dir=folder))
        shards = Shards(stack, Path(own).resolve(), round_bytes)
        flags = connector_flags(shards.running[0].address, own_cache=True, always_load=True)
        # Twice what a burst takes, so that none waits for pages that are still being saved.
        cache_tokens = 2 * max(settings.concurrency) * settings.context_tokens
        # Only in that mode does vLLM take a request to empty its own cache.
        starting = launcher.servers(flags, flags, cache_tokens=cache_tokens, dev_mode=True)
        servers = stack.enter_context(starting)
        by_url = {server.url: server for server in servers}
        cores = len(os.sched_getaffinity(0))
        yield Rig(
            endpoints=[server.url for server in servers],
            tier=Address.parse(shards.running[0].address),
            uncover={"disk": shards.restart, "backing": partial(shards.restart, wipe_disk=True)},
            facts={
                "Hardware": f"the servers run on the {launcher.device} of the load's machine",
                "Libraries": ", ".join(f"{n} {version(n)}" for n in ("torch", "transformers")),
                **_commands("Server", [server.process.args for server in servers]),
                **_commands("Shard", [shard.process.args for shard in shards.running]),
            },
            settle=settle if launcher.device == "CPU" else Rig.settle,
            assumed_watts=_WATTS_PER_CORE * cores if launcher.device == "CPU" else None,
            hardware=_hardware(launcher.device),
            reset_own_cache=lambda url: _reset_own_cache(by_url[url]),
        )


def _hardware(device: str) -> str:
    if device != "CPU":
        return f"Two servers that share one {device}"
    cpu = machine().partition(", Linux")[0]
    return f"Two servers on one CPU ({cpu}), which recomputes far more slowly than a GPU"


def _reset_own_cache(server: Server) -> None:
    """vLLM refuses while a save still holds pages."""
    give_up_at = time.monotonic() + _RESET_S
    while not json.loads(server.post("/reset_prefix_cache"))["success"]:
        if time.monotonic() > give_up_at:
            raise LocalError(f"{server.url} did not empty its own cache in {_RESET_S:g} s")
        time.sleep(_POLL_S)


def _commands(kind: str, commands: list[Any]) -> dict[str, str]:
    return {
        f"{kind} {number} command": shlex.join(command[command.index("serve") :])
        for number, command in enumerate(commands, 1)
    }

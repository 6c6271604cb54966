"""The default rig: two vLLM servers and their shards on this machine."""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvstore.local import LocalError
from kvstore.wire.address import Address
from kvstore_loadtest.reload.rig import Rig, Settings
from kvstore_loadtest.reload.shards import Shards
from kvstore_loadtest.vllm.launcher import Launcher, settle
from kvstore_loadtest.vllm.server import connector_flags

# About a server CPU's rated power over its cores.
_WATTS_PER_CORE = 5.0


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
        flags = connector_flags(shards.running[0].address, always_load=True)
        # Twice what a burst takes, so that none waits for pages that are still being saved.
        cache_tokens = 2 * max(settings.concurrency) * settings.context_tokens
        servers = stack.enter_context(launcher.servers(flags, flags, cache_tokens=cache_tokens))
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
        )


def _commands(kind: str, commands: list[Any]) -> dict[str, str]:
    return {
        f"{kind} {number} command": shlex.join(command[command.index("serve") :])
        for number, command in enumerate(commands, 1)
    }

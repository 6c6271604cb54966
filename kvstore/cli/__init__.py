"""The `kvstore` command. Each command imports what it needs only when it runs."""

from copy import copy

import click

from kvstore.cli.bench import bench
from kvstore.cli.cluster import cluster
from kvstore.cli.demo import demo
from kvstore.cli.diagnose import diagnose
from kvstore.cli.doctor import doctor
from kvstore.cli.drain import drain
from kvstore.cli.dynamo import dynamo
from kvstore.cli.events import events
from kvstore.cli.forecast import forecast
from kvstore.cli.loadtest import loadtest
from kvstore.cli.plan import plan
from kvstore.cli.purge import purge
from kvstore.cli.route import route
from kvstore.cli.serve import serve
from kvstore.cli.simulate import simulate
from kvstore.cli.soak import soak
from kvstore.cli.status import status
from kvstore.cli.top import top
from kvstore.cli.trace import trace
from kvstore.cli.verify import verify
from kvstore.cli.vllm import demo_vllm
from kvstore.cli.warm import warm

# The sections of `kvstore --help`, in order. Listing a command here registers it.
_COMMANDS_BY_TASK: dict[str, list[click.Command]] = {
    "Run and operate the tier": [
        serve,
        status,
        top,
        doctor,
        verify,
        drain,
        warm,
        purge,
    ],
    "Route requests": [route, events, dynamo],
    "Plan capacity and find bottlenecks": [forecast, plan, simulate, trace, diagnose],
    "Try it on this machine": [demo, demo_vllm, cluster],
    "Measure and stress": [loadtest, bench, soak],
}


class _GroupedByTask(click.Group):
    """The top-level command, whose help lists the others under a heading for each task."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(len(name) for name, each in self.commands.items() if not each.hidden)
        for task, commands in _COMMANDS_BY_TASK.items():
            # The limit is generous, so that a long summary wraps instead of being cut short.
            rows = [
                (f"{each.name:{name_width}}", each.get_short_help_str(limit=200))
                for each in commands
            ]
            with formatter.section(task):
                formatter.write_dl(rows)


def _released_benchmark_names() -> list[click.Command]:
    """`kvstore bench-NAME` still runs `kvstore bench NAME`, but the help does not list it."""
    aliases = []
    for name in ("cluster", "eviction", "gpu", "hf", "route", "ucx", "vllm"):
        alias = copy(bench.commands[name])
        alias.name, alias.hidden = f"bench-{name}", True
        aliases.append(alias)
    return aliases


@click.group(
    cls=_GroupedByTask,
    commands=[
        *(command for commands in _COMMANDS_BY_TASK.values() for command in commands),
        *_released_benchmark_names(),
    ],
    context_settings={"show_default": True},
    epilog="Run `kvstore COMMAND --help` for a command's options.",
)
@click.version_option(package_name="kvstore-tier")
def main() -> None:
    """A shared KV cache tier for LLM inference.

    The tier is one or more shards: servers that keep KV blocks in memory, and optionally on disk
    and in a backing store. Replicas of vLLM or SGLang load a prompt's prefix from the tier
    instead of computing it again.
    """

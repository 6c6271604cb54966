"""kvstore serve"""

import gc
import logging
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from kvstore.base.units import format_size, parse_duration, parse_size
from kvstore.cli.daemon import prepare_to_serve
from kvstore.cli.options import ADDRESS, FILE, SECRET, option
from kvstore.shard.statefulset import Pod, node_topology
from kvstore.store.disk.spec import DiskSpec
from kvstore.wire.address import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from kvstore.shard.server import Shard

_SIZE = {"type": parse_size, "metavar": "SIZE"}
_TIME = {"type": parse_duration, "metavar": "TIME"}
_log = logging.getLogger("kvstore.shard")


class _Disk(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A value of --disk. In the variable, commas part the values, as a name may hold spaces."""

    name = "disk"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return click.types.convert_type(DiskSpec.parse).convert(value, param, ctx)

    def split_envvar_value(self, rv: str) -> list[str]:
        return [part for part in rv.split(",") if part.strip()]


def _name(text: str) -> str:
    if not re.fullmatch(r"[\w.:@/-]{1,128}", name := text.strip(), re.ASCII):
        raise ValueError(f"{text[:140]!r} must be up to 128 letters, digits and _.:@/-")
    return name


_PLACE = {"type": lambda text: _name(text).lower(), "metavar": "NAME"}


@click.command()
@option(
    "--memory",
    "memory_bytes",
    **_SIZE,
    default="2GiB",
    help="Size of the arena. G is 1000^3 bytes, Gi is 1024^3.",
)
@option(
    "--listen",
    **ADDRESS,
    default=DEFAULT_ADDRESS,
    help="The address that clients are given. Port 0 is any free one.",
)
@option(
    "--frames-port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The second port, which clients learn by themselves. Fix it behind a firewall.",
)
@option(
    "--ucx/--no-ucx",
    default=None,
    help="Let clients reach the arena by RDMA.  [default: only on loopback with no token or TLS]",
)
@option("--metrics", **ADDRESS, help="Serve Prometheus metrics here.")
@option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    help="With json, each line of the log is one object.",
)
@option(
    "--grace",
    "grace_s",
    **_TIME,
    default="25s",
    help="How long a stop may take to hand off and to write memory down.",
)
@option(
    "--policy",
    type=click.Choice(["placement", "lru"], case_sensitive=False),
    default="placement",
    help="What leaves memory first.",
)
@option(
    "--disk",
    "disks",
    type=_Disk(),
    multiple=True,
    metavar="DIR:SIZE",
    help="Keep blocks in this folder too, across restarts. Repeat it for each drive.",
)
@option(
    "--disk-writes-per-day",
    **_SIZE,
    help="The write budget of each drive.  [default: 3 times its filesystem's size]",
)
@option("--backing", metavar="URL", help="Share blocks through file:///DIR or s3://BUCKET/PREFIX.")
@option("--backing-size", **_SIZE, help="The most to keep there.")
@option(
    "--backing-age",
    "backing_age_s",
    **_TIME,
    help="The longest to keep a block there unread.  [default: 7d without --backing-size]",
)
@option("--backing-region", **_PLACE, help="Where that is, for tenants that name regions.")
@option("--redis", metavar="URL", help="Join the cluster that this Redis keeps.")
@option(
    "--redis-prefix",
    type=_name,
    metavar="NAME",
    help="Sets this cluster apart from others that use the same Redis database.",
)
@option(
    "--id",
    "shard_id",
    type=_name,
    metavar="NAME",
    help="This shard's name there.  [default: one kept on its disk, or else its address]",
)
@option(
    "--advertise",
    **ADDRESS,
    help="The address that others dial.  [default: --listen, or ours on the way to Redis]",
)
@option("--zone", **_PLACE, help="Copies of a block go to different zones.")
@option("--region", **_PLACE, help="Where this shard is, for tenants that name regions.")
@option("--node", metavar="NAME", help="The Kubernetes node whose labels give those two.")
@option("--copies", type=click.IntRange(1, 4), default=1, help="Shards that keep each block.")
@option(
    "--spare/--no-spare",
    default=True,
    help="With --disk and no --backing, keep a spare copy of each block on another shard's disk.",
)
@option("--handoff-rate", **_SIZE, default="256MiB", help="The most to send to shards a second.")
@option(
    "--pod",
    type=Pod.parse,
    metavar="NAME",
    help="This shard's pod in a StatefulSet. With a disk, it then hands off only when removed.",
)
@option("--tenants", type=FILE, help="A TOML file with each tenant's token and quotas.")
@option("--token", **SECRET, help="What clients must show, where there are no tenants.")
@option("--admin-token", **SECRET, help="What purge and drain must show.")
@option("--token-file", type=FILE, help="Such tokens, one on each line. It may change at any time.")
@option("--admin-token-file", type=FILE, help="The same for admin tokens.")
@option("--allow-anonymous", is_flag=True, help="Listen beyond loopback with no token.")
@option("--tls-cert", type=FILE, help="Speak TLS on both ports, with this certificate.")
@option("--tls-key", type=FILE, help="Its key.")
@option("--tls-ca", type=FILE, help="The authority of other shards, and of clients.")
@option("--tls-name", metavar="NAME", help="What shards' certificates are for, if not their hosts.")
@option("--mutual-tls", is_flag=True, help="Demand a certificate of each client.")
def serve(log_format: str, node: str | None, **flags: Any) -> None:
    """Run one shard until SIGTERM or Ctrl-C."""
    from kvstore.shard.server import Shard
    from kvstore.shard.settings import Settings

    prepare_to_serve(log_format)
    # Each thread that waits for the GIL wakes once an interval. At the default of 5 ms, a burst on
    # thousands of connections spends the CPU on nothing else.
    sys.setswitchinterval(0.1)
    signalled = _catch_stop_signals()
    if node and not (flags["zone"] and flags["region"]):
        try:
            flags |= {name: flags[name] or value for name, value in node_topology(node).items()}
        except OSError as error:
            _log.warning("cannot read the zone and region of the node %r: %s", node, error)
    try:
        shard = Shard(settings := Settings(**flags))
    except (OSError, ValueError) as error:
        if log_format == "json":
            _log.error("%s", error)
            sys.exit(1)
        raise click.ClickException(str(error)) from None

    # Otherwise each full collection would go through all modules, while every request waits.
    gc.freeze()
    if shard.is_open:
        _log.warning("whoever can reach %s can read and store blocks", shard.address)
    say = _log.info if log_format == "json" else click.echo
    say(f"kvstore listening on {shard.address} ({', '.join(_details(shard))})")
    os.read(signalled, 1)
    finished = _finishes(shard.stop, settings.grace_s, signalled)
    for tier in shard.status().tiers:
        if tier.backlog_blocks:
            cause = "it is failing" if finished else "see --grace"
            _log.warning("%d blocks did not reach %s: %s", tier.backlog_blocks, tier.name, cause)
    if not finished:
        os._exit(0)  # a thread may be stuck in I/O


def _details(shard: "Shard") -> list[str]:
    status = shard.status()
    details = [f"{format_size(status.pool.capacity_bytes)} of memory"]
    for tier in status.tiers:
        size = f"{format_size(tier.capacity_bytes)} of " if tier.capacity_bytes else ""
        details.append(f"{size}{tier.name} with {tier.blocks:,} blocks")
    if status.tenants:
        details.append(f"{len(status.tenants)} tenant(s)")
    if shard.redis_location:
        details.append(f"as {status.cluster.id} in the cluster of {shard.redis_location}")
    details.append(f"frames on {shard.frames_address}")
    if shard.metrics_address:
        details.append(f"metrics on http://{shard.metrics_address}/metrics")
    return details


def _finishes(work: Callable[[], None], within_s: float, signalled: int) -> bool:
    """Whether it ends in time, and before another signal."""
    stop_by = time.monotonic() + within_s
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    while worker.is_alive() and time.monotonic() < stop_by:
        if select.select([signalled], [], [], 0.01)[0]:
            break
    return not worker.is_alive()


def _catch_stop_signals() -> int:
    """A pipe that becomes readable, whichever thread the signal reaches."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return reader

"""kvstore status"""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import click

from kvstore.analysis.model_usage import tokens_by_cause, usage_by_model
from kvstore.base.printable import printable
from kvstore.base.units import format_duration, format_size
from kvstore.cli.columns import align, labelled, wrap
from kvstore.cli.model_rows import cause_texts, model_lines
from kvstore.cli.remote import calling, plain, with_credentials
from kvstore.client.inspection import SHARDS_AT_ONCE, Peer, ask_peers, check_transport
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import DEFAULT_ADDRESS, Address
from kvstore.wire.control import Credentials, read_status


@click.command()
@click.argument("address", type=Address.parse, default=DEFAULT_ADDRESS, envvar="KVSTORE_LISTEN")
@with_credentials
def status(address: Address, credentials: Credentials, as_json: bool) -> None:
    """Show what the shard at ADDRESS holds and has served, and the same for its cluster."""
    with calling(address):
        reply = read_status(address, credentials=credentials)
    peers = ask_peers(reply.cluster, credentials)
    up = [Address.parse(each.address) for each, _, answer in peers if answer]
    paths = _find_paths([address, *up], credentials)
    others = [answer for each, _, answer in peers if answer and each.id != reply.cluster.id]
    models = usage_by_model([reply, *others])
    if as_json:
        shards: list[dict[str, Any]] = [
            {"id": each.id, "address": each.address, "zone": each.zone, "state": state}
            | (plain(answer) | {"transport": paths.get(each.address)} if answer else {})
            for each, state, answer in peers
        ]
        for shard in shards:  # the same lists, again and again
            for name in ("live", "down"):
                shard.get("cluster", {}).pop(name, None)
        asked = {"address": str(address), "transport": paths[str(address)]}
        whole = {"shards": shards, "usage_by_model": list(map(asdict, models))}
        click.echo(json.dumps(asked | plain(reply) | whole, indent=2))
    else:
        width = shutil.get_terminal_size().columns
        lines = list(labelled(_summary(address, reply, paths[str(address)]), width))
        if models:
            causes = cause_texts(tokens_by_cause(each.tokens_by_cause for each in models))
            lines += ["", *model_lines(models, width), *labelled(causes, width)]
        if peers:
            lines += ["", *_cluster_lines(peers, paths, width)]
        click.echo("\n".join(lines))


def _find_paths(addresses: list[Address], credentials: Credentials) -> dict[str, str | None]:
    """The transport that `auto` gives a client here, or None where it would get none."""

    def find(address: Address) -> str | None:
        try:
            return check_transport(address, "auto", credentials).transport
        except OSError:
            return None

    distinct = set(addresses)
    with ThreadPoolExecutor(SHARDS_AT_ONCE) as threads:
        return dict(zip(map(str, distinct), threads.map(find, distinct), strict=True))


def _cluster_lines(peers: list[Peer], paths: dict[str, str | None], width: int) -> Iterator[str]:
    """Yields a row for each shard. If the rows are too wide, each shard's name goes above it."""
    names = [["Shard", "Address", "Zone"]]
    figures = [["State", "Path", "Memory", "Disk", "Read"]]
    for shard, state, answer in peers:
        shard_id = "" if shard.id == shard.address else shard.id
        names.append([printable(each) for each in (shard_id, shard.address, shard.zone)])
        if answer:
            disk = "".join(_use(tier) for tier in answer.tiers if tier.name == "disk")
            path = paths.get(shard.address) or "none"
            read = format_size(answer.pool.read_bytes)
            figures.append([state, path, _use(answer.pool), disk, read])
        else:
            figures.append([state, "", "", "", ""])
    heading, *rows = align([left + right for left, right in zip(names, figures, strict=True)])
    if all(len(line) <= width for line in (heading, *rows)):
        yield click.style(heading, bold=True)
        yield from rows
        return
    heading, *rows = align(figures)
    yield click.style(f"  {heading}", bold=True)
    for (shard_id, address, zone), row in zip(names[1:], rows, strict=True):
        title = f"{shard_id} at {address}" if shard_id else address
        yield from wrap(f"{title} in zone {zone}" if zone else title, width)
        yield f"  {row}"


def _use(of: pb.PoolStatus | pb.TierStatus) -> str:
    return f"{of.used_bytes / max(of.capacity_bytes, 1):.0%} of {format_size(of.capacity_bytes)}"


def _summary(address: Address, reply: pb.StatusReply, path: str | None) -> dict[str, str]:
    """Describes one shard, as a text for each label."""
    pool = reply.pool
    by_transport = sorted(reply.connections_by_transport.items())
    rows = {
        "Shard": f"{address}, version {reply.version}, up {format_duration(reply.uptime_s)}",
        "Memory": f"{format_size(pool.used_bytes)} of {format_size(pool.capacity_bytes)} used "
        f"({pool.used_bytes / max(pool.capacity_bytes, 1):.0%}) by {pool.blocks:,} blocks",
        "Lookups": _hits(pool.lookup_hit_blocks, pool.lookup_miss_blocks),
        "Gets": f"{_hits(pool.get_hit_blocks, pool.get_miss_blocks)}, "
        f"{format_size(pool.read_bytes)}",
        "Puts": f"{pool.stored_blocks:,} blocks stored, {format_size(pool.written_bytes)}; "
        f"{pool.duplicate_blocks:,} already there, {pool.dropped_blocks:,} dropped",
        "Evicted": f"{pool.evicted_blocks:,} blocks",
        "Replicas": f"{pool.replicas:,} hold {pool.held_blocks:,} blocks, "
        f"{pool.recalled_blocks:,} recalled",
        "Leases": f"{pool.leases:,} standing, {pool.expired_leases:,} expired",
        "Writes": f"{pool.reservations:,} under way, {pool.aborted_reservations:,} aborted",
        "Connections": f"{reply.connections:,} open, {reply.refused_connections:,} refused"
        + "".join(f"; {count:,} by {transport}" for transport, count in by_transport),
        "Path": f"{path} from here" if path else "none from here: see `kvstore doctor`",
    }
    for tier in reply.tiers:
        rows[tier.name.capitalize()] = "\n".join(_tier_lines(tier))
    for tenant in reply.tenants:
        tiers = "".join(
            f", {_use(tier)} of {tier.name}" for tier in tenant.tiers if tier.capacity_bytes
        )
        rows[f"[{tenant.name}]"] = f"{_use(tenant.pool)} of memory{tiers}"
    if reply.HasField("cluster"):
        cluster = reply.cluster
        redis = "" if cluster.redis_in_touch else ". REDIS IS OUT OF REACH"
        rows["Cluster"] = (
            f"{len(cluster.live)} shard(s). This is {cluster.id}, which has handed off "
            f"{format_size(cluster.handoff_sent_bytes)}{redis}"
        )
    return rows


def _tier_lines(tier: pb.TierStatus) -> Iterator[str]:
    bound = f" of {format_size(tier.capacity_bytes)}" if tier.capacity_bytes else ""
    state = "" if tier.writable else ", NOT WRITING" if tier.readable else ", OUT OF REACH"
    yield f"{format_size(tier.used_bytes)}{bound} used by {tier.blocks:,} blocks{state}"
    yield (
        f"read {format_size(tier.read_bytes)}, written {format_size(tier.written_bytes)}, "
        f"{tier.backlog_blocks:,} blocks waiting"
    )
    yield (
        f"{tier.evicted_blocks:,} evicted, {tier.dropped_blocks:,} dropped, "
        f"{tier.damaged_blocks:,} damaged, {tier.io_errors:,} I/O errors"
    )
    for drive in tier.drives:
        yield (
            f"{drive.folder}: {format_size(drive.used_bytes)}, "
            f"{'direct' if drive.direct_io else 'buffered'} I/O, "
            f"{format_size(drive.budget_left_bytes)} of write budget left"
        )
    if not tier.drives:
        yield tier.location


def _hits(hit_blocks: int, miss_blocks: int) -> str:
    asked = hit_blocks + miss_blocks
    return f"{hit_blocks:,} of {asked:,} blocks hit ({hit_blocks / asked:.0%})" if asked else "none"

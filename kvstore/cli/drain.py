"""kvstore drain"""

import json
import time

import click

from kvstore.base.units import format_size
from kvstore.cli.remote import calling, with_credentials
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, call

_TIMEOUT_S = 30.0
_STALL_S = 120.0
_POLL_S = 0.1


@click.command()
@click.argument("address", type=Address.parse)
@with_credentials
def drain(address: Address, credentials: Credentials, as_json: bool) -> None:
    """Hand the blocks of the shard at ADDRESS to the others, and empty it."""
    from kvstore.cli.progress import steps

    request = pb.DrainRequest(token=credentials.token)
    with calling(address), steps() as step:
        step(f"Draining {address}")
        now = call(address, credentials.tls, "Drain", request, pb.ClusterStatus, _TIMEOUT_S)
        seen, moved_at = None, time.monotonic()
        while now.state != pb.GONE:
            if (progress := (now.handoff_sent_blocks, now.handoff_waiting_blocks)) != seen:
                seen, moved_at = progress, time.monotonic()
            if time.monotonic() - moved_at > _STALL_S:
                raise click.ClickException(
                    f"nothing has moved for {_STALL_S:g} s. The shard keeps its blocks and goes "
                    "on trying, and its log names the peer that fails"
                )
            time.sleep(_POLL_S)
            now = call(address, credentials.tls, "Drain", request, pb.ClusterStatus, _TIMEOUT_S)
    blocks, size_bytes = now.handoff_sent_blocks, now.handoff_sent_bytes
    if as_json:
        report = {
            "address": str(address),
            "id": now.id,
            "sent_blocks": blocks,
            "sent_bytes": size_bytes,
        }
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo(
            f"{now.id} is empty and out of the cluster, and can be stopped. "
            f"It has sent {blocks:,} blocks, {format_size(size_bytes)}, since it started."
        )

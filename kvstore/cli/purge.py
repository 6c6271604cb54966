"""kvstore purge"""

import json

import click

from kvstore.cli.remote import calling, plain, with_credentials
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import DEFAULT_ADDRESS, Address
from kvstore.wire.control import Credentials, call

_TIMEOUT_S = 60.0


@click.command()
@click.argument("address", type=Address.parse, default=DEFAULT_ADDRESS, envvar="KVSTORE_LISTEN")
# No variables for these: what is deleted is said on the command line.
@click.option("--tenant", default="", metavar="NAME", help="Only this tenant's blocks.")
@click.option("--model", default="", metavar="NAME", help="Only this model's, as engines name it.")
@click.option("--all", "everything", is_flag=True, help="Every block.")
@with_credentials
def purge(
    address: Address,
    tenant: str,
    model: str,
    everything: bool,
    credentials: Credentials,
    as_json: bool,
) -> None:
    """Remove blocks from every tier of the shard at ADDRESS, and of its whole cluster."""
    tenant, model = tenant.strip(), model.strip()
    if everything == bool(tenant or model):
        raise click.UsageError("give --tenant, --model or both, or else --all")
    with calling(address):
        request = pb.PurgeRequest(token=credentials.token, tenant=tenant, model=model)
        reply = call(address, credentials.tls, "Purge", request, pb.PurgeReply, _TIMEOUT_S)
    if as_json:
        click.echo(json.dumps(plain(reply), indent=2))
    else:
        click.echo(f"Removed {reply.removed_blocks:,} blocks at {address}.")
        for shards, state in (
            (reply.done, "Purged"),
            (reply.erasing, "No longer served, and still being erased"),
            (reply.absent, "Not reached, and purged before they serve again"),
        ):
            if shards:
                click.echo(f"{state}: {', '.join(shards)}")
    if reply.unrecorded and reply.shared:
        raise click.ClickException(
            "the backing store may still have these blocks, and the shard has no disk to record "
            "the purge on, so a restart could bring them back. Run this again until it succeeds"
        )
    if not reply.shared:
        raise click.ClickException(
            "Redis is out of reach, so the other shards serve these blocks until it is back"
        )

"""kvstore purge"""

import json
import os

import click

from kvstore.cli.remote import calling, plain, with_credentials
from kvstore.keys import salt_tag
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import DEFAULT_ADDRESS, Address
from kvstore.wire.control import Credentials, call

_TIMEOUT_S = 60.0


@click.command()
@click.argument("address", type=Address.parse, default=DEFAULT_ADDRESS, envvar="KVSTORE_LISTEN")
# No variables for these: what is deleted is said on the command line.
@click.option("--tenant", default="", metavar="NAME", help="Only this tenant's blocks.")
@click.option(
    "--model", default="", metavar="NAME", help="Only this model's, by its path or served name."
)
@click.option("--salt", default=None, metavar="SALT", help="Only those of requests with this salt.")
@click.option("--all", "everything", is_flag=True, help="Every block.")
@with_credentials
def purge(
    address: Address,
    tenant: str,
    model: str,
    salt: str | None,
    everything: bool,
    credentials: Credentials,
    as_json: bool,
) -> None:
    """Remove blocks from every tier of the shard at ADDRESS, and of its whole cluster."""
    tenant, model = tenant.strip(), model.strip()
    if salt is not None and (model or not salt):
        raise click.UsageError("--salt must not be empty, and covers every model")
    if everything == bool(tenant or model or salt):
        raise click.UsageError("give --tenant, --model or both, or --salt, or else --all")
    with calling(address):
        tag = salt_tag(os.fsencode(salt)) if salt else 0
        request = pb.PurgeRequest(token=credentials.token, tenant=tenant, model=model, salt=tag)
        method = "PurgeSalt" if salt else "Purge"
        reply = call(address, credentials.tls, method, request, pb.PurgeReply, _TIMEOUT_S)
    if as_json:
        click.echo(json.dumps(plain(reply), indent=2))
    else:
        click.echo(f"Removed {reply.removed_blocks:,} blocks.")
        for shards, state in (
            (reply.done, "Purged"),
            (reply.erasing, "No longer served, and still being erased"),
            (reply.absent, "Not reached, and purged before they serve again"),
        ):
            if shards:
                click.echo(f"{state}: {', '.join(shards)}")
    if reply.outdated:
        raise click.ClickException(
            f"these shards know no salts, and keep their blocks: {', '.join(reply.outdated)}. "
            "Purge by --model or --tenant instead"
        )
    if reply.unrecorded and reply.shared:
        raise click.ClickException(
            "the backing store may still have these blocks, and the shard has no disk to record "
            "the purge on, so a restart could bring them back. Run this again until it succeeds"
        )
    if not reply.shared:
        raise click.ClickException(
            "Redis is out of reach, so the other shards serve these blocks until it is back"
        )

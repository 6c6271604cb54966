"""What the commands that call a running shard have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import click
from google.protobuf.message import Message

from kvstore.cli.options import FILE, SECRET, json_option, option
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, RefusedError
from kvstore.wire.tls import Tls
from kvstore.wire.tokens import token_source

_OPTIONS = [
    option("--admin-token", **SECRET, help="The shards' admin token."),
    option("--token", **SECRET, help="A tenant's token, which shows that tenant's status."),
    option("--admin-token-file", type=FILE, help="A file whose first line is the admin token."),
    option("--token-file", type=FILE, help="A file whose first line is a tenant's token."),
    option("--tls-ca", type=FILE, help="Speak TLS, and trust this authority."),
    option("--tls-cert", type=FILE, help="Our certificate, for mutual TLS."),
    option("--tls-key", type=FILE, help="Its key."),
    option("--tls-name", metavar="NAME", help="What the shards' certificates are for."),
    json_option,
]
tenant_option = click.option("--tenant", help="Whose traffic, if the token shows several tenants.")


def with_credentials(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `credentials` and `as_json`."""

    @wraps(command)
    def run(
        admin_token: str | None,
        token: str | None,
        admin_token_file: Path | None,
        token_file: Path | None,
        tls_ca: Path | None,
        tls_cert: Path | None,
        tls_key: Path | None,
        tls_name: str | None,
        **others: Any,
    ) -> None:
        tls = Tls(tls_ca, tls_cert, tls_key, tls_name)
        try:
            admin = token_source(admin_token, admin_token_file)
            tenant = token_source(token, token_file)
        except ValueError as error:
            raise click.ClickException(str(error)) from None
        credentials = Credentials(admin or tenant, tls if tls != Tls() else None, tenant)
        command(credentials=credentials, **others)

    for add_option in reversed(_OPTIONS):
        run = add_option(run)
    return run


@contextmanager
def calling(address: Address) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise click.ClickException(f"the shard at {address} refuses: {error}") from None
    except OSError as error:
        raise click.ClickException(
            f"no shard answers at {address}: {error}. Start one with `kvstore serve`"
        ) from None
    except ValueError as error:
        raise click.ClickException(str(error)) from None


def plain(value: Any) -> Any:
    """protobuf's own JSON would quote the 64-bit numbers."""
    if isinstance(value, Message):
        fields = {}
        for field in value.DESCRIPTOR.fields:
            content = getattr(value, field.name)
            if field.enum_type:
                known = field.enum_type.values_by_number.get(content)  # a later release may add one
                fields[field.name] = known.name.lower() if known else str(content)
            elif not isinstance(content, Message) or value.HasField(field.name):
                fields[field.name] = plain(content)
        return fields
    if isinstance(value, str | int | float):
        return value
    return dict(value) if hasattr(value, "keys") else list(map(plain, value))

"""kvstore trace record"""

import json
import math
import signal
import time
from pathlib import Path

import click

from kvstore.base.printable import printable
from kvstore.base.units import parse_duration
from kvstore.cli.remote import calling, tenant_option, with_credentials
from kvstore.wire.address import DEFAULT_ADDRESS, Address
from kvstore.wire.control import Credentials

_POLL_S, _POLLS_PER_SEARCH = 1.0, 10


@click.command()
@click.argument("address", type=Address.parse, default=DEFAULT_ADDRESS, envvar="KVSTORE_LISTEN")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The trace to write. It is compressed if its name ends in .gz.",
)
@click.option(
    "--for",
    "duration_s",
    type=parse_duration,
    metavar="DURATION",
    help="Stop after so long.  [default: at Ctrl-C]",
)
@click.option("--model", help="Record only this model, named as in `kvstore status`.")
@tenant_option
@with_credentials
def record(
    address: Address,
    output: Path,
    duration_s: float | None,
    model: str | None,
    tenant: str | None,
    credentials: Credentials,
    as_json: bool,
) -> None:
    """Write the prompts that the tier at ADDRESS sees from now on, as hashes only."""
    from kvstore.analysis.live_traffic import LiveTraffic
    from kvstore.analysis.trace.lines import open_for_writing
    from kvstore.analysis.trace_recorder import SETTLE_S, TraceRecorder

    with calling(address):
        traffic = LiveTraffic(address, credentials, tenant)
    ends_at = (started_at := time.monotonic()) + (duration_s or math.inf)
    # An exception at any moment could lose prompts that were read and not yet written.
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    try:
        with open_for_writing(output) as file:
            recorder, polls = TraceRecorder(traffic, file, model), 0
            click.echo(f"Recording into {output}. Ctrl-C ends it.", err=True)
            while not signals and (left_s := ends_at - time.monotonic()) > 0:
                time.sleep(min(left_s, _POLL_S))
                recorder.poll()
                if not (polls := polls + 1) % _POLLS_PER_SEARCH:
                    traffic.find_new_shards()
            recorded_s = min(time.monotonic(), ends_at) - started_at
            time.sleep(SETTLE_S)
            recorder.poll(recorded_s)
    except OSError as error:
        raise click.ClickException(f"cannot write {output}: {error.strerror}") from None
    if recorder.other_size_prompts:
        skipped = f"{recorder.other_size_prompts:,} prompts with another size of block"
        click.echo(f"Left out {skipped}. Record each model with --model.", err=True)
    if traffic.left_out_prompts:
        click.echo(f"Clients were too busy to report {traffic.left_out_prompts:,}.", err=True)
    if traffic.silent_shards:
        silent = printable(", ".join(sorted(traffic.silent_shards)))
        click.echo(f"Prompts may be missing, as these did not always answer: {silent}", err=True)
    written = recorder.written_prompts
    click.echo(json.dumps({"prompts": written}) if as_json else f"Wrote {written:,} prompts.")

"""kvstore verify"""

import click

from kvstore.cli.options import URLS, json_option, option, show


@click.command()
@option("--endpoint", "endpoints", **URLS, required=True, help="A vLLM server. Repeat it for each.")
@option(
    "--tolerance",
    type=click.FloatRange(0),
    default=0.0,
    help="A difference in log probability to accept, as for servers on different hardware.",
)
@json_option
def verify(endpoints: tuple[str, ...], tolerance: float, as_json: bool) -> None:
    """Check that vLLM servers answer the same after a reload as without one.

    Each server loads what the one before it saved. The exit status is 1 if an answer differs, or if
    a prompt did not come from the tier. Put the servers' API key in OPENAI_API_KEY.
    """
    from kvstore.cli.progress import steps
    from kvstore_loadtest import verify
    from kvstore_loadtest.endpoint import EndpointError

    try:
        with steps() as step:
            report = verify.verify(endpoints, tolerance, step)
    except EndpointError as error:
        raise click.ClickException(str(error)) from None
    show(report, as_json, verify.print_report)
    verdicts = {check.verdict for check in report.checks}
    if "DIFFERENT" in verdicts:
        raise click.ClickException("a reload changed an answer")
    if "NO HIT" in verdicts:
        raise click.ClickException(
            "a prompt did not come from the tier: check that the servers reach the same shards, "
            "serve the same model and have the role kv_both"
        )

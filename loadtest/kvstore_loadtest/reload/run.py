"""One run on a rig, from its first request to its report."""

from collections.abc import Callable
from datetime import UTC, datetime

from kvstore.local import LocalError
from kvstore_loadtest.bench import machine
from kvstore_loadtest.endpoint import EndpointError
from kvstore_loadtest.reload.conclusion import Assumptions, Deployment, advice_of, conclude
from kvstore_loadtest.reload.energy import Dcgm, Estimate, Meter
from kvstore_loadtest.reload.rig import Rig, Settings
from kvstore_loadtest.reload.summary import Report, break_even_of, cells_of, warnings_of
from kvstore_loadtest.reload.sweep import Sweep


def run_loadtest(
    rig: Rig,
    settings: Settings,
    step: Callable[[str], None],
    watts: float | None = None,
    exporters: list[str] | None = None,
    assumed: Assumptions | None = None,
) -> Report:
    facts = {"Started": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", "The load's machine": machine()}
    try:
        sweep = Sweep(rig, settings)
        meter: Meter = (
            Dcgm(exporters) if exporters else Estimate(watts or rig.assumed_watts, bool(watts))
        )
        bursts = sweep.run(meter, step)
    except EndpointError as error:
        raise LocalError(str(error)) from None
    cells = cells_of(bursts, settings.target_s)
    assumed = assumed or Assumptions()
    deployment = Deployment(
        servers=len(rig.endpoints),
        shards=sweep.shard_count,
        memory_bytes=sweep.memory_bytes,
        disk_bytes=sweep.disk_bytes,
        hardware=rig.hardware or meter.hardware,
    )
    return Report(
        conclusion=conclude(cells, deployment, assumed),
        model=sweep.model_name,
        settings=settings,
        facts=facts | rig.facts | sweep.facts,
        energy_measured=meter.measured,
        energy_method=meter.method,
        warnings=warnings_of(bursts),
        advice=list(advice_of(cells, deployment, assumed)),
        break_even=break_even_of(cells),
        cells=cells,
        bursts=bursts,
    )

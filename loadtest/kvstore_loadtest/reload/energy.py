"""The energy that a burst takes beyond idling: by DCGM's counter, or from stated watts."""

import time
from typing import Protocol

from kvstore.local import LocalError
from kvstore_loadtest.endpoint import Endpoint

_MILLIJOULES = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
_POLL_S = 0.02
_REFRESH_S = 5.0
_IDLE_S = 2.0


class Meter(Protocol):
    measured: bool
    method: str
    # The GPUs that it measures, if it knows them.
    hardware: str | None

    def start(self) -> None: ...

    def joules(self, busy_s: float) -> float | None: ...


class Estimate:
    measured = False
    hardware: str | None = None

    def __init__(self, watts: float | None, stated: bool) -> None:
        self._watts = watts
        self.method = (
            f"An estimate: busy time at {'a stated' if stated else 'an assumed'} {watts:g} W."
            if watts
            else "Not known: give --dcgm or --watts."
        )

    def start(self) -> None:
        pass

    def joules(self, busy_s: float) -> float | None:
        return busy_s * self._watts if self._watts else None


class Dcgm:
    """An exporter's counter moves in steps, so a burst is measured from one step to another."""

    measured = True

    def __init__(self, urls: list[str]) -> None:
        self._exporters = [Endpoint(url, sends_key=False) for url in urls]
        self._gpus: dict[str, str] = {}
        self.start()
        time.sleep(_IDLE_S)
        self._idle_watts = [joules / seconds for joules, seconds in self._since_start()]
        models = ", ".join(sorted(set(self._gpus.values())))
        self.hardware: str | None = f"{len(self._gpus)} GPU(s) ({models})"
        self.method = (
            f"Measured by DCGM on {self.hardware}, less their idle {sum(self._idle_watts):.0f} W."
        )

    def start(self) -> None:
        self._started = list(map(self._next_step, self._exporters))

    def joules(self, busy_s: float) -> float:
        spans = zip(self._since_start(), self._idle_watts, strict=True)
        return sum(joules - watts * seconds for (joules, seconds), watts in spans)

    def _since_start(self) -> list[tuple[float, float]]:
        pairs = zip(map(self._next_step, self._exporters), self._started, strict=True)
        return [(now[0] - then[0], now[1] - then[1]) for now, then in pairs]

    def _next_step(self, exporter: Endpoint) -> tuple[float, float]:
        """Joules, and the time."""
        before, give_up_at = self._read(exporter), time.monotonic() + _REFRESH_S
        while (joules := self._read(exporter)) == before:
            if time.monotonic() > give_up_at:
                raise LocalError(
                    f"the energy at {exporter.url} stood still for {_REFRESH_S:g} s: "
                    "start dcgm-exporter with --collect-interval 100"
                )
            time.sleep(_POLL_S)
        return joules, time.monotonic()

    def _read(self, exporter: Endpoint) -> float:
        # The parser adds _total to a counter's name. Each MIG slice repeats its whole GPU's figure.
        by_gpu = {
            sample.labels.get("UUID", ""): sample
            for sample in exporter.metrics()
            if sample.name.removesuffix("_total") == _MILLIJOULES
        }
        if not by_gpu:
            raise LocalError(f"{exporter.url} has no metric {_MILLIJOULES}")
        self._gpus |= {gpu: each.labels.get("modelName", "?") for gpu, each in by_gpu.items()}
        return sum(sample.value for sample in by_gpu.values()) / 1000

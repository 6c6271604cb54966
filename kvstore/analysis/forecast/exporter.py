"""Keeps a tier's forecast up to date as Prometheus metrics."""

import logging
import time
from collections.abc import Iterator
from typing import NoReturn

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvstore.analysis.forecast.curves import Forecast, forecast
from kvstore.analysis.live_traffic import LiveTraffic, tenants_of
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, read_status

# A tier that is down or has had no traffic is asked again this soon.
_RETRY_S = 10.0
_log = logging.getLogger("kvstore.forecast")


class ForecastExporter(Collector):
    """Forecasts for every tenant that its token may see, on one core.

    Scrapes need no lock, because the list of forecasts is replaced and never changed in place.
    """

    def __init__(self, address: Address, credentials: Credentials, tenant: str | None) -> None:
        self._address, self._credentials, self._tenant = address, credentials, tenant
        self._forecasts: list[Forecast] = []

    def run(self, interval_s: float) -> NoReturn:
        while True:
            self._forecasts = list(self._forecast_each())
            time.sleep(interval_s if self._forecasts else min(interval_s, _RETRY_S))

    def collect(self) -> Iterator[Metric]:
        labels = ["tenant", "tier", "scale"]
        rates = GaugeMetricFamily(
            "kvstore_forecast_hit_ratio",
            "The token hit rate with memory or disk at this multiple of its size.",
            labels=labels,
        )
        sizes = GaugeMetricFamily(
            "kvstore_forecast_bytes", "The size that each forecast is for.", labels=labels
        )
        for each in self._forecasts:
            for tier, points in (("memory", each.memory), ("disk", each.disk)):
                for point in points:
                    values = [each.tenant, tier, f"{point.scale:g}"]
                    rates.add_metric(values, point.hit_rate)
                    sizes.add_metric(values, point.bytes)
        yield from (rates, sizes)

    def _forecast_each(self) -> Iterator[Forecast]:
        address, credentials = self._address, self._credentials
        try:
            tenants = tenants_of([read_status(address, credentials=credentials)])
        except OSError as error:
            _log.warning("no forecast, as %s gives no status: %s", address, error)
            return
        for tenant in [self._tenant] if self._tenant else tenants:
            try:
                yield forecast(LiveTraffic(address, credentials, tenant), in_parallel=False)
            except (OSError, ValueError) as error:
                _log.info("no forecast for %s: %s", tenant or address, error)

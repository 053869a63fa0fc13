"""Serves the latest values on `prometheus_port`."""

import re
import time
from collections.abc import Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import GaugeMetricFamily

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.telemetry import TelemetryKeys


class Exporter:
    """An HTTP server with a gauge for each entry of `latest`. It reads them when scraped, so a step pays nothing."""

    def __init__(self, keys: TelemetryKeys, run_name: str, latest: dict[str, float]) -> None:
        self._keys = keys
        self._run_name = run_name
        self._latest = latest
        self._began = time.time()
        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = prometheus_client.start_http_server(
                keys.prometheus_port, keys.prometheus_host, registry=registry
            )
        except OSError as error:
            where = (
                f"prometheus_port={keys.prometheus_port}: {error.strerror} on prometheus_host={keys.prometheus_host}"
            )
            raise Refusal(f"{where}. Choose another port or address.") from None

    def collect(self) -> Iterator[Any]:
        """Yields the gauges. prometheus_client calls this for each scrape."""
        keys = self._keys
        values = self._latest.copy()
        if not keys.report_performance_metric_for_gcp_monitoring:
            values = {name: value for name, value in values.items() if not name.startswith("perf/")}
        if keys.report_heartbeat_metric_for_gcp_monitoring:
            now = time.time()
            since_heartbeat = (now - self._began) % keys.heartbeat_reporting_interval_in_seconds
            values["heartbeat_timestamp_seconds"] = now - since_heartbeat
        for name, value in values.items():
            gauge = GaugeMetricFamily("maxloom_" + re.sub(r"[^a-zA-Z0-9]", "_", name), name, labels=["run_name"])
            gauge.add_metric([self._run_name], value)
            yield gauge

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

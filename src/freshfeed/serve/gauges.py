"""The monitoring report as Prometheus gauges. Their text is in a file that the workers share, so no scrape waits."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from freshfeed.config import Settings
from freshfeed.monitoring.report import Report
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.monitored import last_report

FRESH_SECONDS = 5
_OF_ROWS = {
    ("features", "feature"): {
        "coverage": ("feature_coverage", "Share of the recent samples for which it is known."),
        "psi": ("feature_psi", "Its drift from the same hours of earlier days."),
        "outliers": ("feature_outliers", "Share of its values that are far from those of earlier days."),
    },
    ("calibration", "objective"): {
        "predicted": ("objective_predicted", "The champion's mean prediction on recent samples."),
        "observed": ("objective_observed", "The rate on the same samples."),
    },
    ("events", "type"): {
        "count": ("recent_events", "Events in the recent window."),
        "expected": ("expected_events", "What earlier days and the other traffic suggest."),
    },
}


class Gauges:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._file = settings, folder / "monitoring.prom"
        self._reading: threading.Thread | None = None
        self._problem = ""

    def exposition(self) -> bytes:
        """What an earlier scrape had read from the lake. This one reads for the next."""
        text, age = b"", float("inf")
        with suppress(FileNotFoundError):
            text, age = self._file.read_bytes(), time.time() - self._file.stat().st_mtime
        is_reading = self._reading and self._reading.is_alive()
        if self._settings.monitoring.every_minutes and age > FRESH_SECONDS and not is_reading:
            self._reading = threading.Thread(target=self._read, daemon=True)
            self._reading.start()
        return text

    def _read(self) -> None:
        try:
            report, draft = last_report(LakeReader(self._settings)), self._file.with_suffix(f".{os.getpid()}")
            draft.write_bytes(generate_latest(_Collector(report)) if report else b"")
            draft.replace(self._file)
        except Exception as error:  # the last gauges stay, and one of them tells their age
            if self._problem != (problem := str(error)):
                logging.getLogger(__name__).warning("Cannot read the monitoring report: %s", problem)
                self._problem = problem


@dataclass(frozen=True)
class _Collector:
    report: Report

    def collect(self) -> Iterator[GaugeMetricFamily]:
        report = self.report
        for (section, label), gauges in _OF_ROWS.items():
            for field, (name, text) in gauges.items():
                yield _gauge(
                    name, text, {key: getattr(row, field) for key, row in getattr(report, section).items()}, label
                )
        yield _gauge(
            "orphan_clicks",
            "Share of the clicks with a request id that name no page.",
            {"": report.clicks.orphan_share},
        )
        yield _gauge("monitoring_fault", "1 for each open fault.", dict.fromkeys(report.faults, 1), "fault")
        yield _gauge("monitoring_timestamp_seconds", "The end of the recent window.", {"": report.time})


def _gauge(name: str, text: str, values: Mapping[str, float | None], *labels: str) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"freshfeed_{name}", text, labels=labels)
    for key, value in values.items():
        if value is not None:
            gauge.add_metric([key], value)
    return gauge

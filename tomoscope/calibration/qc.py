"""Daily quality control (QC): metrics checked against limits, and their trend."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import AwareDatetime

from tomoscope.calibration.plots import Plot, PlotSeries
from tomoscope.core.record import Record

_METRIC_UNITS = {
    **dict.fromkeys(("laser_output", "fluorescence", "pixel_scale", "read_noise", "noise"), "%"),
    **dict.fromkeys(("target_position", "axis_shift", "source_position"), "mm"),
    "axis_tilt": "°",
    "timing": "ns",
}


class Check(Record):
    """One metric and its inclusive limits."""

    name: str
    value: float
    unit: str
    low: float
    high: float

    @property
    def title(self) -> str:
        return self.name.replace("_", " ").capitalize()

    @property
    def passed(self) -> bool:
        return self.low <= self.value <= self.high


class QcRun(Record):
    instrument: str
    created: AwareDatetime
    checks: tuple[Check, ...] = ()
    problem: str | None = None  # why the phantom could not be measured

    @property
    def passed(self) -> bool:
        return self.problem is None and all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        failed_titles = ", ".join(check.title.lower() for check in self.checks if not check.passed)
        return "PASS" if self.passed else f"FAIL: {self.problem or failed_titles}"


def build_checks(metrics: Mapping[str, float], limits: Mapping[str, tuple[float, float]]) -> tuple[Check, ...]:
    """Pair each measured metric with its limits. Adding 0.0 turns a rounded -0.0 into 0.0."""
    return tuple(
        Check(name=name, value=round(metrics[name], 3) + 0.0, unit=_METRIC_UNITS.get(name, ""), low=low, high=high)
        for name, (low, high) in limits.items()
        if name in metrics
    )


def build_trend_plots(runs: Sequence[QcRun]) -> tuple[Plot, ...]:
    """Return a plot of each metric against the date, with its most recent limits."""
    histories: dict[str, list[tuple[float, Check]]] = defaultdict(list)
    for run in runs:
        for check in run.checks:
            histories[check.name].append((run.created.timestamp(), check))
    return tuple(_build_trend_plot(history) for history in histories.values())


def _build_trend_plot(history: Sequence[tuple[float, Check]]) -> Plot:
    timestamps = np.array([timestamp for timestamp, _ in history])
    values = np.array([check.value for _, check in history])
    has_passed = np.array([check.passed for _, check in history])
    _, latest_check = history[-1]
    margin_s = max(0.03 * np.ptp(timestamps), 60)
    time_range = np.array([timestamps.min() - margin_s, timestamps.max() + margin_s])
    all_series = (
        PlotSeries("Passed", timestamps[has_passed], values[has_passed]),
        PlotSeries("Failed", timestamps[~has_passed], values[~has_passed]),
        *(
            PlotSeries("Limit", time_range, np.full(2, limit), "limit")
            for limit in (latest_check.low, latest_check.high)
        ),
    )
    non_empty_series = tuple(series for series in all_series if len(series.x))
    return Plot(latest_check.title, "Date", latest_check.unit or "Count", non_empty_series, has_date_axis=True)

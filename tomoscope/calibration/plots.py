"""Diagnostic plots as plain data, which the window and the command line each draw with their own library."""

from dataclasses import dataclass
from typing import Literal

from tomoscope.core.arrays import Array


@dataclass(frozen=True, eq=False)
class PlotSeries:
    label: str
    x: Array
    y: Array
    style: Literal["points", "line", "limit"] = "points"


@dataclass(frozen=True, eq=False)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: tuple[PlotSeries, ...]
    log_x: bool = False
    log_y: bool = False
    has_date_axis: bool = False  # x holds POSIX timestamps

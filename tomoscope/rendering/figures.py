"""Matplotlib figures for papers and reports. They avoid pyplot, so any thread can draw one without a display."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

_WARNING_COLOR = "#b45309"
_MAX_MARKER_COUNT = 40


@dataclass(frozen=True)
class Curve:
    """One animal's values, or a group's means with their `errors`."""

    label: str  # curves with the same label have the same colour
    x: Sequence[float]
    y: Sequence[float]
    errors: Sequence[float] | None = None
    is_translucent: bool = False


def plot_curves(
    panels: Mapping[str, Sequence[Curve]], x_label: str, y_label: str, simulated: bool, categories: Sequence[str] = ()
) -> Figure:
    """Plot one panel for each title in `panels`. `categories` are the tick labels of x = 0, 1, 2 and so on."""
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure((3.9 * column_count + 1.2, 2.9 * row_count + 0.4), layout="constrained")
    labels = list(dict.fromkeys(curve.label for curves in panels.values() for curve in curves))
    legend_lines = {}
    for panel_number, (title, curves) in enumerate(panels.items(), 1):
        panel = figure.add_subplot(row_count, column_count, panel_number)
        for curve in curves:
            legend_lines[curve.label] = _draw_curve(panel, curve, f"C{labels.index(curve.label) % 10}")
        panel.set_title(title, fontsize=10, parse_math=False)
        panel.set_xlabel(x_label)
        panel.set_ylabel(y_label, parse_math=False)
        panel.spines[["top", "right"]].set_visible(False)
        if categories:
            panel.set_xticks(range(len(categories)), categories, parse_math=False)
            panel.set_xlim(-0.6, len(categories) - 0.4)
    if len(labels) > 1 and not categories:
        legend = figure.legend(
            list(legend_lines.values()), list(legend_lines), loc="outside right center", frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    add_header(figure, "", simulated)
    return figure


def encode_figure(figure: Figure, file_format: str = "png", dots_per_inch: int = 130) -> bytes:
    """Return the figure encoded in `file_format`, such as "png", "pdf" or "svg"."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # users' names may be in a script the font lacks
        figure.savefig(buffer, format=file_format, dpi=dots_per_inch)
    return buffer.getvalue()


def _draw_curve(panel: Axes, curve: Curve, color: str) -> Line2D:
    """Draw markers and error bars for up to `_MAX_MARKER_COUNT` points, and otherwise a shaded error band."""
    has_markers = len(curve.x) <= _MAX_MARKER_COUNT
    style: dict[str, Any] = {"markersize": 4.5}
    if curve.is_translucent:
        style = {"alpha": 0.4, "linewidth": 0.9, "markersize": 3.0}
    (line,) = panel.plot(curve.x, curve.y, color=color, marker="o" if has_markers else "", **style)
    if curve.errors is not None and has_markers:
        panel.errorbar(curve.x, curve.y, curve.errors, color=color, linestyle="none", capsize=3)
    elif curve.errors is not None:
        lower_bounds, upper_bounds = np.subtract(curve.y, curve.errors), np.add(curve.y, curve.errors)
        panel.fill_between(curve.x, lower_bounds, upper_bounds, color=color, alpha=0.2, linewidth=0)
    return line


def add_header(figure: Figure, title: str, simulated: bool) -> None:
    if title or simulated:
        figure.suptitle(title or " ", x=0.01, ha="left", fontsize=11, parse_math=False)
    if simulated:
        figure.text(0.99, 0.98, "SIMULATED", ha="right", va="top", color=_WARNING_COLOR, weight="bold")
